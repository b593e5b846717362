import math

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import Act, Const, i32
from circleopt.types import Type
from tests.passes.fuse.layers import conv, dense, f32, image, int8, positive
from tests.support import (
    assert_declines,
    assert_rewrites,
    assert_same_values,
    model,
    op_counts,
    random_inputs,
    run,
    tensor,
    weights,
)


def binary(cls):
    def make(x, y, activation=None):
        x, y = (side if isinstance(side, op.Node) else f32(side) for side in (x, y))
        return cls(x, y, fused_activation_function=activation) if activation else cls(x, y)

    return make


add, sub, mul, div, most, least, power = map(
    binary, (op.Add, op.Sub, op.Mul, op.Div, op.Maximum, op.Minimum, op.Pow)
)


def over(cls, x, *axes):
    return cls(x, i32(axes or [-1]), keep_dims=True)


def tanh_gelu(x, cubic=0.044715):
    inner = mul(math.sqrt(2 / math.pi), add(x, mul(power(x, 3), cubic)))
    return mul(mul(x, 0.5), add(1, op.Tanh(inner)))


def softmax(x, axis=-1):
    powers = op.Exp(sub(x, over(op.ReduceMax, x, axis)))
    return div(powers, over(op.Sum, powers, axis))


def rms(x, axis=-1):
    return mul(x, op.Rsqrt(add(over(op.Mean, mul(x, x), axis), 1e-5)))


def torch_norm(x, *axes):
    centred = sub(x, over(op.Mean, x, *axes))
    deviation = op.Sqrt(add(1e-3, over(op.Mean, op.Square(centred), *axes)))
    return add(mul(weights(4), div(centred, deviation)), weights(4, seed=1), Act.RELU)


def keras_norm(x, *axes):
    mean = over(op.Mean, x, *axes)
    variance = over(op.Mean, op.SquaredDifference(x, mean), *axes)
    scale = mul(op.Rsqrt(add(variance, 1e-3)), weights(4))
    return add(mul(x, scale), sub(weights(4, seed=1), mul(mean, scale)))


def rope(x, rows=4, swapped=False):
    low = op.Slice(x, i32([0, 0, 0, 0]), i32([1, 4, 4, 2]))
    high = op.StridedSlice(x, i32([0, 0, 0, 2]), i32([1, 4, 4, 4]), i32([1] * 4))
    low, high = (high, low) if swapped else (low, high)
    turned = op.Concatenation([op.Neg(high), low], axis=-1)
    return add(mul(weights(1, 1, rows, 4), turned), mul(x, weights(1, 1, rows, 4, seed=1)))


def with_reader(y, part):
    return [y, op.Neg(part(y))]


