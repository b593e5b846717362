"""Arithmetic that does nothing, or that one operator less can do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import ACTIVATIONS, CLAMPS, activation_of
from circleopt.analysis.axes import named_axes
from circleopt.analysis.shapes import broadcasts_to, known_shape, rank_of
from circleopt.builder.movement import reshape
from circleopt.nodes import Act, Const, Node, i32
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType

# The operand that leaves the other as it is, and whether it does so from the left too.
_NEUTRAL: dict[type, tuple[Any, bool]] = {
    op.Add: (0, True), op.Sub: (0, False), op.Mul: (1, True), op.Div: (1, False),
    op.Pow: (1, False), op.Maximum: (-math.inf, True), op.Minimum: (math.inf, True),
    op.LogicalAnd: (True, True), op.LogicalOr: (False, True),
}  # fmt: skip


def is_all(node: Node, value: Any) -> bool:
    return isinstance(node, Const) and node.type.quantization is None and node.uniform == value


def unbroadcast(x: Node, n: Node) -> Node | None:
    """Operand `x` in the place of `n`, if the other operands cannot make `n` any larger."""
    wide = x.type.shape and (1,) * (rank_of(n) - rank_of(x)) + x.type.shape
    wide = (1,) * rank_of(n) if wide == () else wide
    if not all(broadcasts_to(y.type.shape, wide) for y in n.operands if y and y is not x):
        return None
    return x if x.type.rank == n.type.rank else reshape(x, n.type.shape)


@rewrite(*_NEUTRAL)
def remove_neutral_operand(n: op.Binary) -> Node | None:
    """Drop x + 0, x - 0, x * 1, x / 1 and the like."""
    neutral, commutes = _NEUTRAL[type(n)]
    if is_all(n.y, neutral):
        x = n.x
    elif commutes and is_all(n.x, neutral):
        x = n.y
    else:
        return None
    if n.type.quantization or x.type.dtype is not n.type.dtype or not (kept := unbroadcast(x, n)):
        return None
    activation = activation_of(n)
    if activation is Act.NONE:
        return kept
    return ACTIVATIONS[activation](x) if activation in CLAMPS and kept is x else None


@rewrite(op.Neg, op.LogicalNot, op.Add, op.Sub, op.Select, op.SelectV2)
def remove_negation(n: Node) -> Node | None:
    """Cancel two negations, and let an operator that can absorb one do so."""
    if n.type.quantization:
        return None
    match n:
        case op.Neg(op.Neg(x)) | op.LogicalNot(op.LogicalNot(x)):
            return x
        case op.Add(x, op.Neg(y)) | op.Add(op.Neg(y), x):
            return op.Sub(x, y, fused_activation_function=n.fused_activation_function)
        case op.Sub(x, op.Neg(y)):
            return op.Add(x, y, fused_activation_function=n.fused_activation_function)
        case op.Select(op.LogicalNot(test), x, y) | op.SelectV2(op.LogicalNot(test), x, y):
            return n.with_fields(condition=test, x=y, y=x)
    return None


@rewrite(op.Select, op.SelectV2)
def remove_constant_select(n: op.Select | op.SelectV2) -> Node | None:
    """Replace a Select that always picks the same operand by that operand."""
    if n.x is n.y or is_all(n.condition, True):
        chosen = n.x
    elif is_all(n.condition, False):
        chosen = n.y
    else:
        return None
    if isinstance(n, op.Select):
        return chosen if chosen.type.fits(n.type) else None
    return unbroadcast(chosen, n)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if not all(
        dtype is DType.BOOL or dtype.is_integer or dtype.is_float for dtype in (wide, narrow)
    ):
        return False
    if wide.is_float and narrow.is_integer:  # numpy would let float64 stand for int64
        return narrow.bits < wide.bits and wide in (DType.FLOAT32, DType.FLOAT64)
    return min(wide.bits, narrow.bits) >= 8 and bool(np.can_cast(narrow.numpy, wide.numpy))


@rewrite(op.Cast)
def remove_unnecessary_cast(n: op.Cast) -> Node | None:
    """Drop a Cast to the operand's own type, and one that only widens ahead of another."""
    match n.x:
        case x if x.type.dtype is n.type.dtype:
            return x
        case op.Cast(x) if _holds_all(n.x.type.dtype, x.type.dtype) and not x.type.quantization:
            if x.type.dtype is n.type.dtype:
                return x
            # Out of range, a float saturates where an integer wraps around.
            wraps = n.x.type.dtype.is_float and x.type.dtype.is_integer and n.type.dtype.is_integer
            return None if wraps else n.with_fields(x=x)
    return None


def is_exact_in_any_order(n: op.Reduce) -> bool:
    """Whether a reduction may be regrouped: integer means and quantized sums round each time."""
    if n.type.quantization or n.x.type.quantization:
        picks = isinstance(n, op.ReduceMax | op.ReduceMin)
        return picks and n.type.quantization == n.x.type.quantization
    return n.type.dtype.is_float or not isinstance(n, op.Mean)


@rewrite(op.Reduce, inexact=True)
def merge_reductions(n: op.Reduce) -> Node | None:
    """Merge two stacked Means, Sums or other reductions of one kind."""
    inner = n.x
    if not isinstance(inner, type(n)) or len(inner.uses) > 1:
        return None
    first, then = named_axes(inner), named_axes(n)
    if first is None or then is None or not all(map(is_exact_in_any_order, (n, inner))):
        return None
    left = [axis for axis in range(inner.x.type.rank or 0) if inner.keep_dims or axis not in first]
    axes = {*first, *(left[axis] for axis in then)}
    merged = n.with_fields(x=inner.x, axes=i32(sorted(axes)))
    if inner.keep_dims == n.keep_dims:
        return merged
    return reshape(merged, known_shape(n))
