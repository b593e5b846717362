"""What an axis is made of, as far as that tells how it changes with the model's inputs.

A flattened image is an axis of three factors: height, width and channels. If the first two
change, a later Reshape that splits the axis again shows which of its sizes change with them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple, TypeAlias

from circleopt.errors import ShapeError
from circleopt.types import Dim, dim
from circleopt.types.tensor import shape_text


class Factor(NamedTuple):
    old: Dim
    new: Dim
    samples: bool = False
    """Whether this is a batch: an input's axis of size 1, whose new slices must stay apart."""

    @property
    def changes(self) -> bool:
        return self.old != self.new


Axis: TypeAlias = tuple[Factor, ...]
"""The slowest-running factor comes first."""


def fixed(size: Dim) -> Axis:
    return (Factor(size, size),)


def old_size(axis: Iterable[Factor]) -> Dim:
    return dim.mul(*(factor.old for factor in axis))


def new_size(axis: Iterable[Factor]) -> Dim:
    return dim.mul(*(factor.new for factor in axis))


def changes(axis: Iterable[Factor]) -> bool:
    return any(factor.changes for factor in axis)


def has_samples(axis: Iterable[Factor]) -> bool:
    return any(factor.samples for factor in axis)


def regroup(
    axes: Sequence[Axis], shape: Sequence[Dim], stretch: int | None, features_last: bool = True
) -> list[Axis]:
    """The axes after a Reshape that gave `shape`, of which axis `stretch` was written as -1."""
    before, after = (shape_text(list(map(size, axes))) for size in (old_size, new_size))
    ambiguous = ShapeError(
        f"it reshaped {before} to {shape_text(shape)}, which does not tell what to make of {after}"
    )
    queue = deque(_simplified(factor for axis in axes for factor in axis))
    result: list[list[Factor]] = [[] for _ in shape]
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    for previous, axis in zip([-1, *wide], [*wide, len(shape)], strict=True):
        units = [queue.popleft() for _ in list(takewhile(lambda f: f.old == 1, queue))]
        for index, factor in enumerate(units):
            if factor.changes:
                is_last = axis >= len(shape) - features_last
                place = _axis_for_unit(units, index, range(previous + 1, axis), stretch, is_last)
                if place is None or not shape:
                    raise ambiguous
                result[place].append(factor)
        need = shape[axis] if axis < len(shape) else 1
        while need != 1:
            parts = queue and _split(queue.popleft(), need, shape[axis:], stretch, axis)
            if not parts:
                raise ambiguous
            result[axis].append(parts[0])
            queue.extendleft(parts[1:])
            need = dim.exact_div(need, parts[0].old)
    if queue:
        raise ambiguous
    return [
        tuple(_simplified(f for f in axis if f != (1, 1, False))) or fixed(1) for axis in result
    ]


def _simplified(factors: Iterable[Factor]) -> list[Factor]:
    """Merge adjacent unchanged factors. Drop unchanged 1s, unless a changing 1 is beside them."""
    result: list[Factor] = []
    for is_unit, group in groupby(factors, key=lambda factor: factor.old == 1):
        run = list(group)
        for factor in run if changes(run) or not is_unit else ():
            if is_unit or factor.changes or not result or result[-1].changes or result[-1].old == 1:
                result.append(factor)
            else:
                result[-1:] = fixed(dim.mul(result[-1].old, factor.old))
    return result


def _axis_for_unit(
    units: Sequence[Factor], index: int, free: range, stretch: int | None, is_last: bool
) -> int | None:
    """The axis that takes a factor which was 1, where the target has the `free` axes of size 1."""
    factor = units[index]
    if factor.samples and index == 0 and stretch in free:
        return stretch
    if len(free) == len(units):
        return free[index]
    if not factor.samples:
        return stretch if stretch == free.stop else None
    # Any choice is safe, since an operator that would mix samples is refused.
    if free:
        return free.start
    return free.start - 1 if is_last and free.start else free.stop


def _split(
    factor: Factor, need: Dim, sizes: Sequence[Dim], stretch: int | None, axis: int
) -> Axis | None:
    """Split `factor` into the part that supplies `need` to the current axis, and any rest."""
    if dim.exact_div(need, factor.old) is not None:
        return (factor,)
    if (rest := dim.exact_div(factor.old, need)) is None:
        return None
    if not factor.changes:
        return (*fixed(need), *fixed(rest))
    if stretch == axis and (part := dim.exact_div(factor.new, rest)):
        return (Factor(need, part), *fixed(rest))
    if stretch is not None and stretch > axis and (part := dim.exact_div(factor.new, need)):
        left_to_stretch = dim.exact_div(rest, dim.mul(*sizes[1 : stretch - axis]))
        return None if left_to_stretch in (None, 1) else (*fixed(need), Factor(rest, part))
    return None
