"""Moves with weights, windows and reductions, and what converters put around them."""

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Const, Padding, i32
from circleopt.shape_infer import typed
from circleopt.types import DType, Quantization, Type, dim
from tests.fuzzing.grower import fixed, move, need, shape_of
from tests.fuzzing.moves_elementwise import arithmetic, clamp
from tests.fuzzing.moves_movement import padded, reshaped

NUMERIC = "float quantized"
TO_NHWC, TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def parameters(g, x, shape, axis=0, optional_bias=False):
    """Weights of this shape, whose output channels lie along `axis`, and a bias for them."""
    type, channels = typed(x).type, shape[axis]
    weights = g.constant(Type("f32"), shape)
    if type.quantization is None:
        if optional_bias and g.chance(0.3):
            return g.compressed(weights, axis), None
        bias = g.constant(type, [channels])
        if g.chance(0.04):
            return g.input(weights.type), bias
        return g.compressed(weights, axis), g.input(bias.type) if g.chance(0.03) else bias
    need(type.dtype is not DType.UINT8)
    small = g.symmetric(weights.array / np.sqrt(weights.array.size / channels), axis)
    if g.chance(0.3):
        small = g.symmetric(weights.array / 4, None)
    scales = [type.quantization.scales[0] * scale for scale in small.type.quantization.scales]
    bias = Type("i64" if type.dtype is DType.INT16 else "i32", None, Quantization(scales))
    return small, Const(g.numbers.integers(-900, 900, channels), type=bias)


def affine(g, x):
    """What a batch norm leaves: products and sums with constants, most along the channels."""
    for _ in range(g.pick([1, 1, 2, 3])):
        shape = shape_of(x)
        along = list(shape[-1:]) if fixed(*shape[-1:]) and g.chance(0.7) else g.broadcastable(shape)
        operator = g.pick([op.Add, op.Mul, op.Add, op.Mul, op.Sub])
        options = {**g.activation(0.12), **g.rescaled(x)}
        x = typed(g.either_way(operator, x, g.compressed(g.constant(x.type, along)), **options))
    return x


def dressed(g, layer, x):
    """A layer with the neighbours that can be fused into it."""
    y = typed(layer(affine(g, x) if g.chance(0.2) else x))
    if g.chance(0.4):
        y = affine(g, y)
    return typed(clamp(g, y, y.type.shape)) if g.chance(0.3) else y


def on_image(g, layer, x):
    """An NHWC layer, half the time on NCHW data as exporters write that."""
    if g.chance(0.5):
        return dressed(g, layer, x)
    y = g.transposed(dressed(g, layer, g.transposed(x, TO_NHWC)), TO_NCHW)
    return arithmetic(g, y, y.type.shape) if g.chance(0.3) else y


