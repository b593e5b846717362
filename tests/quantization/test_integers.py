"""The modes that quantize activations too."""

import numpy as np
import pytest

import circleopt
from circleopt import DType, Graph, Type
from circleopt import nodes as op
from circleopt.errors import CircleOptWarning
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.quantization.ranges import choose_ranges
from circleopt.quantization.specification import to_real, to_stored
from circleopt.quantization.statistics import Histogram
from circleopt.verification import engines
from circleopt.verification.staging import Model
from tests.quantization.support import (
    const,
    conv,
    convnet,
    dense,
    error_between,
    float_operators,
    operators,
    perceptron,
    quantized,
    samples,
)  # fmt: skip
from tests.support import model, run, tensor, to_bytes, weights

WINDOW = {
    "filter_height": 2,
    "filter_width": 2,
    "stride_h": 2,
    "stride_w": 2,
    "padding": Padding.VALID,
}
OPERATORS = {
    "add": lambda x: op.Add(x, op.Tanh(x), fused_activation_function=Act.RELU),
    "sub": lambda x: op.Sub(weights(8), x),
    "mul": lambda x: op.Mul(x, op.Logistic(x)),
    "square": op.Square,
    "squared_difference": lambda x: op.SquaredDifference(x, op.Tanh(x)),
    "rsqrt": lambda x: op.Rsqrt(op.Add(op.Abs(x), const(1))),
    "exp_log": lambda x: op.Log(op.Add(op.Exp(op.Tanh(x)), const(1))),
    "sqrt": lambda x: op.Sqrt(op.Logistic(x)),
    "div": lambda x: op.Div(x, op.Exp(op.Tanh(x))),
    "elu": op.Elu,
    "gelu": op.Gelu,
    "hard_swish": op.HardSwish,
    "leaky_relu": lambda x: op.LeakyRelu(x, alpha=0.1),
    "prelu": lambda x: op.PRelu(x, weights(8)),
    "relu": op.Relu,
    "relu6": op.Relu6,
    "relu_n1_to_1": op.ReluN1To1,
    "maximum": lambda x: op.Maximum(x, const(0.5)),
    "minimum": lambda x: op.Minimum(x, op.Tanh(x)),
    "softmax": lambda x: op.Softmax(x, beta=1.0),
    "log_softmax": op.LogSoftmax,
    "l2_normalization": op.L2Normalization,
    "mean": lambda x: op.Mean(op.Abs(x), i32([1, 2])),
    "sum": lambda x: op.Sum(x, i32([3])),
    "reduce_max": lambda x: op.ReduceMax(x, i32([1])),
    "average_pool": lambda x: op.AveragePool2D(x, **WINDOW),
    "max_pool": lambda x: op.MaxPool2D(x, **WINDOW),
    "resize_bilinear": lambda x: op.ResizeBilinear(x, i32([8, 8])),
    "resize_nearest": lambda x: op.ResizeNearestNeighbor(x, i32([8, 8])),
    "pad": lambda x: op.PadV2(x, i32([[0, 0], [1, 1], [0, 0], [0, 0]]), const(-7)),
    "transpose": lambda x: op.Transpose(x, i32([0, 3, 1, 2])),
    "concatenation": lambda x: op.Concatenation([op.Logistic(x), x, weights(1, 4, 4, 2)], axis=3),
    "split": lambda x: op.Mul(*op.Split(i32(3), x, num_splits=2).results),
    "select": lambda x: op.SelectV2(Const(np.arange(8) % 2 == 0), x, const(2)),
    "batch_matmul": lambda x: op.BatchMatMul(x, op.Tanh(x), adj_y=True),
    "dense": lambda x: op.FullyConnected(x, weights(5, 128)),
    "grouped": lambda x: conv(x, weights(6, 3, 3, 4).array),
    "transpose_conv": lambda x: op.TransposeConv(
        i32([1, 8, 8, 3]), weights(3, 2, 2, 8), x, padding=Padding.VALID, stride_h=2, stride_w=2
    ),
}
STAY_FLOAT = {
    "int8": {"DIV"},
    "int16x8": {
        "DIV", "ELU", "HARD_SWISH", "L2_NORMALIZATION", "LOG_SOFTMAX", "RELU_N1_TO_1",
        "SQUARED_DIFFERENCE",
    },
}  # fmt: skip


