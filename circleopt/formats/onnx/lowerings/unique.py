"""Unique. LiteRT's kernel takes a vector, and keeps the order of first appearance."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import I32, I64, cast, make, make_all
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32

_MAX_COLUMNS = 256


def _classes(x: Node, ascending: bool) -> tuple[Node, Node]:
    """For each element of a vector the number of its value, and how many values there are."""
    values, numbers = make_all(op.Unique(x, idx_out_type=I32))
    count = m.scalar(m.sizes_of(values)[0])
    if ascending:
        _, descending = make_all(op.TopKV2(values, count))
        ranks = b.sub(b.sub(count, 1), m.iota(count))
        numbers = m.gather(make(op.UnsortedSegmentSum(ranks, descending, count)), numbers)
    return numbers, count


@lowers("Unique")
def unique(n: Call) -> list[Node]:
    x, axis = (m.flatten(n.x), 0) if n["axis"] is None else (n.x, n.axis())
    rows = m.flatten(m.move_axis(x, axis, 0), 1)
    if not 0 < (columns := m.static(m.shape(rows)[1])) <= _MAX_COLUMNS:
        raise ModelError(f"it compares slices of 1 to {_MAX_COLUMNS} elements, not {columns}")
    ascending = bool(n["sorted"])
    numbers, count = _classes(m.gather(rows, i32(0), 1), ascending)
    for column in range(1, columns):  # refine the classes, as in a lexicographic comparison
        minor, base = _classes(m.gather(rows, i32(column), 1), ascending)
        keys = b.add(b.mul(cast(numbers, I64), cast(base, I64)), cast(minor, I64))
        numbers, count = _classes(keys, ascending)
    length = m.sizes_of(numbers)[0]
    firsts = make(op.UnsortedSegmentMin(m.iota(length), numbers, count))
    counts = make(op.UnsortedSegmentSum(m.full([length], i32(1)), numbers, count))
    return [m.gather(x, firsts, axis), *(cast(each, I64) for each in (firsts, numbers, counts))]
