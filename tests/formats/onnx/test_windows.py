"""Convolutions, pools and Resize with random attributes, on fixed and on dynamic sizes."""

import random

import numpy as np
import pytest

import circleopt
from circleopt.errors import ModelError
from circleopt.nodes import Padding
from tests.formats.onnx.support import (
    assert_matches,
    assert_refused,
    floats,
    load,
    model_of,
    one_node,
)
from tests.support import op_counts, run

SEEDS = range(24)


def check(rng, channels, sizes, op_type, *constants, opset=20, **attributes):
    """With dynamic sizes, only SAME padding may ask for them."""
    assert_matches(one_node(op_type, [2, channels, *sizes], opset, *constants, **attributes))
    axes = dict(zip("DHW", sizes, strict=False))
    model = one_node(op_type, ["N", channels, *axes], opset, *constants, **attributes)
    try:
        load(model)
    except ModelError as error:
        assert "--dim" in str(error) and "SAME" in attributes["auto_pad"]
    else:
        others = {axis: size + rng.randint(1, 3) for axis, size in axes.items()}
        assert_matches(model, {"N": 1, **axes}, {"N": 2, **others})


def random_window(rng, dilated=True):
    count = rng.choice([1, 2, 2, 3])
    kernel = [rng.randint(1, 4) for _ in range(count)]
    attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in kernel]}
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
    else:
        attributes["pads"] = [rng.randrange(size) for size in kernel * 2]
        if dilated and rng.random() < 0.3:
            attributes["dilations"] = [rng.randint(1, 2) for _ in kernel]
    return kernel, [rng.randint(7, 10) for _ in kernel], attributes


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng = random.Random(seed)
    kernel, sizes, attributes = random_window(rng)
    group, depth, outputs = rng.choice([1, 1, 3]), rng.randint(1, 2), rng.randint(1, 2)
    weights, bias = floats(group * outputs, depth, *kernel), [floats(group * outputs)][: seed % 2]
    check(rng, group * depth, sizes, "Conv", weights, *bias, group=group, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    rng = random.Random(seed)
    kernel, sizes, attributes = random_window(rng)
    if not attributes.get("auto_pad", "").startswith("SAME"):
        attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
    group, depth, outputs = rng.choice([1, 1, 3]), rng.randint(1, 2), rng.randint(1, 2)
    weights, bias = floats(group * depth, outputs, *kernel), [floats(group * outputs)][: seed % 2]
    check(rng, group * depth, sizes, "ConvTranspose", weights, *bias, group=group, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pool(op_type, seed):
    rng = random.Random(seed)
    counts_pads = op_type == "AveragePool" and rng.random() < 0.5
    _, sizes, attributes = random_window(rng, dilated=not counts_pads)
    attributes["ceil_mode"] = int("pads" in attributes and rng.random() < 0.5)
    if counts_pads:
        attributes["count_include_pad"] = 1
    check(rng, 2, sizes, op_type, **attributes)


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_resize(seed):
    rng = random.Random(seed)
    mode = rng.choice(["nearest", "nearest", "linear", "linear", "cubic"])
    sizes = [rng.choice([4, 8]) for _ in range(2 if mode == "cubic" else rng.choice([1, 2, 2, 3]))]
    grids = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    attributes = {"mode": mode, "coordinate_transformation_mode": rng.choice(grids)}
    if mode == "nearest":
        attributes["nearest_mode"] = rng.choice(["floor", "floor", "ceil", "round_prefer_floor"])
    scales = np.float32([1, 1, *(rng.choice([0.5, 1.5, 2, 2, 3, 4]) for _ in sizes)])
    check(rng, 2, sizes, "Resize", None, scales, **attributes)


@pytest.mark.parametrize(
    ("mode", "grid"),
    [("linear", grid) for grid in ("half_pixel", "pytorch_half_pixel", "align_corners")]
    + [("nearest", "asymmetric")],
)
def test_resize_to_the_size_of_another_input(mode, grid):
    model = model_of(f"""(float[N,2,H,W] x, float[N,1,A,B] like) => (float[N,2,A,B] y) {{
        leading = Shape<end=2>(x)
        space = Shape<start=2>(like)
        sizes = Concat<axis=0>(leading, space)
        y = Resize<mode="{mode}", nearest_mode="floor", coordinate_transformation_mode="{grid}">(
            x, "", "", sizes)
    }}""")
    assert_matches(model, dict(N=1, H=3, W=4, A=7, B=9), dict(N=2, H=5, W=4, A=1, B=3))  # noqa: C408


def test_col2im_where_no_window_reaches_the_last_row():
    sizes = np.array([7, 6]), np.array([2, 3])
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 0, 2]}
    assert_matches(one_node("Col2Im", ["N", 12, 15], 20, *sizes, **attributes), {"N": 2})


