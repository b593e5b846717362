import sys

import numpy as np
import pytest

import circleopt
from circleopt import CircleOptError, Graph, Module, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from tests.support import model, op_counts, tensor, to_bytes


def test_operands_have_names_and_uses():
    x = tensor(3)
    square = op.Mul(x, x)
    total = op.Add(square, y=x)
    Graph([x], [total])
    assert (total.x, total.y) == total.operands == (square, x)
    assert list(x.uses) == [(square, 0), (square, 1), (total, 1)]
    assert x.users == [square, total]


def test_making_a_node_touches_no_graph():
    x = tensor(3)
    graph = Graph([x], [op.Abs(x)])
    op.Neg(x)
    assert len(x.uses) == 1 and len(graph.operators()) == 1


def test_replace_all_uses_spares_the_new_node():
    x = tensor(3)
    first, second = op.Abs(x), op.Neg(x)
    graph = Graph([x], [first, second])
    graph.replace_all_uses(x, between := op.Relu(x))
    assert first.x is second.x is between and between.x is x
    assert graph.operators() == [between, first, second]


def test_replace_hands_on_the_name_and_erases_what_died():
    x = tensor(3)
    old = op.Add(op.Abs(x), Const(1.0), name="sum")
    graph = Graph([x], [old])
    graph.replace(old, new := op.Neg(x))
    assert new.name == "sum" and old.graph is None
    assert set(graph.nodes) == {x, new, graph.outputs[0]}


def test_an_operator_lives_while_any_result_is_read():
    x = tensor(4)
    split = op.Split(i32(0), x, num_splits=2)
    graph = Graph([x], [split.results[1]])
    assert op.Out(split, 1) is split.results[1]
    assert not graph.erase_dead() and graph.operators() == [split]


def test_stateful_operators_stay_and_keep_their_order():
    x = tensor(3)
    handle = op.VarHandle(shared_name="state", type=Type("resource", ()))
    before = op.ReadVariable(handle, type=x.type)
    assign = op.AssignVariable(handle, x)
    after = op.ReadVariable(handle, type=x.type)
    module = Module(Graph([x], [op.Sub(after, before)], keep=[before, assign, after]))
    circleopt.optimize(module)
    assert module.main.operators()[1:4] == [before, assign, after]


def test_a_cycle_is_an_error():
    x = tensor(3)
    first = op.Abs(x)
    graph = Graph([x], [second := op.Neg(first)])
    graph.set_operand(first, 0, second)
    with pytest.raises(CircleOptError, match="depends on its own result"):
        graph.ordered()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: op.Add(x), "needs its 'y'"),
        (lambda x: op.Add(x, 1.0), "must be a node"),
        (lambda x: op.Mean(x, i32(0), keepdims=True), "did you mean 'keep_dims'"),
        (lambda x: op.Concatenation(x), "one sequence"),
        (lambda x: Graph([], [op.Abs(x)]), "not among the inputs"),
        (lambda x: [Graph([x], [x]), Graph([x], [x])], "in another graph"),
    ],
)
def test_mistakes_in_building(build, message):
    with pytest.raises(CircleOptError, match=message):
        build(tensor(3))


def test_new_operands_drop_the_shape_unless_a_type_is_given():
    x = tensor(3)
    node = model(x, op.Abs(x)).main.outputs[0].x
    assert node.with_fields(x=op.Neg(x)).type.shape is None
    assert node.with_fields(x=op.Neg(x), type=node.type).type.shape == (3,)


def test_python_numbers_become_32_bit():
    assert [str(Const(v).type) for v in (1, [1.5], 1 << 40, np.int64(1))] == [
        "i32[]",
        "f32[1]",
        "i64[]",
        "i64[]",
    ]


def test_a_chain_far_past_the_recursion_limit():
    end = x = tensor(2, 3)
    length = 3 * sys.getrecursionlimit()
    for _ in range(length):
        end = op.Transpose(op.Sin(end), i32([1, 0]))
    module = circleopt.load(to_bytes(model(x, end).copy()))
    circleopt.optimize(module)
    assert op_counts(module) == {"Sin": length}
