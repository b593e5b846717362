"""At which sizes of its dynamic axes a graph works. LiteRT allocates the stored ones on loading."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from circleopt import nodes as op
from circleopt.analysis.required_sizes import required_sizes
from circleopt.analysis.windows import margins_of
from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.shape_infer import infer
from circleopt.types import Shape, dim

_TRIED = [1 << power for power in range(16)]
# The operators that can fail because an axis is short or does not divide.
_DEMANDING = (
    *(op.MirrorPad, op.Conv2D, op.DepthwiseConv2D, op.Conv3D, op.Pool, op.Reshape, op.Split),
    *(op.SplitV, op.SpaceToDepth, op.TopKV2, op.Slice),
)


def store_workable_sizes(graph: Graph) -> None:
    """Give each dynamic axis the size that weights dictate, or else the smallest that works."""
    shapes = _named_shapes(graph)
    if not (axes := _axes(shapes)):
        return
    named = graph if shapes == [x.type.shape for x in graph.inputs] else _sized(graph, {})
    required = required_sizes(named) if named else {}
    if not required and not any(isinstance(node, _DEMANDING) for node in graph.nodes):
        return
    # A batch axis is tried at 1 first: it is rarely the cause, and multiplies every size.
    batches = {str(shape[0]): 1 for shape in shapes if shape and len(shape) > 1}
    choices = (
        tuple((kept | dictated).get(axis, size) for axis in axes)
        for dictated in (required, {})
        for kept in (batches, {})
        for size in _TRIED
    )
    trials = (dict(zip(axes, choice, strict=True)) for choice in dict.fromkeys(choices))
    sizes = next((each for each in trials if _sized(graph, each)), {})
    if set(sizes.values()) <= {1}:
        return
    for x, shape in zip(graph.inputs, shapes, strict=True):
        if shape and x.type.static_shape is None:
            signature = tuple(size if isinstance(size, int) else -1 for size in shape)
            stored = tuple(dim.substitute(size, sizes) for size in shape)
            stored_shape = {"shape": stored, "shape_signature": signature}
            graph.describe(x, extras={**x.extras, "stored_shape": stored_shape})


def works_at_any_size(graph: Graph) -> bool:
    """Judged from the smallest sizes, and from unequal ones that divide by nothing."""
    axes = _axes(_named_shapes(graph))
    trials = dict.fromkeys(axes, 1), {axis: 101 + 210 * i for i, axis in enumerate(axes)}
    return not axes or all(_sized(graph, sizes) for sizes in trials)


def _named_shapes(graph: Graph) -> list[Shape | None]:
    """The inputs' shapes, with a name for each axis that has none."""
    return [
        x.type.shape
        and tuple(
            dim.symbol(f"{axis} of {index}") if size is None else size
            for axis, size in enumerate(x.type.shape)
        )
        for index, x in enumerate(graph.inputs)
    ]


def _axes(shapes: Iterable[Shape | None]) -> list[str]:
    sizes = (size for shape in shapes for size in shape or ())
    return list(dict.fromkeys(name for size in sizes for name in dim.symbols(size)))


def _sized(graph: Graph, sizes: Mapping[str, int]) -> Graph | None:
    """A copy that is typed for these sizes, if every operator then has a result."""
    twin = graph.with_fields(name=f"{graph.name}, sized")
    for x, shape in zip(twin.inputs, _named_shapes(graph), strict=True):
        if shape:
            twin.set_type(x, x.type.with_shape(dim.substitute(size, sizes) for size in shape))
    for node in twin.operators():
        try:
            infer(node)
        except ShapeError:
            return None
        match node:
            case op.MirrorPad(source, paddings):
                pairs = zip(margins_of(paddings) or (), source.type.shape or (), strict=False)
                if any(isinstance(size, int) and max(pair) >= size for pair, size in pairs):
                    return None
            case op.Conv2D() | op.DepthwiseConv2D() | op.Conv3D() | op.Pool():
                if node.type.element_count == 0:
                    return None
    return twin
