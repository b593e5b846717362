"""The modes that keep activations in float."""

import numpy as np
import pytest

import circleopt
from circleopt import DType, Graph, Module, Signature
from circleopt import nodes as op
from circleopt.analysis.constants import stored_constant
from circleopt.errors import CircleOptWarning, UsageError
from circleopt.quantization.rounding import rounded
from circleopt.quantization.statistics import Patches
from circleopt.quantization.weights import Weights
from tests.quantization.support import (
    const,
    conv,
    convnet,
    dense,
    error_between,
    operators,
    perceptron,
    quantized,
    samples,
)  # fmt: skip
from tests.support import model, run, tensor, to_bytes, weights


@pytest.mark.parametrize(
    ("mode", "dtype", "size", "error"),
    [
        ("fp16", "f16", 0.55, 1e-3),
        ("dynamic-int8", "i8", 0.35, 0.02),
        ("weights-int4", "i4", 0.2, 0.12),
    ],
)
def test_each_mode_shrinks_the_weights_and_says_what_it_cost(mode, dtype, size, error):
    before = perceptron()
    after, summary = quantized(before, mode)
    layers = operators(after, op.FullyConnected)
    assert [(stored_constant(n.weights) or n.weights).type.dtype for n in layers] == [dtype] * 2
    assert len(to_bytes(after)) < size * len(to_bytes(before))
    measured = error_between(before, after, samples(before, 4))
    assert 0 < measured < error
    assert summary.quantization.origin == "seeded"
    assert summary.quantization.error == pytest.approx(measured, rel=0.5)
    assert "tflite-micro" not in summary.runtimes and "litert-cpu" in summary.runtimes


def test_among_four_bit_layers_the_smallest_keep_eight():
    x = tensor(1, 256)
    y = dense(op.Tanh(dense(op.Tanh(dense(x, 256, 256)), 256, 256, seed=1)), 32, 256)
    after, _ = quantized(model(x, y, "tflite"), "weights-int4", target="litert-cpu")
    assert [n.weights.type.dtype for n in operators(after, op.FullyConnected)] == ["i4", "i4", "i8"]


@pytest.mark.parametrize(("smallest", "folded"), [(0.6, True), (0.05, False)])
def test_the_default_folds_no_uneven_gain_into_a_wide_layer(smallest, folded):
    x, gains = tensor(1, 256), np.r_[smallest, np.ones(255)]
    module = model(x, dense(op.Mul(op.Tanh(x), const(gains)), 8, 256), "tflite")
    circleopt.optimize(module)
    assert bool(operators(module, op.Mul)) != folded


def test_a_layer_without_a_fast_integer_kernel_keeps_the_float_one():
    before = convnet()
    after, _ = quantized(before, "weights-int4", target="litert-cpu")
    (depthwise,), (last,) = (
        operators(after, op.DepthwiseConv2D),
        operators(after, op.FullyConnected),
    )
    assert depthwise.filter.type.dtype == "f32" and depthwise.filter.x.type.dtype == "f16"
    assert [stored_constant(n.filter).type.dtype for n in operators(after, op.Conv2D)] == ["i8"] * 2
    assert last.weights.type.dtype == "i4"
    assert error_between(before, after, samples(before, 4)) < 0.15


@pytest.mark.parametrize(("mode", "dtype"), [("dynamic-int8", "i8"), ("weights-int4", "i4")])
@pytest.mark.parametrize("shape", [(5,), (2, 5), ("batch", "length")])
def test_a_table_that_gather_reads(mode, dtype, shape):
    ids = tensor(*shape, dtype="i64", name="ids")
    table = const(weights(50, 64).array * np.geomspace(1e-3, 10, 50)[:, None])
    before = model(ids, op.Gather(table, ids), "tflite")
    after, _ = quantized(before, mode, target="litert-cpu")
    assert [n.table.type.dtype for n in operators(after, op.EmbeddingLookup)] == [dtype]
    quiet_rows = np.arange(10).reshape(2, 5)[0 if len(shape) == 1 else ...]
    assert error_between(before, after, [{"ids": quiet_rows}]) < (0.01 if dtype == "i8" else 0.1)


def test_a_table_for_a_runtime_without_the_lookup():
    ids = tensor(2, 5, dtype="i32", name="ids")
    table = const(weights(50, 64).array * np.geomspace(1e-3, 10, 50)[:, None])
    before = model(ids, op.Gather(table, ids), "circle")
    after, summary = quantized(before, "dynamic-int8")
    assert "one" in summary.runtimes and summary.after.weight_bytes < 0.3 * table.data.size
    assert (
        error_between(before, after, [{"ids": np.arange(10, dtype=np.int32).reshape(2, 5)}]) < 0.01
    )


