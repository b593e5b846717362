"""Folding an affine operator into what comes before it."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.constants import float_constant, ints
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import (
    AFFINE,
    MOST_ELEMENTS,
    Affine,
    affine_of,
    affine_operand,
    f32,
    read_once,
    values_of,
)
from circleopt.passes.fuse.commute_affine import COMMUTING, commuted, passes_activation
from circleopt.passes.fuse.weights import LAYERS, can_copy, followed_by, stays_normal
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass, rewrite
from circleopt.rewriting.replace import try_replace
from circleopt.types import DType, dim

REACH = 10  # operators between an affine one and the weights that take it
_SMALL_SCALE = 1e-3
_NORMS = (op.InstanceNorm, op.RmsNorm)
_PRODUCERS = (*LAYERS, *COMMUTING, *AFFINE, *_NORMS, op.BatchMatMul, op.Concatenation)


@rewrite(*AFFINE, inexact=True)
def fuse_affine_backward(n: Node) -> Node | None:
    """Fold a constant Mul, Add, Sub or Div, such as a batch norm, into weights before it."""
    x = affine_operand(n)
    if x is None or not read_once(x) or not isinstance(x, _PRODUCERS):
        return None
    found = affine_of(n)
    return found and with_activation_of(n, folded_into(*found))


@local_pass(op.Mul, inexact=True)
def fuse_scale_across_split(n: op.Mul, context: Context) -> bool:
    """Fold the scale of one part of a Split, such as attention's query, into weights before it."""
    part = affine_operand(n)
    while isinstance(part, op.Selects) and read_once(part):
        part = part.x
    if not isinstance(part, op.Out) or not isinstance(split := part.op, op.Split | op.SplitV):
        return False
    if not read_once(part) or activation_of(n) is not Act.NONE or not (found := affine_of(n)):
        return False
    (x, f), axes = found, ints(split.axis)
    shapes = [each.type.shape for each in split.results]
    if f.rank or not axes or x.type != n.type or not (rank := part.type.rank):
        return False
    sizes = [size for shape in shapes if shape and isinstance(size := shape[axes[0]], int)]
    if len(sizes) < len(shapes) or not 0 < sum(sizes) <= MOST_ELEMENTS:
        return False
    scales = np.repeat([f.scale if each is part else 1.0 for each in split.results], sizes)
    whole = folded_into(split.x, Affine(scales.reshape(-1, *[1] * (rank - 1 - axes[0] % rank))))
    if whole is None or not try_replace(split, split.with_fields(x=whole), context):
        return False
    scaled = affine_operand(n)
    assert n.graph is not None and scaled is not None
    n.graph.replace(n, scaled)
    return True


def folded_into(n: Node, f: Affine, reach: int = REACH) -> Node | None:
    """f(n), with `f` folded into constants so that it adds no operator."""
    if not f.cost:
        return n
    if n.type.dtype is not DType.FLOAT32 or not f.fits(n.type.shape):
        return None
    if isinstance(n, Const):
        return _applied(n, f)
    if not reach or not read_once(n) or not passes_activation(n, f):
        return None
    reach -= 1
    if isinstance(n, LAYERS):
        return followed_by(n, f)
    if isinstance(n, op.Sum) and _averages(n, f):
        return op.Mean(n.x, n.axes, keep_dims=n.keep_dims)
    if isinstance(n, COMMUTING):
        g = commuted(n, f, upward=True)
        x = folded_into(n.x, g, reach) if g else None
        return x and n.with_fields(x=x)
    if found := affine_of(n):
        return with_activation_of(n, _merged(*found, f, reach))
    match n:
        case op.Mul() if not f.shifts:
            return _into_either(n, f, f, reach)
        case op.Div() if not f.shifts:
            return _into_either(n, f, None, reach)
        case op.BatchMatMul() if not f.shifts and not f.rank and n.y.type.dtype is DType.FLOAT32:
            return _into_either(n, f, f, reach)
        case op.Add() | op.Sub() if f.shift_can_move:
            return _into_sum(n, f, reach)
        case op.Concatenation():
            return _into_parts(n, f, reach)
        case op.RmsNorm() if f.rank <= 1 and not f.shifts:
            gamma = _per_channel(n, n.gamma, f)
            return gamma and n.with_fields(gamma=gamma)
        case op.InstanceNorm() if f.rank <= 1 and n.type.rank == 4 and f.shift_can_move:
            gamma, beta = _per_channel(n, n.gamma, Affine(f.scale)), _per_channel(n, n.beta, f)
            return gamma and beta and n.with_fields(gamma=gamma, beta=beta)
    return None


