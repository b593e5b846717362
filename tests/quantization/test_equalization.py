"""Stretching channels, through every operator that passes a factor on."""

import numpy as np
import pytest

from circleopt import nodes as op
from circleopt.nodes import Act, Out, Padding, i32
from circleopt.quantization.equalization import Equalization
from circleopt.verification.calibration import observe
from circleopt.verification.calibration_data import Samples
from tests.quantization.support import (
    const,
    conv,
    convnet,
    dense,
    error_between,
    operators,
    quantized,
    samples,
)
from tests.support import model, tensor, weights

SIZES = np.geomspace(20, 0.2, 8)
POOL = {
    "filter_height": 2,
    "filter_width": 2,
    "stride_h": 2,
    "stride_w": 2,
    "padding": Padding.VALID,
}


def uneven(x, sizes=SIZES, **options):
    return conv(x, weights(len(sizes), 1, 1, 3).array * sizes[:, None, None, None], **options)


def halves(y):
    split = op.Split(i32(3), y, num_splits=2)
    return op.Concatenation([Out(split, 1), Out(split, 0)], axis=3)


BETWEEN = {  # what lies between two layers, and the sizes of the channels that it gives
    "swish": (lambda x, y: op.Mul(y, op.Logistic(y)), SIZES),
    "hard swish": (lambda x, y: op.HardSwish(y), SIZES),
    "excitation": (
        lambda x, y: op.Mul(y, op.Logistic(conv(x, weights(8, 1, 1, 3).array / 4))),
        SIZES,
    ),
    "residual": (lambda x, y: op.Add(op.Relu(y), uneven(x, -SIZES / 2)), SIZES),
    "pool": (lambda x, y: op.MaxPool2D(y, **POOL), SIZES),
    "concatenation": (
        lambda x, y: op.Concatenation([y, op.Relu(uneven(x, np.full(2, 0.2)))], axis=3),
        np.r_[SIZES, 0.2, 0.2],
    ),
    "split": (lambda x, y: halves(y), np.roll(SIZES, 4)),
    "pad": (
        lambda x, y: op.Add(op.Pad(y, i32([[0, 0]] * 3 + [[1, 0]])), uneven(x, np.r_[0.2, SIZES])),
        np.r_[0.2, SIZES],
    ),
}


def around(between, sizes):
    x = tensor(1, 4, 4, 3)
    return model(
        x, conv(between(x, uneven(x)), weights(4, 1, 1, len(sizes)).array / sizes), "tflite"
    )


def equalized(module, data, stage):
    equalization = Equalization((module := module.copy()).main, all_int8=True)
    observe(stage, module, list(equalization.seen.values()), Samples(data, module).calibration())
    equalization.apply()
    return module


@pytest.mark.parametrize("name", BETWEEN)
def test_factors_pass_exactly_and_lower_the_error(name, stage, monkeypatch):
    before = around(*BETWEEN[name])
    data, unseen = samples(before, 24), samples(before, 4, seed=1)
    assert error_between(before, equalized(before, data, stage), unseen) < 1e-5
    after, _ = quantized(before, "int8", data, passes=[])
    assert not operators(after, op.Minimum)
    monkeypatch.setattr(Equalization, "apply", lambda _: {})
    plain, _ = quantized(before, "int8", data, passes=[])
    assert error_between(before, after, unseen) < 0.4 * error_between(before, plain, unseen)


@pytest.mark.parametrize(
    "between",
    [
        lambda x, y: op.Tanh(y),
        lambda x, y: op.Mul(y, y),
        lambda x, y: op.Add(y, const(1)),
        lambda x, y: op.Add(y, op.Tanh(uneven(x))),
        lambda x, y: op.Add(y, op.Mean(y, i32([3]), keep_dims=True)),
        lambda x, y: op.Add(op.HardSwish(y), op.Tanh(y)),
        lambda x, y: op.ReverseV2(y, i32([3])),
    ],
)
def test_what_does_not_pass_a_factor_gets_none(between, stage):
    before = around(between, SIZES)
    data = samples(before)
    assert error_between(before, equalized(before, data, stage), data[:2]) < 1e-5


def test_even_channels_are_not_worth_a_gate(stage):
    x = tensor(1, 8, 8, 3)
    y = conv(x, np.tile(weights(1, 1, 1, 3).array, (8, 1, 1, 1)))
    before = model(x, conv(op.HardSwish(y), weights(4, 1, 1, 8).array), "tflite")
    assert operators(equalized(before, samples(before), stage), op.HardSwish)


def test_a_budget_is_met_where_a_stretched_channel_would_clip():
    before = convnet(spread=50, activation=Act.RELU6)
    data = samples(before, 8)
    data = [{"x": each["x"] * (1 if index % 4 < 3 else 6)} for index, each in enumerate(data)]
    assert quantized(before, "int8", data, max_error=1e-4)[1].quantization.error <= 1e-4


@pytest.mark.parametrize("activation", [Act.RELU, Act.RELU6])
def test_channels_of_unequal_size_are_equalized(activation, monkeypatch):
    before = convnet(spread=50, activation=activation)
    data, unseen = samples(before), samples(before, 4, seed=1)
    equalized = error_between(before, quantized(before, "int8", data)[0], unseen)
    monkeypatch.setattr(Equalization, "apply", lambda _: {})
    assert equalized < 0.3 * error_between(before, quantized(before, "int8", data)[0], unseen)


def test_a_tensor_that_the_caller_sees_is_not_stretched():
    x = tensor(4, 8)
    hidden = op.FullyConnected(x, const(weights(8, 8).array * np.geomspace(1, 0.1, 8)[:, None]))
    before = model(x, [hidden, dense(hidden, 4, 8)], "tflite")
    data = samples(before)
    assert error_between(before, quantized(before, "int8", data)[0], data[:2]) < 0.03
