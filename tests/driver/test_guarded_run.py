"""What a run gives up to keep a promise about its whole result."""

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.driver.promises import operator_kinds
from circleopt.rewriting.passes import graph_pass
from circleopt.shape_infer import typed


@graph_pass
def make_square(graph):
    products = [node for node in graph.operators() if isinstance(node, op.Mul)]
    for node in products:
        graph.replace(node, typed(op.Square(node.x)))
    return bool(products)


def test_a_pass_that_undoes_the_legalizer_is_skipped():
    module = circleopt.parse("def @main(%x: f32[4]) { square(%x) }")
    with pytest.warns(circleopt.CircleOptWarning, match="skipped make_square"):
        circleopt.optimize(module, [make_square], target=circleopt.Target("dsp", {op.Mul: []}))
    assert operator_kinds(module) == {"MUL": 1}
