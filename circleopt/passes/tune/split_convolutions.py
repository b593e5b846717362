"""Convolutions that CPU kernels run badly, as several that they run well."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.builder.movement import permuted_constant, reshape
from circleopt.nodes import Act, Node, Padding, i32
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import f32
from circleopt.passes.fuse.weights import bias_of, is_costly, is_grouped, movable_shape, rearranged
from circleopt.rewriting.passes import rewrite

_NARROW = 3  # output channels; a matrix kernel computes 8 or 16 at a time, needed or not
_DEPTHWISE_TAPS = 25  # past this, XNNPACK runs a general convolution for each channel
_MOST_PARTS = 4
_MOST_GROUPS = 8
_LEAST_DEPTHWISE_WORK = 1 << 14


def _has_unit_strides(n: op.Conv2D | op.DepthwiseConv2D) -> bool:
    return n.stride_h == n.stride_w == 1


@rewrite(op.Conv2D, inexact=True)
def split_narrow_convolution(n: op.Conv2D) -> Node | None:
    """Give each filter column of a convolution with few outputs a channel, then add them up."""
    outputs, height, width, inputs = n.filter.type.static_shape or (0, 0, 0, 0)
    if outputs > _NARROW or min(height, width) < 3 or height * inputs < 64 or width % 2 == 0:
        return None
    if not _has_unit_strides(n) or is_grouped(n) or not is_costly(n) or not movable_shape(n):
        return None
    match n.type.shape, n.x.type.shape:
        case [batch, rows, _, _], [_, _, int(columns), _]:
            row_shape = batch, rows, columns * width, outputs
        case _:
            return None
    # Only the last step adds the bias, so it may pad with zeros as the whole did.
    partial = n.with_fields(
        filter=rearranged(
            n, (width * outputs, height, 1, inputs), lambda w: w.transpose(2, 0, 1, 3)
        ),
        bias=f32(np.zeros(width * outputs)),
        fused_activation_function=Act.NONE,
        dilation_w_factor=1,
    )
    if (spread := reshape(partial, row_shape)) is None:
        return None
    # Laid out along the row, the next term of a sum is one pixel and one filter column further.
    return op.DepthwiseConv2D(
        spread,
        f32(np.ones((1, 1, width, outputs))),
        n.bias,
        padding=n.padding,
        stride_w=width,
        dilation_w_factor=width * n.dilation_w_factor + 1,
        fused_activation_function=n.fused_activation_function,
    )


@rewrite(op.DepthwiseConv2D, inexact=True)
def split_wide_depthwise(n: op.DepthwiseConv2D) -> Node | None:
    """Turn a depthwise filter of over 25 taps into the sum of its even and its odd rows."""
    _, height, width, channels = shape = n.filter.type.static_shape or (0, 0, 0, 0)
    if height * width <= _DEPTHWISE_TAPS or _parts_needed(height, width) > _MOST_PARTS:
        return None
    if n.padding is not Padding.SAME or not _has_unit_strides(n) or not movable_shape(n):
        return None
    if (n.x.type.shape or ())[-1:] != (channels,) or not is_costly(n, least=_LEAST_DEPTHWISE_WORK):
        return None
    # Of an odd number of rows, the even ones and the odd ones both lie around the middle.
    axis, dilation = (1, "dilation_h_factor") if _can_halve(height) else (2, "dilation_w_factor")

    def part(first: int, bias: Node | None) -> Node:
        rows = range(first, shape[axis], 2)
        own = *shape[:axis], len(rows), *shape[axis + 1 :]
        return n.with_fields(
            filter=rearranged(n, own, lambda w: w.take(rows, axis)),
            bias=bias,
            fused_activation_function=Act.NONE,
            **{dilation: 2 * getattr(n, dilation)},
        )

    return with_activation_of(n, op.Add(part(0, n.bias), part(1, f32(np.zeros(channels)))))


def _can_halve(size: int) -> bool:
    return size > 1 and size % 2 == 1


def _parts_needed(height: int, width: int) -> float:
    if height * width <= _DEPTHWISE_TAPS:
        return 1
    if _can_halve(height):
        return _parts_needed(height // 2, width) + _parts_needed(height // 2 + 1, width)
    return _parts_needed(width, height) if _can_halve(width) else math.inf


@rewrite(op.Conv2D, inexact=True)
def split_grouped_convolution(n: op.Conv2D) -> Node | None:
    """Turn a grouped convolution into a depthwise one, or into one for each of a few groups."""
    match is_grouped(n) and movable_shape(n), n.x.type.shape:
        case [outputs, height, width, inputs], [*_, int(depth)]:
            groups = depth // inputs
        case _:
            return None
    if inputs == 1 and outputs == groups:
        shared = {key: value for key, value in n.options.items() if key != "quantized_bias_type"}
        return op.DepthwiseConv2D(n.x, permuted_constant(n.filter, (3, 1, 2, 0)), n.bias, **shared)
    bias = bias_of(n)
    if groups > _MOST_GROUPS or outputs % groups or bias is None or not is_costly(n):
        return None
    share = outputs // groups

    def part(x: Node, start: int) -> Node:
        filter = rearranged(n, (share, height, width, inputs), lambda w: w[start : start + share])
        return n.with_fields(x=x, filter=filter, bias=f32(bias[start : start + share]))

    xs = op.Split(i32(3), n.x, num_splits=groups).results
    return op.Concatenation([part(x, index * share) for index, x in enumerate(xs)], axis=3)


@rewrite(op.Conv2D, op.DepthwiseConv2D, inexact=True)
def turn_column_image(n: op.Conv2D | op.DepthwiseConv2D) -> Node | None:
    """Convolve a sequence as one row, not as one column: depthwise kernels work row by row."""
    match n.x.type.shape, n.filter.type.shape:
        case [batch, length, 1, depth], [int(outputs), int(count), 1, int(inputs)] if length != 1:
            row = batch, 1, length, depth
        case _:
            return None
    # Other layers follow a turned one, so that the Reshapes between them cancel.
    follows = isinstance(n.x, op.View) and n.x.x.type.shape == row
    gains = isinstance(n, op.DepthwiseConv2D) and count > 1 and is_costly(n, _LEAST_DEPTHWISE_WORK)
    if not (follows or gains) or not movable_shape(n) or not (x := reshape(n.x, row)):
        return None
    turned = n.with_fields(
        x=x,
        filter=rearranged(n, (outputs, 1, count, inputs), lambda w: w),
        stride_h=1,
        stride_w=n.stride_h,
        dilation_h_factor=1,
        dilation_w_factor=n.dilation_h_factor,
    )
    return reshape(turned, n.type.shape)
