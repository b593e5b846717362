"""The operators that take part of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.analysis.slices import Section
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, i32
from circleopt.types import Dim, dim


def sliced(section: Section, shape: Sequence[Dim] | None = None) -> Node | None:
    """The operators that give a section, under `shape` if that is not the section's own."""
    x, spans = section
    shape = section.shape if shape is None else shape
    if not section.is_constant():
        return None
    if not section.cut_axes:
        return reshape(x, shape)
    type, begin = x.type.with_shape(section.shape), i32(span.start for span in spans)
    if all(span.stride == 1 for span in spans) and len(spans) <= 4:  # onert's limit for Slice
        sizes = i32(size if isinstance(size, int) else -1 for size in section.shape)
        return reshape(op.Slice(x, begin, sizes, type=type), shape)
    # A stop just past the last element sliced is never out of range, but can be before the first.
    stops = [dim.sub(span.stop, span.stride - (1 if span.stride > 0 else -1)) for span in spans]
    ends = [stop if isinstance(stop, int) and stop >= 0 else None for stop in stops]
    end_mask = sum((end is None) << axis for axis, end in enumerate(ends))
    end, strides = i32(end or 0 for end in ends), i32(span.stride for span in spans)
    return reshape(op.StridedSlice(x, begin, end, strides, end_mask=end_mask, type=type), shape)
