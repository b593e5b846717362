"""Products, siblings, and circle2circle's affine flags."""

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import Act, Const, i32
from tests.passes.fuse.layers import (
    conv,
    dense,
    depthwise,
    f32,
    grouped,
    half,
    image,
    int8,
    positive,
    transposed,
)
from tests.support import assert_declines, assert_rewrites, model, tensor, weights

RELU = {"fused_activation_function": Act.RELU}


def to(x, *shape):
    return op.Reshape(x, i32(shape))


def norm(x, scale=None, **options):
    return op.Add(weights(4, seed=1), op.Mul(scale or weights(4), x), **options)


def rms(x):
    return op.RmsNorm(x, f32([1]), epsilon=1e-5)


def flat(x, **options):
    return dense(x, keep_num_dims=False, **options)


def computed(x):
    return op.Transpose(to(x, 4, 16), i32([1, 0]))


REWRITES = [
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(x, weights(1, 4, 4)), 1),
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(x, weights(4, 4), adj_y=True), 1),
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(x, half(weights(1, 4, 3))), 2),
    ("fuse_reshape_with_fully_connected", lambda x: to(flat(to(x, 16, 4)), 1, 4, 4, 4), 1),
    ("fuse_reshape_with_fully_connected", lambda x: to(flat(x), 1, 4, 4, 4), 1),
    ("fuse_reshape_with_fully_connected", lambda x: dense(to(x, 1, 64), depth=64), 1),
    ("replace_non_const_fc_with_batch_matmul", lambda x: op.FullyConnected(x, computed(x)), 3),
    (
        "replace_non_const_fc_with_batch_matmul",
        lambda x: op.FullyConnected(x, to(x, 16, 4), weights(16), keep_num_dims=True, **RELU),
        3,
    ),
    ("merge_added_layers", lambda x: op.Add(conv(x), conv(x, seed=1), **RELU), 1),
    ("fuse_horizontal_fc_layers", lambda x: op.Add(dense(x), dense(x, seed=1)), 1),
    (
        "merge_concatenated_layers",
        lambda x: op.Concatenation([x, dense(x), dense(x, 3)], axis=3),
        2,
    ),
    (
        "merge_concatenated_layers",
        lambda x: op.Concatenation([conv(x), conv(x, seed=1)], axis=-1),
        1,
    ),
    ("merge_sibling_layers", lambda x: [dense(x, units) for units in (2, 3, 5)], 2),
    ("fuse_batchnorm_with_conv", lambda x: norm(conv(x), **RELU), 1),
    ("fuse_batchnorm_with_dwconv", lambda x: norm(depthwise(x)), 1),
    ("fuse_batchnorm_with_tconv", lambda x: norm(transposed(x)), 1),
    ("fuse_add_with_conv", lambda x: op.Add(weights(4), conv(x)), 1),
    ("fuse_add_with_fully_connected", lambda x: op.Add(dense(x), weights(4)), 1),
    ("fuse_add_with_tconv", lambda x: op.Add(transposed(x), weights(4)), 1),
    ("fuse_mul_with_conv", lambda x: norm(conv(x)), 2),
    ("fuse_mul_with_fullyconnected", lambda x: norm(dense(x)), 2),
    ("fuse_mul_with_rmsnorm", lambda x: norm(rms(x)), 2),
    ("fuse_add_to_fullyconnected_bias", lambda x: dense(norm(x)), 2),
    ("fuse_mul_to_fullyconnected_weights", lambda x: dense(op.Mul(weights(4), x)), 1),
    ("fuse_preactivation_batchnorm", lambda x: conv(norm(x, positive(4), **RELU)), 2),
    ("fuse_preactivation_batchnorm", lambda x: conv(op.Relu(norm(x, positive(4)))), 3),
    ("replace_cw_mul_add_with_depthwise_conv", lambda x: norm(x, **RELU), 1),
]


