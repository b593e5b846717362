import numpy as np
import pytest

from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from tests.support import assert_declines, assert_rewrites, model, op_counts, tensor, weights

WINDOW = {"stride_w": 1, "stride_h": 1, "padding": op.Padding.SAME}


def conv(x, inputs, outputs, seed=0):
    filter = Const(weights(outputs, 1, 1, inputs, seed=seed).array / inputs**0.5)
    return op.Conv2D(x, filter, weights(outputs, seed=seed), **WINDOW)


def depthwise(x, count):
    return op.DepthwiseConv2D(
        x, weights(1, 3, 3, count), weights(count), depth_multiplier=1, **WINDOW
    )


def rearranged(x, split, perm, joined):
    return op.Reshape(op.Transpose(op.Reshape(x, i32(split)), i32(perm)), i32(joined))


def shuffled(x, count):
    return rearranged(x, [-1, 3, 5, 2, count // 2], [0, 1, 2, 4, 3], [-1, 3, 5, count])


def test_flatten_order_goes_into_dense_weights():
    x = tensor("batch", 3, 4, 5)
    flat = op.Reshape(op.Transpose(x, i32([0, 3, 1, 2])), i32([-1, 60]))
    module = model(x, op.FullyConnected(op.Mul(flat, weights(60)), weights(7, 60)))
    assert_rewrites(module, "fold_transpose_into_weights", Reshape=1, Mul=1, FullyConnected=1)


def test_a_fully_connected_that_flattens_by_itself():
    x = tensor(2, 3, 4, 5)
    module = model(x, op.FullyConnected(op.Transpose(x, i32([0, 3, 1, 2])), weights(7, 60)))
    assert_rewrites(module, "fold_transpose_into_weights", Reshape=1, FullyConnected=1)


def test_unflatten_order_goes_into_the_weights_before():
    x = tensor(2, 7)
    image = op.Reshape(
        op.Relu(op.FullyConnected(x, weights(60, 7), weights(60))), i32([2, 5, 3, 4])
    )
    module = model(x, op.Transpose(image, i32([0, 2, 3, 1])))
    assert "Transpose" not in op_counts(assert_rewrites(module, "fold_transpose_into_weights"))


def test_shuffle_goes_through_channelwise_operators():
    x = tensor(1, 3, 5, 6)
    features = depthwise(shuffled(x, 6), 6)
    gate = op.Logistic(op.Mean(features, i32([1, 2]), keep_dims=True))
    module = model(x, conv(op.Mul(features, gate), 6, 4))
    assert "Transpose" not in op_counts(assert_rewrites(module, "fold_transpose_into_weights"))


def test_per_channel_scales_follow_their_filters():
    def int8(scale, zero_point=0, axis=0):
        return Type("i8", None, Quantization(scale, zero_point, axis))

    x, scales = tensor(1, 3, 5, 4, dtype="i8", scale=0.1), np.linspace(0.001, 0.004, 6)
    values = np.random.default_rng(0).integers(-127, 128, (6, 1, 1, 4))
    bias = Const(np.arange(6) * 900, type=Type("i32", None, Quantization(scales * 0.1)))
    product = op.Conv2D(x, Const(values, type=int8(scales)), bias, type=int8(0.05, 3), **WINDOW)
    module = assert_rewrites(model(x, shuffled(product, 6)), "fold_transpose_into_weights")
    assert "Transpose" not in op_counts(module)


@pytest.mark.parametrize(
    "fault", ["output", "grouped", "residual", "run-time filter", "across rows"]
)
def test_channels_that_cannot_be_reordered_NEG(fault):
    x, filter = tensor(1, 3, 5, 6), tensor(4, 1, 1, 6, name="filter")
    mixed = shuffled(x, 6)
    outputs = {
        "output": [conv(mixed, 6, 4), mixed],
        "grouped": conv(mixed, 3, 4),
        "residual": conv(op.Add(mixed, x), 6, 4),
        "run-time filter": op.Conv2D(mixed, filter, weights(4), **WINDOW),
        "across rows": conv(rearranged(x, [1, 3, 10, 3], [0, 1, 3, 2], [1, 3, 5, 6]), 6, 4),
    }
    assert_declines(model([x, filter], outputs[fault]), "fold_transpose_into_weights")


def pixel_shuffle(x):
    return rearranged(x, [-1, 3, 5, 2, 2, 2], [0, 1, 4, 2, 5, 3], [-1, 6, 10, 2])


def test_pixel_shuffle():
    x = tensor("batch", 3, 5, 4)
    module = model(x, pixel_shuffle(op.PRelu(conv(x, 4, 8), weights(8))))
    assert_rewrites(module, "fuse_pixel_shuffle", Conv2D=1, PRelu=1, DepthToSpace=1)


def test_pixel_shuffle_in_the_kernels_order_needs_no_weights():
    x = tensor(1, 3, 5, 8)
    module = model(x, rearranged(x, [1, 3, 5, 2, 2, 2], [0, 1, 3, 2, 4, 5], [1, 6, 10, 2]))
    assert_rewrites(module, "fuse_pixel_shuffle", DepthToSpace=1)


def test_pixel_unshuffle():
    x = tensor(1, 6, 10, 3)
    deep = rearranged(x, [1, 3, 2, 5, 2, 3], [0, 1, 3, 5, 2, 4], [1, 3, 5, 12])
    assert_rewrites(model(x, conv(deep, 12, 4)), "fuse_pixel_shuffle", SpaceToDepth=1, Conv2D=1)


def test_pixel_shuffle_of_an_input_NEG():
    x = tensor(1, 3, 5, 8)
    assert_declines(model(x, pixel_shuffle(x)), "fuse_pixel_shuffle")


def test_blocks_beside_each_other_are_no_pixel_shuffle_NEG():
    x = tensor(1, 3, 5, 4)
    tiled = rearranged(conv(x, 4, 8), [1, 3, 5, 2, 2, 2], [0, 3, 1, 4, 2, 5], [1, 6, 10, 2])
    assert_declines(model(x, tiled), "fuse_pixel_shuffle")


def focus(phases):
    x = tensor(1, 6, 8, 3)
    ends, strides = [1, 6, 8, 3], [1, 2, 2, 1]
    parts = [op.StridedSlice(x, i32([0, *at, 0]), i32(ends), i32(strides)) for at in phases]
    return model(x, conv(op.Concatenation(parts, axis=-1), 12, 4))


def test_strided_slices_become_space_to_depth():
    module = focus([(1, 0), (0, 0), (1, 1), (0, 1)])
    assert_rewrites(module, "fuse_space_to_depth", SpaceToDepth=1, Conv2D=1)


def test_a_phase_taken_twice_NEG():
    assert_declines(focus([(0, 0), (1, 0), (1, 0), (1, 1)]), "fuse_space_to_depth")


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


def test_a_shuffled_output_NEG():
    assert_declines(model(*shuffle_stage(1, 16)), "remove_channel_shuffle")


def between_reshapes(perm):
    x = tensor(120)
    return model(x, rearranged(x, [2, 1, 3, 4, 5], perm, [-1]))


def test_remove_unnecessary_transpose():
    module = assert_rewrites(between_reshapes([3, 4, 1, 0, 2]), "remove_unnecessary_transpose")
    assert [node.type.shape for node in module.main.operators()] == [(6, 20), (20, 6), (120,)]


def test_remove_unnecessary_transpose_NEG():
    x = tensor(24)
    module = model(x, rearranged(x, [2, 3, 4], [2, 1, 0], [-1]))
    assert_declines(module, "remove_unnecessary_transpose")
