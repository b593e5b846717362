"""Channel shuffles between Concatenations and Splits, as in ShuffleNet.

Such operators only route channels from the tensors that compute them to the operators that use
them. Following each channel through shows which runs of which tensors every user gets; since a
convolution takes its channels in any order, these runs are few.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.quantization import reinterprets
from circleopt.analysis.slices import Section, Span, section_of
from circleopt.builder.movement import sliced
from circleopt.graph import Graph
from circleopt.nodes import Node, Out
from circleopt.nodes.base import unattached
from circleopt.passes.layout.channels import Weight, channels, reorder, weights_after
from circleopt.passes.layout.shuffles import row_order, sole_reshape
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass
from circleopt.types import Type

MAX_RUNS = 12  # for one user; past this, a Transpose is the faster way to copy
MAX_JOINED = 5  # operands of a Concatenation that XNNPACK takes

Wire: TypeAlias = tuple[int, int]
"""Where a channel comes from: the number of a source tensor, and the channel there."""


@graph_pass
def remove_channel_shuffle(graph: Graph, context: Context) -> bool:
    """Replace channel shuffles, and the Splits after them, by slices and reordered filters."""
    shuffles = [n for n in graph.nodes if isinstance(n, op.Reshape) and _selections(n)]
    if not shuffles:
        return False
    place = {node: index for index, node in enumerate(graph.ordered())}
    seen: set[Node] = set()
    changed = False
    for shuffle in shuffles:
        if shuffle not in seen:
            region = _region_around(shuffle)
            seen |= region
            changed |= _ChannelTracer(
                graph, sorted(region, key=lambda n: place.get(n, -1))
            ).attempt(context)
    return changed


def _data(n: Node) -> Sequence[Node]:
    if isinstance(n, op.Reshape):
        return [n.x.x.x]  # type: ignore[attr-defined]
    return n.xs if isinstance(n, op.Concatenation) else [n.x]  # type: ignore[attr-defined]


def _selections(n: Node) -> list[Sequence[int]] | None:
    """For an operator that only wires channels, which of its operands' each result has."""
    found = _selected(n) if isinstance(n, op.Movement) and not n.stateful else None
    if found is None or reinterprets(n):
        return None
    shapes = [x.type.shape for x in (*_data(n), *n.results)]
    known = all(
        shape and None not in shape and isinstance(shape[-1], int) and shape[-1] > 0
        for shape in shapes
    )
    return found if known and len({shape[:-1] for shape in shapes if shape}) == 1 else None


def _selected(n: Node) -> list[Sequence[int]] | None:
    sizes = [size for result in n.results if isinstance(size := channels(result), int)]
    rank = n.results[0].type.rank if n.results else None
    if not rank or len(sizes) != len(n.results):
        return None
    match n:
        case op.Reshape(op.Transpose(op.Reshape() as split) as swap) if len(split.uses) == 1:
            alone = sole_reshape(swap) and not reinterprets(split) and channels(split.x) == sizes[0]
            return [order] if alone and (order := row_order(swap, sizes[0])) else None
        case op.Concatenation(fused_activation_function=op.Act.NONE) if named_axis(n) == rank - 1:
            return [range(sizes[0])]
        case op.Split() | op.SplitV() | op.Slice() | op.StridedSlice():
            sections = [section_of(result) for result in n.results]
            last: Any = [s.spans[-1] for s in sections if s and set(s.cut_axes) <= {rank - 1}]
            if len(last) == len(sections):
                return [range(span.start, span.stop, span.stride) for span in last]
    return None


def _readers(tensor: Node) -> list[tuple[Node, Node]]:
    """Each user, with the operator that it is the start of: a shuffle counts as its last part."""
    pairs = []
    for user in tensor.users:
        last = user
        match user.users:
            case [op.Transpose() as swap] if isinstance(user, op.Reshape):
                last = after if (after := sole_reshape(swap)) and _selections(after) else user
        pairs.append((user, last))
    return pairs


def _wires(n: Node, tensor: Node) -> bool:
    """Whether `n` wires the channels of `tensor` on, if need be after rescaling each."""
    if isinstance(n, op.Quantize):
        plain = all(x.type.quantization and x.type.quantization.per_tensor for x in (n, n.x))
        return plain and not n.stateful and all(_selections(last) for _, last in _readers(n))
    return bool(_selections(n)) and tensor in _data(n)


