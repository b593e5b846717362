"""How an operator can do its work on the same elements under other shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import axis_groups, moved_axes, named_axes
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import replaced, shape_of
from circleopt.nodes import Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.passes.simplify.arithmetic import is_exact_in_any_order
from circleopt.types import Shape, dim


class Form(NamedTuple):
    """The shapes of an operator's leading operands and of its result, and what else changes."""

    operands: tuple[Shape, ...]
    result: Shape
    fields: Mapping[str, Any] = {}


regrouped: Table[Callable[[Any, Node, Shape], Form | None]] = Table()
"""Given an operator, one of its operands or itself, and a new shape for that: the form it takes.

The shapes of the operator and of its operands are all known.
"""


def _broadcast_operand(shape: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape that broadcasts to `new` as `shape` does to `old`."""
    if shape == old:
        return new
    wide = (1,) * (len(old) - len(shape)) + shape
    sizes: list[Any] = [1] * len(new)
    for before, after in axis_groups(old, new):
        if all(wide[axis] == old[axis] for axis in before):
            for axis in after:
                sizes[axis] = new[axis]
        elif any(wide[axis] != 1 for axis in before):
            return None
    unchanged = (1,) * (len(new) - len(shape)) + shape == tuple(sizes)
    return shape if unchanged else tuple(sizes)


@regrouped(op.Elementwise)
def _elementwise(n: Node, given: Node, new: Shape) -> Form | None:
    old = shape_of(n)
    if given.type.element_count != n.type.element_count:
        return None
    shapes: Any = tuple(
        new if x is given else _broadcast_operand(shape_of(x), old, new) for x in n.operands if x
    )
    if None in shapes:
        return None
    # The widest operand gives the result its rank, if none has all its sizes.
    return Form(shapes, new) if max(map(len, shapes)) == len(new) else None


@regrouped(op.PRelu)
def _fixed(n: Node, given: Node, new: Shape) -> None:
    """Delegates want the slopes along the last of four axes."""


@regrouped(op.Rowwise)
def _rowwise(n: op.Rowwise, given: Node, new: Shape) -> Form | None:
    fits = given in (n, n.x) and new[-1:] == shape_of(n)[-1:]
    return Form((new,), new) if fits and not n.circle_only else None


@regrouped(op.FullyConnected)
def _fully_connected(n: op.FullyConnected, given: Node, new: Shape) -> Form | None:
    outputs, inputs = shape_of(n.weights)
    if given not in (n, n.x) or len(new) < 2 or new[-1] != (outputs if given is n else inputs):
        return None
    if given is n.x and len(shape_of(n)) == 2:
        return Form((new,), shape_of(n), {"keep_num_dims": False})
    keeps = n.keep_num_dims or len(new) > 2
    return Form(((*new[:-1], inputs),), (*new[:-1], outputs), {"keep_num_dims": keeps})


@regrouped(op.BatchMatMul)
def _batch_matmul(n: op.BatchMatMul, given: Node, new: Shape) -> Form | None:
    old, batch = shape_of(n)[:-2], new[:-2]
    if new[-2:] != shape_of(given)[-2:] or dim.mul(*old) != dim.mul(*batch):
        return None
    shapes = []
    for x in (n.x, n.y):
        own = batch if x is given else _broadcast_operand(shape_of(x)[:-2], old, batch)
        if own is None:
            return None
        shapes.append(own + shape_of(x)[-2:])
    form = Form(tuple(shapes), batch + shape_of(n)[-2:])
    return form if max(map(len, shapes)) == len(new) else None


@regrouped(op.Reduce)
def _reduce(n: op.Reduce, given: Node, new: Shape) -> Form | None:
    old, axes = shape_of(n.x), set(named_axes(n) or ())
    if not axes or not is_exact_in_any_order(n):
        return None
    if given is n:
        for keep_dims in (True, False):
            if _reduced(old, axes, keep_dims) == new:
                return Form((old,), new, {"keep_dims": keep_dims})
        return None
    groups = [group for group in axis_groups(old, new) if axes.intersection(group[0])]
    if given is not n.x or not groups or not all(axes.issuperset(before) for before, _ in groups):
        return None
    moved = {axis for _, after in groups for axis in after}
    return Form((new,), _reduced(new, moved, n.keep_dims), {"axes": i32(sorted(moved))})


def _reduced(shape: Shape, axes: set[int], keep_dims: bool) -> Shape:
    return tuple(
        1 if i in axes else size for i, size in enumerate(shape) if keep_dims or i not in axes
    )


def _resized(new: Shape, like: Node, axes: list[int], moved: list[int]) -> Shape:
    for axis, place in zip(axes, moved, strict=True):
        new = replaced(new, place, shape_of(like)[axis])
    return new


@regrouped(op.Concatenation)
def _concatenation(n: op.Concatenation, given: Node, new: Shape) -> Form | None:
    axes = named_axes(n) or []
    if not (moved := moved_axes(given, new, axes)):
        return None
    shapes = tuple(_resized(new, x, axes, moved) for x in n.xs)
    return Form(shapes, _resized(new, n, axes, moved), {"axis": moved[0]})


@regrouped(op.Padded, op.Slice)
def _margins(n: op.Padded | op.Slice, given: Node, new: Shape) -> Form | None:
    """Operators that change the sizes of some axes, and are told where the old elements start."""
    starts = ints(n.begin) if isinstance(n, op.Slice) else (ints(n.paddings) or ())[::2]
    before, after = shape_of(n.x), shape_of(n)
    axes = [axis for axis, size in enumerate(before) if size != after[axis]]
    moved = moved_axes(given, new, axes) if starts and given in (n, n.x) else None
    if not moved or not starts or not all(isinstance(after[axis], int) for axis in axes):
        return None
    x, result = _resized(new, n.x, axes, moved), _resized(new, n, axes, moved)
    offsets = [starts[axes[moved.index(i)]] if i in moved else 0 for i in range(len(new))]
    if isinstance(n, op.Slice):
        sizes = i32(size if isinstance(size, int) else -1 for size in result)
        return Form((x,), result, {"begin": i32(offsets), "size": sizes})
    rows = [
        (offset, dim.sub(padded, dim.add(size, offset)))
        for offset, size, padded in zip(offsets, x, result, strict=True)
    ]
    known = all(isinstance(margin, int) for _, margin in rows)
    return Form((x,), result, {"paddings": i32(rows)}) if known else None
