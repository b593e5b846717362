"""An address for every tensor, stored where tflite-micro looks before it plans for itself.

Beside packing more tightly, a plan can put a copy on top of its source: a Reshape's result on its
operand, a band on those rows of the whole. The kernel then writes the bytes that are there
already, so this is safe with any kernel. No other tensors share memory while both are alive.
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import reinterprets
from circleopt.formats.flatbuffer import index_metadata, runtime_version
from circleopt.graph import Graph
from circleopt.module import Metadata, Module
from circleopt.nodes import Node
from circleopt.passes.legalize.outputs import separate_outputs
from circleopt.passes.memory.order import arena_share
from circleopt.targets.tflite_micro_arena import (
    ALIGNMENT,
    OFFLINE_PLAN,
    Buffer,
    Demand,
    greedy_offsets,
    head_size,
    lacks_bias,
)
from circleopt.targets.tflite_micro_kernels import stored_sizes, tensor_bytes
from circleopt.targets.versions import required_version
from circleopt.types import Blob

QUICK = 100_000  # an effort of some 50 ms
MAX_CONFLICTS = 500_000  # pairs of tensors that are alive together; past this, greedy must do

Homes: TypeAlias = dict[Node, tuple[Node, int]]
"""For a tensor, the one that it is a part of, and where it lies in that."""

Offsets: TypeAlias = dict[Node | None, int]


class Plan(NamedTuple):
    head: int
    bound: int
    """No plan can have a smaller head."""
    offsets: Offsets
    """Empty if the runtime's own planner does as well."""


def homes(graph: Graph) -> Homes:
    """A part goes into the Concatenation that joins it, or else stays where it is cut from."""
    found: Homes = {}
    operators = [n for n in graph.operators() if isinstance(n, op.Movement) and not reinterprets(n)]
    for n in sorted(operators, key=lambda n: not isinstance(n, op.Concatenation)):
        for part, whole, offset in _parts(n):
            if part not in found and not offset % ALIGNMENT and _is_plain(part, whole):
                found[part] = whole, offset
    return found


def _is_plain(*tensors: Node) -> bool:
    return all(
        arena_share(t)
        and t.type.dtype.bits >= 8
        and "is_variable" not in t.extras
        and not (isinstance(t, op.Out) and isinstance(t.op, op.Foreign))
        for t in tensors
    )


def _parts(n: Node) -> Iterator[tuple[Node, Node, int]]:
    """(part, whole, offset), for an operator that copies unbroken runs of bytes."""
    if isinstance(n, op.View):
        yield n, n.x, 0
    elif isinstance(n, op.Slice) and (begin := ints(n.begin)):
        whole, part = stored_sizes(n.x), stored_sizes(n)
        axis = max((a for a, size in enumerate(part) if size != whole[a]), default=0)
        if math.prod(part[:axis]) == 1:
            index = sum(at * math.prod(whole[a + 1 :]) for a, at in enumerate(begin))
            yield n, n.x, index * n.type.dtype.bits // 8
    elif isinstance(n, op.Concatenation | op.Split | op.SplitV):
        joins = isinstance(n, op.Concatenation)
        source = n if isinstance(n, op.Concatenation) else n.x
        along, offset = named_axis(n), 0
        if along is not None and math.prod(stored_sizes(source)[:along]) == 1:
            for piece in filter(None, n.operands if joins else n.results):
                yield piece, source, offset
                offset += tensor_bytes(piece)


def best_plan(demand: Demand, effort: int) -> Plan:
    """`effort` bounds the search, in comparisons of one tensor with another."""
    buffers = [
        b for b in demand.buffers if b.tensor is None or "is_variable" not in b.tensor.extras
    ]
    bound = head = head_size(buffers, greedy_offsets(buffers, {}))
    best: Offsets = {}
    # The runtime would look up a callee's variables among the main graph's offsets.
    variables = any("is_variable" in t.extras for tensors in demand.tensors[1:] for t in tensors)
    if variables or any(map(lacks_bias, demand.needs)):
        return Plan(head, bound, best)
    nested = homes(demand.module.main)
    for each in [nested, {}] if nested else [nested]:
        packing = _Packing(buffers, each)
        if found := packing.search(effort, head):
            offsets: Offsets = {b.tensor: at for b, at in zip(buffers, found, strict=True)}
            offsets.pop(None, None)  # the runtime places scratch buffers itself
            bound = min(bound, packing.bound)
            if (size := head_size(buffers, greedy_offsets(buffers, offsets))) < head:
                head, best = size, offsets
    return Plan(head, bound, best)


