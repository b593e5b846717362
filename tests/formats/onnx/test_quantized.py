"""QuantizeLinear and DequantizeLinear around float operators become int8 operators."""

from functools import partial

import numpy as np
import pytest

from circleopt.types import DType
from tests.formats.onnx.support import assert_matches, floats, model_of
from tests.support import op_counts

STEP = 0.05


def within_one_step(actual, expected, step=STEP):
    assert (actual[0].shape, actual[0].dtype) == (expected[0].shape, expected[0].dtype)
    assert len(np.unique(expected[0])) > 2
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=1.001 * step)


def quantized_weights(shape, axis, point=0):
    values = np.random.default_rng(0).integers(-127, 128, shape).astype(np.int8)
    scales = np.linspace(0.002, 0.004, shape[axis], dtype=np.float32)
    return {"wq": values, "ws": scales, "wz": np.full(shape[axis], point, np.int8)}


def between(body, zero_type, shape="1,4,6,6", **constants):
    """`body` gets `a`, and gives `b`."""
    offset = 128 * (zero_type is np.uint8)
    ends = {"xs": np.float32(0.03), "xz": zero_type(offset + 3)}
    ends |= {"ys": np.float32(STEP), "yz": zero_type(offset - 20)}
    return model_of(
        f"""(float[{shape}] x) => (float[] y) {{
            q = QuantizeLinear(x, xs, xz) a = DequantizeLinear(q, xs, xz)
            {body}
            r = QuantizeLinear(b, ys, yz) y = DequantizeLinear(r, ys, yz)
        }}""",
        **{**ends, **constants},
    )


def float_operators(module):
    return [type(n).__name__ for n in module.main.operators() if n.type.dtype is DType.FLOAT32]


@pytest.mark.parametrize("zero_type", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("body", "shape", "weights", "axis"),
    [
        (
            "c = Conv<pads=[1,1,1,1], strides=[2,2]>(a, w, bias) b = Relu(c)",
            "1,4,6,6",
            (4, 4, 3, 3),
            0,
        ),
        ("b = Conv<group=4, pads=[1,1,1,1]>(a, w)", "1,4,6,6", (4, 1, 3, 3), 0),
        ("b = Conv<pads=[2,0]>(a, w, bias)", "1,4,9", (4, 4, 3), 0),
        (
            "b = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, w, bias)",
            "1,4,3,3",
            (4, 4, 3, 3),
            1,
        ),
        ("b = Gemm<transB=1>(a, w, bias)", "3,8", (4, 8), 0),
        ("p = MatMul(a, w) b = Add(p, bias)", "2,3,8", (8, 4), 1),
    ],
)
def test_weighted_operators(body, shape, weights, axis, zero_type):
    stored = quantized_weights(weights, axis)
    body = f"""w = DequantizeLinear<axis={axis}>(wq, ws, wz)
               bias = DequantizeLinear<axis=0>(bq, bs) {body}"""
    bias = {"bq": np.int32([4000, -9000, 50, 0]), "bs": stored["ws"] * np.float32(0.03)}
    model = between(body, zero_type, shape, **stored, **bias)
    assert float_operators(assert_matches(model, compare=within_one_step)) == ["Dequantize"]


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[0,1,3,2]>(a) s = Add(a, t) b = Relu(s)",
        "b = Mul(a, a)",
        "b = MatMul(a, a)",
        "b = Concat<axis=1>(a, a)",
        "b = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)",
        "b = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)",
        "b = GlobalAveragePool(a)",
        "b = Sigmoid(a)",
        "b = Softmax<axis=1>(a)",
        "b = HardSwish(a)",
        "b = LeakyRelu<alpha=0.2>(a)",
        "b, other = Split<axis=1, num_outputs=2>(a)",
        'b = Resize<mode="linear">(a, "", scales)',
    ],
)
def test_other_operators(body):
    model = between(body, np.uint8, scales=np.float32([1, 1, 2, 2]))
    assert float_operators(assert_matches(model, compare=within_one_step)) == ["Dequantize"]


