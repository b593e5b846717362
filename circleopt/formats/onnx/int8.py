"""Real int8 operators, for the float ones that lie between a Dequantize and a Quantize."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import ACTIVATIONS, CLAMPS
from circleopt.builder.eager import derived, make, make_all, number
from circleopt.builder.scalars import int8_scalar
from circleopt.formats.onnx.int8_activations import as_activation
from circleopt.nodes import Act, Const, Node
from circleopt.types import DType, Quantization, Type
from circleopt.types.dtype import Array

I8, U8 = DType.INT8, DType.UINT8
_REACH = 12  # the most nodes that one ONNX operator with its activation is lowered to

_COPYING = (op.Selects, op.Pad, op.PadV2, op.Tile, op.BroadcastTo, op.MaxPool2D)
"""Each element of the result is one of the operand's, so they commute with rounding."""
_RESCALING = (
    *(op.Add, op.Sub, op.Mul, op.BatchMatMul, op.Mean, op.Relu, op.Relu6, op.LeakyRelu),
    *(op.HardSwish, op.Gelu, op.PRelu),
)
"""Their kernels take any scales."""
_FIXED_RESULTS: dict[type, Quantization] = {
    op.Logistic: Quantization(1 / 256, -128),
    op.Softmax: Quantization(1 / 256, -128),
    op.Tanh: Quantization(1 / 128, 0),
}
_ACTIVATIONS: dict[type, Act] = {ACTIVATIONS[act]: act for act in CLAMPS}


def quantized(x: Node, type: Type) -> Node:
    """A float `x` as int8 or uint8, computed in int8 where kernels can."""
    signed = _shifted(type, I8).with_shape(None)
    if activation := as_activation(x, signed):
        return _converted(make(activation), type)
    result = _computed(x, signed, Act.NONE, _REACH) or make(op.Quantize(x, type=signed))
    return _converted(result, type)


def dequantized(x: Node) -> Node:
    """An int8 or uint8 `x` as floats, by way of int8."""
    signed = _shifted(x.type, I8)
    if isinstance(x, Const):
        return make(op.Dequantize(x if x.type == signed else _shifted_constant(x, signed)))
    match x := _converted(x, signed):
        case op.Quantize(op.Erf(inner) as exact) if _is_scaled(inner):
            return exact  # unrounded, so that its GELU can be fused
    return make(op.Dequantize(x))


def _is_scaled(x: Node) -> bool:
    while isinstance(x, op.Quantize | op.Dequantize):
        x = x.x
    return isinstance(x, op.Mul | op.Div)


def _converted(x: Node, type: Type) -> Node:
    """Quantized values under another type."""
    type = type.with_shape(x.type.shape)
    if x.type == type:
        return x
    earlier = _before_shift(x, type.dtype) if _shifted(type, x.type.dtype) == x.type else None
    return earlier or make(op.Quantize(x, type=type))


def _before_shift(x: Node, dtype: DType, reach: int = _REACH) -> Node | None:
    """`x` from the values of this dtype that it was shifted from, even some copies ago."""
    if isinstance(x, op.Quantize):
        return x.x if x.x.type == _shifted(x.type, dtype) else None
    source = x.operands[0] if isinstance(x, _COPYING) and not isinstance(x, op.PadV2) else None
    if not (reach and source) or source.type.quantization != x.type.quantization:
        return None
    earlier = _before_shift(source, dtype, reach - 1)
    return earlier and _copied(x, earlier)


def _shifted(type: Type, dtype: DType) -> Type:
    """The type that holds the same numbers as int8 or as uint8."""
    found, by = _quantization(type), 128 * ((dtype is U8) - (type.dtype is U8))
    points = [point + by for point in found.zero_points]
    return Type(dtype, type.shape, Quantization(found.scales, points, found.axis))


def _shifted_constant(x: Const, type: Type) -> Const:
    by = 128 * ((type.dtype is U8) - (x.type.dtype is U8))
    return derived(x, type, "shift", lambda: x.array.astype(np.int16) + by)


def _quantization(type: Type) -> Quantization:
    assert type.quantization is not None
    return type.quantization


def _copied(node: Node, x: Node) -> Node:
    """A _COPYING node again, on int8 values."""
    found = _quantization(x.type)
    if isinstance(node, op.PadV2):
        steps = round(max(-256, min(number(node.value) / found.scales[0], 256)))
        value = np.array(max(-128, min(steps + found.zero_points[0], 127)))
        node = node.with_fields(value=Const(value, type=x.type))
    return make(node.with_fields(x=x, type=x.type.with_shape(node.type.shape)))


def _copies(node: Node) -> bool:
    if isinstance(node, op.PadV2):
        return number(node.value) is not None
    return isinstance(node, _COPYING)


def _stored(x: Node, reach: int = _REACH) -> Node | None:
    """The int8 values that `x` is just the dequantized form of."""
    match x:
        case op.Dequantize(source) if source.type.dtype is I8:
            return source if (found := source.type.quantization) and found.per_tensor else None
        case op.Out(op.Split() | op.SplitV() as split) if reach and (
            whole := _stored(split.x, reach - 1)
        ):
            operands = [whole if each is split.x else each for each in split.operands]
            return make_all(split.from_operands(operands, **split.options))[x.index]
        case op.PadV2() if (number(x.value) or 0) > -1e30:
            return None  # the value would be rounded
    if reach and _copies(x) and (operand := _stored(x.operands[0] or x, reach - 1)):
        return _copied(x, operand)
    return None


