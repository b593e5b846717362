"""Roots, powers and quotients, in the forms whose kernels are fastest."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of, is_positive, range_of
from circleopt.analysis.shapes import broadcasts_to
from circleopt.nodes import Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import affine_of, f32
from circleopt.passes.fuse.formulas import close, is_bare, is_inner, number, squared
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType


@rewrite(op.Div)
def fuse_rsqrt(n: op.Div) -> Node | None:
    """Turn 1 over a Sqrt into an Rsqrt. Floats keep their values; int16 skips a rounding."""
    if not isinstance(n.y, op.Sqrt) or n.y.type.shape != n.type.shape:
        return None
    if n.type.dtype is DType.FLOAT32:
        return with_activation_of(n, op.Rsqrt(n.y.x)) if number(n.x) == 1 else None
    one, step = n.x, n.x.type.quantization
    if not isinstance(one, op.Const) or not step or not step.per_tensor or any(step.zero_points):
        return None
    if not n.type.dtype is n.y.x.type.dtype is DType.INT16 or activation_of(n) is not op.Act.NONE:
        return None
    return op.Rsqrt(n.y.x) if close([(one.uniform or 0) * step.scales[0]], [1]) else None


@rewrite(op.Div, inexact=True)
def transform_sqrt_div_to_rsqrt_mul(n: op.Div) -> Node | None:
    """Multiply by an Rsqrt in place of dividing by the Sqrt of a positive value."""
    if not isinstance(n.y, op.Sqrt) or not is_inner(n.y) or not is_positive(n.y.x):
        return None
    return with_activation_of(n, op.Mul(n.x, op.Rsqrt(n.y.x)))


@rewrite(op.Square, op.Pow, op.SquaredDifference)
def replace_power_with_mul(
    n: op.Square | op.Pow | op.SquaredDifference, context: Context
) -> Node | None:
    """Multiply in place of Square, SquaredDifference and small powers, whose kernels are slower."""
    if n.type.dtype is not DType.FLOAT32:
        return None
    x = op.Sub(n.x, n.y) if isinstance(n, op.SquaredDifference) else n.x
    if isinstance(n, op.Pow) and (
        context.rounding.feeds_rounding(n) or not broadcasts_to(n.y.type.shape, x.type.shape)
    ):
        return None
    match number(n.y) if isinstance(n, op.Pow) else 2:
        case 2:
            return op.Mul(x, x)
        case 3:
            return op.Mul(op.Mul(x, x), x)
        case 0.5:
            return op.Sqrt(x)
        case -0.5 if range_of(x)[0] >= 0:  # of minus infinity it is 0, where a Sqrt gives NaN
            return op.Rsqrt(x) if is_positive(x) else op.Div(f32(1), op.Sqrt(x))
        case -1:
            return op.Div(f32(1), x)
    return None


@rewrite(op.Mul, op.Square, op.Pow)
def fuse_squared_difference(n: Node) -> Node | None:
    """Turn the square of a Sub into a SquaredDifference: one operator less, slower on LiteRT."""
    difference = squared(n)
    if not isinstance(difference, op.Sub) or difference.users != [n] or not is_bare(difference):
        return None
    return op.SquaredDifference(difference.x, difference.y)


@rewrite(op.Div, inexact=True)
def replace_div_with_mul(n: op.Div) -> Node | None:
    """Multiply by a constant's reciprocal in place of dividing by it."""
    found = affine_of(n)
    if found is None or not found[1].scales:
        return None
    return with_activation_of(n, op.Mul(found[0], f32(found[1].scale)))


@rewrite(op.Div, inexact=True)
def fuse_mul_with_div(n: op.Div) -> Node | None:
    """Merge a Mul by a constant into the Div of or by a constant that follows it."""
    for scaled, constant in ((n.x, n.y), (n.y, n.x)):
        if not isinstance(scaled, op.Mul) or not is_inner(scaled):
            continue
        found, value = affine_of(scaled), number(constant)
        if found and value and scaled.type == n.type and found[1].scale.all():
            x, ratio = found[0], found[1].scale / value
            if np.abs(ratio).min() > 1e-30 and np.abs(ratio).max() < 1e30:
                merged = op.Mul(x, f32(ratio)) if scaled is n.x else op.Div(f32(1 / ratio), x)
                return with_activation_of(n, merged)
    return None


@rewrite(op.Sub)
def replace_sub_with_add(n: op.Sub) -> Node | None:
    """Add a float constant's negative in place of subtracting it."""
    if not isinstance(constant := n.y, op.Const) or n.type.dtype is not DType.FLOAT32:
        return None
    negated = op.Const.computed(constant.type, lambda: -constant.array, constant.name)
    return op.Add(n.x, negated, fused_activation_function=n.fused_activation_function)
