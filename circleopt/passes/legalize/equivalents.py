"""Other ways to compute what an operator does, for a target that lacks it. Best first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, permutation
from circleopt.analysis.constants import ints
from circleopt.analysis.slices import section_of
from circleopt.builder.calls import inlined
from circleopt.builder.decompositions import expanded
from circleopt.builder.movement import sliced, transpose
from circleopt.nodes import Act, Const, Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.passes.legalize import decompose
from circleopt.passes.legalize.axis_actions import Inexpressible, required, view
from circleopt.targets.constraints import channel_multiplier
from circleopt.types import Dim, DType, Type, dim
from circleopt.types.dtype import Array

Ways: TypeAlias = Iterator[Node | Sequence[Node]]

_ways: Table[Callable[[Any], Ways]] = Table()

_FEW = 8  # operands of one Concatenation; every runtime takes that many
_EXACT_IN_HALF = 2048  # a GPU may compute in float16, which holds whole numbers up to here

# Φ(x) = logistic(x * P(x²)). These minimize the largest error of x * Φ(x), to 7e-7.
_GELU = (1.59575669, 0.0727136433, -1.0715565e-4, -9.62382628e-5, 5.74116563e-6, -1.17454454e-7)
_GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GELU_SATURATES = 5.5


def equivalents(n: Node) -> Ways:
    with suppress(Inexpressible):
        if (n.circle_only or isinstance(n, op.Internal)) and (lowered := expanded(n)):
            yield lowered
        elif ways := _ways.find(type(n)):
            yield from ways(n)


def _floats(n: Node) -> bool:
    """Decomposing a quantized operator would round at other places."""
    return all(x is None or x.type.dtype is DType.FLOAT32 for x in (n, *n.operands))


def _shape(x: Node) -> list[Any]:
    return list(x.type.shape or ())


# Activations and arithmetic


@_ways(op.Gelu)
def _gelu(n: op.Gelu) -> Ways:
    if _floats(n):
        square = op.Minimum(op.Mul(n.x, n.x), Const(_GELU_SATURATES**2))
        *lower, highest = _GELU_TANH if n.approximate else _GELU
        series: Node = Const(highest)
        for coefficient in reversed(lower):
            series = op.Add(op.Mul(square, series), Const(coefficient))
        yield op.Mul(n.x, op.Logistic(op.Mul(n.x, series)))
    elif not n.approximate:
        yield from _looked_up(n, lambda x: x * math.erfc(-x * math.sqrt(0.5)) / 2)
    else:
        linear, cubic = _GELU_TANH
        yield from _looked_up(
            n, lambda x: x * (1 + math.tanh(x * (linear + cubic * x * x) / 2)) / 2
        )


def _looked_up(n: op.Unary, function: Callable[[float], float]) -> Ways:
    """An int8 function as a Gather from the table that LiteRT's kernel would build."""
    before, after = n.x.type.quantization, n.type.quantization
    if n.x.type.dtype is n.type.dtype is DType.INT8 and before and after and after.scales[0] > 0:
        reals = np.float32(before.scales[0]) * (np.arange(-128, 128) - before.zero_points[0])
        steps = np.array([function(real) for real in reals.astype(np.float32).tolist()])
        steps = (steps / after.scales[0]).astype(np.float32)
        stored = np.trunc(steps + np.copysign(0.5, steps)) + after.zero_points[0]
        table = Const(np.clip(stored, -128, 127), type=n.type)
        yield op.Gather(table, op.Add(op.Cast(n.x, type=Type(DType.INT32)), i32(128)))


@_ways(op.HardSwish, op.TransposeConv)
def _as_its_flag_does(n: Node) -> Ways:
    flag = (
        decompose.decompose_hardswish
        if isinstance(n, op.HardSwish)
        else decompose.separate_transpose_conv_activation
    )
    if n.type.dtype is DType.FLOAT32 and (spelled_out := flag.function(n)):
        yield spelled_out


@_ways(op.Softmax)
def _softmax(n: op.Softmax) -> Ways:
    if _floats(n) and n.beta != 1:
        yield op.Softmax(op.Mul(n.x, Const(n.beta)), beta=1.0)
    if spelled_out := decompose.decompose_softmax.function(n):
        yield spelled_out


