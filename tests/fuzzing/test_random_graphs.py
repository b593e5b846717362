from random import Random

import pytest
from hypothesis import Phase, assume, given, note, settings
from hypothesis import strategies as st

import circleopt
from circleopt import nodes as op
from circleopt.formats.text import to_text
from circleopt.nodes import Const
from circleopt.passes import pipeline
from circleopt.passes.registry import PASSES
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import DEFAULT, Subject, exact_passes
from tests.fuzzing.shrinking import shrunk
from tests.support import model, op_counts, tensor

pytestmark = pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")


# Shrinking a seed is pointless; `python -m tools.fuzz_graphs --first SEED` shrinks the graph.
@settings(max_examples=25, phases=[Phase.generate])
@given(st.integers(0, 10**6))
def test_every_exact_pass_keeps_its_promises(seed):
    subject = Subject(random_module(Random(seed), most_steps=3))
    assume(subject.runs)
    breaches = list(subject.breaches())
    if breaches:
        note(to_text(subject.module, elide=True))
    assert list(map(str, breaches)) == []


def test_an_input_that_is_an_output_is_at_a_fixpoint():
    module = circleopt.parse("""
        def @main(%x: f32[?, ?]) {
          %y = exp(%x)
          %z = fill(shape(%y), 1.0)
          return %x * 1.0, %y, %z
        }""")
    assert not list(Subject(module).breaches([DEFAULT]))


def _faulty(monkeypatch, function):
    faulty = circleopt.rewrite(op.Tanh)(function)
    monkeypatch.setitem(PASSES, faulty.name, faulty)
    monkeypatch.setattr("circleopt.driver.stages.GENERAL", (*pipeline.GENERAL, faulty))
    return faulty.name


def _softsign(n):
    return op.Div(n.x, op.Add(op.Abs(n.x), Const(1.0)))


def _fuse_as_relu(n):
    return n.x.with_fields(fused_activation_function=op.Act.RELU)


def _crash(n):
    return n.y


@pytest.mark.parametrize(
    ("function", "promise"),
    [(_softsign, "the same answers"), (_fuse_as_relu, "the same answers"), (_crash, "no crash")],
)
def test_a_faulty_pass_joins_and_is_caught(monkeypatch, function, promise):
    name, x = _faulty(monkeypatch, function), tensor(2, 3)
    module = model(x, op.Tanh(op.Add(x, op.Sign(x))))  # Sign, so that no firmware is held
    assert name in exact_passes(module)
    found = [(each.selection, each.promise) for each in Subject(module).breaches()]
    assert found == [(DEFAULT, promise), (name, promise)]


def test_rounding_noise_is_no_breach():
    x = tensor(64)
    subject = Subject(model(x, op.Sub(op.Mul(op.Div(x, Const(3.0)), Const(3.0)), x)))
    assert not subject.witness.is_stable()


def test_shrinking_leaves_what_the_fault_needs(monkeypatch):
    name, x = _faulty(monkeypatch, _softsign), tensor(2, 3)
    module = model(x, [op.Neg(op.Tanh(op.Sin(op.Abs(x))), name="a"), op.Cos(x, name="b")])
    small = shrunk(module, lambda candidate: any(Subject(candidate).breaches([name])))
    assert op_counts(small) == {"Tanh": 1}
