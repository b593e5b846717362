"""Which axes an operator works along, and the arithmetic of permutations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.errors import ShapeError
from circleopt.nodes import Node, i32
from circleopt.types import Dim, DType, Shape, dim


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


Axes: TypeAlias = tuple[int, ...]
Perm: TypeAlias = tuple[int, ...]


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


# Where each operator names its axes. Gather's `axis` is an option, and Split's is an operand.
_AXIS_OPTION = (op.Concatenation, op.Gather, op.OneHot, op.Pack, op.Unpack)
_AXIS_OPERAND = (op.ArgMax, op.ArgMin, op.Cumsum, op.ExpandDims, op.ReverseV2, op.Split, op.SplitV)
_ADDS_AXIS = (op.ExpandDims, op.OneHot, op.Pack)  # these count it among the result's axes


def named_axes(n: Any) -> list[int] | None:
    """The axes that an operator works along: counted from the front, sorted, each once."""
    if isinstance(n, op.Reduce):
        axes, rank = ints(n.axes), n.x.type.rank
    elif isinstance(n, _AXIS_OPTION + _AXIS_OPERAND):
        axes = ints(n.axis) if isinstance(n, _AXIS_OPERAND) else (n.axis,)
        data: Any = n.x if isinstance(n, op.Split) else n.operands[0]
        rank = data.type.rank
    else:
        return None
    if axes is None or rank is None:
        return None
    rank += isinstance(n, _ADDS_AXIS)
    return sorted({axis_of(axis, rank) for axis in axes}) if rank else []


def named_axis(n: Node) -> int | None:
    """The one axis that an operator works along, if that is known."""
    axes = named_axes(n)
    return axes[0] if axes and len(axes) == 1 else None


def axis_field(n: Any, axes: Sequence[int]) -> dict[str, Any]:
    """The argument to `with_fields` that makes an operator name these axes."""
    if isinstance(n, op.Reduce):
        return {"axes": i32(sorted(axes))}
    if isinstance(n, _AXIS_OPTION):
        return {"axis": axes[0]}
    return {"axis": i32(axes if n.axis.type.rank else axes[0])}


def axis_groups(before: Shape, after: Shape) -> list[tuple[Axes, Axes]]:
    """The shortest runs of axes that a Reshape turns into each other, leaving out size 1."""
    old, new = ([a for a, size in enumerate(shape) if size != 1] for shape in (before, after))
    if not old or not new:
        return [(tuple(old), tuple(new))] if old or new else []
    heads, tails = _products([after[axis] for axis in new])
    cuts = [(0, 0)]
    for i, (head, tail) in enumerate(zip(*_products([before[a] for a in old]), strict=True), 1):
        for j in range(cuts[-1][1], len(heads)):
            if (head is not None and head == heads[j]) or (tail is not None and tail == tails[j]):
                cuts.append((i, j + 1))
                break
    cuts.append((len(old), len(new)))
    return [(tuple(old[a:c]), tuple(new[b:d])) for (a, b), (c, d) in pairwise(cuts)]


def _products(sizes: list[Dim]) -> tuple[list[Dim], list[Dim]]:
    """At each place between two axes, the elements that the axes before and after it span."""
    return list(accumulate(sizes[:-1], dim.mul)), list(accumulate(sizes[:0:-1], dim.mul))[::-1]


def moved_axes(given: Node, new: Shape, axes: list[int]) -> list[int] | None:
    """Where these axes of `given` are in its new shape, if each is still an axis of its own."""
    groups = axis_groups(given.type.shape or (), new)
    places = {before[0]: after[0] for before, after in groups if len(before) == len(after) == 1}
    return [places[axis] for axis in axes] if all(axis in places for axis in axes) else None
