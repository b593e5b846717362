"""At which sizes of its dynamic axes a graph works. LiteRT allocates the stored ones on loading."""

from __future__ import annotations

from collections.abc import Mapping

from circleopt import nodes as op
from circleopt.analysis.windows import margins_of
from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.shape_infer import infer
from circleopt.types import dim

_TRIED = [1 << power for power in range(16)]
# The operators that can fail because an axis is short or does not divide.
_DEMANDING = (
    *(op.MirrorPad, op.Conv2D, op.DepthwiseConv2D, op.Conv3D, op.Pool, op.Reshape, op.Split),
    *(op.SplitV, op.SpaceToDepth, op.TopKV2, op.Slice),
)

Axis = str | tuple[int, int]
"""A name, or for an axis without one, the number of its input and its position."""


def store_workable_sizes(graph: Graph) -> None:
    """Give each dynamic axis the smallest power of two at which every operator has a result."""
    axes = set(_all_axes(graph))
    if not axes or not any(isinstance(node, _DEMANDING) for node in graph.nodes):
        return
    if _works(graph, dict.fromkeys(axes, 1)):
        return
    # A batch axis is tried at 1 first: it is rarely the cause, and multiplies every size.
    leading = {str(x.type.shape[0]) for x in graph.inputs if x.type.shape and x.type.rank != 1}
    leading_axes = {a for a in axes if a in leading or (isinstance(a, tuple) and not a[1])}
    choices = (
        {axis: 1 if axis in kept else size for axis in axes}
        for kept in dict.fromkeys([frozenset(leading_axes), frozenset()])
        if kept != axes
        for size in _TRIED[1:]
    )
    if sizes := next((each for each in choices if _works(graph, each)), None):
        for index, x in enumerate(graph.inputs):
            if x.type.shape and _axes(x, index):
                signature = tuple(size if isinstance(size, int) else -1 for size in x.type.shape)
                stored = {"shape": _sized(x, index, sizes), "shape_signature": signature}
                graph.describe(x, extras={**x.extras, "stored_shape": stored})


def works_at_any_size(graph: Graph) -> bool:
    """Judged from the smallest sizes, and from unequal ones that divide by nothing."""
    axes = _all_axes(graph)
    trials = dict.fromkeys(axes, 1), {axis: 101 + 210 * i for i, axis in enumerate(axes)}
    return not axes or all(_works(graph, sizes) for sizes in trials)


def _all_axes(graph: Graph) -> list[Axis]:
    return list(dict.fromkeys(a for i, x in enumerate(graph.inputs) for a in _axes(x, i)))


def _axes(x: op.Input, index: int) -> list[Axis]:
    return [
        axis
        for position, size in enumerate(x.type.shape or ())
        for axis in ([(index, position)] if size is None else dim.symbols(size))
    ]


def _sized(x: op.Input, index: int, sizes: Mapping[Axis, int]) -> tuple[dim.Dim, ...]:
    names = {axis: size for axis, size in sizes.items() if isinstance(axis, str)}
    return tuple(
        sizes[index, position] if size is None else dim.substitute(size, names)
        for position, size in enumerate(x.type.shape or ())
    )


def _works(graph: Graph, sizes: Mapping[Axis, int]) -> bool:
    twin = graph.with_fields(name=f"{graph.name}, sized")
    for index, x in enumerate(twin.inputs):
        if x.type.shape:
            twin.set_type(x, x.type.with_shape(_sized(x, index, sizes)))
    for node in twin.operators():
        try:
            infer(node)
        except ShapeError:
            return False
        match node:
            case op.MirrorPad(source, paddings):
                pairs = zip(margins_of(paddings) or (), source.type.shape or (), strict=False)
                if any(isinstance(size, int) and max(pair) >= size for pair, size in pairs):
                    return False
            case op.Conv2D() | op.DepthwiseConv2D() | op.Conv3D() | op.Pool():
                if node.type.element_count == 0:
                    return False
    return True
