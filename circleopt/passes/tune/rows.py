"""Copies that go faster on longer rows."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.constants import ints, is_weight
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.slices import Section, Span
from circleopt.analysis.windows import margins_of
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Node, i32
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType, dim

_MOST_RUNS = 5  # XNNPACK joins no more


@rewrite(op.Pad, only_if_cheaper=True)
def pad_whole_rows(n: op.Pad) -> Node | None:
    """Merge the last axes of a Pad into the padded one before them: kernels work row by row."""
    margins, shape = margins_of(n.paddings) or [], shape_of(n.x)
    last = max((axis for axis, margin in enumerate(margins) if any(margin)), default=len(shape))
    row = dim.mul(*shape[last + 1 :])
    if last + 1 >= len(shape) or not isinstance(row, int):
        return None
    if not (flat := reshape(n.x, [*shape[:last], dim.mul(shape[last], row)])):
        return None
    scaled = [*margins[:last], [row * size for size in margins[last]]]
    return reshape(op.Pad(flat, i32(scaled)), n.type.shape)


@rewrite(op.MirrorPad, only_if_cheaper=True)
def replace_mirror_pad(n: op.MirrorPad) -> Node | None:
    """Replace a MirrorPad, which copies element by element, by a Gather for each padded axis."""
    margins = margins_of(n.paddings)
    if n.type.dtype is not DType.FLOAT32 or not margins or not n.x.type.shape or any(margins[-1]):
        return None
    reflects, result = n.mode is op.MirrorPadMode.REFLECT, n.x
    for axis, margin in reversed(list(enumerate(margins))):
        if any(margin):
            size = shape_of(n.x)[axis]
            if not isinstance(size, int) or max(margin) + reflects > size:
                return None
            rows = np.pad(np.arange(size), margin, "reflect" if reflects else "symmetric")
            result = op.Gather(result, i32(rows.tolist()), axis=axis)
    return result


@rewrite(op.Gather, only_if_cheaper=True)
def join_gathered_runs(n: op.Gather) -> Node | None:
    """Replace a Gather of a few runs of neighbouring rows by a Concatenation of slices."""
    indices, axis = ints(n.indices), named_axis(n)
    if not indices or axis is None or n.indices.type.rank != 1 or n.batch_dims or is_weight(n.x):
        return None
    whole, runs = Section.whole(n.x), np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    size = whole.shape[axis]
    inside = isinstance(size, int) and 0 <= min(indices) <= max(indices) < size
    if not inside or len(runs) > _MOST_RUNS:
        return None
    spans = [Span(int(run[0]), len(run)) for run in runs]
    parts = [x for span in spans if (x := sliced(whole.with_span(axis, span)))]
    return op.Concatenation(parts, axis=axis) if 1 < len(parts) == len(runs) else None
