"""Moves that compute on each element."""

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Const, i32
from circleopt.types import DType, Quantization, Type
from tests.fuzzing.grower import move, need

_CLAMPS = (op.Relu, op.Relu, op.Relu6, op.ReluN1To1, op.Relu0To1)
_FUSING = (op.Add, op.Sub, op.Mul, op.Div)


def positive(g, x):
    return op.Add(g.pick([op.Abs, op.Square])(x), Const(g.pick([0.5, 1.0])))


@move(5, "float quantized")
def clamp(g, x, shape):
    operator = g.pick(_CLAMPS if x.type.dtype is not DType.INT16 else _CLAMPS[:3])
    return operator(x, **g.rescaled(x, 0.3))


@move(3, "float")
def unary(g, x, shape):
    if g.chance(0.2):
        return g.pick([op.Sqrt, op.Rsqrt, op.Log])(positive(g, x))
    if g.chance(0.1):
        return op.Exp(op.Tanh(x))
    if g.chance(0.2):
        return op.LeakyRelu(x, alpha=g.pick([0.1, 0.0, 1.0, 2.0, -0.5]))
    smooth = [op.Abs, op.Neg, op.Neg, op.Square, op.Tanh, op.Logistic, op.HardSwish, op.Gelu]
    return g.pick([*smooth, op.Elu, op.Sin, op.Floor, op.Round, op.Sign, op.ZerosLike])(x)


@move(1, "quantized")
def quantized_unary(g, x, shape):
    need(x.type.dtype is DType.INT8)
    if g.chance(0.5):
        return op.Logistic(x, type=Type("i8", None, Quantization(1 / 256, -128)))
    return op.LeakyRelu(x, alpha=0.2, **g.rescaled(x))


@move(10, "float quantized int")
def arithmetic(g, x, shape):
    operator = g.pick([op.Add, op.Add, op.Mul, op.Mul, op.Sub, op.Maximum, op.Minimum])
    options = {**g.activation(), **g.rescaled(x)} if operator in _FUSING else {}
    return g.either_way(operator, x, g.operand(x), **options)


@move(3, "float int")
def division(g, x, shape):
    need(x.type.dtype is not DType.INT64)
    divisor = g.constant(x.type, g.broadcastable(shape), positive=True)
    if x.type.dtype.is_integer:
        return g.pick([op.Div, op.FloorDiv, op.FloorMod])(x, divisor)
    if g.chance(0.6):
        return op.Div(x, op.Neg(divisor) if g.chance(0.2) else divisor, **g.activation())
    return op.Div(g.operand(x), positive(g, x), **g.activation())


@move(2, "float")
def other_binary(g, x, shape):
    match g.pick(["prelu", "squared", "power", "sum"]):
        case "prelu":
            return op.PRelu(x, g.constant(x.type, g.broadcastable(shape)))
        case "squared":
            return g.either_way(op.SquaredDifference, x, g.operand(x))
        case "power":
            exponent = g.pick([2.0, 1.0, 3.0, 0.5, -0.5, -1.0, 0.0])
            base = x if exponent in (1, 2, 3) else positive(g, x)
            return op.Pow(base, Const(np.full(g.broadcastable(shape), exponent, np.float32)))
    return op.AddN([x, *(g.partner(x) for _ in range(g.between(1, 2)))])


@move(2, "float int")
def selection(g, x, shape):
    comparison = g.pick([op.Less, op.Greater, op.GreaterEqual, op.Equal, op.NotEqual])
    condition = g.either_way(comparison, x, g.operand(x))
    if g.chance(0.15):
        return condition
    if g.chance(0.25):
        condition = g.constant(Type("bool"), g.broadcastable(shape))
    if g.chance(0.2):
        condition = op.LogicalNot(condition)
    return op.SelectV2(condition, *g.shuffled([x, g.operand(x)]))


@move(4, "bool")
def logic(g, x, shape):
    if g.chance(0.3):
        return op.LogicalNot(x)
    return g.either_way(g.pick([op.LogicalAnd, op.LogicalOr]), x, g.operand(x))


@move(2, "float int bool")
def cast(g, x, shape):
    def to(dtype, value):
        return op.Cast(value, type=Type(dtype))

    y = to(
        g.pick(["f32", "f32", "i32", "i64", "bool"]), op.Relu6(x) if x.type.dtype.is_float else x
    )
    return to(x.type.dtype if g.chance(0.7) else "f32", y) if g.chance(0.6) else y


@move(1, "float")
def quantize(g, x, shape):
    dtype = g.pick([DType.INT8] * 4 + [DType.UINT8, DType.INT16])
    y = op.Quantize(x, type=Type(dtype, None, g.quantization(dtype)))
    return op.Dequantize(y) if g.chance(0.3) else y


@move(4, "quantized")
def requantize(g, x, shape):
    if g.chance(0.3):
        return op.Dequantize(x)
    dtype = g.near(x.type.dtype, DType.INT8)
    same = dtype is x.type.dtype and g.chance(0.4)
    type = x.type if same else Type(dtype, None, g.quantization(dtype))
    return op.Quantize(op.Dequantize(x) if g.chance(0.5) else x, type=type)


@move(2, "float quantized int")
def constant_expression(g, x, shape):
    """Operators on a constant alone, for folding."""
    known = list(g.tensors)
    value = g.constant(x.type, [size if isinstance(size, int) else 1 for size in shape])
    for _ in range(g.between(1, 2)):
        value = g.step(value)
    g.tensors = known
    need(value.type.dtype is x.type.dtype)
    return g.either_way(g.pick([op.Add, op.Mul]), x, value)


@move(1, "float", range(1, 5))
def cumulative_sum(g, x, shape):
    axis = i32(g.spelled(g.pick(range(len(shape))), len(shape)))
    return op.Cumsum(x, axis, exclusive=g.chance(0.3), reverse=g.chance(0.3))


@move(2)
def twice(g, x, shape):
    """An operator beside its double, or a near miss of that."""
    need(x.code and not x.subgraphs and x.type.dtype is not DType.BOOL)
    fields = {"type": x.type, **x.options, **g.rescaled(x, 0.1)}
    if isinstance(x, _FUSING):
        fields.update(g.activation())
    operands = x.operands[::-1] if isinstance(x, op.Sub | op.Add) and g.chance(0.3) else x.operands
    return op.Add(x, type(x).from_operands(operands, **fields))
