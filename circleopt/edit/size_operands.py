"""Updating the constants and options in which operators store their operands' sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.constants import stored_constant
from circleopt.edit.factors import Axis, changes, has_samples, new_size, old_size
from circleopt.errors import ShapeError, printable, warn
from circleopt.nodes import Const, Node
from circleopt.nodes.dispatch import Table
from circleopt.shape_infer import typed
from circleopt.types import Dim, Shape, Type, dim
from circleopt.types.tensor import shape_text

LARGEST_REPEATED_BYTES = 1 << 28
_SHORT_AXIS = 4  # up to this size, index 1 may as well mean a half or a quarter


class Known(NamedTuple):
    """What resizing has found out about the tensors before an operator."""

    axes: Callable[[Node], Sequence[Axis]]
    image_sizes: dict[Shape, set[Shape]]
    """For each old height and width of an image, the new ones that such images have."""


resized_fields: Table[Callable[[Any, Known], dict[str, Any]]] = Table()
"""The fields to change. The operator still has its old type; its operands have their new ones."""


def sizes_constant(like: Node, sizes: Sequence[Dim]) -> Const:
    if not all(isinstance(size, int) for size in sizes):
        raise ShapeError(f"its constant would have to be {shape_text(sizes)}")
    return Const(np.array(sizes), type=Type(like.type.dtype))


def _constant_ints(node: Node) -> list[Any] | None:
    return list(node.ints) if isinstance(node, Const) and node.ints is not None else None


@resized_fields(op.BroadcastTo)
def _broadcast_to(n: op.BroadcastTo, known: Known) -> dict[str, Any]:
    if (sizes := _constant_ints(n.shape)) is None:
        return {}
    axes = known.axes(n.x)
    for index, axis in enumerate(axes, -len(axes)):
        sizes[index] = new_size(axis) if changes(axis) else sizes[index]
    return {"shape": sizes_constant(n.shape, sizes)}


@resized_fields(op.TransposeConv, op.Conv3DTranspose)
def _transpose_conv(n: op.TransposeConv | op.Conv3DTranspose, known: Known) -> dict[str, Any]:
    if (sizes := _constant_ints(n.output_shape)) is None:
        return {}
    depth = [n.stride_d] if isinstance(n, op.Conv3DTranspose) else []
    strides = [1, *depth, n.stride_h, n.stride_w, 0]
    grown = [
        dim.add(size, dim.mul(stride, dim.sub(new_size(axis), old_size(axis))))
        for size, stride, axis in zip(sizes, strides, known.axes(n.x), strict=True)
    ]
    return {"output_shape": sizes_constant(n.output_shape, grown)}


@resized_fields(op.Resize)
def _resize(n: op.Resize, known: Known) -> dict[str, Any]:
    """The size is either a multiple of the operand's, or that of an image further up."""
    space, size = known.axes(n.x)[1:3], _constant_ints(n.size)
    if size is None or len(space) != 2:
        return {}
    alike = known.image_sizes.get(tuple(size), set())
    scaled = tuple(map(_scaled, size, space))
    moves = any(map(changes, space))
    if scaled in alike or not (moves or alike):
        chosen = scaled
    elif not alike and None not in scaled:
        chosen = scaled
        warn(f"{_label(n)} is taken to scale its operand, and now gives {shape_text(chosen)}")
    elif len(alike) == 1 and (None in scaled or not moves):
        (chosen,) = alike
    else:
        before, after = (shape_text(list(map(of, space))) for of in (old_size, new_size))
        raise ShapeError(f"it resized {before} to {size}, which does not tell the size for {after}")
    return {"size": sizes_constant(n.size, chosen)}


def _scaled(size: int, axis: Axis) -> Dim:
    old, new = old_size(axis), new_size(axis)
    if not changes(axis):
        return size
    if up := dim.exact_div(size, old):
        return dim.mul(new, up)
    return dim.exact_div(new, dim.exact_div(old, size))


@resized_fields(op.Pool)
def _pool(n: op.Pool, known: Known) -> dict[str, Any]:
    space, window = known.axes(n.x)[1:3], [n.filter_height, n.filter_width]
    if not any(map(changes, space)) or list(map(old_size, space)) != window:
        return {}
    halves = isinstance(n, op.MaxPool2D) and max(window) < _SHORT_AXIS
    if halves or (n.type.shape or ())[1:3] != (1, 1):
        return {}
    height, width = sizes_constant(op.i32(0), list(map(new_size, space))).ints or ()
    warn(f"{_label(n)} covered its whole image, and now covers {height} by {width}")
    return {"filter_height": height, "filter_width": width, "padding": op.Padding.VALID}


def _label(n: Node) -> str:
    return f'{n.code} "{printable(n.name)}"' if n.name else n.code


