"""`fit_arena` as a whole, the order of operators and the offline plan."""

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module
from circleopt import nodes as op
from circleopt.analysis.work import macs
from circleopt.errors import UsageError
from circleopt.nodes import i32
from circleopt.passes.memory.fitting import fit_arena, parse_budget
from circleopt.passes.memory.offline_plan import best_plan, homes, store_better_plan, store_plan
from circleopt.passes.memory.order import leanest_order
from circleopt.targets.tflite_micro_arena import OFFLINE_PLAN, Demand, arena, arena_bytes
from tests.passes.memory.support import (
    Layers,
    answers,
    assert_identical,
    mobile_network,
    needs_micro,
)
from tests.support import child, model, shared_models, tensor, to_bytes, weights
from tests.targets.micro import arena_on_micro


@pytest.fixture(scope="module")
def smallest():
    module = mobile_network()
    return module, fit_arena(module, None)


def test_the_smallest_arena_is_half_and_gives_the_same_bits(smallest):
    (module, fitted), original = smallest, mobile_network()
    assert arena_bytes(module) < arena_bytes(original) * 0.55
    assert fitted.macs + fitted.extra_macs == sum(map(macs, module.main.operators()))
    assert fitted.extra_macs <= 0.15 * fitted.macs
    assert_identical(answers(module, arena(module).required), answers(original))


@needs_micro
def test_order_and_plan_survive_saving_and_loading(smallest):
    module, saved = smallest[0], to_bytes(smallest[0])
    assert child.call(arena_on_micro, saved) == arena_bytes(module)
    again = circleopt.load(saved)
    assert arena_bytes(again) == arena_bytes(module)
    assert to_bytes(again) == saved
    assert to_bytes(circleopt.parse(circleopt.to_text(module))) == saved


def test_a_model_that_fits_is_left_alone():
    module = mobile_network()
    before = to_bytes(module)
    assert fit_arena(module, arena(module).required).steps == ()
    assert to_bytes(module) == before


def test_a_roomy_budget_costs_less_than_the_smallest_arena(smallest):
    module = mobile_network()
    budget = arena_bytes(module) * 3 // 4
    assert fit_arena(module, budget).extra_macs <= 0
    assert arena(module).required <= budget
    assert len(module.main.operators()) < len(smallest[0].main.operators())
    assert_identical(answers(module, budget), answers(mobile_network()))


def test_a_refusal_names_a_size_that_can_be_had(smallest):
    module, size = mobile_network(), arena(smallest[0]).required
    before = to_bytes(module)
    with pytest.raises(circleopt.CircleOptError, match=f"1,000 bytes; the smallest.* {size:,}"):
        fit_arena(module, 1000)
    assert to_bytes(module) == before
    fit_arena(module, size)
    assert arena(module).required <= size


@pytest.mark.parametrize(
    ("text", "size"),
    [("min", None), ("96k", 98304), ("96 KiB", 98304), ("1.5M", 3 << 19), (500, 500)],
)
def test_budgets(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "k", "96x", "1e5", True])
def test_bad_budgets(text):
    with pytest.raises(UsageError, match="96k"):
        parse_budget(text)


def test_each_branch_is_finished_before_the_next_starts():
    x = tensor(4)
    wide = [op.BroadcastTo(x, i32([1000, 4])) for _ in range(4)]
    sums = [op.Sum(each, i32([0])) for each in wide]
    module = Module(Graph([x], sums, keep=wide), format="tflite")
    circleopt.passes.infer_shapes.run(module.main)
    expected = answers(module)
    assert arena(module).planned > 64000
    fit_arena(module, None)
    assert arena(circleopt.load(to_bytes(module))).planned < 17000
    assert_identical(answers(module), expected)


def test_reads_and_writes_of_one_variable_keep_their_order():
    x, large = tensor(1000), tensor(1000).type
    a, b = (op.VarHandle(shared_name=name, type=circleopt.Type("resource", [])) for name in "ab")
    reads = [op.ReadVariable(handle, type=large) for handle in (a, b)]
    write = op.AssignVariable(a, x)
    outputs = [op.Sum(op.Neg(read), i32([0])) for read in reads]
    module = Module(Graph([x], outputs, keep=[a, b, *reads, write]))
    circleopt.passes.infer_shapes.run(module.main)
    order = leanest_order(module.main)
    assert order.index(reads[0]) < order.index(write) < order.index(reads[1])


def test_only_unbroken_aligned_copies_stay_in_place():
    x = tensor(1, 6, 4, 1)
    rows = op.Slice(x, i32([0, 2, 0, 0]), i32([1, 2, 4, 1]))
    columns = op.Slice(x, i32([0, 0, 0, 0]), i32([1, 6, 2, 1]))
    unaligned = op.Slice(x, i32([0, 0, 1, 0]), i32([1, 1, 2, 1]))
    part = op.Neg(x)
    twice = op.Concatenation([part, part], axis=1)
    across = op.Concatenation([op.Abs(x), op.Abs(x)], axis=2)
    module = model(x, [rows, columns, unaligned, twice, across], "tflite")
    assert homes(module.main) == {rows: (x, 32), part: (twice, 0)}
    expected = answers(module)
    demand = Demand(module)
    store_plan(demand, best_plan(demand, 1000).offsets)
    assert_identical(answers(module), expected)


def test_a_change_voids_the_plan():
    x = tensor(4, 1000)
    module = model(x, op.Reshape(x, i32([4000])), "tflite")
    assert store_better_plan(module) and not store_better_plan(module)
    assert arena(module).planned == 16000
    module.main.set_operand(module.main.outputs[0], 0, op.Neg(module.main.outputs[0].x))
    with pytest.warns(circleopt.CircleOptWarning, match=OFFLINE_PLAN):
        assert not circleopt.load(to_bytes(module)).metadata
    assert arena(module).planned == 32000


def test_no_plan_is_stored_that_saving_would_void():
    x = tensor(1, 8, 8, 4)
    module = model(x, op.Reshape(op.Conv2D(x, weights(64, 1, 1, 4)), i32([-1])), "tflite")
    assert not store_better_plan(module)
    circleopt.convert(module, "tflite")
    assert store_better_plan(module)


def test_a_signal_is_banded_along_time():
    layers = Layers()
    x = layers.image(1, 1, 800, 16)
    wide = layers.conv(layers.conv(x, 64, (1, 5)), 64, (1, 3), dilation_w_factor=4)
    module = model(x, layers.conv(wide, 16, (1, 3), stride_w=2), "tflite")
    before, expected = arena_bytes(module), answers(module)
    fit_arena(module, None)
    assert arena_bytes(module) < before / 2
    assert_identical(answers(module), expected)


@needs_micro
@pytest.mark.parametrize("path", shared_models("wild/mltk*", "wild/mww*", "wild/tflm__trained*"))
def test_real_models_give_the_same_bits(path):
    module = circleopt.load(path)
    before, expected = arena_bytes(module), answers(module)
    fit_arena(module, None)
    assert child.call(arena_on_micro, to_bytes(module)) == arena_bytes(module) <= before
    assert all(map(np.array_equal, answers(module), expected))
