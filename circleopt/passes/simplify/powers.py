"""Powers in terms of the kernels that LiteRT has vectorized."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Act, Const, Node
from circleopt.passes.simplify.arithmetic import unbroadcast
from circleopt.phase import rewrite
from circleopt.types import DType


@rewrite(op.Pow, op.Square, op.SquaredDifference)
def replace_powers(n: Node) -> Node | None:
    """Replace Square, SquaredDifference and Pow by 2, 3, 0.5, -0.5 or -1 by faster operators."""
    if n.type.dtype is not DType.FLOAT32:
        return None
    match n:
        case op.Square(x):
            return op.Mul(x, x)
        case op.SquaredDifference(x, y) if difference := _difference(x, y):
            return op.Mul(difference, difference)
        case op.Pow(x, Const(uniform=exponent)) if unbroadcast(x, n) is x:
            return _power(x, exponent)
    return None


def _difference(x: Node, y: Node) -> Node | None:
    """x - y or y - x, if the graph computes it anyway."""
    for user in min(x, y, key=lambda operand: len(operand.uses)).users:
        plain = isinstance(user, op.Sub) and user.fused_activation_function is Act.NONE
        if plain and user.operands in ((x, y), (y, x)):
            return user
    return None


def _power(x: Node, exponent: float | None) -> Node | None:
    match exponent:
        case 2:
            return op.Mul(x, x)
        case 3:
            return op.Mul(op.Mul(x, x), x)
        case 0.5:
            return op.Sqrt(x)
        case -0.5:
            return op.Rsqrt(x)
        case -1:
            return op.Div(Const(1.0), x)
    return None