@_ways(op.LogSoftmax)
def _log_softmax(n: op.LogSoftmax) -> Ways:
    if _floats(n) and n.x.type.rank:
        last = i32([n.x.type.rank - 1])
        lowered = op.Sub(n.x, op.ReduceMax(n.x, last, keep_dims=True))
        yield op.Sub(lowered, op.Log(op.Sum(op.Exp(lowered), last, keep_dims=True)))


@_ways(op.Relu0To1, op.ReluN1To1, op.Relu6)
def _clamp(n: op.Unary) -> Ways:
    if _floats(n):
        low, high = -1.0 * isinstance(n, op.ReluN1To1), 6.0 if isinstance(n, op.Relu6) else 1.0
        yield op.Minimum(op.Maximum(n.x, Const(low)), Const(high))


@_ways(op.PRelu, op.LeakyRelu)
def _leaky(n: op.PRelu | op.LeakyRelu) -> Ways:
    if _floats(n):
        slope = n.y if isinstance(n, op.PRelu) else Const(n.alpha)
        yield op.Add(op.Relu(n.x), op.Mul(op.Minimum(n.x, Const(0.0)), slope))


@_ways(op.Binary, op.Square, op.Ceil, op.AddN, op.L2Normalization)
def _arithmetic(n: Node) -> Ways:
    match n if _floats(n) else None:
        case op.Square(x):
            yield op.Mul(x, x)
        case op.Maximum(x, y) | op.Minimum(x, y) if x is y:
            yield x
        case op.Sub(x, y, fused_activation_function=activation) if x is y:
            yield op.Mul(x, Const(0.0), fused_activation_function=activation)
        case op.SquaredDifference(x, y):
            yield op.Mul(difference := op.Sub(x, y), difference)
        case op.Pow(x, Const(uniform=2 | 3 | 4 as power)) if x.type.shape == n.type.shape:
            yield reduce(op.Mul, [x] * int(power))
        case op.Ceil(x):
            yield op.Neg(op.Floor(op.Neg(x)))
        case op.AddN(xs):
            yield reduce(op.Add, xs)
        case op.L2Normalization(x, fused_activation_function=Act.NONE) if x.type.rank:
            squares = op.Sum(op.Mul(x, x), i32([x.type.rank - 1]), keep_dims=True)
            yield op.Div(x, op.Maximum(op.Sqrt(squares), Const(1e-6)))  # the kernel's floor


@_ways(op.Select)
def _select(n: op.Select) -> Ways:
    rows = _shape(n.condition)
    condition = view(n.condition, rows + [1] * (len(_shape(n)) - len(rows)))
    yield op.SelectV2(condition, n.x, n.y, type=n.type)


@_ways(op.DepthwiseConv2D)
def _restated_multiplier(n: op.DepthwiseConv2D) -> Ways:
    if isinstance(_shape(n.x)[-1], int):
        yield n.with_fields(depth_multiplier=channel_multiplier(n))


@_ways(op.FullyConnected)
def _flattened_first(n: op.FullyConnected) -> Ways:
    if not n.keep_num_dims:
        yield n.with_fields(x=view(n.x, [_shape(n)[0], _shape(n.weights)[-1]]))


@_ways(op.BatchMatMul)
def _without_adjoints(n: op.BatchMatMul) -> Ways:
    def turned(x: Node, adjoint: bool) -> Node:
        *batch, rows, columns = range(len(_shape(x)))
        return transpose(x, [*batch, columns, rows]) if adjoint else x

    if len(_shape(n.y)) > 2 and set(_shape(n.y)[:-2]) == {1}:
        yield view(n.with_fields(y=view(n.y, _shape(n.y)[-2:])), n.type.shape)
    if n.adj_x or n.adj_y:
        yield n.with_fields(
            x=turned(n.x, n.adj_x), y=turned(n.y, n.adj_y), adj_x=False, adj_y=False
        )


# Moving data


@_ways(op.View)
def _as_reshape(n: op.View) -> Ways:
    """Also reads past the Reshape before it, which removes those between lowered operators."""
    fixed = isinstance(n, op.Reshape) and isinstance(n.shape, Const | None)
    direct = view(n.x, n.type.shape)
    if not fixed or n.x not in direct.operands:
        yield direct


@_ways(op.Transpose)
def _counted_from_the_front(n: op.Transpose) -> Ways:
    if perm := permutation(n):
        yield op.Transpose(n.x, i32(perm))


