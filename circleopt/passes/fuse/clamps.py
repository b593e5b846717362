"""Clamps that are spelled with Maximum and Minimum."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import ANY, CLAMP_RANGES, RANGES, Range, may_be_raw_nan, overlap
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.activations import clamped
from circleopt.passes.fuse.affine import Affine, f32, read_once
from circleopt.passes.fuse.affine_into_producer import folded_into
from circleopt.passes.fuse.formulas import beside_number, both_ways, is_bare
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import Replacement, rewrite
from circleopt.types import DType


def _bound(n: op.Maximum | op.Minimum) -> tuple[Node, float] | None:
    if n.type.dtype is DType.FLOAT32:
        return beside_number(n)
    quantization = n.type.quantization
    if not quantization or not quantization.per_tensor:
        return None
    for x, y in both_ways(n):
        if isinstance(y, Const) and x.type.quantization == y.type.quantization == quantization:
            for bound in (0, 6):  # kernels round 6 to a step; a near tie could go either way
                stored = bound / quantization.scales[0] + quantization.zero_points[0]
                if y.uniform is not None and abs(y.uniform - stored) < 0.49:
                    return x, bound
    return None


def _clamp(n: Node) -> tuple[Node, Range] | None:
    if isinstance(n, op.Maximum | op.Minimum) and (found := _bound(n)):
        x, bound = found
        bounds = (bound, math.inf) if isinstance(n, op.Maximum) else (-math.inf, bound)
    elif isinstance(n, op.Unary) and type(n) in CLAMP_RANGES:
        x, bounds = n.x, CLAMP_RANGES[type(n)]
    else:
        return None
    return (x, bounds) if x.type == n.type else None


def stacked_clamps(n: Node) -> tuple[Node, Range]:
    """What a row of clamps that ends in `n` works on, and the range that they leave."""
    bounds = ANY
    while (bounds is ANY or read_once(n)) and (found := _clamp(n)):
        both = overlap(bounds, found[1])
        if both[0] >= both[1]:
            break
        n, bounds = found[0], both
    return n, bounds


def _may_stop_nan(n: Node, x: Node) -> bool:
    """LiteRT's own Maximum and Minimum give their second operand for a NaN; a ReLU gives NaN."""
    if not may_be_raw_nan(x):
        return False
    while n is not x and isinstance(n, op.Unary | op.Binary):
        if isinstance(n, op.Maximum | op.Minimum) and isinstance(n.y, Const):
            return True
        n = n.y if isinstance(n, op.Binary) else n.x
    return False


@rewrite(op.Maximum, op.Minimum, *CLAMP_RANGES)
def fuse_clamps(n: op.Unary | op.Binary, context: Context) -> Replacement:
    """Turn Maximum and Minimum with constants into a ReLU, a ReLU6 or a fused activation."""
    imported = n.graph.module and n.graph.module.imported  # ONNX's Clip passes a NaN on
    if not imported and _may_stop_nan(n, stacked_clamps(n)[0]):
        return None
    return _fused_clamps.function(n, context)


@rewrite(op.Maximum, op.Minimum, *CLAMP_RANGES)
def _fused_clamps(n: op.Unary | op.Binary, context: Context) -> Node | None:
    x, bounds = stacked_clamps(n)
    if bounds is ANY or (type(n) in (op.Relu, op.Relu6, op.ReluN1To1) and x is n.x):
        return None
    if bounds in (RANGES[Act.RELU], RANGES[Act.RELU6]):
        return op.Relu(x) if bounds[1] == math.inf else op.Relu6(x)
    # Several runtimes lack the operators for other ranges, so those only go into a layer.
    if fused := clamped(x, bounds):
        return fused
    low, high = bounds
    if low != 0 or not 1e-3 < high < 1e3 or not is_bare(x) or context.rounding.feeds_rounding(n):
        return None
    # The bound must come out to the bit: it may be there to keep a log's operand positive.
    if np.float32(high / 6) * np.float32(6) != high:
        return None
    stretched = folded_into(x, Affine(6 / high))
    return stretched and op.Mul(op.Relu6(stretched), f32(high / 6))


def _is_relu6(n: op.Unary | op.Binary, *classes: type[Node]) -> bool:
    found = _clamp(n)
    return bool(
        found and {type(n), type(found[0])} == set(classes) and stacked_clamps(n)[1] == (0, 6)
    )


transform_min_max_to_relu6 = _fused_clamps.part(
    "transform_min_max_to_relu6",
    "Turn a Minimum with 6 and a Maximum with 0 into a ReLU6.",
    when=lambda n: _is_relu6(n, op.Minimum, op.Maximum),
)

transform_min_relu_to_relu6 = _fused_clamps.part(
    "transform_min_relu_to_relu6",
    "Turn a Minimum with 6 and a ReLU into a ReLU6.",
    when=lambda n: _is_relu6(n, op.Minimum, op.Relu),
)
