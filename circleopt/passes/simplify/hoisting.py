"""Doing less work: tensors shrink earlier and grow later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.activations import stops_nan_by_broadcast
from circleopt.analysis.axes import inverse, moved_axes, named_axes, permutation
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import has_one_scale
from circleopt.analysis.shapes import known_shape
from circleopt.analysis.slices import Section, section_of
from circleopt.analysis.weights import takes_differences
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Act, Const, Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType, dim

_needs: Table[Callable[[Any, Section], Sequence[Section] | None]] = Table()
"""For a section of an operator's result, the sections of its leading operands that give it."""


@rewrite(op.Slice, op.StridedSlice, op.Gather)
def hoist_slice(n: Node) -> Node | None:
    """Slice ahead of the operators whose result is mostly thrown away, as with a class token."""
    source: Node = n.x  # type: ignore[attr-defined]
    rule = _needs.find(type(source))
    if rule is None or len(source.uses) > 1 or stored_constant(source):
        return None
    # Quantized kernels may round otherwise on a smaller tensor.
    if source.type.quantization and not (isinstance(source, op.Movement) and has_one_scale(source)):
        return None
    if any(x and known_shape(x) is None for x in source.operands) or stops_nan_by_broadcast(source):
        return None
    section = section_of(n)
    needs = section and _share(section) <= 1 / 2 and rule(source, section)
    if not section or not needs:
        return None
    cut = {need for need in needs if need.cut_axes}
    if not all(map(_can_be_cut, cut)):
        return None
    if sum(not isinstance(need.source, Const) for need in cut) > 1 and _share(section) > 1 / 4:
        return None  # the second slice would cost what the first saves
    parts = {need: sliced(need) for need in needs}
    if None in parts.values():
        return None
    operands = [*(parts[need] for need in needs), *source.operands[len(needs) :]]
    smaller = operands[0] if isinstance(source, op.Reshape) else source.with_operands(operands)
    return smaller and reshape(smaller, n.type.shape)


def _share(section: Section) -> float:
    """The part of the source that is taken; a dynamic axis is taken to be long."""
    share = 1.0
    for axis in section.cut_axes:
        length, size = section.shape[axis], Section.whole(section.source).shape[axis]
        if isinstance(length, int):
            share *= length / (dim.declared(size) or 8 * length)
    return share


def _can_be_cut(need: Section) -> bool:
    """Weights that folding will not slice would be sliced on every run."""
    x = need.source
    if isinstance(x, op.Encoded) or not has_one_scale(x):
        return False
    return isinstance(x, Const) or not stored_constant(x)


def _broadcast(x: Node, section: Section) -> Section:
    """What is needed of an operand that is broadcast to the section's source."""
    whole, cut = Section.whole(x), section.cut_axes
    missing = len(section.spans) - len(whole.spans)
    spans = (
        section.spans[axis] if axis in cut and span.length != 1 else span
        for axis, span in enumerate(whole.spans, missing)
    )
    return Section(x, tuple(spans))


def _is_static_where_cut(n: Node, section: Section) -> bool:
    """An operand's dynamic size may be 1 and broadcast, unless it is the result's own."""
    shape: Any = n.type.shape
    for x in n.operands:
        sizes = (1,) * len(shape) + ((x and x.type.shape) or ())
        if any(sizes[axis - len(shape)] not in (1, shape[axis]) for axis in section.cut_axes):
            return False
    return True


@_needs(op.Elementwise)
def _elementwise(n: Node, section: Section) -> list[Section] | None:
    if not _is_static_where_cut(n, section):
        return None
    return [_broadcast(x, section) for x in n.operands if x]


@_needs(op.Rowwise, op.FullyConnected)
def _rows(n: op.Rowwise | op.FullyConnected, section: Section) -> list[Section] | None:
    whole = Section.whole(n.x)
    if len(whole.spans) - 1 in section.cut_axes or whole.shape[:-1] != (n.type.shape or ())[:-1]:
        return None
    return [Section(n.x, (*section.spans[:-1], whole.spans[-1]))]


