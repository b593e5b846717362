import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.types import Quantization, Type
from tests.passes.fuse.layers import (
    LAYERS,
    conv,
    dense,
    f32,
    half,
    image,
    int8,
    int8_conv,
    operand_for,
    positive,
    transposed,
)
from tests.support import assert_declines, assert_rewrites, model, op_counts, tensor, weights

BACKWARD, FORWARD = "fuse_affine_backward", "fuse_affine_forward"
RELU = {"fused_activation_function": Act.RELU}

STEPS = {
    "batch norm": lambda x: op.Add(op.Mul(x, weights(4, seed=1)), weights(1, 4, seed=2)),
    "constants first": lambda x: op.Add(weights(4, seed=1), op.Mul(weights(4, seed=2), x)),
    "sub and div": lambda x: op.Div(op.Sub(x, weights(4, seed=1)), positive(4)),
    "taken from a constant": lambda x: op.Sub(weights(4, seed=1), x),
    "scalars": lambda x: op.Neg(op.Add(op.Mul(x, f32(3)), f32(2))),
}


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_steps_after_a_layer(layer, steps):
    x = operand_for(layer)
    module = assert_rewrites(model(x, STEPS[steps](layer(x))), BACKWARD)
    assert len(module.main.operators()) == 1


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layer", [each for each in LAYERS if each is not transposed])
def test_steps_before_a_layer(layer, steps):
    x = operand_for(layer)
    module = assert_rewrites(model(x, layer(STEPS[steps](x), padding=Padding.VALID)), FORWARD)
    assert len(module.main.operators()) == 1


@pytest.mark.parametrize("layer", LAYERS)
def test_scale_before_a_padded_layer(layer):
    x = operand_for(layer)
    module = assert_rewrites(model(x, layer(op.Mul(x, weights(4)))), FORWARD)
    assert len(module.main.operators()) == 1


def test_scale_before_a_depth_multiplier():
    x = image()
    y = op.DepthwiseConv2D(
        op.Mul(x, weights(4)), weights(1, 3, 3, 8), weights(8), depth_multiplier=2
    )
    assert_rewrites(model(x, y), FORWARD, DepthwiseConv2D=1)


