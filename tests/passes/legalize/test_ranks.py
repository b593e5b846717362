import math
from random import Random

import numpy as np
import pytest

import circleopt
from circleopt import DType, Quantization, Target, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from circleopt.shape_infer import typed
from circleopt.targets.constraints import max_rank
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
from tests.targets.support import (
    assert_legalizes,
    assert_settled,
    assert_stays_rejected,
    highest_rank,
)

RANK_4 = Target("rank-4", {op.Node: []}, [max_rank(4)])


def inside(shape, build, **kind):
    """A model with a flat interface, which has this shape in between."""
    x = tensor(None if None in shape else math.prod(shape), **kind)
    if None in shape:
        x = tensor(None, math.prod(shape[1:]), **kind)
    y = build(op.Reshape(x, i32(size or -1 for size in shape)))
    return model(x, [op.Reshape(result, i32([-1])) for result in y.results], "tflite")


def some_axes(rng, shape):
    return rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1))


def a_slice(rng, x, shape):
    begin = [rng.randrange(size) if rng.random() < 0.6 else 0 for size in shape]
    sizes = [rng.choice([-1, rng.randint(1, n - b)]) for n, b in zip(shape, begin, strict=True)]
    return op.Slice(x, i32(begin), i32(sizes))


def a_strided_slice(rng, x, shape):
    strides = [rng.choice([1, 1, 2, -1, -2]) for _ in shape]
    begin = i32(rng.randrange(size) for size in shape)
    return op.StridedSlice(
        x,
        begin,
        i32([0] * len(shape)),
        i32(strides),
        begin_mask=rng.getrandbits(len(shape)),
        end_mask=(1 << len(shape)) - 1,
    )


def thinned(rng, shape):
    return [rng.choice([size, 1]) for size in shape]


def paddings(rng, shape):
    return i32([rng.randint(0, 1) * (size > 1), rng.randint(0, 1) * (size > 1)] for size in shape)


def a_split(rng, x, shape):
    axis = shape.index(max(shape))
    return op.SplitV(x, i32([1, -1]), i32(axis), num_splits=2)


def any_axis(rng, shape):
    return rng.randrange(-len(shape), len(shape))


STEPS = {
    "transpose": lambda rng, x, s: op.Transpose(x, i32(rng.sample(range(len(s)), len(s)))),
    "unary": lambda rng, x, s: op.Tanh(x),
    "broadcast": lambda rng, x, s: op.Sub(weights(*thinned(rng, s)[rng.randrange(2) :]), x),
    "normalize": lambda rng, x, s: op.Add(x, op.Mean(x, i32(some_axes(rng, s)), keep_dims=True)),
    "sum": lambda rng, x, s: op.Sum(x, i32(some_axes(rng, s)), keep_dims=rng.random() < 0.5),
    "max": lambda rng, x, s: op.ReduceMax(x, i32(some_axes(rng, s))),
    "slice": a_slice,
    "strided_slice": a_strided_slice,
    "pad": lambda rng, x, s: op.Pad(x, paddings(rng, s)),
    "mirror_pad": lambda rng, x, s: op.MirrorPad(x, paddings(rng, s)),
    "tile": lambda rng, x, s: op.Tile(x, i32(rng.choice([1, 2]) for _ in s)),
    "concatenation": lambda rng, x, s: op.Concatenation([x, op.Neg(x)], axis=any_axis(rng, s)),
    "pack": lambda rng, x, s: op.Pack([x, op.Neg(x)], axis=any_axis(rng, s)),
    "unpack": lambda rng, x, s: op.Unpack(x, axis=1, num=s[1]),
    "split": a_split,
    "gather": lambda rng, x, s: op.Gather(x, i32([[0], [s[2] - 1]]), axis=2),
    "reverse": lambda rng, x, s: op.ReverseV2(x, i32([rng.randrange(len(s))])),
    "cumsum": lambda rng, x, s: op.Cumsum(x, i32(any_axis(rng, s)), exclusive=True),
    "arg_max": lambda rng, x, s: op.ArgMax(x, i32(any_axis(rng, s)), output_type=DType.INT32),
    "softmax": lambda rng, x, s: op.Softmax(x, beta=1.0),
    "dense": lambda rng, x, s: op.FullyConnected(x, weights(3, s[-1]), keep_num_dims=True),
    "product": lambda rng, x, s: op.BatchMatMul(x, weights(*thinned(rng, s[:-2]), s[-1], 2)),
    "select": lambda rng, x, s: op.SelectV2(op.Less(x, weights(*thinned(rng, s))), x, weights(1)),
}
UP_TO_RANK_5 = ("pad", "mirror_pad", "product", "select")  # beyond, LiteRT has no answer to give
SEEDS = 8


@pytest.mark.parametrize("name", STEPS)
def test_each_operator_comes_down_to_rank_4(name):
    for seed in range(SEEDS):
        rng = Random(f"{name} {seed}")
        rank = 5 if name in UP_TO_RANK_5 else rng.randint(5, 7)
        shape = [rng.choice([2, 3, 2, 3, 1]) for _ in range(rank - 1)] + [3]
        module = inside(shape, lambda x: STEPS[name](rng, x, shape))  # noqa: B023
        assert highest_rank(assert_legalizes(module, RANK_4)) <= 4


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_chains_come_down_and_the_default_passes_leave_them_so(seed):
    rng = Random(seed)
    names = ["transpose", "transpose", "unary", "broadcast", "normalize", "slice", "concatenation"]

    def chain(x):
        for name in rng.choices(names, k=5):
            x = STEPS[name](rng, x, list(typed(x).type.shape))
        return x

    module = inside([rng.randint(2, 3) for _ in range(rng.randint(5, 6))], chain)
    assert highest_rank(assert_legalizes(module, RANK_4, passes=None)) <= 4


