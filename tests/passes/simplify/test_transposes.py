import numpy as np

from circleopt.nodes import Add, Const, Dequantize, Relu, Reshape, Transpose, i32
from circleopt.types import Quantization, Type
from tests.support import assert_declines, assert_rewrites, model, tensor, weights


def test_stacked_transposes_compose_in_order():
    x = tensor(2, 3, 4)
    y = Transpose(Transpose(x, i32([1, 2, 0])), i32([0, 2, 1]))
    module = assert_rewrites(model(x, y), "remove_redundant_transpose", Transpose=1)
    assert module.main.outputs[0].x.perm.ints == (1, 0, 2)


def test_inverse_transposes_cancel():
    x = tensor(None, 3, 4)
    y = Relu(Transpose(Transpose(x, i32([1, 2, 0])), i32([-1, 0, 1])))
    assert_rewrites(model(x, y), "remove_redundant_transpose", Relu=1)


def test_transpose_that_reinterprets_its_scale_NEG():
    x = tensor(2, 3, dtype="i8", scale=0.5)
    rescaled = Transpose(x, i32([1, 0]), type=Type("i8", None, Quantization(0.25)))
    assert_declines(model(x, Relu(Transpose(rescaled, i32([1, 0])))), "remove_redundant_transpose")


def test_perm_given_at_run_time_NEG():
    x, perm = tensor(2, 2), tensor(2, dtype="i32", name="perm")
    y = Transpose(Transpose(x, perm), i32([1, 0]))
    assert_declines(model([x, perm], y), "remove_redundant_transpose")


def test_transposed_constant_is_stored_so():
    x = tensor(4, 2, 3)
    y = Add(x, Transpose(weights(2, 3, 4), i32([2, 0, 1])))
    assert_rewrites(model(x, y), "fold_transpose", Add=1)


def test_quantized_axis_follows_a_folded_transpose():
    x = tensor(3, 4, 2)
    type = Type("i8", None, Quantization([0.1, 0.2, 0.3], axis=1))
    stored = Const(np.arange(24).reshape(2, 3, 4), type=type)
    y = Add(x, Transpose(Dequantize(stored), i32([1, 2, 0])))
    module = assert_rewrites(model(x, y), "fold_transpose", Add=1, Dequantize=1)
    assert module.main.outputs[0].x.y.x.type.quantization.axis == 0


def test_fold_transpose_of_an_input_NEG():
    x = tensor(2, 3)
    assert_declines(model(x, Transpose(x, i32([1, 0]))), "fold_transpose")


def test_moving_unit_axes_is_a_reshape():
    x = tensor(None, 8, 1, 1, dtype="i8", scale=0.5, zero_point=3)
    y = Transpose(x, i32([0, 2, 3, 1]))
    assert_rewrites(model(x, y), "substitute_transpose_to_reshape", Reshape=1)


def test_unknown_size_is_not_one_NEG():
    x = tensor(None, None, 8)
    assert_declines(model(x, Transpose(x, i32([1, 0, 2]))), "substitute_transpose_to_reshape")


def test_reshapes_merge_and_vanish():
    x = tensor(None, 6)
    y = Relu(Reshape(Reshape(x, i32([-1, 2, 3])), i32([-1, 6])))
    assert_rewrites(model(x, y), ["remove_redundant_reshape", "remove_unnecessary_reshape"], Relu=1)


def test_reshape_that_changes_the_shape_NEG():
    x = tensor(2, 6)
    passes = ["remove_redundant_reshape", "remove_unnecessary_reshape"]
    assert_declines(model(x, Reshape(x, i32([6, 2]))), passes)


def test_reshape_that_parts_an_output_from_an_input_NEG():
    x = tensor(2, 6)
    assert_declines(model(x, Reshape(x, i32([2, 6]), name="y")), "remove_unnecessary_reshape")
