"""Which operators commute with an affine function, and what it becomes on their other side."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.axes import inverse, named_axes, permutation
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.affine import MOST_ELEMENTS, Affine
from circleopt.types import Shape
from circleopt.types.dtype import Array

_AVERAGING = (op.Mean, op.AveragePool2D, op.ResizeBilinear)
_LINEAR = (op.Sum, op.Pad)
_RECTIFYING = (op.Relu, op.LeakyRelu, op.PRelu)
COMMUTING = (op.Selects, *_AVERAGING, *_LINEAR, *_RECTIFYING, op.MaxPool2D, op.ReduceMax)


def passes_activation(n: Node, f: Affine) -> bool:
    return activation_of(n) is Act.NONE or (activation_of(n) is Act.RELU and f.keeps_sign)


def commutes_with_shift(n: Node) -> bool:
    return not isinstance(n, _LINEAR + _RECTIFYING) and activation_of(n) is Act.NONE


def commuted(n: Node, f: Affine, *, upward: bool) -> Affine | None:
    """For one of the COMMUTING: the g with f(n(x)) = n(g(x)), or downward n(f(x)) = g(n(x))."""
    if not passes_activation(n, f) or (
        f.shifts and not (commutes_with_shift(n) and f.shift_can_move)
    ):
        return None
    if isinstance(n, (*_RECTIFYING, op.MaxPool2D, op.ReduceMax)) and (f.scale <= 0).any():
        return None
    return f.mapped(lambda values: _relaid(n, values, upward)) if f.rank else f


def _relaid(n: Node, values: Array, upward: bool) -> Array | None:
    before, after = vars(n)["x"].type.shape, n.type.shape
    if before is None or after is None:
        return None
    source, target = (after, before) if upward else (before, after)
    values = values.reshape((1,) * (len(source) - values.ndim) + values.shape)
    match n:
        case op.View():
            return _reshaped(values, source, target)
        case op.Transpose() if (perm := permutation(n)) is not None:
            return values.transpose(inverse(perm) if upward else perm)
        case op.DepthToSpace() if upward and values.size == values.shape[3]:
            return np.tile(values, n.block_size**2)
    pairs = [pair[::-1] if upward else pair for pair in _intact_axes(n, before, after)]
    if math.prod(values.shape[axis] for axis, _ in pairs) != values.size:
        return None
    sizes = {new: values.shape[old] for old, new in pairs}
    return values.reshape([sizes.get(axis, 1) for axis in range(len(target))])


def _intact_axes(n: Node, before: Shape, after: Shape) -> list[tuple[int, int]]:
    """The axes along which `n` leaves each element in its place, in operand and result."""
    axes = list(range(len(before)))
    match n:
        case op.Elementwise() | op.Slice() | op.Padded() if len(before) == len(after):
            axes = [axis for axis in axes if before[axis] == after[axis]]
        case op.Pool() | op.Resize():
            axes = [0, 3]
        case op.Reduce() if (reduced := named_axes(n)) is not None:
            axes = [axis for axis in axes if axis not in reduced]
            if not n.keep_dims:
                return [(axis, place) for place, axis in enumerate(axes)]
        case op.Gather(batch_dims=0):
            return _last_axis(before, after) if n.axis % len(before) < len(before) - 1 else []
        case op.StridedSlice(strides=op.Const(ints=[*strides]), new_axis_mask=0, ellipsis_mask=0):
            kept = not n.shrink_axis_mask >> len(before) - 1 and min(strides, default=1) > 0
            return _last_axis(before, after) if kept else []
        case _:
            axes = []
    return [(axis, axis) for axis in axes]


def _last_axis(before: Shape, after: Shape) -> list[tuple[int, int]]:
    return [(len(before) - 1, len(after) - 1)] if before[-1:] == after[-1:] else []


def _reshaped(values: Array, source: Shape, target: Shape) -> Array | None:
    """Spread over the fewest last axes that hold as many elements in both shapes."""
    first = next(axis for axis, size in enumerate(values.shape) if size > 1)
    tails = {math.prod(tail): tail for tail in _static_tails(target)}
    for tail in reversed(_static_tails(source)):
        count = math.prod(tail)
        if len(source) - len(tail) <= first and count in tails and 0 < count <= MOST_ELEMENTS:
            return np.broadcast_to(values.reshape(values.shape[-len(tail) :]), tail).reshape(
                tails[count]
            )
    return None


def _static_tails(shape: Shape) -> list[list[int]]:
    """Longest first."""
    sizes: list[int] = []
    for size in shape:
        sizes = [*sizes, size] if isinstance(size, int) else []
    return [sizes[start:] for start in range(len(sizes))]
