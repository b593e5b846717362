import numpy as np
import pytest

import circleopt
from circleopt import CircleOptWarning, Quantization, Type, edit
from circleopt import nodes as op
from circleopt.nodes import Padding, i32
from tests.edit.support import assert_refused, call_signature, described, names, shapes, signed
from tests.support import (
    assert_same_values,
    model,
    op_counts,
    random_inputs,
    run,
    shared_models,
    tensor,
    to_bytes,
    weights,
)

INT8 = Type("i8", None, Quantization(0.5, 3))


def conv(x):
    return op.Conv2D(x, weights(4, 3, 3, 4), padding=Padding.SAME, stride_h=1, stride_w=1)


def channel_first(*shape):
    x = tensor(*shape)
    y = op.Transpose(conv(op.Transpose(op.Neg(x), i32([0, 2, 3, 1]))), i32([0, 3, 1, 2]))
    return signed(model(x, op.Tanh(y, name="y")))


def pair():
    a, b = tensor(2, name="a"), tensor(2, name="b")
    return signed(model([a, b], op.Relu(op.Sub(a, b, name="inner"), name="y")))


def test_renaming_is_all_at_once_and_signatures_follow():
    module = pair()
    edit.rename(module, {"a": "b", "b": "a", "out0": "inner"})
    graph = circleopt.load(to_bytes(module)).main
    assert names(graph.inputs + graph.outputs) == ["b", "a", "inner"]
    assert names(graph.operators()) == ["inner'", "inner"]
    found = call_signature(module, b=np.float32([5, 5]), a=np.float32([1, 2]))
    assert found["inner"].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"y": "z", "a": "b"}, "would be named 'b'"),
        ({"a": "in1"}, "would be named 'in1'"),
        ({"a": "p", "in0": "q"}, "cannot be both"),
        ({"inner": "z"}, "no input or output is named 'inner'"),
        ({"a": ""}, "is no name"),
    ],
)
def test_bad_names(mapping, message):
    assert_refused(message, edit.rename, pair(), mapping)


def assert_channel_last(module):
    original = module.copy()
    edit.set_io_layout(module, "nhwc")
    circleopt.optimize(module)
    assert "Transpose" not in op_counts(module)
    inputs = random_inputs(original)

    def moved(arrays):
        return [a.transpose(0, 2, 3, 1).copy() if a.ndim == 4 else a for a in arrays]

    assert_same_values(run(module, moved(inputs)), moved(run(original, inputs)))


def test_a_plain_cnn_ends_with_no_transpose():
    module = channel_first("n", 4, 5, 6)
    assert_channel_last(module)
    saved = circleopt.load(to_bytes(module))
    ports = saved.main.inputs + saved.main.outputs
    assert (names(ports), shapes(ports)) == (["x", "y"], ["n, 5, 6, 4"] * 2)
    assert call_signature(saved, in0=np.zeros((2, 5, 6, 4), np.float32))["out0"].shape == (
        2,
        5,
        6,
        4,
    )


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ({"outputs": False}, ["1, 5, 6, 4", "1, 4, 5, 6"]),
        ({"inputs": False}, ["1, 4, 5, 6", "1, 5, 6, 4"]),
    ],
)
def test_one_side_alone(sides, expected):
    module = described(channel_first(1, 4, 5, 6))
    with pytest.warns(CircleOptWarning, match="TFLITE_METADATA"):
        edit.set_io_layout(module, **sides)
    assert shapes(module.main.inputs + module.main.outputs) == expected


def test_a_model_that_is_channel_last_stays_whatever_its_sizes():
    module = channel_first(1, 4, 4, 4)
    edit.set_io_layout(module)
    once = to_bytes(module)
    with pytest.warns(CircleOptWarning, match="layout stays"):
        edit.set_io_layout(module)
    assert to_bytes(module) == once


def test_ports_of_unknown_layout_are_taken_for_nchw():
    x = tensor(1, 2, 3, 4)
    with pytest.warns(CircleOptWarning, match="layout of 'x', 'x', 'y'"):
        assert_channel_last(model(x, [x, op.Neg(x, name="y")]))


@pytest.mark.parametrize(
    "path", shared_models("zoo/resnet18.circle", "zoo/unet.circle", "quantized/resnet18*ai8*")
)
def test_real_cnns_end_with_no_transpose(path):
    assert_channel_last(circleopt.load(path))


def test_stripping_tells_the_scales():
    x = tensor(3)
    module = signed(model(x, op.Dequantize(op.Relu(op.Quantize(x, type=INT8)), name="y")))
    assert edit.strip_io_quantization(module) == dict.fromkeys("xy", INT8.with_shape([3]))
    graph = circleopt.load(to_bytes(module)).main
    assert names(graph.inputs + graph.outputs) == ["x", "y"]
    assert op_counts(module) == {"Relu": 1}
    assert call_signature(module, in0=np.int8([-9, 3, 9]))["out0"].tolist() == [3, 3, 9]


def test_an_input_that_is_also_read_as_float_stays():
    x = tensor(3)
    module = model(x, [op.Dequantize(op.Quantize(x, type=INT8), name="y"), op.Neg(x)])
    with pytest.warns(CircleOptWarning, match="'x' stays f32"):
        assert list(edit.strip_io_quantization(module)) == ["y"]


def test_nothing_to_strip():
    with pytest.warns(CircleOptWarning, match="nothing to strip"):
        assert edit.strip_io_quantization(pair()) == {}


@pytest.mark.parametrize("path", shared_models("wild/mlperf__model_ToyCar*"))
def test_a_real_model_answers_the_same_with_the_scales_applied_outside(path):
    original, module = circleopt.load(path), circleopt.load(path)
    taken, given = (type.quantization for type in edit.strip_io_quantization(module).values())
    (stored,) = random_inputs(module)

    def real(array, quantization):
        return (array.astype(np.float32) - quantization.zero_points[0]) * quantization.scales[0]

    outputs = [real(y, given) for y in run(module, [stored])]
    assert_same_values(outputs, run(original, [real(stored, taken)]))


SEGMENTER = """def @main(%image: f32[1, 6, 8, 3], %mask: f32[1, 6, 8, 1], %apart: f32[1, 2, 3, 4]) {
  %scores = max_pool2d(%image, filter_height=1, filter_width=1, stride_h=1, stride_w=1)
  %classes = arg_max(%scores * %mask, i32[] {3})
  (expand_dims(%classes, i32[] {3}), reshape(%classes, [1, 6, 8, 1]), -%apart)
}"""


@pytest.mark.parametrize("sides", [{}, {"inputs": False}, {"outputs": False}])
def test_mask_and_class_map_of_a_channel_last_model_stay(sides):
    module = circleopt.parse(SEGMENTER)
    before = to_bytes(module)
    with pytest.warns(CircleOptWarning, match="layout stays"):
        edit.set_io_layout(module, **sides)
    assert to_bytes(module) == before


def test_channel_first_mask_and_class_map_move_beside_a_channel_last_image():
    module = circleopt.parse("""def @main(%image: f32[1, 6, 8, 3], %mask: f32[1, 1, 6, 8]) {
      %scores = max_pool2d(%image, filter_height=1, filter_width=1, stride_h=1, stride_w=1)
      expand_dims(arg_max(transpose(%scores, [0, 3, 1, 2]) * %mask, i32[] {1}), i32[] {1})
    }""")
    edit.set_io_layout(module)
    ports = module.main.inputs + module.main.outputs
    assert shapes(ports) == ["1, 6, 8, 3", "1, 6, 8, 1", "1, 6, 8, 1"]