REWRITES = [
    ("fuse_clamps", lambda x: least(6, most(x, 0)), {"Relu6": 1}),
    ("fuse_clamps", lambda x: most(0, x), {"Relu": 1}),
    ("fuse_clamps", lambda x: least(most(conv(x), -1), 1), {"Conv2D": 1}),
    ("fuse_clamps", lambda x: op.Relu0To1(conv(x)), {"Conv2D": 1, "Relu6": 1, "Mul": 1}),
    ("transform_min_max_to_relu6", lambda x: most(least(x, 6), 0), {"Relu6": 1}),
    ("transform_min_relu_to_relu6", lambda x: op.Relu(least(6, x)), {"Relu6": 1}),
    ("fuse_hardswish", lambda x: div(mul(x, op.Relu6(add(x, 3))), 6), {"HardSwish": 1}),
    ("fuse_hardswish", lambda x: mul(mul(1 / 6, add(3, x, Act.RELU6)), x), {"HardSwish": 1}),
    ("fuse_hardswish", lambda x: mul(x, least(most(add(div(x, 6), 0.5), 0), 1)), {"HardSwish": 1}),
    ("fuse_hardswish", lambda x: mul(x, op.Relu6(add(x, 3))), {"HardSwish": 1, "Mul": 1}),
    ("fuse_gelu", tanh_gelu, {"Gelu": 1}),
    (
        "fuse_gelu",
        lambda x: mul(x, op.Logistic(mul(x, add(1.5957691, mul(op.Square(x), 0.0713548))))),
        {"Gelu": 1},
    ),
    ("fuse_leaky_relu", lambda x: most(mul(0.2, x), x), {"LeakyRelu": 1}),
    ("fuse_leaky_relu", lambda x: least(x, mul(x, 2)), {"LeakyRelu": 1}),
    ("fuse_leaky_relu", lambda x: op.SelectV2(op.Less(x, f32(0)), mul(x, 3), x), {"LeakyRelu": 1}),
    (
        "fuse_prelu",
        lambda x: add(op.Relu(x), mul(mul(sub(x, op.Abs(x)), weights(4)), 0.5)),
        {"PRelu": 1},
    ),
    (
        "fuse_prelu",
        lambda x: sub(op.Relu(x), mul(op.Relu(op.Neg(x)), weights(4, 1, 1))),
        {"PRelu": 1},
    ),
    ("fuse_prelu", lambda x: add(most(x, 0), mul(0.3, least(0, x))), {"PRelu": 1}),
    ("fuse_softmax", softmax, {"Softmax": 1}),
    (
        "fuse_l2_norm",
        lambda x: mul(x, op.Rsqrt(most(over(op.Sum, op.Square(x)), 1e-12))),
        {"L2Normalization": 1},
    ),
    (
        "fuse_l2_norm",
        lambda x: div(x, most(1e-6, op.Sqrt(over(op.Sum, mul(x, x))))),
        {"L2Normalization": 1},
    ),
    ("fuse_rmsnorm", rms, {"RmsNorm": 1}),
    ("fuse_instnorm", lambda x: torch_norm(x, 1, 2), {"InstanceNorm": 1}),
    ("fuse_instnorm", lambda x: keras_norm(x, -2, 1, 0), {"InstanceNorm": 1}),
    ("fuse_rope", rope, {"RoPE": 1}),
    ("fuse_rope_of_one_position", lambda x: rope(x, 1), {"RoPE": 1}),
    (
        None,
        lambda x: dense(keras_norm(x, 3)),
        {"Mean": 1, "Sub": 1, "RmsNorm": 1, "FullyConnected": 1},
    ),
    ("fuse_rsqrt", lambda x: div(1, op.Sqrt(op.Exp(x))), {"Exp": 1, "Rsqrt": 1}),
    (
        "transform_sqrt_div_to_rsqrt_mul",
        lambda x: div(x, op.Sqrt(op.Exp(x))),
        {"Exp": 1, "Rsqrt": 1, "Mul": 1},
    ),
    ("fuse_mul_with_div", lambda x: div(3, mul(2, x)), {"Div": 1}),
    ("fuse_mul_with_div", lambda x: div(mul(x, 2), 3, Act.RELU), {"Mul": 1}),
    ("replace_div_with_mul", lambda x: div(x, positive(4), Act.RELU6), {"Mul": 1}),
    ("replace_power_with_mul", lambda x: power(op.Square(x), 3), {"Mul": 3}),
    ("replace_power_with_mul", lambda x: power(op.Exp(x), -0.5), {"Exp": 1, "Rsqrt": 1}),
    ("replace_power_with_mul", lambda x: op.SquaredDifference(x, weights(4)), {"Sub": 1, "Mul": 1}),
    ("fuse_squared_difference", lambda x: op.Square(sub(x, weights(4))), {"SquaredDifference": 1}),
    ("replace_sub_with_add", lambda x: sub(x, weights(4), Act.RELU), {"Add": 1}),
    ("decompose_hardswish", op.HardSwish, {"Add": 1, "Mul": 2}),
    (
        "decompose_softmax",
        lambda x: op.Softmax(x, beta=0.5),
        {"ReduceMax": 1, "Sub": 1, "Mul": 1, "Exp": 1, "Sum": 1, "Div": 1},
    ),
]


