"""Reductions, searches along an axis, and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, F32, I32, I64, cast, make, make_all
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.arithmetic import quotient
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32
from circleopt.types import DType

_ON_BOOLS: dict[type, type[op.Reduce]] = {op.ReduceMax: op.ReduceAny, op.ReduceMin: op.ReduceAll}


def reduced(cls: type[op.Reduce], x: Node, axes: Iterable[int], keep: bool = True) -> Node:
    axes, dtype = sorted({axis_of(axis, m.rank(x)) for axis in axes}), x.type.dtype
    if not axes:
        return x
    if any(m.shape(x)[axis] == 0 for axis in axes):
        sizes = [
            (1 if i in axes else s) for i, s in enumerate(m.sizes_of(x)) if keep or i not in axes
        ]
        return m.full(sizes, b.constant(_identity_element(cls, dtype), dtype))
    if cls is op.Mean and dtype is not F32:
        count = m.product(m.sizes_of(x)[axis] for axis in axes)
        return quotient(reduced(op.Sum, x, axes, keep), cast(m.scalar(count), dtype))
    return make((_ON_BOOLS[cls] if dtype is BOOL else cls)(x, i32(axes), keep_dims=keep))


def _identity_element(cls: type[op.Reduce], dtype: DType) -> float:
    low, high = (False, True) if dtype is BOOL else (-math.inf, math.inf)
    if dtype.is_integer:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return {op.ReduceMax: low, op.ReduceMin: high, op.ReduceProd: 1}.get(cls, 0)


def _log_sum_exp(x: Node, axes: list[int], keep: bool) -> Node:
    peak = reduced(op.ReduceMax, x, axes)
    result = b.add(b.log(reduced(op.Sum, b.exp(b.sub(x, peak)), axes)), peak)
    result = b.select(b.less(b.absolute(peak), float(np.finfo(np.float32).max)), result, peak)
    return result if keep else m.squeeze(result, axes)


_PLAIN = {
    "ReduceMax": op.ReduceMax, "ReduceMean": op.Mean, "ReduceMin": op.ReduceMin,
    "ReduceProd": op.ReduceProd, "ReduceSum": op.Sum,
}  # fmt: skip
_COMPOSED: dict[str, Callable[[Node, list[int], bool], Node]] = {
    "ReduceL1": lambda x, *how: reduced(op.Sum, b.absolute(x), *how),
    "ReduceL2": lambda x, *how: b.sqrt(reduced(op.Sum, b.mul(x, x), *how)),
    "ReduceLogSum": lambda x, *how: b.log(reduced(op.Sum, x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": lambda x, *how: reduced(op.Sum, b.mul(x, x), *how),
}


@lowers(*_PLAIN, *_COMPOSED)
def reduction(n: Call) -> Node:
    axes = n.numbers("axes") or ([] if n["noop_with_empty_axes"] else list(range(m.rank(n.x))))
    if n.op_type in _PLAIN:
        return reduced(_PLAIN[n.op_type], n.x, axes, bool(n["keepdims"]))
    return _COMPOSED[n.op_type](n.x, axes, bool(n["keepdims"]))


@lowers("ArgMax", "ArgMin")
def arg_extreme(n: Call) -> Node:
    x, axis, largest = n.x, n.axis(), n.op_type == "ArgMax"
    if x.type.dtype in (I64, DType.UINT32):  # ARG_MAX lacks these types, but REDUCE_MAX has int64
        extreme = reduced(op.ReduceMax if largest else op.ReduceMin, x, [axis])
        x, largest = cast(b.equal(x, extreme), I32), True
    if n["select_last_index"]:
        x = make(op.ReverseV2(x, i32([axis])))
    found = make((op.ArgMax if largest else op.ArgMin)(x, i32(axis), output_type=I64))
    if n["select_last_index"]:
        found = b.sub(cast(b.sub(m.sizes_of(x)[axis], 1), I64), found)
    return m.unsqueeze(found, [axis]) if n["keepdims"] else found


@lowers("TopK")
def top_k(n: Call) -> list[Node]:
    def flipped(x: Node) -> Node:
        if n["largest"] != 0:
            return x
        return b.neg(x) if x.type.dtype is F32 else cast(b.sub(-1, cast(x, I64)), x.type.dtype)

    axis, (k,) = n.axis(), m.elements(n.operand("K") or n.required("k"))
    values, indices = make_all(op.TopKV2(flipped(m.move_axis(n.x, axis, -1)), m.scalar(k)))
    return [flipped(m.move_axis(values, -1, axis)), cast(m.move_axis(indices, -1, axis), I64)]


@lowers("CumSum")
def cumsum(n: Call) -> Node:
    (given,) = n.numbers("axis") or []
    axis = i32(axis_of(given, m.rank(n.x)))
    return make(op.Cumsum(n.x, axis, exclusive=bool(n["exclusive"]), reverse=bool(n["reverse"])))


@lowers("CumProd")
def cumprod(n: Call) -> Node:
    """No kernel has it, so each step multiplies by a copy that is shifted twice as far."""
    (given,) = n.numbers("axis") or []
    x, axis = n.x, axis_of(given, m.rank(n.x))
    length = m.static(m.shape(x)[axis])

    def shifted(x: Node, by: int) -> Node:
        margins = (-by, by) if n["reverse"] else (by, -by)
        return m.pad(x, {axis: margins}, b.constant(1, x.type.dtype))

    x = shifted(x, 1) if n["exclusive"] and length else x
    for step in range(max(length - 1, 0).bit_length()):
        x = b.mul(x, shifted(x, 1 << step))
    return x
