"""Rewrites that keep the operators' meaning and change their form, for speed."""

import numpy as np
import pytest

from circleopt import nodes as op
from circleopt.nodes import Act, Padding, i32
from tests.passes.fuse.layers import dense, half
from tests.support import (
    assert_declines,
    assert_rewrites,
    assert_same_values,
    model,
    random_inputs,
    run,
    tensor,
    weights,
)

RELU, VALID = {"fused_activation_function": Act.RELU}, {"padding": Padding.VALID}
IMAGE = 1, 20, 24, 32


def full(x, outputs, height=3, width=3, inputs=32, **options):
    return op.Conv2D(x, weights(outputs, height, width, inputs), weights(outputs), **options)


def wide(x, height=7, width=7, **options):
    return op.DepthwiseConv2D(x, weights(1, height, width, 32), weights(32), **options)


def spread(x, taps, sizes, stride=2, **options):
    shape, filter = i32([1, *sizes, 5]), weights(5, *taps, 32)
    return op.TransposeConv(
        shape, filter, x, weights(5), stride_h=stride, stride_w=stride, **options
    )


def column(x):
    return op.Reshape(x, i32([1, -1, 1, 32]))


def doubled(x, cls=op.ResizeNearestNeighbor, **options):
    return cls(x, i32([40, 48]), **options)


def mirrored(x):
    for axis, size in ((2, 48), (1, 40)):
        x = op.Gather(x, i32(np.pad(np.arange(size), 1, "reflect")), axis=axis)
    return x


NARROW, WIDE, GROUPED = (
    "split_narrow_convolution",
    "split_wide_depthwise",
    "split_grouped_convolution",
)
SUBPIXEL, UPSAMPLED = "replace_transpose_conv_with_subpixel", "fuse_upsampling_with_conv"

TURN = ["turn_column_image", "remove_redundant_reshape", "remove_unnecessary_reshape"]

REWRITES = [
    (NARROW, lambda x: full(x, 3, 4, 5, **RELU), 3),
    (NARROW, lambda x: full(x, 2, dilation_h_factor=2, dilation_w_factor=3, **VALID), 3),
    (NARROW, lambda x: full(x, 1, dilation_w_factor=2), 3),
    (TURN, lambda x: wide(column(x), 6, 1, stride_h=2, **RELU), 3),
    (TURN, lambda x: full(wide(column(x), 5, 1, dilation_h_factor=2), 8, 3, 1), 4),
    (WIDE, lambda x: wide(x, **RELU), 5),
    (WIDE, lambda x: wide(x, 1, 31, dilation_w_factor=2), 3),
    (WIDE, lambda x: wide(x, 4, 7), 3),
    (GROUPED, lambda x: full(x, 32, inputs=1, stride_h=2, **RELU), 1),
    (GROUPED, lambda x: full(x, 12, inputs=8, **RELU), 6),
    (SUBPIXEL, lambda x: spread(x, (2, 2), (40, 48), **RELU), 2),
    (SUBPIXEL, lambda x: spread(x, (4, 6), (40, 47)), 4),
    (SUBPIXEL, lambda x: spread(x, (4, 2), (42, 49), **VALID), 4),
    (SUBPIXEL, lambda x: spread(x, (9, 3), (60, 72), 3), 3),
    (UPSAMPLED, lambda x: full(doubled(x, half_pixel_centers=True), 4, **RELU), 4),
    (UPSAMPLED, lambda x: full(mirrored(doubled(x)), 4, **VALID), 5),
    ("merge_stacked_layers", lambda x: full(full(x, 16, stride_h=2), 8, 1, 1, 16, **RELU), 1),
    ("merge_stacked_layers", lambda x: dense(dense(x, 64, 32), 8, 64), 1),
]


@pytest.mark.parametrize(("name", "build", "left"), REWRITES)
def test_cheaper_form(name, build, left):
    x = tensor(*IMAGE)
    module = model(x, build(x))
    feed = random_inputs(module)
    expected = run(module, feed)
    assert len(assert_rewrites(module, name).main.operators()) == left
    assert_same_values(run(module, feed, xnnpack=True), expected)


STAYS = [
    (NARROW, lambda x: full(x, 8)),
    (NARROW, lambda x: full(x, 3, 5, 4)),
    ("turn_column_image", lambda x: wide(x, 7, 1)),
    (NARROW, lambda x: full(x, 3, stride_w=2)),
    (NARROW, lambda x: full(x, 2, 5, 5, 16)),
    (WIDE, lambda x: wide(x, 5, 5)),
    (WIDE, lambda x: wide(x, 6, 6)),
    (WIDE, lambda x: wide(x, stride_h=2)),
    (WIDE, lambda x: wide(x, **VALID)),
    (GROUPED, lambda x: full(x, 32, inputs=2)),
    (GROUPED, lambda x: full(x, 32)),
    (SUBPIXEL, lambda x: spread(x, (3, 3), (40, 48))),
    (UPSAMPLED, lambda x: full(doubled(x, align_corners=True), 4)),
    (UPSAMPLED, lambda x: full(doubled(x, op.ResizeBilinear), 4)),
    (UPSAMPLED, lambda x: full(doubled(x), 4, **VALID)),
    (UPSAMPLED, lambda x: full(doubled(x), 4, stride_h=2)),
    ("merge_stacked_layers", lambda x: dense(dense(x, 4, 32), 32, 4)),
    ("merge_stacked_layers", lambda x: dense(dense(x, 64, 32, **RELU), 8, 64)),
    ("merge_stacked_layers", lambda x: full(full(x, 32, 1, 1), 8)),
]


@pytest.mark.parametrize(("name", "build"), STAYS)
def test_cheaper_form_NEG(name, build):
    x = tensor(*IMAGE)
    assert_declines(model(x, build(x)), name)


def test_half_weights_stay_half():
    x = tensor(*IMAGE)
    y = op.DepthwiseConv2D(x, half(weights(1, 7, 7, 32)), half(weights(32)))
    y = op.Conv2D(y, half(weights(2, 3, 3, 32)), weights(2))
    module = assert_rewrites(model(x, y), [WIDE, NARROW])
    filters = [n.filter for n in module.main.operators() if hasattr(n, "filter")]
    assert [isinstance(each, op.Dequantize) for each in filters] == [True] * 4 + [False]
