"""The tensor arena that tflite-micro takes for a model, by the steps of its own allocator.

Tensors and scratch buffers share the arena's head, as its greedy planner places them. All that
lasts (tensor and operator records, multipliers, variables) is stacked at its tail.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from circleopt import nodes as op
from circleopt.analysis.memory import Lifetimes, Occupancy, bytes_over_time, lifetimes
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.targets.tflite_micro_kernels import (
    EVAL_TENSOR,
    OPTIONS,
    POINTER,
    Needs,
    needs,
    tensor_bytes,
)

ALIGNMENT = 16
OFFLINE_PLAN = "OfflineMemoryAllocation"

_UNPLANNED = (op.Const, op.Encoded, op.VarHandle)
_ALLOCATORS = 104 + 72 + 272
_SUBGRAPH, _OPERATOR, _TENSOR, _RESOURCE, _QUANTIZATION = 24, 64, 64, 40, 24
_SCRATCH_REQUEST, _REQUESTS_AHEAD = 16, 12
_LIFETIME_RECORD, _PLANNER_RECORD = 32, 40


class Buffer(NamedTuple):
    """A tensor, or an operator's scratch, and the steps at which it holds something."""

    size: int
    first: int
    last: int
    tensor: Node | None = None


class Arena(NamedTuple):
    planned: int
    """The head: tensors and scratch buffers, with the gaps that the planner leaves."""
    persistent: int
    """The tail."""
    loading: int
    """What the head holds while the model loads. In small models it is more than `planned`."""
    over_time: dict[Node, int]
    """For each operator in running order, the bytes of the head that are in use."""
    scratch: int
    """The part of the peak that is scratch buffers."""

    @property
    def total(self) -> int:
        """What the runtime reports as used."""
        return self.planned + self.persistent

    @property
    def required(self) -> int:
        """An aligned array of this size is enough to load the model and run it."""
        return aligned(max(self.planned, self.loading) + self.persistent)

    @property
    def peak(self) -> Node | None:
        return max(self.over_time, key=self.over_time.__getitem__, default=None)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def arena_bytes(module: Module) -> int:
    demand = Demand(module)
    return head_size(demand.buffers, demand.offsets()) + demand.persistent()


def arena(module: Module) -> Arena:
    demand = Demand(module)
    offsets, steps = demand.offsets(), demand.lifetimes.steps
    used = _in_use(demand.buffers, offsets, steps, bool(demand.plan))
    over_time = {
        node: max(used[first : last + 1])
        for node, (first, last) in sorted(demand.lifetimes.operators.items(), key=lambda i: i[1])
    }
    peak = max(over_time, key=over_time.__getitem__, default=None)
    scratch = sum(map(aligned, demand.needs[peak].scratch)) if peak else 0
    head = head_size(demand.buffers, offsets)
    return Arena(head, demand.persistent(), demand.loading(), over_time, scratch)


def operator_bytes(n: Node) -> int:
    """What one more operator like `n`, and its result, would add to the tail."""
    initial, prepared, scratch = needs(n)
    records = _OPERATOR + EVAL_TENSOR + OPTIONS.get(type(n), (0, 1))[0] + POINTER * len(scratch)
    return records + sum(map(aligned, (*initial, *prepared)))


def head_size(buffers: Iterable[Buffer], offsets: Iterable[int]) -> int:
    return max((at + each.size for each, at in zip(buffers, offsets, strict=True)), default=0)


def greedy_offsets(buffers: Sequence[Buffer], fixed: Mapping[Node | None, int]) -> list[int]:
    """Largest first, and the later of two equal ones first, each in the lowest gap."""
    steps = max((each.last for each in buffers), default=0) + 1
    space = Occupancy(steps, max((each.last - each.first for each in buffers), default=0) + 1)
    offsets = [0] * len(buffers)
    ranks = [(each.tensor in fixed, each.size, index) for index, each in enumerate(buffers)]
    for _, _, index in sorted(ranks, reverse=True):
        size, first, last, tensor = buffers[index]
        offsets[index] = fixed[tensor] if tensor in fixed else space.lowest_gap(size, first, last)
        space.take(offsets[index], size, first, last)
    return offsets


