"""Convolutions that CPU kernels run badly, as several that they run well."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.windows import group_count
from circleopt.builder.movement import permuted_constant, reshape
from circleopt.nodes import Act, Node, Padding, i32
from circleopt.nodes.base import unattached
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import f32
from circleopt.passes.fuse.weights import bias_of, movable_shape, rearranged
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed

_WORTH_A_PART = 0.5  # of the cost
_MOST_GROUPS = 8


def _has_unit_strides(n: op.Conv2D | op.DepthwiseConv2D) -> bool:
    return n.stride_h == n.stride_w == 1


@rewrite(op.DepthwiseConv2D, inexact=True, only_if_cheaper=True)
def split_wide_depthwise(n: op.DepthwiseConv2D, context: Context) -> Node | None:
    """Turn a large depthwise filter into the sum of its even and its odd rows."""
    if n.padding is not Padding.SAME or not _has_unit_strides(n) or not movable_shape(n):
        return None
    if shape_of(n.x)[-1:] != shape_of(n.filter)[-1:]:
        return None

    cost = context.cost_of

    def cheapest(part: op.DepthwiseConv2D) -> Node:
        halves = _halves(part)
        split = typed(op.Add(*map(cheapest, halves))) if halves else part
        return split if cost(split) < _WORTH_A_PART * cost(part) else part

    if not (halves := _halves(n)):
        return None
    total = typed(op.Add(*map(cheapest, halves)))
    return (
        with_activation_of(n, total)
        if cost(total) < _WORTH_A_PART * context.target.cost(n)
        else None
    )


def _halves(n: op.DepthwiseConv2D) -> list[op.DepthwiseConv2D]:
    """Of an odd number of rows, the even ones and the odd ones both lie around the middle."""
    shape = n.filter.type.declared_sizes()
    axis = next((axis for axis in (1, 2) if _can_halve(shape[axis])), None)
    if axis is None or shape[1] * shape[2] <= 3 * 3:
        return []
    dilation = "dilation_h_factor" if axis == 1 else "dilation_w_factor"

    def part(first: int, bias: Node | None) -> op.DepthwiseConv2D:
        rows = range(first, shape[axis], 2)
        own = *shape[:axis], len(rows), *shape[axis + 1 :]
        return typed(
            n.with_fields(
                filter=rearranged(n, own, lambda w: w.take(rows, axis)),
                bias=bias,
                fused_activation_function=Act.NONE,
                **{dilation: 2 * getattr(n, dilation)},
            )
        )

    return [part(0, n.bias), part(1, f32(np.zeros(shape[3])))]


@rewrite(op.Conv2D, inexact=True)
def split_grouped_convolution(n: op.Conv2D, context: Context) -> Node | None:
    """Turn a grouped convolution into a depthwise one, or into one for each of a few groups."""
    if (groups := group_count(n) or 1) == 1 or not (shape := movable_shape(n)):
        return None
    outputs, height, width, inputs = shape
    if inputs == 1 and outputs == groups:
        shared = {key: value for key, value in n.options.items() if key != "quantized_bias_type"}
        return op.DepthwiseConv2D(n.x, permuted_constant(n.filter, (3, 1, 2, 0)), n.bias, **shared)
    if groups > _MOST_GROUPS or outputs % groups or (bias := bias_of(n)) is None:
        return None
    share = outputs // groups

    def part(x: Node, start: int) -> Node:
        filter = rearranged(n, (share, height, width, inputs), lambda w: w[start : start + share])
        return n.with_fields(x=x, filter=filter, bias=f32(bias[start : start + share]))

    xs = op.Split(i32(3), n.x, num_splits=groups).results
    joined = op.Concatenation([part(x, index * share) for index, x in enumerate(xs)], axis=3)
    made = [x for x in unattached([typed(joined)]) if x.code]
    return joined if context.target.faults(n) or context.is_cheaper([n], made) else None


def _can_halve(size: int) -> bool:
    return size > 1 and size % 2 == 1


@rewrite(op.Conv2D, op.DepthwiseConv2D, inexact=True)
def turn_column_image(n: op.Conv2D | op.DepthwiseConv2D, context: Context) -> Node | None:
    """Convolve a sequence as one row, not as one column: depthwise kernels work row by row."""
    match n.x.type.shape, n.filter.type.shape:
        case [batch, length, 1, depth], [int(outputs), int(count), 1, int(inputs)] if length != 1:
            row = batch, 1, length, depth
        case _:
            return None
    # Other layers follow a turned one, so that the Reshapes between them cancel.
    follows = isinstance(n.x, op.View) and n.x.x.type.shape == row
    if not movable_shape(n) or not (x := reshape(n.x, row)):
        return None
    turned = n.with_fields(
        x=x,
        filter=rearranged(n, (outputs, 1, count, inputs), lambda w: w),
        stride_h=1,
        stride_w=n.stride_h,
        dilation_h_factor=1,
        dilation_w_factor=n.dilation_h_factor,
    )
    gains = context.is_cheaper([n], [typed(turned), x, x])  # a Reshape on either side
    return reshape(turned, n.type.shape) if follows or gains else None
