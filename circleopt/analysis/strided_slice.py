"""The one reading of StridedSlice's bounds and masks."""

from __future__ import annotations

from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.constants import ints, values
from circleopt.errors import ShapeError
from circleopt.types import Dim, dim

_ENDLESS = (1 << 31) - 1


class Run(NamedTuple):
    """The elements that a slice takes along one axis of its operand."""

    start: Dim
    length: Dim
    stride: int
    dropped: bool = False


def strided_slice_steps(n: op.StridedSlice) -> list[Run | None] | None:
    """A Run for each axis of the operand, and None where a new axis comes between them."""
    shape, begin, end, strides = n.x.type.shape, values(n.begin), values(n.end), ints(n.strides)
    if shape is None or begin is None or end is None or strides is None:
        return None
    if not len(begin) == len(end) == len(strides) or 0 in strides:
        raise ShapeError(
            f"begin {list(begin)}, end {list(end)}, strides {list(strides)} are no slice"
        )
    ellipses = [i for i in range(len(begin)) if n.ellipsis_mask >> i & 1]
    new = [i for i in range(len(begin)) if n.new_axis_mask >> i & 1 and i not in ellipses]
    unnamed = len(shape) - (len(begin) - len(ellipses) - len(new))
    if unnamed < len(ellipses) or len(ellipses) > 1:
        return None  # LiteRT gives an ellipsis an axis even where none is left for it
    sizes = iter(shape)
    steps: list[Run | None] = []
    for i, stride in enumerate(strides):
        if i in ellipses:
            steps += [Run(0, next(sizes), 1) for _ in range(unnamed)]
        elif i in new:
            steps.append(None)
        else:
            stop = dim.add(begin[i], end[i]) if n.offset else end[i]
            first = [] if n.begin_mask >> i & 1 else [begin[i]]
            last = [] if n.end_mask >> i & 1 else [stop]
            run = _run(next(sizes), first, last, stride)
            steps.append(_single(run, stride) if n.shrink_axis_mask >> i & 1 else run[0])
    return steps + [Run(0, size, 1) for size in sizes]


def _single(found: tuple[Run, Dim], stride: int) -> Run:
    run, size = found
    inside = not (isinstance(size, int) and isinstance(run.start, int)) or 0 <= run.start < size
    return Run(run.start if inside and stride > 0 else None, 1, 1, dropped=True)


def _run(size: Dim, first: list[Dim], last: list[Dim], stride: int) -> tuple[Run, Dim]:
    """`first` and `last` are empty where masked."""
    if isinstance(size, int) and all(isinstance(bound, int) for bound in first + last):
        bounds: list[Any] = [next(iter(first), None), next(iter(last), None), stride]
        taken = range(size)[slice(*bounds)]
        return Run(taken.start, len(taken), stride), size
    from_start = first in ([], [0 if stride > 0 else -1])
    to_end = not last or (last == [size] and stride > 0)
    to_end |= any(isinstance(b, int) and b * (1 if stride > 0 else -1) >= _ENDLESS for b in last)
    start = (0 if stride > 0 else dim.sub(size, 1)) if from_start else None
    if not from_start and isinstance(first[0], int) and first[0] >= 0 and stride > 0:
        start = first[0]
    # Other bounds are clamped to a size that is not known, so the count is not either.
    count = dim.ceil_div(size, abs(stride)) if from_start and to_end else None
    return Run(start, count, stride), size
