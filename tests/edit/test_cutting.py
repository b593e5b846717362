import numpy as np
import pytest

import circleopt
from circleopt import CircleOptWarning, Graph, Module, edit
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from tests.edit.support import assert_refused, call_signature, described, names, signed
from tests.support import model, op_counts, random_inputs, run, shared_models, tensor, to_bytes

VALUES = np.array([1, -2], np.float32)


def chain():
    a, b = tensor(2, name="a"), tensor(2, name="b")
    first = op.Neg(a, name="block/first")
    second = op.Add(first, b, name="block/second")
    return signed(model([a, b], [op.Relu(second, name="y"), op.Abs(b, name="z")]))


def test_new_outputs_drop_the_rest():
    module = chain()
    edit.cut(module, outputs=["block/first"])
    assert (names(module.main.inputs), op_counts(module)) == (["a"], {"Neg": 1})
    assert call_signature(module, in0=VALUES)["block/first"].tolist() == [-1, 2]


def test_new_inputs_come_before_the_old_ones_that_are_still_needed():
    module = chain()
    edit.cut(module, inputs=["block/first"], outputs=["block/second", "out0"])
    graph = circleopt.load(to_bytes(module)).main
    assert names(graph.inputs + graph.outputs) == ["block/first", "b", "block/second", "y"]
    found = call_signature(module, **{"block/first": VALUES, "in1": VALUES})
    assert {k: v.tolist() for k, v in found.items()} == {"block/second": [2, -4], "out0": [2, 0]}


def test_one_result_of_several_can_be_fed():
    x = tensor(4)
    split = op.Split(i32(0), x, num_splits=2)
    module = model(x, op.Sub(op.Out(split, 0, name="low"), op.Out(split, 1, name="high")))
    edit.cut(module, inputs=["low"])
    assert run(module, [VALUES, np.arange(4, dtype=np.float32)])[0].tolist() == [-1, -5]


def test_a_custom_operator_and_a_callee_go_with_the_part_that_is_cut_off():
    inner, x = tensor(2), tensor(2)
    callee = model(inner, op.Neg(inner)).main
    raw = op.Relu(x, name="raw")
    call = op.If(Const([True]), [raw], then_subgraph=callee, else_subgraph=callee)
    module = model(x, op.Custom(call.results, custom_code="PostProcess").results[0])
    edit.cut(module, outputs=["raw"])
    assert (op_counts(module), len(module.graphs)) == ({"Relu": 1}, 1)


def test_state_that_is_still_read_is_still_written():
    x = tensor(2)
    statements, value = [], x
    for name in ("first", "second"):
        handle = op.VarHandle(shared_name=name)
        value = op.Add(op.ReadVariable(handle, type=x.type), value, name=f"after_{name}")
        statements.append(op.AssignVariable(op.VarHandle(shared_name=name), op.Neg(value)))
    module = Module(Graph([x], [value], keep=statements))
    edit.cut(module, outputs=["after_first"])
    assigned = [n for n in module.main.operators() if isinstance(n, op.AssignVariable)]
    assert [node.resource.shared_name for node in assigned] == ["first"]


def test_the_description_becomes_untrue():
    with pytest.warns(CircleOptWarning, match="TFLITE_METADATA"):
        edit.cut(described(chain()), outputs=["y"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": ["block/secnd"]}, "did you mean 'block/second'"),
        ({"outputs": ["first"]}, "did you mean 'block/first'"),
        ({"inputs": ["block/second"], "outputs": ["z"]}, "no output depends on 'block/second'"),
        ({"outputs": "y"}, "in a list"),
    ],
)
def test_refusals(arguments, message):
    assert_refused(message, edit.cut, chain(), **arguments)


def test_a_name_that_two_tensors_have():
    x = tensor(2)
    module = model(x, op.Abs(op.Neg(op.Relu(x, name="t"), name="t"), name="y"))
    assert_refused("2 tensors are named 't'", edit.cut, module, outputs=["t"])


@pytest.mark.parametrize("path", shared_models("wild/mlperf__kws_ref_model.tflite"))
def test_the_halves_of_a_real_model_give_what_the_whole_does(path):
    whole, front, back = (circleopt.load(path) for _ in range(3))
    middle = whole.main.operators()[4].name
    edit.cut(front, outputs=[middle])
    edit.cut(back, inputs=[middle])
    inputs = random_inputs(whole)
    np.testing.assert_array_equal(run(back, run(front, inputs)), run(whole, inputs))
