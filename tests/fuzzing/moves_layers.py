"""Layers side by side, and layers large enough for the passes that weigh a layer's cost."""

from circleopt import nodes as op
from circleopt.nodes import Padding, i32
from circleopt.shape_infer import typed
from tests.fuzzing.grower import fixed, move, need, shape_of
from tests.fuzzing.moves_movement import padded
from tests.fuzzing.moves_neural import dressed, parameters


@move(5, "float", range(2, 5))
def siblings(g, x, shape):
    need(fixed(shape[-1]))
    kernel = [g.pick([1, 3])] * 2 if len(shape) == 4 and g.chance(0.7) else []
    added, outputs, activation = g.chance(0.5), g.between(1, 4), g.activation()

    def layer():
        channels = outputs if added else g.between(1, 4)
        operands = parameters(g, x, [channels, *kernel, shape[-1]], 0, not kernel)
        options = g.near(activation, g.activation(0.7))
        if kernel:
            return op.Conv2D(x, *operands, dilation_h_factor=g.near(1, 2), **options)
        return op.FullyConnected(x, *operands, keep_num_dims=True, **options)

    if added:
        return g.near(op.Add, op.Sub)(layer(), layer(), **g.activation())
    return op.Concatenation([layer() for _ in range(g.between(2, 3))], axis=-1)


@move(5, "float", [4])
def added_branches(g, x, shape):
    need(fixed(depth := shape[-1]))
    stride, depthwise = g.pick([1, 1, 2]), g.chance(0.4)

    def branch():
        kernel = [g.pick([1, 1, 2, 3, 3, 5]) for _ in "hw"]
        options = {"stride_h": stride, "stride_w": stride, **g.activation(0.05)}
        y, options["dilation_w_factor"] = x, g.near(1, 2)
        if g.chance(0.4):
            margins = [g.shuffled([size // 2, (size - 1) // 2]) for size in kernel]
            y, options["padding"] = padded(g, x, [[0, 0], *margins, [0, 0]]), Padding.VALID
        if g.near(depthwise, not depthwise):
            return op.DepthwiseConv2D(y, *parameters(g, x, [1, *kernel, depth], 3), **options)
        return op.Conv2D(y, *parameters(g, x, [depth, *kernel, depth]), **options)

    total = branch()
    for _ in range(g.between(1, 2)):
        shortcut = stride == 1 and g.chance(0.4)
        other = (g.step(x) if g.chance(0.5) else x) if shortcut else branch()
        total = g.either_way(g.pick([op.Add, op.Add, op.Sub]), total, other, **g.activation())
    return total


def _options(g, strides=(1,)):
    steps = {f"stride_{axis}": g.near(g.pick(strides), 2) for axis in "hw"}
    dilations = {f"dilation_{axis}_factor": g.pick([1, 1, 1, 1, 2]) for axis in "hw"}
    return {"padding": g.pick([*Padding, Padding.SAME]), **steps, **dilations, **g.activation()}


def _narrow(g, x, depth):
    kernel = g.pick([3, 4, 5, 7]), g.pick([3, 4, 5, 7])
    return op.Conv2D(x, *parameters(g, x, [g.between(1, 3), *kernel, depth]), **_options(g))


def _wide_depthwise(g, x, depth):
    kernel = g.pick([5, 6, 7, 7, 9]), 1 if shape_of(x)[2] == 1 else g.pick([5, 6, 7, 7])
    return op.DepthwiseConv2D(x, *parameters(g, x, [1, *kernel, depth], 3), **_options(g))


def _grouped(g, x, depth):
    groups, kernel = g.pick([2, 4, depth]), g.pick([1, 3])
    shape = [groups * g.pick([1, 4, 8]), kernel, kernel, depth // groups]
    return op.Conv2D(x, *parameters(g, x, shape), **_options(g, (1, 1, 2)))


def _transposed(g, x, depth):
    batch, *space, _ = shape_of(x)
    need(fixed(batch))
    stride, padding, outputs = g.pick([2, 2, 3]), g.pick(Padding), g.between(4, 8)
    kernel = [g.near(stride * g.between(1, 2), stride + 1) for _ in space]
    sizes = [
        size * stride + (width - stride) * (padding is Padding.VALID) + g.near(0, 1, -1)
        for size, width in zip(space, kernel, strict=True)
    ]
    filter, bias = parameters(g, x, [outputs, *kernel, depth], 0, True)
    options = {"padding": padding, "stride_h": stride, "stride_w": stride, **g.activation()}
    return op.TransposeConv(i32([batch, *sizes, outputs]), filter, x, bias, **options)


def _upsampled(g, x, depth):
    size = i32(g.near(2, 3) * each for each in shape_of(x)[1:3])
    mode = g.pick([{}, {}, {"align_corners": True}, {"half_pixel_centers": True}])
    y = typed(g.pick([op.ResizeBilinear, *[op.ResizeNearestNeighbor] * 3])(x, size, **mode))
    kernel = g.pick([1, 3, 3])
    if g.chance(0.3):
        y = op.MirrorPad(y, i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    return op.Conv2D(y, *parameters(g, y, [g.between(4, 8), kernel, kernel, depth]), **_options(g))


@move(8, "float", [4])
def costly_layer(g, x, shape):
    """It reads an input of its own, for the other moves keep their tensors small."""
    g.most_elements = 200_000
    layer = g.pick([_narrow, _wide_depthwise, _grouped, _transposed, _upsampled])
    space = [g.between(12, 17), g.between(12, 17)]
    if layer is _wide_depthwise and g.chance(0.4):
        space = [g.between(100, 130), 1]
    batch, depth = shape[0] if shape[0] in (1, 2) else g.pick([1, "N"]), g.pick([24, 32])
    return dressed(
        g, lambda y: layer(g, y, depth), g.input(x.type.with_shape([batch, *space, depth]))
    )