@pytest.mark.parametrize(("mode", "limit"), [("int8", 0.04), ("int16x8", 0.012)])
def test_every_kind_of_operator(mode, limit):
    x = tensor(1, 4, 4, 8)
    y = conv(x, weights(8, 1, 1, 8).array * 0.4)
    before = model(
        x, [make(y).with_fields(name=name) for name, make in OPERATORS.items()], "tflite"
    )
    data = samples(before, 24)
    after, summary = quantized(before, mode, data, passes=[])
    assert set(float_operators(after)) == STAY_FLOAT[mode]
    assert {o.name: o.error for o in summary.quantization.outputs if not o.error < limit} == {}
    assert error_between(before, after, data[:3]) < limit


@pytest.mark.parametrize(("mode", "limit"), [("int8", 0.04), ("int16x8", 0.012)])
def test_the_result_runs_on_micro(mode, limit, stage):
    if not engines.MICRO.installed:
        pytest.skip("needs the tflite-micro package")
    before = convnet()
    after, summary = quantized(before, mode, samples(before))
    assert float_operators(after) == [] and "tflite-micro" in summary.runtimes
    feed = list(samples(before, 1, seed=1)[0].values())
    ((actual,),) = stage.run(Model(after), [engines.Call(feed, output_names=["y"])], engines.MICRO)
    (expected,) = run(before, feed)
    assert np.linalg.norm(actual - expected) < limit * np.linalg.norm(expected)


def test_an_npu_takes_all_but_the_float_interface():
    before = convnet()
    _, summary = quantized(before, "int8", samples(before), target="ethos-u55", io_type="int8")
    assert not summary.target.rejections


@pytest.mark.parametrize("spelling", ["mul", "difference"])
def test_rows_of_very_unequal_size_are_normalized_in_int16(spelling):
    x, axis = tensor(8, 64), i32([1])
    centred = op.Sub(x, mean := op.Mean(x, axis, keep_dims=True))
    squares = op.Mul(centred, centred) if spelling == "mul" else op.SquaredDifference(x, mean)
    variance = op.Add(op.Mean(squares, axis, keep_dims=True), const(1e-5))
    before = model(x, dense(op.Mul(centred, op.Rsqrt(variance)), 8, 64), "tflite")
    sizes = np.geomspace(1, 100, 8, dtype=np.float32)[:, None]
    data = [{"x": sample["x"] * sizes} for sample in samples(before)]
    after, _ = quantized(before, "int16x8", data)
    assert not float_operators(after)
    assert error_between(before, after, data[:4]) < 0.02


@pytest.mark.parametrize(("spread", "least"), [(1, 1.0), (1, 0.1), (1000, 1e-3)])
def test_a_power_of_many_magnitudes_stays_float_up_to_its_logarithm(spread, least):
    x = tensor(4, 16)
    y = op.Log(op.Add(op.Mul(x, x), const(least)))
    before = model(x, dense(y, 8, 16), "tflite")
    sizes = np.float32([spread**0.5] + [1] * 15)
    data = [{"x": sample["x"] * sizes} for sample in samples(before)]
    after, _ = quantized(before, "int16x8", data, target="litert-cpu")
    assert float_operators(after) == ([] if least == 1 else ["MUL", "ADD", "LOG"])
    assert error_between(before, after, data[:3]) < 0.02


def test_an_empty_tensor_is_calibrated_around():
    x, past = tensor(4, 8), tensor(None, 8, name="past")
    before = model([x, past], dense(op.Concatenation([op.Tanh(past), x], axis=0), 8, 8), "tflite")
    data = [{"x": weights(4, 8, seed=i).array, "past": np.zeros((0, 8))} for i in range(4)]
    assert quantized(before, "int8", data)[1].quantization.error < 0.1


