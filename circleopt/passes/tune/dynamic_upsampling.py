"""A TransposeConv of dynamic size, as a convolution that needs no output shape.

Delegates take a TransposeConv only with a constant output shape, and the built-in kernel is slow.
"""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.shapes import known_shape
from circleopt.builder.sizes import dynamic_reshape
from circleopt.nodes import Const, Node, Padding, i32
from circleopt.passes.fuse.weights import can_copy
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types import DType, Quantization, Type, dim
from circleopt.types.dtype import Array


def _tiled(type: Type, shape: tuple[int, ...], copies: int) -> Type:
    """The type of weights or a bias whose output channels are repeated."""
    found = type.quantization
    if found and found.per_axis:
        found = Quantization(found.scales * copies, found.zero_points * copies)
    return Type(type.dtype, shape, found)


def _like(old: Node, stored: Const) -> Node:
    return op.Dequantize(stored) if isinstance(old, op.Dequantize) else stored


def _phases(filter: Const, strides: tuple[int, int]) -> Const:
    """For each position within a stride, the taps that reach it, in the order of a Conv2D."""
    (outputs, height, width, inputs), (down, across) = filter.shape, strides
    rows, columns = -(-height // down), -(-width // across)
    zero = filter.type.quantization.zero_points[0] if filter.type.quantization else 0

    def compute() -> Array:
        margins = (0, 0), (0, -height % down), (0, -width % across), (0, 0)
        padded = np.pad(filter.array, margins, constant_values=zero)
        split = padded.reshape(outputs, rows, down, columns, across, inputs)
        return split[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)

    shape = down * across * outputs, rows, columns, inputs
    return Const.computed(_tiled(filter.type, shape, down * across), compute, filter.name)


@rewrite(op.TransposeConv, inexact=True)
def replace_dynamic_transpose_conv(n: op.TransposeConv, context: Context) -> Node | None:
    """Turn a TransposeConv with a computed output shape into a Conv2D for all of its phases."""
    if not context.target.lead.faults(n):
        return None
    small, large, filter = known_shape(n.x), known_shape(n), stored_constant(n.filter)
    bias = stored_constant(n.bias) if n.bias else None
    if isinstance(n.output_shape, Const) or not (small and large and filter and can_copy(n.filter)):
        return None
    module, found = n.graph.module if n.graph else None, filter.type.quantization
    if (n.bias and not bias) or small[0] != large[0] or n.x.type.dtype is not n.filter.type.dtype:
        return None
    if n.type.dtype is not DType.FLOAT32 and not (module and module.imported):
        return None  # the two integer kernels may round differently
    if found and not (found.per_tensor or (found.axis == 0 and not any(found.zero_points))):
        return None
    strides = n.stride_h, n.stride_w
    one_row = small[1] == filter.shape[1] == n.stride_h == 1
    if n.stride_h != n.stride_w and not one_row:
        return None
    margins, crops = [[0, 0]], [(0, 0)]
    for axis, stride in enumerate(strides, 1):
        extent, same = filter.shape[axis], n.padding is Padding.SAME
        beyond = dim.sub(large[axis], dim.mul(small[axis], stride))
        if beyond != (0 if same else extent - stride) or not isinstance(beyond, int):
            return None
        reach, cut = (extent - 1) // stride, max(extent - stride, 0) // 2 if same else 0
        first, last = cut // stride, (cut + beyond - 1) // stride + 1
        margins.append([reach - first, last])
        crops.append((cut % stride, last * stride - cut - beyond))
    x = op.Pad(n.x, i32([*margins, [0, 0]])) if np.any(margins) else n.x
    copies, outputs = n.stride_h * n.stride_w, filter.shape[0]
    tiled: Node = Const(np.zeros(copies * outputs, np.float32))
    if bias and n.bias:
        type = _tiled(bias.type, (copies * outputs,), copies)
        tiled = _like(n.bias, Const(np.tile(bias.array.reshape(-1), copies), type=type))
    result: Node | None = typed(
        op.Conv2D(
            x,
            _like(n.filter, _phases(filter, strides)),
            tiled if bias or not n.type.quantization else None,
            padding=Padding.VALID,
            fused_activation_function=n.fused_activation_function,
            type=n.type.with_shape(None),
        )
    )
    assert result is not None
    if one_row:
        width = dim.mul((result.type.shape or ())[2], n.stride_w)
        result = dynamic_reshape(result, (small[0], 1, width, outputs), n.x)
    elif copies > 1:
        result = op.DepthToSpace(result, block_size=n.stride_h)
    if result is None or not np.any(crops):
        return result
    begin, end = [before for before, _ in crops] + [0], [-after for _, after in crops] + [0]
    end_mask = sum((not size) << axis for axis, size in enumerate(end))
    return op.StridedSlice(result, i32(begin), i32(end), i32([1] * 4), end_mask=end_mask)
