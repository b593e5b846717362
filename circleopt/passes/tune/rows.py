"""Copies that go faster on longer rows."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.windows import margins_of
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, i32
from circleopt.rewriting.passes import rewrite
from circleopt.types import dim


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
