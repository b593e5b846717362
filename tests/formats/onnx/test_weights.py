"""Float layers with quantized weights: dynamic int8, and 4-bit blocks."""

import ml_dtypes
import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.errors import CircleOptWarning
from tests.formats.onnx.support import expected_of, floats, load, model_of
from tests.support import assert_same_values, op_counts, run, to_bytes

MS = "com.microsoft."


def integers(low, high, shape, dtype):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def converted(model, warning):
    with pytest.warns(CircleOptWarning, match=warning):
        module = load(model)
    circleopt.optimize(module)
    return module


def errors(module, inputs, expected):
    """Relative to the norm, with the built-in kernels and with XNNPACK."""
    results = (run(module, inputs, xnnpack)[0] for xnnpack in (False, True))
    return [error(result, expected) for result in results]


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(np.float32(expected))


def weight_types(module):
    layers = (n for n in module.main.operators() if isinstance(n, op.FullyConnected | op.Conv2D))
    return [str(n.operands[1].type.dtype) for n in layers]


SPELLED_OUT = """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, wz)
                 c = Cast<to=1>(i) t = Mul(s, ws) y = Mul(c, t)"""


@pytest.mark.parametrize(
    "body",
    [
        SPELLED_OUT,
        f"y = {MS}DynamicQuantizeMatMul(x, w, ws, wz)",
        f"q, s, z = DynamicQuantizeLinear(x) y = {MS}MatMulIntegerToFloat(q, w, s, ws, z, wz)",
    ],
)
@pytest.mark.parametrize(
    ("w", "wz", "operators"),
    [
        (integers(-64, 64, (64, 8), np.int8), np.zeros(8, np.int8), 1),
        (integers(0, 128, (64, 8), np.uint8), np.array(70, np.uint8), 1),
        (integers(0, 256, (64, 8), np.uint8), np.array(110, np.uint8), 4),
    ],
)
def test_a_dynamic_product_is_no_further_from_the_float_one(body, w, wz, operators):
    ws = np.float32(np.linspace(0.01, 0.02, 8) if wz.ndim else 0.01)
    model = model_of(f"(float[N,5,64] x) => (float[] y) {{ {body} }}", w=w, ws=ws, wz=wz)
    module, x = converted(model, "dynamically"), floats(2, 5, 64)
    exact = x @ ((np.float32(w) - wz) * ws)
    assert max(errors(module, [x], exact)) <= error(expected_of(model, [x])[0], exact) < 0.01
    assert weight_types(module) == ["i8"] and len(module.main.operators()) == operators


def test_a_product_with_another_scale_than_its_own_stays_exact():
    body = SPELLED_OUT.replace("t = Mul(s, ws)", "u = Neg(s) t = Mul(u, ws)")
    stored = {"w": integers(-64, 64, (64, 8), np.int8), "ws": np.float32(0.01), "wz": np.int8(0)}
    model, x = model_of(f"(float[5,64] x) => (float[] y) {{ {body} }}", **stored), floats(5, 64)
    assert_same_values(run(load(model), [x]), expected_of(model, [x]))


