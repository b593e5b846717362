"""Slices of slices, of Concatenations and of Pads, and Concatenations of slices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import known_shape
from circleopt.analysis.slices import Section, Span, freezes_shape, section_of
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Act, Node, i32
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass, rewrite
from circleopt.rewriting.replace import try_replace
from circleopt.shape_infer import typed

_MOST_SIBLINGS = 4

_SLICES = (op.Slice, op.StridedSlice)
_SPLITS = (op.Split, op.SplitV, op.Unpack)


def plain_section(n: Node) -> Section | None:
    """The section of a node that neither adds nor drops an axis."""
    section = section_of(n)
    return section if section and section.shape == n.type.shape else None


@rewrite(*_SLICES, *_SPLITS)
def merge_slices(n: Node) -> Sequence[Node] | None:
    """Take a slice of a slice, of a Concatenation or of a Pad straight from its source."""
    x: Node = n.x  # type: ignore[attr-defined]
    if not isinstance(x, (op.Concatenation, op.Pack, op.Pad, op.PadV2, *_SLICES)):
        return None
    replacements = []
    for result in n.results:
        section = section_of(result)
        direct = section and _look_through(section)
        replacement = direct and reshape(direct, result.type.shape)
        if replacement is None:
            return None
        replacements.append(replacement)
    # Several slices are no better than one Split.
    made = sum(
        replacement.graph is None and not isinstance(replacement, op.View)
        for replacement in replacements
    )
    return replacements if made <= 1 + (len(x.uses) == 1) else None


def _look_through(section: Section) -> Node | None:
    match source := section.source:
        case op.Concatenation(fused_activation_function=Act.NONE) if source.xs[0].type.rank:
            return _from_parts(section, source)
        case op.Pack(xs):
            axis = source.axis % len(section.spans)
            spans = list(section.spans)
            chosen = spans.pop(axis)
            if chosen.length == 1 and known_shape(xs[chosen.start]) is not None:
                return sliced(Section(xs[chosen.start], tuple(spans)))
        case op.Pad() | op.PadV2():
            return _from_padded(section, source)
        case op.Slice() | op.StridedSlice() if outer := plain_section(source):
            return sliced(
                Section(outer.source, tuple(map(Span.within, section.spans, outer.spans)))
            )
    return None


def _from_parts(section: Section, joined: op.Concatenation) -> Node | None:
    axis = joined.axis % len(section.spans)
    span: Any = section.spans[axis]
    sizes: Any = [shape[axis] if (shape := known_shape(x)) else None for x in joined.xs]
    if not all(isinstance(size, int) for size in sizes):
        return None
    starts = [0, *accumulate(sizes)]
    first, last = sorted((span.start, span.stop - span.stride))
    for x, start, size in zip(joined.xs, starts, sizes, strict=False):
        if start <= first and last < start + size:
            inner = section.with_span(axis, span._replace(start=span.start - start))
            return sliced(Section(x, inner.spans))
    if section.cut_axes == [axis] and span.stride == 1 and {first, last + 1} <= set(starts):
        return joined.with_fields(xs=joined.xs[starts.index(first) : starts.index(last + 1)])
    return None


def _from_padded(section: Section, pad: op.Padded) -> Node | None:
    margins, sizes = ints(pad.paddings), pad.x.type.static_shape
    if margins is None or sizes is None:
        return None
    spans: Any = [
        span._replace(start=span.start - before)
        for span, before in zip(section.spans, margins[::2], strict=True)
    ]
    pairs = list(zip(spans, sizes, strict=True))
    if all(
        0 <= end < size for span, size in pairs for end in (span.start, span.stop - span.stride)
    ):
        return sliced(Section(pad.x, tuple(spans)))
    rows = [(-span.start, span.stop - size) for span, size in pairs]
    if min(map(min, rows)) >= 0 and all(span.stride == 1 for span in spans):
        return pad.with_fields(paddings=i32(rows))
    return None


@rewrite(op.Concatenation)
def merge_concatenations(n: op.Concatenation) -> Node | None:
    """Flatten nested Concatenations, drop empty operands, and rejoin neighbouring slices."""
    if n.fused_activation_function is not Act.NONE or not (rank := n.xs[0].type.rank):
        return None
    axis = n.axis % rank
    parts = [x for x in n.xs if not x.type.shape or x.type.shape[axis] != 0] or list(n.xs[:1])
    parts = _rejoined(_flattened(parts, axis), axis)
    return parts[0] if len(parts) == 1 else n.with_fields(xs=parts)


def _flattened(parts: list[Node], axis: int) -> list[Node]:
    flat: list[Node] = []
    for x in parts:
        match x:
            case op.Concatenation(xs, fused_activation_function=Act.NONE) if (
                len(x.uses) == 1 and (rank := xs[0].type.rank) and x.axis % rank == axis
            ):
                flat += xs
            case _:
                flat.append(x)
    return flat


def _rejoined(parts: list[Node], axis: int) -> list[Node]:
    runs: list[tuple[Section | None, list[Node]]] = []
    for x in parts:
        section = plain_section(x) if isinstance(x, (op.Out, *_SLICES)) else None
        if runs and (longer := _continued(runs[-1][0], section, axis)):
            runs[-1] = longer, [*runs[-1][1], x]
        else:
            runs.append((section, [x]))
    joined: list[Node] = []
    for section, members in runs:
        # The parts of a Split are made anyway, unless none of them is needed any more.
        frees = any(len(x.uses) == 1 and not isinstance(x, op.Out) for x in members)
        worth = section and len(members) > 1 and (frees or len(runs) == 1 or not section.cut_axes)
        one = sliced(section) if section and worth else None
        joined += [one] if one else members
    return joined


def _continued(first: Section | None, then: Section | None, axis: int) -> Section | None:
    if first is None or then is None or first.source is not then.source:
        return None
    a: Any = first.spans[axis]
    b: Any = then.spans[axis]
    if not (a.stride == b.stride == 1 and a.stop == b.start and isinstance(b.length, int)):
        return None
    same_elsewhere = first.with_span(axis, b) == then
    return first.with_span(axis, Span(a.start, a.length + b.length)) if same_elsewhere else None


@rewrite(op.Pack)
def remove_unpack_and_pack(n: op.Pack) -> Node | None:
    """Drop a Pack that puts together what an Unpack took apart."""
    match n.xs[0]:
        case op.Out(op.Unpack(x) as unpack) if tuple(n.xs) == unpack.results and x.type.rank:
            return x if (n.axis - unpack.axis) % x.type.rank == 0 else None
    return None


@rewrite(op.StridedSlice, op.Gather, op.Out)
def prefer_slice(n: Node) -> Node | None:
    """Use Slice, the fastest kernel, for a StridedSlice, Gather or Split that is just one."""
    if isinstance(n, op.Out) and not (
        isinstance(n.op, _SPLITS) and n.uses and all(x is n or not x.uses for x in n.op.results)
    ):
        return None
    section = section_of(n)
    if section is None or len(section.spans) > 4 or any(span.stride != 1 for span in section.spans):
        return None
    if section.shape != n.type.shape and not all(isinstance(x, op.Reshape) for x in n.users):
        return None  # dropping an axis would take an operator more
    if isinstance(n, op.StridedSlice) and freezes_shape(n.type):
        return None
    return sliced(section, n.type.shape)


@local_pass(*_SLICES)
def merge_sibling_slices(n: Node, context: Context) -> bool:
    """Replace two to four slices that divide a tensor evenly by one Split."""
    section = plain_section(n)
    if section is None or len(section.cut_axes) != 1:
        return False
    source, axis = section.source, section.cut_axes[0]
    length, size = section.shape[axis], Section.whole(source).shape[axis]
    if not (isinstance(length, int) and isinstance(size, int)) or size % length:
        return False
    count = size // length
    if not 1 < count <= min(_MOST_SIBLINGS, len(source.uses)) or len(source.uses) > 64:
        return False
    siblings = {plain_section(x): x for x in source.users if isinstance(x, _SLICES)}
    wanted = [section.with_span(axis, Span(start, length)) for start in range(0, size, length)]
    if not all(each in siblings for each in wanted):
        return False
    split = op.Split(i32(axis), source, num_splits=count)
    pairs: dict[Node | None, Node] = {
        siblings[each]: part for each, part in zip(wanted, typed(split).results, strict=True)
    }
    # All or none: a device may reject an operator only once it reads two of the parts.
    for user in {user for each in wanted for user in siblings[each].users if user.code}:
        joined = user.with_operands([pairs.get(x, x) for x in user.operands], type=user.type)
        if context.target.faults(joined).keys() - context.target.faults(user).keys():
            return False
    return sum(try_replace(siblings[each], pairs[siblings[each]], context) for each in wanted) > 0


@rewrite(op.SplitV)
def substitute_splitv_to_split(n: op.SplitV) -> Node | None:
    """Turn a SplitV into equal parts into a Split, which XNNPACK can run."""
    shapes = {known_shape(part) for part in n.results}
    if len(shapes) > 1 or None in shapes or ints(n.sizes) is None or not (axis := ints(n.axis)):
        return None
    return op.Split(i32(axis[0]), n.x, num_splits=n.num_splits)
