"""Small layers to fuse things into. Every axis has size 4, so that sizes tell nothing."""

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Const, Padding, i32
from tests.support import tensor, weights


def f32(values):
    return Const(np.array(values, np.float32))


def positive(*shape, seed=0):
    return Const(np.abs(weights(*shape, seed=seed).array) + np.float32(0.1))


def image(*shape, **fields):
    return tensor(*(shape or (1, 4, 4, 4)), **fields)


def conv(x, taps=3, seed=0, **options):
    return op.Conv2D(x, weights(4, taps, taps, 4, seed=seed), weights(4, seed=seed + 9), **options)


def depthwise(x, taps=3, **options):
    return op.DepthwiseConv2D(x, weights(1, taps, taps, 4), weights(4, seed=9), **options)


def grouped(x, **options):
    return op.Conv2D(x, weights(4, 3, 3, 2), weights(4, seed=9), **options)


def transposed(x, **options):
    options = {"stride_h": 2, "stride_w": 2, **options, "padding": Padding.SAME}
    return op.TransposeConv(i32([1, 8, 8, 4]), weights(4, 3, 3, 4), x, **options)


def volume(x, **options):
    return op.Conv3D(x, weights(2, 2, 2, 4, 4), weights(4, seed=9), **options)


def dense(x, units=4, depth=4, seed=0, padding=None, **options):
    options = {"keep_num_dims": True, **options}
    return op.FullyConnected(
        x, weights(units, depth, seed=seed), weights(units, seed=seed + 9), **options
    )


def operand_for(layer):
    return image(1, 4, 4, 4, 4) if layer is volume else image()


LAYERS = [conv, depthwise, grouped, transposed, volume, dense]
