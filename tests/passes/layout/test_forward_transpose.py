import numpy as np
import pytest

from circleopt import Graph, PhaseRunner, PhaseStrategy
from circleopt import nodes as op
from circleopt.nodes import i32
from circleopt.passes import forward_transpose, infer_shapes
from tests.support import assert_rewrites, model, tensor, weights

PERM = [0, 3, 2, 1]


def transposed_input():
    x = tensor(1, 64, 51, 1)
    return x, op.Transpose(x, i32(PERM))


def run_phase(x, result):
    graph = Graph([x], [result])
    assert PhaseRunner(graph, PhaseStrategy.RESTART).run([infer_shapes, forward_transpose])
    [output] = graph.outputs
    assert isinstance(output.x, op.Transpose)
    assert output.x.type.shape == (1, 1, 51, 64)
    assert output.x.x.type.shape == (1, 64, 51, 1)
    return output.x.x


@pytest.mark.parametrize("binary", [op.Add, op.Mul])
@pytest.mark.parametrize("side", [0, 1])
def test_forward_binary(binary, side):
    x, transpose = transposed_input()
    constant = weights(1, 1, 51, 64)
    moved = run_phase(x, binary(*[constant, transpose][:: 1 - 2 * side]))
    assert type(moved) is binary
    assert moved.operands[1 - side] is x
    assert moved.operands[side].type.shape == (1, 64, 51, 1)
    np.testing.assert_array_equal(moved.operands[side].array, constant.array.transpose(PERM))


def test_forward_abs():
    x, transpose = transposed_input()
    moved = run_phase(x, op.Abs(transpose))
    assert isinstance(moved, op.Abs) and moved.x is x


def test_transpose_is_the_output_NEG():
    x, transpose = transposed_input()
    assert forward_transpose.run(Graph([x], [transpose])) is False


def test_both_operands_are_the_transpose_NEG():
    x, transpose = transposed_input()
    graph = Graph([x], [add := op.Add(transpose, transpose)])
    assert forward_transpose.run(graph) is False
    assert graph.operators() == [transpose, add]


def test_abs_after_relu_NEG():
    x = tensor(1, 64, 51, 1)
    assert forward_transpose.run(Graph([x], [op.Abs(op.Relu(x))])) is False


@pytest.mark.parametrize("binary", [op.Sub, op.Div, op.Maximum, op.Less, op.SquaredDifference])
@pytest.mark.parametrize("shape", [(), (1,), (2,), (4, 1), (3, 1, 2), (3, 4, 2), (5, 1, 4, 1)])
def test_any_broadcast(binary, shape):
    x = tensor(2, 3, 4)
    module = model(x, binary(weights(*shape), op.Transpose(x, i32([1, 2, 0]))))
    assert_rewrites(module, "forward_transpose")
    assert [type(node) for node in module.main.operators()] == [binary, op.Transpose]
