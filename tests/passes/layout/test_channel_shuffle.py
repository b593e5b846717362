import pytest

from circleopt import nodes as op
from circleopt.nodes import Const, i32
from tests.support import assert_rewrites, model, op_counts, tensor, weights

WINDOW = {"stride_w": 1, "stride_h": 1, "padding": op.Padding.SAME}


def conv(x, inputs, outputs, seed=0):
    filter = Const(weights(outputs, 1, 1, inputs, seed=seed).array / inputs**0.5)
    return op.Conv2D(x, filter, weights(outputs, seed=seed), **WINDOW)


def rearranged(x, split, perm, joined):
    return op.Reshape(op.Transpose(op.Reshape(x, i32(split)), i32(perm)), i32(joined))


def shuffled(x, count):
    return rearranged(x, [-1, 3, 5, 2, count // 2], [0, 1, 2, 4, 3], [-1, 3, 5, count])


def shuffle_stage(blocks, half):
    x = tensor("batch", 3, 5, 4)
    joined = op.Concatenation([conv(x, 4, half, seed) for seed in (1, 2)], axis=3)
    for seed in range(blocks):
        kept, used = op.Split(i32(3), shuffled(joined, 2 * half), num_splits=2).results
        joined = op.Concatenation([kept, op.Relu(conv(used, half, half, seed))], axis=3)
    return x, shuffled(joined, 2 * half)


@pytest.mark.parametrize(("blocks", "half"), [(1, 4), (3, 6), (7, 29)])
def test_a_shufflenet_stage(blocks, half):
    x, features = shuffle_stage(blocks, half)
    module = assert_rewrites(model(x, conv(features, 2 * half, 3)), "remove_channel_shuffle")
    assert not {"Transpose", "Reshape", "Split"} & op_counts(module).keys()
