"""Operators that move, repeat or drop elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, I32, MAX_SIZE, make, make_all
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.moves import Size
from circleopt.formats.onnx.signs import is_non_negative, never_negative
from circleopt.formats.onnx.table import Call, Value, lowers
from circleopt.nodes import Node, i32
from circleopt.types import dim


@lowers("Identity", any_type=True)
def identity(n: Call) -> list[Value | None]:
    return [n.values[0]]


@lowers("Dropout")
def dropout(n: Call) -> list[Node]:
    if any(n.numbers("training_mode") or ()) and n.numbers("ratio") != [0]:
        raise ModelError("it is in training mode; export the model for inference")
    kept = b.constant(1, BOOL if n.version >= 10 else n.x.type.dtype)
    return [n.x, m.full(m.sizes_of(n.x), kept)] if any(n.wanted[1:]) else [n.x]


@lowers("Reshape", quantized=True)
def reshape(n: Call) -> Node:
    sizes = m.elements(n.y)
    if not n["allowzero"] and n.x.type.rank != 0:
        for axis, size in enumerate(sizes):  # 0 stands for the operand's size
            if isinstance(size, int):
                sizes[axis] = size or m.sizes_of(n.x)[axis]
            elif not b.is_size(size) and axis < m.rank(n.x):
                sizes[axis] = b.select(b.equal(size, 0), m.sizes_of(n.x)[axis], size)
    return m.reshape(n.x, sizes)


@lowers("Flatten", quantized=True)
def flatten(n: Call) -> Node:
    return m.flatten(n.x, n["axis"] if n["axis"] == m.rank(n.x) else n.axis())


@lowers("Squeeze", quantized=True)
def squeeze(n: Call) -> Node:
    ones = (axis for axis, size in enumerate(m.shape(n.x)) if m.static(size) == 1)
    return m.squeeze(n.x, n.numbers("axes") or list(ones))


@lowers("Unsqueeze", quantized=True)
def unsqueeze(n: Call) -> Node:
    return m.unsqueeze(n.x, n.numbers("axes") or ())


@lowers("Transpose", quantized=True)
def transpose(n: Call) -> Node:
    return m.transpose(n.x, n["perm"] or reversed(range(m.rank(n.x))))


@lowers("Concat")
def concat(n: Call) -> Node:
    return m.concat(n.inputs, n["axis"])


@lowers("Split", quantized=True)
def split(n: Call) -> list[Node]:
    axis, count = n.axis(), len(n.wanted)
    if (lengths := n.operand("split")) and lengths.type.element_count != 0:
        return split_into(n.x, m.elements(lengths), axis)
    whole = m.sizes_of(n.x)[axis]
    if n.version < 18 or dim.exact_div(m.known(whole), count) is not None:
        return make_all(op.Split(i32(axis), n.x, num_splits=count))
    each = b.floor_div(b.add(whole, count - 1), count)
    return split_into(n.x, [*m.elements(each) * (count - 1), -1], axis)


def split_into(x: Node, lengths: Sequence[Size], axis: int) -> list[Node]:
    if len(lengths) == 1:
        return [x]
    if set(lengths) == {dim.exact_div(m.shape(x)[axis], len(lengths))}:
        return make_all(op.Split(i32(axis), x, num_splits=len(lengths)))
    return make_all(op.SplitV(x, m.vector(lengths), i32(axis), num_splits=len(lengths)))


@lowers("Slice", quantized=True)
def slice_(n: Call) -> Node:
    starts, ends = (_bounds(n.required(name)) for name in ("starts", "ends"))
    axes, steps = n.numbers("axes") or range(len(starts)), n.numbers("steps") or [1] * len(starts)
    cuts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = m.shape(n.x)[axis_of(axis, m.rank(n.x))]
        if not step:
            raise ModelError("a step cannot be 0")
        if isinstance(start, int) and isinstance(size, int):
            start = max(start, -size)  # even going backwards, ONNX starts no earlier than at 0
        endless = isinstance(end, int) and end == (MAX_SIZE if step > 0 else -MAX_SIZE)
        cuts[axis] = slice(start, None if endless else end, max(-MAX_SIZE, min(step, MAX_SIZE)))
    return m.sliced(n.x, cuts)


def _bounds(x: Node) -> list[Size]:
    bounds = m.elements(m.as_int32(x))
    known = x.content or [None] * len(bounds)  # clamping hides from inference what it knew
    return [
        max(-MAX_SIZE, min(size, MAX_SIZE)) if isinstance(size, int) else bound
        for size, bound in zip(known, bounds, strict=True)
    ]


@lowers("Expand")
def expand(n: Call) -> Node:
    return m.broadcast_to(n.x, m.broadcast_sizes(m.sizes_of(n.x), m.elements(n.y)))


@lowers("Tile")
def tile(n: Call) -> Node:
    return make(op.Tile(n.x, m.vector(m.elements(n.y)))) if m.rank(n.x) else n.x


@lowers("Pad")
def pad(n: Call) -> Node:
    x, amounts = n.x, m.elements(n.required("pads"))
    axes = [axis_of(axis, m.rank(x)) for axis in n.numbers("axes") or range(m.rank(x))]
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"{len(amounts)} pads do not suit {len(axes)} axes")
    given = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    sizes = [dim.add(size, *map(m.known, given.get(i, ()))) for i, size in enumerate(m.shape(x))]
    margins, crops = {}, {}
    for axis, pair in given.items():
        adds = [is_non_negative(m.known(amount), sizes) for amount in pair]
        before, after = (a if sure else _positive(a) for a, sure in zip(pair, adds, strict=True))
        margins[axis], crops[axis] = (
            (before, after),
            (0 if adds[0] else pair[0], 0 if adds[1] else pair[1]),
        )
    mode = n.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        value = n.operand("constant_value") or n.operand("value")
        value = b.cast(value, x.type.dtype) if value and value.type.element_count != 0 else None
        x = _cropped(m.pad(x, margins, value), crops)
        return (
            b.make(x.with_fields(type=x.type.with_shape(sizes)))
            if None in m.shape(x) and x is not n.x
            else x
        )
    x = _cropped(x, crops)
    margins = {axis: pair for axis, pair in margins.items() if pair != (0, 0)}
    if mode == "reflect" and margins and all(_mirrors(m.shape(x)[i], margins[i]) for i in margins):
        table = m.paddings([margins.get(axis, (0, 0)) for axis in range(m.rank(x))])
        return make(op.MirrorPad(x, table, mode=op.MirrorPadMode.REFLECT))
    for axis, (before, after) in margins.items():
        size = m.sizes_of(x)[axis]
        x = m.gather(x, m.within(m.iota(b.add(size, after), b.sub(0, before)), size, mode), axis)
    return x


def _positive(amount: Size) -> Size:
    if isinstance(amount, int):
        return max(amount, 0)
    return amount if never_negative(amount) else b.maximum(amount, 0)


def _mirrors(size: dim.Dim, margins: tuple[Size, Size]) -> bool:
    """The kernel reflects only once."""
    return not isinstance(size, int) or all(isinstance(k, int) and k < size for k in margins)


def _cropped(x: Node, amounts: dict[int, tuple[Size, Size]]) -> Node:
    """`x` less the amounts that are negative."""
    cuts: dict[int, slice] = {}
    for axis, pair in amounts.items():
        before, after = (0 if never_negative(m.scalar(amount)) else amount for amount in pair)
        start = _positive(-before if isinstance(before, int) else b.neg(before))
        if isinstance(after, int):
            cuts[axis] = slice(start, min(after, 0) or None)
        else:
            cuts[axis] = slice(start, b.add(m.sizes_of(x)[axis], b.minimum(after, 0)))
    return m.sliced(x, cuts)


@lowers("DepthToSpace")
def depth_to_space(n: Call) -> Node:
    block = n["blocksize"]
    if n.choice("mode", None, "DCR", "CRD") != "CRD":
        return m.channels_first(make(op.DepthToSpace(m.channels_last(n.x), block_size=block)))
    batch, depth, height, width = m.sizes_of(n.x)
    channels = m.static(m.known(depth)) // block**2
    x = m.reshape(n.x, [batch, channels, block, block, height, width])
    x = m.transpose(x, [0, 1, 4, 2, 5, 3])
    return m.reshape(x, [batch, channels, m.product([height, block]), m.product([width, block])])


@lowers("SpaceToDepth")
def space_to_depth(n: Call) -> Node:
    block = n["blocksize"]
    x = m.channels_first(make(op.SpaceToDepth(m.channels_last(n.x), block_size=block)))
    if n.choice("mode", None, "DCR", "CRD") != "CRD":
        return x
    channels = m.static(m.shape(n.x)[1])
    order = np.arange(channels * block**2).reshape(-1, channels).T.reshape(-1)
    return m.gather(x, i32(order), 1)


@lowers("ReverseSequence")
def reverse_sequence(n: Call) -> Node:
    time, batch = n.axis("time_axis"), n.axis("batch_axis")
    return make(op.ReverseSequence(n.x, b.cast(n.y, I32), seq_dim=time, batch_dim=batch))