def test_a_tied_table_is_stored_once_and_keeps_eight_bits():
    ids, table = tensor(3, dtype="i32", name="ids"), weights(200, 64)
    hidden = dense(op.Gather(table, ids), 64, 64)
    before = model(ids, op.FullyConnected(op.Tanh(hidden), table), "tflite")
    after, summary = quantized(before, "weights-int4")
    (lookup,), (inner, head) = (
        operators(after, op.EmbeddingLookup),
        operators(after, op.FullyConnected),
    )
    assert (inner.weights.type.dtype, lookup.table.type.dtype) == ("i4", "i8")
    assert stored_constant(head.weights).data is lookup.table.data
    assert summary.after.weight_bytes < 200 * 64 + 64 * 64


@pytest.mark.parametrize("mode", ["fp16", "weights-int4", "int8"])
def test_signatures_go_on_sharing_their_weights(mode):
    matrix, signatures = weights(256, 256), []
    for key, rows in (("prefill", 4), ("decode", 1)):
        x = tensor(rows, 256)
        y = op.FullyConnected(x, op.Const(matrix.data, type=matrix.type), name="y")
        graph = Graph([x], [y], name=key)
        signatures.append(Signature(key, graph, {"x": x}, {"y": graph.outputs[0]}))
    before = Module([s.graph for s in signatures], signatures=signatures, format="tflite")
    data = {f"{s.key}/x": weights(8, *s.graph.inputs[0].type.shape).array for s in signatures}
    after, summary = quantized(before, mode, data)
    assert (
        len(
            {
                (stored_constant(n.weights) or n.weights).data
                for n in operators(after, op.FullyConnected)
            }
        )
        == 1
    )
    assert [each.label for each in summary.quantization.outputs] == ["y", "decode/y"]
    assert 0 < summary.quantization.error < 0.15


@pytest.mark.parametrize("size", [1e6, 1e-8])
def test_weights_outside_float16_stay_as_they_are(size):
    x = tensor(1, 16)
    before = model(x, op.FullyConnected(x, const(weights(16, 16).array * size)), "tflite")
    with pytest.warns(CircleOptWarning, match="no float weights"):
        after, _ = quantized(before, "fp16")
    assert not operators(after, op.Dequantize)


def test_float16_weights_are_narrowed_further():
    halves, _ = quantized(perceptron(), "fp16")
    after, _ = quantized(halves, "dynamic-int8")
    assert all(
        stored_constant(n.weights).type.dtype == "i8" for n in operators(after, op.FullyConnected)
    )


def test_a_target_without_the_kernels_is_refused():
    with pytest.raises(UsageError, match="tflite-micro does not run dynamic-int8 layers"):
        circleopt.quantize(perceptron(), "dynamic-int8", target="tflite-micro")


def test_clipping_beats_the_extremes():
    matrix = weights(64, 256).array
    blocks = matrix.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 7
    plain = np.linalg.norm(np.rint(blocks / scales) * scales - blocks)
    assert np.linalg.norm(rounded(matrix, DType.INT4).values - matrix) < 0.9 * plain


def test_rounding_by_effect_beats_rounding_to_nearest():
    matrix, mixing = weights(32, 64).array, weights(8, 64).array
    seen, unseen = (weights(400, 8, seed=seed).array @ mixing for seed in (1, 2))
    patches = Patches(op.FullyConnected(tensor(400, 64), const(matrix)))
    patches.add(seen)
    nearest, by_effect = (
        np.linalg.norm(unseen @ (rounded(matrix, DType.INT4, given).values - matrix).T)
        for given in (None, patches)
    )
    assert by_effect < 0.5 * nearest


@pytest.mark.parametrize(
    ("cls", "shape", "options"),
    [
        (op.Conv2D, (4, 3, 2, 6), {"stride_h": 2}),
        (op.Conv2D, (4, 3, 3, 3), {"dilation_w_factor": 2, "padding": op.Padding.VALID}),
        (op.DepthwiseConv2D, (1, 3, 3, 12), {"depth_multiplier": 2}),
    ],
)
def test_the_bias_takes_up_the_mean_error(cls, shape, options):

    x, values = tensor(1, 7, 7, 6), weights(1, 7, 7, 6).array + 5
    layer = conv(x, weights(*shape).array, cls=cls, **options)
    before = model(x, layer)
    (patches := Patches(layer)).add(values)
    narrow = Weights({layer: patches})
    filter = op.Dequantize(narrow.integers(layer, DType.INT8))
    bias = narrow.corrected_bias(layer, DType.INT8)
    y = tensor(1, 7, 7, 6)
    after = model(y, layer.with_fields(x=y, filter=filter, bias=bias))
    error = run(after, [values])[0] - run(before, [values])[0]
    assert np.abs(error.mean(axis=(0, 1, 2))).max() < 1e-4 < np.abs(bias.array).max()
