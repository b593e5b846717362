"""The Gather and Scatter families. ONNX counts negative indices from the end; kernels do not."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.errors import ModelError
from circleopt.formats.onnx import build as b
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.build import BOOL, I32, I64, cast, make
from circleopt.formats.onnx.moves import Size
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Const, Node, i32

_COMBINATIONS = {
    "mul": (op.UnsortedSegmentProd, b.mul),
    "max": (op.UnsortedSegmentMax, b.maximum),
    "min": (op.UnsortedSegmentMin, b.minimum),
}


def _from_front(indices: Node, size: Size) -> Node:
    """`size` may also be a vector, for the last axis of `indices`."""
    match indices, m.scalar(size):
        case Const(array=at), Const(array=limit) if ((at < -limit) | (at >= limit)).any():
            raise ModelError(f"an index is out of range for size {limit.tolist()}")
    indices = cast(indices, I32)
    if _never_negative(indices):
        return indices
    return b.select(b.less(indices, 0), b.add(indices, size), indices)


def _never_negative(x: Node) -> bool:
    while isinstance(x, op.View | op.Slice | op.StridedSlice | op.BroadcastTo | op.Transpose) or (
        isinstance(x, op.Cast) and x.x.type.dtype in (I32, I64)
    ):
        x = x.x
    match x:
        case Const():
            return bool((x.array >= 0).all())
        case op.Range(start, _, delta):
            return b.number(start) == 0 and (b.number(delta) or 0) > 0
        case op.Out(op.TopKV2(), index=1) | op.ArgMax() | op.ArgMin() | op.Where():
            return True
    return False


@lowers("Gather")
def gather(n: Call) -> Node:
    axis = n.axis()
    return m.gather(n.x, _from_front(n.y, m.sizes_of(n.x)[axis]), axis)


def _element_numbers(x: Node, indices: Node, axis: int) -> Node:
    sizes, rank = m.sizes_of(x), m.rank(x)
    if m.rank(indices) != rank:
        raise ModelError(f"indices {indices.type} must have the rank of {x.type}")
    result = b.mul(_from_front(indices, sizes[axis]), m.product(sizes[axis + 1 :]))
    for other, count in enumerate(m.sizes_of(indices)):
        if other != axis and m.known(count) != 1:
            steps = b.mul(m.iota(count), m.product(sizes[other + 1 :]))
            result = b.add(result, m.along(steps, other, rank))
    return result


def _slice_numbers(x: Node, indices: Node, batch_axes: int) -> tuple[Node, int]:
    """The rows that GatherND's indices name, if so many leading axes of `x` are merged."""
    sizes, depth = m.sizes_of(x), batch_axes + m.static(m.shape(indices)[-1])
    if depth > len(sizes) or batch_axes >= m.rank(indices):
        raise ModelError(f"indices {indices.type} cannot address {x.type}")
    strides = [m.product(sizes[axis + 1 : depth]) for axis in range(depth)]
    if depth == batch_axes:
        rows = m.full(m.sizes_of(indices)[:-1], i32(0))
    else:
        places = _from_front(indices, m.vector(sizes[batch_axes:depth]))
        rows = make(op.Sum(b.mul(places, m.vector(strides[batch_axes:])), i32([-1])))
    for axis in range(batch_axes):
        rows = b.add(rows, m.along(b.mul(m.iota(sizes[axis]), strides[axis]), axis, m.rank(rows)))
    return rows, depth


@lowers("GatherElements")
def gather_elements(n: Call) -> Node:
    return m.gather(m.flatten(n.x), _element_numbers(n.x, n.y, n.axis()))


@lowers("GatherND")
def gather_nd(n: Call) -> Node:
    sizes = m.sizes_of(n.x)
    rows, depth = _slice_numbers(n.x, n.y, n["batch_dims"] or 0)
    if depth and not n["batch_dims"]:
        return make(op.GatherNd(n.x, _from_front(n.y, m.vector(sizes[:depth]))))
    return m.gather(m.reshape(n.x, [m.product(sizes[:depth]), *sizes[depth:]]), rows)


@lowers("ScatterElements", "Scatter", "ScatterND")
def scatter(n: Call) -> Node:
    x, indices, updates = n.inputs
    if n.op_type == "ScatterND":
        rows, depth = _slice_numbers(x, indices, 0)
    else:
        rows, depth = _element_numbers(x, indices, n.axis()), m.rank(x)
    if rows.type.element_count == 0:
        return x
    table, updates = m.flatten(x, depth), m.flatten(updates, m.rank(rows))
    reduction = n.choice("reduction", None, "none", "add", *_COMBINATIONS)
    return m.reshape(_scattered(table, m.flatten(rows), updates, reduction), m.sizes_of(x))


def _scattered(table: Node, rows: Node, updates: Node, reduction: str | None) -> Node:
    count = m.scalar(m.sizes_of(table)[0])
    if reduction == "add":
        sizes = m.vector(m.sizes_of(table))
        return b.add(table, make(op.ScatterNd(m.unsqueeze(rows, [1]), updates, sizes)))
    if reduction in _COMBINATIONS:
        segments, combine = _COMBINATIONS[reduction]
        return combine(table, make(segments(updates, rows, count)))
    # Each row is taken from its last update, or else from the table.
    if isinstance(rows, Const) and (b.number(count) or np.inf) <= max(rows.shape[0] * 4, 1 << 14):
        numbers = np.arange(b.number(count), dtype=np.int32)
        numbers[rows.array] = len(numbers) + np.arange(rows.shape[0])
        sources: Node = Const(numbers)
    else:
        later = b.add(m.iota(m.sizes_of(rows)[0]), count)
        sources = b.maximum(make(op.UnsortedSegmentMax(later, rows, count)), m.iota(count))
    return m.gather(m.concat([table, updates], 0), sources)


def _true_places(x: Node) -> Node:
    return make(op.Where(cast(x, BOOL)))


@lowers("NonZero")
def non_zero(n: Call) -> Node:
    if not m.rank(n.x):
        raise ModelError("runtimes differ on what it gives for a scalar")
    if isinstance(n.x, Const):
        return b.constant(np.nonzero(n.x.array), I64)
    return m.transpose(_true_places(n.x), [1, 0])


@lowers("Compress")
def compress(n: Call) -> Node:
    x, axis = (m.flatten(n.x), 0) if n["axis"] is None else (n.x, n.axis())
    if isinstance(n.y, Const):
        return m.gather(x, i32(np.flatnonzero(n.y.array)), axis)
    return m.gather(x, cast(m.reshape(_true_places(n.y), [-1]), I32), axis)