CARRIERS = {
    "reshape": lambda x: op.Reshape(x, i32([1, 16, 4])),
    "flatten": lambda x: op.Reshape(x, i32([4, 1, 16])),
    "transpose": lambda x: op.Transpose(x, i32([1, 2, 0, 3])),
    "slice": lambda x: op.Slice(x, i32([0, 1, 0, 0]), i32([1, 2, 3, 4])),
    "strided slice": lambda x: op.StridedSlice(
        x, i32([0, 1]), i32([1, 2]), i32([1, 1]), shrink_axis_mask=2
    ),
    "gather": lambda x: op.Gather(x, i32([3, 0]), axis=1),
    "mean": lambda x: op.Mean(x, i32([1, 2])),
    "average": lambda x: op.AveragePool2D(x, filter_height=3, filter_width=3),
    "maximum": lambda x: op.MaxPool2D(x, filter_height=3, filter_width=3),
    "resize": lambda x: op.ResizeBilinear(x, i32([7, 5])),
    "mirror": lambda x: op.MirrorPad(x, i32([[0, 0], [1, 1], [1, 1], [0, 0]])),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_batch_norm_passes_an_operator(carrier):
    x, size = image(), 16 if carrier == "flatten" else 4
    scale, shift = (f32(np.tile(each.array, size // 4)) for each in (positive(4), weights(4)))
    y = op.Add(op.Mul(CARRIERS[carrier](conv(x)), scale), shift)
    assert len(assert_rewrites(model(x, y), BACKWARD).main.operators()) == 2
    x = image()
    y = dense(CARRIERS[carrier](op.Add(op.Mul(x, positive(4)), weights(4))), depth=size)
    assert len(assert_rewrites(model(x, y), FORWARD).main.operators()) == 2


AFTER = {
    "channels first": lambda x: op.Mul(op.Transpose(conv(x), i32([0, 3, 1, 2])), weights(4, 1, 1)),
    "positive scale past a relu": lambda x: op.Mul(conv(x, **RELU), positive(4)),
    "activation of the step": lambda x: op.Add(conv(x), weights(4), **RELU),
    "activation past a view": lambda x: op.Reshape(op.Add(conv(x), weights(4), **RELU), i32([-1])),
    "parts": lambda x: op.Mul(op.Concatenation([conv(x), conv(x, 1)], axis=3), weights(8)),
    "parts side by side": lambda x: op.Add(
        op.Concatenation([conv(x), conv(x, 1)], axis=1), weights(4)
    ),
    "pixel shuffle": lambda x: op.Mul(op.DepthToSpace(dense(x, 8), block_size=2), weights(2)),
    "attention": lambda x: op.Mul(op.BatchMatMul(x, dense(x), adj_y=True), f32(0.125)),
    "gate": lambda x: op.Mul(op.Mul(x, conv(x)), weights(4)),
    "residual": lambda x: op.Add(op.Sub(x, conv(x)), weights(4)),
    "two branches": lambda x: op.Mul(op.Add(conv(x), conv(x, 1)), weights(4)),
    "instance norm": lambda x: op.Sub(
        weights(4), op.InstanceNorm(x, weights(4, seed=1), weights(4, seed=2), epsilon=1e-5)
    ),
    "rms norm": lambda x: op.Mul(op.RmsNorm(x, weights(4, seed=1), epsilon=1e-5), weights(4)),
    "sum to mean": lambda x: op.Div(op.Sum(x, i32([1, 2])), f32(16)),
    "two scales": lambda x: op.Mul(op.Div(x, f32(3)), weights(4)),
    "two shifts": lambda x: op.Sub(op.Add(x, weights(4, 4)), weights(4)),
    "scale, shift, scale": lambda x: op.Mul(op.Add(op.Mul(x, f32(3)), weights(4)), weights(4, 4)),
    "shift, scale, shift": lambda x: op.Add(op.Mul(op.Add(x, f32(3)), weights(4)), weights(4)),
    "half weights, shift": lambda x: op.Add(
        op.Conv2D(x, half(weights(4, 3, 3, 4)), half(weights(4))), half(weights(4, seed=1))
    ),
    "half weights, power of two": lambda x: op.Mul(
        op.FullyConnected(x, half(weights(4, 4))), f32(0.25)
    ),
    "integer weights": lambda x: op.Mul(op.FullyConnected(x, per_channel_weights()), positive(4)),
    "dequantized weights": lambda x: op.Mul(
        op.FullyConnected(x, op.Dequantize(per_channel_weights())), positive(4)
    ),
}


def per_channel_weights():
    stored = np.random.default_rng(0).integers(-127, 128, (4, 4))
    return Const(stored, type=Type("i8", None, Quantization([0.1, 0.2, 0.3, 0.4])))


@pytest.mark.parametrize("case", AFTER)
def test_one_step_goes_backward(case):
    x = image()
    module = model(x, AFTER[case](x))
    count = len(module.main.operators())
    assert len(assert_rewrites(module, BACKWARD).main.operators()) < count


def shared(c):
    return [op.Mul(c, f32(2)), op.Tanh(c)]


STAYS_AFTER = {
    "sum over another count": lambda x: op.Div(op.Sum(x, i32([1, 2])), f32(4)),
    "second reader": lambda x: shared(conv(x)),
    "shift past a relu": lambda x: op.Add(conv(x, **RELU), f32(1)),
    "negative scale past a relu": lambda x: op.Mul(conv(x, **RELU), f32(-1)),
    "scale past a relu6": lambda x: op.Mul(conv(x, fused_activation_function=Act.RELU6), f32(2)),
    "ignored activation": lambda x: op.Mul(conv(x), f32(2), fused_activation_function=Act.TANH),
    "wrong axis": lambda x: op.Add(conv(x), weights(4, 1)),
    "wrong axis behind a transpose": lambda x: op.Mul(
        op.Transpose(conv(x), i32([0, 3, 1, 2])), weights(4)
    ),
    "wrong axis behind a reshape": lambda x: op.Mul(op.Reshape(conv(x), i32([8, 8])), weights(8)),
    "reversed channels": lambda x: op.Mul(
        op.StridedSlice(
            conv(x), i32([0] * 4), i32([0] * 4), i32([1, 1, 1, -1]), begin_mask=15, end_mask=15
        ),
        weights(4),
    ),
    "gathered channels": lambda x: op.Mul(
        op.Gather(conv(x), i32([3, 0, 1, 2]), axis=-1), weights(4)
    ),
    "higher rank": lambda x: op.Add(dense(x, keep_num_dims=False), weights(1, 1, 4)),
    "wider": lambda x: op.Mul(dense(x, 1), weights(4)),
    "divisor": lambda x: op.Div(f32(2), conv(x)),
    "zero divisor": lambda x: op.Div(conv(x), f32([1, 0, 2, 3])),
    "infinite shift": lambda x: op.Add(conv(x), f32([1, -np.inf, 2, 3])),
    "shift past a pad": lambda x: op.Add(
        op.Pad(conv(x), i32([[0, 0], [1, 1], [0, 0], [0, 0]])), f32(1)
    ),
    "negative scale past a maximum": lambda x: op.Mul(CARRIERS["maximum"](conv(x)), f32(-2)),
    "a part without weights": lambda x: op.Mul(op.Concatenation([conv(x), x], axis=3), weights(8)),
    "epsilon": lambda x: op.Log(op.Add(op.Sub(f32(1), x), f32(1e-9))),
    "rounding trick": lambda x: op.Sub(op.Add(x, f32(12582912)), f32(12582912)),
    "constants would grow": lambda x: op.Mul(op.Mul(x, weights(4, 1)), weights(4)),
    "half weights would round": lambda x: op.Mul(
        op.FullyConnected(x, half(weights(4, 4))), f32(0.3)
    ),
    "integer weights, negative": lambda x: op.Mul(
        op.FullyConnected(x, per_channel_weights()), f32(-2)
    ),
    "weights at run time": lambda x: op.Mul(
        op.FullyConnected(x, op.Reshape(x, i32([16, 4]))), f32(2)
    ),
}


@pytest.mark.filterwarnings("ignore:.*fused activation")
@pytest.mark.parametrize("case", STAYS_AFTER)
def test_step_stays_after_NEG(case):
    x = image()
    assert_declines(model(x, STAYS_AFTER[case](x)), BACKWARD)


def test_quantized_steps_NEG():
    x = image(dtype="i8", scale=0.1)
    y = op.Mul(int8_conv(x, int8(0.2)), Const([3], type=int8(0.5)), type=int8(0.3))
    assert_declines(model(x, y), [BACKWARD, FORWARD])


def test_embedding_scale_goes_into_the_table():
    ids = tensor(2, 3, dtype="i32")
    assert_rewrites(model(ids, op.Mul(op.Gather(weights(5, 4), ids), f32(8))), BACKWARD, Gather=1)


def test_other_reader_of_small_weights_keeps_them():
    x, taps = image(), weights(4, 4)
    y = [op.Mul(op.FullyConnected(x, taps), f32(2)), op.FullyConnected(op.Tanh(x), taps)]
    assert_rewrites(model(x, y), BACKWARD, FullyConnected=2, Tanh=1)


def test_large_shared_weights_are_not_copied_NEG():
    large = weights(256, 256)

    def graph(name):
        x = tensor(1, 256)
        own = Const(large.data, type=large.type)
        return Graph([x], [op.Mul(op.FullyConnected(x, own), f32(2))], name=name)

    module = Module([graph("prefill"), graph("decode")])
    assert not circleopt.optimize(module, [BACKWARD]).changed
    held = module.main.outputs[0].x.x.weights
    module.main.replace(held, held.with_fields(name="remade"))
    assert not circleopt.optimize(module, [BACKWARD]).changed


def test_large_weights_are_scaled_only_when_written():
    x = tensor(1, 512)
    module = assert_rewrites(model(x, op.Mul(dense(x, 512, 512), weights(512))), BACKWARD)
    assert module.main.outputs[0].x.weights.data.is_deferred


def test_layer_norm_goes_into_all_its_readers():
    x = tensor(None, 3, 4)
    normal = op.Add(op.Mul(x, weights(4)), weights(4, seed=1))
    assert_rewrites(model(x, [dense(normal, seed=i) for i in range(3)]), FORWARD, FullyConnected=3)


def test_batch_norm_before_a_relu_loses_its_scale():
    x = image()
    y = conv(op.Add(op.Mul(x, positive(4)), weights(4), **RELU))
    assert_rewrites(model(x, y), FORWARD, Add=1, Conv2D=1)


def test_gate_loses_its_scale():
    x = image()
    y = conv(op.Mul(x, op.Div(op.Relu6(x), f32(6))))
    assert_rewrites(model(x, y), FORWARD, Relu6=1, Mul=1, Conv2D=1)


def test_rms_norm_loses_its_gamma():
    x = image()
    module = assert_rewrites(model(x, dense(op.RmsNorm(x, weights(4), epsilon=1e-5))), FORWARD)
    assert module.main.outputs[0].x.x.gamma.uniform == 1
    assert op_counts(module) == {"RmsNorm": 1, "FullyConnected": 1}


def residual(y):
    return op.Add(dense(y), y)


STAYS_BEFORE = {
    "padding is not shifted": lambda x: conv(op.Add(x, f32(1))),
    "gaps are not shifted": lambda x: transposed(op.Add(x, f32(1))),
    "negative scale before a relu": lambda x: conv(op.Add(op.Mul(x, f32(-2)), f32(1), **RELU)),
    "zero scale before a shift": lambda x: conv(op.Add(op.Mul(x, f32([1, 0, 2, 3])), f32(1))),
    "activation": lambda x: dense(op.Add(x, weights(4), **RELU)),
    "another reader": lambda x: residual(op.Mul(x, weights(4))),
    "wrong axis": lambda x: dense(op.Mul(x, weights(4, 1))),
    "widens": lambda x: dense(op.Mul(op.Reshape(x, i32([64, 1])), weights(4))),
    "rows of another length": lambda x: dense(op.Mul(x, weights(4)), depth=2, keep_num_dims=False),
    "cancels a large offset": lambda x: dense(op.Sub(x, f32(1e6))),
    "operand is rounded": lambda x: op.FullyConnected(
        op.Mul(x, positive(4)), per_channel_weights()
    ),
}


@pytest.mark.parametrize("case", STAYS_BEFORE)
def test_step_stays_before_NEG(case):
    x = image()
    assert_declines(model(x, STAYS_BEFORE[case](x)), FORWARD)


def test_step_ahead_of_a_layer_that_rounds_NEG():
    x = image()
    y = op.FullyConnected(op.Mul(conv(x), weights(4)), per_channel_weights())
    assert_declines(model(x, y), BACKWARD)
