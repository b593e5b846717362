"""The Gather and Scatter families. ONNX counts negative indices from the end; kernels do not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, I32, I64, cast, make
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.arithmetic import quotient
from circleopt.formats.onnx.lowerings.windows import declared_windows
from circleopt.formats.onnx.moves import Size
from circleopt.formats.onnx.signs import never_negative
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Const, Node, i32
from circleopt.types import Dim

_COMBINATIONS = {
    "mul": (op.UnsortedSegmentProd, b.mul),
    "max": (op.UnsortedSegmentMax, b.maximum),
    "min": (op.UnsortedSegmentMin, b.minimum),
}


def from_front(indices: Node, size: Size) -> Node:
    """Wrap negative indices. `size` may be a vector, for the last axis of `indices`."""
    match indices, m.scalar(size):
        case Const(array=at), Const(array=limit) if ((at < -limit) | (at >= limit)).any():
            raise ShapeError(f"an index is out of range for size {limit.tolist()}")
    indices = cast(indices, I32)
    if never_negative(indices):
        return indices
    return b.select(b.less(indices, 0), b.add(indices, size), indices)


def _lines(indices: Node) -> list[Node] | None:
    """One vector for each indexed axis, if `indices` is the Cartesian product of those.

    Exporters spell `x[..., 2:4] = y` so, with an index for every element.
    """
    depth = m.shape(indices)[-1]
    if depth != m.rank(indices) - 1 or not depth or 0 in m.shape(indices):
        return None
    lines = [_line(indices, axis) for axis in range(m.rank(indices) - 1)]
    return [line for line in lines if line] if all(lines) else None


def _line(indices: Node, axis: int) -> Node | None:
    sizes = m.shape(indices)[:-1]
    match indices := _uncast(indices):
        case Const():
            columns = np.moveaxis(indices.array[..., axis], axis, -1).reshape(
                -1, indices.shape[axis]
            )
            return b.constant(columns[0], I64) if (columns == columns[0]).all() else None
        case op.Concatenation(parts) if indices.axis == len(parts) == len(sizes):
            x = _uncast(parts[axis])
            if not (isinstance(x, op.View) and x.x.type.shape == sizes and None not in sizes):
                return None
            x = x.x.x if isinstance(x.x, op.BroadcastTo) else x.x
            own = (1,) * (len(sizes) - m.rank(x)) + m.shape(x)
            if own == tuple(size if i == axis else 1 for i, size in enumerate(sizes)):
                return m.reshape(x, [-1])
    return None


def _uncast(x: Node) -> Node:
    return x.x if isinstance(x, op.Cast) and x.x.type.dtype is I32 else x


def _is_whole(line: Node, size: Dim) -> bool:
    """Whether the positions are those of a whole axis, in order."""
    if m.shape(line) != (size,) or size is None:
        return False
    while isinstance(line := _uncast(line), op.View):
        line = line.x
    match line:
        case Const():
            return np.array_equal(line.array.reshape(-1), np.arange(line.array.size))
        case op.Range(start, _, delta):
            return (b.number(start), b.number(delta)) == (0, 1)
    return False


def _partial_lines(x: Node, indices: Node) -> dict[int, Node] | None:
    if (lines := _lines(indices)) is None:
        return None
    return {
        axis: from_front(line, m.sizes_of(x)[axis])
        for axis, line in enumerate(lines)
        if not _is_whole(line, m.shape(x)[axis])
    }


@lowers("Gather", quantized=True)
def gather(n: Call) -> Node:
    axis = n.axis()
    return m.gather(n.x, from_front(n.y, m.sizes_of(n.x)[axis]), axis)


def _element_numbers(x: Node, indices: Node, axis: int) -> Node:
    sizes, rank = m.sizes_of(x), m.rank(x)
    if m.rank(indices) != rank:
        raise ShapeError(f"indices {indices.type} must have the rank of {x.type}")
    result = b.mul(from_front(indices, sizes[axis]), m.product(sizes[axis + 1 :]))
    for other, count in enumerate(m.sizes_of(indices)):
        if other != axis and m.known(count) != 1:
            steps = b.mul(m.iota(count), m.product(sizes[other + 1 :]))
            result = b.add(result, m.along(steps, other, rank))
    return result


def _slice_numbers(x: Node, indices: Node, batch_axes: int) -> tuple[Node, int]:
    """The rows that GatherND's indices name, if so many leading axes of `x` are merged."""
    sizes, depth = m.sizes_of(x), batch_axes + m.static(m.shape(indices)[-1])
    if depth > len(sizes) or batch_axes >= m.rank(indices):
        raise ShapeError(f"indices {indices.type} cannot address {x.type}")
    strides = [m.product(sizes[axis + 1 : depth]) for axis in range(depth)]
    if depth == batch_axes:
        rows = m.full(m.sizes_of(indices)[:-1], i32(0))
    else:
        places = from_front(indices, m.vector(sizes[batch_axes:depth]))
        rows = make(op.Sum(b.mul(places, m.vector(strides[batch_axes:])), i32([-1])))
    for axis in range(batch_axes):
        rows = b.add(rows, m.along(b.mul(m.iota(sizes[axis]), strides[axis]), axis, m.rank(rows)))
    return rows, depth


@lowers("GatherElements")
def gather_elements(n: Call) -> Node:
    return m.gather(m.flatten(n.x), _element_numbers(n.x, n.y, n.axis()))