def _region_around(shuffle: Node) -> set[Node]:
    """The wiring operators that are connected to a shuffle."""
    region, pending = {shuffle}, [shuffle]
    for node in pending:
        found = [last for x in node.results for _, last in _readers(x) if _wires(last, x)]
        for x in _data(node):
            producer = x.op if isinstance(x, Out) else x
            found += [producer] if _selections(producer) else []
            if isinstance(x, op.Quantize) and _wires(x, x.x):
                found += [x] if _selections(x.x.op if isinstance(x.x, Out) else x.x) else []
        pending += [each for each in dict.fromkeys(found) if each not in region]
        region.update(found)
    return region


class _ChannelTracer:
    def __init__(self, graph: Graph, region: list[Node]) -> None:
        self.graph, self.region, self.inside = graph, region, set(region)
        self.sources: list[Node] = []
        self.wires: dict[Node, list[Wire]] = {}
        self.slices: dict[tuple[int, int, int], Node] = {}
        self.most_runs = 0

    def attempt(self, context: Context) -> bool:
        changes: list[tuple[Node, list[Node], Node]] = []
        weights: list[tuple[list[Weight], list[int]]] = []
        for node in self.region:
            self._follow(node)
            for tensor in node.results:
                readers = _readers(tensor)
                users = [user for user, last in readers if last not in self.inside]
                if users:
                    wires = self.wires[tensor]
                    order = sorted(range(len(wires)), key=wires.__getitem__)
                    free = weights_after(tensor, {user for user, _ in readers} - set(users))
                    if free is not None:
                        weights.append((free, order))
                        wires = sorted(wires)
                    changes.append((tensor, users, self._joined(wires, tensor.type)))
        made = list(unattached([new for _, _, new in changes]))
        if self.most_runs > MAX_RUNS or not context.permits(self.region[0], made):
            return False
        shuffles = (x for n in self.region if isinstance(n, op.Reshape) for x in (n.x, n.x.x))  # type: ignore[attr-defined]
        if context.is_dearer([*self.region, *shuffles], [new for _, _, new in changes]):
            return False
        for tensor, users, new in changes:
            self.graph.add(new, position=tensor.position, stem=tensor.name or "channels")
            for user, index in list(tensor.uses):
                if user in users:
                    self.graph.set_operand(user, index, new)
        for each, order in weights:
            reorder(each, order)
        self.graph.erase_dead(self.region)
        return True

    def _follow(self, node: Node) -> None:
        given = [wire for x in _data(node) for wire in self._wires_of(x)]
        if isinstance(node, op.Quantize):
            order = sorted(range(len(given)), key=given.__getitem__)
            rescaled = node.with_fields(x=self._joined(sorted(given), node.x.type), type=node.type)
            own = self._wires_of(rescaled)
            self.wires[node] = [own[i] for i in sorted(range(len(own)), key=order.__getitem__)]
        else:
            for result, taken in zip(node.results, _selections(node) or (), strict=True):
                self.wires[result] = [given[channel] for channel in taken]

    def _wires_of(self, tensor: Node) -> list[Wire]:
        if tensor not in self.wires:
            count = channels(tensor)
            assert isinstance(count, int)
            self.wires[tensor] = [(len(self.sources), channel) for channel in range(count)]
            self.sources.append(tensor)
        return self.wires[tensor]

    def _joined(self, wires: list[Wire], type: Type) -> Node:
        """A tensor with these channels."""
        stretches = groupby(enumerate(wires), lambda pair: (pair[1][0], pair[1][1] - pair[0]))
        spans = [[wire for _, wire in stretch] for _, stretch in stretches]
        self.most_runs = max(self.most_runs, len(spans))
        parts = [self._slice(*span[0], len(span)) for span in spans[: MAX_RUNS + 1]]
        while len(parts) > MAX_JOINED:
            count = min(MAX_JOINED, len(parts) - MAX_JOINED + 1)
            parts[:count] = [_concatenated(parts[:count], type)]
        return parts[0] if len(parts) == 1 else _concatenated(parts, type)

    def _slice(self, number: int, start: int, count: int) -> Node:
        if (key := (number, start, count)) not in self.slices:
            whole = Section.whole(self.sources[number])
            part = sliced(whole.with_span(len(whole.spans) - 1, Span(start, count)))
            assert part is not None
            self.slices[key] = part
        return self.slices[key]


def _concatenated(parts: list[Node], like: Type) -> Node:
    *leading, _ = like.shape or ()
    count = sum(size for part in parts if isinstance(size := channels(part), int))
    return op.Concatenation(parts, axis=len(leading), type=like.with_shape([*leading, count]))
