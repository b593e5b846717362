"""What the onnx package's cases miss: old opsets, dynamic axes, extremes and exporters' idioms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import circleopt
from circleopt.errors import CircleOptWarning
from tests.formats.onnx.support import assert_matches, floats, load, model_of, one_node
from tests.support import op_counts, run, to_bytes

END = np.iinfo(np.int64).max
INTS = {
    "zero": [0], "one": [1], "two": [2], "last": [-1], "end": [END], "start": [-END],
    "s0": 0, "s1": 1, "s2": 2, "s3": 3,
}  # fmt: skip


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("op_type", "opset", "constants", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("LogSoftmax", 11, [], {"axis": 2}),
        ("Hardmax", 11, [], {"axis": 1}),
        ("Softmax", 13, [], {"axis": 1}),
        ("Squeeze", 11, [], {"axes": [-3]}),
        ("Unsqueeze", 11, [], {"axes": [-1, 0]}),
        ("ReduceSum", 11, [], {"axes": [0, -1], "keepdims": 0}),
        ("ReduceMean", 13, [], {"axes": [2]}),
        ("ReduceLogSumExp", 13, [], {"axes": [2], "keepdims": 0}),
        ("ReduceMax", 11, [], {}),
        ("Clip", 9, [], {"min": -0.5}),
        ("Clip", 9, [], {"min": 0.0, "max": 6.0}),
        ("Clip", 11, [None, np.float32(0.5)], {}),
        ("Pad", 9, [], {"pads": [0, 0, 1, 2, 0, 1, 0, -1], "value": 1.5}),
        ("Pad", 11, [ints(0, 0, 2, 1, 0, 0, 1, 3)], {"mode": "reflect"}),
        ("Pad", 11, [ints(1, 0, 2, 1, 0, 2, 1, 3)], {"mode": "edge"}),
        ("Pad", 19, [ints(0, 0, 2, 1, 0, 0, 1, 3)], {"mode": "wrap"}),
        ("Slice", 9, [], {"starts": [1, -3], "ends": [END, -1], "axes": [2, 3]}),
        ("Slice", 11, [ints(-1, 3), ints(-END, 0), ints(3, 2), ints(-2, -1)], {}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
        ("Upsample", 9, [np.float32([1, 1, 2, 2])], {"mode": "linear"}),
        ("Resize", 10, [np.float32([1, 1, 2, 2])], {}),
        ("Resize", 11, [np.float32([]), np.float32([1, 1, 2, 2])], {"mode": "linear"}),
        ("Dropout", 10, [], {"ratio": 0.5}),
        ("Flatten", 11, [], {"axis": -2}),
        ("Reshape", 11, [ints(0, -1, 0)], {}),
        ("Tile", 11, [ints(2, 2, 1, 2)], {}),
        ("Expand", 11, [ints(2, 1, 3, 1, 1)], {}),
        ("Gather", 11, [ints([-1, 0], [1, -3])], {"axis": 2}),
        ("Trilu", 14, [np.int64(-1)], {"upper": 0}),
        ("CumSum", 11, [np.int64(-2)], {"reverse": 1}),
        ("InstanceNormalization", 11, [floats(1), floats(1, seed=1)], {}),
        ("BatchNormalization", 9, [*(floats(1, seed=i) for i in range(3)), np.float32([2])], {}),
        ("GroupNormalization", 21, [floats(1), floats(1, seed=1)], {"num_groups": 1}),
        ("GlobalMaxPool", 11, [], {}),
        ("Softsign", 11, [], {}),
        ("ThresholdedRelu", 11, [], {}),
        ("Mish", 18, [], {}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_opset_as_it_is_defined(op_type, opset, constants, attributes, dynamic):
    shape, feeds = [2, 1, 4, 5], [{}]
    if dynamic:
        shape, feeds = ["N", 1, "H", "W"], [{"N": 2, "H": 4, "W": 5}, {"N": 1, "H": 6, "W": 4}]
    assert_matches(one_node(op_type, shape, opset, *constants, **attributes), *feeds)


@pytest.mark.parametrize(
    "body",
    [
        # Attention heads, as the TorchScript exporter splits them
        """s = Shape(x) n = Gather(s, s0) t = Gather(s, s1) n1 = Unsqueeze(n, zero)
           t1 = Unsqueeze(t, zero) to = Concat<axis=0>(n1, t1, two, last) y = Reshape(x, to)""",
        # expand(-1, ...)
        """s = Shape<end=2>(x) to = Concat<axis=0>(s, last) keep = Equal(to, last)
           ones = ConstantOfShape<value=int64[1]{1}>(three) size = Where(keep, ones, to)
           row = ReduceMax(x, one) y = Expand(row, size)""",
        # chunk
        """s = Shape<start=1, end=2>(x) up = Add(s, one) half = Div(up, two)
           y = Slice(x, zero, half, one)""",
        # positions
        "s = Shape(x) t = Gather(s, s1) r = Range(s0, t, s1) p = Gather(table, r) y = Add(x, p)",
        """t = Shape<start=1, end=2>(x) p = Slice(table, zero, t) y = Add(x, p)""",
        """s = Shape(x) t = Gather(s, s1) r = Range(s3, t, s2) y = Gather<axis=1>(x, r)""",
        # padding to a multiple
        """t = Shape<start=1, end=2>(x) over = Mod(t, two) pads = Concat<axis=0>(zero, over)
           y = Pad(x, pads, "", one)""",
        """n = Size(x) f = Cast<to=1>(n) y = Div(x, f)""",
        """y, rest = Split<axis=1, num_outputs=2>(x)""",
        """i = ArgMax<axis=1, select_last_index=1>(x) y = GatherElements<axis=1>(x, i)""",
        """v, i = TopK<axis=1, largest=0>(x, two) w = Neg(v)
           y = ScatterElements<axis=1>(x, i, w)""",
        """m = Greater(x, nought) i = NonZero(m) j = Transpose(i) y = GatherND(x, j)""",
        """y = Einsum<equation="bqd,bkd->bqk">(x, x)""",
        """y = Einsum<equation="...d,ed,...f->e...f">(x, table, x)""",
        """p = SplitToSequence<axis=2, keepdims=0>(x) a = SequenceAt(p, s3) b = SequenceAt(p, s0)
           q = SequenceConstruct(a, b) y = ConcatFromSequence<axis=-1, new_axis=1>(q)""",
    ],
)
def test_idioms_on_dynamic_axes(body):
    text = f"(float[N,T,4] x) => (float[] y) {{ {body} }}"
    model = model_of(text, **INTS, three=[3], table=floats(8, 4), nought=np.float32(0))
    assert_matches(model, {"N": 1, "T": 2}, {"N": 3, "T": 7})


def test_sizes_stay_known_by_name_and_are_worked_out_in_int32():
    model = model_of(
        """(float[N,T,4] x) => (float[] y) {
            t = Shape<start=1, end=2>(x) n = Shape<end=1>(x) doubled = Mul(t, two)
            to = Concat<axis=0>(n, doubled, two) y = Reshape(x, to)
        }""",
        **INTS,
    )
    module = assert_matches(model, {"N": 2, "T": 3})
    assert str(module.main.outputs[0].type) == "f32[N, 2*T, 2]"
    assert "Cast" not in op_counts(module)


def test_pads_that_pytorch_reorders_as_a_matrix_stay_known():
    model = model_of(
        """(float[T,4] x) => (float[] y) {
            t = Shape<end=1>(x) listed = Concat<axis=0>(zero, one, t, zero)
            pairs = Reshape(listed, square) flipped = Slice(pairs, last, start, zero, last)
            sides = Transpose(flipped) pads = Reshape(sides, last) y = Pad(x, pads)
        }""",
        **INTS,
        square=[-1, 2],
    )
    module = assert_matches(model, {"T": 3})
    assert str(module.main.outputs[0].type) == "f32[2*T, 5]"
    assert not {"Transpose", "StridedSlice", "Maximum"} & op_counts(module).keys()


def test_weights_that_layers_share_are_stored_once():
    text = """(float[2,64] x) => (float[] y) {
        a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) y = MatMul(d, w)
    }"""
    model = model_of(text, w=floats(64, 64) / 8)
    for module in load(model), assert_matches(model):
        assert len(to_bytes(module)) < 1.2 * 64 * 64 * 4


def test_int64_division_is_exact():
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-END, END, 4000) >> rng.integers(0, 63, 4000) for _ in range(2))
    x[:4], y[:4] = [END, -END, END, 2**53 + 1], [1, 1, -1, 1]
    model = model_of("""(int64[4000] x, int64[4000] y) => (int64[] q, int64[] r) {
        q = Div(x, y) r = Mod(x, y)
    }""")
    assert_matches(model, [x, np.where(y == 0, 1, y)])


@pytest.mark.parametrize("op_type", ["Erf", "Asinh", "Sinh", "Atanh", "Atan", "Asin"])
def test_composed_functions_keep_their_relative_precision(op_type):
    top = {"Sinh": 88, "Atanh": 0.999, "Asin": 1}.get(op_type, 1e30)
    x = np.geomspace(1e-20, top, 2000).astype(np.float32) * np.resize(np.float32([1, -1]), 2000)

    def compare(actual, expected):
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)

    assert_matches(one_node(op_type, [2000]), [x], compare=compare)


GATE = "e = Erf(z) g = Add(e, unit)"


@pytest.mark.parametrize(
    ("body", "is_gelu"),
    [
        (f"z = Div(x, root) {GATE} p = Mul(x, g) y = Mul(p, half)", True),
        (f"z = Mul(x, inverse) {GATE} h = Mul(half, x) y = Mul(h, g)", True),
        (f"z = Div(x, root) {GATE} h = Mul(g, half) y = Mul(h, x)", True),
        ("z = Div(x, root) e = Erf(z) h = Mul(half, e) g = Add(h, half) y = Mul(x, g)", True),
        (f"h = Mul(x, half) z = Mul(h, root) {GATE} y = Mul(h, g)", True),
        (f"z = Mul(x, root) {GATE} p = Mul(x, g) y = Mul(p, half)", False),
        (f"z = Div(x, root) {GATE} n = Neg(x) p = Mul(n, g) y = Mul(p, half)", False),
    ],
)
def test_gelu_that_is_spelled_out_with_erf(body, is_gelu):
    numbers = {"root": 2**0.5, "inverse": 0.5**0.5, "unit": 1, "half": 0.5}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    module = assert_matches(model_of(f"(float[9] x) => (float[9] y) {{ {body} }}", 11, **constants))
    assert (op_counts(module) == {"Gelu": 1}) == is_gelu


def test_a_left_over_erf_reaches_no_file_and_no_target():
    module = load(one_node("Erf", [4]))
    for text in circleopt.to_text(module), circleopt.to_text(module.main):
        assert sum(op_counts(circleopt.parse(text)).values()) == 11
    assert circleopt.check(module, target="tflite-micro").ok
    assert op_counts(module) == {"Erf": 1} and module.main.module is module
    circleopt.optimize(module, target="tflite-micro")
    assert "Erf" not in op_counts(module)


def test_threads_import_at_once():
    model = model_of("""(float16[n,4] x) => (float16[] y) {
        s = Shape(x)  two = Constant<value_ints=[1,2]>()  t = Mul(s, two)
        e = Erf(x)  c = Concat<axis=1>(e, x)  y = Reshape(c, t)
    }""")
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: circleopt.to_text(load(model)), range(16)))
    assert len(texts) == 1


@pytest.mark.parametrize("mask", ["Where(keep, nought, lowest)", "Identity(given)", "Add(c, c)"])
def test_a_row_that_is_wholly_masked_is_seen_to_be(mask):
    keep = np.array([[1, 0, 1], [0, 0, 0]], bool)
    given = np.where(keep, 0, -np.inf).astype(np.float32)
    model = model_of(
        f"""(float[2,3] x, bool[2,3] keep, float[2,3] given) => (float[2,3] y, bool[2,3] bad) {{
            mask = {mask} product = Mul(x, x) scores = Add(product, mask) p = Softmax(scores)
            bad = IsNaN(p) y = Where(bad, nought, p)
        }}""",
        nought=np.float32(0),
        lowest=np.float32(-np.inf),
        c=given,
    )
    assert_matches(model, [floats(2, 3), keep, given])


def test_attention_that_no_mask_can_hide_needs_no_guard():
    text = """(float[3,3] x) => (float[3,3] y) {
        product = MatMul(x, x) scores = Add(product, c) p = Softmax(scores)
        bad = IsNaN(p) y = Where(bad, nought, p)
    }"""
    module = load(model_of(text, c=floats(3, 3), nought=np.float32(0)))
    assert op_counts(module) == {"BatchMatMul": 1, "Add": 1, "Softmax": 1}


def test_infinities_reach_the_outputs_and_the_tests_for_them():
    text = """(float[2] x) => (float[2] y, bool[2] z) {
        mask = Add(c, c) y = Add(x, mask) z = IsInf(y)
    }"""
    assert_matches(model_of(text, c=np.float32([1, -np.inf])))


@pytest.mark.parametrize(
    ("columns", "operators"),
    [([1, 2], {"Slice", "Concatenation"}), ([-1, 0], {"Concatenation", "Gather"})],
)
def test_assignment_to_a_slice_needs_no_index_for_each_element(columns, operators):
    model = model_of(
        """(float[N,4] x, float[N,2] u) => (float[] y) {
            s = Shape(u) n = Gather(s, s0) r = Range(s0, n, s1) rows = Unsqueeze(r, one)
            a = Expand(rows, s) b = Expand(columns, s) c = Unsqueeze(a, last) d = Unsqueeze(b, last)
            i = Concat<axis=-1>(c, d) y = ScatterND(x, i, u)
        }""",
        **INTS,
        columns=columns,
    )
    for dims in {}, {"N": 3}:
        assert op_counts(load(model, dims=dims)).keys() == operators
    assert_matches(model, {"N": 3})
    # With enough rows, a Gather of a few runs then becomes slices, which XNNPACK takes.
    circleopt.convert(module := load(model, dims={"N": 256}), "tflite")
    circleopt.optimize(module)
    assert op_counts(module).keys() <= {"Slice", "Split", "Concatenation"}


@pytest.mark.parametrize("crossed", [False, True])
def test_indices_that_are_or_are_not_a_grid(crossed):
    grid = np.stack(np.meshgrid([2, 0], [-1, 0, 1], indexing="ij"), -1)
    grid[0, 0, 0] = 2 if crossed else 1
    assert_matches(one_node("GatherND", [3, 4, 2], 20, grid))
    assert_matches(one_node("ScatterND", [3, 4, 2], 20, grid, floats(2, 3, 2)))


def test_arithmetic_on_positions_keeps_its_64_bits():
    text = """(float[T] x) => (int64[] hashed, int64[] total) {
        s = Shape(x) t = Squeeze(s) r = Range(s0, t, s1) hashed = Mul(r, prime) total = ReduceSum(r)
    }"""
    assert_matches(model_of(text, **INTS, prime=1_000_003), {"T": 70_000})


def test_a_size_is_rounded_down_only_where_pytorch_says_that_it_meant_so():
    model = model_of(
        """(float[T] x) => (int64[] half) {
            s = Shape(x) t = Squeeze(s) less = Sub(t, s3) half = Div(less, s2)
        }""",
        **INTS,
    )
    assert "Div" in op_counts(assert_matches(model, {"T": 2}, {"T": 8}))
    origin = "%floordiv = call_function[target=operator.floordiv](args = (%add, 2))"
    model.graph.node[-1].metadata_props.add(key="pkg.torch.onnx.fx_node", value=origin)
    assert "FloorDiv" in op_counts(assert_matches(model, {"T": 8}))


def test_random_numbers_have_the_distribution_asked_for():
    with pytest.warns(CircleOptWarning, match="random"):
        module = load(one_node("RandomNormalLike", ["N", 100], mean=3.0, scale=0.5, seed=1.0))
    (drawn,) = run(module, [floats(100, 100)])
    assert (drawn.mean(), drawn.std()) == pytest.approx((3, 0.5), abs=0.03)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("lowest", [0.5, 9])
def test_non_max_suppression_breaks_ties_as_onnx_does(centred, lowest):
    model = model_of(
        f"""(float[2,N,4] boxes, float[2,3,N] scores) => (int64[] y) {{
            y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, end, overlap, lowest)
        }}""",
        **INTS,
        overlap=np.float32([0.25]),
        lowest=np.float32([lowest]),
    )
    assert_matches(model, [abs(floats(2, 40, 4) * 3).round() + 1, floats(2, 3, 40).round()])


def test_repeated_scatter_indices_are_not_summed():
    text = "(float[4,2] x, int64[3,1] i, float[3,2] u) => (float[] y) { y = ScatterND(x, i, u) }"
    assert_matches(model_of(text), [floats(4, 2), ints([1], [-3], [3]), np.ones((3, 2), "f")])


def test_products_of_high_rank_and_of_integers():
    text = "({0}[2,1,2,1,3,4] x, {0}[3,1,2,4,2] w) => ({0}[] y) {{ y = MatMul(x, w) }}"
    for dtype in "float", "int64":
        assert_matches(model_of(text.format(dtype)))


def test_float16_is_computed_in_float32_and_its_weights_stay_small():
    text = "(float16[2,64] x) => (float16[2,64] y) { p = MatMul(x, w) y = Tanh(p) }"
    model = model_of(text, w=(floats(64, 64) / 8).astype(np.float16))

    def compare(actual, expected):
        assert actual[0].dtype == np.float16
        np.testing.assert_allclose(actual[0], expected[0], atol=2e-3)

    counts = op_counts(assert_matches(model, compare=compare))
    assert counts == {"Cast": 2, "Dequantize": 1, "FullyConnected": 1, "Tanh": 1}


def test_float64_is_never_narrowed_in_silence():
    inside = "(float[3] x) => (float[3] y) { d = Cast<to=11>(x) e = Exp(d) y = Cast<to=1>(e) }"
    with pytest.warns(CircleOptWarning, match="float64"):
        assert_matches(model_of(inside))
    with pytest.warns(CircleOptWarning, match="float64"):
        assert_matches(model_of("(double[3] x) => (double[3] y) { y = Exp(x) }"))
