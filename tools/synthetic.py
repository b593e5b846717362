"""Models of any size, for measuring the optimizer itself."""

import numpy as np

from circleopt import Graph, Module, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32

_WINDOW = {"stride_w": 1, "stride_h": 1, "padding": op.Padding.SAME}


def _conv(x, filter, bias):
    """A convolution of an NCHW tensor, as converters write it."""
    inner = op.Conv2D(op.Transpose(x, i32([0, 2, 3, 1])), filter, bias, **_WINDOW)
    return op.Transpose(inner, i32([0, 3, 1, 2]))


def residual_network(ops, channels=8):
    """A residual NCHW network of about `ops` operators, with batch norms and ReLUs unfused."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return Const(rng.standard_normal(shape, np.float32) * np.float32(0.1))

    def layer(x):
        product = _conv(x, weights(channels, 3, 3, channels), weights(channels))
        return op.Add(op.Mul(product, weights(channels, 1, 1)), weights(channels, 1, 1))

    end = image = op.Input(name="image", type=Type("f32", [1, channels, 8, 8]))
    for _ in range(ops // 13):
        end = op.Relu(op.Add(end, layer(op.Relu(layer(end)))))
    return Module(Graph([image], [end]), format="tflite")


def heavy_network(size, channels=2048):
    """NCHW convolutions with `size` bytes of weights in all, which are never all in memory."""
    type = Type("f32", [channels, 1, 1, channels])
    base = np.random.default_rng(0).standard_normal(type.shape, np.float32) / channels**0.5
    end = image = op.Input(name="image", type=Type("f32", [1, channels, 2, 2]))
    for index in range(size // type.byte_count()):
        filter = Const.computed(type, lambda index=index: np.roll(base, index))
        end = op.Tanh(_conv(end, filter, Const(np.zeros(channels, np.float32))))
    return Module(Graph([image], [end]), format="tflite")