def test_channel_shuffle_needs_one_transpose_with_a_batch_of_1():
    module = inside([1, 2, 3, 4, 5], lambda x: op.Transpose(x, i32([0, 2, 1, 3, 4])))
    assert_legalizes(module, RANK_4, Reshape=2, Transpose=1)
    assert module.main.outputs[0].x.x.type.shape == (1, 3, 2, 20)


def test_transpose_whose_axes_do_not_merge_takes_two_steps():
    module = inside([2, 3, 2, 4, 2, 5], lambda x: op.Transpose(x, i32([0, 3, 1, 4, 2, 5])))
    assert op_counts(assert_legalizes(module, RANK_4))["Transpose"] == 2


def test_a_target_that_takes_rank_5_gets_one_transpose():
    module = inside([2, 3, 2, 4, 2, 5], lambda x: op.Transpose(x, i32([0, 1, 3, 2, 5, 4])))
    assert op_counts(assert_legalizes(module, "tflite-micro"))["Transpose"] == 1


@pytest.mark.parametrize("name", ["transpose", "slice", "pad", "concatenation", "normalize", "max"])
def test_quantized_values_stay_identical(name):
    shape, rng = [2, 3, 2, 4, 3], Random(name)
    step = (
        STEPS[name] if name != "concatenation" else lambda _, x, s: op.Concatenation([x, x], axis=3)
    )
    module = inside(shape, lambda x: step(rng, x, shape), dtype="i8", scale=0.1, zero_point=-3)
    assert_legalizes(module, RANK_4)


def test_dynamic_batch():
    def chain(x):
        turned = op.Transpose(op.Add(x, weights(3, 1, 2)), i32([0, 2, 1, 3, 4]))
        return op.Slice(turned, i32([0, 1, 0, 0, 0]), i32([-1, 2, 2, 4, 2]))

    assert_legalizes(inside([None, 2, 3, 4, 2], chain), RANK_4)


def test_two_dynamic_axes_that_cannot_merge_NEG():
    x = tensor(None, 2, None, 3, 2)
    assert_stays_rejected(model(x, op.Transpose(x, i32([2, 1, 0, 3, 4]))), RANK_4)


def test_quantized_mean_is_not_taken_in_steps_NEG():
    x = tensor(2, 3, 2, 3, 2, dtype="i8", scale=0.1)
    assert_stays_rejected(model(x, op.Mean(x, i32([0, 2, 4]))), RANK_4)


def test_quantized_axis_is_not_merged_away_NEG():
    x = tensor(2, 3, 2, 3, 2)
    scales = Type("i8", None, Quantization([0.1, 0.2, 0.3], axis=1))
    assert_stays_rejected(model(x, op.Quantize(x, type=scales)), RANK_4)


def test_interface_of_rank_5_keeps_only_reshapes_on_the_host():
    x = tensor(1, 2, 3, 4, 5)
    module = model(x, op.Tanh(op.Add(x, weights(3, 1, 1))))
    feed = random_inputs(module)
    expected = run(module, feed)
    left = circleopt.optimize(module, target="litert-gpu").target.rejections
    assert [problem.op for problem in left] == ["RESHAPE", "RESHAPE"]
    assert_same_values(run(module, feed), expected)
    assert_settled(module, target="litert-gpu")


def test_float_model_loses_its_rank_before_it_is_quantized():
    module = inside([1, 2, 3, 4, 5], lambda x: op.Transpose(x, i32([0, 2, 1, 3, 4])))
    left = circleopt.optimize(module, target="ethos-n").target.rejections
    assert highest_rank(module) == 4
    assert {problem.reasons for problem in left} == {
        ("it has float32 tensors; they must be int8 or uint8",)
    }
    assert_settled(module, target="ethos-n")


def test_broadcast_gets_equal_ranks():
    x = tensor(2, 3, 4, 5, dtype="i32")
    y = op.Add(x, i32(np.arange(20).reshape(4, 5)))
    module = assert_legalizes(model(x, y), "litert-gpu", Add=1)
    assert module.main.outputs[0].x.y.shape == (1, 1, 4, 5)


def test_broadcast_of_a_float16_weight_stays_a_weight():
    x = tensor(2, 3, 4)
    half = op.Dequantize(Const(weights(2, 3, 4).array.astype(np.float16)))
    assert_legalizes(model(x, op.Mul(x, half)), "litert-gpu", Mul=1, Reshape=2, Dequantize=1)


def test_slice_of_a_matrix_loses_its_masks():
    x = tensor(4, 6)
    y = op.StridedSlice(x, i32([2, 1]), i32([3, 6]), i32([1, 2]), shrink_axis_mask=1)
    assert_legalizes(model(x, y), "litert-gpu", Reshape=1, StridedSlice=1)


@pytest.mark.filterwarnings("ignore:min_runtime_version rises")
@pytest.mark.parametrize("path", shared_models("zoo/*.tflite", "zoo/swin.circle"))
def test_zoo_on_the_gpu(path):
    module, stored = circleopt.load(path), np.load(path.with_suffix(".npz"))
    assert circleopt.optimize(module, target="litert-gpu").target.rejections == []
    assert highest_rank(module) <= 4
    assert not op_counts(module).keys() & {"BroadcastTo", "GatherNd"}
    assert_same_values(run(module, [stored["in_0"]]), [stored["out_0"]])
