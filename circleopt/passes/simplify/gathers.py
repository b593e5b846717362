"""Gathers that are something simpler, and rearrangements that one Gather does faster."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis, permutation
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import data_operands
from circleopt.analysis.slices import Section, Span, section_of
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Act, Const, Node
from circleopt.passes.simplify.arithmetic import is_all
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType
from circleopt.types.dtype import Array

# Gather copies row by row, and each row costs about as much as 16 more elements would.
_SHORTEST_ROW = 8
_MOST_ROWS = 1 << 13
_LARGEST_REGION = 256


@rewrite(op.GatherNd)
def simplify_gather_nd(n: op.GatherNd) -> Node | None:
    """Turn a GatherNd into a Reshape, a Slice or a Gather, where its indices allow."""
    if isinstance(n.indices, op.View) and (n.indices.type.shape or ())[-1:] == (1,):
        rows = reshape(n.indices.x, (n.indices.type.shape or ())[:-1])
        narrow = n.indices.type.dtype is DType.INT32  # Micro's Gather takes no other indices
        return op.Gather(n.x, rows) if rows and narrow else None
    sizes, shape = n.x.type.static_shape, n.type.static_shape
    if not isinstance(n.indices, Const) or not sizes or shape is None or 0 in (*sizes, *shape):
        return None
    indices = n.indices.array
    depth = indices.shape[-1]
    places = indices.reshape(-1, depth).T if depth else indices
    if not depth or places.min() < 0 or (places.max(axis=1) >= sizes[:depth]).any():
        return None
    low, high = places.min(axis=1).tolist(), places.max(axis=1).tolist()
    extent = np.subtract(high, low) + 1
    order = np.ravel_multi_index(tuple(places - np.array(low)[:, None]), extent)
    if order.size == math.prod(extent.tolist()) and (order == np.arange(order.size)).all():
        spans = (*map(Span, low, extent.tolist()), *Section.whole(n.x).spans[depth:])
        return sliced(Section(n.x, spans), shape)
    wide = [axis for axis in range(depth) if sizes[axis] != 1]
    if len(wide) != 1:
        return None
    flat = places[wide[0]].astype(np.int32)
    return reshape(_gather(n.x, flat.reshape(indices.shape[:-1]), wide[0]), shape)


def _gather(x: Node, indices: Array, axis: int) -> Node:
    sizes = x.type.shape or ()
    type = x.type.with_shape((*sizes[:axis], *indices.shape, *sizes[axis + 1 :]))
    return op.Gather(x, Const(indices.astype(np.int32)), axis=axis, type=type)


@rewrite(op.Gather)
def remove_gather_guard(n: op.Gather) -> Node | None:
    """Drop the (i + size) % size ahead of a Gather, which then needs indices from 0 up."""
    size = (n.x.type.shape or [None])[named_axis(n) or 0]
    match n.indices:
        case op.FloorMod(op.Add(a, b, fused_activation_function=Act.NONE), modulus) if isinstance(
            size, int
        ) and is_all(modulus, size):
            for indices, offset in ((a, b), (b, a)):
                if is_all(offset, size) and indices.type.shape == n.indices.type.shape:
                    return n.with_fields(indices=indices)
    return None


class _Rows(NamedTuple):
    """A tensor's elements in order: these rows of a source that is cut into rows of `length`."""

    indices: Array
    length: int

    def cut(self, length: int) -> Array:
        """The indices of shorter rows."""
        parts = self.length // length
        return np.ravel(self.indices[:, None] * parts + np.arange(parts))


@rewrite(op.Selects, op.Concatenation)
def merge_into_gather(n: Node, context: Context) -> Node | None:
    """Let one Gather do what several slices, Concatenations, Transposes or a BroadcastTo do."""
    # Accelerators for quantized models run the others, but no Gather.
    if n.type.dtype is not DType.FLOAT32 or n.type.static_shape is None:
        return None
    if len(n.uses) == 1 and isinstance(n.users[0], op.Reshape):
        return None  # match at that Reshape, which the Gather may absorb too
    source, region = _region(n)
    copying = [x for x in region if not isinstance(x, op.Reshape)]
    slow = any(isinstance(x, op.BroadcastTo) for x in copying)
    if len(copying) < 2 - slow or isinstance(source, Const):
        return None
    traced = {source: _Rows(np.zeros(1, np.int64), math.prod(source.type.static_shape or ()))}
    for node in reversed(region):
        if (rows := _trace(node, traced)) is None:
            return None
        traced[node] = rows
    replacement, count = _gathered(source, traced[n], n.type.static_shape)
    if replacement is None or count > len(region) + slow:
        return None
    return None if context.is_dearer(region, [replacement]) else replacement


def _region(root: Node) -> tuple[Node, list[Node]]:
    """The largest single-input, single-output region ending in `root`: its input and its nodes."""
    region: list[Node] = []
    reads = {root: len(root.uses)}  # by the region, of each value just outside it
    best = root, 0
    while len(region) < _LARGEST_REGION:
        inner = (x for x, count in reads.items() if count == len(x.uses) and _row_length(x))
        if (node := next(inner, None)) is None:
            break
        region.append(node)
        del reads[node]
        for x in data_operands(node):
            reads[x] = reads.get(x, 0) + 1
        if len(reads) == 1:
            best = next(iter(reads)), len(region)
    return best[0], region[: best[1]]


