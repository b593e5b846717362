"""The kinds of fault in defaults/, each in other shapes, on inputs that would show them."""

# ruff: noqa: E501 (each case is one line)

import numpy as np
import pytest

from tests.driver.test_defaults import assert_keeps_promises, converted, feed_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def literal(values):
    values = np.asarray(values, np.float32)
    return f"f32{list(values.shape)} {{{', '.join(map(str, values.reshape(-1)))}}}"


def check(text, *inputs, passes=None):
    module = converted(text, "tflite")
    assert_keeps_promises(module, feed_of(module, [np.asarray(x) for x in inputs]), passes)


def on_x(body, shape):
    return f"def @main(%x: f32{list(shape)}) {{\n{body}\n}}"


W = literal(normal(4, 8))
ZEROS = "f32[4] {0}"
LOOP = """
def @main(%x: f32[1, 8]) {{
  %n, %y = while(0, {start}, cond_subgraph=@more, body_subgraph=@step)
  {end}
}}
def @more(%i: i32[], %v: f32[1, 8]) {{ %i < 2 }}
def @step(%i: i32[], %v: f32[1, 8]) {{ return %i + 1, {step} }}
"""


@pytest.mark.parametrize(
    "text",
    [
        on_x("ceil(-(%x / 41))", [1, 8]),
        on_x("round(%x / 82)", [1, 8]),
        on_x("floor_div(%x / 41, 1.0)", [1, 8]),
        on_x("floor_mod(%x / 41, 1.0)", [1, 8]),
        on_x("bitcast(%x / 41, type=i32[1, 8])", [1, 8]),
        on_x("equal(%x / 41, f32[8] {1, 2, 3, 4, 5, 6, 7, 8})", [1, 8]),
        on_x("floor(sum(pad(%x / 41, [[0, 1], [0, 0]]), [0]))", [1, 8]),
        on_x(f"floor(fully_connected(%x / 41, {literal(np.eye(8))}))", [1, 8]),
        on_x("floor(%x * 0.1 * 0.24390244)", [1, 8]),
        on_x("floor(%x * 0.7 + abs(%x) * 0.3)", [1, 8]),
        on_x("floor(relu(%x) + minimum(-%x, 0.0) * 0.1 * 0.24390244 - %x)", [1, 8]),
        LOOP.format(start="%x / 41", step="floor(%v)", end="%y"),
        LOOP.format(start="%x * 41", step="%v / 41", end="floor(%y)"),
    ],
)
def test_rounding(text):
    check(text, np.float32([[41, 82, 123, 164, 205, 246, 287, 328]]))


@pytest.mark.parametrize(
    "body",
    [
        "select_v2(%x >= 0, %x, 0.0)",
        "select_v2(0.0 < %x, %x, 0.0)",
        "select_v2(%x > 0, %x, f32[2, 8] {0})",
        "select_v2(%x > 0, %x, zeros_like(%x))",
        "select(%x > 0, %x, f32[2, 8] {0})",
        "select_v2(logical_not(%x > 0), 0.0, %x)",
        "select_v2(%x > 0, %x, 0.0) + select_v2(%x < 0, %x, 0.0) * 0.1",
        "select_v2(equal(%x, %x), %x, 0.0)",
        "select_v2(%x < 6, select_v2(%x > 0, %x, 0.0), 6.0)",
        "maximum(%x, 0.0)",
        "maximum(%x, -inf)",
        "maximum(%x * 2, 0.0)",
        "maximum(tanh(%x), 0.0)",
        "maximum(log(%x), 0.0)",
        "maximum(sqrt(%x) - 1, 0.0)",
        "minimum(maximum(%x + 1, 0.0), 6.0)",
        "maximum(minimum(%x * %x, 6.0), 0.0)",
        "minimum(relu(%x), 6.0)",
        "minimum(maximum(%x * 2, -1.0), 1.0)",
        "maximum(%x, 0.0) + minimum(%x, 0.0) * 0.1",
        "%x + maximum(-%x, 0.0)",
        f"maximum(fully_connected(%x, {W}), 0.0)",
        "minimum(pow(%x, -0.5), 100)",
        "minimum(%x / sqrt(abs(%x)), 100)",
        "tanh(1 / sqrt(%x * %x + 1e-6))",
        "tanh(1 / sqrt(%x * %x + 1e-40))",
    ],
)
def test_nan_and_infinity(body):
    x = normal(2, 8)
    x[0, :6] = np.nan, np.inf, -np.inf, 0, 1e30, 1e-40
    module = converted(on_x(body, [2, 8]), "tflite")
    assert_keeps_promises(module, feed_of(module, [x])._replace(name="on NaN and infinity"))


