"""Slice, StridedSlice, a part of a Split and a Gather of evenly spaced indices, seen as one."""

from __future__ import annotations

from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import known_shape
from circleopt.analysis.strided_slice import strided_slice_steps
from circleopt.nodes import Node
from circleopt.types import Dim, Shape, dim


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
