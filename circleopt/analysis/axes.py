"""Which axes an operator works along, and the arithmetic of permutations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.errors import ShapeError
from circleopt.nodes import Node
from circleopt.types import Dim, DType


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def single_axis(node: Node, rank: int | None) -> int | None:
    """The axis that an operand names, counted from the front."""
    known = ints(node)
    if known is None or rank is None:
        return None
    if len(known) != 1:
        raise ShapeError(f"one axis is needed, not {list(known)}")
    return axis_of(known[0], rank)


def reduced_axes(n: op.Reduce) -> list[int] | None:
    """The axes that a reduction removes: counted from the front, sorted, each once."""
    axes, rank = ints(n.axes), n.x.type.rank
    if axes is None or rank is None:
        return None
    return sorted({axis_of(axis, rank) for axis in axes}) if rank else []


Perm = tuple[int, ...]


@cache
def identity(rank: int) -> Perm:
    return tuple(range(rank))


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def compose(first: Sequence[int], then: Sequence[int]) -> Perm:
    """The perm of a Transpose by `first` followed by one by `then`."""
    return tuple([first[axis] for axis in then])


def moves_data(shape: Sequence[Dim], perm: Sequence[int]) -> bool:
    """Whether a Transpose of this shape does more than a Reshape could."""
    wide = [axis for axis in perm if shape[axis] != 1]
    return wide != sorted(wide)


def permutation(n: op.Transpose) -> tuple[int, ...] | None:
    """A Transpose's perm without negative axes, if it is a constant that kernels read rightly."""
    perm = n.perm.ints if isinstance(n.perm, op.Const) else None
    if perm is None or n.perm.type.dtype is not DType.INT32:
        return None
    rank = len(perm) if n.x.type.rank is None else n.x.type.rank
    axes = tuple([axis + rank if axis < 0 else axis for axis in perm])
    if sorted(axes) != list(range(rank)):
        raise ShapeError(f"perm {list(perm)} does not reorder {rank} axes")
    return axes
