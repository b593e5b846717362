"""Our description of tflite-micro, and of its arena, against the package."""

from importlib.util import find_spec
from random import Random

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.analysis.memory import Occupancy
from circleopt.nodes import i32
from circleopt.targets.target import rejections
from circleopt.targets.tflite_micro_arena import arena, arena_bytes
from tests.support import child, model, shared_models, tensor, to_bytes, weights
from tests.targets.micro import arena_on_micro
from tests.targets.micro_samples import micro_samples

needs_micro = pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs tflite-micro")


@needs_micro
@pytest.mark.parametrize("dtype", ["f32", "i8", "i16"])
def test_the_arena_of_each_operator_is_exact_and_enough_to_load(dtype):
    checked = 0
    for label, make in micro_samples(dtype, ranks=[3] if dtype == "i8" else []):
        try:
            module = make()
        except circleopt.CircleOptError:
            continue
        if not rejections(module, "tflite-micro"):
            ours = arena(module)
            assert child.call(arena_on_micro, to_bytes(module), ours.required) == ours.total, label
            checked += 1
    assert checked > 80


@needs_micro
@pytest.mark.parametrize(
    "path", shared_models("wild/mww*", "wild/tflm__[aktm][uersi]*", "wild/*subgraphs_while*")
)
def test_the_arena_of_real_models_is_exact(path):
    ours = arena(circleopt.load(path))
    assert child.call(arena_on_micro, path.read_bytes(), ours.required) == ours.total


@pytest.mark.parametrize(
    ("dtype", "label", "accepted"),
    [
        ("f32", "Add of a dynamic axis", True),
        ("f32", "Concatenation of dynamic axes", False),
        ("f32", "Reshape of a dynamic axis", False),
        ("f32", "Add of nothing", False),
        ("f32", "Cast to bool", True),
        ("f32", "SplitV into one", True),
        ("f32", "ReverseV2 two axes", True),
        ("f32", "ReverseV2 apart", False),
        ("f32", "StridedSlice offset", False),
        ("f32", "DepthwiseConv2D two operands", True),
        ("f32", "DepthwiseConv2D bias -1", False),
        ("i8", "Conv2D grouped", True),
        ("i8", "FullyConnected int4", True),
        ("i8", "FullyConnected int4 per channel", False),
        ("i8", "AddN rescales", False),
        ("i16", "Greater", False),
        ("i16", "TransposeConv int32 bias", False),
    ],
)
def test_the_edges_of_the_kernels(dtype, label, accepted):
    module = dict(micro_samples(dtype, ranks=[]))[label]()
    assert (not rejections(module, "tflite-micro")) == accepted


def test_the_peak_counts_scratch_and_names_its_operator():
    x = tensor(1, 8, 8, 16, dtype="i8", scale=0.5)
    mean = op.Mean(op.Slice(x, i32([0] * 4), i32([1, 8, 8, 12])), i32([1]))
    found = arena(model(x, mean, "tflite"))
    assert list(found.over_time.values()) == [1024 + 768, 768 + 96 + 4 * 96 + 16 + 16]
    assert isinstance(found.peak, op.Slice)
    assert found.planned == 1024 + 768


@needs_micro
def test_a_bias_that_saving_adds_is_counted():
    x = tensor(1, 8, 8, 4)
    module = model(x, op.Conv2D(x, weights(4, 1, 1, 4)), "tflite")
    assert arena_bytes(module) == child.call(arena_on_micro, to_bytes(module))


def test_occupancy_finds_the_lowest_gap():
    random = Random(0)
    for _ in range(20):
        space, taken = Occupancy(40, 40), np.zeros((40, 400), bool)
        for _ in range(40):
            size, first = random.randint(1, 9), random.randrange(40)
            last = min(39, first + random.choice([0, 1, 3, 30]))
            free = ~taken[first : last + 1].any(0)
            lowest = next(at for at in range(400) if free[at : at + size].all())
            assert space.lowest_gap(size, first, last) == lowest
            space.take(lowest, size, first, last)
            taken[first : last + 1, lowest : lowest + size] = True
