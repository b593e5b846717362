"""Large int8 depthwise filters, which XNNPACK runs one channel at a time.

The parts of a float filter can be summed. Those of an int8 filter would each be rounded.
"""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Const, Node
from circleopt.passes.tune.split_convolutions import split_wide_depthwise
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types import DType, Type


def _real(x: Node | None) -> Const | None:
    """A constant that is quantized as a whole or along its last axis, as floats."""
    if not isinstance(x, Const) or not (found := x.type.quantization) or found.details:
        return None
    return Const(((x.array - np.array(found.zero_points)) * found.scales).astype(np.float32))


@rewrite(op.DepthwiseConv2D, only_if_cheaper=True)
def dequantize_wide_depthwise(n: op.DepthwiseConv2D, context: Context) -> Node | None:
    """Compute a large int8 depthwise filter as a sum of float parts. Default for ONNX only."""
    if not (n.x.type.quantization and n.type.quantization):
        return None
    if not (filter := _real(n.filter)) or not (bias := _real(n.bias)):
        return None
    real = n.with_fields(x=op.Dequantize(n.x), filter=filter, bias=bias, type=Type(DType.FLOAT32))
    parts = split_wide_depthwise.function(typed(real), context)
    return op.Quantize(parts, type=n.type) if isinstance(parts, Node) else None
