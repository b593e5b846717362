"""Operators that make or carry channels on their last axis, and the same for fewer channels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.quantization import has_one_scale
from circleopt.analysis.windows import margins_of
from circleopt.nodes import Const, Node, i32
from circleopt.types import Quantization, Type
from circleopt.types.dtype import Array

Layer: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.FullyConnected


def channel_count(tensor: Node) -> int | None:
    size = tensor.type.shape[-1] if tensor.type.shape else None
    return size if isinstance(size, int) else None


def weights_of(n: Layer) -> Const:
    weights = n.operands[1]
    assert isinstance(weights, Const)
    return weights


def is_layer(n: Node) -> TypeGuard[Layer]:
    """Whether `n` has plain constant weights, with a slice and a bias for each result channel."""
    if not isinstance(n, Layer) or not isinstance(weights := n.operands[1], Const):
        return False
    if 0 in weights.shape or weights.type.rank != (2 if isinstance(n, op.FullyConnected) else 4):
        return False
    if isinstance(n, op.FullyConnected) and n.weights_format.name != "DEFAULT":
        return False
    axis = 3 if isinstance(n, op.DepthwiseConv2D) else 0
    count, scales = weights.shape[axis], weights.type.quantization
    if scales and not scales.per_tensor and (scales.details or scales.axis != axis):
        return False
    plain_bias = n.bias is None or (isinstance(n.bias, Const) and n.bias.shape == (count,))
    return plain_bias and count == channel_count(n) and has_one_scale(n)


def makes_channels(n: Node) -> TypeGuard[Layer]:
    """Whether each channel of the result is computed on its own from all those of the input."""
    if not is_layer(n):
        return False
    if isinstance(n, op.DepthwiseConv2D):
        return channel_count(n.x) == 1
    return isinstance(n, op.FullyConnected) or channel_count(n.x) == weights_of(n).shape[3]


def channel_operands(n: Node) -> list[Node] | None:
    """If each channel of the result depends on the same channel of some operands only: those."""
    count = channel_count(n)
    if count is None or count < 2 or isinstance(n, op.Multiple) or not has_one_scale(n):
        return None
    if isinstance(n, op.Unary | op.Binary):
        operands = [x for x in n.operands if x is not None and x.type.shape != ()]
        if any(channel_count(x) is None or not has_one_scale(x) for x in operands):
            return None
        return [x for x in operands if channel_count(x) == count and not isinstance(x, Const)]
    match n:
        case op.DepthwiseConv2D():
            keeps = is_layer(n)
        case op.Pool() | op.Resize():
            keeps = True
        case op.Pad() | op.PadV2():
            keeps = (margins_of(n.paddings) or [])[-1:] == [(0, 0)]
        case op.Reduce():
            axes = named_axes(n)
            keeps = axes is not None and (n.x.type.rank or 0) - 1 not in axes
        case op.Reshape():
            keeps = isinstance(n.shape, Const) and n.shape.type.rank == 1
        case _:
            return None
    return [n.x] if keeps and channel_count(n.x) == count else None


def with_channels(n: Node, channels: Array, narrowed: Mapping[Node, Node]) -> Node:
    """`n` for only these channels of its result, given the same for its channel operands."""
    assert n.type.shape
    operands = [narrowed.get(x, x) if x else None for x in n.operands]
    fields: dict[str, Any] = {"type": n.type.with_shape((*n.type.shape[:-1], len(channels)))}
    if isinstance(n, Layer):
        depthwise = isinstance(n, op.DepthwiseConv2D)
        operands[1] = taken(weights_of(n), channels, 3 if depthwise else 0)
        operands[2] = taken(n.bias, channels, 0) if isinstance(n.bias, Const) else None
        if depthwise and channel_count(n.x) == 1:
            fields["depth_multiplier"] = len(channels)
    elif isinstance(n, op.Binary):
        for index, x in enumerate(n.operands):
            if isinstance(x, Const) and channel_count(x) == channel_count(n):
                operands[index] = taken(x, channels, len(x.shape) - 1)
    elif isinstance(n, op.Reshape) and isinstance(n.shape, Const):
        sizes = (*n.shape.array.tolist()[:-1], len(channels))
        operands[1] = i32(sizes)
        fields["new_shape"] = sizes if n.new_shape else n.new_shape
    return n.with_operands(operands, **fields)


def taken(constant: Const, indices: Array, axis: int) -> Const:
    """Some slices of a constant, each with its own scale."""
    scales = constant.type.quantization
    if scales and scales.per_axis and (scales.axis == axis or len(constant.shape) == 1):
        points = np.array(scales.zero_points or [0] * len(scales.scales))[indices]
        scales = Quantization(np.array(scales.scales)[indices].tolist(), points.tolist(), axis)
    values = np.take(constant.array, indices, axis)
    return Const(values, name=constant.name, type=Type(constant.type.dtype, None, scales))
