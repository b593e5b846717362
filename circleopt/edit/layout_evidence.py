"""Telling from the operators around an input or output whether it is channel-last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.edit.routes import routes
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.types import Shape

_AxisMap: TypeAlias = dict[int, int]

_TAKE_NHWC = (
    *(op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.Pool, op.Resize, op.InstanceNorm),
    *(op.DepthToSpace, op.SpaceToDepth, op.SpaceToBatchNd, op.BatchToSpaceNd),
)
_KEEP_AXES = (
    *(op.Elementwise, op.Padded, op.Concatenation, op.Slice, op.StridedSlice, op.Split, op.SplitV),
    *(op.Rowwise, op.Reduce, op.ReverseV2, op.Tile, op.Gather, op.Select, op.Cumsum, op.TopKV2),
    *(op.BroadcastTo, op.LocalResponseNormalization, op.Output),
)


class LayoutEvidence:
    """Follows a port's axes, in both directions, to the nearest operator that takes images.

    A mask shows its layout only by what it is multiplied with, and a map of classes only by the
    height and width that its ArgMax kept.
    """

    def __init__(self, graph: Graph) -> None:
        self._images: set[Node] = set()
        self._links: defaultdict[Node, list[tuple[Node, _AxisMap]]] = defaultdict(list)
        for node in graph.ordered():
            if isinstance(node, _TAKE_NHWC) and node.type.rank == 4:
                self._images |= {node, node.x}
                continue
            for x, result, axes in _axis_maps(node):
                if not is_weight(x):  # a shared constant ties no tensors together
                    self._links[x].append((result, axes))
                    self._links[result].append((x, {new: old for old, new in axes.items()}))

    def is_channel_last(self, port: Node) -> bool | None:
        reached, seen = [(port, {1: 1, 2: 2, 3: 3})], {port}
        for node, places in reached:
            if node in self._images:
                # Height and width may be swapped on the way; the channels tell first.
                return places[3] == 3 if 3 in places else places.items() <= {(1, 1), (2, 2)}
            for other, axes in self._links[node]:
                moved = {axis: axes[place] for axis, place in places.items() if place in axes}
                if moved and other not in seen:
                    seen.add(other)
                    reached.append((other, moved))
        return None


def _axis_maps(node: Node) -> Iterator[tuple[Node, Node, _AxisMap]]:
    """For each operand and result, which axis of the one becomes which of the other."""
    results = [x for x in node.results if _shape(x) is not None]
    if isinstance(node, op.Out) or not results:
        return
    ranked = all(x is None or x.type.rank is not None for x in node.operands)
    rule = routes.find(type(node)) if ranked and not isinstance(node, op.Output) else None
    known = rule(node) if rule else ()
    for index, x in enumerate(node.operands):
        if x is None or not (shape := x.type.shape):
            continue
        for result in results:
            new = _shape(result) or ()
            if isinstance(node, _KEEP_AXES) and len(shape) == len(new):
                yield x, result, {axis: axis for axis in range(len(shape))}
            elif isinstance(node, op.View) and index == 0:
                # Adding and dropping axes of size 1 keeps the others.
                ours, theirs = ([a for a, size in enumerate(s) if size != 1] for s in (shape, new))
                if [shape[axis] for axis in ours] == [new[axis] for axis in theirs]:
                    yield x, result, dict(zip(ours, theirs, strict=True))
            elif index < len(known) and (route := known[index]):
                yield x, result, {a: end for a, end in enumerate(route) if isinstance(end, int)}


def _shape(node: Node) -> Shape | None:
    return (node.x if isinstance(node, op.Output) else node).type.shape
