"""Large integer depthwise filters, which XNNPACK runs as one convolution for each channel.

A float filter can be cut into parts whose results are added. Those of an integer filter would each
be rounded, so here several channels share a group, and zeros keep them apart.
"""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.quantization import stored_zero
from circleopt.analysis.shapes import shape_of
from circleopt.nodes import Const, Node
from circleopt.passes.fuse.weights import can_copy
from circleopt.rewriting.passes import rewrite
from circleopt.types import Type
from circleopt.types.dtype import Array

_VECTOR = 16  # the outputs that an integer kernel computes at a time


@rewrite(op.DepthwiseConv2D, only_if_cheaper=True)
def group_wide_depthwise(n: op.DepthwiseConv2D) -> Node | None:
    """Run a large 8-bit depthwise filter as a grouped convolution. Default for ONNX only."""
    filter = n.filter
    if not isinstance(filter, Const) or not filter.type.quantization or not can_copy(filter):
        return None
    channels = filter.shape[3]
    if filter.type.dtype is not n.x.type.dtype or shape_of(n.x)[-1:] != (channels,):
        return None
    options = {name: value for name, value in n.options.items() if name != "depth_multiplier"}
    size = math.gcd(channels, _VECTOR)
    return op.Conv2D(n.x, _on_diagonals(filter, size), n.bias, **options)


def _on_diagonals(filter: Const, size: int) -> Const:
    """The filter for groups of this size, in which each output reads only its own channel."""
    _, height, width, channels = filter.shape
    shape, found = (channels, height, width, size), filter.type.quantization

    def compute() -> Array:
        wide, own = np.full(shape, stored_zero(filter), filter.array.dtype), np.arange(channels)
        wide[own, :, :, own % size] = filter.array[0].transpose(2, 0, 1)
        return wide

    type = Type(filter.type.dtype, shape, found and found.along(0))
    return Const.computed(type, compute, filter.name)
