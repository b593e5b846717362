"""Reading float arithmetic as a formula, so that a pattern need not list its spellings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.axes import named_axes
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.affine import read_once, values_of
from circleopt.types import DType
from circleopt.types.dtype import Array

PRODUCTS = (op.Mul, op.Div)
_REACH = 6
_ONE = np.ones(())


def number(n: Node | None) -> float | None:
    """The value of a float constant whose elements are all the same."""
    values = values_of(n)
    return float(values) if values is not None and values.ndim == 0 else None


def close(found: Sequence[float] | None, wanted: Sequence[float]) -> bool:
    """Equal within the precision to which people write down constants."""
    if found is None or len(found) != len(wanted):
        return False
    return all(math.isclose(a, b, rel_tol=2e-5) for a, b in zip(found, wanted, strict=True))


def is_bare(n: Node) -> bool:
    """Whether it gives floats, and no fused activation changes them."""
    return n.type.dtype is DType.FLOAT32 and activation_of(n) is Act.NONE


def is_inner(n: Node) -> bool:
    """Whether a pattern may absorb `n`: a float with one user and no fused activation."""
    return read_once(n) and is_bare(n)


def both_ways(n: op.Binary) -> tuple[tuple[Node, Node], ...]:
    return (n.x, n.y), (n.y, n.x)


def beside_number(n: op.Binary) -> tuple[Node, float] | None:
    """The operands of a commutative operator, one of which is a `number`."""
    return next(((x, value) for x, y in both_ways(n) if (value := number(y)) is not None), None)


class Product(NamedTuple):
    """A constant times powers of nodes."""

    constant: Array
    powers: dict[Node, float]

    def times(self, other: Product, power: int = 1) -> Product:
        powers = dict(self.powers)
        for node, own in other.powers.items():
            powers[node] = powers.get(node, 0) + own * power
        return Product(self.constant * other.constant**power, powers)

    def pair(self, first: float, second: float) -> list[tuple[Node, Node]]:
        """The ways to read it as two nodes with these powers."""
        if len(self.powers) != 2:
            return []
        a, b = self.powers
        wanted = first, second
        return [(x, y) for x, y in ((a, b), (b, a)) if (self.powers[x], self.powers[y]) == wanted]


def has_two_factors(n: Node) -> bool:
    """A quick test that most Muls of a model fail: they scale one layer by a constant."""
    if not isinstance(n, PRODUCTS) or n.type.dtype is not DType.FLOAT32:
        return False
    others = [x for x in (n.x, n.y) if not isinstance(x, Const)]
    return len(others) == 2 or any(isinstance(x, PRODUCTS) and read_once(x) for x in others)


def product(n: Node, reach: int = _REACH) -> Product:
    """`n`, before its own activation, read through the operators that only it reads."""

    def factor(x: Node) -> Product:
        if (values := values_of(x)) is not None and values.ndim <= 1 and values.all():
            return Product(values, {})
        return product(x, reach - 1) if reach and is_inner(x) else Product(_ONE, {x: 1})

    match n:
        case op.Mul(x, y) | op.Div(x, y):
            return factor(x).times(factor(y), 1 if isinstance(n, op.Mul) else -1)
        case op.Square(x):
            return Product(_ONE, {x: 2})
        case op.Sqrt(x) | op.Rsqrt(x):
            return Product(_ONE, {x: 0.5 if isinstance(n, op.Sqrt) else -0.5})
        case op.Pow(x, y) if power := number(y):
            return Product(_ONE, {x: power})
    return Product(_ONE, {n: 1})


def polynomial(n: Node, x: Node, reach: int = _REACH) -> list[float] | None:
    """The coefficients, lowest first, of `n` before its own activation as a function of `x`."""

    def term(operand: Node) -> list[float] | None:
        if operand is x:
            return [0, 1]
        if (value := number(operand)) is not None:
            return [value]
        return polynomial(operand, x, reach - 1) if reach and is_inner(operand) else None

    match n:
        case op.Add() | op.Sub() | op.Mul() | op.Div() | op.Pow():
            if (a := term(n.x)) is None or (b := term(n.y)) is None:
                return None
        case op.Square() if a := term(n.x):
            return list(np.convolve(a, a))
        case _:
            return None
    match n:
        case op.Add() | op.Sub():
            sign = 1 if isinstance(n, op.Add) else -1
            return [p + sign * q for p, q in zip_longest(a, b, fillvalue=0)]
        case op.Mul():
            return list(np.convolve(a, b))
        case op.Div() if len(b) == 1 and b[0]:
            return [p / b[0] for p in a]
        case op.Pow() if a == [0, 1] and b in ([2], [3]):
            return [0.0] * int(b[0]) + [1.0]
    return None


def reduction(n: Node, cls: type[op.Reduce]) -> tuple[Node, list[int]] | None:
    """Operand and axes, but for those of size 1, if `n` is such a reduction that keeps them."""
    if not isinstance(n, cls) or not n.keep_dims or not isinstance(n.axes, Const):
        return None
    if (axes := named_axes(n)) is None or (shape := n.x.type.shape) is None:
        return None
    return n.x, [axis for axis in axes if shape[axis] != 1]


def along_rows(n: Node, cls: type[op.Reduce]) -> Node | None:
    """The operand of a `reduction` over the last axis."""
    found = reduction(n, cls)
    return found[0] if found and found[1] == [(n.type.rank or 0) - 1] else None


def squared(n: Node | None) -> Node | None:
    """What `n` is the square of."""
    match n:
        case op.Square(x):
            return x
        case op.Mul(x, y) if x is y and is_bare(n):
            return x
        case op.Pow(x, y) if number(y) == 2 and x.type.shape == n.type.shape:
            return x
    return None
