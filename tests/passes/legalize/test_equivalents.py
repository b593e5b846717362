"""What `--target` makes of a rejected use of each operator, run on LiteRT and on the device."""

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from tests.runtimes import HAS_GPU, HAS_ONERT
from tests.support import model, op_counts, tensor, weights
from tests.targets.probes import build
from tests.targets.support import assert_legalizes, assert_stays_rejected, without
from tools.target_probes import outcome

IMAGE, MARGINS = "%[1, 5, 4, 4]", "[[0, 0], [1, 2], [2, 1], [0, 0]]"
CASES = {
    "onert": [
        "%x = tanh(%[3, 4]); return %x, abs(%x) + 1.0",
        f"transpose_conv([1, 9, 8, 2], $[2, 3, 3, 4], {IMAGE}, $[2], stride_h=2, stride_w=2)",
        f"transpose_conv([1, 17, 5, 2], $[2, 5, 2, 4], {IMAGE}, stride_h=3, padding=VALID)",
        f"transpose_conv([1, 5, 11, 2], $[2, 1, 2, 4], {IMAGE}, stride_w=3, padding=VALID)",
        f"conv2d({IMAGE}, $[6, 3, 3, 2], $[6])",
        f"conv2d({IMAGE}, $[8, 3, 3, 1], $[8], stride_h=2)",
        f"mirror_pad({IMAGE}, {MARGINS}, mode=REFLECT)",
        f"mirror_pad({IMAGE}, {MARGINS}, mode=SYMMETRIC)",
        f"l2_pool2d({IMAGE}, filter_height=2, filter_width=3)",
        f"mean({IMAGE}, [2, 3])",
        "%i = %i32[6]; select_v2(%i < 0, %i + 9, %i)",
        "maximum(%i32[6], 2)",
        "slice(%i32[3, 6], [1, 2], [-1, 3])",
        "reduce_min(%[3, 6], [1])",
        "sign(%[3, 6])",
        "cumsum(%[3, 6], 1, exclusive=true)",
        "cumsum(%[3, 6], 0, reverse=true)",
        "batch_matmul($[2, 4, 6], %[2, 5, 6], adj_y=true)",
        "embedding_lookup(%ids[5], $[7, 6])",
        "reshape(%[3, 6], new_shape=[18])",
    ],
    "litert-gpu": [
        f"%x = conv2d({IMAGE}, $[4, 1, 1, 4], $[4]); return %x, %x * 2.0",
        f"average_pool2d(pad({IMAGE}, {MARGINS}), filter_height=2, filter_width=2)",
        f"conv2d(padv2({IMAGE}, {MARGINS}, 1.5), $[4, 3, 3, 4], $[4], padding=VALID)",
        f"transpose_conv([1, 10, 8, 2], $[2, 3, 3, 4], {IMAGE}, $[2], stride_h=2, stride_w=2)",
        f"depthwise_conv2d({IMAGE}, $[1, 1, 1, 8], $[8], depth_multiplier=2)",
        "%s = split(1, %[3, 8], num_splits=2); %s.0 - %s.1",
        "%s = split(1, %[3, 8], num_splits=2); concatenation([%s.1, %s.0], axis=1)",
        "%x = %[1, 4, 4]; batch_matmul(%x, %x, adj_y=true)",
        "batch_matmul(%[2, 3, 4, 6], %[2, 1, 6, 5])",
        "fully_connected(%[3, 8], %[5, 8], $[5], fused_activation_function=RELU)",
        "select_v2(%bool[3, 6], %[3, 6], $[6])",
        "add(%i32[3, 6], %i32[3, 6], fused_activation_function=RELU6)",
        "gather(dequantize($f16[6, 8]), %ids[3], axis=0)",
        "arg_min(%[3, 6], 1, output_type=i32)",
        "pow(%[3, 6], -2.0)",
        "fill([2, 3], %[])",
    ],
}
INSTALLED = {"onert": HAS_ONERT, "litert-gpu": HAS_GPU}


@pytest.mark.parametrize(("target", "probe"), [(t, p) for t in CASES for p in CASES[t]])
def test_rejected_operator_is_replaced(target, probe):
    module, inputs = build(probe)
    circleopt.convert(module, "circle" if target == "onert" else "tflite")
    assert_legalizes(module, target, inputs, passes=None)
    if INSTALLED[target]:
        assert outcome(target, module, inputs)[0] == "right"


@pytest.mark.parametrize("flag", ["align_corners", "half_pixel_centers", None])
def test_nearest_resize_picks_the_rows_that_the_kernel_does(flag):
    for size in ([1, 1], [3, 21], [14, 5], [10, 49]):
        x = tensor(1, 6, 7, 2)
        y = op.ResizeNearestNeighbor(x, op.i32(size), **({flag: True} if flag else {}))
        assert_legalizes(model(x, y), without(op.ResizeNearestNeighbor))


@pytest.mark.parametrize("mode", op.MirrorPadMode)
def test_mirror_pad_of_a_dynamic_axis(mode):
    x = tensor(1, None, 3)
    y = op.MirrorPad(x, op.i32([[0, 0], [2, 2], [0, 1]]), mode=mode)
    assert_legalizes(model(x, y), without(op.MirrorPad))


def test_transposed_convolution_by_computed_weights_NEG():
    x, filter = tensor(1, 3, 3, 2), tensor(4, 2, 2, 2, name="filter")
    y = op.TransposeConv(op.i32([1, 6, 6, 4]), filter, x, weights(4), stride_h=2, stride_w=2)
    assert_stays_rejected(model([x, filter], y), "onert")


def test_output_that_the_target_lets_operators_read_NEG():
    x = op.Tanh(source := tensor(2, 3))
    module = model(source, [x, op.Atan2(x, op.Const(np.float32(2)))], "tflite")
    circleopt.optimize(module, target="tflite-micro")
    assert op_counts(module) == {"Tanh": 1, "Atan2": 1}
