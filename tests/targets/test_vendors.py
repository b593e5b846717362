"""The targets against the vendors' own tools, where those are installed."""

from contextlib import suppress

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import i32
from circleopt.targets import find_target
from tests.runtimes import Refused, needs_gpu, needs_micro, needs_onert, needs_vela, on_micro
from tests.support import (
    assert_same_values,
    model,
    random_inputs,
    run,
    shared_models,
    tensor,
    to_bytes,
)
from tests.targets.probes import build, probes
from tests.targets.samples import DTYPES, samples
from tools.target_probes import outcome, reasons_against

NEEDS = {"onert": needs_onert, "litert-gpu": needs_gpu}
SILENT = {
    "onert": [
        ("slice(%[3, 1, 2, 4, 6], [1, 0, 0, 0, 0], [1, 1, 2, 4, 6])", "rank is 5"),
        ("%x = tanh(%[3, 4]); return %x, abs(%x) + 1.0", "reads an output"),
        ("split_v(%[2, 3], [1, 2], 1, num_splits=2).1", "no SPLIT_V"),
        ("conv2d(%[1, 5, 4, 8], $[8, 3, 3, 4], $[8])", "groups is 2"),
        ("rope(%[1, 2, 4, 6], $[1, 1, 4, 6], $[1, 1, 4, 6])", "table rows is 4"),
    ],
    "litert-gpu": [
        ("fully_connected(%[1, 4, 2, 6], $[5, 48], $[5])", "last axis is 6"),
        ("fully_connected(%[6], $[5, 6], $[5])", "input rank is 1"),
        ("pad(%[2, 4, 6], [[0, 0], [1, 2], [0, 0]])", "batch above 1"),
        ("%s = split(1, %[3, 8], num_splits=2); %s.0 + %s.1", "first part of a split"),
        ("%[3, 6] * $[3, 1]", "line up only at rank 4"),
        ("%x = conv2d(%[1, 4, 4, 4], $[4, 1, 1, 4], $[4]); return %x, %x * 2.0", "an output"),
    ],
}


@needs_micro
@pytest.mark.parametrize("dtype", DTYPES)
def test_micro_runs_what_we_accept(dtype):
    x, nodes = samples(dtype)
    module = model(x, [result for node in nodes.values() for result in node.results], "tflite")
    accepted = [n for n in nodes.values() if not find_target("tflite-micro").reasons(n)]
    module.main.set_interface([x], [op.Output(r) for node in accepted for r in node.results])
    feed = (np.arange(64) % 5 + 1).reshape(1, 4, 4, 4).astype(x.type.dtype.numpy)
    outputs = on_micro(to_bytes(module), [feed]).outputs
    assert len(accepted) > 4
    assert [y.shape for y in outputs] == [node.x.type.shape for node in module.main.outputs]


@needs_micro
def test_micro_runs_a_model_only_once_it_is_legalized():
    x = tensor(2, 48)
    turned = op.Transpose(op.Reshape(op.Gelu(x), i32([2, 2, 3, 2, 2, 2])), i32([5, 3, 1, 4, 2, 0]))
    module = model(x, op.Tile(op.Reshape(turned, i32([4, 24])), i32([2, 1])), "tflite")
    feed = random_inputs(module)
    expected = run(module, feed)
    with pytest.raises(Refused):
        on_micro(to_bytes(module), feed)
    circleopt.optimize(module, target="tflite-micro")
    assert_same_values(on_micro(to_bytes(module), feed).outputs, expected)


@pytest.mark.parametrize("target", [pytest.param(t, marks=needs) for t, needs in NEEDS.items()])
def test_runtime_gets_right_what_we_accept(target):
    """On a sample of the probes; tools/target_probes.py runs them all."""
    verdicts = []
    for probe in probes()[::67]:
        with suppress(circleopt.CircleOptError):
            module, inputs = build(probe)
            if not reasons_against(module, target):
                verdicts.append((probe, outcome(target, module, inputs)[0]))
    assert len(verdicts) > 30
    assert [each for each in verdicts if each[1] in ("wrong", "refused")] == []


@pytest.mark.parametrize(
    ("target", "probe", "words"),
    [pytest.param(t, *case, marks=needs) for t, needs in NEEDS.items() for case in SILENT[t]],
)
def test_silent_fault_is_real_and_rejected(target, probe, words):
    module, inputs = build(probe)
    assert words in "\n".join(reasons_against(module, target))
    assert outcome(target, module, inputs)[0] == "wrong"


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
    compiled = compile_with_vela(module, "ethos-u55")
    assert compiled.cpu_ops == 0 and compiled.cycles < 662_214


@needs_vela
@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
@pytest.mark.parametrize("path", shared_models("quantized/yolov8*", "quantized/resnet18*ai8*"))
def test_vela_counts_no_more_cycles_than_for_the_input(path, target):
    from tools.target_vela import compile_with_vela

    before = compile_with_vela(module := circleopt.load(path), target)
    circleopt.optimize(module, target=target)
    after = compile_with_vela(module, target)
    assert after.cycles <= before.cycles and after.cpu_ops <= before.cpu_ops