class _Packing:
    """Places groups of buffers, each a tensor and its parts, at the lowest address free for all."""

    def __init__(self, buffers: Sequence[Buffer], nested: Homes) -> None:
        self.buffers = buffers
        groups: dict[object, int] = {}
        self.places: list[tuple[int, int]] = []
        for index, buffer in enumerate(buffers):
            whole, offset = buffer.tensor, 0
            while whole is not None and whole in nested:
                whole, offset = nested[whole][0], offset + nested[whole][1]
            self.places.append((groups.setdefault(whole or index, len(groups)), offset))
        self.sizes, self.starts, self.areas = ([0] * len(groups) for _ in range(3))
        for (group, offset), (size, first, last, _) in zip(self.places, buffers, strict=True):
            self.sizes[group] = max(self.sizes[group], offset + size)
            self.starts[group] = max(self.starts[group], first)
            self.areas[group] += size * (last + 1 - first)
        self.clashes: list[list[tuple[int, int, int]]] = [[] for _ in groups]
        """For each group: another, and the open range of distances from it that overlap."""
        self.bound = 0

    def _find_clashes(self) -> bool:
        found: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        alive: list[tuple[int, int, int, int]] = []
        count = 0
        pairs = sorted(zip(self.buffers, self.places, strict=True), key=lambda pair: pair[0].first)
        for (size, first, last, _), (group, offset) in pairs:
            alive = [each for each in alive if each[3] >= first]
            if (count := count + len(alive)) > MAX_CONFLICTS:
                return False
            for other, start, stop, _ in alive:
                if other != group:
                    found[group, other].append((start - offset - size, stop - offset))
                    found[other, group].append((offset - stop, offset + size - start))
            alive.append((group, offset, offset + size, last))
            used, end = 0, (-1, 0)
            for other, start, stop, _ in sorted(alive):
                used += max(0, stop - max(start, end[1] if end[0] == other else 0))
                end = max(end, (other, stop))
            self.bound = max(self.bound, used)
        for (group, other), ranges in found.items():
            low, high = min(ranges)
            for start, stop in sorted(ranges):
                if start >= high:
                    self.clashes[group].append((other, low, high))
                    low = start
                high = max(high, stop)
            self.clashes[group].append((other, low, high))
        return True

    def _placed(self, order: list[int]) -> list[int]:
        at = [-1] * len(order)
        for group in order:
            offset = 0
            taken = [
                (at[g] + low, at[g] + high) for g, low, high in self.clashes[group] if at[g] >= 0
            ]
            for low, high in sorted(taken):
                if low >= offset:
                    break
                offset = max(offset, high)
            at[group] = offset
        return at

    def _score(self, at: list[int]) -> tuple[int, int]:
        tops = [offset + size for offset, size in zip(at, self.sizes, strict=True)]
        return max(tops), sum(top - self.bound for top in tops if top > self.bound)

    def search(self, effort: int, to_beat: int) -> list[int] | None:
        """Starts from a few orders, and moves the group that sticks out, or one near it."""
        if not self.buffers or not self._find_clashes() or self.bound >= to_beat:
            return None
        groups, random = range(len(self.sizes)), Random(0)
        keys = (self.sizes, self.areas, self.starts, [-start for start in self.starts])
        orders = [sorted(groups, key=key.__getitem__, reverse=True) for key in keys]
        score, order, at = min((self._score(at := self._placed(o)), o, at) for o in orders)
        for _ in range(effort // (50 + len(groups) + sum(map(len, self.clashes)))):
            if score[0] <= self.bound:
                break
            group = random.choice([g for g in groups if at[g] + self.sizes[g] == score[0]])
            while self.clashes[group] and random.random() < 0.6:
                group = random.choice(self.clashes[group])[0]
            other = random.choice(self.clashes[group])[0] if self.clashes[group] else group
            moved = [g for g in order if g != group]
            moved.insert(order.index(other), group)
            if (new := self._score(placed := self._placed(moved))) <= score:
                score, order, at = new, moved, placed
        return [at[group] + offset for group, offset in self.places]


def store_better_plan(module: Module, effort: int = QUICK) -> bool:
    """Store a plan if that makes the arena smaller. The operators and their order stay.

    Convert the module first: there is no plan while saving would still add a bias.
    """
    if is_frozen(module):
        return False
    for graph in module.graphs:
        separate_outputs(graph)
    demand = Demand(module)
    plan = best_plan(demand, effort)
    if not plan.offsets or plan.head >= head_size(demand.buffers, demand.offsets()):
        return False
    store_plan(demand, plan.offsets)
    return True


def is_frozen(module: Module) -> bool:
    """Whether metadata, or a compiled operator, relies on the tensors as they are."""
    names = {entry.name for entry in module.metadata}
    customs = {node.custom_code for node in module.main.nodes if isinstance(node, op.Custom)}
    if module.main.protected or ("ethos-u" in customs and OFFLINE_PLAN in names):
        return True
    return not names.isdisjoint(("COMPRESSION_METADATA", "CIRCLE_TRAINING"))


def forget_plan(module: Module) -> None:
    module.metadata = [entry for entry in module.metadata if entry.name != OFFLINE_PLAN]


def store_plan(demand: Demand, plan: Offsets) -> None:
    """Number the tensors and operators as loading would, so that any change voids the plan."""
    module, offsets, new = demand.module, [], set()
    forget_plan(module)
    sources = ([n.extras.get("operator_slot") for n in each] for each in demand.operators)
    moves = [index_metadata.Renumbering(each, untouched=False) for each in sources]
    metadata = list(index_metadata.updated(module.metadata, moves))
    graphs = module.graphs, demand.tensors, demand.operators
    for graph, tensors, operators in zip(*graphs, strict=True):
        for slot, tensor in enumerate(tensors):
            graph.describe(tensor, extras={**tensor.extras, "tensor_slot": slot})
        offsets += [plan.get(tensor, -1) for tensor in tensors]
        count = len(tensors)
        for slot, n in enumerate(operators):
            extras = {**n.extras, "operator_slot": slot}
            if "version" not in extras:
                new.add((n.code, extras.setdefault("version", required_version(n))))
            if stored := extras.get("intermediates"):
                extras["intermediates"] = tuple(
                    each._replace(extras={**each.extras, "tensor_slot": count + i})
                    for i, each in enumerate(stored)
                )
                count += len(stored)
                offsets += [-1] * len(stored)
            graph.describe(n, extras=extras)
        graph.extras["slots"] = (len(operators), count)
    data = struct.pack(f"<{3 + len(offsets)}i", 1, len(module.graphs), len(offsets), *offsets)
    module.metadata = [
        runtime_version.raised(entry, new) if entry.name == runtime_version.NAME else entry
        for entry in metadata
    ]
    module.metadata.append(Metadata(OFFLINE_PLAN, Blob(data)))
