"""Moving a clamp into the operator before it, as a fused activation."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.activations import (
    ACTIVATIONS,
    CLAMP_RANGES,
    CLAMPS,
    RANGES,
    Range,
    activation_of,
    overlap,
    range_of,
)
from circleopt.analysis.quantization import reinterprets
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.affine import read_once
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType

_BY_RANGE = {bounds: activation for activation, bounds in RANGES.items()}
_REACH = 6


def _with_clamp(n: Node, bounds: Range) -> Node | None:
    if not isinstance(n, op.FusesActivation) or (own := RANGES.get(activation_of(n))) is None:
        return None
    both = _BY_RANGE.get(overlap(own, bounds))
    return None if both is None else n.with_fields(fused_activation_function=both)


def with_activation_of(n: Node, new: Node | None) -> Node | None:
    """What a rewrite has made for `n`, with the activation that was fused into `n`."""
    activation = activation_of(n)
    if new is None or activation is Act.NONE:
        return new
    if activation not in CLAMPS:
        return None
    # Not every target takes one in a TransposeConv; fuse_activation_function asks.
    apart = new.graph is not None or isinstance(new, op.TransposeConv)
    fused = not apart and _with_clamp(new, RANGES[activation])
    return fused or ACTIVATIONS[activation](new)


def clamped(n: Node, bounds: Range, reach: int = _REACH) -> Node | None:
    """`n` clamped to `bounds`, if fused activations can do that without a new operator."""
    if overlap(known := range_of(n), bounds) == known:
        return n
    if not read_once(n) or not reach or reinterprets(n):
        return None
    match n:
        case op.ResizeNearestNeighbor() if n.x.type.quantization != n.type.quantization:
            return None
        case op.Concatenation(fused_activation_function=Act.NONE):
            parts = [clamped(x, bounds, reach - 1) for x in n.xs]
            return n.with_fields(xs=parts) if all(parts) else None
        case _ if isinstance(n, (op.Selects, op.Pad)):
            x = clamped(n.x, bounds, reach - 1)
            return x and n.with_fields(x=x)
    return _with_clamp(n, bounds)


@rewrite(*CLAMP_RANGES)
def fuse_activation_function(n: op.Unary) -> Node | None:
    """Move a ReLU or ReLU6 into the operator before it, where kernels honour that."""
    quantization = n.type.quantization
    if n.x.type.dtype is not n.type.dtype or n.x.type.quantization != quantization:
        return None
    if n.type.dtype is not DType.FLOAT32 and not quantization:
        return None
    bounds = CLAMP_RANGES[type(n)]
    if quantization and any(
        abs(bounds[1] / scale % 1 - 0.5) < 1e-3 for scale in quantization.scales
    ):
        return None  # XNNPACK rounds a fused bound to even, and the operator rounds it up
    return clamped(n.x, bounds)
