"""Statically quantized attention, in float where the delegate has no integer kernel for it.

LiteRT's own int8 BatchMatMul is a plain loop, some twenty times slower than XNNPACK's float one.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType, Type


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
