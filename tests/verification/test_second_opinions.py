"""onert reads our Circle files as Samsung's devices do; tflite-micro trusts our stored shapes."""

from importlib.util import find_spec
from random import Random

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.files import convert
from circleopt.nodes import Const, Padding, i32
from circleopt.verification.child import RunError
from circleopt.verification.comparison import compare
from tests.fuzzing.graphs import random_module
from tests.runtimes import Refused, on_micro, on_onert
from tests.support import (
    assert_same_values,
    model,
    op_counts,
    random_inputs,
    run,
    shared_models,
    tensor,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")

RUNTIMES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}"))
    for name in ("onert", "tflite_micro")
]
ONERT_LACKS = {"HardSwish", "PRelu", "InstanceNorm", "RmsNorm"}  # which patterns are fused into


def opinion(runtime, module, inputs, folder, optimized=True):
    module = module.copy()
    convert(module, "circle" if runtime == "onert" else "tflite")
    if optimized:
        circleopt.optimize(module)
    path = str(folder / f"model.{module.format}")
    circleopt.save(module, path)
    return on_onert(path, inputs) if runtime == "onert" else on_micro(path, inputs).outputs


def nchw_network():
    x = tensor(1, 3, 6, 8)
    padded = op.Pad(x, i32([[0, 0], [0, 0], [1, 1], [1, 1]]))
    image = op.Transpose(padded, i32([0, 2, 3, 1]))
    y = op.Conv2D(image, weights(4, 3, 3, 3), weights(4), padding=Padding.VALID)
    y = op.Relu(op.Mul(op.Transpose(y, i32([0, 3, 1, 2])), weights(4, 1, 1)))
    flat = op.Reshape(op.Concatenation([y, op.Tanh(y)], axis=1), i32([1, -1]))
    rows = op.Mean(y, i32([2]), keep_dims=True)  # onert can drop only the last axis of four
    return model(x, [op.FullyConnected(flat, weights(5, 384)), rows])


def normalized_block():
    x = tensor(1, 5, 8)
    mean_square = op.Mean(op.Mul(x, x), i32([-1]), keep_dims=True)
    y = op.Mul(op.Mul(x, op.Rsqrt(op.Add(mean_square, Const(1e-5)))), weights(8))
    scores = op.BatchMatMul(y, op.Transpose(y, i32([0, 2, 1])))
    return model(x, op.Add(op.BatchMatMul(op.Softmax(scores), weights(5, 3)), weights(3)))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("build", [nchw_network, normalized_block])
def test_optimized_file_answers_as_the_original_does_on_litert(runtime, build, tmp_path):
    module = build()
    inputs = random_inputs(module)
    assert_same_values(opinion(runtime, module, inputs, tmp_path), run(module, inputs))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("path", shared_models("zoo/resnet18.circle", "zoo/shufflenet_v2.circle"))
def test_real_model(runtime, path, tmp_path):
    module = circleopt.load(path)
    inputs = random_inputs(module)
    assert_same_values(opinion(runtime, module, inputs, tmp_path), run(module, inputs))


def faults_on(runtime, module, folder):
    """None if the runtime refuses the model as it came, or is wrong about it."""
    inputs, optimized = random_inputs(module), module.copy()
    circleopt.optimize(optimized)
    if runtime == "onert" and ONERT_LACKS & op_counts(optimized).keys():
        return None
    try:
        expected = run(module, inputs)
        before = opinion(runtime, module, inputs, folder, optimized=False)
    except (RunError, Refused):
        return None
    if any(compare(*pair).fault for pair in zip(expected, before, strict=True)):
        return None
    after = opinion(runtime, module, inputs, folder)
    return [fault for pair in zip(expected, after, strict=True) if (fault := compare(*pair).fault)]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_random_graphs_still_run_where_they_ran(runtime, tmp_path):
    modules = {seed: random_module(Random(seed), most_steps=3) for seed in range(40)}
    faults = {
        seed: found
        for seed, module in modules.items()
        if all(node.type.static_shape for node in module.main.inputs)
        and (found := faults_on(runtime, module, tmp_path)) is not None
    }
    assert len(faults) >= 10
    assert {seed: found for seed, found in faults.items() if found} == {}
