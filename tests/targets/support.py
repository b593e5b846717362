"""Checking a legalization by value."""

import circleopt
from circleopt import Target
from circleopt.nodes import Node
from circleopt.targets.target import rejections
from tests.support import assert_same_values, op_counts, random_inputs, run, to_bytes


def without(*classes):
    """A target that runs all but these operators."""
    return Target("picky", {Node: [lambda n: "it is missing" if isinstance(n, classes) else None]})


def highest_rank(module):
    return max(node.type.rank or 0 for graph in module.graphs for node in graph.nodes)


def assert_legalizes(module, target, inputs=None, passes=(), **expected_ops):
    """Nothing stays rejected, the answers stay, and a second run changes nothing.

    Legalization runs alone unless `passes` is None, which adds the default pipeline.
    """
    dynamic = any(node.type.static_shape is None for node in module.main.inputs)
    feeds = [inputs] if inputs else [random_inputs(module, size) for size in (3, 5)[: 1 + dynamic]]
    expected = [run(module, feed) for feed in feeds]
    assert rejections(module, target), "there was nothing to legalize"
    assert circleopt.optimize(module, passes, target=target).target.rejections == []
    if expected_ops:
        assert op_counts(module) == expected_ops
    for feed, values in zip(feeds, expected, strict=True):
        assert_same_values(run(module, feed), values)
    assert_settled(module, passes, target=target)
    return module


def assert_settled(module, passes=None, **options):
    """Saved, loaded and optimized again, it is the same file."""
    saved = to_bytes(module)
    again = circleopt.load(saved)
    assert circleopt.optimize(again, passes, **options).passes == {}
    assert to_bytes(again) == saved


def assert_stays_rejected(module, target):
    before, problems = to_bytes(module), rejections(module, target)
    assert problems
    assert circleopt.optimize(module, [], target=target).target.rejections == problems
    assert to_bytes(module) == before