def test_an_input_that_is_always_zero_is_warned_of():
    x, state = tensor(4, 8), tensor(4, 8, name="state")
    before = model([x, state], dense(op.Add(x, state), 8, 8), "tflite")
    data = [{**sample, "state": np.zeros((4, 8))} for sample in samples(before)]
    with pytest.warns(CircleOptWarning, match="'state' is 0 in every sample"):
        quantized(before, "int8", data)


def test_angles_from_positions_stay_exact():
    positions = op.Input(type=Type(DType.INT32, [16, 1]), name="x")
    angles = op.FullyConnected(op.Cast(positions, type=tensor(16, 1).type), weights(8, 1))
    before = model(positions, dense(op.Sin(angles), 8, 8), "tflite")
    data = [{"x": np.arange(start, start + 16, dtype=np.int32)[:, None]} for start in (0, 900)]
    assert error_between(before, quantized(before, "int8", data)[0], data) < 0.03


@pytest.mark.parametrize("lowest", [-np.inf, -3e38, -1e4])
@pytest.mark.parametrize("spelling", ["constant", "input", "select"])
def test_a_mask_sets_no_scale(lowest, spelling):
    x, given = tensor(6, 16), tensor(6, 6, name="mask")
    visible = np.tri(6, dtype=bool)
    mask = np.where(visible, 0, lowest).astype(np.float32)
    scores = dense(x, 6, 16)
    masked = {
        "constant": op.Add(scores, const(mask)),
        "input": op.Add(scores, given),
        "select": op.SelectV2(Const(visible), scores, const(lowest)),
    }[spelling]
    before = model([x, given], op.Softmax(masked, beta=1.0), "tflite")
    data = [{**sample, "mask": mask} for sample in samples(before)]
    after, _ = quantized(before, "int8", data)
    assert set(float_operators(after)) <= {"MAXIMUM"}
    assert error_between(before, after, data[:3]) < 0.04


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_a_mask_works_though_no_sample_was_padded(mode):
    x, kept = tensor(6, 16), op.Input(type=Type(DType.INT32, [6]), name="kept")
    mask = op.Mul(op.Sub(const(1), op.Cast(kept, type=tensor(6).type)), const(-3e38))
    before = model([x, kept], op.Softmax(op.Add(dense(x, 6, 16), mask), beta=1.0), "tflite")
    rows = [sample["x"] for sample in samples(before)]
    after, _ = quantized(before, mode, [{"x": x, "kept": np.ones(6, np.int32)} for x in rows])
    assert (
        error_between(before, after, [{"x": rows[0], "kept": np.int32([1, 1, 1, 0, 0, 0])}]) < 0.05
    )


def test_rare_outliers_are_clipped_unless_the_caller_sees_them():
    x = tensor(8)
    inner = op.Abs(x)
    result = op.Square(inner)
    graph, seen = Graph([x], [result]), {n: Histogram(n) for n in (inner, result)}
    for histogram in seen.values():
        histogram.add(np.append(np.linspace(0, 1, 1 << 19), 4).astype(np.float32))
    ranges = choose_ranges(graph, seen, DType.INT8)
    assert ranges[inner][1] < 3 and ranges[result] == (0, 4)


def test_dead_channels_and_dead_layers():
    x, filter = (
        tensor(1, 4, 4, 3),
        weights(4, 1, 1, 3).array * np.reshape([1, 0, 1e-12, 1], (4, 1, 1, 1)),
    )
    alive = conv(x, filter, bias=[0, 2, -3, 1])
    dead = conv(x, filter * 500, bias=[-1e5] * 4, fused_activation_function=Act.RELU)
    before = model(x, op.Add(alive, dead), "tflite")
    data = samples(before)
    assert error_between(before, quantized(before, "int8", data)[0], data[:2]) < 0.02


