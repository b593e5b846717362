"""Fused activations and clamps, and the range of values that they leave."""

from __future__ import annotations

from math import inf
from typing import TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Act, Node
from circleopt.types import DType

RANGES: dict[Act, tuple[float, float]] = {
    Act.NONE: (-inf, inf), Act.RELU: (0, inf), Act.RELU6: (0, 6), Act.RELU_N1_TO_1: (-1, 1),
}  # fmt: skip

CLAMPS = frozenset(RANGES.keys() - {Act.NONE})
"""The fused activations that kernels honour; they ignore TANH."""


def activation_of(n: Node) -> Act:
    return getattr(n, "fused_activation_function", Act.NONE)


ACTIVATIONS: dict[Act, type[op.Unary]] = {
    Act.RELU: op.Relu, Act.RELU6: op.Relu6, Act.RELU_N1_TO_1: op.ReluN1To1, Act.TANH: op.Tanh,
}  # fmt: skip


Range: TypeAlias = tuple[float, float]

ANY = RANGES[Act.NONE]

_PASSING_NAN = (op.Elementwise, op.Movement, op.Pool, op.Reduce, op.Resize, op.Rowwise)

CLAMP_RANGES: dict[type[Node], Range] = {
    op.Relu: (0, inf), op.Relu6: (0, 6), op.ReluN1To1: (-1, 1), op.Relu0To1: (0, 1),
}  # fmt: skip


def overlap(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def range_of(n: Node, reach: int = 6) -> Range:
    """Bounds on the real values of `n`. A quantized clamp rounds its own, except for zero."""
    picks = reach and isinstance(n, op.Selects | op.MaxPool2D) and activation_of(n) is Act.NONE
    if picks and n.type.quantization == (x := vars(n)["x"]).type.quantization:
        return range_of(x, reach - 1)
    if n.type.quantization:
        return (0, inf) if _starts_at_zero(n) else ANY
    if n.type.dtype is not DType.FLOAT32:
        return ANY
    if isinstance(n, op.Logistic | op.Softmax | op.Abs | op.Square | op.Exp):
        return 0, inf
    own = RANGES.get(activation_of(n), ANY) if isinstance(n, op.FusesActivation) else ANY
    low, high = CLAMP_RANGES.get(type(n), own)
    return min(max(low, _lower_bound(n, reach - 1) if reach else -inf), high), high


def _lower_bound(n: Node, reach: int) -> float:
    """Enough to see that a variance plus an epsilon is positive."""
    match n:
        case op.Const() if n.type.element_count == 1 and n.uniform is not None:
            return float(n.uniform)
        case op.SquaredDifference() | op.Mul() if n.x is n.y or isinstance(n, op.SquaredDifference):
            return 0
        case op.Pow(_, op.Const(uniform=2)):
            return 0
        case op.Add(x, y) | op.Maximum(x, y) | op.Mul(x, y):
            a, b = range_of(x, reach)[0], range_of(y, reach)[0]
            if isinstance(n, op.Maximum):
                return max(a, b)
            return -inf if min(a, b) < 0 else max(a, b) if isinstance(n, op.Add) else 0
        case op.Mean(x) | op.Sum(x) if range_of(x, reach)[0] >= 0:
            return 0
    return -inf


def is_positive(n: Node) -> bool:
    """Whether every value is a normal float above zero. Of zero, XNNPACK's Rsqrt gives NaN."""
    return range_of(n)[0] >= float(np.finfo(np.float32).tiny)


def may_be_raw_nan(n: Node, reach: int = 4) -> bool:
    """Whether `n` may hold a NaN that a model means to clean: an input's, or one of a Log or Div.

    A NaN in what a layer gives is no such case. It has spoiled all the channels already.
    """
    while isinstance(n, op.Selects | op.Padded | op.Split | op.SplitV | op.Unpack | op.Out):
        n = n.op if isinstance(n, op.Out) else n.x
    match n:
        case _ if not n.type.dtype.is_float:
            return False
        case op.Input():
            return True
        case op.Log(x) | op.Rsqrt(x) | op.Div(_, x) if not _is_safe_divisor(x):
            return True
        case op.Sqrt(x) | op.Pow(x, _) if range_of(x)[0] < 0:
            return True
        case _ if reach > 0 and isinstance(n, _PASSING_NAN):
            return any(x and may_be_raw_nan(x, reach - 1) for x in n.operands)
    return False


def stops_nan_by_broadcast(n: Node) -> bool:
    """XNNPACK's Maximum and Minimum stop a NaN only if both operands have several elements."""
    if not (isinstance(n, op.Maximum | op.Minimum) and isinstance(n.y, op.Const)):
        return False
    return n.y.type.element_count != 1 and may_be_raw_nan(n.x)


def _is_safe_divisor(n: Node) -> bool:
    return isinstance(n, op.Const) or is_positive(n.x if isinstance(n, op.Sqrt) else n)


def _starts_at_zero(n: Node) -> bool:
    quantization = n.type.quantization
    if not quantization or not n.type.dtype.is_integer or not quantization.per_tensor:
        return False
    if isinstance(n, op.Relu | op.Relu6):
        return True
    if isinstance(n, op.FusesActivation) and activation_of(n) in (Act.RELU, Act.RELU6):
        return True
    return quantization.zero_points == (np.iinfo(n.type.dtype.numpy).min,)
