"""Normalizing in two steps, where the variances differ too much for sixteen bits.

The int16 Rsqrt interpolates in a table of 512 entries, so it is far off for an operand near zero,
and small squares round to nothing. A first, rough step brings all rows to a like size. Its error
does not matter, since the second measures what it gave.
"""

from __future__ import annotations

from collections.abc import Mapping

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.graph import Graph
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.affine import f32
from circleopt.quantization.layers import is_float
from circleopt.quantization.statistics import Histogram
from circleopt.shape_infer import typed

_WIDEST_SPREAD = 16  # the largest variance over the smallest
_GAIN = 64  # by how much one rough step lessens that
_MOST_STEPS = 3


def variances(graph: Graph) -> list[Node]:
    """The operand of each Rsqrt that normalizes."""
    return [n.x for n in graph.operators() if isinstance(n, op.Rsqrt) and _parts(n)]


def normalize_in_steps(graph: Graph, seen: Mapping[Node, Histogram]) -> None:
    for n in graph.operators():
        if not (isinstance(n, op.Rsqrt) and n.x in seen and (parts := _parts(n))):
            continue
        x, mean, epsilon = parts
        low, high = seen[n.x].low, seen[n.x].high
        steps: list[Node] = []
        while high > _WIDEST_SPREAD * low > 0 and len(steps) < _MOST_STEPS:
            floor = high / _GAIN
            steps.append(op.Rsqrt(op.Add(mean, f32(floor))))
            x = op.Mul(x, steps[-1])
            mean = mean.with_fields(x=op.Mul(x, x), name="")
            # Epsilon counts only in the smallest rows, and those were divided by about this.
            low, high, epsilon = low / (low + floor), 1, epsilon / floor
        if steps:
            factor: Node = op.Rsqrt(op.Add(mean, f32(epsilon)))
            for step in steps:
                factor = op.Mul(factor, step)
            graph.replace(n, typed(factor))


def _parts(n: Node) -> tuple[Node, op.Mean | op.Sum, float] | None:
    """Of rsqrt(mean(x * x) + epsilon): x, the mean, and epsilon."""
    match n:
        case op.Rsqrt(op.Add(op.Mean() | op.Sum() as mean, Const(uniform=float(epsilon))) as sum):
            plain = activation_of(sum) is activation_of(mean.x) is Act.NONE
            if not (plain and is_float(n) and mean.keep_dims and sum.type == mean.type):
                return None
            match mean.x:
                case op.Square(x):
                    return x, mean, epsilon
                case op.Mul(x, y) if x is y:
                    return x, mean, epsilon
                case op.SquaredDifference(x, y):
                    return op.Sub(x, y), mean, epsilon
    return None