@_needs(op.BatchMatMul)
def _product(n: op.BatchMatMul, section: Section) -> list[Section] | None:
    rank = len(section.spans)
    if min(section.cut_axes) < rank - 2 or n.y.type.dtype is not DType.FLOAT32:
        return None
    x, y = Section.whole(n.x), Section.whole(n.y)
    return [
        x.with_span(len(x.spans) - 2 + n.adj_x, section.spans[-2]),
        y.with_span(len(y.spans) - 1 - n.adj_y, section.spans[-1]),
    ]


@_needs(op.Reduce)
def _reduce(n: op.Reduce, section: Section) -> list[Section] | None:
    if (axes := named_axes(n)) is None:
        return None
    whole = Section.whole(n.x)
    kept = [axis for axis in range(len(whole.spans)) if n.keep_dims or axis not in axes]
    for axis in section.cut_axes:
        whole = whole.with_span(kept[axis], section.spans[axis])
    return [whole]


@_needs(op.Transpose)
def _transpose(n: op.Transpose, section: Section) -> list[Section] | None:
    perm = permutation(n)
    return [Section(n.x, tuple(section.spans[axis] for axis in inverse(perm)))] if perm else None


@_needs(op.Reshape)
def _reshape(n: op.Reshape, section: Section) -> list[Section] | None:
    whole = Section.whole(n.x)
    if (places := moved_axes(n, whole.shape, section.cut_axes)) is None:
        return None
    for axis, place in zip(section.cut_axes, places, strict=True):
        whole = whole.with_span(place, section.spans[axis])
    return [whole]


def _mixes_channels_only(n: Node) -> bool:
    """Whether a float layer works on each pixel or row alone, and keeps the other axes."""
    match n:
        case op.Conv2D(filter=weights, stride_h=1, stride_w=1):
            fits = (weights.type.shape or ())[1:3] == (1, 1)
        case op.FullyConnected(weights=weights):
            fits = (known_shape(n) or (None,))[:-1] == (n.x.type.shape or ())[:-1]
        case _:
            return False
    return fits and n.type.dtype is weights.type.dtype is DType.FLOAT32


@rewrite(op.AveragePool2D, op.Mean, inexact=True)
def hoist_average(n: op.AveragePool2D | op.Mean) -> Node | None:
    """Average ahead of a 1x1 convolution or FullyConnected, which then has less to do."""
    layer: Any = n.x
    if len(layer.uses) > 1 or not _mixes_channels_only(layer):
        return None
    if layer.fused_activation_function is not Act.NONE or known_shape(layer) is None:
        return None
    if isinstance(weights := layer.operands[1], Const) and takes_differences(layer, weights, 0):
        return None
    if isinstance(n, op.AveragePool2D):
        pooled = n.with_fields(x=layer.x, fused_activation_function=Act.NONE)
        replacement: Node = layer.with_fields(
            x=pooled, fused_activation_function=n.fused_activation_function
        )
        return replacement if n.stride_h * n.stride_w > 1 else None
    axes, rank = named_axes(n), n.x.type.rank or 0
    if not axes or axes[-1] == rank - 1:
        return None
    if isinstance(layer, op.FullyConnected) and rank - len(axes) >= 2:
        return layer.with_fields(x=n.with_fields(x=layer.x))
    mean = op.Mean(layer.x, i32(axes), keep_dims=True)
    return reshape(layer.with_fields(x=mean), known_shape(n))


@rewrite(op.Conv2D, op.Unary, inexact=True)
def sink_resize(n: op.Conv2D | op.Unary) -> Node | None:
    """Enlarge an image after the 1x1 convolution or activation that reads it, not before."""
    resize = n.x
    if not isinstance(resize, op.Resize) or len(resize.uses) > 1:
        return None
    before, after = resize.x.type.static_shape, n.type.static_shape
    if not before or not after or before[1] * before[2] >= after[1] * after[2]:
        return None
    if not n.type.dtype is resize.type.dtype is DType.FLOAT32:
        return None
    linear = isinstance(n, op.Conv2D) and n.fused_activation_function is Act.NONE
    if not (linear or isinstance(resize, op.ResizeNearestNeighbor)):
        return None
    # Resizing a channel more costs about as much as convolving 16.
    if isinstance(n, op.Conv2D) and not (
        _mixes_channels_only(n) and before[3] >= min(after[3], 16)
    ):
        return None
    return resize.with_fields(x=n.with_fields(x=resize.x))
