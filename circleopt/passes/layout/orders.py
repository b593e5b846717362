"""Layout rules: how an operator computes in another axis order.

An *order* of a tensor is a perm: to hold `x` in order `p` is to hold `Transpose(x, p)`. An
operator has axes of its own, each of which stands for a run of axes in every operand and result;
an order of the operator's axes therefore gives each of those tensors an order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from circleopt.analysis.axes import Perm
from circleopt.nodes import Const, Gather, Node, i32

Runs: TypeAlias = tuple[tuple[int, ...], ...]
"""For each axis of the operator, the axes of one tensor that it stands for, in their order."""


class Move(NamedTuple):
    """An operator about to be made again in another order."""

    node: Node
    order: Perm
    result_order: Perm
    operands: Sequence[Any]
    """Already in the orders that follow from `order`."""

    def remade(self, **changes: Any) -> Node:
        return self.node.with_operands(self.operands, **changes)

    def axis(self, axis: int) -> int:
        """Where one of the operator's axes goes."""
        return self.order.index(axis % len(self.order))

    def rows(self, name: str, order: Perm | None = None) -> Node:
        """The operand of this name, which has an entry for each axis, with them reordered."""
        rows: Node = self.operands[self.node.operand_names.index(name)]
        order = self.order if order is None else order
        if isinstance(rows, Const):
            return Const(rows.array[list(order)], name=rows.name)
        return Gather(rows, i32(order), type=rows.type)


class LayoutRule(NamedTuple):
    """The orders in which one operator can compute."""

    operands: dict[int, Runs]
    """By operand index. An operand that is not listed is read as written."""
    result: Runs
    rebuild: Callable[[Move], Node] = Move.remade
    offers: Callable[[Perm], Iterable[Perm]] = lambda order: (order,)
    """The orders that the operator can take, when asked for this one."""
    extra_ops: Callable[[Perm], float] = lambda order: 0
    """How many small operators an order adds."""
    loose: bool = False
    """Whether axes of size 1 may be anywhere, in the operand and in the result."""


@cache
def one_each(rank: int, absent: frozenset[int] = frozenset()) -> Runs:
    """A tensor that has the operator's axes, except for the absent ones."""
    present = [axis for axis in range(rank) if axis not in absent]
    return tuple(() if axis in absent else (present.index(axis),) for axis in range(rank))


@cache
def tensor_order(runs: Runs, order: Perm, rank: int) -> Perm:
    """The order of a tensor when its operator is in `order`. Axes in no run stay in place."""
    return _placed([axis for own in order for axis in runs[own]], rank)


@cache
def operator_order(runs: Runs, order: Perm) -> Perm | None:
    """An order of the operator that has a tensor in `order`, unless that would break a run."""
    owners = {axis: own for own, run in enumerate(runs) for axis in run}
    covered = [axis for axis in order if axis in owners]
    sequence = list(dict.fromkeys(owners[axis] for axis in covered))
    whole = [axis for own in sequence for axis in runs[own]] == covered
    return _placed(sequence, len(runs)) if whole else None


def _placed(axes: list[int], rank: int) -> Perm:
    moved = dict(zip(sorted(axes), axes, strict=True))
    return tuple(moved.get(place, place) for place in range(rank))


def rebuilt(rule: LayoutRule, move: Move) -> Node:
    """The operator of `move` in its new order, with its results typed."""
    new = rule.rebuild(move)
    if new.graph is None:
        for old, result in zip(move.node.results, new.results, strict=True):
            vars(result)["type"] = old.type.permuted(move.result_order)
    return new
