"""int8 operators that XNNPACK leaves to LiteRT's own kernels, where those are plain loops."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.builder.scalars import int8_scalar
from circleopt.nodes import Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.targets.cost import elements
from circleopt.types import DType, Quantization, Type

_GATE = Type(DType.INT8, None, Quantization(6 / 255, -128))  # its range does the clamp
_LEAST_ELEMENTS = 1024  # fewer are not worth two more calls


@rewrite(op.HardSwish)
def split_int8_hardswish(n: op.HardSwish, context: Context) -> Node | None:
    """Spell an int8 HardSwish as an Add and two Muls, for XNNPACK. Default for ONNX only."""
    given, wanted = n.x.type.quantization, n.type.quantization
    if not (given and wanted) or n.type.dtype is not DType.INT8:
        return None
    if not context.target.leaves_delegate(n) or elements(n) < _LEAST_ELEMENTS:
        return None
    # The gate is off by up to 1 / 510, where x is within 3 of 0. That may cost half a step.
    scale, zero = given.scales[0], given.zero_points[0]
    if min(3, scale * (128 + abs(zero))) / 510 > wanted.scales[0] / 2:
        return None
    sixth = op.Mul(
        n.x, int8_scalar(1 / 6), type=Type(DType.INT8, None, Quantization(scale / 6, zero))
    )
    return op.Mul(sixth, op.Add(n.x, int8_scalar(3), type=_GATE))


@rewrite(op.BatchMatMul, op.Softmax)
def dequantize_attention(n: op.BatchMatMul | op.Softmax, context: Context) -> Node | None:
    """Compute in float the int8 attention that XNNPACK rejects. Default for ONNX only."""
    operands = [x for x in n.operands if x]
    if any(x.type.dtype is not DType.INT8 or not x.type.quantization for x in (n, *operands)):
        return None
    if not context.target.leaves_delegate(n):
        return None
    real = n.with_operands([op.Dequantize(x) for x in operands], type=Type(DType.FLOAT32))
    rounded = op.Quantize(real, type=n.type)
    if isinstance(n, op.Softmax):
        return rounded if _feeds_product(n, context) else None
    return rounded if context.cost_of(rounded) < context.target.cost(n) else None


def _feeds_product(n: Node, context: Context) -> bool:
    """Whether a product in the delegate reads it. A classifier's Softmax is too short to matter."""
    return any(
        not context.target.leaves_delegate(user)
        if isinstance(user, op.BatchMatMul)
        else isinstance(user, op.Quantize | op.Dequantize) and _feeds_product(user, context)
        for user in n.users
    )
