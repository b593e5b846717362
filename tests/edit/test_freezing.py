import numpy as np
import pytest

import circleopt
from circleopt import Graph, Type, edit
from circleopt import nodes as op
from circleopt.nodes import Const, Padding, i32
from circleopt.types import DType
from tests.edit.support import assert_refused, described, shapes, signed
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


def assert_frozen(module, change):
    """After the change the saved file has no dynamic tensor, and the answers that it had."""
    original = module.copy()
    change(module)
    saved = circleopt.load(to_bytes(module))
    assert circleopt.inspect(saved).dynamic_tensors == 0
    inputs = random_inputs(saved)
    outputs = run(saved, inputs)
    assert [array.shape for array in outputs] == [n.type.shape for n in saved.main.outputs]
    assert_same_values(outputs, run(original, inputs))
    return saved


def cache():
    past, new = tensor("batch", "past", 4, name="past"), tensor("batch", "seq", 4, name="new")
    return model([past, new], op.Concatenation([past, new], axis=1))


def test_named_axes_freeze_one_by_one():
    module = cache()
    edit.set_dims(module, {"past": 5})
    assert shapes(module.main.outputs) == ["batch, seq + 5, 4"]
    assert_frozen(module, lambda m: edit.set_dims(m, {"batch": 2, "seq": 3}))


def test_a_shape_freezes_its_named_axes_in_other_inputs_too():
    module = signed(cache())
    edit.set_input_shapes(module, {"in0": [2, 7, 4]})
    assert shapes(module.main.inputs + module.main.outputs) == [
        "2, 7, 4", "2, seq, 4", "2, seq + 7, 4",
    ]  # fmt: skip


def test_a_shape_can_name_an_unknown_axis_and_give_a_rank():
    x, y = tensor(None, 3), op.Input(name="y", type=Type("f32"))
    module = model([x, y], op.Add(x, y))
    edit.set_input_shapes(module, {"x": ["n", 3], "y": [3]})
    assert shapes(module.main.outputs) == ["n, 3"]


@pytest.mark.parametrize("change", [edit.freeze_batch, lambda m: edit.set_dims(m, {"batch": 1})])
def test_an_unnamed_batch(change):
    x = tensor(None, None, 3)
    module = model(x, op.Relu(x))
    change(module)
    assert shapes(module.main.outputs) == ["1, ?, 3"]


def test_float_arithmetic_on_sizes_reaches_the_outputs():
    x = tensor(1, "h", "w", 2)
    size = op.Cast(
        op.Slice(op.Shape(x, out_type=DType.INT32), i32([1]), i32([2])), type=Type("f32")
    )
    size = op.Cast(op.Mul(size, Const(1.5)), type=Type("i32"))
    module = model(x, op.ResizeBilinear(x, size))
    saved = assert_frozen(module, lambda m: edit.set_dims(m, {"h": 4, "w": 6}))
    assert shapes(saved.main.outputs) == ["1, 6, 9, 2"]


def test_a_shared_callee_is_frozen_for_each_call():
    inner = tensor(None)
    callee = model(inner, op.Neg(inner)).main
    a, b = tensor("a", name="a"), tensor("b", name="b")
    calls = [
        op.If(Const([True]), [x], then_subgraph=callee, else_subgraph=callee).results[0]
        for x in (a, b)
    ]
    saved = assert_frozen(model([a, b], calls), lambda m: edit.set_dims(m, {"a": 2, "b": 3}))
    assert [shapes(graph.inputs) for graph in saved.graphs] == [["2", "3"], ["2"], ["3"]]


def test_a_loop_keeps_the_size_that_grows_dynamic():
    def carried():
        return [
            tensor(dtype="i32", name="i"),
            tensor(None, name="same"),
            tensor(None, name="grows"),
        ]

    i, same, grows = ports = carried()
    body = model(ports, [op.Add(i, i32(1)), op.Neg(same), op.Concatenation([grows, same], axis=0)])
    ports = carried()
    condition = model(ports, op.Less(ports[0], i32(2)))
    x = tensor("n")
    loop = op.While([i32(0), x, x], cond_subgraph=condition.main, body_subgraph=body.main)
    module = model(x, loop.results[1:])
    edit.set_dims(module, {"n": 3})
    circleopt.optimize(module)
    assert shapes(module.main.outputs) == ["3", "?"]
    assert [array.shape for array in run(module, random_inputs(module))] == [(3,), (9,)]


def test_a_batch_that_is_dynamic_in_name_only():
    x = tensor(None, 2, 2, 3)
    window = {"padding": Padding.SAME, "stride_h": 2, "stride_w": 2}
    module = model(x, op.TransposeConv(i32([1, 4, 4, 5]), weights(5, 2, 2, 3), x, **window))
    edit.freeze_batch(module, 4)
    assert run(module, random_inputs(module))[0].shape == (4, 4, 4, 5)


def test_stored_stand_ins_follow():
    stored = {"shape": (2, 5), "shape_signature": (-1, -1)}
    x = op.Input(name="x", type=Type("f32", [None, None]), extras={"stored_shape": stored})
    module = circleopt.Module(Graph([x], [op.Reshape(x, i32([-1]))]))
    edit.freeze_batch(module, 3)
    graph = circleopt.load(to_bytes(module)).main
    ports = graph.inputs + graph.outputs
    assert [node.extras["stored_shape"]["shape"] for node in ports] == [(3, 5), (15,)]


@pytest.mark.filterwarnings("error")
def test_freezing_leaves_the_description_true():
    edit.set_dims(described(cache()), {"seq": 1})


@pytest.mark.parametrize(
    ("change", "argument", "message"),
    [
        (edit.set_dims, {"seq": 2, "bach": 1}, "'bach'; did you mean 'batch'"),
        (edit.set_dims, {"seq": 0}, "cannot have size 0"),
        (edit.set_dims, {"seq": 2**31}, "cannot have size"),
        (edit.set_dims, {"seq": 2**31 - 1, "past": 9}, "more than a file can hold"),
        (edit.set_input_shapes, {"nw": [1, 1, 4]}, "'nw'; did you mean 'new'"),
        (edit.set_input_shapes, {"new": [1, 4]}, "is not its rank"),
        (edit.set_input_shapes, {"new": [1, 1.5, 4]}, "not an axis size"),
        (edit.set_input_shapes, {"new": [1, 1, 4], "past": [2, 1, 4]}, "batch cannot be both"),
    ],
)
def test_refusals(change, argument, message):
    assert_refused(message, change, cache(), argument)


def test_an_expression_must_agree_with_its_axes():
    a, b = tensor("n", name="a"), tensor("2*n", name="b")
    module = model([a, b], [op.Neg(a), op.Neg(b)])
    assert_refused("comes to 6, not 7", edit.set_input_shapes, module, {"a": [3], "b": [7]})


@pytest.mark.parametrize("path", shared_models("wild/basicpitch*"))
def test_basicpitch_ends_with_no_dynamic_tensor(path):
    def change(module):
        edit.set_input_shapes(module, {"input_2": [1, 43844, 1]})
        circleopt.optimize(module)

    assert "Shape" not in op_counts(assert_frozen(circleopt.load(path), change))


@pytest.mark.parametrize("path", shared_models("wild/support__dilated_conv*"))
def test_paddings_computed_from_the_image_size(path):
    module = circleopt.load(path)
    shape = {module.main.inputs[0].name: np.array([2, 17, 20, 3])}
    assert_frozen(module, lambda m: edit.set_input_shapes(m, shape))
