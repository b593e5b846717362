from functools import partial
from itertools import product

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import Padding, i32
from tests.passes.fuse.layers import conv, depthwise, f32, image, int8, int8_conv, volume
from tests.support import assert_declines, assert_rewrites, model, run, tensor, weights

VALID = {"padding": Padding.VALID}


def pad(x, rows=(1, 1), columns=(1, 1), value=None):
    margins = i32([[0, 0], rows, columns, [0, 0]])
    return op.Pad(x, margins) if value is None else op.PadV2(x, margins, f32(value))


def column_filter(x, taps, **options):
    return op.Conv2D(x, weights(4, taps, 1, 4), weights(4), **options)


def test_pad_goes_exactly_where_same_padding_gives_the_same():
    for size, taps, stride, before, after in product((5, 6), (2, 3), (1, 2), (0, 1), (0, 1, 2)):
        x, y = image(1, size, 1, 4), image(1, size, 1, 4)
        layer = partial(column_filter, taps=taps, stride_h=stride)
        padded = model(x, layer(pad(x, (before, after), (0, 0)), **VALID))
        feed = [weights(1, size, 1, 4).array]
        (want,), (same,) = run(padded, feed), run(model(y, layer(y)), feed)
        equal = want.shape == same.shape and np.allclose(want, same, atol=1e-4)
        assert circleopt.optimize(padded, ["fuse_pad"]).changed == equal


@pytest.mark.parametrize("layer", [conv, depthwise])
def test_pad_of_a_dynamic_image(layer):
    x = image(1, None, None, 4)
    y = layer(pad(x, (2, 2)), dilation_h_factor=2, **VALID)
    assert len(assert_rewrites(model(x, y), "fuse_pad").main.operators()) == 1


def test_pad_of_a_volume():
    x = image(1, 3, 3, 3, 4)
    y = volume(op.Pad(x, i32([[0, 0], [0, 1], [0, 1], [0, 1], [0, 0]])), **VALID)
    assert_rewrites(model(x, y), "fuse_pad", Conv3D=1)


def test_pad_of_a_sequence():
    x = tensor(1, 6, 4)
    line = op.ExpandDims(op.Pad(x, i32([[0, 0], [1, 1], [0, 0]])), i32(1))
    y = op.Conv2D(line, weights(4, 1, 3, 4), weights(4), **VALID)
    assert_rewrites(model(x, y), "fuse_pad", Reshape=1, Conv2D=1)


def test_quantized_pad():
    x = image(dtype="i8", scale=0.1, zero_point=-5)
    assert_rewrites(model(x, int8_conv(pad(x), int8(0.2), **VALID)), "fuse_pad", Conv2D=1)


def pool(x, cls=op.MaxPool2D):
    return cls(x, filter_height=3, filter_width=3, **VALID)


def test_pad_that_no_maximum_picks():
    x = image()
    y = [pool(pad(x, value=-np.inf)), pool(pad(op.Relu(x)))]
    assert_rewrites(model(x, y), "fuse_pad", MaxPool2D=2, Relu=1)


STAYS = {
    "maximum": lambda x: pool(pad(x)),
    "average": lambda x: pool(pad(op.Relu(x)), op.AveragePool2D),
    "other value": lambda x: conv(pad(x, value=1), **VALID),
    "padded twice": lambda x: conv(pad(x)),
    "batch": lambda x: conv(op.Pad(x, i32([[1, 0], [1, 1], [1, 1], [0, 0]])), **VALID),
}


@pytest.mark.parametrize("case", STAYS)
def test_pad_stays_NEG(case):
    x = image()
    assert_declines(model(x, STAYS[case](x)), "fuse_pad")


def test_pad_before_a_stride_on_an_unknown_size_NEG():
    x = image(1, None, 4, 4)
    assert not circleopt.optimize(model(x, conv(pad(x), stride_h=2, **VALID)), ["fuse_pad"]).passes


def atrous(x, layer, pads, crops, block=(2, 2), back=None):
    y = layer(op.SpaceToBatchNd(x, i32(block), i32(pads)))
    return op.BatchToSpaceNd(y, i32(back or block), i32(crops))


@pytest.mark.parametrize("layer", [conv, depthwise])
def test_dilation(layer):
    x = image(1, 7, 6, 4)
    y = atrous(x, lambda x: layer(x, **VALID), [[2, 3], [3, 3]], [[0, 1], [0, 0]], (2, 3))
    module = assert_rewrites(model(x, y), ["fuse_dilation", "fuse_pad"])
    assert len(module.main.operators()) == 1


def test_quantized_dilation():
    x = image(1, 6, 6, 4, dtype="i8", scale=0.1, zero_point=7)
    y = atrous(x, lambda x: int8_conv(x, int8(0.2), **VALID), [[2, 0], [2, 2]], [[0, 0], [0, 0]])
    assert_rewrites(model(x, y), "fuse_dilation", Pad=1, Conv2D=1)


def test_dilation_of_a_sequence():
    def layer(x):
        y = op.Conv2D(op.ExpandDims(x, i32(1)), weights(4, 1, 3, 4), weights(4), **VALID)
        return op.Squeeze(y, squeeze_dims=[1])

    x = tensor(1, 9, 4)
    y = atrous(x, layer, [[2, 3]], [[0, 1]], (2,))
    assert_rewrites(model(x, y), ["fuse_dilation", "fuse_pad"], Reshape=2, Conv2D=1)


@pytest.mark.parametrize(
    ("options", "crops", "back"),
    [({}, 0, None), ({"stride_h": 2, **VALID}, 0, None), (VALID, 1, None), (VALID, 0, (4, 1))],
)
def test_dilation_NEG(options, crops, back):
    x = image(1, 12, 12, 4)
    y = atrous(x, lambda x: conv(x, **options), [[0, 0]] * 2, [[crops, 0], [0, 0]], back=back)
    assert_declines(model(x, y), "fuse_dilation")


def cropped(x, taps, begin, size):
    whole = 6 + taps
    y = op.TransposeConv(
        i32([1, whole, whole, 4]), weights(4, taps, taps, 4), x, weights(4),
        stride_h=2, stride_w=2, **VALID,
    )  # fmt: skip
    return op.Slice(y, i32([0, begin, begin, 0]), i32([1, size, size, 4]))


@pytest.mark.parametrize(("taps", "begin", "size"), [(4, 1, 8), (3, 0, 8), (3, 1, 7)])
def test_crop_of_a_transposed_convolution(taps, begin, size):
    x = image()
    y = cropped(x, taps, begin, size)
    assert_rewrites(model(x, y), "fuse_slice_with_tconv", TransposeConv=1)


@pytest.mark.parametrize(("taps", "begin", "size"), [(3, 1, 8), (4, 2, 6), (4, 0, 8)])
def test_crop_that_padding_cannot_do_NEG(taps, begin, size):
    x = image()
    assert_declines(model(x, cropped(x, taps, begin, size)), "fuse_slice_with_tconv")