def file_order(graph: Graph) -> list[Node]:
    """The tensors as a saved file numbers them, which is how the planner breaks ties."""
    order = graph.ordered()
    found: dict[Node | None, None] = dict.fromkeys(graph.inputs)
    for node in order:
        if node.code:
            for tensor in (*node.operands, *node.results):
                found[tensor] = None
    found.update((output.x, None) for output in graph.outputs)
    found.update((node, None) for node in order if isinstance(node, op.Leaf))
    tensors = [tensor for tensor in found if tensor is not None]
    if all("tensor_slot" in tensor.extras for tensor in tensors):
        tensors.sort(key=lambda tensor: tensor.extras["tensor_slot"])
    return tensors


class Demand:
    """All that the runtime will ask of the arena."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lifetimes: Lifetimes = lifetimes(module.main)
        self.tensors = [file_order(graph) for graph in module.graphs]
        self.operators = [graph.operators() for graph in module.graphs]
        self.needs: dict[Node, Needs] = {n: needs(n) for each in self.operators for n in each}
        self.tensor_counts = [
            len(tensors) + sum(map(_unlisted_tensors, operators))
            for tensors, operators in zip(self.tensors, self.operators, strict=True)
        ]
        self.plan = self._stored_plan()
        self.buffers = self._buffers()

    def offsets(self) -> list[int]:
        return greedy_offsets(self.buffers, self.plan)

    def _stored_plan(self) -> dict[Node | None, int]:
        """The file's own offsets, which are saved only while the graphs stay as they were."""
        data = next((data for name, data in self.module.metadata if name == OFFLINE_PLAN), None)
        if data is None or data.size < 12 + 4 * sum(self.tensor_counts):
            return {}
        offsets = struct.unpack_from(f"<{sum(self.tensor_counts)}i", data.view(), 12)
        plan: dict[Node | None, int] = {}
        start = 0
        graphs = self.module.graphs, self.tensors, self.operators, self.tensor_counts
        for graph, tensors, operators, count in zip(*graphs, strict=True):
            slots = [node.extras.get("operator_slot") for node in operators]
            if (
                tuple(graph.extras.get("slots", ())) != (len(operators), count)
                or slots != list(range(len(operators)))
                or not all("version" in node.extras for node in operators)
                or not all(tensor.extras.get("tensor_slot", count) < count for tensor in tensors)
            ):
                return {}
            plan.update((t, offsets[start + t.extras["tensor_slot"]]) for t in tensors)
            start += count
        return {tensor: offset for tensor, offset in plan.items() if offset >= 0}

    def _buffers(self) -> list[Buffer]:
        """What nothing uses is planned too, for a step of its own after the last."""
        first, last, spans, never = self.lifetimes
        buffers = []
        for tensors in self.tensors:
            for tensor in tensors:
                extras = tensor.extras  # a constant outside the flatbuffer is planned like a result
                if isinstance(tensor, _UNPLANNED) and "offset" not in extras:
                    continue
                if "data" in extras or ("is_variable" in extras and tensor not in self.plan):
                    continue
                if size := aligned(tensor_bytes(tensor)):
                    end = last.get(tensor, never)
                    start = first.get(tensor, never if end == never else 0)
                    buffers.append(Buffer(size, start, end, tensor))
        for node, each in self.needs.items():
            span = spans.get(node, (never, never))
            buffers += [Buffer(aligned(size), *span) for size in each.scratch if size]
        return buffers

    def persistent(self) -> int:
        main, operators = self.module.main, self.needs
        handles = {n.shared_name for n in operators if isinstance(n, op.VarHandle)}
        used = _ALLOCATORS

        def stack(sizes: Iterable[int], alignment: int = ALIGNMENT) -> None:
            nonlocal used
            for size in sizes:
                used = aligned(used + size, alignment)

        stack([16, _RESOURCE * len(handles)] if handles else [])
        records = EVAL_TENSOR * sum(self.tensor_counts) + _OPERATOR * len(operators)
        stack([16, _SUBGRAPH * len(self.tensors), records, self._compression()], POINTER)
        for node in operators:
            size, alignment = OPTIONS.get(type(node), (0, 1))
            used = aligned(used + size, alignment)
        stack(size for each in operators.values() for size in each.initial)
        for node, each in operators.items():
            stack(each.prepared)
            if isinstance(node, op.AssignVariable):
                handle = node.resource
                if isinstance(handle, op.VarHandle) and handle.shared_name in handles:
                    handles.remove(handle.shared_name)
                    stack([tensor_bytes(node.value)])
        if requests := self._scratch_requests():
            stack([POINTER * requests], POINTER)
        variables = (t for each in self.tensors for t in each if "is_variable" in t.extras)
        stack(tensor_bytes(tensor) for tensor in variables if tensor not in self.plan)
        for ports in (main.inputs, [output.x for output in main.outputs]):
            stack([POINTER * len(ports)])
            for port in ports:
                stack([_TENSOR], POINTER)
                if channels := _channels(port):
                    stack([_QUANTIZATION], POINTER)
                    stack([4 + 4 * channels], 4)
        return used

    def loading(self) -> int:
        """The most that preparing an operator, or planning, holds in the head for a while."""
        requests = self._scratch_requests()
        preparing = max(
            (
                sum(_TENSOR + _QUANTIZATION + 8 + 4 * _channels(t) for t in tensors if t)
                for tensors in ((*n.operands, *n.results) for n in self.needs)
            ),
            default=0,
        )
        planning = (
            POINTER * len(self.tensors)
            + _LIFETIME_RECORD * (sum(self.tensor_counts) + requests)
            + _PLANNER_RECORD * len(self.buffers)
        )
        # Kernels take a second look at their tensors before the first is let go.
        temporary = max(2 * preparing, planning + 2 * ALIGNMENT)
        return _SCRATCH_REQUEST * (requests + _REQUESTS_AHEAD) + temporary

    def _scratch_requests(self) -> int:
        return sum(len(each.scratch) for each in self.needs.values())

    def _compression(self) -> int:
        """A table entry for each tensor of a graph with compressed ones, and a record for those."""
        if all(name != "COMPRESSION_METADATA" for name, _ in self.module.metadata):
            return 0
        counts = [sum(isinstance(t, op.Encoded) for t in tensors) for tensors in self.tensors]
        pairs = zip(counts, self.tensor_counts, strict=True)
        return sum(48 * compressed + POINTER * count for compressed, count in pairs if compressed)