def test_sizes_that_are_computed_in_float_stay_exact():
    x = tensor(1, "n")
    count = op.Cast(op.Shape(x, out_type=DType.INT32), out_data_type=DType.FLOAT32)
    halves = op.Cast(op.Mul(count, const([1, 0.5])), out_data_type=DType.INT32)
    before = model(x, op.Slice(op.Tanh(x), i32([0, 0]), halves), "tflite")
    with pytest.warns(CircleOptWarning, match="no float weights"):
        after, _ = quantized(before, "int8", [weights(1, 10).array])
    assert error_between(before, after, [{"x": weights(1, 1000).array.clip(-1, 1)}]) < 0.03


def test_every_turn_of_a_loop_is_calibrated():
    def state():
        return [tensor(dtype="i32", name="i"), tensor(2, 8)]

    i, x = ports = state()
    condition = Graph(ports, [op.Less(i, i32(4))], name="condition")
    i, x = ports = state()
    halved = op.FullyConnected(x, const(np.linalg.qr(weights(8, 8).array)[0] * 0.7))
    body = Graph(ports, [op.Add(i, i32(1)), halved], name="body")
    x = tensor(2, 8)
    loop = op.While([i32(0), x], cond_subgraph=condition, body_subgraph=body)
    for graph in (condition, body):
        circleopt.passes.infer_shapes.run(graph)
    before = model(x, loop.results[1], "tflite")
    data = samples(before)
    after, _ = quantized(before, "int8", data)
    assert float_operators(after) == []
    assert error_between(before, after, data[:3]) < 0.05


def test_a_branch_that_no_sample_takes_keeps_float_activations():
    def branch(seed):
        x = tensor(2, 32)
        graph = Graph([x], [dense(x, 8, 32, seed)], name=f"branch{seed}")
        circleopt.passes.infer_shapes.run(graph)
        return graph

    flag, x = tensor(dtype="bool", name="flag"), tensor(2, 32)
    choice = op.If(flag, [x], then_subgraph=branch(1), else_subgraph=branch(2))
    before = model([flag, x], choice.results[0], "tflite")
    values = weights(8, 2, 32).array
    after, _ = quantized(before, "int8", {"flag": np.array(True), "x": values})
    assert [n.type.dtype for n in operators(after, op.FullyConnected)] == ["i8", "f32"]
    data = [{"flag": np.array(flag), "x": values[0]} for flag in (True, False)]
    assert error_between(before, after, data) < 0.03


def test_a_quantized_part_is_left_as_it_is():
    data = samples(perceptron())
    first, _ = quantized(perceptron(), "int8", data)
    (output,) = first.main.outputs
    first.main.set_operand(output, 0, dense(output.x, 64, 64, seed=5))
    circleopt.passes.infer_shapes.run(first.main)
    after, summary = quantized(first, "int8", data)
    old, new = (
        [(n.type, n.weights.data) for n in operators(m, op.FullyConnected)] for m in (first, after)
    )
    assert new[:2] == old[:2] and summary.quantization.layers == {"int8": 1}
    assert len(operators(after, op.Quantize, op.Dequantize)) == 2


@pytest.mark.parametrize(
    ("mode", "io_type", "dtype"),
    [("int8", "int8", "i8"), ("int8", "uint8", "u8"), ("int16x8", "int16", "i16")],
)
def test_a_quantized_interface(mode, io_type, dtype):
    before = perceptron()
    data = samples(before)
    after, summary = quantized(before, mode, data, io_type=io_type)
    (x,), (y,) = after.main.inputs, after.main.outputs
    assert [(port.name, port.type.dtype) for port in (x, y)] == [("x", dtype), ("y", dtype)]
    assert not operators(after, op.Dequantize) and summary.quantization.error < 0.04
    actual = to_real(run(after, [to_stored(data[0]["x"], x.type)])[0], y.type)
    (expected,) = run(before, [data[0]["x"]])
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_the_same_input_gives_the_same_bytes():
    data = samples(convnet())
    assert len({to_bytes(quantized(convnet(), "int8", data)[0]) for _ in range(2)}) == 1
