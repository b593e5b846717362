"""Kernels for elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.evaluate.engine import kernel
from circleopt.types import Type
from circleopt.types.dtype import Array

_FUNCTIONS: dict[type, Callable[..., Any]] = {
    op.Abs: np.abs, op.Ceil: np.ceil, op.Cos: np.cos, op.Exp: np.exp, op.Floor: np.floor,
    op.Log: np.log, op.LogicalNot: np.logical_not, op.Neg: np.negative, op.Round: np.rint,
    op.Sin: np.sin, op.Sqrt: np.sqrt, op.Square: np.square, op.Tanh: np.tanh,
    op.ZerosLike: np.zeros_like, op.Add: np.add, op.Sub: np.subtract, op.Mul: np.multiply,
    op.Atan2: np.arctan2, op.BitwiseXor: np.bitwise_xor, op.LogicalAnd: np.logical_and,
    op.LogicalOr: np.logical_or, op.Maximum: np.maximum, op.Minimum: np.minimum,
    op.Equal: np.equal, op.NotEqual: np.not_equal, op.Greater: np.greater, op.Less: np.less,
    op.GreaterEqual: np.greater_equal, op.LessEqual: np.less_equal, op.SelectV2: np.where,
    op.Elu: lambda x: np.where(x < 0, np.expm1(x), x),
    op.Erf: np.vectorize(math.erf, otypes=[float]),
    op.HardSwish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    op.Logistic: lambda x: 1 / (1 + np.exp(-x)),
    op.Relu: lambda x: np.maximum(x, 0),
    op.Relu0To1: lambda x: np.clip(x, 0, 1),
    op.Relu6: lambda x: np.clip(x, 0, 6),
    op.ReluN1To1: lambda x: np.clip(x, -1, 1),
    op.Rsqrt: lambda x: 1 / np.sqrt(x),
    op.Sign: lambda x: (x > 0).astype(x.dtype) - (x < 0),
    op.PRelu: lambda x, slope: np.where(x >= 0, x, x * slope),
    op.SquaredDifference: lambda x, y: np.square(x - y),
    op.RightShift: lambda x, y: x >> np.clip(y, 0, 8 * x.itemsize - 1),
    op.AddN: lambda *xs: reduce(np.add, xs),
}  # fmt: skip


@kernel(*_FUNCTIONS)
def _function(n: op.Node, *operands: Array) -> Any:
    return _FUNCTIONS[type(n)](*operands)


@kernel(op.LeakyRelu)
def _leaky_relu(n: op.LeakyRelu, x: Array) -> Array:
    return np.where(x > 0, x, x * n.alpha)


@kernel(op.Gelu)
def _gelu(n: op.Gelu, x: Array) -> Any:
    if n.approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * np.vectorize(math.erfc, otypes=[float])(x / -math.sqrt(2)) / 2


@kernel(op.Bucketize)
def _bucketize(n: op.Bucketize, x: Array) -> Any:
    return np.searchsorted(np.array(n.boundaries or (), np.float32), x.astype(np.float32), "right")


@kernel(op.Div, op.FloorDiv, op.FloorMod)
def _divide(n: op.Binary, x: Array, y: Array) -> Any:
    if isinstance(n, op.Div) and x.dtype.kind == "f":
        return x / y
    if not y.all():
        return None
    if isinstance(n, op.FloorMod):
        return x % y
    if isinstance(n, op.FloorDiv):
        return np.floor(x.astype(float) / y) if x.dtype.kind == "f" else x // y
    return (x - np.fmod(x, y)) // y  # toward zero


@kernel(op.Pow)
def _pow(n: op.Pow, x: Array, y: Array) -> Any:
    if y.dtype.kind == "i" and ((y < 0).any() or (np.abs(x.astype(float)) ** y >= 2**31).any()):
        return None
    return np.power(x, y)


@kernel(op.Select)
def _select(n: op.Select, condition: Array, x: Array, y: Array) -> Array | None:
    if x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1], ()):
        return None
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@kernel(op.Cast)
def _cast(n: op.Cast, x: Array) -> Array | None:
    before, after = n.x.type.dtype, n.type.dtype
    if x.dtype.kind == "c" and after.numpy.kind != "c":
        x = x.real
    if after.is_integer and not before.is_integer and x.size:
        limits = np.iinfo(after.numpy)
        if not limits.min - 1 < float(x.min()) <= float(x.max()) < limits.max + 1:
            return None  # some runtimes saturate and some do not
    return x.astype(np.float32) if after.is_float and after.bits < 32 else x


def _scale_and_zero_point(type: Type, rank: int) -> tuple[Array, Array]:
    quantization = type.quantization
    assert quantization is not None
    shape = (-1, *[1] * (rank - 1 - quantization.axis)) if quantization.per_axis else ()
    return (
        np.array(quantization.scales, np.float32).reshape(shape),
        np.array(quantization.zero_points, np.float32).reshape(shape),
    )


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.where(np.abs(x - whole) >= 0.5, np.sign(x), 0)


@kernel(op.Dequantize)
def _dequantize(n: op.Dequantize, x: Array) -> Any:
    if n.x.type.quantization is None:
        return x
    scale, zero_point = _scale_and_zero_point(n.x.type, x.ndim)
    return (x - zero_point) * scale


@kernel(op.Quantize)
def _quantize(n: op.Quantize, x: Array) -> Any:
    scale, zero_point = _scale_and_zero_point(n.type, x.ndim)
    # The vectorized kernel, which takes a single scale, rounds ties to even.
    steps = _round_away(x / scale) if scale.ndim else np.rint(x * (1 / scale))
    if not (np.abs(steps) < 2**30).all():
        return None  # the kernel goes through an int32
    count = 1 << n.type.dtype.bits
    lowest = -count // 2 if n.type.dtype.numpy.kind == "i" else 0
    return np.clip(steps + zero_point, lowest, lowest + count - 1)


@kernel(op.FakeQuant)
def _fake_quant(n: op.FakeQuant, x: Array) -> Any:
    if n.narrow_range or not 0 < n.num_bits <= 16 or not n.min < n.max:
        return None
    levels = np.float32((1 << n.num_bits) - 1)
    scale = (np.float32(n.max) - np.float32(n.min)) / levels
    zero_point = _round_away(np.clip(-np.float32(n.min) / scale, 0, levels))
    low, high = -zero_point * scale, (levels - zero_point) * scale
    return _round_away((np.clip(x, low, high) - low) * (1 / scale)) * scale + low
