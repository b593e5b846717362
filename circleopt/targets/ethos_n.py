"""Arm Ethos-N, after the driver stack 25.03: its SUPPORTED.md and its support queries."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.constants import ints
from circleopt.nodes import Node, Padding
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, by, nhwc, pair, scale, sizes, within
from circleopt.targets.target import Operators, Target

_KERNEL_SIZES = (1, 2, 3, 5, 7, 9)
_BRICK_DEPTH = 16
_WIDEST_3X3_POOL = 417


def _device_axis(tensor: Node, axis: int) -> int:
    """A lower rank gets a batch axis in front unless it starts with 1, and the rest behind."""
    shape = sizes(tensor)
    return axis % max(1, len(shape)) + (0 < len(shape) < 4 and shape[0] > 1)


def _one_batch(n: Node) -> str | None:
    batches = [shape[0] for shape in map(sizes, c.feature_maps(n)) if len(shape) >= 4]
    return within("batch size", max(batches, default=1), [1])


def _joins(n: op.Concatenation | op.Split | op.SplitV) -> Reasons:
    if isinstance(n, op.Concatenation):
        axes, parts = [n.axis % max(1, len(sizes(n)))], list(n.xs)
    else:
        axes, parts = named_axes(n) or [], list(n.results)
    for axis in axes:
        if axis == 0:
            yield "it works along axis 0, the batch axis; only axes 1 to 3 are supported"
        for part in parts:
            shape = sizes(part)
            if _device_axis(part, axis) == 3 and axis < len(shape) and shape[axis] % _BRICK_DEPTH:
                yield (
                    f"along axis {axis}, a part has {shape[axis]} channels; "
                    f"each needs a multiple of {_BRICK_DEPTH}"
                )


def _rescales_gently(n: Node) -> Reasons:
    for x in c.data_inputs(n):
        if (before := scale(x)) and (after := scale(n)) and after < before / 128:
            yield f"its output scale {after:g} is below 1/128 of the input scale {before:g}"


def _overall_scale(n: Node) -> str | None:
    x, weights = c.data_inputs(n)[0], n.operands[1]
    quantization = weights and weights.type.quantization
    if quantization and quantization.scales and (before := scale(x)) and (after := scale(n)):
        factor = before * max(quantization.scales) / after
        if factor >= 65536:
            return f"input scale * weight scale / output scale is {factor:g}; the limit is 65536"
    return None


def _kernel(n: op.Conv2D | op.DepthwiseConv2D | op.TransposeConv) -> Reasons:
    kernel, stride = nhwc(n.filter)[1:3], pair(n, "stride_{}")
    yield within("kernel height", kernel[0], _KERNEL_SIZES)
    yield within("kernel width", kernel[1], _KERNEL_SIZES)
    yield within("dilation", by(pair(n, "dilation_{}_factor")), ["1x1"])
    if isinstance(n, op.TransposeConv):
        yield within("stride", by(stride), ["2x2"])
        if max(kernel) > 7 and n.padding is not Padding.SAME:
            yield f"its {by(kernel)} kernel has VALID padding; above 7x7 it must be SAME"
    elif max(kernel) > 7 or (isinstance(n, op.DepthwiseConv2D) and kernel == (1, 1)):
        yield within(f"stride, with a {by(kernel)} kernel,", by(stride), ["1x1"])
    else:
        yield within("stride", by(stride), ["1x1", "2x2"])


def _channel_multiplier(n: op.DepthwiseConv2D) -> str | None:
    return within("channel multiplier", c.channel_multiplier(n), [1])


def _one_row(n: op.FullyConnected) -> Reasons:
    yield within("number of input rows", math.prod(sizes(n)[:-1]), [1])
    if (quantization := n.weights.type.quantization) and quantization.per_axis:
        yield f"its weights have {len(quantization.scales)} scales; they must have one"


def _average_pool(n: op.AveragePool2D) -> str | None:
    window, stride = (n.filter_height, n.filter_width), pair(n, "stride_{}")
    whole = window == nhwc(n.x)[1:3] and nhwc(n)[1:3] == (1, 1) and window in ((7, 7), (8, 8))
    if whole or (window, stride, n.padding) == ((3, 3), (1, 1), Padding.SAME):
        return None
    return (
        f"it averages {by(window)} with stride {by(stride)} and {n.padding.name} padding; it must "
        "be 3x3 with stride 1x1 and SAME padding, or the whole of a 7x7 or 8x8 input"
    )


def _max_pool(n: op.MaxPool2D) -> Reasons:
    window, stride = (n.filter_height, n.filter_width), pair(n, "stride_{}")
    image = nhwc(n.x)[1:3]
    yield within("stride", by(stride), ["1x1", "2x2"])
    if image[0] < window[0] or image[1] < window[1]:
        yield f"its input is {by(image)}, smaller than its {by(window)} window"
    if stride == (1, 1):
        limit = 17 if n.padding is Padding.SAME else 9
        yield at_most(f"window size with {n.padding.name} padding", max(window), limit)
    elif stride == (2, 2):
        yield within("window, with stride 2x2,", by(window), ["1x1", "2x2", "3x3"])
        if window == (3, 3):
            yield at_most("input width, with a 3x3 window,", image[1], _WIDEST_3X3_POOL)
        # The windows have to end on the last element, or on one of padding behind both axes.
        # For 3x3, SUPPORTED.md has odd and even the other way round; this is what the driver tests.
        odd, same = {size % 2 for size in image}, n.padding is Padding.SAME
        if window == (2, 2) and same and len(odd) > 1:
            yield f"its input is {by(image)}; both sizes must be even, or both odd"
        elif window == (3, 3) or (window == (2, 2) and not same):
            wanted = int(window == (3, 3) and not same)
            if odd != {wanted}:
                yield (
                    f"its input is {by(image)}; with a {by(window)} window and {n.padding.name} "
                    f"padding both sizes must be {'odd' if wanted else 'even'}"
                )


def _mean(n: op.Mean) -> Reasons:
    axes = named_axes(n)
    if axes != [1, 2] or n.x.type.rank != 4:
        yield f"it reduces axes {axes}; only height and width, axes [1, 2] of 4, are supported"
    else:
        yield within("input size", by(nhwc(n.x)[1:3]), ["7x7", "8x8"])


def _is_scalar_constant(x: Node) -> bool:
    return c.is_constant(x) and set(sizes(x)) <= {1}


def _add(n: op.Add) -> str | None:
    shapes = sizes(n.x), sizes(n.y)
    # A scalar can be added by changing the zero point, if no stored value has to change.
    for x, y in ((n.x, n.y), (n.y, n.x)):
        before, shift, after = (side.type.quantization for side in (x, y, n))
        if isinstance(y, op.Const) and _is_scalar_constant(y) and before and shift and after:
            real = shift.scales[0] * (y.uniform - shift.zero_points[0])
            moved = before.scales[0] * (before.zero_points[0] - after.zero_points[0])
            if before.scales == after.scales and abs(real - moved) < before.scales[0] / 2:
                return None
    if nhwc(n.x) == nhwc(n.y):
        return None
    return f"it adds shapes {list(shapes[0])} and {list(shapes[1])}; they must be equal"


def _mul(n: op.Mul) -> str | None:
    for x, y in ((n.x, n.y), (n.y, n.x)):
        per_channel = c.is_constant(y) and nhwc(y) in ((1, 1, 1, 1), (1, 1, 1, nhwc(x)[3]))
        if per_channel or nhwc(x) == nhwc(y):
            return None
    return (
        f"it multiplies shapes {list(sizes(n.x))} and {list(sizes(n.y))}; "
        "they must be equal, or one a constant that is a scalar or has one value per channel"
    )


def _pad(n: op.Pad) -> Reasons:
    amounts = ints(n.paddings) or ()
    for index, amount in enumerate(amounts):
        if amount and _device_axis(n.x, index // 2) not in (1, 2):
            yield f"it pads axis {index // 2}; only height and width can be padded"
    yield at_most("padding", max(amounts, default=0), 7)


def _resize(n: op.Resize) -> Reasons:
    for what, old, new in zip(("height", "width"), nhwc(n.x)[1:3], nhwc(n)[1:3], strict=True):
        yield within(f"new {what}", new, [2 * old, 2 * old - 1])


def _alpha(n: op.LeakyRelu) -> str | None:
    return None if 0 < n.alpha < 1 else f"its alpha is {n.alpha:g}; it must be between 0 and 1"


def _fixed_output(n: op.Logistic | op.Tanh) -> Reasons:
    steps, point = (256, 0) if isinstance(n, op.Logistic) else (128, 128)
    if (quantization := n.type.quantization) and quantization.per_tensor:
        yield within("output scale", quantization.scales[0], [1 / steps])
        signed = n.type.dtype == "i8"
        yield within("output zero point", quantization.zero_points[0], [point - 128 * signed])


def _batch_stays(n: op.Transpose) -> str | None:
    perm = ints(n.perm)
    if perm and perm[0] % len(perm) and _device_axis(n.x, 0) == 0:
        return f"its perm {list(perm)} moves axis 0, the batch axis, which must stay"
    return None


def _target(name: str, types: str) -> Target:
    weighted = [c.dtype_of("bias", "i32"), _overall_scale]
    operators: Operators = {
        (op.Relu, op.Relu6, op.ReluN1To1, op.Relu0To1, op.Reshape, op.Squeeze, op.ExpandDims): [],
        (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv): [
            *weighted, c.dtype_of("filter", types), _kernel,
        ],
        op.FullyConnected: [*weighted, c.dtype_of("weights", types), _one_row],
        op.Conv2D: [c.ungrouped],
        op.DepthwiseConv2D: [_channel_multiplier],
        op.Add: [_add],
        op.Mul: [_mul],
        op.AveragePool2D: [_average_pool],
        op.MaxPool2D: [_max_pool],
        op.Mean: [_mean],
        op.Concatenation: [_joins, _rescales_gently],
        (op.Split, op.SplitV): [_joins],
        op.DepthToSpace: [c.option("block_size", 2)],
        op.LeakyRelu: [_alpha],
        (op.Logistic, op.Tanh): [_fixed_output],
        op.Pad: [_pad, c.same_quantization],
        op.Quantize: [_rescales_gently],
        op.Resize: [_resize],
        op.Transpose: [_batch_stays],
    }  # fmt: skip
    everywhere = [
        *(
            c.max_rank(4),
            _one_batch,
            c.static_past_batch,
            c.constant(*op.SETTING_OPERANDS, *op.WEIGHT_OPERANDS),
        ),
        *(c.dtypes(types), c.quantized, c.per_tensor, c.plain_weights, c.clamps_only),
    ]
    return Target(name, operators, everywhere)


TARGETS = [_target("ethos-n", "i8 u8"), _target("ethos-n-uint8", "u8")]