@resized_fields(op.Mul, op.Div)
def _mean(n: op.Mul | op.Div, known: Known) -> dict[str, Any]:
    """Converters write a mean as a Sum over its number of elements."""
    for total, scale, field in ((n.x, n.y, "y"), (n.y, n.x, "x"))[: 1 + isinstance(n, op.Mul)]:
        while isinstance(total, op.View):
            total = total.x
        if not isinstance(total, op.Sum) or not isinstance(scale, Const):
            continue
        axes = [known.axes(total.x)[axis] for axis in named_axes(total) or ()]
        old, new = (dim.mul(*map(size, axes)) for size in (old_size, new_size))
        if old == new:
            continue
        if total.type.quantization or not isinstance(new, int) or not isinstance(old, int):
            raise ShapeError(f"it scales a sum of {old} elements, which now has {new}")
        power = -1 if isinstance(n, op.Mul) else 1
        if scale.type.dtype.is_float and math.isclose(scale.uniform or 0, old**power, rel_tol=1e-5):
            return {field: Const(np.full(scale.shape, new**power), type=scale.type)}
    return {}


@resized_fields(op.Slice)
def _slice(n: op.Slice, known: Known) -> dict[str, Any]:
    begin, size = _constant_ints(n.begin), _constant_ints(n.size)
    if begin is None or size is None:
        return {}
    for index, axis in enumerate(known.axes(n.x)):
        if changes(axis):
            start = _moved(begin[index], axis)
            if size[index] != -1:
                stop = _moved(begin[index] + size[index], axis)
                open_ended = stop == new_size(axis) and not isinstance(stop, int)
                size[index] = -1 if open_ended else dim.sub(stop, start)
            begin[index] = start
    return {"begin": sizes_constant(n.begin, begin), "size": sizes_constant(n.size, size)}


@resized_fields(op.StridedSlice)
def _strided_slice(n: op.StridedSlice, known: Known) -> dict[str, Any]:
    begin, end, strides = _constant_ints(n.begin), _constant_ints(n.end), _constant_ints(n.strides)
    if begin is None or end is None or strides is None:
        return {}
    axes, end_mask = list(known.axes(n.x)), n.end_mask
    named = [i for i in range(len(begin)) if not (n.new_axis_mask | n.ellipsis_mask) >> i & 1]
    for place, i in enumerate(named):
        after_ellipsis = n.ellipsis_mask & (1 << i) - 1
        axis = axes[place - len(named) if after_ellipsis else place]
        if not changes(axis):
            continue
        masked = (n.begin_mask & n.end_mask) >> i & 1
        if (n.offset or strides[i] < 0) and not masked:
            raise ShapeError("its bounds do not tell what to take of an axis of another size")
        if not n.begin_mask >> i & 1 and not 0 < begin[i] < strides[i]:
            begin[i] = _from_end(_moved(begin[i], axis), axis)
        if not (n.end_mask | n.shrink_axis_mask) >> i & 1:
            stop = _moved(end[i], axis)
            if stop == new_size(axis) and not isinstance(stop, int):
                end_mask |= 1 << i
            else:
                end[i] = _from_end(stop, axis)
        elif n.shrink_axis_mask >> i & 1:
            end[i] = begin[i] + 1
    return {
        "begin": sizes_constant(n.begin, begin),
        "end": sizes_constant(n.end, end),
        "end_mask": end_mask,
    }


def _moved(bound: int, axis: Axis) -> Dim:
    """A slice's bound at the new size. Only one at or next to an end of the axis is clear."""
    old, new = old_size(axis), new_size(axis)
    if isinstance(old, int):
        if bound == 0 or -old < bound < 0:
            return bound
        if abs(bound) >= old:
            return new if bound > 0 else 0
        if bound in (1, old - 1) and old > _SHORT_AXIS and not has_samples(axis):
            return 1 if bound == 1 else dim.sub(new, 1)
    raise ShapeError(f"it cut an axis of {old} at {bound}, which does not tell where to cut {new}")


def _from_end(bound: Dim, axis: Axis) -> Dim:
    return bound if isinstance(bound, int) else dim.sub(bound, new_size(axis))


def repeated(x: Node, place: int, axis: Axis) -> Node | None:
    """A constant that changes as `axis` does, if it is the same all along the changing factors."""
    constant, sizes = stored_constant(x), [factor.new for factor in axis]
    if constant is None or not all(isinstance(size, int) for size in sizes):
        return None
    quantization = constant.type.quantization
    if constant.shape[place] != old_size(axis) or (quantization and not quantization.per_tensor):
        return None
    outer, inner = constant.shape[:place], constant.shape[place + 1 :]
    type = constant.type.with_shape([*outer, new_size(axis), *inner])
    if not type.dtype.bits or type.byte_count() > LARGEST_REPEATED_BYTES:
        return None
    olds: Any = [factor.old for factor in axis]
    news: Any = sizes
    array = constant.array.reshape(*outer, *olds, *inner)
    first = array[(*[slice(None)] * place, *(slice(1 if f.changes else None) for f in axis))]
    if not (array == first).all():
        return None
    values = np.broadcast_to(first, (*outer, *news, *inner)).reshape(type.static_shape or ())
    grown = Const(values, type=type)
    return grown if x is constant else typed(x.with_fields(x=grown))