@pytest.mark.parametrize(("name", "build", "left"), REWRITES)
def test_pattern(name, build, left):
    x = image()
    assert_rewrites(model(x, build(x)), name, **left)


STAYS = [
    ("fuse_clamps", lambda x: least(most(x, 1), 6)),
    ("fuse_clamps", lambda x: least(most(x, 7), 6)),
    ("fuse_clamps", lambda x: most(x, np.zeros((2, 1, 1, 1)))),
    ("transform_min_max_to_relu6", lambda x: op.Relu(least(x, 6))),
    ("transform_min_relu_to_relu6", lambda x: op.Relu(least(x, 5))),
    ("fuse_hardswish", lambda x: mul(x, op.Relu6(add(x, 2)))),
    ("fuse_hardswish", lambda x: mul(x, op.Relu(add(x, 3)))),
    ("fuse_hardswish", lambda x: mul(x, op.Relu6(add(op.Abs(x), 3)))),
    ("fuse_hardswish", lambda x: mul(x, op.Relu6(add(x, 3, Act.RELU_N1_TO_1)))),
    ("fuse_hardswish", lambda x: with_reader(mul(x, op.Relu6(add(x, 3))), lambda y: y.y)),
    ("fuse_gelu", lambda x: tanh_gelu(x, 0.04)),
    ("fuse_gelu", lambda x: mul(x, op.Logistic(mul(x, 1.702)))),
    ("replace_with_fc_gelu_fc", lambda x: dense(mul(dense(x), add(op.Tanh(dense(x)), 1)))),
    ("fuse_leaky_relu", lambda x: most(x, mul(x, 2))),
    ("fuse_leaky_relu", lambda x: most(x, mul(x, 0.2, Act.RELU6))),
    ("fuse_prelu", lambda x: add(op.Relu(x), mul(weights(4), least(op.Tanh(x), 0)))),
    ("fuse_prelu", lambda x: most(x, mul(x, [0.1, 0.2, 0.3, 2]))),
    ("fuse_softmax", lambda x: softmax(x, 2)),
    ("fuse_l2_norm", lambda x: mul(x, op.Rsqrt(most(over(op.Sum, op.Square(x), 2, 3), 1e-12)))),
    ("fuse_l2_norm", lambda x: mul(x, op.Rsqrt(most(over(op.Sum, op.Square(x)), 1e-3)))),
    ("fuse_rmsnorm", lambda x: rms(x, 2)),
    ("fuse_instnorm", lambda x: torch_norm(x, 2, 3)),
    ("fuse_instnorm", lambda x: keras_norm(x, 1)),
    ("fuse_rope", lambda x: rope(x, swapped=True)),
    ("fuse_rope_of_one_position", rope),
    ("factor_normalization", lambda x: keras_norm(x, 3)),
    ("fuse_rsqrt", lambda x: div(op.Sqrt(x), 1)),
    ("transform_sqrt_div_to_rsqrt_mul", lambda x: with_reader(div(x, op.Sqrt(x)), lambda y: y.y)),
    ("fuse_mul_with_div", lambda x: div(3, mul(x, 0))),
    ("fuse_mul_with_div", lambda x: div(3, mul(x, 2, Act.RELU))),
    ("replace_div_with_mul", lambda x: op.Floor(div(x, 3))),
    ("replace_div_with_mul", lambda x: div(3, x)),
    ("replace_power_with_mul", lambda x: power(x, np.full((2, 1, 1, 1), 2))),
    ("replace_power_with_mul", lambda x: power(2, x)),
    ("fuse_squared_difference", lambda x: op.Square(sub(x, 1, Act.RELU))),
    ("replace_sub_with_add", lambda x: sub(1, x)),
]