def _window(g, x, dilates=False):
    """The operand, perhaps padded as SAME would or nearly so, with a window and its options."""
    square = g.chance(0.6)
    kernel = [g.pick([1, 2, 3, 3, 5])] * 2 if square else [g.between(1, 3), g.between(1, 3)]
    strides = [g.pick([1, 1, 2])] * 2 if square else [g.between(1, 3), g.between(1, 2)]
    dilations = [g.pick([1, 1, 1, 2]) if dilates else 1 for _ in kernel]
    padding = g.pick(Padding)
    if g.chance(0.5):
        rows = []
        for size, width, stride, step in zip(
            shape_of(x)[1:3], kernel, strides, dilations, strict=True
        ):
            total = reach = (width - 1) * step
            if fixed(size) and g.chance(0.5):
                total = max(reach - (size - 1) % stride, 0)
            rows.append(g.near([total // 2, total - total // 2], [1, 0], [1, 1], [0, reach]))
        x = padded(g, x, [[0, 0], *rows, g.near([0, 0], [0, 1])])
        padding = g.near(Padding.VALID, Padding.SAME)
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1], **g.activation()}
    if dilates:
        options.update(dilation_h_factor=dilations[0], dilation_w_factor=dilations[1])
    return x, kernel, options


def convolve(g, x):
    x, kernel, options = _window(g, x, dilates=True)
    channels = shape_of(x)[-1]
    need(fixed(channels))
    options.update(g.rescaled(x, 0.9))
    if g.chance(0.35):
        multiplier = g.pick([1, 1, 2])
        operands = parameters(g, x, [1, *kernel, channels * multiplier], 3)
        return op.DepthwiseConv2D(x, *operands, depth_multiplier=multiplier, **options)
    groups = 2 if channels % 2 == 0 and x.type.dtype.is_float and g.chance(0.15) else 1
    outputs = groups * g.pick([1, 2, 3, 4, channels, 8])
    return op.Conv2D(x, *parameters(g, x, [outputs, *kernel, channels // groups]), **options)


@move(40, NUMERIC, [4])
def convolution(g, x, shape):
    return on_image(g, lambda image: convolve(g, image), x)


@move(3, NUMERIC, [3])
def convolution_1d(g, x, shape):
    y = convolution(g, reshaped(g, x, [*shape[:2], 1, shape[2]]), None)
    batch, first, second, third = shape_of(y)
    return reshaped(g, y, [batch, first, dim.mul(second, third)])


@move(6, NUMERIC, [4])
def transpose_convolution(g, x, shape):
    def layer(image):
        batch, *space, channels = shape_of(image)
        need(fixed(batch, *space, channels) and image.type.dtype is not DType.INT16)
        kernel, stride, padding = g.between(1, 3), g.between(1, 2), g.pick(Padding)
        spare = 0 if padding is Padding.SAME else kernel - stride
        outputs = g.between(1, 4)
        size = i32([batch, *(each * stride + spare for each in space), outputs])
        filter, bias = parameters(g, image, [outputs, kernel, kernel, channels], 0, True)
        options = {"stride_h": stride, "stride_w": stride, **g.activation(), **g.rescaled(image)}
        return op.TransposeConv(size, filter, image, bias, padding=padding, **options)

    return on_image(g, layer, x)


@move(10, NUMERIC, [4])
def pool(g, x, shape):
    def layer(image):
        image, (height, width), options = _window(g, image)
        if g.chance(0.15) and fixed(*(whole := shape_of(image)[1:3])):
            height, width = whole
        operator = g.pick([op.MaxPool2D, op.AveragePool2D])
        return operator(image, filter_height=height, filter_width=width, **options)

    return on_image(g, layer, x)


@move(4, NUMERIC, [4])
def resize(g, x, shape):
    def layer(image):
        space = shape_of(image)[1:3]
        size = i32(g.pick([1, 1, 2]) * n if fixed(n) and g.chance(0.8) else 3 for n in space)
        mode = g.pick([{}, {"align_corners": True}, {"half_pixel_centers": True}])
        return g.pick([op.ResizeBilinear, op.ResizeNearestNeighbor])(image, size, **mode)

    return on_image(g, layer, x)


@move(4, NUMERIC, [4])
def dilated_by_batches(g, x, shape):
    need(fixed(*shape[1:]))
    block, kernel, same = [g.between(1, 2), 2], g.pick([1, 2, 3]), g.chance(0.6)
    pads, crops = [], []
    for size, step in zip(shape[1:3], block, strict=True):
        total = (kernel - 1) * step * same
        spare = -(size + total) % step
        pads.append(g.near([total // 2, total - total // 2 + spare], [total + spare, 0]))
        crops.append(g.near([0, spare], [spare, 0], [0, 0], [1, spare]))
    y = typed(op.SpaceToBatchNd(x, i32(block), i32(pads)))
    depthwise = g.chance(0.4)
    operands = parameters(g, y, [1 if depthwise else 3, kernel, kernel, shape[3]], 3 * depthwise)
    options = {"padding": g.near(Padding.VALID, Padding.SAME), **g.activation(), **g.rescaled(y)}
    y = (op.DepthwiseConv2D if depthwise else op.Conv2D)(y, *operands, **options)
    return op.BatchToSpaceNd(y, i32(block), i32(crops))


def dense(g, x):
    depth = shape_of(x)[-1]
    need(fixed(depth))
    weights, bias = parameters(g, x, [g.pick([1, 2, 3, 4, 6, depth]), depth], 0, True)
    if isinstance(weights, op.Dequantize) and weights.x.type.quantization and g.chance(0.5):
        weights = weights.x  # the kernel then quantizes its input on the fly
    options = {"keep_num_dims": g.chance(0.6), **g.activation(), **g.rescaled(x, 0.9)}
    return op.FullyConnected(x, weights, bias, **options)


@move(7, NUMERIC, range(1, 6))
def fully_connected(g, x, shape):
    if len(shape) > 2 and g.chance(0.35):
        x = g.transposed(x, g.perm(len(shape))) if g.chance(0.6) else x
        x = reshaped(g, x, [x.type.shape[0], dim.mul(*x.type.shape[1:])])
    y = dressed(g, lambda rows: dense(g, rows), x)
    for _ in range(g.between(1, 2) if g.chance(0.25) else 0):
        g.tensors.append(sibling := typed(dense(g, x)))
        need(sibling.type.rank == y.type.rank)
        y = typed(op.Concatenation([y, op.Abs(sibling)], axis=-1) if y.type.dtype.is_float else y)
    return y


@move(6, "float", range(2, 6))
def batch_matmul(g, x, shape):
    def layer(left):
        *batch, rows, columns = shape_of(left)
        adjoint_x, adjoint_y, width = g.chance(0.2), g.chance(0.3), g.pick([1, 2, 3, columns])
        matrix = [rows if adjoint_x else columns, width][:: -1 if adjoint_y else 1]
        sizes = [*g.pick([batch, [], [1] * len(batch), batch[1:]]), *matrix]
        if fixed(*sizes) and g.chance(0.5):
            right = g.compressed(g.constant(left.type, sizes))
        else:
            right = g.partner(left, sizes)
        if g.chance(0.15):
            return op.BatchMatMul(right, left, adj_x=not adjoint_y, adj_y=not adjoint_x)
        return op.BatchMatMul(left, right, adj_x=adjoint_x, adj_y=adjoint_y)

    return dressed(g, layer, x)


@move(6, "float quantized int", range(1, 6))
def reduction(g, x, shape):
    operator = g.pick([op.Mean, op.Mean, op.Sum, op.ReduceMax, op.ReduceMin])
    for _ in range(g.pick([1, 1, 2])):
        rank = len(shape_of(x))
        axes = [g.spelled(axis, rank) for axis in g.shuffled(g.some(range(rank), 0.35))]
        axes = axes or ([] if g.chance(0.1) else [g.pick(range(rank))])
        spelling = axes[0] if len(axes) == 1 and g.chance(0.3) else axes + axes[: g.chance(0.05)]
        scale = g.rescaled(x) if operator in (op.Mean, op.Sum) else {}
        x = operator(x, i32(spelling), keep_dims=g.chance(0.5), **scale)
    return x


@move(1, "float", range(1, 6))
def arg_extreme(g, x, shape):
    axis = i32(g.spelled(g.pick(range(len(shape))), len(shape)))
    return g.pick([op.ArgMax, op.ArgMin])(x, axis, output_type=g.pick([DType.INT32, DType.INT64]))


@move(3, "float", range(1, 5))
def rowwise(g, x, shape):
    if g.chance(0.6):
        return op.Softmax(x, beta=g.pick([1.0, 1.0, 0.5]))
    return g.pick([op.LogSoftmax, op.L2Normalization])(x)