@pytest.mark.parametrize(
    ("attributes", "shape", "high", "stored"),
    [
        ("pads=[2,2], dilations=[2]", (8, 8, 3), 128, ["i8"]),
        ("strides=[2]", (8, 8, 3), 256, ["f32"]),
        ("group=8", (8, 1, 3), 128, []),
    ],
)
def test_a_dynamic_convolution_with_its_bias(attributes, shape, high, stored):
    constants = {"w": integers(0, high, shape, np.uint8), "ws": np.float32(0.01), "b": floats(8)}
    constants |= {"wz": np.uint8(high // 2 - 9), "along": [1, -1, 1]}
    quantized = f"""q, s, z = DynamicQuantizeLinear(x) i = ConvInteger<{attributes}>(q, w, z, wz)
        t = Mul(s, ws) d = Div(b, t) f = Floor(d) n = Cast<to=6>(f) r = Reshape(n, along)
        a = Add(i, r) c = Cast<to=1>(a) y = Mul(c, t)"""
    plain = f"v = DequantizeLinear(w, ws, wz) y = Conv<{attributes}>(x, v, b)"
    model, reference = (
        model_of(f"(float[N,8,T] x) => (float[] y) {{ {body} }}", **constants)
        for body in (quantized, plain)
    )
    module, x = converted(model, "dynamically"), [floats(2, 8, 90)]
    (exact,) = expected_of(reference, x)
    assert max(errors(module, x, exact)) <= 1.05 * error(expected_of(model, x)[0], exact) < 0.01
    assert weight_types(module) == stored and "Cast" not in op_counts(module)


def test_a_dynamically_quantized_lstm():
    model = model_of(
        f"""(float[T,1,16] x) => (float[] y) {{
            y = {MS}DynamicQuantizeLSTM<hidden_size=8, direction="bidirectional">(
                x, w, r, b, "", "", "", "", s, z, s, z)
        }}""",
        w=integers(-64, 64, (2, 16, 32), np.int8),
        r=integers(-64, 64, (2, 8, 32), np.int8),
        b=floats(2, 64),
        s=np.float32([0.004, 0.006]),
        z=np.int8([0, 3]),
    )
    module, x = converted(model, "dynamically"), [floats(6, 1, 16)]
    assert max(errors(module, x, expected_of(model, x)[0])) < 0.01
    assert weight_types(module) == ["i8", "i8"]


def n_bits(depth, block, zeros, rows=16, bits=4):
    count = -(-depth // block)
    scales = floats(rows * count) / 8  # onnxruntime's symmetric scales have either sign
    scales[0] = 0
    return model_of(
        f"""(float[N,S,{depth}] x) => (float[] y) {{
            y = {MS}MatMulNBits<K={depth}, N={rows}, bits={bits}, block_size={block}>(
                x, w, s, {"z" if zeros else '""'}, "", b)
        }}""",
        w=integers(0, 256, (rows, count, block * bits // 8), np.uint8),
        s=scales,
        b=floats(rows),
        **({"z": integers(0, 256, rows * -(-count // 2), np.uint8)} if zeros else {}),
    )


@pytest.mark.parametrize(("depth", "block", "zeros"), [(96, 32, False), (150, 64, True)])
def test_four_bit_weights_with_any_scales_and_zero_points(depth, block, zeros):
    model, x = n_bits(depth, block, zeros), [floats(2, 3, depth)]
    module = converted(model, "4-bit")
    assert max(errors(module, x, expected_of(model, x)[0])) < 0.01
    assert sorted(weight_types(module)) == ["i4", "i8"]


def test_four_bit_weights_take_no_more_room_than_in_onnx():
    model = n_bits(1024, 32, False, rows=256)
    assert len(to_bytes(converted(model, "4-bit"))) <= model.ByteSize()


@pytest.mark.parametrize(("block", "bits", "stored"), [(16, 4, "i8"), (32, 8, "f16")])
def test_other_blocks_take_the_nearest_type_and_say_so(block, bits, stored):
    model, x = n_bits(256, block, False, rows=64, bits=bits), [floats(2, 3, 256)]
    module = converted(model, "other weights are stored as")
    assert max(errors(module, x, expected_of(model, x)[0])) < (0.015 if stored == "i8" else 1e-3)
    largest = max(module.main.nodes, key=lambda n: n.data.size if isinstance(n, op.Const) else 0)
    assert largest.type.dtype == stored


@pytest.mark.parametrize("code", [0, 1])
def test_the_codes_of_bitsandbytes(code):
    body = f"y = {MS}MatMulBnb4<K=48, N=8, block_size=64, quant_type={code}>(x, w, peaks)"
    stored = {"w": integers(0, 256, 192, np.uint8), "peaks": np.linspace(1, 2, 6, dtype="f")}
    model, x = model_of(f"(float[N,48] x) => (float[] y) {{ {body} }}", **stored), [floats(5, 48)]
    assert max(errors(converted(model, "int8"), x, expected_of(model, x)[0])) < 0.015


@pytest.mark.parametrize(
    "body",
    [
        "d = DequantizeLinear<axis=1, block_size=32>(w, s) e = Gather(d, ids) t = Transpose(d) y = MatMul(e, t)",  # noqa: E501
        f"e = {MS}GatherBlockQuantized<block_size=32>(w, ids, s) d = DequantizeLinear<axis=1, block_size=32>(w, s) y = Gemm<transB=1>(e, d)",  # noqa: E501
    ],
)
def test_a_four_bit_table_is_read_and_multiplied_by_from_one_buffer(body):
    stored = {"w": integers(-8, 8, (40, 64), ml_dtypes.int4), "s": floats(40, 2)}
    model = model_of(f"(int64[N] ids) => (float[] y) {{ {body} }}", 21, **stored)
    module, ids = converted(model, "4-bit"), [np.int64([3, 39, -2])]
    assert max(errors(module, ids, expected_of(model, ids)[0])) < 0.01
    assert len({n.data for n in module.main.nodes if isinstance(n, op.Encoded)}) == 1


def test_quantized_attention_rounds_its_operand_once():
    body = f"""q, s, z = DynamicQuantizeLinear(x)
               y = {MS}QAttention<num_heads=2>(q, w, b, s, ws, "", z, wz)"""
    stored = {"w": integers(-64, 64, (16, 48), np.int8), "ws": np.float32(0.004), "wz": np.int8(0)}
    model = model_of(f"(float[N,5,16] x) => (float[] y) {{ {body} }}", **stored, b=floats(48))
    module, x = converted(model, "dynamically"), [floats(2, 5, 16)]
    assert max(errors(module, x, expected_of(model, x)[0])) < 0.01
    assert weight_types(module) == ["i8"] and "Round" not in op_counts(module)
