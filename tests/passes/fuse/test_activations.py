import pytest

from circleopt import nodes as op
from circleopt.nodes import Act, i32
from tests.passes.fuse.layers import LAYERS, conv, image, int8, int8_conv, operand_for, transposed
from tests.support import assert_declines, assert_rewrites, model

FUSE = "fuse_activation_function"


def pool(x):
    return op.MaxPool2D(x, filter_height=2, filter_width=2)


@pytest.mark.parametrize("clamp", [op.Relu, op.Relu6, op.ReluN1To1])
@pytest.mark.parametrize("layer", [*LAYERS, pool, lambda x: op.Mul(x, x)])
def test_clamp_goes_into_a_layer(layer, clamp):
    x = operand_for(layer)
    module = assert_rewrites(model(x, clamp(layer(x)), "tflite"), FUSE)
    assert len(module.main.operators()) == 1


def test_clamps_combine():
    x = image()
    assert_rewrites(model(x, op.Relu(op.Relu6(op.Relu(conv(x))))), FUSE, Conv2D=1)


def test_clamp_passes_views_and_goes_into_parts():
    x = image()
    y = op.Relu(op.Reshape(op.Concatenation([conv(x), op.Abs(x), conv(x, 1)], axis=3), i32([-1])))
    assert_rewrites(model(x, y), FUSE, Conv2D=2, Abs=1, Concatenation=1, Reshape=1)


@pytest.mark.parametrize("clamp", [op.Relu, op.Relu6, op.ReluN1To1])
def test_quantized_clamp_that_keeps_the_scale(clamp):
    x = image(dtype="i8", scale=0.1)
    assert_rewrites(model(x, clamp(int8_conv(x, int8(0.07, -5)))), FUSE, Conv2D=1)


def test_quantized_clamp_that_rescales_NEG():
    x = image(dtype="i8", scale=0.1)
    assert_declines(model(x, op.Relu(int8_conv(x, int8(0.1)), type=int8(0.2))), FUSE)


def also_read(c):
    return [op.Relu(c), c]


STAYS = {
    "second reader": lambda x: also_read(conv(x)),
    "no such activation": lambda x: op.Relu0To1(conv(x)),
    "no activation for both": lambda x: op.Relu(
        conv(x, fused_activation_function=Act.RELU_N1_TO_1)
    ),
    "ignored activation": lambda x: op.Relu(op.Add(x, x, fused_activation_function=Act.TANH)),
    "concatenation": lambda x: op.Relu(op.Concatenation([conv(x), x])),
    "transposed convolution in Circle": lambda x: op.Relu(transposed(x)),
}


@pytest.mark.filterwarnings("ignore:.*fused activation")
@pytest.mark.parametrize("case", STAYS)
def test_clamp_stays_NEG(case):
    x = image()
    assert_declines(model(x, STAYS[case](x)), FUSE)


def test_activation_leaves_a_transposed_convolution():
    x = image()
    y = transposed(x, fused_activation_function=Act.RELU6)
    assert_rewrites(model(x, y), "separate_transpose_conv_activation", TransposeConv=1, Relu6=1)


def test_transposed_convolution_without_activation_NEG():
    x = image()
    assert_declines(model(x, transposed(x)), "separate_transpose_conv_activation")
