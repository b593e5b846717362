"""Small forms of what people bring from the hubs. NAME.npz has inputs and onnxruntime's outputs."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import circleopt
from circleopt.errors import CircleOptWarning
from tests.formats.onnx.support import assert_matches, expected_of, feed, floats, load, model_of
from tests.support import assert_same_values, op_counts, run, to_bytes

CASES = Path(__file__).with_name("cases")


def converted(name, **options):
    with warnings.catch_warnings(action="ignore", category=CircleOptWarning):
        module = circleopt.load(CASES / f"{name}.onnx", **options)
    circleopt.convert(module, "tflite")
    circleopt.optimize(module)
    return module


def assert_as_onnxruntime(name, module, tolerance=1e-4, **sizes):
    model = onnx.load(CASES / f"{name}.onnx")
    inputs = feed(model, **sizes)
    for xnnpack in False, True:
        results = zip(run(module, inputs, xnnpack), expected_of(model, inputs), strict=True)
        for actual, expected in results:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.npz")))
def test_recorded_answers(name):
    data = np.load(CASES / f"{name}.npz")
    inputs, expected = ([data[k] for k in sorted(data) if k.startswith(s)] for s in ("in", "out"))
    module = converted(name, dims={"t": 4} if "frozen" in name else None)
    for xnnpack in False, True:
        assert_same_values(run(module, inputs, xnnpack), expected)


def test_the_branch_that_a_frozen_size_leaves():
    name, inputs = "if_branch_unfit_for_frozen_size", [floats(1, 8), np.array(16000)]
    expected = expected_of(str(CASES / f"{name}.onnx"), inputs)
    assert_same_values(run(converted(name, dims={"t": 8}), inputs), expected)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("if_squeeze_then_gemm", {"n": 3, "t": 7}),
        ("if_squeeze_then_shape", {"n": 3, "t": 20}),
        ("masked_rnn_loop_dyn", {"n": 4, "t": 2}),
        ("dynamic_heads", {"b": 2, "s": 5}),
        ("unallocatable", {"n": 70}),
    ],
)
def test_other_sizes(name, sizes):
    module = converted(name)
    Interpreter(model_content=to_bytes(module)).allocate_tensors()
    assert_as_onnxruntime(name, module, **sizes)


@pytest.mark.parametrize(
    ("name", "operators", "tolerance", "sizes"),
    [
        ("int4_blocks", {"FullyConnected": 1}, 0.02, {}),
        ("matmul_nbits", {"FullyConnected": 1}, 0.02, {}),
        ("gelu_fp16", {"Cast": 2, "Gelu": 1}, 1e-3, {}),
        ("gelu_qdq", {"Quantize": 1, "Dequantize": 1, "Gelu": 1}, 0.02, {}),
        ("grouped_query", {"Reshape": 2, "BatchMatMul": 1}, 1e-4, {"n": 9}),
        (
            "dynamic_transpose_conv",
            {"Transpose": 2, "Conv2D": 2, "DepthToSpace": 2},
            1e-4,
            {"h": 3, "w": 5},
        ),
    ],
)
def test_what_it_becomes(name, operators, tolerance, sizes):
    module = converted(name)
    assert op_counts(module) == operators
    assert_as_onnxruntime(name, module, tolerance, **sizes)


def test_int4_blocks_stay_small():
    assert len(to_bytes(converted("int4_blocks"))) <= (CASES / "int4_blocks.onnx").stat().st_size


def test_a_dynamically_quantized_product_is_one_layer():
    """onnxruntime's own sums saturate on these weights unless the processor has VNNI."""
    module, x = converted("dynamic_quantized_matmul"), floats(1, 128, 192)
    (layer,) = module.main.operators()
    stored = onnx.load(CASES / "dynamic_quantized_matmul.onnx").graph.initializer[0]
    exact = x @ (onnx.numpy_helper.to_array(stored) * np.float32(0.01))
    assert layer.weights.type.dtype == "i8"
    assert np.linalg.norm(run(module, [x], True)[0] - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["embedding_gather", "tied_embedding"])
def test_a_table_is_looked_up(name):
    module = converted(name)
    assert op_counts(module).keys() & {"Gather", "EmbeddingLookup"} == {"EmbeddingLookup"}
    assert_as_onnxruntime(name, module)
    assert len(to_bytes(module)) < 1.1 * (CASES / f"{name}.onnx").stat().st_size


def test_an_uneven_gain_stays_out_of_the_weights():
    assert op_counts(converted("gain_fold")) == {"Mul": 1, "FullyConnected": 1}


@pytest.mark.parametrize("weights", ["t = Transpose(table)", "t = Identity(copy)"])
def test_tied_weights_are_stored_once(weights):
    table = floats(1024, 32)
    body = f"e = Gather(table, ids) n = Mul(e, gamma) {weights} y = MatMul(n, t)"
    constants = {"table": table, "copy": table.T, "gamma": floats(32)}
    module = assert_matches(
        model_of(f"(int64[N] ids) => (float[] y) {{ {body} }}", **constants), {"N": 3}
    )
    assert len(to_bytes(module)) < 1.1 * table.nbytes


