"""Bands and slices give the same bits, whatever the sizes, strides, dilations and paddings."""

from random import Random

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.analysis.work import macs
from circleopt.nodes import i32
from circleopt.passes.memory.bands import band_splits
from circleopt.passes.memory.fitting import Recipe, apply_recipe
from circleopt.passes.memory.offline_plan import best_plan, store_plan
from circleopt.passes.memory.slices import slice_splits
from circleopt.passes.memory.splits import Timeline
from circleopt.targets.target import rejections
from circleopt.targets.tflite_micro_arena import Demand, arena
from tests.passes.memory.support import Layers, answers, assert_identical, random_network
from tests.support import model, to_bytes

ROOMY = 1 << 40


def splits_of(module, kind):
    """All that are possible, since every operator seems to need a huge arena."""
    timeline = Timeline(module.main, [ROOMY] * len(module.main.operators()))
    found = band_splits(timeline, 0, ROOMY) if kind == "bands" else slice_splits(timeline, 0)
    return list(found)


def check_seed(seed, kind):
    """Returns how many splits were tried."""
    module = random_network(seed, channelwise=kind == "slices")
    expected, random = answers(module), Random(seed)
    operators, splits = module.main.operators(), splits_of(module, kind)
    longest = sorted(splits, key=lambda split: (split.start - split.stop, random.random()))
    chosen = longest[:2] + random.sample(splits, min(1, len(splits)))
    for split in chosen:
        trial = module.copy()
        split = split._replace(backward=random.random() < 0.3)
        apply_recipe(trial, Recipe(tuple(range(len(operators))), (split,)))
        assert sum(map(macs, trial.main.operators())) == sum(map(macs, operators)) + split.macs
        demand = Demand(trial)
        store_plan(demand, best_plan(demand, 1000).offsets)
        assert circleopt.check(to_bytes(trial)).ok
        assert not rejections(trial, "tflite-micro")
        assert_identical(answers(trial, arena(trial).required), expected)
    return len(chosen)


@pytest.mark.parametrize(("kind", "seeds"), [("bands", 32), ("slices", 12)])
def test_random_networks(kind, seeds):
    assert sum(check_seed(seed, kind) for seed in range(seeds)) > 2 * seeds


def runs(module, kind):
    return {(split.start, split.stop) for split in splits_of(module, kind)}


@pytest.mark.parametrize("kind", ["bands", "slices"])
def test_a_tensor_that_is_read_elsewhere_ends_a_run(kind):
    layers = Layers()
    x = layers.image(1, 16, 16, 4)
    wide = layers.conv(x, 16)
    assert (0, 2) not in runs(model(x, [layers.depthwise(wide), wide], "tflite"), kind)
    x = layers.image(1, 16, 16, 4)
    assert (0, 2) in runs(model(x, layers.depthwise(layers.conv(x, 16)), "tflite"), kind)


def test_what_looks_across_rows_is_not_banded():
    layers = Layers(dtype="f32")
    x = layers.image(1, 16, 16, 4)
    y = op.Concatenation([op.ReverseV2(x, i32([1])), x], axis=1)
    y = op.ResizeNearestNeighbor(op.Mul(y, op.Mean(y, i32([1]), keep_dims=True)), i32([48, 16]))
    assert runs(model(x, y, "tflite"), "bands") == {(3, 4)}


def test_what_mixes_channels_is_not_sliced():
    layers = Layers(dtype="f32")
    x = layers.image(1, 8, 8, 4)
    y = layers.depthwise(layers.conv(x, 16), multiplier=2)
    assert not runs(model(x, op.Softmax(layers.conv(y, 16), beta=1.0), "tflite"), "slices")


def test_pixels_are_shuffled_in_bands():
    layers = Layers()
    x = layers.image(1, 14, 6, 4)
    y = layers.conv(circleopt.shape_infer.typed(op.SpaceToDepth(x, block_size=2)), 36, (3, 3))
    module = model(x, op.DepthToSpace(y, block_size=3), "tflite")
    expected = answers(module)
    split = [split for split in splits_of(module, "bands") if split[:2] == (0, 3)][2]
    apply_recipe(module, Recipe((0, 1, 2), (split,)))
    assert_identical(answers(module), expected)
