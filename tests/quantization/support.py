"""Small models to quantize, and their error as an independent run on LiteRT finds it."""

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from tests.support import model, run_all, tensor, to_bytes, weights


def const(values):
    return Const(np.asarray(values, np.float32))


def dense(x, outputs, inputs, seed=0, **options):
    matrix = const(weights(outputs, inputs, seed=seed).array / inputs**0.5)
    return op.FullyConnected(x, matrix, weights(outputs, seed=seed), keep_num_dims=True, **options)


def conv(x, filter, bias=None, cls=op.Conv2D, **options):
    channels = filter.shape[3 if cls is op.DepthwiseConv2D else 0]
    bias = np.zeros(channels) if bias is None else bias
    options = {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1, **options}
    if cls is op.DepthwiseConv2D:
        options.setdefault("depth_multiplier", 1)
    return cls(x, const(filter), const(bias), **options)


def perceptron():
    x = tensor(4, 64)
    hidden = dense(x, 128, 64, fused_activation_function=Act.RELU)
    return model(x, dense(hidden, 64, 128).with_fields(name="y"), "tflite")


def convnet(spread=1.0, activation=Act.RELU):
    """Its inner channels differ in size by up to `spread`, and later weights make up for that."""
    sizes = np.geomspace(1, 1 / spread, 16)
    x = tensor(1, 8, 8, 3)
    first = weights(16, 3, 3, 3).array * 0.2 * sizes[:, None, None, None]
    y = conv(x, first, fused_activation_function=activation)
    y = conv(
        y,
        weights(1, 3, 3, 16).array * 0.3,
        cls=op.DepthwiseConv2D,
        fused_activation_function=activation,
    )
    y = conv(y, weights(16, 1, 1, 16).array * 0.3 / sizes, stride_h=2, stride_w=2)
    y = op.Reshape(op.Tanh(y), i32([1, 256]))
    return model(x, dense(y, 10, 256).with_fields(name="y"), "tflite")


def samples(module, count=12, seed=0):
    random = np.random.default_rng(seed)
    shapes = {x.name: x.type.static_shape for x in module.main.inputs}
    return [
        {name: random.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def error_between(before, after, data):
    """Of the worst output, on the built-in kernels or on XNNPACK."""
    feeds = [list(sample.values()) for sample in data]
    runs = [(before, False), (after, False), (after, True)]
    files = [(to_bytes(module, "tflite"), xnnpack) for module, xnnpack in runs]
    expected, *others = (
        [np.concatenate([np.ravel(y) for y in output]) for output in zip(*answers, strict=True)]
        for answers in (
            run_all([(file, feed, xnnpack) for feed in feeds]) for file, xnnpack in files
        )
    )
    return max(
        np.linalg.norm(got - want) / np.linalg.norm(want)
        for actual in others
        for got, want in zip(actual, expected, strict=True)
    )


def quantized(module, mode, data=None, **options):
    """A quantized copy, and its summary."""
    copy = module.copy()
    summary = circleopt.quantize(copy, mode, data=data, **options)
    assert circleopt.check(copy).ok
    return copy, summary


def operators(module, *classes):
    return [n for graph in module.graphs for n in graph.operators() if isinstance(n, classes)]


def float_operators(module):
    """Those that compute or move floats, by name."""
    found = [n for n in operators(module, op.Node) if not isinstance(n, op.Dequantize | op.Calling)]
    return [n.code for n in found if n.results[0].type.dtype == "f32"]
