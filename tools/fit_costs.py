"""Measure a target's prices on this machine: `python -m tools.fit_costs litert-cpu`.

Each probe is one operator. For each kernel, the prices are the non-negative least-squares fit of
the relative error. They are written to circleopt/targets/prices/.
"""

import argparse
import json
import time
from collections import defaultdict
from itertools import chain, combinations, product

import numpy as np

import circleopt
from circleopt import Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.files import serialize
from circleopt.nodes import Const, Input, i32
from circleopt.shape_infer import typed
from circleopt.targets import find_target
from tests.runtimes import seconds_on_onert
from tools.vela_cycles import vela_cycles

IMAGES = [
    (1, 4, 4, 8),
    (1, 14, 14, 96),
    (1, 28, 28, 24),
    (1, 56, 56, 32),
    (1, 64, 64, 4),
    (1, 7, 7, 160),
]
_TURNS = 8
THIN_IMAGES = [(1, 96, 96, 1), (1, 128, 128, 3), (1, 160, 256, 8)]


def floats(*shape):
    return Const(np.random.default_rng(0).standard_normal(shape).astype(np.float32))


def layers(x):
    _, height, width, depth = x.type.shape
    for outputs, taps in product((3, 32, 72), (1, 3)):
        yield op.Conv2D(x, floats(outputs, taps, taps, depth), floats(outputs))
    yield op.Conv2D(x, floats(depth, 3, 3, depth // 4), floats(depth))
    yield op.Conv2D(x, Input(name="w", type=Type("f32", (8, 3, 3, depth))), floats(8))
    for taps in (3, 5, 7):
        yield op.DepthwiseConv2D(x, floats(1, taps, taps, depth), floats(depth))
    for taps, turn in product((9, 19), (1, -1)):
        shape, window = (height * width // 4, 1)[::turn], (taps, 1)[::turn]
        line = Input(name="x", type=Type("f32", (1, *shape, depth)))
        yield op.DepthwiseConv2D(line, floats(1, *window, depth), floats(depth))
    for outputs, taps in product((3, 32), (2, 4)):
        size, filter = i32([1, 2 * height, 2 * width, outputs]), floats(outputs, taps, taps, depth)
        yield op.TransposeConv(size, filter, x, floats(outputs), stride_h=2, stride_w=2)
    for rows, outputs in product((1, height * 4), (10, 256)):
        rows = Input(name="x", type=Type("f32", (rows, 8 * depth)))
        yield op.FullyConnected(rows, floats(outputs, 8 * depth), floats(outputs))
    yield op.BatchMatMul(x, Input(name="y", type=x.type), adj_y=True)


def others(x):
    _, height, width, depth = shape = x.type.shape
    yield from (op.Add(x, floats(depth)), op.Mul(x, x), op.Relu(x), op.HardSwish(x))
    yield from (op.Logistic(x), op.Gelu(x), op.Softmax(x), op.LogSoftmax(x), op.Pow(x, Const(2.0)))
    yield from (op.L2Normalization(x), op.Relu0To1(x), op.Less(x, floats(depth)))
    yield from (op.Tanh(x), op.Rsqrt(x), op.Exp(x), op.LeakyRelu(x, alpha=0.1))
    yield op.Sub(x, Input(name="y", type=x.type.with_shape([1, height, width, 1])))
    yield from (op.Mean(x, i32(axes), keep_dims=True) for axes in ([1, 2], [3]))
    yield op.MaxPool2D(x, filter_height=3, filter_width=3, stride_h=2, stride_w=2)
    yield from (op.Transpose(x, i32(perm)) for perm in ([0, 3, 1, 2], [0, 2, 1, 3]))
    yield from (op.Reshape(x, i32([-1, depth])), op.Squeeze(x, squeeze_dims=[0]))
    yield op.DepthToSpace(x, block_size=2)
    margins = i32([[0, 0], [1, 1], [1, 1], [0, 0]])
    yield op.Pad(x, i32([[0, 0], [1, 1], [1, 1], [0, 1]]))
    yield from (op.PadV2(x, margins, Const(1.0)), op.MirrorPad(x, margins))
    yield op.ResizeNearestNeighbor(x, i32([2 * height, 2 * width]))
    yield from (op.BroadcastTo(x, i32([2, *shape[1:]])), op.Tile(x, i32([1, 1, 2, 1])))
    yield op.StridedSlice(x, i32([0] * 4), i32(shape), i32([1, 2, 2, 1]))
    for axis in (1, 2, 3):
        size = shape[axis]
        yield from (op.Concatenation([x] * count, axis=axis) for count in (2, 6))
        yield op.Slice(
            x, i32([0] * 4), i32(n // 2 if a == axis else n for a, n in enumerate(shape))
        )
        yield op.SplitV(x, i32([1, size - 1]), i32(axis), num_splits=2)
        yield op.Gather(x, i32(range(size)[::-1]), axis=axis)


def thin(x):
    """With few channels, it shows what each row costs."""
    _, height, width, depth = x.type.shape
    for taps in (4, 12):  # as sums of neighbouring pixels
        wide = Input(name="x", type=Type("f32", (1, height, width * taps, depth)))
        yield op.DepthwiseConv2D(wide, floats(1, 1, taps, depth), floats(depth), stride_w=taps)
    yield from (op.Conv2D(x, floats(outputs, 3, 3, depth), floats(outputs)) for outputs in (8, 32))
    yield from (op.Concatenation([x] * count, axis=3) for count in (2, 4, 8))
    yield op.Pad(x, i32([[0, 1], [0, 0], [2, 2], [0, 0]]))
    yield op.StridedSlice(x, i32([0] * 4), i32(x.type.shape), i32([1, 2, 2, 1]))
    yield op.Transpose(x, i32([0, 2, 1, 3]))


def in_int8(layer):
    def quantized(x, dtype, scale):
        type = Type(dtype, x.type.shape, Quantization(scale))
        return Const(x.array * 20, type=type) if isinstance(x, Const) else x.with_fields(type=type)

    weights = layer.operand_names[1]
    return layer.with_fields(
        x=quantized(layer.x, "i8", 0.1),
        bias=quantized(layer.bias, "i32", 0.01),
        type=Type("i8", None, Quantization(1.0)),
        **{weights: quantized(getattr(layer, weights), "i8", 0.1)},
    )


def probes():
    """Operators, each on inputs and constants of its own."""
    for shape, family in [*product(IMAGES, (layers, others)), *product(THIN_IMAGES, [thin])]:
        for node in family(Input(name="x", type=Type("f32", shape))):
            yield typed(node)
            if hasattr(node, "bias") and isinstance(node.operands[1], Const):
                yield typed(in_int8(node))


def circle_probes():
    for shape in IMAGES:
        x, gain = Input(name="x", type=Type("f32", shape)), floats(shape[3])
        yield typed(op.RmsNorm(x, gain, epsilon=1e-5))
        yield typed(op.InstanceNorm(x, gain, floats(shape[3]), epsilon=1e-5))


def module_of(node, format="tflite"):
    fresh = {x: x.with_fields(name=f"in{i}") for i, x in enumerate(node.operands) if x}
    copy = typed(node.with_operands([fresh.get(x) for x in node.operands]))
    inputs = [x for x in fresh.values() if isinstance(x, Input)]
    return Module(Graph(inputs, copy.results), format=format)


def on_litert(module):
    """A function that runs the module once."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=b"".join(serialize(module, "tflite")), num_threads=1)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], np.ones(port["shape"], port["dtype"]))
    return interpreter.invoke


def nanoseconds(run, rounds=3):
    """The least CPU time: all noise adds to it."""

    def timed(count):
        start = time.thread_time_ns()
        for _ in range(count):
            run()
        return (time.thread_time_ns() - start) / count

    run()
    count = max(1, int(500_000 / timed(1)))
    return min(timed(count) for _ in range(rounds))


def litert_times(target):
    def chain_of(body):
        return on_litert(circleopt.parse(f"def @main(%x: f32[1, 4]) {{ {body} }}"))

    runs = [chain_of("%x"), chain_of("abs(%x)")] + [on_litert(module_of(n)) for n in probes()]
    # In turns, so that a busy spell of the machine spoils no probe for good.
    empty, one, *times = np.min([[*map(nanoseconds, runs)] for _ in range(_TURNS)], axis=0)
    partition = one - empty
    for node, took in zip(probes(), times, strict=True):
        # Alone, a delegated operator pays for a partition. In a model, one outside does.
        yield node, max(took - empty + (partition if target.faults(node) else -partition), took / 3)


def onert_times(target):
    def timed(module):
        inputs = [np.ones(x.type.shape, x.type.dtype.numpy) for x in module.main.inputs]
        return 1e9 * seconds_on_onert(b"".join(serialize(module, "circle")), inputs, repeats=20)

    one, many = (
        timed(circleopt.parse(f"def @main(%x: f32[1, 4]) {{ {'neg(' * n}%x{')' * n} }}"))
        for n in (1, 41)
    )
    operator = (many - one) / 40
    for node in chain(probes(), circle_probes()):
        if not node.type.quantization and not target.faults(node):
            took = timed(module_of(node, "circle"))
            yield node, max(took - one + operator, took / 2)


TIMERS = {
    "litert-cpu": litert_times,
    "onert": onert_times,
    "ethos-u55": vela_cycles,
    "ethos-u85": vela_cycles,
}


def fitted(amounts, times):
    """The non-negative prices whose predictions are off by the least factor, and that error."""
    amounts, times, best = np.array(amounts), np.array(times), (np.inf, None)
    for used in ([0, *rest] for n in range(4) for rest in combinations((1, 2, 3), n)):
        prices, scale = np.zeros(4), times
        for _ in range(8):  # errors relative to the times alone would favour low prices
            prices[used] = np.linalg.lstsq(amounts[:, used] / scale[:, None], times / scale)[0]
            scale = np.sqrt(times * np.maximum(amounts @ prices, times / 100))
        if prices[0] > 0 and prices.min() >= 0:
            error = np.expm1(np.sqrt(np.mean(np.log(amounts @ prices / times) ** 2)))
            best = min(best, (error, tuple(prices)), key=lambda pair: pair[0])
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TIMERS)
    target = find_target(parser.parse_args().target)
    samples = defaultdict(list)
    for node, took in TIMERS[target.name](target):
        kernel, *amounts = target.cost.work(node)
        samples[kernel].append(([1, *amounts], took))
        if (plain := kernel.partition("/")[0]) in ("builtin", "other"):  # for those not measured
            samples[plain].append(samples[kernel][-1])
    rows = []
    for kernel, found in sorted(samples.items()):
        error, prices = fitted(*zip(*found, strict=True))
        rows.append(f"  {json.dumps(kernel)}: {[float(f'{price:.3g}') for price in prices]}")
        print(f"{rows[-1]:70} {len(found):3} probes, error {error:.0%}")
    target.cost.path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
