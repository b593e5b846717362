"""Strided slices that take every phase of an image and are joined, as in YOLO's Focus layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import inverse
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.slices import Section, Span, section_of
from circleopt.nodes import Node, i32
from circleopt.passes.layout.channels import weights_after
from circleopt.passes.layout.shuffles import replace_and_reorder
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass
from circleopt.shape_infer import typed
from circleopt.types import dim


@local_pass(op.Concatenation)
def fuse_space_to_depth(n: op.Concatenation, context: Context) -> bool:
    """Turn the joined strided slices of every pixel phase into SpaceToDepth, reordering filters."""
    block = round(len(n.xs) ** 0.5)
    if block < 2 or block**2 != len(n.xs) or n.type.rank != 4 or n.axis % 4 != 3:
        return False
    sections = [section_of(x) or _declared_section(x) for x in n.xs]
    if not (first := sections[0]) or not (shape := first.source.type.as_declared().static_shape):
        return False
    if len(shape) != 4 or shape[1] % block or shape[2] % block:
        return False
    source, (batch, height, width, depth) = first.source, shape
    rows, columns = (
        [Span(start, size // block, block if size > block else 1) for start in range(block)]
        for size in (height, width)
    )
    phases = [
        Section(source, (Span(0, batch), rows[y], columns[x], Span(0, depth)))
        for y, x in np.ndindex(block, block)
    ]
    if set(sections) != set(phases):
        return False
    places = [phases.index(section) for section in sections if section]
    order = inverse([place * depth + channel for place in places for channel in range(depth)])
    weights = [] if places == sorted(places) else weights_after(n)
    if weights is None or n.fused_activation_function is not op.Act.NONE:
        return False
    if source.type.static_shape is None:
        if not all(map(_declared_section, n.xs)):
            return False
        source = _cropped(source, shape, n, block)
    fused = op.SpaceToDepth(source, block_size=block)
    return replace_and_reorder((n, fused), weights, order, context)


def _declared_section(x: Node) -> Section | None:
    """What a chain of StridedSlices takes at the declared sizes, if each ends at just those."""
    spans, source = [Span(0, size) for size in x.type.declared_sizes()], x
    while isinstance(source, op.StridedSlice) and _ends_at_declared_sizes(source):
        stand_in = op.Input(type=source.x.type.as_declared())
        if not (own := section_of(typed(source.with_fields(x=stand_in)))):
            return None
        spans, source = [*map(Span.within, spans, own.spans)], source.x
    return None if source is x else Section(source, tuple(spans))


def _ends_at_declared_sizes(n: op.StridedSlice) -> bool:
    begin, sizes = ints(n.begin), n.x.type.as_declared().static_shape
    masked = any(n.options.values())
    return bool(begin and sizes and not masked and min(begin) >= 0 and ints(n.end) == sizes)


def _cropped(image: Node, sizes: Sequence[int], joined: Node, block: int) -> Node:
    """Such slices read no further when a caller gives a larger image."""
    batch, height, width, _ = shape_of(joined)
    shape = batch, dim.mul(height, block), dim.mul(width, block), sizes[3]
    bounds = i32([0] * 4), i32(sizes), i32([1] * 4)
    return op.StridedSlice(image, *bounds, type=image.type.with_shape(shape))
