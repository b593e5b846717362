import numpy as np

from circleopt import Type
from circleopt import nodes as op
from circleopt.nodes import Const
from tests.passes.simplify.graphs import built, const
from tests.support import assert_declines, assert_rewrites, weights


def test_duplicate_constants_merge():
    module = built((99,), lambda x: op.Mul(op.Add(x, weights(99)), weights(99)))
    assert_rewrites(module, "remove_duplicate_const")
    assert sum(isinstance(node, Const) for node in module.main.nodes) == 1


# Every value here lies on each grid, so that even these passes keep the answers.


def test_constants_that_differ_only_in_their_last_element_NEG():
    other = Const(np.arange(99) == 98, type=Type("f32"))
    module = built((99,), lambda x: op.Mul(op.Add(x, const(0, 99)), other))
    assert_declines(module, "remove_duplicate_const")
