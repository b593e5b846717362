"""Rules for convolutions, products, pools, normalizations, reductions and recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.errors import ShapeError
from circleopt.nodes import Node, Padding
from circleopt.shape_infer.rules import (
    broadcast,
    same_size,
    shape_of_rank,
    shape_rule,
    single_axis,
    sizes_from,
    unknown_sizes,
)
from circleopt.types import Dim, DType, Type, dim


def _result(n: Node, x: Node, shape: Sequence[Dim] | None) -> Type:
    """Like `x`, except that an integer kernel may be asked for another integer type."""
    free = x.type.dtype.is_integer and n.type.dtype.is_integer
    return (n.type if free else x.type).with_shape(shape)


def _windows(
    sizes: Sequence[Dim],
    window: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Padding,
) -> list[Dim]:
    """How many places a sliding window takes along each axis."""
    if min(*strides, *dilations) < 1:
        raise ShapeError(
            f"strides {list(strides)} and dilations {list(dilations)} must be positive"
        )
    return [_places(*axis, padding) for axis in zip(sizes, window, strides, dilations, strict=True)]


@lru_cache(maxsize=1024)
def _places(size: Dim, width: Dim, stride: int, dilation: int, padding: Padding) -> Dim:
    overhang = 0 if padding is Padding.SAME else dim.mul(dim.sub(width, 1), dilation)
    count = dim.ceil_div(dim.sub(size, overhang), stride)
    if isinstance(count, int) and count < 0:
        raise ShapeError(f"a window of {dim.add(overhang, 1)} does not fit in size {size}")
    return count


@shape_rule(op.Conv2D, op.DepthwiseConv2D)
def conv_2d(n: op.Conv2D | op.DepthwiseConv2D) -> Type:
    batch, *sizes, channels = shape_of_rank(n.x, 4)
    first, *window, last = shape_of_rank(n.filter, 4)
    depthwise = isinstance(n, op.DepthwiseConv2D)
    whole, part = (last, channels) if depthwise else (channels, last)
    if isinstance(whole, int) and isinstance(part, int) and (not part or whole % part):
        raise ShapeError(f"filter {n.filter.type} does not suit the channels of {n.x.type}")
    strides, dilations = (n.stride_h, n.stride_w), (n.dilation_h_factor, n.dilation_w_factor)
    space = _windows(sizes, window, strides, dilations, n.padding)
    return n.x.type.with_shape([batch, *space, last if depthwise else first])


@shape_rule(op.Conv3D)
def conv_3d(n: op.Conv3D) -> Type:
    batch, *sizes, channels = shape_of_rank(n.x, 5)
    *window, inputs, outputs = shape_of_rank(n.filter, 5)
    same_size([channels, inputs], "the channels of input and filter")
    dilations = n.dilation_d_factor, n.dilation_h_factor, n.dilation_w_factor
    space = _windows(sizes, window, (n.stride_d, n.stride_h, n.stride_w), dilations, n.padding)
    return n.x.type.with_shape([batch, *space, outputs])


@shape_rule(op.TransposeConv, op.Conv3DTranspose)
def transpose_conv(n: op.TransposeConv | op.Conv3DTranspose) -> Type:
    rank, axis = (4, 0) if isinstance(n, op.TransposeConv) else (5, 3)
    shape = sizes_from(n.output_shape) or (None,) * rank
    if len(shape) != rank:
        raise ShapeError(f"output shape {list(shape)} must have rank {rank}")
    channels = same_size([shape[-1], shape_of_rank(n.filter, rank)[axis]], "the output channels")
    return n.x.type.with_shape([*shape[:-1], channels])


@shape_rule(op.Pool)
def pool(n: op.Pool) -> Type:
    batch, *sizes, channels = shape_of_rank(n.x, 4)
    window, strides = (n.filter_height, n.filter_width), (n.stride_h, n.stride_w)
    return n.x.type.with_shape(
        [batch, *_windows(sizes, window, strides, (1, 1), n.padding), channels]
    )


@shape_rule(op.FullyConnected)
def fully_connected(n: op.FullyConnected) -> Type:
    units, depth = shape_of_rank(n.weights, 2)
    shape, count = n.x.type.shape, n.x.type.element_count
    if n.keep_num_dims:
        if shape:
            same_size([shape[-1], depth], "the depths of input and weights")
        return _result(n, n.x, shape and [*shape[:-1], units])
    if isinstance(count, int) and isinstance(depth, int) and (not depth or count % depth):
        raise ShapeError(f"{n.x.type} does not divide into rows for weights {n.weights.type}")
    return _result(n, n.x, [dim.div(count, depth), units])


@shape_rule(op.BatchMatMul)
def batch_matmul(n: op.BatchMatMul) -> Type:
    x, y = n.x.type.shape, n.y.type.shape
    if x is None or y is None:
        return _result(n, n.x, None)
    if min(len(x), len(y)) < 2:
        raise ShapeError(f"{n.x.type} and {n.y.type} are not both matrices")
    rows, depth = x[:-3:-1] if n.adj_x else x[-2:]
    other_depth, columns = y[:-3:-1] if n.adj_y else y[-2:]
    same_size([depth, other_depth], f"the inner sizes of {n.x.type} and {n.y.type}")
    return _result(n, n.x, [*(broadcast(x[:-2], y[:-2]) or ()), rows, columns])


@shape_rule(op.Resize)
def resize(n: op.Resize) -> Type:
    batch, _, _, channels = shape_of_rank(n.x, 4)
    size = sizes_from(n.size) or (None, None)
    if len(size) != 2:
        raise ShapeError(f"size {list(size)} is not a height and a width")
    return n.x.type.with_shape([batch, *size, channels])


@shape_rule(op.Rowwise, op.LocalResponseNormalization, op.InstanceNorm, op.RoPE, op.Cumsum)
def same(n: op.Rowwise) -> Type:
    return _result(n, n.x, n.x.type.shape)


@shape_rule(op.Reduce)
def reduce(n: op.Reduce) -> Type:
    axes, shape = named_axes(n), n.x.type.shape
    if axes is None or shape is None:
        return unknown_sizes(n.x.type, n.x.type.rank if n.keep_dims else None)
    sizes = [(1 if axis in axes else size, axis in axes) for axis, size in enumerate(shape)]
    return n.x.type.with_shape(size for size, reduced in sizes if n.keep_dims or not reduced)


@shape_rule(op.ArgMax, op.ArgMin)
def arg_extreme(n: op.ArgMax | op.ArgMin) -> Type:
    dtype = n.output_type if n.output_type is not DType.FLOAT32 else n.type.dtype
    shape = n.x.type.shape
    if shape is None or (axis := single_axis(n.axis, len(shape))) is None:
        return unknown_sizes(Type(dtype), len(shape) - 1 if shape else None)
    return Type(dtype, shape[:axis] + shape[axis + 1 :])


@shape_rule(op.Rnn, op.UnidirectionalSequenceRnn)
def rnn(n: op.Rnn | op.UnidirectionalSequenceRnn) -> Type:
    *leading, _ = shape_of_rank(n.x, 2 if isinstance(n, op.Rnn) else 3)
    return n.x.type.with_shape([*leading, shape_of_rank(n.weights, 2)[0]])


@shape_rule(op.Svdf)
def svdf(n: op.Svdf) -> Type:
    filters = shape_of_rank(n.feature_weights, 2)[0]
    return n.x.type.with_shape([shape_of_rank(n.x, 2)[0], dim.div(filters, n.rank)])


@shape_rule(op.UnidirectionalSequenceLstm)
def sequence_lstm(n: op.UnidirectionalSequenceLstm) -> Type:
    if len(n.parameters) < 8 or (to_output := n.parameters[7]) is None:
        raise ShapeError("it lacks its recurrent-to-output weights")
    width = shape_of_rank(to_output, 2, 1)[-1]
    return _result(n, n.x, n.x.type.shape and [*n.x.type.shape[:-1], width])