@pytest.mark.parametrize(
    ("body", "mean"),
    [
        (f"fully_connected(%x - 3, {W}, {ZEROS})", 3),
        (f"fully_connected((%x - 1) * 7, {W})", 1),
        (f"fully_connected(3 - %x, {W})", 3),
        (f"fully_connected(abs(%x) - 3, {W})", 3),
        (f"fully_connected(fully_connected(%x, {literal(np.eye(8))}, f32[8] {{-20}}), {W})", 20),
        (f"mean(fully_connected(%x - 1000, {W}), [0])", 1000),
        (
            f"fully_connected(%x - 20, {W}) + fully_connected(%x - 20, {literal(normal(4, 8, seed=1))})",
            20,
        ),
        ("(%x - 20) * 3 * 0.7", 20),
        ("(%x - 20) * 3 + 0.01", 20),
        ("((%x - 20) / 7 - 0.001) * 3", 20),
    ],
)
def test_cancellation(body, mean):
    check(on_x(body, [4, 8]), normal(4, 8) * np.float32(5e-4) + np.float32(mean))


@pytest.mark.parametrize(
    "body",
    [
        f"fully_connected(%x, {literal(normal(4, 8) * 1e-30)}) * 1e-12",
        f"fully_connected(%x * 1e-12, {literal(normal(4, 8) * 1e-30)})",
        f"fully_connected(fully_connected(%x, {literal(normal(8, 8) * 1e-21)}), {literal(normal(4, 8) * 1e-21)})",
        f"%x * {literal(normal(8) * 1e-30)} * 1e-12",
        f"%x * {literal(normal(4, 8) * 1e-30)} * 1e-12",
        "%x / 1e21 / 1e21",
    ],
)
def test_subnormal_weights(body):
    check(on_x(body, [4, 8]), normal(4, 8) * np.float32(1e30))


@pytest.mark.parametrize(
    "body",
    [
        "%u: f32[1], %i: i32[6] = unique(%x, idx_out_type=i32)\nshape(%u, out_type=i32)",
        "%u: f32[1], %i: i32[6] = unique(%x, idx_out_type=i32)\nmean(%u, [0])",
        "%u: f32[6], %i: i32[6] = unique(%x, idx_out_type=i32)\nreverse_v2(reverse_v2(%u, [0]) * 2, [0])",
        "%at: i64[0, 1] = where(%x > 0)\nconcatenation(%at, i64[1, 1] {7}, axis=0)",
        "%at: i64[1, 1] = where(%x > 0)\nreshape(transpose(%at, [1, 0]), [-1]) + %at",
        "%at: i64[1, 1] = where(%x > 0)\n%c: i64[1, 1] = gather(concatenation(%at, %at * %at, axis=1), [1], axis=1)\n-%c",
        "%at: i64[1, 1] = where(%x > 0)\n%s: i64[] = squeeze(%at)\nshape(%s, out_type=i32)",
        "%r: f32[1] = range(0.0, reduce_max(%x, [0]), 0.5)\nsum(%r, [0])",
        "%f: f32[1] = fill(reshape(arg_max(%x, 0, output_type=i32), [1]), 2.0)\nsum(%f, [0])",
        "%n = arg_max(%x, 0, output_type=i32)\n%v: f32[1], %i: i32[1] = top_k_v2(%x, %n)\nsum(%v, [0])",
        "%n = arg_max(%x, 0, output_type=i32)\n"
        f"%i: i32[1], %k: i32[] = non_max_suppression_v4({literal(np.arange(24).reshape(6, 4))}, %x, %n, 0.5, -9.0)\n"
        "sum(gather(%x, %i), [0])",
        "%y: i64[1, 1] = if (reduce_max(%x, [0]) > 0) {\n%at: i64[1, 1] = where(%x > 0)\n%at\n} else { i64[1, 1] {0} }\n"
        "shape(%y, out_type=i32)",
    ],
)
def test_sizes_that_depend_on_data(body):
    check(on_x(body, [6]), np.float32([1, -2, 1, 3, -1, 2]))


