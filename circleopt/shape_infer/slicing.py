"""Rules for slices and gathers, and the one reading of StridedSlice's masks."""

from __future__ import annotations

from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.errors import ShapeError
from circleopt.shape_infer.rules import axis_of, ints, shape_rule, unknown_sizes, values
from circleopt.types import Dim, DType, Type, dim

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


@shape_rule(op.StridedSlice)
def strided_slice(n: op.StridedSlice) -> Type:
    steps = strided_slice_steps(n)
    if steps is None:
        same_rank = not (n.shrink_axis_mask or n.new_axis_mask)
        return unknown_sizes(n.x.type, n.x.type.rank if same_rank else None)
    return n.x.type.with_shape(1 if s is None else s.length for s in steps if not (s and s.dropped))


@shape_rule(op.Slice)
def slice_(n: op.Slice) -> Type:
    shape, begin, size = n.x.type.shape, values(n.begin), values(n.size)
    if shape is None or begin is None or size is None:
        return unknown_sizes(n.x.type, n.x.type.rank)
    if not len(shape) == len(begin) == len(size):
        raise ShapeError(f"begin {list(begin)} and size {list(size)} do not suit {n.x.type}")
    counts = []
    for whole, start, count in zip(shape, begin, size, strict=True):
        counts.append(dim.sub(whole, start) if count == -1 else count)
        spare = dim.sub(whole, dim.add(start, counts[-1]))
        if any(isinstance(number, int) and number < 0 for number in (start, counts[-1], spare)):
            raise ShapeError(f"begin {list(begin)} and size {list(size)} leave {n.x.type}")
    return n.x.type.with_shape(counts)


@shape_rule(op.Gather)
def gather(n: op.Gather) -> Type:
    shape, indices = n.x.type.shape, n.indices.type.shape
    if shape is None or indices is None:
        return n.x.type.with_shape(None)
    axis = axis_of(n.axis, len(shape))
    batch = n.batch_dims + len(indices) * (n.batch_dims < 0)
    if not 0 <= batch <= min(axis, len(indices)):
        raise ShapeError(
            f"batch_dims {n.batch_dims} does not suit axis {axis} and {n.indices.type}"
        )
    return n.x.type.with_shape((*shape[:axis], *indices[batch:], *shape[axis + 1 :]))


@shape_rule(op.GatherNd)
def gather_nd(n: op.GatherNd) -> Type:
    match n.x.type.shape, n.indices.type.shape:
        case [*shape], [*leading, int(depth)]:
            if depth > len(shape):
                raise ShapeError(f"{depth} indices cannot address {n.x.type}")
            return n.x.type.with_shape([*leading, *shape[depth:]])
    return n.x.type.with_shape(None)


@shape_rule(op.EmbeddingLookup)
def embedding_lookup(n: op.EmbeddingLookup) -> Type:
    table, indices = n.table.type, n.indices.type.shape
    result = table if n.type.dtype is DType.NONE else n.type  # a quantized table may give floats
    return result.with_shape(indices + table.shape[1:] if indices and table.shape else None)
