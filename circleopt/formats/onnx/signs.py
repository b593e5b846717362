"""Which integers cannot be negative. Knowing it saves guards, and keeps sizes known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from circleopt import nodes as op
from circleopt.nodes import Const, Node
from circleopt.types import Dim, DType, dim

_REACH = 10
_KEEP_SIGNS = (op.Selects, op.BroadcastTo, op.Tile, op.Cumsum, op.Sum)


def is_non_negative(size: Dim, sizes: Iterable[Dim] = ()) -> bool:
    """Whether an expression of axes is 0 or more, given that these other `sizes` are."""
    positive = [dim.symbols(each)[0] for each in sizes if _rules_out_zero(each)]
    size = dim.substitute(size, {name: dim.add(dim.symbol(name), 1) for name in positive})
    lowest = _at_zero(size)
    return is_monotonic(size) and isinstance(lowest, int) and lowest >= 0


def _at_zero(size: Dim) -> Dim:
    return dim.substitute(size, dict.fromkeys(dim.symbols(size), 0))


def _rules_out_zero(size: Dim) -> bool:
    """Whether it has one axis, and is negative where that is 0, as 2 * length - 1 is."""
    return len(dim.symbols(size)) == 1 and isinstance(lowest := _at_zero(size), int) and lowest < 0


def is_monotonic(size: Dim) -> bool:
    """Whether an expression of axes never gets smaller as they get longer."""
    return size is not None and all(
        coefficient > 0
        and all(
            isinstance(atom, str)
            or (isinstance(atom.denominator, int) and is_non_negative(atom.numerator))
            for atom in monomial
        )
        for monomial, coefficient in dim.terms_of(size).items()
        if monomial
    )


def never_negative(x: Node, reach: int = _REACH) -> bool:
    """Whether the operators that compute `x` show that it is 0 or more."""
    if x.content and all(map(is_non_negative, x.content)):
        return True
    sources: Sequence[Node]
    match x:
        case Const():
            return bool((x.array >= 0).all())
        case op.Out(op.TopKV2(), index=1) | op.ArgMax() | op.ArgMin() | op.Where() | op.Shape():
            return True
        case op.Cast(source):
            if source.type.dtype not in (DType.INT32, DType.INT64):
                return source.type.dtype in (DType.BOOL, DType.UINT8)
            sources = [source]
        case op.Concatenation(sources) | op.Pack(sources):
            pass
        case op.Add(y, z) | op.Mul(y, z) | op.Minimum(y, z) | op.FloorDiv(y, z) | op.Div(y, z):
            sources = [y, z]
        case op.Range(y, _, z) | op.SelectV2(_, y, z):
            sources = [y, z]
        case op.Maximum(y, z):
            return reach > 0 and (never_negative(z, reach - 1) or never_negative(y, reach - 1))
        case op.FloorMod(_, source):
            sources = [source]
        case _ if isinstance(x, _KEEP_SIGNS):
            sources = [vars(x)["x"]]
        case _:
            return False
    return reach > 0 and all(never_negative(source, reach - 1) for source in dict.fromkeys(sources))
