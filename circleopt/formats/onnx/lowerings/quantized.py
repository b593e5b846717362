"""QuantizeLinear, DequantizeLinear and the operators that are defined by them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.analysis.constants import stored_constant
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, cast
from circleopt.errors import ModelError
from circleopt.formats.onnx import int8
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.convolutions import convolution
from circleopt.formats.onnx.lowerings.products import matmul
from circleopt.formats.onnx.table import Call, lowers
from circleopt.formats.onnx.tensors import dtype_of
from circleopt.nodes import Const, Node
from circleopt.types import UNTYPED, DType, Quantization, Type

I8, U8 = DType.INT8, DType.UINT8
WIDENED = (
    "LiteRT has no kernel for some weights that are quantized in blocks, so they are stored as "
    "float32; it takes 4-bit matrices with blocks of 32, 64, ... along the summed axis"
)
_EXACT_SUMS = 1 << 24  # float32 holds every whole number up to this


def _parameters(x: Node, scale: Node, zero: Node | None, axis: int) -> Quantization | None:
    """None if a tensor's type cannot hold them."""
    if not isinstance(scale, Const) or not isinstance(zero, Const | None) or len(scale.shape) > 1:
        return None
    scales = scale.array.reshape(-1)
    if not (scales.size and (np.isfinite(scales) & (scales > 0)).all()):
        return None
    points = np.broadcast_to(zero.array.reshape(-1).astype(int) if zero else 0, scales.shape)
    if len(scales) > 1 and len(scales) != m.shape(x)[axis := axis_of(axis, m.rank(x))]:
        raise ModelError(f"{len(scales)} scales do not suit axis {axis} of {x.type}")
    return Quantization(scales.tolist(), points.tolist(), axis if len(scales) > 1 else 0)


def _broadcastable(parameter: Node, x: Node, axis: int, block: int) -> Node:
    """A scale or zero point, as floats that broadcast to `x`."""
    parameter = cast(parameter, F32)
    if block:
        axis = axis_of(axis, m.rank(x))
        return m.gather(parameter, b.floor_div(m.iota(m.sizes_of(x)[axis]), block), axis)
    if parameter.type.element_count == 1:
        return m.reshape(parameter, [])
    return m.along(parameter, axis, m.rank(x)) if m.rank(parameter) == 1 else parameter


def quantize(
    x: Node, scale: Node, zero: Node | None, dtype: DType, axis: int = 1, block: int = 0
) -> Node:
    if not dtype.is_integer or dtype not in b.CASTABLE:
        raise ModelError(f"LiteRT cannot quantize to {dtype.name.lower()}")
    found = None if block or isinstance(x, Const) else _parameters(x, scale, zero, axis)
    if found and found.per_tensor and dtype in (I8, U8):
        return int8.quantized(x, Type(dtype, None, found))
    steps = b.rounded(b.div(x, _broadcastable(scale, x, axis, block)))
    steps = b.add(steps, _broadcastable(zero, x, axis, block)) if zero else steps
    limits = np.iinfo(dtype.numpy)
    return cast(b.clip(steps, limits.min, limits.max), dtype)


def dequantize(x: Node, scale: Node, zero: Node | None, axis: int = 1, block: int = 0) -> Node:
    dtype = x.type.dtype
    found = None if block else _parameters(x, scale, zero, axis)
    if found and dtype.is_integer and dtype.bits <= 8:
        if isinstance(x, Const):
            return int8.dequantized(x.with_fields(type=Type(dtype, x.shape, found)))
        if isinstance(x, op.Gather) and isinstance(x.x, Const) and found.per_tensor:  # an embedding
            table = x.x.with_fields(type=Type(dtype, x.x.shape, found))
            if dtype in (I8, U8):
                return int8.dequantized(b.make(x.with_fields(x=table, type=UNTYPED)))
        if x.type.quantization == found:
            return int8.dequantized(x)
    result = cast(x, F32)
    result = b.sub(result, _broadcastable(zero, x, axis, block)) if zero else result
    result = b.mul(result, _broadcastable(scale, x, axis, block))
    if found and found.per_tensor and dtype in (I8, U8):  # lossless, and lets int8 operators follow
        return int8.dequantized(int8.quantized(result, Type(dtype, None, found)))
    return result


