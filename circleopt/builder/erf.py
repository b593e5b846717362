"""The error function, which no kernel computes."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Const, Node


def erf(x: Node) -> Node:
    """tanh(x * R(x²)), with a relative error under 4e-7 in float32.

    R is the rational function of degree 3 over 2 that minimizes that error. As a continued
    fraction it takes the fewest operators, and nothing cancels or needs a clamp.
    """
    square = op.Mul(x, x)
    inner = op.Div(Const(57.457827), op.Add(square, Const(7.727705)))
    outer = op.Div(Const(0.50697476), op.Add(op.Add(square, Const(2.643784)), inner))
    ratio = op.Add(op.Mul(square, op.Add(outer, Const(0.052468255))), Const(1.1283793))
    return op.Tanh(op.Mul(x, ratio))
