"""Slice, StridedSlice, a part of a Split and a Gather of evenly spaced indices, seen as one."""

from __future__ import annotations

from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.constants import ints, values
from circleopt.analysis.shapes import known_shape
from circleopt.errors import ShapeError
from circleopt.nodes import Node
from circleopt.types import Dim, Shape, Type, dim


class Span(NamedTuple):
    """What is taken along one axis. A length that is no number reaches to the axis's end."""

    start: int
    length: Dim
    stride: int = 1

    @property
    def stop(self) -> Dim:
        return dim.add(self.start, dim.mul(self.length, self.stride))

    def within(self, outer: Span) -> Span:
        """This span of what `outer` took, counted along the axis that `outer` took it from."""
        stride = 1 if self.length == 1 else self.stride * outer.stride
        return Span(outer.start + self.start * outer.stride, self.length, stride)


class Section(NamedTuple):
    """Part of `source`, with a span for each of its axes."""

    source: Node
    spans: tuple[Span, ...]

    @classmethod
    def whole(cls, source: Node) -> Section:
        return cls(source, tuple(Span(0, size) for size in source.type.shape or ()))

    @property
    def shape(self) -> Shape:
        return tuple(span.length for span in self.spans)

    @property
    def cut_axes(self) -> list[int]:
        sizes: Any = self.source.type.shape
        return [axis for axis, span in enumerate(self.spans) if span != (0, sizes[axis], 1)]

    def with_span(self, axis: int, span: Span) -> Section:
        return Section(self.source, (*self.spans[:axis], span, *self.spans[axis + 1 :]))

    def is_constant(self) -> bool:
        """Whether constants can describe it."""
        for span, size in zip(self.spans, self.source.type.shape or (), strict=True):
            if not isinstance(span.start, int) or span.start < 0 or not span.length:
                return False
            if not isinstance(span.length, int) and (span.stride != 1 or span.stop != size):
                return False
        return True


def section_of(n: Node) -> Section | None:
    """What a node takes of its operand. Its shape may have more or fewer axes of size 1."""
    source = getattr(n.op if isinstance(n, op.Out) else n, "x", None)
    if source is None or not known_shape(source) or n.type.shape is None:
        return None
    spans: Any
    match n:
        case op.Slice() if (begin := ints(n.begin)) is not None and _has_known_sizes(n):
            spans = map(Span, begin, n.type.shape)
        case op.StridedSlice() if steps := strided_slice_steps(n):
            spans = (
                Span(run.start, run.length, 1 if run.length == 1 else run.stride)  # type: ignore[arg-type]
                for run in steps
                if run
            )
        case op.Gather(batch_dims=0) if n.indices.type.rank in (0, 1):
            return _gathered(n)
        case op.Out(op.Split() | op.SplitV() | op.Unpack() as split):
            return _part(split, n.index)
        case _:
            return None
    section = Section(source, tuple(spans))
    return section if section.is_constant() else None


def freezes_shape(type: Type) -> bool:
    """Whether a Slice of this type would stop a resize. LiteRT holds it to its declared shape."""
    return type.is_resizable and type.as_declared().static_shape is not None


def _has_known_sizes(n: op.Slice) -> bool:
    return ints(n.size) is not None or None not in (n.size.content or (None,))


def _gathered(n: op.Gather) -> Section | None:
    indices, whole = ints(n.indices), Section.whole(n.x)
    if not indices:
        return None
    axis, stride = n.axis % len(whole.spans), indices[1] - indices[0] if indices[1:] else 1
    span = Span(indices[0], len(indices), stride)
    if not stride or indices != tuple(range(span.start, indices[-1] + stride, stride)):
        return None
    size = whole.shape[axis]
    inside = min(indices) >= 0 and (not isinstance(size, int) or max(indices) < size)
    return whole.with_span(axis, span) if inside else None


def _part(n: op.Split | op.SplitV | op.Unpack, index: int) -> Section | None:
    whole = Section.whole(n.x)
    rank, axis = len(whole.spans), named_axis(n)
    if axis is None or (isinstance(n, op.SplitV) and ints(n.sizes) is None):
        return None
    if isinstance(n, op.Unpack):
        return whole.with_span(axis, Span(index, 1))
    sizes: Any = [(part.type.shape or [None] * rank)[axis] for part in n.results[: index + 1]]
    section = whole.with_span(axis, Span(dim.add(*sizes[:-1]), sizes[-1]))  # type: ignore[arg-type]
    return section if section.is_constant() else None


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
