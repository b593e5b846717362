"""Clamps: what is known of a value's range, and moving a clamp into the operator before it."""

from __future__ import annotations

from math import inf
from typing import TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.kernels import CLAMPS, HONOUR_ACTIVATIONS, RANGES, is_circle, reinterprets
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.affine import activation_of, read_once
from circleopt.passes.fuse.carrying import SELECTING
from circleopt.passes.lowering import ACTIVATIONS
from circleopt.phase import rewrite
from circleopt.types import DType

Range: TypeAlias = tuple[float, float]

ANY = RANGES[Act.NONE]
CLAMP_RANGES: dict[type[Node], Range] = {
    op.Relu: (0, inf), op.Relu6: (0, 6), op.ReluN1To1: (-1, 1), op.Relu0To1: (0, 1),
}  # fmt: skip
_BY_RANGE = {bounds: activation for activation, bounds in RANGES.items()}
_PICKING = (*SELECTING, op.MaxPool2D)
_REACH = 6


def overlap(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def range_of(n: Node, reach: int = _REACH) -> Range:
    """Bounds on the real values of `n`. A quantized clamp rounds its own, except for zero."""
    picks = reach and isinstance(n, _PICKING) and activation_of(n) is Act.NONE
    if picks and n.type.quantization == (x := vars(n)["x"]).type.quantization:
        return range_of(x, reach - 1)
    if n.type.quantization:
        return (0, inf) if _starts_at_zero(n) else ANY
    if n.type.dtype is not DType.FLOAT32:
        return ANY
    if isinstance(n, op.Logistic | op.Softmax | op.Abs | op.Square | op.Exp):
        return 0, inf
    if isinstance(n, HONOUR_ACTIVATIONS):
        return RANGES.get(activation_of(n), ANY)
    return CLAMP_RANGES.get(type(n), ANY)


def _starts_at_zero(n: Node) -> bool:
    quantization = n.type.quantization
    if not quantization or not n.type.dtype.is_integer or not quantization.per_tensor:
        return False
    if isinstance(n, op.Relu | op.Relu6):
        return True
    if isinstance(n, HONOUR_ACTIVATIONS) and activation_of(n) in (Act.RELU, Act.RELU6):
        return True
    return quantization.zero_points == (np.iinfo(n.type.dtype.numpy).min,)


def _with_clamp(n: Node, bounds: Range, graph: Graph | None) -> Node | None:
    if isinstance(n, op.TransposeConv) and is_circle(graph):
        return None  # ONE's back ends want it apart
    if not isinstance(n, HONOUR_ACTIVATIONS) or (own := RANGES.get(activation_of(n))) is None:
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
    fused = new.graph is None and _with_clamp(new, RANGES[activation], n.graph)
    return fused or ACTIVATIONS[activation](new)


def clamped(n: Node, bounds: Range, reach: int = _REACH) -> Node | None:
    """`n` held within `bounds`, by no operator of its own."""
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
        case _ if isinstance(n, (*SELECTING, op.Pad)):
            x = clamped(n.x, bounds, reach - 1)
            return x and n.with_fields(x=x)
    return _with_clamp(n, bounds, n.graph)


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


@rewrite(op.TransposeConv)
def separate_transpose_conv_activation(n: op.TransposeConv) -> Node | None:
    """Give a TransposeConv's fused activation an operator of its own, as ONE's back ends want."""
    if n.fused_activation_function not in CLAMPS:
        return None
    return ACTIVATIONS[n.fused_activation_function](
        n.with_fields(fused_activation_function=Act.NONE)
    )