def test_hard_sigmoid_is_clamped_by_the_range_of_its_result():
    model = between("b = HardSigmoid<alpha=0.3>(a)", np.uint8)
    assert "Mul" in float_operators(assert_matches(model, compare=within_one_step))
    model = between(
        "b = HardSigmoid<alpha=0.3>(a)", np.uint8, ys=np.float32(1 / 255), yz=np.uint8(0)
    )
    compare = partial(within_one_step, step=1 / 255)
    assert float_operators(assert_matches(model, compare=compare)) == ["Dequantize"]


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        ("c = Conv<pads=[1,1,1,1]>(a, w) b = Relu(c)", "1,4,6,6", (4, 4, 3, 3)),
        ("b = Conv<group=4>(a, w)", "1,4,6,6", (4, 1, 3, 3)),
        ("b = ConvTranspose<strides=[2,2]>(a, w)", "1,4,3,3", (4, 4, 3, 3)),
        ("b = MatMul(a, w)", "2,3,8", (8, 4)),
    ],
)
def test_weights_with_a_zero_point_go_to_the_uint8_kernels(body, shape, weights):
    values = np.random.default_rng(0).integers(0, 256, weights, np.uint8)
    stored = {"wq": values, "ws": np.float32(0.003), "wz": np.uint8(117)}
    model = between(f"w = DequantizeLinear(wq, ws, wz) {body}", np.uint8, shape, **stored)
    assert float_operators(assert_matches(model, compare=within_one_step)) == ["Dequantize"]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("QLinearAdd(q, xs, xz, q, xs, xz, ys, yz)", "3,8"),
        ("QLinearConcat<axis=1>(ys, yz, q, xs, xz, q, xs, xz)", "3,8"),
        ("QLinearLeakyRelu<alpha=0.2>(q, xs, xz, ys, yz)", "3,8"),
        ("QLinearGlobalAveragePool<channels_last=0>(q, xs, xz, ys, yz)", "2,8,2,2"),
        ("QGemm<transB=1, alpha=1.0>(q, xs, xz, wq, ws, wz, bias, ys, yz)", "3,8"),
    ],
)
def test_the_quantized_operators_of_onnxruntime(call, shape):
    stored = quantized_weights((4, 8), 0)
    stored["wq"] //= 2  # without VNNI, onnxruntime's own sums saturate on full weights
    body = f"c = com.microsoft.{call} b = DequantizeLinear(c, ys, yz)"
    model = between(body, np.uint8, shape, **stored, bias=np.int32([4000, -9000, 50, 0]))
    assert float_operators(assert_matches(model, compare=within_one_step)) == ["Dequantize"]


def test_weights_that_no_kernel_takes_leave_the_operator_in_float():
    body = "w = DequantizeLinear<axis=0>(wq, ws, wz) b = Conv(a, w)"
    model = between(body, np.int8, **quantized_weights((4, 4, 1, 1), 0, point=5))
    assert "Conv2D" in float_operators(assert_matches(model, compare=within_one_step))


def test_operators_on_the_stored_values_see_plain_integers():
    model = model_of(
        """(float[2,3] x) => (float[] y, uint8[] q) {
            q = QuantizeLinear(x, s, z) p = Pad(q, pads) y = DequantizeLinear(p, s, z)
        }""",
        s=np.float32(0.03),
        z=np.uint8(100),
        pads=[0, 1, 0, 1],
    )
    assert_matches(model)


@pytest.mark.parametrize(
    "body",
    [
        "p = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(q)",
        "p, rest = Split<axis=1, num_outputs=2>(q)",
        "p = Slice(q, one, three, one)",
        "p = Gather<axis=2>(q, three)",
    ],
)
def test_stored_values_that_are_only_copied_stay_quantized(body):
    body += " b = DequantizeLinear(p, xs, xz)"
    model = between(body, np.uint8, one=[1], three=[3])
    assert float_operators(assert_matches(model, compare=within_one_step)) == ["Dequantize"]


def test_q_linear_conv_on_an_integer_input():
    stored = quantized_weights((4, 4, 3, 3), 0)
    stored["wq"] //= 2  # without VNNI, onnxruntime's own sums saturate on full weights
    model = model_of(
        """(uint8[1,4,5,5] x) => (float[] y) {
            r = QLinearConv(x, xs, z, wq, ws, wz, ys, z, bias) y = DequantizeLinear(r, ys, z)
        }""",
        **stored,
        xs=np.float32(0.01),
        ys=np.float32(STEP),
        z=np.uint8(120),
        bias=np.int32([9000, -9000, 0, 1]),
    )
    x = (floats(1, 4, 5, 5) * 40 + 128).clip(0, 255).astype(np.uint8)
    module = assert_matches(model, [x], compare=within_one_step)
    assert "Conv2D" in op_counts(module).keys() - float_operators(module)


def test_integer_products_are_exact_past_the_reach_of_float32():
    rng = np.random.default_rng(0)
    text = "(uint8[2,3000] x) => (int32[] y) { y = MatMulInteger(x, w, z) }"
    model = model_of(text, w=rng.integers(200, 256, (3000, 3), np.uint8), z=np.uint8(3))
    assert_matches(model, [rng.integers(0, 256, (2, 3000), np.uint8)])


