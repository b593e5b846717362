"""Float convolutions in the shapes that LiteRT's and XNNPACK's kernels are good at."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Act, Const, Node, Padding
from circleopt.passes.build import reshape
from circleopt.passes.simplify.folding import GROWTH_PER_FOLD
from circleopt.phase import rewrite
from circleopt.types import DType

XNNPACK_DEPTHWISE_TAPS = 25  # past this it runs a grouped convolution, five times slower
_MOST_DEPTHWISE_PARTS = 5
_LEAST_DEPTHWISE_MACS = 1 << 15
_LEAST_NARROW_MACS = 1 << 20


def _is_own_floats(x: Node | None) -> TypeGuard[Const]:
    return isinstance(x, Const) and x.type.dtype is DType.FLOAT32 and len(x.uses) == 1


def _is_plain(n: op.Conv2D | op.DepthwiseConv2D) -> bool:
    return n.type.dtype is DType.FLOAT32 and n.x.type.rank == 4 and _is_own_floats(n.filter)


@rewrite(op.Conv2D, op.DepthwiseConv2D)
def trim_filter(n: op.Conv2D | op.DepthwiseConv2D) -> Node | None:
    """Drop the rim of a filter that is so large for its image that it only ever meets padding."""
    if n.padding is not Padding.SAME or not _is_plain(n):
        return None
    filter: Any = n.filter
    shape, kept = list(filter.shape), [slice(None)] * 4
    steps = (n.stride_h, n.dilation_h_factor), (n.stride_w, n.dilation_w_factor)
    for axis, (stride, dilation) in enumerate(steps, 1):
        size = (n.x.type.shape or ())[axis]
        if isinstance(size, int) and size > 0 and stride == 1 and shape[axis] % 2:
            rim = max(shape[axis] // 2 - (size - 1) // dilation, 0)
            kept[axis] = slice(rim, shape[axis] - rim)
            shape[axis] -= 2 * rim
    if tuple(shape) == filter.shape:
        return None
    core = Const.computed(filter.type.with_shape(shape), lambda: filter.array[*kept], filter.name)
    return n.with_fields(filter=core)


@rewrite(op.DepthwiseConv2D)
def split_large_depthwise(n: op.DepthwiseConv2D) -> Node | None:
    """Turn a depthwise convolution of over 25 taps into a sum of dilated ones, for XNNPACK."""
    filter: Any = n.filter
    if not _is_plain(n) or (taps := filter.shape[1] * filter.shape[2]) <= XNNPACK_DEPTHWISE_TAPS:
        return None
    steps = n.stride_h, n.stride_w, n.dilation_h_factor, n.dilation_w_factor
    axis = 1 + (filter.shape[2] > filter.shape[1])
    length = filter.shape[axis]
    if n.padding is not Padding.SAME or set(steps) != {1} or length % 2 == 0:
        return None
    count = n.type.element_count
    if isinstance(count, int) and count * taps < _LEAST_DEPTHWISE_MACS:
        return None
    parts = _centred_parts(range(length), XNNPACK_DEPTHWISE_TAPS // (taps // length))
    if not parts or len(parts) > _MOST_DEPTHWISE_PARTS:
        return None
    dilation = ("dilation_h_factor", "dilation_w_factor")[axis - 1]
    layers: list[Node] = [
        n.with_fields(
            filter=Const(filter.array.take(part, axis)),
            bias=n.bias if part is parts[0] else Const(np.zeros(filter.shape[3], np.float32)),
            fused_activation_function=Act.NONE,
            **{dilation: part.step if len(part) > 1 else 1},
        )
        for part in parts
    ]
    total = reduce(op.Add, layers)
    return total.with_fields(fused_activation_function=n.fused_activation_function)


def _centred_parts(taps: range, longest: int) -> list[range] | None:
    """`taps` as evenly spaced runs that share its middle, as SAME padding needs."""
    if longest < 2 or len(taps) > longest * _MOST_DEPTHWISE_PARTS:
        return None
    parts, waiting = [], [taps]
    while waiting:
        run = waiting.pop()
        if len(run) <= longest:
            parts.append(run)
        elif len(run) % 2:
            waiting += [run[::2], run[1::2]]
        else:
            waiting += [run[:: len(run) - 1], run[1:-1]]
    return parts


@rewrite(op.Conv2D)
def widen_narrow_convolution(n: op.Conv2D) -> Node | None:
    """Let a large convolution with few output channels compute several pixels at each step.

    Kernels compute eight or more channels at once, and gather a window for every step.
    """
    filter: Any = n.filter
    shape = n.type.shape
    if n.stride_w != 1 or n.dilation_w_factor != 1 or not shape or not _is_plain(n):
        return None
    channels, height, width, depth = filter.shape
    pixels = 4 if channels <= 2 else 2
    pays = width >= 3 if channels <= 4 else width >= 7 and channels <= 8
    if not pays or not isinstance(n.bias, Const | None) or depth != (n.x.type.shape or ())[3]:
        return None
    if not (isinstance(shape[1], int) and isinstance(shape[2], int)) or shape[2] % pixels:
        return None
    wide = pixels * channels, height, width + pixels - 1, depth
    growth = 4 * math.prod(wide) - filter.data.size
    if shape[1] * shape[2] * filter.array.size < _LEAST_NARROW_MACS or growth > GROWTH_PER_FOLD:
        return None
    shifted = [
        np.pad(filter.array, [(0, 0), (0, 0), (pixel, pixels - 1 - pixel), (0, 0)])
        for pixel in range(pixels)
    ]
    bias = n.bias and Const(np.tile(n.bias.array, pixels))
    heir = n.with_fields(filter=Const(np.concatenate(shifted)), bias=bias, stride_w=pixels)
    return reshape(heir, shape)
