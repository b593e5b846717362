import pytest

import circleopt
from circleopt import nodes as op
from circleopt.module import Metadata
from circleopt.passes.memory.fitting import fit_arena
from circleopt.passes.memory.stripping import strip
from circleopt.targets.tflite_micro_arena import arena_bytes
from circleopt.types import Blob
from tests.passes.memory.support import answers, assert_identical, mobile_network
from tests.support import model, op_counts, random_inputs, run, tensor, to_bytes, weights


@pytest.mark.parametrize("micro_only", [False, True])
def test_names_and_notes_go_and_the_answers_stay(micro_only):
    module = circleopt.load(to_bytes(mobile_network()))
    module.description = "made by a converter"
    names = ("CONVERSION_METADATA", "TFLITE_METADATA", "for the firmware")
    module.metadata = [Metadata(name, Blob(b"1234")) for name in names]
    ports = [(n.name, n.type) for n in module.main.inputs + module.main.outputs]
    before, kinds, expected = to_bytes(module), op_counts(module), answers(module)
    strip(module, micro_only=micro_only)
    after = circleopt.load(saved := to_bytes(module))
    assert len(saved) < len(before) * (0.85 if micro_only else 0.99)
    assert [entry.name for entry in after.metadata] == list(names[1 + micro_only :])
    assert after.description is None and op_counts(after) == kinds
    assert [(n.name, n.type) for n in after.main.inputs + after.main.outputs] == ports
    assert {n.name for n in after.main.nodes} == {"", *(name for name, _ in ports)}
    assert to_bytes(after) == saved
    assert_identical(answers(after), expected)
    feed = random_inputs(after)
    assert_identical(run(after, feed), run(before, feed))


def test_equal_bytes_share_a_buffer():
    x, values = tensor(8, 8), weights(8, 8).array
    module = model(x, op.Mul(op.Add(x, op.Const(values)), op.Const(values[None])), "tflite")
    strip(module)
    assert to_bytes(module).count(values.tobytes()) == 1


def test_the_offline_plan_stays():
    module = mobile_network()
    fit_arena(module, arena_bytes(module) * 5 // 9)
    size, expected = arena_bytes(module), answers(module)
    strip(module, micro_only=True)
    again = circleopt.load(to_bytes(module))
    assert again.metadata and arena_bytes(again) == size
    assert_identical(answers(again), expected)
