"""HardSwish and GELU that a converter has spelled out, as x times a gate."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import RANGES, activation_of, overlap
from circleopt.nodes import Const, Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import Affine, f32, read_once
from circleopt.passes.fuse.clamps import stacked_clamps
from circleopt.passes.fuse.formulas import (
    PRODUCTS,
    beside_number,
    both_ways,
    close,
    has_two_factors,
    is_bare,
    is_inner,
    number,
    polynomial,
    product,
)
from circleopt.passes.fuse.weights import bias_of, is_plain, preceded_by
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType

# The polynomials inside Tanh and Erf: exact, and as a float16 model has their constants.
_GELU_CUBIC = [
    [0, slope, 0, slope * cubic]
    for slope, cubic in ((math.sqrt(2 / math.pi), 0.044715), (0.7978515625, 0.044708251953125))
]
_GELU_LINEAR = [[0, slope] for slope in (math.sqrt(0.5), 1 / 1.4140625, 0.70703125)]


def _gated(n: Node) -> list[tuple[Node, Node, float]]:
    """The ways to read `n` as x * gate * a number, where the gate is made of x."""
    if not has_two_factors(n):
        return []
    match n.users:
        case [op.Mul(x, y) | op.Div(x, y) as user] if is_inner(n) and user.type == n.type:
            if number(y) or (number(x) and isinstance(user, op.Mul)):
                return []  # the product goes on, and is matched where it ends
    constant, _ = found = product(n)
    pairs = found.pair(1, 1) if constant.ndim == 0 else []
    return [(x, gate, float(constant)) for x, gate in pairs if read_once(gate) and x.type == n.type]


def _times(x: Node, factor: float) -> Node:
    return x if close([factor], [1]) else op.Mul(x, f32(factor))


@rewrite(*PRODUCTS, inexact=True)
def fuse_hardswish(n: op.Mul | op.Div) -> Node | None:
    """Turn x * relu6(x + 3) / 6, however it is spelled, into a HardSwish."""
    for x, gate, factor in _gated(n):
        line, bounds = stacked_clamps(gate)
        if not read_once(line) or (own := RANGES.get(activation_of(line))) is None:
            continue
        low, high = overlap(bounds, own)
        if low == 0 and close(polynomial(line, x), [high / 2, high / 6]):
            return with_activation_of(n, _times(op.HardSwish(x), factor * high))
    return None


def _erf_operand(n: Node) -> Node | None:
    match n:
        case op.Erf(x) | op.Out(op.Custom(custom_code="Erf" | "FlexErf", operands=[Node() as x])):
            return x
    return None


def _one_plus(gate: Node) -> tuple[Node, float] | None:
    """`gate` as (1 + curve) times a number."""
    if not isinstance(gate, op.Add) or not is_bare(gate) or not (found := beside_number(gate)):
        return None
    curve, height = found
    constant, powers = product(curve) if is_inner(curve) else (np.ones(()), {})
    if list(powers.values()) != [1] or constant.ndim or not close([float(constant)], [height]):
        return (curve, 1) if height == 1 else None
    return next(iter(powers)), height


@rewrite(*PRODUCTS, inexact=True)
def fuse_gelu(n: op.Mul | op.Div, context: Context) -> Node | None:
    """Turn a GELU that is spelled with Erf, Tanh or Logistic into one operator."""
    for x, gate, factor in _gated(n):
        curve, height = _one_plus(gate) or (None, 0.5)
        if isinstance(gate, op.Logistic):
            inner, wanted = gate.x, [[2 * c for c in each] for each in _GELU_CUBIC]
        elif isinstance(curve, op.Tanh):
            inner, wanted = curve.x, _GELU_CUBIC
        elif curve and (operand := _erf_operand(curve)):
            inner, wanted = operand, _GELU_LINEAR
        else:
            continue
        found = polynomial(inner, x) if is_bare(inner) else None
        # The gate may be computed from x / 2, which the product reads too.
        unscaled = beside_number(x) if isinstance(x, op.Mul) and is_bare(x) else None
        for source, scale in filter(None, [(x, 1.0), unscaled]):
            scaled = found and [c * scale**power for power, c in enumerate(found)]
            if source.type == n.type and any(close(scaled, each) for each in wanted):
                gelu = op.Gelu(source, approximate=wanted is not _GELU_LINEAR)
                # No runtime has run an internal Erf, so there are no last bits to keep.
                context.inexact = not isinstance(curve, op.Erf)
                return with_activation_of(n, _times(gelu, 2 * height * factor * scale))
    return None


@rewrite(op.FullyConnected, inexact=True)
def replace_with_fc_gelu_fc(n: op.FullyConnected) -> Node | None:
    """Find a GELU whose constants have gone into the FullyConnecteds around it."""
    if not isinstance(n.x, op.Mul) or not is_inner(n.x):
        return None
    for front, gate in both_ways(n.x):
        found = _one_plus(gate)
        if found and found[1] == 1 and _is_scaled_copy(front, _erf_operand(found[0])):
            return preceded_by(n, op.Gelu(front), Affine(2.0))
    return None


def _is_scaled_copy(a: Node, b: Node | None) -> bool:
    match a, b:
        case op.FullyConnected(x, Const() as v), op.FullyConnected(y, Const() as w) if x is y:
            assert isinstance(a, op.FullyConnected) and isinstance(b, op.FullyConnected)
            if a.options != b.options or not is_bare(a) or not is_plain(a) or v.type != w.type:
                return False
            return v.type.dtype is DType.FLOAT32 and all(
                p is not None and q is not None and np.allclose(p * math.sqrt(0.5), q, 2e-5, 0)
                for p, q in ((bias_of(a), bias_of(b)), (v.array, w.array))
            )
    return False