@lowers("GatherND")
def gather_nd(n: Call) -> Node:
    if not n["batch_dims"] and (lines := _partial_lines(n.x, n.y)) is not None:
        return reduce(lambda x, axis: m.gather(x, lines[axis], axis), lines, n.x)
    sizes = m.sizes_of(n.x)
    rows, depth = _slice_numbers(n.x, n.y, n["batch_dims"] or 0)
    if depth and not n["batch_dims"]:
        return make(op.GatherNd(n.x, from_front(n.y, m.vector(sizes[:depth]))))
    return m.gather(m.reshape(n.x, [m.product(sizes[:depth]), *sizes[depth:]]), rows)


@lowers("ScatterElements", "Scatter", "ScatterND")
def scatter(n: Call) -> Node:
    x, indices, updates = n.inputs
    reduction = n.choice("reduction", None, "none", "add", "mean", *_COMBINATIONS) or "none"
    if n.op_type != "ScatterND":
        rows, depth = _element_numbers(x, indices, n.axis()), m.rank(x)
    elif reduction == "none" and (lines := _partial_lines(x, indices)) is not None:
        return _replaced(x, list(lines.items()), updates)
    else:
        rows, depth = _slice_numbers(x, indices, 0)
    if rows.type.element_count == 0:
        return x
    table, updates, rows = m.flatten(x, depth), m.flatten(updates, m.rank(rows)), m.flatten(rows)
    sizes = m.sizes_of(table)
    if reduction == "none":
        table = _replaced(table, [(0, rows)], updates)
    elif reduction in ("add", "mean"):
        places = m.unsqueeze(rows, [1])
        table = b.add(table, make(op.ScatterNd(places, updates, m.vector(sizes))))
        if reduction == "mean":
            ones = m.full([m.sizes_of(rows)[0], 1], b.constant(1, x.type.dtype))
            counts = b.add(make(op.ScatterNd(places, ones, m.vector([sizes[0], 1]))), 1)
            if x.type.dtype.is_integer:  # rounded down
                table = b.sub(table, b.floor_mod(table, counts))
            table = quotient(table, counts)
    else:
        segments, combine = _COMBINATIONS[reduction]
        table = combine(table, make(segments(updates, rows, m.scalar(sizes[0]))))
    return m.reshape(table, m.sizes_of(x))


def _replaced(x: Node, lines: Sequence[tuple[int, Node]], updates: Node) -> Node:
    """`x` with `updates` at the Cartesian product of these positions along these axes."""
    if not lines:
        return updates
    (axis, places), *others = lines
    if others:
        updates = _replaced(m.gather(x, places, axis), others, updates)
    size, count = m.sizes_of(x)[axis], m.sizes_of(places)[0]
    if isinstance(places, Const) and (np.diff(places.array) == 1).all():
        before, after = slice(int(places.array[0])), slice(int(places.array[-1]) + 1, None)
        return m.concat([m.sliced(x, {axis: before}), updates, m.sliced(x, {axis: after})], axis)
    # Each slice is taken from its last update, or else from `x`.
    if (
        isinstance(places, Const)
        and isinstance(size, int)
        and size <= max(places.shape[0] * 4, 1 << 14)
    ):
        numbers = np.arange(size, dtype=np.int32)
        numbers[places.array] = size + np.arange(places.shape[0])
        sources: Node = Const(numbers)
    else:
        later = make(op.UnsortedSegmentMax(b.add(m.iota(count), size), places, m.scalar(size)))
        sources = b.maximum(later, m.iota(size))
    return m.gather(m.concat([x, updates], axis), sources, axis)


@lowers("TensorScatter")
def tensor_scatter(n: Call) -> Node:
    """Writes a run of rows into a cache, from a start of its own for each batch element."""
    cache, update, axis = n.x, n.y, n.axis()
    circular = n.choice("mode", "linear", "circular") == "circular"
    given = n.operand("write_indices")
    starts = cast(given, I32) if given else i32([0])
    if not circular and (not given or m.shape(cache)[0] == 1):
        zeros = [i32([0] * count) for count in (axis, m.rank(cache) - axis - 1)]
        corner = m.concat([zeros[0], m.reshape(starts, [1]), zeros[1]], 0)
        return make(op.DynamicUpdateSlice(cache, update, corner))
    size, count = m.sizes_of(cache)[axis], m.sizes_of(update)[axis]
    places = b.sub(m.iota(size), m.unsqueeze(starts, [1]))
    places = b.floor_mod(places, size) if circular else places
    written = b.both(b.at_least(places, 0), b.less(places, count))
    sources = b.select(written, b.add(places, size), m.iota(size))
    sources = m.broadcast_to(sources, [m.sizes_of(cache)[0], size])
    return make(op.Gather(m.concat([cache, update], axis), sources, axis=axis, batch_dims=1))


@lowers("MaxUnpool")
def max_unpool(n: Call) -> Node:
    """The indices number the elements of the whole result."""
    sizes = m.sizes_of(n.x)
    for axis, window in enumerate(declared_windows(n, n["kernel_shape"]), 2):
        beyond = window.span - window.stride - sum(window.known_margins(None))
        sizes[axis] = b.add(b.mul(sizes[axis], window.stride), beyond)
    if given := n.operand("output_shape"):
        sizes = m.elements(given)
    blank, places = m.zeros([m.product(sizes)], n.x), m.flatten(cast(n.y, I32))
    return m.reshape(_replaced(blank, [(0, places)], m.flatten(n.x)), sizes)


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
