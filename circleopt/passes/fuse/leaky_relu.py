"""LeakyRelu and PRelu, however they are spelled: found by following the slopes around zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.affine import compact, f32, read_once, values_of
from circleopt.passes.fuse.formulas import both_ways, number
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType
from circleopt.types.dtype import Array

_REACH = 5


class _TwoSlopes(NamedTuple):
    """A function of x with one slope below zero and another above."""

    x: Node
    below: Array
    above: Array
    exact: bool = True
    """Whether one multiplication by a slope gives the same bits."""

    @property
    def rounds(self) -> bool:
        return not all(np.isin(slope, (-1, 0, 1)).all() for slope in (self.below, self.above))


def _two_slopes(n: Node, reach: int = _REACH) -> _TwoSlopes | None:
    def operand(x: Node) -> _TwoSlopes:
        inner = reach and read_once(x) and _two_slopes(x, reach - 1)
        return inner or _TwoSlopes(x, np.ones(()), np.ones(()))

    found = _before_activation(n, operand) if n.type.dtype is DType.FLOAT32 else None
    if found is None or activation_of(n) not in (Act.NONE, Act.RELU):
        return None
    if isinstance(n, op.Relu) or activation_of(n) is Act.RELU:
        return found._replace(below=np.minimum(found.below, 0), above=np.maximum(found.above, 0))
    return found


def _before_activation(n: Node, operand: Callable[[Node], _TwoSlopes]) -> _TwoSlopes | None:
    match n:
        case op.Relu():
            return operand(n.x)
        case op.Neg() | op.Abs():
            f = operand(n.x)
            if isinstance(n, op.Neg):
                return f._replace(below=-f.below, above=-f.above)
            return f._replace(below=-abs(f.below), above=abs(f.above))
        case op.Mul():
            for y, constant in both_ways(n):
                if (values := values_of(constant)) is not None and values.ndim <= 3:
                    f = operand(y)
                    exact = f.exact and not f.rounds
                    return f._replace(below=f.below * values, above=f.above * values, exact=exact)
            return None
        case op.Select() | op.SelectV2():
            return _selected(n, operand)
        case op.Add() | op.Sub() | op.Maximum() | op.Minimum():
            if sides := _sides(n, operand):
                (a, b), (left, right) = sides, _COMBINED[type(n)]
                picks = isinstance(n, op.Maximum | op.Minimum)
                adds = (a.below * b.below).any() or (a.above * b.above).any()
                exact = a.exact and b.exact and (picks or not (adds and (a.rounds or b.rounds)))
                return _TwoSlopes(a.x, left(a.below, b.below), right(a.above, b.above), exact)
    return None


def _sides(
    n: op.Binary | op.Select | op.SelectV2, operand: Callable[[Node], _TwoSlopes]
) -> list[_TwoSlopes]:
    """The slopes of both operands, if they are functions of the same x. A zero has slopes 0."""
    sides = [None if number(y) == 0 else operand(y) for y in (n.x, n.y)]
    sources = {side.x for side in sides if side}
    if len(sources) != 1:
        return []
    zero = _TwoSlopes(sources.pop(), np.zeros(()), np.zeros(()))
    return [side or zero for side in sides]


_COMBINED: dict[type, tuple[np.ufunc, np.ufunc]] = {
    op.Add: (np.add, np.add),
    op.Sub: (np.subtract, np.subtract),
    op.Maximum: (np.minimum, np.maximum),
    op.Minimum: (np.maximum, np.minimum),
}


def _selected(
    n: op.Select | op.SelectV2, operand: Callable[[Node], _TwoSlopes]
) -> _TwoSlopes | None:
    match n.condition:
        case op.Greater(x, zero) | op.GreaterEqual(x, zero) if number(zero) == 0:
            sides = _sides(n, operand)[::-1]
        case op.Less(x, zero) | op.LessEqual(x, zero) if number(zero) == 0:
            sides = _sides(n, operand)
        case _:
            return None
    # A NaN fails the comparison, so a zero in the last place stops it. A Relu would not.
    if not sides or sides[0].x is not x or number(n.y) == 0:
        return None
    exact = all(side.exact for side in sides)
    return _TwoSlopes(x, sides[0].below, sides[1].above, exact)


def _negative_slope(n: Node, context: Context) -> tuple[Node, Array] | None:
    """x, and the slope below zero, if `n` is x above zero."""
    if isinstance(n, op.Binary) and not any(
        isinstance(y, _PARTS) and read_once(y) for y in n.operands
    ):
        return None
    found = _two_slopes(n)
    if found is None or found.x.type != n.type or not np.allclose(found.above, 1, 0, 1e-7):
        return None
    if not found.exact and context.rounding.feeds_rounding(n):
        return None
    slope = compact(found.below)
    return (found.x, slope) if np.isfinite(slope).all() and (slope != 1).any() else None


_ROOTS = (op.Add, op.Sub, op.Maximum, op.Minimum, op.Select, op.SelectV2)
_PARTS = (op.Mul, op.Relu, op.Maximum, op.Minimum)


@rewrite(*_ROOTS)
def fuse_prelu(n: Node, context: Context) -> Node | None:
    """Turn arithmetic that scales only the negative values into a PRelu."""
    if not n.type.rank or (found := _negative_slope(n, context)) is None:
        return None
    x, slope = found
    return op.PRelu(x, f32(slope if slope.ndim else slope[None]))


@rewrite(*_ROOTS)
def fuse_leaky_relu(n: Node, context: Context) -> Node | None:
    """Turn arithmetic that scales the negative values by one number into a LeakyRelu."""
    if (found := _negative_slope(n, context)) is None or found[1].ndim:
        return None
    x, slope = found
    return op.LeakyRelu(x, alpha=float(slope)) if slope else op.Relu(x)
