"""Folding an affine operator into the layers that come after it."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import AFFINE, Affine, affine_of, f32, read_once, values_of
from circleopt.passes.fuse.affine_into_producer import REACH
from circleopt.passes.fuse.commute_affine import (
    COMMUTING,
    commuted,
    commutes_with_shift,
    passes_activation,
)
from circleopt.passes.fuse.weights import LAYERS, Layer, preceded_by, takes_shift, weights_of
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass
from circleopt.rewriting.replace import try_replace
from circleopt.types import DType

_SOURCES = (*AFFINE, *COMMUTING, op.RmsNorm)
_SMALLEST_DIVISOR = 1e-12
_LARGEST_HALF_SHIFT = 1e4  # GPUs compute in float16


def fold_into_readers(
    n: Layer, context: Context, largest_shift: float = _LARGEST_HALF_SHIFT
) -> bool:
    x = n.x
    if not isinstance(x, _SOURCES) or next(iter(x.uses))[0] is not n:
        return False
    # The affine operator goes away only if every user is a layer that can absorb it.
    layers = [user for user, _ in x.uses if isinstance(user, LAYERS) and weights_of(user) is not x]
    if len(layers) < len(x.uses) or any(layer.x is not x for layer in layers):
        return False
    if (found := factored_out(x, all(map(takes_shift, layers)), largest_shift)) is None:
        return False
    new = [preceded_by(layer, *found) for layer in layers]
    pairs = [(old, layer) for old, layer in zip(layers, new, strict=True) if layer]
    return all(new) and sum(try_replace(*pair, context) for pair in pairs) > 0


@local_pass(*LAYERS, inexact=True)
def fuse_affine_forward(n: Layer, context: Context) -> bool:
    """Fold a constant Mul, Add, Sub or Div, such as a layer norm's, into weights after it."""
    return fold_into_readers(n, context)


def factored_out(
    n: Node, may_shift: bool, largest_shift: float, reach: int = REACH
) -> tuple[Node, Affine] | None:
    """A node `x` and an affine `f` with n = f(x), where `x` takes fewer operators."""
    if not reach or n.type.dtype is not DType.FLOAT32:
        return None

    def operand(x: Node, may_shift: bool = False) -> tuple[Node, Affine] | None:
        return factored_out(x, may_shift, largest_shift, reach - 1) if read_once(x) else None

    if found := affine_of(n):
        x, f = found
        if activation_of(n) is Act.NONE and (may_shift or not f.shifts):
            return found
        return None if f.scales else _scale_past_shift(n, operand(x), f, largest_shift)
    match n:
        case _ if isinstance(n, COMMUTING):
            inner = operand(n.x, may_shift and commutes_with_shift(n))
            if inner and (g := commuted(n, inner[1], upward=False)):
                return n.with_fields(x=inner[0]), g
        case op.Mul():
            for side, x in (("x", n.x), ("y", n.y)):
                if (inner := operand(x)) and passes_activation(n, inner[1]):
                    return n.with_fields(**{side: inner[0]}), inner[1]
        case op.RmsNorm() if (gamma := values_of(n.gamma)) is not None:
            if (f := Affine(gamma)).scales and f.is_well_scaled and f.fits(n.x.type.shape):
                return n.with_fields(gamma=f32(np.ones(n.gamma.type.static_shape or ()))), f
    return None


def _scale_past_shift(
    n: Node, inner: tuple[Node, Affine] | None, shift: Affine, largest: float
) -> tuple[Node, Affine] | None:
    """relu(a * x + b) is a * relu(x + b / a): a batch norm before an activation loses its Mul."""
    if inner is None:
        return None
    x, f = inner
    if not passes_activation(n, f) or np.abs(f.scale).min() < _SMALLEST_DIVISOR:
        return None
    moved = shift.shift / f.scale
    if moved.size > max(f.scale.size, shift.shift.size) or np.abs(moved).max() > largest:
        return None
    result = with_activation_of(n, op.Add(x, f32(moved)))
    return (result, f) if result else None
