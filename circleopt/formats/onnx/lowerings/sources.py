"""Operators that make tensors out of numbers and shapes."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, I64, cast, constant, make, number
from circleopt.errors import ModelError, warn
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.signs import is_non_negative, never_negative
from circleopt.formats.onnx.table import Call, lowers
from circleopt.formats.onnx.tensors import dtype_of
from circleopt.nodes import Node
from circleopt.types import dim


@lowers("Constant")
def constant_node(n: Call) -> Node:
    if (tensor := n["value"] or n["sparse_value"]) is not None:
        return n.scope.conversion.store.constant(tensor)
    for name in "value_float", "value_floats", "value_int", "value_ints":
        if n[name] is not None:
            return constant(n[name], F32 if "float" in name else I64)
    raise ModelError("it has no value, or one of strings")


@lowers("ConstantOfShape")
def constant_of_shape(n: Call) -> Node:
    value = n.scope.conversion.store.constant(n["value"]) if n["value"] else constant(0, F32)
    return m.full(m.elements(n.x), value)


@lowers("RandomNormal", "RandomNormalLike")
def random_normal(n: Call) -> Node:
    if (dtype := dtype_of(n["dtype"]) if n["dtype"] else F32) is not F32:
        raise ModelError(f"LiteRT draws only float32 numbers, not {dtype.name.lower()}")
    warn("the model draws random numbers, and LiteRT's are not those of an ONNX runtime")
    sizes = m.vector(m.sizes_of(n.x) if n.values else n["shape"])
    seed = 0 if n["seed"] is None else 1 + int(np.float32(n["seed"]).view(np.uint32))
    return b.add(b.mul(make(op.RandomStandardNormal(sizes, seed=seed)), n["scale"]), n["mean"])


@lowers("Shape", any_type=True)
def shape(n: Call) -> Node:
    return cast(m.vector(m.sizes_of(_measured(n.x))[n["start"] : n["end"]]), I64)


@lowers("Size", any_type=True)
def size(n: Call) -> Node:
    count = m.product(m.sizes_of(_measured(n.x)))
    return constant(count, I64) if isinstance(count, int) else cast(count, I64)


def _measured(x: Node) -> Node:
    return x.x if isinstance(x, op.Cast) else x


@lowers("Range")
def range_(n: Call) -> Node:
    start, limit, delta = (m.reshape(x, []) for x in n.inputs)
    first, last, step = number(start), number(limit), number(delta)
    if None not in (first, last, step) and (count := math.ceil((last - first) / step)) < 1 << 16:
        return constant(first + step * np.arange(max(count, 0)), start.type.dtype)
    counts_size = isinstance(limit, op.Cast) and b.is_size(limit.x) and never_negative(limit.x)
    if counts_size and (first, step) == (0, 1) and start.type.dtype is F32:
        return cast(m.iota(cast(vars(limit)["x"], I32)), F32)
    span = dim.sub(m.known(limit), m.known(start)) if start.type.dtype.is_integer else None
    ascends = is_non_negative(span) or (first == 0 and never_negative(limit))
    if not (step and step > 0 and ascends):
        # ONNX gives nothing for a step that leads away from the limit; the kernel fails.
        limit = b.select(b.less(delta, 0), b.minimum(limit, start), b.maximum(limit, start))
    if start.type.dtype is not F32:
        return make(op.Range(start, limit, delta))
    steps = cast(b.ceil(b.div(b.sub(limit, start), delta)), I32)
    return b.add(b.mul(cast(m.iota(steps), F32), delta), start)  # the kernel's sums would drift


def _diagonal_offsets(x: Node) -> Node:
    """Column minus row, for each place in the last two axes of `x`."""
    *_, rows, columns = m.sizes_of(x)
    return b.sub(m.iota(columns), m.unsqueeze(m.iota(rows), [1]))


@lowers("EyeLike", any_type=True)
def eye_like(n: Call) -> Node:
    dtype = dtype_of(n["dtype"]) if n["dtype"] else n.x.type.dtype
    return cast(cast(b.equal(_diagonal_offsets(n.x), n["k"]), F32), dtype)


@lowers("Trilu")
def trilu(n: Call) -> Node:
    k = m.as_int32(m.reshape(n.operand("k") or constant(0, I64), []))
    offsets = _diagonal_offsets(n.x)
    return b.select(b.at_least(offsets, k) if n["upper"] else b.at_least(k, offsets), n.x, 0)


@lowers("OneHot")
def one_hot(n: Call) -> Node:
    indices, depth, values = n.inputs
    rank = m.rank(indices) + 1
    axis = axis_of(n["axis"], rank)
    indices, depth = m.as_int32(indices), m.reshape(cast(depth, I32), [])
    indices = b.select(b.less(indices, 0), b.add(indices, depth), indices)
    hot = b.equal(m.unsqueeze(indices, [axis]), m.along(m.iota(depth), axis, rank))
    return b.select(hot, m.gather(values, op.i32(1)), m.gather(values, op.i32(0)))