def lacks_bias(n: Node) -> bool:
    """Whether saving will give it a bias of zeros."""
    convolves = isinstance(n, op.Conv2D | op.DepthwiseConv2D)
    return convolves and n.operands[2] is None and "version" not in n.extras


def _unlisted_tensors(n: Node) -> int:
    """Tensors that are no node: an LSTM's intermediates, and the bias that saving adds."""
    return len(n.extras.get("intermediates", ())) + lacks_bias(n)


def _channels(tensor: Node) -> int:
    quantization = tensor.type.quantization
    return len(quantization.scales) if quantization and quantization.zero_points else 0


def _in_use(buffers: list[Buffer], offsets: list[int], steps: int, shared: bool) -> list[int]:
    """The bytes at each step. With `shared`, buffers may lie in one another, and count once."""
    if not shared:
        return bytes_over_time((each[:3] for each in buffers), steps + 1)
    used, ends = [0] * (steps + 1), [0] * (steps + 1)
    for offset, (size, first, last, _) in sorted(zip(offsets, buffers, strict=True), key=_offset):
        for step in range(first, last + 1):
            used[step] += max(0, offset + size - max(offset, ends[step]))
            ends[step] = max(ends[step], offset + size)
    return used


def _offset(placed: tuple[int, Buffer]) -> int:
    return placed[0]
