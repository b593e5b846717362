"""Operators that leave every element where it is, and Pads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.nodes import Act, Const, Node, i32
from circleopt.passes.simplify.arithmetic import is_exact_in_any_order
from circleopt.passes.simplify.shapes import known_shape, viewed
from circleopt.passes.simplify.windows import window_of
from circleopt.phase import rewrite
from circleopt.shape_infer.movement import permutation
from circleopt.shape_infer.neural import reduced_axes
from circleopt.shape_infer.rules import ints


@rewrite(
    *(op.Squeeze, op.ExpandDims, op.Slice, op.StridedSlice, op.Gather, op.Split, op.SplitV),
    *(op.Unpack, op.Pack, op.Concatenation, op.AddN, op.Padded, op.Tile, op.BroadcastTo),
    *(op.ReverseV2, op.DepthToSpace, op.SpaceToDepth, op.Resize, op.MaxPool2D, op.AveragePool2D),
    op.Reduce,
)
def remove_idle_movement(n: Node) -> Node | None:
    """Drop an operator that keeps its elements in order, or make it a Reshape."""
    xs: Sequence[Node] = getattr(n, "xs", None) or [n.x]  # type: ignore[attr-defined]
    if len(xs) != 1 or len(n.results) != 1:
        return None
    x, result = xs[0], n.results[0]
    if x.type.quantization != result.type.quantization or not _keeps_order(n, x):
        return None
    if isinstance(n, op.Padded | op.Tile | op.Split | op.SplitV | op.AddN):
        return x  # even where the sizes are unknown
    return viewed(x, result.type.shape)


def _keeps_order(n: Node, x: Node) -> bool:
    if getattr(n, "fused_activation_function", Act.NONE) is not Act.NONE:
        return False
    shape: Any = x.type.shape
    match n:
        case op.Slice() | op.StridedSlice() | op.Gather():
            if n.type.element_count != x.type.element_count:
                return False
            window = window_of(n)
            return window is not None and not window.cut_axes
        case op.Padded():
            return set(ints(n.paddings) or [1]) == {0}
        case op.Tile():
            return set(ints(n.multiples) or [0]) == {1}
        case op.BroadcastTo():
            return known_shape(x) is not None and n.type.element_count == x.type.element_count
        case op.ReverseV2():
            axes = ints(n.axis)
            return bool(axes and shape and all(shape[axis % len(shape)] == 1 for axis in axes))
        case op.DepthToSpace() | op.SpaceToDepth():
            return n.block_size == 1
        case op.Resize():
            return bool(shape) and ints(n.size) == shape[1:3] and x.type.dtype.is_float
        case op.Pool():
            return n.filter_height == n.filter_width == n.stride_h == n.stride_w == 1
        case op.Reduce():
            reduced = reduced_axes(n)
            idle = reduced is not None and all(shape[axis] == 1 for axis in reduced)
            return idle and is_exact_in_any_order(n)
    return True


def _filler(n: op.Padded) -> Any:
    """The stored value that a Pad fills with, if it is a constant."""
    value = getattr(n, "value", None)
    if value is None:
        return _zero(n)
    same_scale = value.type.quantization == n.type.quantization
    return value.uniform if isinstance(value, Const) and same_scale else None


def _zero(n: Node) -> int:
    return (n.type.quantization.zero_points or (0,))[0] if n.type.quantization else 0


@rewrite(op.Pad, op.PadV2)
def merge_pads(n: op.Pad | op.PadV2) -> Node | None:
    """Merge two stacked Pads that fill with the same value."""
    inner = n.x
    if not isinstance(inner, op.Pad | op.PadV2) or _filler(n) is None:
        return None
    first, then = ints(inner.paddings), ints(n.paddings)
    if first is None or then is None or _filler(inner) != _filler(n):
        return None
    totals = [a + b for a, b in zip(first, then, strict=True)]
    return n.with_fields(x=inner.x, paddings=i32(zip(totals[::2], totals[1::2], strict=True)))


@rewrite(op.PadV2)
def substitute_padv2_to_pad(n: op.PadV2) -> Node | None:
    """Turn a PadV2 into a Pad if it fills with zero, or if a MaxPool cannot tell the difference."""
    filler, zero = _filler(n), _zero(n)
    if filler is None or not filler <= zero:
        return None
    if filler < zero and not (_is_never_negative(n.x) and _only_max_pooled(n)):
        return None
    return op.Pad(n.x, n.paddings)


def _is_never_negative(x: Node) -> bool:
    while isinstance(x, op.Transpose | op.View) and x.type.quantization == x.x.type.quantization:
        x = x.x
    if isinstance(x, op.Relu | op.Relu6 | op.Relu0To1):
        return True
    clamped = getattr(x, "fused_activation_function", None) in (Act.RELU, Act.RELU6)
    return clamped and isinstance(x, op.Conv2D | op.DepthwiseConv2D | op.Add | op.Mul)


def _only_max_pooled(pad: op.PadV2) -> bool:
    """Whether all that reads a Pad is a MaxPool whose every window holds a real element."""
    flat = ints(pad.paddings)
    if flat is None or len(flat) != 8 or known_shape(pad.x) is None:
        return False
    widest = list(map(max, flat[::2], flat[1::2]))
    node: Node = pad
    while len(node.uses) == 1:
        match node := node.users[0]:
            case op.Transpose() if perm := permutation(node):
                widest = [widest[axis] for axis in perm]
            case op.MaxPool2D(padding=op.Padding.VALID):
                window = (1, node.filter_height, node.filter_width, 1)
                return all(margin < size for margin, size in zip(widest, window, strict=True))
            case _:
                break
    return False