def _row_length(n: Node) -> int:
    """How many neighbouring elements an operator keeps together; 0 if too few, or if unknown."""
    shape = n.type.static_shape if isinstance(n, op.Selects | op.Concatenation) else None
    sizes: Any = shape and [x.type.static_shape for x in data_operands(n)]
    if not shape or not all(sizes) or 0 in shape:
        return 0
    match n:
        case op.Reshape():
            kept = shape
        case op.Concatenation(fused_activation_function=Act.NONE):
            kept = (math.gcd(*(math.prod(each[n.axis :]) for each in sizes)),)
        case op.Transpose() if perm := permutation(n):
            kept = shape[max((i + 1 for i, axis in enumerate(perm) if i != axis), default=0) :]
        case op.Gather(batch_dims=0) if ints(n.indices):
            kept = sizes[0][n.axis % len(sizes[0]) + 1 :]
        case op.BroadcastTo() | op.Tile():
            old = (1,) * (len(shape) - len(sizes[0])) + sizes[0]
            repeated = [axis for axis, size in enumerate(old) if size != shape[axis]]
            kept = shape[max(repeated, default=-1) + 1 :]
        case op.Slice() | op.StridedSlice() if section := section_of(n):
            kept = sizes[0][max(section.cut_axes, default=-1) + 1 :]
        case _:
            return 0
    length = math.prod(kept)
    return length if length >= _SHORTEST_ROW else 0


def _trace(n: Node, traced: dict[Node, _Rows]) -> _Rows | None:
    """Apply an operator to the numbers of the rows, in place of the rows themselves."""
    if isinstance(n, op.Reshape):
        return traced[n.x]
    xs: Any = data_operands(n)
    whole = _row_length(n)
    length = math.gcd(whole, *(traced[x].length for x in xs))
    counts: Any = [x.type.element_count for x in (n, *xs)]
    if length < _SHORTEST_ROW or max(counts) > _MOST_ROWS * length:
        return None
    if isinstance(n, op.Concatenation):
        lead = math.prod(xs[0].type.shape[: n.axis])
        joined = np.hstack([traced[x].cut(length).reshape(lead, -1) for x in xs])
        return _Rows(joined.reshape(-1), length)
    # The axes that make up a row shrink to 1, and the row's parts go on an axis after them.
    sizes = list(xs[0].type.shape)
    rest = whole
    for axis in reversed(range(len(sizes))):
        if rest > 1:
            rest, sizes[axis] = rest // sizes[axis], 1
    rows = _rearranged(n, traced[xs[0]].cut(length).reshape(*sizes, -1))
    return None if rows is None else _Rows(rows.reshape(-1), length)


def _rearranged(n: Node, rows: Array) -> Any:
    shape: Any = n.type.shape
    match n:
        case op.Transpose():
            return rows.transpose(*permutation(n) or (), -1)
        case op.Gather():
            axis, indices = n.axis % (rows.ndim - 1), np.array(ints(n.indices))
            inside = indices.min() >= 0 and indices.max() < rows.shape[axis]
            return rows.take(indices, axis) if inside else None
        case op.BroadcastTo() | op.Tile():
            old: Any = (1,) * (len(shape) + 1 - rows.ndim) + (n.x.type.shape or ())
            return np.tile(rows, [*(new // size for new, size in zip(shape, old, strict=True)), 1])
    section: Any = section_of(n)
    for axis in section.cut_axes:
        span = section.spans[axis]
        rows = rows.take(range(span.start, span.stop, span.stride), axis)
    return rows


def _gathered(source: Node, rows: _Rows, shape: tuple[int, ...]) -> tuple[Node | None, int]:
    """The fewest operators that give these rows, and how many they are."""
    sizes: Any = source.type.shape
    total = math.prod(sizes) // rows.length
    if rows.indices.size == total and (rows.indices == np.arange(total)).all():
        return reshape(source, shape), 1
    x, axis, indices = reshape(source, (total, rows.length)), 0, rows.indices
    for candidate in range(len(sizes)):
        if (found := _along(rows, sizes, candidate)) is not None:
            x, axis, indices = source, candidate, found
            break
    assert x is not None
    gather = _gather(x, indices, axis)
    replacement = reshape(gather, shape)
    return replacement, 1 + (x is not source) + (replacement is not gather)


def _along(rows: _Rows, sizes: tuple[int, ...], axis: int) -> Array | None:
    """The indices of a Gather on this axis of the source that gives these rows, if there is one."""
    lead, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    length = math.gcd(rows.length, inner)
    parts = inner // length
    if length < _SHORTEST_ROW or rows.indices.size * rows.length % (lead * inner):
        return None
    found = rows.cut(length).reshape(lead, -1, parts)
    indices = found[0, :, 0] // parts
    all_rows = np.arange(lead * sizes[axis] * parts).reshape(lead, -1, parts)
    inside = indices.max() < sizes[axis]
    return indices if inside and (all_rows[:, indices] == found).all() else None
