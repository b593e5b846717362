"""Float layers with int8 weights, from dynamically quantized ONNX.

LiteRT's hybrid kernels quantize their float operand as they run, as ONNX does. They take a scale
for each row or image where ONNX has one for the tensor, so they are no further from the float
model.
"""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, cast
from circleopt.errors import ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.convolutions import convolution
from circleopt.formats.onnx.lowerings.products import linear, matmul
from circleopt.formats.onnx.lowerings.quantized import dequantize
from circleopt.formats.onnx.lowerings.recurrent import recurrent
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.windows import CONVOLUTION_ATTRIBUTES
from circleopt.formats.onnx.table import OWN_DOMAIN, Call, lowers_contrib
from circleopt.nodes import Const, Node
from circleopt.types import DType, Quantization, Type
from circleopt.types.dtype import Array

_NOTE = (
    "dynamically quantized layers run on LiteRT's kernels, which scale each row on its own; "
    "answers differ from onnxruntime's by quantization noise"
)


def _symmetric(weights: Node, scale: Node, zero: Node | None) -> tuple[Const, Array] | None:
    """Weights [units, ...] as int8 without a zero point, and what is left of each unit's.

    The real weights are scale * (int8 + rest). The rest is 0 wherever the values fit.
    """
    if not (isinstance(weights, Const) and isinstance(scale, Const)):
        return None
    if not isinstance(zero, Const | None) or weights.type.dtype.bits != 8 or 0 in weights.shape:
        return None
    units, scales = weights.shape[0], scale.array.reshape(-1).astype(np.float32)
    points = zero.array.reshape(-1).astype(np.int16) if zero else np.zeros(1, np.int16)
    if {scales.size, points.size} - {1, units} or not (np.isfinite(scales) & (scales > 0)).all():
        return None
    rows = weights.array.reshape(units, -1)
    shifts = points.clip(rows.max(1).astype(np.int16) - 127, rows.min(1).astype(np.int16) + 128)
    # With a single scale, CONV_2D's kernel would quantize its operand symmetrically.
    per_unit = np.broadcast_to(scales, units) if len(weights.shape) > 2 else scales
    type = Type(DType.INT8, weights.shape, Quantization(per_unit.tolist()))
    stored = b.derived(
        weights, type, points.tobytes(), lambda: weights.array.reshape(units, -1) - shifts[:, None]
    )
    return stored, (shifts - points) * scales


def hybrid_matmul(
    n: Call, x: Node, weights: Node, scale: Node, zero: Node | None, bias: Node | None
) -> Node:
    """`weights` is [depth, units], with one scale or one for each unit."""
    found = _symmetric(m.transpose(weights, [1, 0]), scale, zero) if m.rank(weights) == 2 else None
    if found is None:
        result = matmul(x, dequantize(weights, scale, zero, axis=-1))
        return b.add(result, bias) if bias else result
    n.scope.conversion.notes.add(_NOTE)
    stored, rest = found
    result = linear(x, stored, bias)
    if rest.any():
        result = b.add(result, b.mul(reduced(op.Sum, x, [-1]), b.constant(rest, F32)))
    return result


_INPUTS = "A B b_scale* b_zero_point? bias?"


@lowers_contrib("DynamicQuantizeMatMul", _INPUTS)
@lowers_contrib("DynamicMatMul", _INPUTS, domain=OWN_DOMAIN)
def dynamic_matmul(n: Call) -> Node:
    scale, zero, bias = n.required("b_scale"), n.operand("b_zero_point"), n.operand("bias")
    return hybrid_matmul(n, n.x, n.y, scale, zero, bias)


@lowers_contrib("MatMulIntegerToFloat", "A B a_scale* b_scale a_zero_point? b_zero_point? bias?")
def matmul_integer_to_float(n: Call) -> Node:
    x = dequantize(n.x, n.required("a_scale"), n.operand("a_zero_point"), axis=-1)
    scale, zero, bias = n.required("b_scale"), n.operand("b_zero_point"), n.operand("bias")
    result = matmul(x, dequantize(n.y, scale, zero, axis=-1))
    return b.add(result, bias) if bias else result


@lowers_contrib("DynamicConv", _INPUTS, domain=OWN_DOMAIN, **CONVOLUTION_ATTRIBUTES)
def dynamic_conv(n: Call) -> Node:
    """Only a plain convolution has a fast hybrid kernel; the others dequantize their weights."""
    scale, zero, bias = n.required("b_scale"), n.operand("b_zero_point"), n.operand("bias")
    if scale.type.element_count != 1:  # it scales the result, along whichever axis it broadcasts
        ones = b.constant(1, F32)
        result = b.mul(convolution(n, n.x, dequantize(n.y, ones, zero, axis=0), None), scale)
        return b.add(result, m.along(bias, 1, m.rank(result))) if bias else result
    scale, bias = m.reshape(scale, []), bias and m.flatten(bias)
    found = _symmetric(n.y, scale, zero) if n["group"] == 1 and m.rank(n.x) < 5 else None
    n.scope.conversion.notes.add(_NOTE)
    if found and not found[1].any():
        return convolution(n, n.x, found[0], bias)
    return convolution(n, n.x, dequantize(n.y, scale, zero, axis=0), bias)


@lowers_contrib(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    outputs=3,
    activations=list[str],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
)
def dynamic_lstm(n: Call) -> list[Node]:
    def matrix(name: str, direction: int) -> Node:
        weights, scale, zero = (
            m.gather(n.required(name + suffix), op.i32(direction))
            for suffix in ("", "_scale", "_zero_point")
        )
        if m.rank(weights) != 2:
            raise ShapeError(f"its weights {name} cannot be {n.required(name).type}")
        weights = m.transpose(weights, [1, 0])
        found = _symmetric(weights, scale, zero)
        if found and not found[1].any():
            return found[0]
        return dequantize(weights, cast(scale, F32), zero, axis=0)

    n.scope.conversion.notes.add(_NOTE)
    return recurrent(n, "LSTM", matrix)
