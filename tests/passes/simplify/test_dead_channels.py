import numpy as np
import pytest

import circleopt
from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.analysis import channel_ranges
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.passes.simplify.dead_channels import remove_dead_channels
from circleopt.shape_infer import typed
from tests.passes.memory.support import Layers, answers, assert_identical
from tests.support import assert_declines, model, random_inputs, run, shared_models, to_bytes

RELU = {"fused_activation_function": Act.RELU}


def with_constant_channels(layers, x, count=32, dead=slice(3, 22), steps=0):
    """A convolution whose `dead` channels are `steps` above zero, or below it and clamped."""
    conv = layers.conv(x, count, (3, 3), **RELU)
    taps, bias = conv.filter.array.copy(), conv.bias.array.copy()
    if steps:
        taps[dead] = 0
    scales = np.array(conv.filter.type.quantization.scales)
    bias[dead] = np.round(steps / scales[dead]) if steps else -(1 << 24)
    filter, bias = conv.filter.with_fields(data=taps), conv.bias.with_fields(data=bias)
    return conv.with_fields(filter=filter, bias=bias, type=conv.type)


def widths_after(module):
    """Of each layer. The answers must stay to the bit, on all three runtimes."""
    feed, before, expected = random_inputs(module), to_bytes(module), answers(module)
    circleopt.optimize(module, [remove_dead_channels])
    assert_identical(answers(module), expected)
    for xnnpack in (False, True):
        assert_identical(run(module, feed, xnnpack), run(before, feed, xnnpack))
    assert not circleopt.optimize(module, [remove_dead_channels]).changed
    return [n.type.shape[-1] for n in module.main.operators() if hasattr(n, "bias")]


@pytest.mark.parametrize(
    ("steps", "reader", "width"),
    [
        (0, {"kernel": (3, 3)}, 16),
        (40, {"kernel": (1, 1)}, 16),
        (40, {"kernel": (3, 3), "padding": Padding.VALID}, 16),
        (40, {"kernel": (3, 3)}, 32),  # the border adds less than the middle
    ],
)
def test_constant_channels_go_into_the_next_bias(steps, reader, width):
    layers = Layers()
    x = layers.image(1, 7, 6, 4)
    y = layers.conv(with_constant_channels(layers, x, steps=steps), 8, **reader)
    assert widths_after(model(x, y, "tflite")) == [width, 8]


@pytest.mark.parametrize(("steps", "width"), [(0, 16), (40, 32)])
def test_through_padding_a_depthwise_layer_and_a_pool(steps, width):
    layers = Layers()
    x = layers.image(1, 6, 6, 4)
    y = with_constant_channels(layers, x, steps=steps)
    y = typed(op.Pad(y, i32([[0, 0], [1, 1], [1, 1], [0, 0]])))
    y = layers.depthwise(y, padding=Padding.VALID)
    y = y.with_fields(bias=y.bias.with_fields(data=np.zeros(32)), type=y.type)
    y = op.AveragePool2D(y, filter_height=6, filter_width=6, padding=Padding.VALID)
    weights = layers.parameters((5, 32), 0)[0]
    y = op.FullyConnected(op.Reshape(y, i32([1, 32])), weights, type=layers.type())
    assert widths_after(model(x, y, "tflite")) == [width, width, 5]


def test_channels_that_no_weight_reads_go_on_both_sides_of_a_residual():
    layers = Layers()
    x = layers.image(1, 5, 5, 4)
    y = typed(op.Add(layers.conv(x, 24), layers.conv(x, 24, (3, 3)), type=layers.type()))
    reader = layers.conv(y, 8, (3, 3))
    taps = reader.filter.array * (np.arange(24) % 3 == 0)
    reader = reader.with_fields(filter=reader.filter.with_fields(data=taps), type=reader.type)
    assert widths_after(model(x, reader, "tflite")) == [8, 8, 8]


@pytest.mark.parametrize("other", ["output", "softmax", "grouped"])
def test_channels_that_anything_else_sees_stay(other):
    layers = Layers()
    x = layers.image(1, 5, 5, 4)
    y = with_constant_channels(layers, x)
    seen = {
        "output": y,
        "softmax": op.Softmax(y, beta=1.0, type=Type("i8", None, Quantization(1 / 256, -128))),
        "grouped": op.Conv2D(y, *layers.parameters((4, 1, 1, 16), 0), type=layers.type()),
    }
    assert_declines(model(x, [layers.conv(y, 8), seen[other]], "tflite"), remove_dead_channels)


def test_live_channels_floats_and_a_few_dead_ones_stay():
    for dtype in ("i8", "f32"):
        layers = Layers(dtype=dtype)
        x = layers.image(1, 5, 5, 4)
        assert_declines(model(x, layers.block(x, 32, 8), "tflite"), remove_dead_channels)
    layers = Layers()
    x = layers.image(1, 5, 5, 4)
    y = layers.conv(with_constant_channels(layers, x, dead=slice(7)), 8)
    assert_declines(model(x, y, "tflite"), remove_dead_channels)


def bounds_of(bias, weight=0, scale=0.01):
    x = Layers().image(1, 1)
    weights = Const([[weight]], type=Type("i8", None, Quantization(scale)))
    sums = Const([bias], type=Type("i32"))
    layer = op.FullyConnected(x, weights, sums, type=Type("i8", [1, 1], Quantization(0.03)))
    found = channel_ranges.layer_bounds(layer, weights, channel_ranges.any_value(x))
    return found.low.item(), found.high.item()


def test_what_runtimes_may_round_apart_or_overflow_is_not_constant():
    assert bounds_of(740) == (7, 7)
    assert bounds_of(750) == (7, 8)
    assert bounds_of(2**30, 127) == (127, 127)
    assert bounds_of(2**31 - 5, 127) == (-128, 127)


@pytest.mark.parametrize("path", shared_models("wild/mlperf__vww_96_int8*"))
def test_mlperf_vww_is_mostly_dead(path):
    module = circleopt.load(path)
    widths_after(module)
    assert circleopt.inspect(module).weight_bytes < 38_000
