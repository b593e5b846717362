import pytest

from circleopt import nodes as op
from circleopt.nodes import i32
from tests.support import assert_declines, assert_rewrites, model, op_counts, tensor, weights


def projection(split, perm, bias=True):
    x = tensor("batch", 5, 7)
    product = op.FullyConnected(x, weights(24, 7), weights(24) if bias else None)
    return x, product, op.Transpose(op.Reshape(product, i32([-1, 5, *split])), i32(perm))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("split", "perm"),
    [([4, 6], [0, 2, 1, 3]), ([4, 6], [0, 2, 3, 1]), ([3, 2, 4], [2, 0, 3, 1, 4])],
)
def test_project_per_head(split, perm, bias):
    x, _, heads = projection(split, perm, bias)
    module = assert_rewrites(model(x, heads), "project_per_head")
    assert op_counts(module) == {"Reshape": 1, "BatchMatMul": 1, **({"Add": 1} if bias else {})}


@pytest.mark.parametrize("perm", [[1, 0, 2, 3], [2, 1, 0, 3], [0, 1, 3, 2]])
def test_other_orders_NEG(perm):
    x, _, heads = projection([4, 6], perm)
    assert_declines(model(x, heads), "project_per_head")


def test_a_projection_with_another_reader_NEG():
    x, product, heads = projection([4, 6], [0, 2, 1, 3])
    assert_declines(model(x, [heads, product]), "project_per_head")