@lowers("QuantizeLinear")
def quantize_linear(n: Call) -> Node:
    zero = n.operand("y_zero_point")
    dtype = zero.type.dtype if zero else dtype_of(n["output_dtype"]) if n["output_dtype"] else U8
    return quantize(cast(n.x, F32), n.y, zero, dtype, n["axis"] or 0, n["block_size"] or 0)


@lowers("DequantizeLinear", any_type=True)
def dequantize_linear(n: Call) -> Node:
    dtype = dtype_of(n["output_dtype"]) if n["output_dtype"] else n.y.type.dtype
    zero, axis, block = n.operand("x_zero_point"), n["axis"] or 0, n["block_size"] or 0
    conversion = n.scope.conversion
    if block and isinstance(n.x, Const):
        conversion.notes.add(WIDENED)
    result = dequantize(n.x, conversion.as_float32(n.y), zero, axis, block)
    return conversion.declared_as(result, dtype)


@lowers("QLinearConv", quantized=True)
def q_linear_conv(n: Call) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = n.inputs
    biases = [b.mul(cast(each, F32), b.mul(w_scale, x_scale)) for each in bias]
    x, w = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0)
    return quantize(convolution(n, x, w, next(iter(biases), None)), scale, zero, zero.type.dtype)


@lowers("QLinearMatMul", quantized=True)
def q_linear_matmul(n: Call) -> Node:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = n.inputs
    x, y = dequantize(x, x_scale, x_zero, axis=-2), dequantize(y, y_scale, y_zero, axis=-1)
    return quantize(matmul(x, y), scale, zero, zero.type.dtype, axis=-2)


def _centred(x: Node, zero: Node | None, axis: int) -> Node:
    if isinstance(x, Const) and isinstance(zero, Const | None) and (not zero or m.rank(zero) < 2):
        count = m.static(zero.type.element_count) if zero else 1
        return dequantize(x, b.constant(np.ones(count), F32), zero, axis)
    return b.sub(cast(x, F32), _broadcastable(zero, x, axis, 0)) if zero else cast(x, F32)


def _exactly(product: Callable[[Node, Node], Node], x: Node, y: Node, depth: int) -> Node:
    """An integer product from float32 kernels, with `x` cut into digits so that no sum rounds."""
    base = 256
    while base > 2 and base * 255 * depth > _EXACT_SUMS:
        base //= 2
    if base * 255 * depth > _EXACT_SUMS:
        raise ModelError(f"sums of {depth} products are too long to be exact")
    total: b.Operand = 0
    weight = 1
    while weight * base < 256:
        higher = b.floor(b.mul(x, 1 / base))
        total = b.add(b.mul(cast(product(b.sub(x, b.mul(higher, base)), y), I32), weight), total)
        x, weight = higher, weight * base
    return b.add(b.mul(cast(product(x, y), I32), weight), total)


def _depth(weights: Node, summed: tuple[int, ...]) -> int:
    """A bound on a sum, in products of 255 by 255. Constant weights give a tighter one."""
    if (stored := stored_constant(weights)) and (found := stored.type.quantization):
        farthest = max(map(abs, found.zero_points))
        return int((np.abs(stored.array.astype(np.int16)) + farthest).sum(summed).max()) // 255 + 1
    return m.static(m.known(m.product(m.sizes_of(weights)[axis] for axis in summed)))


@lowers("MatMulInteger")
def matmul_integer(n: Call) -> Node:
    x = _centred(n.x, n.operand("a_zero_point"), -2)
    y = _centred(n.y, n.operand("b_zero_point"), -1)
    return _exactly(matmul, x, y, _depth(y, (max(m.rank(y) - 2, 0),)))


@lowers("ConvInteger")
def conv_integer(n: Call) -> Node:
    x, w = _centred(n.x, n.operand("x_zero_point"), 1), _centred(n.y, n.operand("w_zero_point"), 0)
    depth = _depth(w, tuple(range(1, m.rank(w))))
    return _exactly(lambda x, w: convolution(n, x, w, None), x, w, depth)