def rounded(name, low, high):
    """Nodes and constants that round `name` to 256 steps over a range, as `name`r."""
    scale = (high - low) / 255
    nodes = f"""{name}q = QuantizeLinear({name}, {name}s, {name}z)
                {name}r = DequantizeLinear({name}q, {name}s, {name}z)"""
    return nodes, {f"{name}s": np.float32(scale), f"{name}z": np.uint8(round(-low / scale))}


@pytest.mark.parametrize(
    ("steps", "kernel"),
    [
        ([("Div(a, root)", None), ("Erf({})", (-1, 1)), ("Add({}, one)", (0, 2)),
          ("Mul(a, {})", (-0.4, 8)), ("Mul({}, half)", None)], "Gelu"),
        # The quantizer has folded Clip(0, 6) into the range.
        ([("Add(a, three)", (0, 6)), ("Mul(a, {})", (-2.3, 24)), ("Div({}, six)", None)],
         "HardSwish"),
        ([("Add(a, three)", (0, 7)), ("Mul(a, {})", (-2.3, 28)), ("Div({}, six)", None)], None),
    ],
)  # fmt: skip
def test_an_activation_that_is_rounded_at_every_step_becomes_its_kernel(steps, kernel):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "six": 6}
    body, last, constants = "", "a", {name: np.float32(x) for name, x in numbers.items()}
    for index, (call, limits) in enumerate(steps):
        body, last = f"{body} t{index} = {call.format(last)}", f"t{index}"
        if limits:
            nodes, parameters = rounded(last, *limits)
            body, last, constants = f"{body} {nodes}", f"{last}r", constants | parameters
    model = between(f"{body} b = Identity({last})", np.uint8, "256", **constants)
    module = assert_matches(model, [np.linspace(-4, 4, 256, dtype="f")], compare=within_one_step)
    assert op_counts(module).keys() & {"Gelu", "HardSwish"} == ({kernel} if kernel else set())
    assert not kernel or float_operators(module) == ["Dequantize"]


def test_a_wide_depthwise_filter_stays_integer():
    body = "w = DequantizeLinear<axis=0>(wq, ws, wz) b = Conv<group=32, pads=[3,3,3,3]>(a, w)"
    model = between(body, np.uint8, "1,32,16,16", **quantized_weights((32, 1, 7, 7), 0))
    module = assert_matches(model, compare=within_one_step)
    assert float_operators(module) == ["Dequantize"] and "DepthwiseConv2D" not in op_counts(module)


def test_a_transposed_convolution_of_dynamic_size_stays_integer():
    body = "w = DequantizeLinear<axis=1>(wq, ws, wz) b = ConvTranspose<strides=[2,2]>(a, w)"
    model = between(body, np.uint8, "1,4,H,W", **quantized_weights((4, 3, 3, 3), 1))
    module = assert_matches(model, {"H": 4, "W": 5}, compare=within_one_step)
    assert float_operators(module) == ["Dequantize"] and "TransposeConv" not in op_counts(module)


@pytest.mark.parametrize("zero_type", [np.int8, np.uint8])
def test_attention_leaves_no_slow_integer_kernel(zero_type):
    body = """s = Softmax(a) sq = QuantizeLinear(s, ps, pz) p = DequantizeLinear(sq, ps, pz)
              b = MatMul(p, a)"""
    lowest = zero_type(np.iinfo(zero_type).min)
    model = between(body, zero_type, "2,64,64", ps=np.float32(1 / 256), pz=lowest)
    module = assert_matches(model, compare=within_one_step)
    assert {"Softmax", "BatchMatMul"} <= set(float_operators(module))


def test_copies_of_uint8_values_need_no_shift_back_and_forth():
    body = "f = Flatten(q) t = Transpose(f) c = DequantizeLinear(t, xs, xz) b = Add(c, c)"
    module = assert_matches(between(body, np.uint8, "2,4,3"), compare=within_one_step)
    assert op_counts(module)["Quantize"] == 1


def test_a_large_hardswish_stays_integer_and_in_the_delegate():
    module = assert_matches(between("b = HardSwish(a)", np.uint8, "8,256"), compare=within_one_step)
    assert float_operators(module) == ["Dequantize"] and "HardSwish" not in op_counts(module)


def test_a_layer_after_an_erf_is_integer():
    body = """e = Erf(a) eq = QuantizeLinear(e, xs, xz) d = DequantizeLinear(eq, xs, xz)
              w = DequantizeLinear<axis=0>(wq, ws, wz) b = Conv(d, w)"""
    model = between(body, np.uint8, **quantized_weights((4, 4, 1, 1), 0))
    assert "Conv2D" not in float_operators(assert_matches(model, compare=within_one_step))