@_ways(op.BroadcastTo)
def _broadcast(n: op.BroadcastTo) -> Ways:
    wide = _shape(n)
    narrow = [1] * (len(wide) - len(_shape(n.x))) + _shape(n.x)
    multiples = list(map(dim.exact_div, wide, narrow))
    if all(isinstance(times, int) for times in multiples):
        x = view(n.x, narrow)
        yield x if wide == narrow else op.Tile(x, i32(multiples))


@_ways(op.Tile)
def _tile(n: op.Tile) -> Ways:
    multiples, shape = ints(n.multiples), _shape(n.x)
    if not multiples or min(multiples) < 1:
        return
    repeated = [(axis, times) for axis, times in enumerate(multiples) if times > 1]
    if all(shape[axis] == 1 for axis, _ in repeated) and (wide := n.type.static_shape):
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


@_ways(op.Concatenation)
def _nested(n: op.Concatenation) -> Ways:
    xs = list(n.xs)
    if len(xs) > _FEW and all(x.type.quantization == n.type.quantization for x in xs):
        while len(xs) > _FEW:
            groups = [xs[start : start + _FEW] for start in range(0, len(xs), _FEW)]
            xs = [op.Concatenation(g, axis=n.axis) if g[1:] else g[0] for g in groups]
        yield n.with_fields(xs=xs)


@_ways(op.Pack)
def _pack(n: op.Pack) -> Ways:
    shape = _shape(n)
    axis = n.axis % len(shape)
    shape[axis] = 1
    yield op.Concatenation([view(x, shape) for x in n.xs], axis=axis, type=n.type)


@_ways(op.Unpack)
def _unpack(n: op.Unpack) -> Ways:
    parts = op.Split(i32(n.axis % len(_shape(n.x))), n.x, num_splits=n.num).results
    yield [view(part, old.type.shape) for part, old in zip(parts, n.results, strict=True)]


@_ways(op.Split, op.SplitV)
def _split(n: op.Split | op.SplitV) -> Ways:
    yield [required((section := section_of(part)) and sliced(section)) for part in n.results]


@_ways(op.Slice, op.StridedSlice)
def _slice(n: op.Slice | op.StridedSlice) -> Ways:
    """A Gather or part of a SplitV for each axis. Slices that share out a tensor share that."""
    x, section = n.x, section_of(n)
    for axis in section.cut_axes if section else ():
        span: Any = section and section.spans[axis]
        lengths = [span.start, span.length, dim.sub(_shape(n.x)[axis], span.stop)]
        if not all(isinstance(length, int) for length in lengths):
            return
        if span.stride == 1:
            parts = [length for length in lengths if length]
            x = op.SplitV(x, i32(parts), i32(axis), num_splits=len(parts)).results[span.start > 0]
        else:
            x = op.Gather(x, i32(range(span.start, span.stop, span.stride)), axis=axis)
    if x is not n.x:
        yield view(x, n.type.shape)


@_ways(op.ReverseV2)
def _reverse(n: op.ReverseV2) -> Ways:
    x = n.x
    for axis in named_axes(n) or ():
        if not isinstance(size := _shape(n)[axis], int):
            return
        x = op.Gather(x, i32(range(size)[::-1]), axis=axis)
    if x is not n.x:
        yield x


@_ways(op.GatherNd)
def _gather_nd(n: op.GatherNd) -> Ways:
    """A Gather from the addressed axes, merged into one."""
    *_, depth = _shape(n.indices) or [None]
    if not isinstance(depth, int) or not depth:
        return
    addressed, rest = _shape(n.x)[:depth], _shape(n.x)[depth:]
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
    count = dim.mul(*_shape(indices)[:-1])
    if len(strides) == 1:
        yield view(indices, [count])
        return
    rows_of = view(indices, [count, len(strides)])
    yield op.Sum(op.Mul(rows_of, Const(strides, type=Type(indices.type.dtype))), i32([1]))
    if isinstance(rows, int) and rows <= _EXACT_IN_HALF:
        reals = view(op.Cast(indices, type=Type(DType.FLOAT32)), [count, len(strides)])
        flat = op.Sum(op.Mul(reals, Const(strides.astype(np.float32))), i32([1]))
        yield op.Cast(flat, type=Type(DType.INT32))


@_ways(op.StablehloComposite)
def _inlined(n: op.StablehloComposite) -> Ways:
    callee = n.decomposition_subgraph
    if callee.protected or [x.type.as_declared() for x in n.inputs] != [
        x.type for x in callee.inputs
    ]:
        return
    if results := inlined(callee, n.inputs):
        yield results
