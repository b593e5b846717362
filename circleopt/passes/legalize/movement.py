"""Equivalents of the operators that only move data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, permutation
from circleopt.analysis.constants import float_constant, ints
from circleopt.analysis.shapes import replaced
from circleopt.analysis.slices import section_of
from circleopt.analysis.windows import margins_of
from circleopt.builder.movement import sliced
from circleopt.nodes import Const, Node, i32
from circleopt.passes.legalize.axis_actions import required, view
from circleopt.passes.legalize.ways import Ways, shape, ways
from circleopt.shape_infer import typed
from circleopt.types import Dim, DType, Type, dim
from circleopt.types.dtype import Array

_FEW = 8  # operands of one Concatenation; XNNPACK takes only half as many
_EXACT_IN_HALF = 2048  # a GPU may compute in float16, which holds whole numbers up to here


@ways(op.View)
def _as_reshape(n: op.View) -> Ways:
    """Also reads past the Reshape before it, which removes those between lowered operators."""
    fixed = isinstance(n, op.Reshape) and isinstance(n.shape, Const)
    direct = view(n.x, n.type.shape)
    if not fixed or n.x not in direct.operands:
        yield direct


@ways(op.Transpose)
def _counted_from_the_front(n: op.Transpose) -> Ways:
    if perm := permutation(n):
        yield op.Transpose(n.x, i32(perm))


@ways(op.BroadcastTo)
def _broadcast(n: op.BroadcastTo) -> Ways:
    wide = shape(n)
    narrow = [1] * (len(wide) - len(shape(n.x))) + shape(n.x)
    multiples = list(map(dim.exact_div, wide, narrow))
    if all(isinstance(times, int) for times in multiples):
        x = view(n.x, narrow)
        yield x if wide == narrow else op.Tile(x, i32(multiples))


@ways(op.Tile)
def _tile(n: op.Tile) -> Ways:
    multiples, sizes = ints(n.multiples), shape(n.x)
    if not multiples or min(multiples) < 1:
        return
    repeated = [(axis, times) for axis, times in enumerate(multiples) if times > 1]
    if all(sizes[axis] == 1 for axis, _ in repeated) and (wide := n.type.static_shape):
        yield op.BroadcastTo(n.x, i32(wide))
    x = n.x
    for axis, times in repeated:
        x = _repeated(x, axis, times)
    yield x


def _repeated(x: Node, axis: int, times: int) -> Node:
    if times <= _FEW:
        return op.Concatenation([x] * times, axis=axis)
    half = _repeated(x, axis, times // 2)
    return op.Concatenation([half, half, *[x] * (times % 2)], axis=axis)


@ways(op.Concatenation)
def _nested(n: op.Concatenation) -> Ways:
    if any(x.type.quantization != n.type.quantization for x in n.xs):
        return
    for most in (_FEW, _FEW // 2):
        xs = list(n.xs)
        while len(xs) > most:
            groups = [xs[start : start + most] for start in range(0, len(xs), most)]
            xs = [op.Concatenation(g, axis=n.axis) if g[1:] else g[0] for g in groups]
        if len(xs) < len(n.xs):
            yield n.with_fields(xs=xs)


@ways(op.Pack)
def _pack(n: op.Pack) -> Ways:
    sizes = shape(n)
    axis = n.axis % len(sizes)
    sizes[axis] = 1
    yield op.Concatenation([view(x, sizes) for x in n.xs], axis=axis, type=n.type)


@ways(op.Unpack)
def _unpack(n: op.Unpack) -> Ways:
    parts = op.Split(i32(n.axis % len(shape(n.x))), n.x, num_splits=n.num).results
    yield [view(part, old.type.shape) for part, old in zip(parts, n.results, strict=True)]


@ways(op.Split, op.SplitV)
def _split(n: op.Split | op.SplitV) -> Ways:
    yield [required((section := section_of(part)) and sliced(section)) for part in n.results]


@ways(op.Slice, op.StridedSlice)
def _slice(n: op.Slice | op.StridedSlice) -> Ways:
    """A Gather or part of a SplitV for each axis. Slices that share out a tensor share that."""
    x, section = n.x, section_of(n)
    for axis in section.cut_axes if section else ():
        span: Any = section and section.spans[axis]
        lengths = [span.start, span.length, dim.sub(shape(n.x)[axis], span.stop)]
        if not all(isinstance(length, int) for length in lengths):
            return
        if span.stride == 1:
            parts = [length for length in lengths if length]
            x = op.SplitV(x, i32(parts), i32(axis), num_splits=len(parts)).results[span.start > 0]
        else:
            x = op.Gather(x, i32(range(span.start, span.stop, span.stride)), axis=axis)
    if x is not n.x:
        yield view(x, n.type.shape)


@ways(op.Slice)
def _strided(n: op.Slice) -> Ways:
    begin, sizes = ints(n.begin), ints(n.size)
    if begin is not None and sizes is not None:
        end = i32(max(first + size, 0) for first, size in zip(begin, sizes, strict=True))
        end_mask = sum((size < 0) << axis for axis, size in enumerate(sizes))
        yield op.StridedSlice(n.x, i32(begin), end, i32([1] * len(begin)), end_mask=end_mask)


@ways(op.ReverseV2)
def _reverse(n: op.ReverseV2) -> Ways:
    x = n.x
    for axis in named_axes(n) or ():
        if not isinstance(size := shape(n)[axis], int):
            return
        x = op.Gather(x, i32(range(size)[::-1]), axis=axis)
    if x is not n.x:
        yield x


@ways(op.GatherNd)
def _gather_nd(n: op.GatherNd) -> Ways:
    """A Gather from the addressed axes, merged into one."""
    *_, depth = shape(n.indices) or [None]
    if not isinstance(depth, int) or not depth:
        return
    addressed, rest = shape(n.x)[:depth], shape(n.x)[depth:]
    if not all(isinstance(size, int) for size in addressed[1:]):
        return
    rows = dim.mul(*addressed)
    if isinstance(rows, int) and rows >= 1 << 31:
        return
    table = view(n.x, [rows, *rest] if len(rest) < 4 else [rows, dim.mul(*rest)])
    strides = np.array([math.prod(addressed[axis + 1 :]) for axis in range(depth)])
    for flat in _flat_indices(n.indices, strides, rows):
        yield view(op.Gather(table, flat, type=n.type.with_shape(None)), n.type.shape)


def _flat_indices(indices: Node, strides: Array, rows: Dim) -> Iterator[Node]:
    if isinstance(indices, Const):
        yield Const((indices.array @ strides).reshape(-1).astype(np.int32))
        return
    count = dim.mul(*shape(indices)[:-1])
    if len(strides) == 1:
        yield view(indices, [count])
        return
    rows_of = view(indices, [count, len(strides)])
    yield op.Sum(op.Mul(rows_of, Const(strides, type=Type(indices.type.dtype))), i32([1]))
    if isinstance(rows, int) and rows <= _EXACT_IN_HALF:
        reals = view(op.Cast(indices, type=Type(DType.FLOAT32)), [count, len(strides)])
        flat = op.Sum(op.Mul(reals, Const(strides.astype(np.float32))), i32([1]))
        yield op.Cast(flat, type=Type(DType.INT32))


@ways(op.EmbeddingLookup)
def _rows_of_a_table(n: op.EmbeddingLookup) -> Ways:
    if n.table.type.dtype is n.type.dtype:
        yield op.Gather(n.table, n.indices, type=n.type.with_shape(None))


@ways(op.Gather)
def _from_a_full_table(n: op.Gather) -> Ways:
    if isinstance(n.x, op.Dequantize) and (halves := float_constant(n.x)):
        yield n.with_fields(x=Const.computed(n.x.type, lambda: halves.array, halves.name))


@ways(op.Fill)
def _filled(n: op.Fill) -> Ways:
    yield op.BroadcastTo(n.value, n.shape, type=n.type)


@ways(op.MirrorPad)
def _mirrored(n: op.MirrorPad) -> Ways:
    """A Gather for each axis; for one whose size may change, a slice for each new row."""
    x, rank, edge = n.x, len(shape(n)), int(n.mode is op.MirrorPadMode.REFLECT)
    for axis, (before, after) in reversed(list(enumerate(margins_of(n.paddings) or ()))):
        if not before and not after:
            continue
        if isinstance(size := shape(n.x)[axis], int):
            rows = np.pad(np.arange(size), (before, after), "reflect" if edge else "symmetric")
            x = op.Gather(x, i32(rows), axis=axis)
        else:
            head = [_row(x, rank, axis, edge + row) for row in reversed(range(before))]
            tail = [_row(x, rank, axis, -1 - edge - row) for row in range(after)]
            x = op.Concatenation([*head, x, *tail], axis=axis)
    if x is not n.x:
        yield x


def _row(x: Node, rank: int, axis: int, row: int) -> Node:
    begin, end = (i32(bound * (each == axis) for each in range(rank)) for bound in (row, row + 1))
    others = (1 << rank) - 1 - (1 << axis)
    end_mask = others | (row == -1) << axis
    return op.StridedSlice(x, begin, end, i32([1] * rank), begin_mask=others, end_mask=end_mask)


@ways(op.Pad)
def _beside_zeros(n: op.Pad) -> Ways:
    x, quantization = n.x, n.type.quantization
    zero = quantization.zero_points[0] if quantization and quantization.zero_points else 0
    for axis, margins in enumerate(margins_of(n.paddings) or ()):
        if any(margins):
            if (sizes := typed(x).type.static_shape) is None:
                return
            head, tail = (
                [Const(np.full(replaced(sizes, axis, rows), zero), type=n.type)] if rows else []
                for rows in margins
            )
            x = op.Concatenation([*head, x, *tail], axis=axis)
    if x is not n.x:
        yield x


@ways(op.Binary, op.Concatenation, op.Pack)
def _apart_from_the_split(n: Node) -> Ways:
    """With a slice in the place of its last operand that is a later part of a split."""
    operands = list(n.operands)
    parts = [(i, x) for i, x in enumerate(operands) if isinstance(x, op.Out) and x.index]
    for index, part in parts[-1:]:
        if section := section_of(part):
            operands[index] = required(sliced(section, part.type.shape))
            yield n.with_operands(operands)