def test_a_batch_of_sequences_is_looked_up_too():
    body = "e = Gather(table, ids) y = MatMul(e, w)"
    text = f"(int64[N,S] ids) => (float[] y) {{ {body} }}"
    module = load(model_of(text, table=floats(256, 16), w=floats(16, 4)))
    circleopt.convert(module, "tflite")
    circleopt.optimize(module)
    assert "EmbeddingLookup" in op_counts(module)


def test_half_precision_tied_weights_are_stored_once():
    table = floats(1024, 32).astype(np.float16)
    text = "(int64[N] ids) => (float16[] y) { e = Gather(table, ids) y = MatMul(e, copy) }"
    assert len(to_bytes(load(model_of(text, table=table, copy=table.T)))) < 1.1 * table.nbytes


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = ReduceMean<keepdims=0>(x, axes)",
        "t = Neg(x) y = Concat<axis=2>(x, t)",
        "a, y = Split<axis=5, num_outputs=2>(x)",
    ],
)
def test_xnnpack_loads_seven_axes(body):
    model = model_of(f"(float[N,2,3,1,2,4,3] x) => (float[] y) {{ {body} }}", axes=[1, -2])
    inputs = feed(model, N=2)
    assert_same_values(run(assert_matches(model, inputs), inputs, True), expected_of(model, inputs))


def test_a_size_that_depends_on_data_is_read_once():
    layer = """s{0} = Shape(t{0}) r{0} = Flatten<axis=0>(t{0})
               h{0} = Softmax(r{0}) t{1} = Reshape(h{0}, s{0})"""
    body = "t0 = Compress<axis=0>(x, keep) " + " ".join(layer.format(i, i + 1) for i in range(3))
    model = model_of(f"(float[N,M] x, bool[N] keep) => (float[] t3) {{ {body} }}")
    module = assert_matches(model, [floats(3, 4), np.array([True, False, True])])
    assert op_counts(module)["Shape"] <= 2
    assert "unknown" not in str(module.main.outputs[0].type)


def test_computed_margins_and_bounds_keep_sizes_known():
    """The shift of relative attention: pad by the length less one, and slice it off again."""
    model = model_of(
        """(float[N,P] x) => (float[] y) {
            p = Shape<start=1>(x) less = Sub(p, one) pads = Concat<axis=0>(noughts, less)
            wide = Pad(x, pads) twice = Add(p, less) a = Slice(wide, less, twice, one)
            y = Slice(a, nought, less, one)
        }""",
        one=[1],
        nought=[0],
        noughts=[0, 0, 0],
    )
    module = assert_matches(model, {"N": 2, "P": 5}, {"N": 1, "P": 2})
    assert "f32[N, P]" in {str(n.type) for n in module.main.nodes}


@pytest.mark.parametrize("axes", ["N,C,H,W", "?,?,?,?"])
def test_axes_that_weights_dictate_are_stored_at_that_size(axes):
    """As Optimum exports a vision transformer: only 3 by 24 by 24 suits it."""
    body = """c = Conv<strides=[8,8]>(x, w) s = Shape<end=2>(c) t = Concat<axis=0>(s, rest)
              r = Reshape(c, t) y = Add(r, positions)"""
    constants = {"w": floats(4, 3, 8, 8), "positions": floats(4, 9), "rest": [-1]}
    model = model_of(f"(float[{axes}] x) => (float[] y) {{ {body} }}", **constants)
    module = assert_matches(model, [floats(2, 3, 24, 24)])
    circleopt.convert(module, "tflite")
    interpreter = Interpreter(model_content=to_bytes(module))
    interpreter.allocate_tensors()
    assert interpreter.get_input_details()[0]["shape"].tolist() == [1, 3, 24, 24]


def test_a_table_is_tied_inside_a_branch():
    """As in Optimum's merged decoders."""
    branch = "g () => (float[] {0}) {{ e{0} = Gather(table, ids) {0} = MatMul(e{0}, copy) }}"
    body = f"y = If<then_branch={branch.format('a')}, else_branch={branch.format('b')}>(c)"
    table = floats(1024, 32)
    text = f"(int64[N] ids, bool c) => (float[] y) {{ {body} }}"
    module = assert_matches(model_of(text, table=table, copy=table.T), {"N": 3})
    assert len(to_bytes(module)) < 1.1 * table.nbytes


def test_a_half_precision_output_stops_no_fusion():
    body = "p = Add(x, three) c = Clip(p, zero, six) m = Mul(x, c) y = Div(m, six)"
    numbers = {"zero": np.float16(0), "three": np.float16(3), "six": np.float16(6)}
    module = load(model_of(f"(float16[N,8] x) => (float16[] y) {{ {body} }}", **numbers))
    circleopt.optimize(module)
    assert op_counts(module) == {"Cast": 2, "HardSwish": 1}
