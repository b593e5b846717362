"""The targets against the vendors' own tools, where those are installed."""

from importlib.util import find_spec

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import i32
from circleopt.targets import find_target
from circleopt.verification.child import RunError
from tests.support import (
    assert_same_values,
    child,
    model,
    random_inputs,
    run,
    shared_models,
    tensor,
    to_bytes,
)
from tests.targets.micro import run_on_micro
from tests.targets.samples import DTYPES, samples

needs_micro = pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs tflite-micro")
needs_vela = pytest.mark.skipif(not find_spec("ethosu"), reason="needs ethos-u-vela")


def on_micro(module, inputs):
    return child.call(run_on_micro, to_bytes(module), inputs, len(module.main.outputs), 1 << 20)


@needs_micro
@pytest.mark.parametrize("dtype", DTYPES)
def test_micro_runs_what_we_accept(dtype):
    x, nodes = samples(dtype)
    module = model(x, [result for node in nodes.values() for result in node.results], "tflite")
    accepted = [n for n in nodes.values() if not find_target("tflite-micro").reasons(n)]
    module.main.set_interface([x], [op.Output(r) for node in accepted for r in node.results])
    feed = (np.arange(64) % 5 + 1).reshape(1, 4, 4, 4).astype(x.type.dtype.numpy)
    outputs = on_micro(module, [feed])
    assert len(accepted) > 4
    assert [y.shape for y in outputs] == [node.x.type.shape for node in module.main.outputs]


@needs_micro
def test_micro_runs_a_model_only_once_it_is_legalized():
    x = tensor(2, 48)
    turned = op.Transpose(op.Reshape(op.Gelu(x), i32([2, 2, 3, 2, 2, 2])), i32([5, 3, 1, 4, 2, 0]))
    module = model(x, op.Tile(op.Reshape(turned, i32([4, 24])), i32([2, 1])), "tflite")
    feed = random_inputs(module)
    expected = run(module, feed)
    with pytest.raises(RunError):
        on_micro(module, feed)
    circleopt.optimize(module, target="tflite-micro")
    assert_same_values(on_micro(module, feed), expected)


@needs_vela
@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_vela_places_each_operator_as_we_say(target):
    from tools.target_vela import disagreements

    x, nodes = samples("i8")
    # Vela crashes on comparing a tensor with itself, and logic on int8 is no valid model.
    invalid = (
        op.Comparison,
        op.LogicalAnd,
        op.LogicalOr,
        op.LogicalNot,
        op.ReduceAll,
        op.ReduceAny,
    )
    results = [r for node in nodes.values() if not isinstance(node, invalid) for r in node.results]
    assert disagreements(model(x, results, "tflite"), target) == {}


@needs_vela
@pytest.mark.parametrize("path", shared_models("quantized/shufflenet*"))
def test_vela_takes_all_of_shufflenet_once_it_is_optimized(path):
    from tools.target_vela import compile_with_vela, disagreements

    module = circleopt.load(path)
    assert disagreements(module, "ethos-u55") == {}
    assert circleopt.optimize(module, target="ethos-u55").target.rejections == []
    assert compile_with_vela(module, "ethos-u55").cpu_ops == 0