def _averages(n: op.Sum, f: Affine) -> bool:
    count = dim.exact_div(n.x.type.element_count, n.type.element_count or None)
    if not isinstance(count, int) or f.rank or f.shifts:
        return False
    return math.isclose(float(f.scale) * count, 1, rel_tol=1e-6)


def _applied(n: Const, f: Affine) -> Node | None:
    may_overflow = np.abs(f.scale).max() > 1 or not f.scale.all()  # zero times an infinity
    if not can_copy(n) or (may_overflow and not _stays_finite(n, f)):
        return None
    if np.abs(f.scale).min() < _SMALL_SCALE and not stays_normal(n, f.scale):
        return None
    scale, shift = f.scale.astype(np.float32), f.shift.astype(np.float32)
    return Const.computed(n.type, lambda: n.array * scale + shift, n.name)


def _stays_finite(n: Const, f: Affine) -> bool:
    """Whether scaling overflows no element; an attention mask may hold the lowest float."""
    largest = max(float(n.array.max(initial=0)), -float(n.array.min(initial=0)))
    return bool(largest * np.abs(f.scale).max() < np.finfo(np.float32).max)


def _merged(x: Node, first: Affine, then: Affine, reach: int) -> Node | None:
    both = first.then(then)
    if both is None or both.cost <= 1:
        return both.of(x) if both else None
    if read_once(x) and activation_of(x) is Act.NONE and (earlier := affine_of(x)):
        whole = earlier[1].then(both)
        return whole.of(earlier[0]) if whole else None
    scaled = folded_into(x, Affine(both.scale), reach)
    return scaled and Affine(shift=both.shift).of(scaled)


def _into_either(
    n: op.Binary | op.BatchMatMul, f: Affine, g: Affine | None, reach: int
) -> Node | None:
    """`f` into the left operand, or else `g` into the right one."""
    if x := folded_into(n.x, f, reach):
        return n.with_fields(x=x)
    y = folded_into(n.y, g, reach) if g else None
    return y and n.with_fields(y=y)


def _into_sum(n: op.Add | op.Sub, f: Affine, reach: int) -> Node | None:
    if not f.scales:
        # Added to a mask's huge numbers first, the shift would be lost.
        if float_constant(n.x) or float_constant(n.y):
            return None
        return _into_either(n, f, f if isinstance(n, op.Add) else Affine(shift=-f.shift), reach)
    y = folded_into(n.y, Affine(f.scale), reach)
    x = y and folded_into(n.x, f, reach)
    return x and n.with_fields(x=x, y=y)


def _into_parts(n: op.Concatenation, f: Affine, reach: int) -> Node | None:
    axis = n.axis if n.axis < 0 else n.axis - (n.type.rank or 0)
    parts, start = [], 0
    for x in n.xs:
        size = x.type.shape[axis] if x.type.shape and n.type.rank else None
        if not isinstance(size, int) or not size:
            return None
        taken = np.arange(start, start := start + size)
        share = f.mapped(
            lambda v, taken=taken: (
                v.take(taken, axis) if v.ndim >= -axis and v.shape[axis] > 1 else v
            )  # type: ignore[misc]
        )
        if (part := share and folded_into(x, share, reach)) is None:
            return None
        parts.append(part)
    return n.with_fields(xs=parts)


def _per_channel(n: Node, vector: Node, f: Affine) -> Node | None:
    values, channels = values_of(vector), n.type.shape and n.type.shape[-1]
    if values is None or values.ndim > 1 or not isinstance(channels, int):
        return None
    return f32(np.broadcast_to(values * f.scale + f.shift, channels))