def test_kernels_do_the_padding_and_the_groups_where_they_can():
    model = one_node("Conv", ["N", 4, "H", "W"], 20, floats(8, 1, 3, 3), group=4, pads=[1] * 4)
    module = load(model)
    assert op_counts(module) == {"Transpose": 2, "DepthwiseConv2D": 1}
    assert module.main.operators()[1].padding is Padding.SAME


@pytest.mark.parametrize(
    ("mode", "kernel"), [("nearest", "ResizeNearestNeighbor"), ("linear", "ResizeBilinear")]
)
def test_common_resizes_are_one_kernel_at_any_size(mode, kernel):
    model = one_node("Resize", [1, 2, "H", "W"], 20, None, np.float32([1, 1, 3, 3]), mode=mode)
    assert kernel in op_counts(assert_matches(model, {"H": 41, "W": 5}))


def test_a_lowering_that_needs_a_size_names_the_axis_and_works_once_it_is_frozen():
    model = one_node("MaxPool", [1, 2, "H"], kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER")
    assert_refused(model, "--dim H=SIZE")
    assert load(model, dims={"H": 3}).main.outputs[0].type.shape == (1, 2, 2)
    assert load(model, input_shapes={"x": [1, 2, 5]}).main.outputs[0].type.shape == (1, 2, 3)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_gives_the_first_place_of_each_maximum(order):
    model = model_of(f"""(float[N,2,H,W] x) => (float[] y, int64[] places) {{
        tied = Round(x)
        y, places = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1], ceil_mode=1,
            storage_order={order}>(tied)
    }}""")
    assert_matches(model, {"N": 2, "H": 6, "W": 5}, {"N": 1, "H": 7, "W": 3})


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, corners):
    model = model_of(f"""(float[N,3,H,W] x, float[N,A,4,2] grid) => (float[] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)
    }}""")
    assert_matches(model, {"N": 2, "H": 4, "W": 5, "A": 6})


@pytest.mark.parametrize(
    "body",
    [
        "y = STFT(real, three, window)",
        'y = STFT<onesided=0>(x, three, "", eight)',
        "y = DFT(x, eight)",
        "y = DFT<inverse=1>(x)",
        "y = DFT<onesided=1>(real)",
        "y = DFT<onesided=1, inverse=1>(x)",
    ],
)
def test_spectra(body):
    model = model_of(
        f"(float[N,21,2] x, float[N,21,1] real) => (float[] y) {{ {body} }}",
        three=3, eight=8, window=floats(6),
    )  # fmt: skip
    assert_matches(model, {"N": 2})


def test_a_negative_real_bin_has_a_phase_of_plus_pi():
    model = model_of('(float[1,64,1] x) => (float[] y) { y = STFT(x, n, "", n) }', n=8)
    circleopt.optimize(module := load(model))
    real, imaginary = run(module, [floats(1, 64, 1)])[0][0, :, [0, -1]].reshape(-1, 2).T
    assert (real < 0).any() and ((imaginary > 0) == (real < 0)).all()
    assert np.abs(imaginary).max() < 1e-10


def test_a_long_stride_on_a_dynamic_signal_stays_in_the_delegate():
    text = "(float[N,64,T] x) => (float[] y) { y = ConvTranspose<strides=[8], pads=[4,4]>(x, w) }"
    module = load(model_of(text, w=floats(64, 32, 16) / 8))
    circleopt.optimize(module, target="litert-cpu")
    assert "TransposeConv" not in op_counts(module)
