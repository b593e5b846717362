"""Passes ask the target what an operator costs."""

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.rewriting.context import Context
from circleopt.targets import Target, find_target
from circleopt.targets.cost import PriceList
from circleopt.targets.selection import Combined
from tests.passes import notation
from tests.support import op_counts
from tests.targets.samples import samples

SHUFFLE = """
def @main(%a: i8[1, 12, 12, 24]<scale=0.1>, %b: i8[1, 12, 12, 24]<scale=0.1>) {
  %y = concatenation(abs(%a), abs(%b), axis=3)
  %y = reshape(transpose(reshape(%y, [1, 144, 2, 24]), [0, 1, 3, 2]), [1, 12, 12, 48])
  %c, %d = split(3, %y, num_splits=2)
  %w = i8[8, 1, 1, 24]<scale=0.1> {...}
  %e: i8[1, 12, 12, 8]<scale=0.1> = conv2d(%c, %w, i32[8]<scale=0.01> {...})
  %f: i8[1, 12, 12, 8]<scale=0.1> = conv2d(%d, %w, i32[8]<scale=0.01> {...})
  return %e, %f
}
"""


@pytest.mark.parametrize("dear", ["f32", "i32"])
def test_a_transpose_goes_where_the_device_does_it_for_less(dear):
    x = op.Input(name="x", type=circleopt.Type("f32", (4, 8)))
    whole = op.Cast(op.Transpose(x, op.i32([1, 0])), type=circleopt.Type("i32", None))
    module = circleopt.Module(circleopt.Graph([x], [whole]))
    dtype = circleopt.Type(dear, None).dtype
    device = Target("dsp", {op.Node: []}, cost=lambda n: 9 if n.type.dtype is dtype else 1)
    circleopt.optimize(module, target=device)
    [transpose] = [n for n in module.main.nodes if isinstance(n, op.Transpose)]
    assert transpose.type.dtype is not dtype


@pytest.mark.parametrize(("target", "transposes"), [("ethos-u55", 1), ("ethos-u85", 0)])
def test_a_channel_shuffle_stays_where_copies_cost_more(target, transposes):
    module = notation.read(SHUFFLE)
    circleopt.optimize(module, target=target)
    assert op_counts(module).get("Transpose", 0) == transposes


@pytest.mark.parametrize(("price", "gathers"), [(1, 1), (100, 0)])
def test_a_roll_settles_on_the_cheaper_spelling(price, gathers):
    module = circleopt.parse("def @main(%x: f32[4, 64]) { gather(%x, [3, 0, 1, 2]) }")
    device = Target("dsp", {op.Node: []}, cost=lambda n: price if n.code == "GATHER" else 1)
    circleopt.optimize(module, target=device)
    assert op_counts(module).get("Gather", 0) == gathers


@pytest.mark.parametrize("dtype", ["f32", "i8"])
@pytest.mark.parametrize("target", ["litert-cpu", "onert", "ethos-u55", "ethos-u85"])
def test_every_operator_has_a_price(target, dtype):
    cost = find_target(target).cost
    assert isinstance(cost, PriceList)
    assert all(cost(node) > 0 for node in samples(dtype)[1].values())


@pytest.mark.parametrize(("kept", "cheaper"), [([], True), (["tflite-micro"], False)])
def test_a_microcontroller_that_is_kept_gets_no_more_integer_macs(kept, cheaper):
    module = notation.read("""
        def @main(%x: i8[1, 64, 96, 1]<scale=0.1>) {
          conv2d(%x, Q[2, 3, 4, 1], i32[2]<scale=0.001> {0}, padding=VALID, type=i8<scale=0.2>)
        }""")
    assert circleopt.optimize(folded := module.copy(), ["fold_columns_into_channels"]).changed
    whole = [find_target(name) for name in kept]
    context = Context(module.graphs, Combined(whole, find_target("litert-cpu"), whole))
    assert context.is_cheaper(module.main.operators(), folded.main.operators()) == cheaper