@pytest.mark.parametrize(("name", "build", "left"), REWRITES)
def test_layers(name, build, left):
    x = image()
    assert len(assert_rewrites(model(x, build(x)), name).main.operators()) == left


STAYS = [
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(x, weights(4, 4, 4))),
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(x, weights(4, 4), adj_x=True)),
    ("replace_batch_matmul_with_fc", lambda x: op.BatchMatMul(to(x, 16, 4), weights(1, 4, 4))),
    ("fuse_reshape_with_fully_connected", lambda x: to(flat(to(x, 2, 8, 4)), 8, 2, 4)),
    ("fuse_reshape_with_fully_connected", lambda x: to(dense(x), 8, 8)),
    ("replace_non_const_fc_with_batch_matmul", lambda x: op.FullyConnected(x, half(weights(4, 4)))),
    ("merge_added_layers", lambda x: op.Add(conv(x, **RELU), conv(x, seed=1, **RELU))),
    ("merge_added_layers", lambda x: op.Add(conv(x), conv(x, dilation_h_factor=2))),
    ("merge_added_layers", lambda x: op.Add(dense(x), dense(x, 1))),
    ("fuse_horizontal_fc_layers", lambda x: op.Add(conv(x), conv(x, seed=1))),
    ("merge_concatenated_layers", lambda x: op.Concatenation([dense(x), dense(x, seed=1)], axis=2)),
    ("merge_concatenated_layers", lambda x: op.Concatenation([grouped(x), grouped(x)], axis=3)),
    ("merge_sibling_layers", lambda x: [dense(x), dense(x, **RELU)]),
    ("fuse_batchnorm_with_conv", lambda x: norm(depthwise(x))),
    ("fuse_batchnorm_with_dwconv", lambda x: norm(depthwise(x, **RELU))),
    ("fuse_batchnorm_with_tconv", lambda x: op.Add(transposed(x), weights(4))),
    ("fuse_add_with_conv", lambda x: norm(conv(x))),
    ("fuse_add_with_fully_connected", lambda x: op.Add(dense(x), weights(4, 1))),
    ("fuse_add_with_tconv", lambda x: op.Add(conv(x), weights(4))),
    ("fuse_mul_with_conv", lambda x: norm(dense(x))),
    ("fuse_mul_with_fullyconnected", lambda x: op.Mul(dense(x, **RELU), f32(-1))),
    ("fuse_mul_with_rmsnorm", lambda x: op.Mul(rms(x), weights(4, 1))),
    ("fuse_add_to_fullyconnected_bias", lambda x: dense(norm(x, **RELU))),
    ("fuse_mul_to_fullyconnected_weights", lambda x: dense(norm(x))),
    ("fuse_preactivation_batchnorm", lambda x: conv(norm(x, f32([1, -1, 2, 3]), **RELU))),
    ("replace_cw_mul_add_with_depthwise_conv", lambda x: norm(x, weights(4, 1))),
    ("make_batchnorm_gamma_positive", lambda x: norm(x, f32([1, -1, 2, 3]))),
]


@pytest.mark.parametrize(("name", "build"), STAYS)
def test_layers_NEG(name, build):
    x = image()
    assert_declines(model(x, build(x)), name)


def test_negative_gamma_becomes_tiny():
    x = image()
    module = model(x, norm(x, f32([1, -1, 0, 3]), **RELU))
    assert circleopt.optimize(module, ["make_batchnorm_gamma_positive"]).changed
    np.testing.assert_array_equal(module.main.outputs[0].x.x.y.array, np.float32([1, 1e-10, 0, 3]))


def test_quantized_layer_keeps_dynamic_leading_axes():
    x = tensor(None, 3, 4, dtype="i8", scale=0.1)
    taps = Const(np.arange(20).reshape(5, 4) - 9, type=int8(0.02))
    y = to(op.FullyConnected(to(x, -1, 4), taps, type=int8(0.1, 3)), -1, 3, 5)
    assert_rewrites(model(x, y), "fuse_reshape_with_fully_connected", FullyConnected=1)