def _computed(x: Node, type: Type, activation: Act, reach: int) -> Node | None:
    if not reach:
        return None
    plain = activation is Act.NONE
    if plain and (stored := _stored(x)):
        return _converted(stored, type)
    if _copies(x) and (plain or not isinstance(x, op.Padded)):
        source = _computed(x.operands[0] or x, type, activation, reach - 1)
        return source and _copied(x, source)
    clamp = _ACTIVATIONS.get(x.__class__) if plain else None
    if clamp and (fused := _computed(x.operands[0] or x, type, clamp, reach - 1)):
        return fused
    match x:
        case op.Add(op.FullyConnected(bias=None) as dense, bias) if _is_bias(bias, dense):
            return _weighted(dense.with_fields(bias=bias, type=dense.type), type, activation)
        case op.Conv2D() | op.DepthwiseConv2D() | op.TransposeConv() | op.FullyConnected():
            return _weighted(x, type, activation)
    if not plain and not isinstance(x, op.Add | op.Sub | op.Mul):
        return None
    return _unweighted(x, type, activation) or (_affine(x, type) if plain else None)


def _affine(x: Node, type: Type) -> Node | None:
    """A scale and a shift by scalars, as in HardSigmoid. The result's range must do any clamp."""
    found = _quantization(type)
    step, zero = found.scales[0], found.zero_points[0]
    low, high = (-127.5 - zero) * step, (126.5 - zero) * step
    factor, offset = 1.0, 0.0  # the result is factor * x + offset
    while not (stored := _stored(x)):
        match x:
            case op.Mul(operand, y) if not y.type.rank and (number(y) or 0) > 0:
                factor *= number(y)
            case op.Add(operand, y) if not y.type.rank and number(y) is not None:
                offset += factor * number(y)
            case op.Relu6(operand) if offset <= low and high <= 6 * factor + offset:
                pass
            case _:
                return None
        x = operand
    given = _quantization(stored.type)
    scaled = Type(I8, None, Quantization(given.scales[0] * factor, given.zero_points))
    ratios = np.array([given.scales[0] * factor, abs(offset) / 127 or step]) / step
    if not ((ratios > 2**-8) & (ratios < 2**7)).all():  # XNNPACK refuses other ratios
        return None
    result = make(op.Mul(stored, int8_scalar(factor), type=scaled)) if factor != 1 else stored
    return (
        make(op.Add(result, int8_scalar(offset), type=type)) if offset else _converted(result, type)
    )


def _is_bias(x: Node, dense: Node) -> bool:
    return _floats(x) is not None and x.type.shape == (dense.type.shape or ())[-1:]


def _floats(x: Node) -> Array | None:
    """The values of a constant, or of one that is quantized along its only axis or not by axis."""
    match x:
        case Const():
            return x.array.astype(np.float64)
        case op.Dequantize(Const(type=Type(quantization=Quantization() as found)) as stored):
            return np.asarray((stored.array - np.array(found.zero_points)) * found.scales)
    return None


def _weighted(
    node: op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.FullyConnected,
    type: Type,
    activation: Act,
) -> Node | None:
    """The int8 kernels want symmetric weights, and the uint8 kernels one scale for them all."""
    field = "weights" if isinstance(node, op.FullyConnected) else "filter"
    match getattr(node, field), _stored(node.x):
        case op.Dequantize(Const(type=Type(dtype=DType.INT8)) as weights), Node() as x:
            found, given = _quantization(weights.type), _quantization(x.type)
        case _:
            return None
    axis = 3 if isinstance(node, op.DepthwiseConv2D) else 0
    values = _floats(node.bias) if node.bias else np.zeros(weights.shape[axis])
    if values is None or (found.per_axis and (found.axis != axis or any(found.zero_points))):
        return None
    scales = np.array(found.scales) * given.scales[0]
    if not (np.abs(values / scales) < 1 << 31).all():
        return None
    bias = Const(
        np.round(values / scales), type=Type(DType.INT32, None, Quantization(scales.tolist()))
    )
    own = type.with_shape(node.type.shape)
    if any(found.zero_points):
        x, own = _converted(x, _shifted(x.type, U8)), _shifted(own, U8)
        weights = _shifted_constant(weights, _shifted(weights.type, U8))
    changes = {"x": x, field: weights, "bias": bias, "fused_activation_function": activation}
    return _converted(make(node.with_fields(**changes, type=own)), type)


def _unweighted(node: Node, type: Type, activation: Act) -> Node | None:
    if not isinstance(node, (*_RESCALING, *_FIXED_RESULTS, op.Concatenation, op.Pool, op.Resize)):
        return None
    operands = [_stored(x) if x and x.type.dtype.is_float else x for x in node.operands]
    if not (sources := [x for x in operands if x]) or len(sources) < len(operands):
        return None
    own = type
    if isinstance(node, op.Concatenation):
        sources = [_converted(x, type) for x in sources]
    elif not isinstance(node, _RESCALING):
        # These kernels fix their result's scale. One up to twice too coarse adds a step of error.
        own = Type(I8, None, _FIXED_RESULTS.get(node.__class__, sources[0].type.quantization))
        if _quantization(own).scales[0] > 2 * _quantization(type).scales[0]:
            return None
    fused = {} if activation is Act.NONE else {"fused_activation_function": activation}
    result = make(node.with_operands(sources, type=own.with_shape(node.type.shape), **fused))
    return _converted(result, type)
