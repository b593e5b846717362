"""What LiteRT's quantization specification asks of each operator."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import Range
from circleopt.nodes import Node
from circleopt.quantization.layers import is_float
from circleopt.types import DType, Quantization, Type
from circleopt.types.dtype import Array

PICKING = (
    op.Movement, op.ResizeNearestNeighbor, op.EmbeddingLookup, op.Select, op.SelectV2,
    op.MaxPool2D, op.ReduceMax, op.ReduceMin, op.Maximum, op.Minimum, op.Relu, op.Relu6,
)  # fmt: skip
"""These give some of their operands' values, so rounding before or after them is the same."""

SAME_SCALE = (*PICKING, op.AveragePool2D, op.ResizeBilinear)

RESCALING = (
    op.Add, op.Sub, op.Mul, op.Square, op.SquaredDifference, op.BatchMatMul, op.Mean, op.Sum,
    op.Abs, op.Elu, op.Exp, op.Gelu, op.HardSwish, op.LeakyRelu, op.Log, op.Logistic, op.PRelu,
    op.Relu0To1, op.ReluN1To1, op.Rsqrt, op.Sqrt, op.Tanh, op.L2Normalization, op.LogSoftmax,
    op.Softmax,
)  # fmt: skip
"""Div is not among them: its integer kernel aborts on a divisor that rounds to zero."""

INDEXING = (op.ArgMax, op.ArgMin, op.Shape)
"""These read integers as well as floats, and give neither."""

_FIXED_RESULTS: dict[tuple[type[Node], DType], Quantization] = {
    (op.Logistic, DType.INT8): Quantization(1 / 256, -128),
    (op.Softmax, DType.INT8): Quantization(1 / 256, -128),
    (op.LogSoftmax, DType.INT8): Quantization(16 / 256, 127),
    (op.L2Normalization, DType.INT8): Quantization(1 / 128),
    (op.Tanh, DType.INT8): Quantization(1 / 128),
    **{(cls, DType.INT16): Quantization(1 / 32768) for cls in (op.Logistic, op.Softmax, op.Tanh)},
}


def fixed_result(n: Node, dtype: DType) -> Quantization | None:
    return _FIXED_RESULTS.get((type(n), dtype))


def activations_of(n: Node) -> list[Node]:
    """The float operands that are computed at run time."""
    return [x for x in n.operands if is_float(x) and not isinstance(x, op.Const)]


def covering(range: Range, dtype: DType) -> Quantization:
    """Parameters for these values and an exact zero. Sixteen bits are always symmetric."""
    low, high = min(range[0], 0), max(range[1], 0)
    if high - low < 1e-20:
        high = 1e-3  # any scale holds zeros, but kernels refuse extreme ones
    if dtype is DType.INT16:
        return Quantization(max(-low, high) / 32767)
    scale = (high - low) / 255
    return Quantization(scale, np.iinfo(dtype.numpy).min - round(low / scale))


def to_stored(values: Array, type: Type) -> Array:
    """Real values as a tensor of this type holds them."""
    if type.quantization is None or values.dtype.kind != "f":
        return values
    limits = np.iinfo(type.dtype.numpy)
    steps = np.rint(values.astype(float) / type.quantization.scales[0])
    stored = (steps + type.quantization.zero_points[0]).clip(limits.min, limits.max)
    return np.asarray(stored, type.dtype.numpy)


def to_real(values: Array, type: Type) -> Array:
    if type.quantization is None or not type.quantization.per_tensor:
        return values
    (scale,), (zero,) = type.quantization.scales, type.quantization.zero_points or (0,)
    return np.asarray((values.astype(np.float32) - zero) * scale)
