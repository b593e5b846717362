"""Random convolutional networks, and running them on tflite-micro."""

from importlib.util import find_spec

import numpy as np
import pytest

from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.shape_infer import typed
from tests.runtimes import on_micro
from tests.support import model, random_inputs, run, tensor, to_bytes

HAS_MICRO = bool(find_spec("tflite_micro"))
needs_micro = pytest.mark.skipif(not HAS_MICRO, reason="needs tflite-micro")


def answers(module, arena=16 << 20):
    """On tflite-micro, in an arena of that size; on LiteRT where it is not installed."""
    inputs = random_inputs(module, 1)
    if not HAS_MICRO:
        return run(module, inputs)
    return on_micro(to_bytes(module), inputs, arena).outputs


def assert_identical(actual, expected):
    assert [(a.shape, a.tobytes()) for a in actual] == [(e.shape, e.tobytes()) for e in expected]


class Layers:
    """Makes layers whose results neither saturate nor vanish."""

    def __init__(self, seed=0, dtype="i8"):
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def image(self, *shape):
        scale = None if self.dtype == "f32" else 0.03
        return tensor(*shape, dtype=self.dtype, scale=scale, zero_point=self.zero_point())

    def zero_point(self):
        return int(self.rng.integers(-20, 20)) if self.dtype == "i8" else 0

    def type(self):
        scales = None if self.dtype == "f32" else Quantization(0.03, self.zero_point())
        return Type(self.dtype, None, scales)

    def parameters(self, shape, axis):
        count, taps = shape[axis], np.prod(shape) // shape[axis]
        values, bias = self.rng.integers(-127, 128, shape), self.rng.integers(-999, 999, count)
        scales = self.rng.uniform(0.5, 1, count) / 70 / np.sqrt(taps)
        if self.dtype == "f32":
            return Const((values * scales[0]).astype("f4")), Const((bias / 999).astype("f4"))
        sums = Type("i32" if self.dtype == "i8" else "i64", None, Quantization(scales * 0.03))
        return Const(values, type=Type("i8", None, Quantization(scales, 0, axis))), Const(
            bias, type=sums
        )

    def conv(self, x, count, kernel=(1, 1), **options):
        parameters = self.parameters((count, *kernel, x.type.shape[3]), 0)
        return typed(op.Conv2D(x, *parameters, type=self.type(), **options))

    def depthwise(self, x, kernel=(3, 3), multiplier=1, **options):
        parameters = self.parameters((1, *kernel, x.type.shape[3] * multiplier), 3)
        options.update(depth_multiplier=multiplier, type=self.type())
        return typed(op.DepthwiseConv2D(x, *parameters, **options))

    def block(self, x, wide, narrow, **options):
        relu = {"fused_activation_function": Act.RELU6}
        return self.conv(self.depthwise(self.conv(x, wide, **relu), **relu, **options), narrow)

    def window(self, x, dilates=True):
        """A kernel and options that leave at least one place."""
        kernel = (self.pick(1, 2, 3, 3, 4, 5), self.pick(1, 2, 3))
        options = {"stride_h": self.pick(1, 1, 2, 3), "stride_w": self.pick(1, 1, 2)}
        gaps = (self.pick(1, 1, 2, 3), self.pick(1, 2)) if dilates else (1, 1)
        if dilates:
            options.update(dilation_h_factor=gaps[0], dilation_w_factor=gaps[1])
        sides = zip(kernel, gaps, x.type.shape[1:3], strict=True)
        fits = all((taps - 1) * gap < size for taps, gap, size in sides)
        options["padding"] = self.pick(Padding.SAME, Padding.VALID) if fits else Padding.SAME
        return kernel, options

    def channelwise(self, x):
        match self.pick("depthwise", "depthwise", "pool", "pad", "gate", "scale"):
            case "depthwise":
                kernel, options = self.window(x)
                return self.depthwise(x, kernel, **options)
            case "pool":
                (height, width), options = self.window(x, dilates=False)
                pool = self.pick(op.MaxPool2D, op.AveragePool2D)
                return typed(pool(x, filter_height=height, filter_width=width, **options))
            case "pad":
                sides = self.rng.integers(0, 3, (2, 2)).tolist()
                return typed(op.Pad(x, i32([[0, 0], *sides, [0, 0]])))
            case "gate":
                return typed(op.Add(x, op.Relu(x), type=self.type()))
        values = self.rng.integers(-40, 40, x.type.shape[3])
        return typed(op.Mul(x, Const(values, type=self.type()), type=self.type()))

    def rowwise(self, x):
        count = x.type.shape[3]
        match self.pick("conv", "conv", "keep", "keep", "residual", "branches", "resize", "double"):
            case "conv":
                kernel, options = self.window(x)
                return self.conv(x, self.pick(3, 4, 16), kernel, **options)
            case "residual":
                return typed(op.Add(x, self.block(x, 16, count), type=self.type()))
            case "branches":
                left = self.conv(x, 4, (3, 3))
                right = typed(self.conv(x, 4, (5, 1)).with_fields(type=left.type))
                return typed(op.Concatenation([left, right], axis=3))
            case "resize" if x.type.shape[1] > 1:
                size = i32([2 * x.type.shape[1], x.type.shape[2] + 1])
                centred = self.pick(False, True)
                return typed(op.ResizeNearestNeighbor(x, size, half_pixel_centers=centred))
            case "double" if count < 16:
                return self.depthwise(x, multiplier=2)
        return self.channelwise(x)


def random_network(seed, channelwise=False):
    layers = Layers(seed, ("i8", "i8", "f32", "i16")[seed % 4])
    height, width = layers.pick((1, 37), (13, 8), (16, 16), (23, 7), (31, 4), (32, 5))
    x = y = layers.image(layers.pick(1, 1, None, 2), height, width, layers.pick(1, 3, 4, 16))
    if channelwise:
        y = layers.conv(x, layers.pick(5, 16, 22))
    for _ in range(layers.pick(1, 2, 3, 4)):
        y = layers.channelwise(y) if channelwise else layers.rowwise(y)
    return model(x, y, "tflite")


def mobile_network():
    layers = Layers()
    x = layers.image(1, 48, 48, 3)
    y = layers.conv(x, 8, (3, 3), stride_h=2, stride_w=2)
    y = layers.block(y, 64, 16, stride_h=2, stride_w=2)
    y = typed(op.Add(y, layers.block(y, 48, 16), type=layers.type()))
    return model(x, layers.block(y, 48, 24, stride_h=2, stride_w=2), "tflite")
