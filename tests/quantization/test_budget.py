import math

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.quantization.budget import within_budget
from circleopt.quantization.modes import Precision
from tests.quantization.support import (
    const,
    dense,
    error_between,
    operators,
    perceptron,
    quantized,
    samples,
)  # fmt: skip
from tests.support import model, tensor, weights

INT4, INT8, FLOAT = Precision.DYNAMIC_INT4, Precision.DYNAMIC_INT8, Precision.FLOAT


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (200, [INT4, INT4, INT4]),
        (20, [INT4, INT8, INT4]),
        (5, [INT4, FLOAT, INT4]),
        (2, [INT4, FLOAT, INT8]),
        (0.01, [FLOAT, FLOAT, FLOAT]),
    ],
)
def test_the_most_sensitive_layers_are_raised(budget, expected):
    x = tensor(1, 8)
    layers = [dense(x, 8, 8, seed) for seed in range(3)]
    graph = model(x, layers).main
    sensitivity = dict(zip(graph.operators(), (1, 100, 3), strict=True))

    def error(plan):
        noise = {INT4: 1, INT8: 0.1, FLOAT: 0}
        return math.hypot(*(sensitivity[n] * noise[precision] for n, precision in plan.items()))

    plan = within_budget([[n] for n in layers], [INT4, INT8, FLOAT], budget, error, error)
    assert [plan[n] for n in layers] == expected


def with_one_sensitive_layer():
    """One huge channel, which the last layer ignores, takes all of a tensor's range."""
    x, sizes = tensor(8, 32), np.array([300.0] + [1] * 31)
    y = op.Tanh(dense(op.Tanh(dense(x, 32, 32)), 32, 32, seed=1))
    y = op.Abs(op.FullyConnected(y, const(weights(32, 32).array * sizes[:, None])))
    return model(x, op.FullyConnected(y, const(weights(8, 32).array * (sizes == 1))), "tflite")


@pytest.mark.parametrize("target", [None, "litert-cpu", "ethos-u55"])
def test_a_budget_holds_on_unseen_samples(target):
    before = with_one_sensitive_layer()
    data = samples(before, 16)
    assert quantized(before, "int8", data, target=target)[1].quantization.error > 0.2
    after, summary = quantized(before, "int8", data, max_error=0.04, target=target)
    assert summary.quantization.error <= 0.04 and summary.quantization.origin == "held-out"
    assert error_between(before, after, samples(before, 4, seed=1)) < 0.05
    first, *_, last = (n.x.type.dtype for n in operators(after, op.FullyConnected))
    assert (first, last) == ("i8", "f32" if target == "litert-cpu" else "i16")


def test_a_budget_that_the_target_cannot_meet_leaves_the_module_in_float():
    module = perceptron()
    with pytest.raises(
        circleopt.VerificationError, match=r"budget of 1e-05; the widest reaches 0\.00"
    ):
        circleopt.quantize(module, "int8", data=samples(module), max_error=1e-5, target="ethos-u55")
    assert not any(n.type.quantization for n in module.main.nodes)