@pytest.mark.parametrize(("name", "build"), STAYS)
def test_pattern_NEG(name, build):
    x = image()
    assert_declines(model(x, build(x)), name)


def test_prelu_of_a_scalar_NEG():
    x = tensor()
    assert_declines(model(x, most(x, mul(x, 0.1))), "fuse_prelu")


def test_circle_operators_in_tflite_NEG():
    x = image()
    module = model(x, [rms(x), torch_norm(x, 1, 2), rope(x)], "tflite")
    assert_declines(module, ["fuse_rmsnorm", "fuse_instnorm", "fuse_rope"])


def test_quantized_decompositions_NEG():
    x = image(dtype="i8", scale=0.1)
    y = [op.HardSwish(x), op.Softmax(x, type=int8(1 / 256, -128))]
    assert_declines(model(x, y), ["decompose_hardswish", "decompose_softmax"])


def quantized_clamp(x, low, high):
    bounds = [Const([stored], type=int8(0.07, -5)) for stored in (low, high)]
    return op.Minimum(op.Maximum(x, bounds[0]), bounds[1])


def test_quantized_relu6():
    x = image(dtype="i8", scale=0.07, zero_point=-5)
    assert_rewrites(model(x, quantized_clamp(x, -5, 81)), "fuse_clamps", Relu6=1)


def test_quantized_clamp_at_stored_zero_and_six_NEG():
    x = image(dtype="i8", scale=0.07, zero_point=-5)
    assert_declines(model(x, quantized_clamp(x, 0, 6)), "fuse_clamps")


def erf(x):
    return op.Out(op.Custom([x], custom_code="Erf"), 0, type=Type("f32", (1, 4, 4, 4)))


def exact_gelu(x):
    return (0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))).astype(np.float32)


def test_gelu_with_a_custom_erf():
    x = image()
    module = model(x, mul(mul(x, add(erf(div(x, math.sqrt(2))), 1)), 0.5))
    circleopt.optimize(module, ["fuse_gelu"])
    assert op_counts(module) == {"Gelu": 1}
    feed = random_inputs(module)
    assert_same_values(run(module, feed), [exact_gelu(feed[0])])


def test_gelu_spread_over_layers():
    x, front, back = image(), weights(4, 4).array, weights(4, 4, seed=1).array
    a, b = (op.FullyConnected(x, f32(front * k), keep_num_dims=True) for k in (1, math.sqrt(0.5)))
    module = model(x, op.FullyConnected(mul(a, add(erf(b), 1)), f32(back), keep_num_dims=True))
    circleopt.optimize(module, ["replace_with_fc_gelu_fc"])
    assert op_counts(module) == {"FullyConnected": 2, "Gelu": 1}
    feed = random_inputs(module)
    assert_same_values(run(module, feed), [2 * exact_gelu(feed[0] @ front.T) @ back.T])


def lstm(x, batch, peephole=None, **options):
    def gates(*shape):
        return [weights(*shape, seed=seed) for seed in range(4)]

    states = [op.Variable(name=name, type=Type("f32", (batch, 5))) for name in "hc"]
    extras = [peephole and weights(5, seed=seed) for seed in (7, 8, 9)]
    parameters = [*gates(5, 4), *gates(5, 5), *extras, *gates(5), None, None, *states]
    return op.UnidirectionalSequenceLstm(
        x, parameters, fused_activation_function=Act.TANH, **options
    )


@pytest.mark.parametrize("time_major", [False, True])
def test_unrolled_lstm(time_major):
    x = tensor(2, 3, 4)
    y = lstm(x, 3 if time_major else 2, time_major=time_major, cell_clip=0.8)
    module = assert_rewrites(model(x, y), "unroll_unidirseqlstm")
    assert "UnidirectionalSequenceLstm" not in op_counts(module)


def test_lstm_with_peepholes_NEG():
    x = tensor(2, 3, 4)
    assert_declines(model(x, lstm(x, 2, peephole=True)), "unroll_unidirseqlstm")
