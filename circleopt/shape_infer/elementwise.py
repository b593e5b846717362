"""Rules for elementwise operators."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.errors import ShapeError
from circleopt.shape_infer.rules import broadcast, own_dtype, shape_rule
from circleopt.types import DType, Type


@shape_rule(op.Unary)
def unary(n: op.Unary) -> Type:
    return n.x.type


@shape_rule(op.Cast)
def cast(n: op.Cast) -> Type:
    return own_dtype(n, n.out_data_type, n.x.type.shape)


@shape_rule(op.Quantize)
def quantize(n: op.Quantize) -> Type:
    if n.type.dtype is DType.NONE:
        raise ShapeError("a Quantize needs a declared type")
    return n.type.with_shape(n.x.type.shape)


@shape_rule(op.Dequantize)
def dequantize(n: op.Dequantize) -> Type:
    return own_dtype(n, DType.FLOAT32, n.x.type.shape)


@shape_rule(op.Bucketize)
def bucketize(n: op.Bucketize) -> Type:
    return n.x.type.with_dtype(DType.INT32)


@shape_rule(op.ComplexAbs, op.Imag, op.Real)
def complex_part(n: op.Unary) -> Type:
    wide = n.x.type.dtype is DType.COMPLEX128
    return n.x.type.with_dtype(DType.FLOAT64 if wide else DType.FLOAT32)


@shape_rule(op.Binary)
def binary(n: op.Binary) -> Type:
    x, y = n.x.type, n.y.type
    return x if x.shape == y.shape else x.with_shape(broadcast(x.shape, y.shape))


@shape_rule(op.Mul)
def mul(n: op.Mul) -> Type:
    narrows = n.x.type.dtype is DType.INT16 and n.type.dtype in (DType.INT8, DType.UINT8)
    return n.type.with_shape(binary(n).shape) if narrows else binary(n)


@shape_rule(op.Comparison)
def comparison(n: op.Comparison) -> Type:
    return binary(n).with_dtype(DType.BOOL)


@shape_rule(op.AddN, op.StablehloElementwise)
def same_shapes(n: op.AddN | op.StablehloElementwise) -> Type:
    if not n.xs:
        raise ShapeError("it needs an operand")
    return n.xs[0].type.with_shape(broadcast(*(x.type.shape for x in n.xs)))


@shape_rule(op.SelectV2)
def select_v2(n: op.SelectV2) -> Type:
    return n.x.type.with_shape(broadcast(n.condition.type.shape, n.x.type.shape, n.y.type.shape))


@shape_rule(op.Select)
def select(n: op.Select) -> Type:
    # With one element all round, the kernel keeps whatever shape is declared.
    single = all(x and x.type.element_count == 1 for x in n.operands)
    return n.type if single and n.type.shape is not None else n.x.type