FILTER = literal(normal(2, 3, 3, 2))
CENTRED = "%v - mean(%v, [0], keep_dims=true) * 0.5"
SIGNED = """
def @main(%x: f32[1, 8]) {{ {main} }}
def @other(%v: f32[1, 8]) {{ {other} }}
"""


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (on_x("transpose(%x + f32[1, 1, 4] {1, 2, 3, 4}, [1, 0, 2])", [1, 3, 4]), [2, 3, 4]),
        (on_x("transpose(%x * f32[1, 1, 4] {1, 2, 3, 4}, [0, 2, 1])", [1, 1, 4]), [1, 2, 4]),
        (on_x("sum(batch_mat_mul(%x, f32[1, 4, 2] {3}), [0])", [1, 3, 4]), [2, 3, 4]),
        (on_x("sign(gather(%x, [1, 2], axis=1))", [1, 4]), [3, 4]),
        (
            on_x(
                "sign(strided_slice(%x, [0, 1], [0, 3], [1, 1], begin_mask=1, end_mask=1))", [1, 4]
            ),
            [3, 4],
        ),
        (on_x("strided_slice(%x, [0, 0], [1, 4], [1, 1]) + 1", [1, 4]), [3, 4]),
        (on_x("reverse_v2(%x, [0]) + 1", [1, 4]), [3, 4]),
        (on_x("softmax(expand_dims(squeeze(%x), 0)) + 1", [1, 4, 3]), [3, 4, 3]),
        (on_x("transpose(expand_dims(squeeze(%x * 2), -1), [1, 0])", [1, 4, 1]), [1, 5, 1]),
        (on_x("sum(%x, [1]) / 4", [1, 4]), [1, 6]),
        (on_x("%x + zeros_like(%x)", [1, 4]), [1, 6]),
        (on_x("%x / cast(gather(shape(%x, out_type=i32), 1), type=f32)", [1, 4]), [1, 6]),
        (
            on_x("%a, %b = split_v(%x, [2, -1], 1, num_splits=2)\nreturn sign(%a), -%b", [1, 4]),
            [1, 6],
        ),
        (on_x("resize_bilinear(%x, [4, 4]) + 1", [1, 4, 4, 2]), [1, 6, 6, 2]),
        (
            on_x(
                "average_pool2d(%x, padding=VALID, stride_h=4, stride_w=4, filter_height=4, filter_width=4)",
                [1, 4, 4, 2],
            ),
            [1, 8, 8, 2],
        ),
        (
            on_x(
                f"conv2d(resize_nearest_neighbor(%x, [32, 32]), {FILTER}, f32[2] {{1}}, padding=SAME)",
                [1, 16, 16, 2],
            ),
            [2, 16, 16, 2],
        ),
        (
            on_x(
                "%v = %x + 1\nif (reduce_max(%x, [0, 1]) > 0) { " + CENTRED + " } else { -%v }",
                [1, 8],
            ),
            [3, 8],
        ),
        (on_x("sum(if (reduce_max(%x, [0, 1]) > 0) { %x + 1 } else { -%x }, [0])", [1, 8]), [3, 8]),
        (LOOP.format(start="%x", step=CENTRED, end="sum(%y, [0])"), [3, 8]),
        (SIGNED.format(main="sum(@other(%x), [0])", other=CENTRED), [3, 8]),
        (
            on_x(
                '%s = var_handle(shared_name="s")\nassign_variable(%s, %x)\n%v: f32[1, 8] = read_variable(%s)\n'
                + CENTRED,
                [1, 8],
            ),
            [3, 8],
        ),
        ("def @main(%x: f32[1, 0]) { concatenation(%x, f32[1, 2] {1, 2}, axis=1) + 1 }", [1, 3]),
    ],
)
def test_resizing(text, shape):
    check(text, normal(*shape))
