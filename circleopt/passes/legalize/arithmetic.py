"""Equivalents of activations, arithmetic, choices and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.nodes import Act, Const, Node, i32
from circleopt.passes.legalize import decompose
from circleopt.passes.legalize.axis_actions import Inexpressible, view
from circleopt.passes.legalize.ways import Ways, floats, shape, ways
from circleopt.shape_infer import typed
from circleopt.types import DType, Type, dim

# Φ(x) = logistic(x * P(x²)). These minimize the largest error of x * Φ(x), to 7e-7.
_GELU = (1.59575669, 0.0727136433, -1.0715565e-4, -9.62382628e-5, 5.74116563e-6, -1.17454454e-7)
_GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GELU_SATURATES = 5.5
_HIGHEST_POWER = 8
_INTEGERS = (DType.INT32, DType.INT64)


@ways(op.Gelu)
def _gelu(n: op.Gelu) -> Ways:
    if floats(n):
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


@ways(op.HardSwish)
def _hard_swish(n: op.HardSwish) -> Ways:
    if spelled_out := decompose.decompose_hardswish.function(n):
        yield spelled_out


@ways(op.Softmax)
def _softmax(n: op.Softmax) -> Ways:
    if floats(n) and n.beta != 1:
        yield op.Softmax(op.Mul(n.x, Const(n.beta)), beta=1.0)
    if spelled_out := decompose.decompose_softmax.function(n):
        yield spelled_out


@ways(op.LogSoftmax)
def _log_softmax(n: op.LogSoftmax) -> Ways:
    if floats(n) and n.x.type.rank:
        last = i32([n.x.type.rank - 1])
        lowered = op.Sub(n.x, op.ReduceMax(n.x, last, keep_dims=True))
        yield op.Sub(lowered, op.Log(op.Sum(op.Exp(lowered), last, keep_dims=True)))


@ways(op.Relu0To1, op.ReluN1To1, op.Relu6)
def _clamp(n: op.Unary) -> Ways:
    if floats(n):
        low, high = -1.0 * isinstance(n, op.ReluN1To1), 6.0 if isinstance(n, op.Relu6) else 1.0
        yield op.Minimum(Const(high), op.Maximum(Const(low), n.x))  # in this order a NaN passes


@ways(op.PRelu, op.LeakyRelu)
def _leaky(n: op.PRelu | op.LeakyRelu) -> Ways:
    if floats(n):
        slope = n.y if isinstance(n, op.PRelu) else Const(n.alpha)
        yield op.Add(op.Relu(n.x), op.Mul(op.Minimum(n.x, Const(0.0)), slope))


@ways(op.Binary, op.Square, op.Ceil, op.AddN, op.L2Normalization)
def _arithmetic(n: Node) -> Ways:
    match n if floats(n) else None:
        case op.Square(x):
            yield op.Mul(x, x)
        case op.Maximum(x, y) | op.Minimum(x, y) if x is y:
            yield x
        case op.Sub(x, y, fused_activation_function=activation) if x is y:
            yield op.Mul(x, Const(0.0), fused_activation_function=activation)
        case op.SquaredDifference(x, y):
            yield op.Mul(difference := op.Sub(x, y), difference)
        case op.Pow(x, Const(uniform=float(power))) if x.type.shape == n.type.shape:
            if power.is_integer() and 0 < abs(power) <= _HIGHEST_POWER:
                product = reduce(op.Mul, [x] * int(abs(power)))
                yield product if power > 0 else op.Div(Const(1.0), product)
        case op.Ceil(x):
            yield op.Neg(op.Floor(op.Neg(x)))
        case op.AddN(xs):
            yield reduce(op.Add, xs)
        case op.L2Normalization(x, fused_activation_function=Act.NONE) if x.type.rank:
            squares = op.Sum(op.Mul(x, x), i32([x.type.rank - 1]), keep_dims=True)
            yield op.Div(x, op.Maximum(op.Sqrt(squares), Const(1e-6)))  # the kernel's floor


@ways(op.Select)
def _select(n: op.Select) -> Ways:
    rows = shape(n.condition)
    condition = view(n.condition, rows + [1] * (len(shape(n)) - len(rows)))
    yield op.SelectV2(condition, n.x, n.y, type=n.type)


@ways(op.SelectV2)
def _other_branches(n: op.SelectV2) -> Ways:
    def whole(x: Node) -> Node:
        if x.type.element_count == 1:
            return view(x, [1])
        if x.type.element_count == n.type.element_count:
            return view(x, n.type.shape)
        if (wide := n.type.static_shape) is None:
            raise Inexpressible
        if isinstance(x, Const):
            return Const(np.broadcast_to(x.array, wide), type=x.type)
        return op.BroadcastTo(x, i32(wide))

    if n.x is n.y and n.x.type.shape == n.type.shape:
        yield n.x
    yield n.with_fields(x=whole(n.x), y=whole(n.y))
    if n.type.dtype in _INTEGERS and not n.type.quantization:  # an overflow here undoes itself
        chosen = op.Cast(n.condition, type=Type(n.type.dtype))
        yield op.Add(n.y, op.Mul(chosen, op.Sub(n.x, n.y)))


@ways(op.Maximum, op.Minimum)
def _by_comparing(n: op.Maximum | op.Minimum) -> Ways:
    if n.type.dtype in _INTEGERS and not n.type.quantization:
        wins = op.Greater if isinstance(n, op.Maximum) else op.Less
        yield op.SelectV2(wins(n.x, n.y), n.x, n.y)


@ways(op.Add, op.Sub, op.Mul, op.Div)
def _clamped_apart(n: op.Add | op.Sub | op.Mul | op.Div) -> Ways:
    if n.type.dtype is DType.INT32 and not n.type.quantization:
        plain, low = n.with_fields(fused_activation_function=Act.NONE), i32(0)
        match n.fused_activation_function:
            case Act.RELU:
                yield op.Maximum(plain, low)
            case Act.RELU6:
                yield op.Minimum(op.Maximum(plain, low), i32(6))
            case Act.RELU_N1_TO_1:
                yield op.Minimum(op.Maximum(plain, i32(-1)), i32(1))


@ways(op.Sign)
def _sign(n: op.Sign) -> Ways:
    if floats(n):
        above, below = (
            op.Cast(side(n.x, Const(0.0)), type=n.type) for side in (op.Greater, op.Less)
        )
        yield op.Sub(above, below)


@ways(op.ReduceMin, op.ArgMin)
def _by_the_largest(n: op.ReduceMin | op.ArgMin) -> Ways:
    if n.x.type.dtype is not DType.FLOAT32:
        return
    if isinstance(n, op.ArgMin):
        yield op.ArgMax(op.Neg(n.x), n.axis, **n.options)
    else:
        yield op.Neg(op.ReduceMax(op.Neg(n.x), n.axes, **n.options))


@ways(op.ArgMax)
def _off_the_last_axis(n: op.ArgMax) -> Ways:
    *rows, depth = shape(n.x) or [1]
    if named_axis(n) == len(rows):
        columns = view(n.x, [1, dim.mul(*rows), depth, 1])
        yield view(n.with_fields(x=columns, axis=i32(2)), n.type.shape)


@ways(op.Cumsum)
def _plain_sum(n: op.Cumsum) -> Ways:
    if (axis := named_axis(n)) is None:
        return
    if not (n.reverse or n.exclusive):
        yield from _in_doubling_steps(n.x, axis)
    elif n.reverse:
        forwards = n.with_fields(x=op.ReverseV2(n.x, i32([axis])), reverse=False)
        yield op.ReverseV2(forwards, i32([axis]))
    else:
        yield n.with_fields(x=_shifted(n.x, axis, 1), exclusive=False)


def _in_doubling_steps(x: Node, axis: int) -> Ways:
    if isinstance(size := shape(x)[axis], int):
        for step in range(max(size - 1, 0).bit_length()):
            x = typed(op.Add(x, _shifted(x, axis, 1 << step)))
        yield x


def _shifted(x: Node, axis: int, places: int) -> Node:
    """`x` moved towards the end of an axis, with zeros coming in."""
    rank, size = len(shape(x)), shape(x)[axis]
    if not isinstance(size, int):
        raise Inexpressible
    later = op.Pad(x, i32([places * (each == axis), 0] for each in range(rank)))
    return op.Slice(later, i32([0] * rank), i32(size if a == axis else -1 for a in range(rank)))


@ways(op.Binary, op.BatchMatMul)
def _with_a_copy(n: op.Binary | op.BatchMatMul) -> Ways:
    if n.x is n.y and n.x.type.dtype is DType.FLOAT32:
        yield n.with_fields(y=op.Mul(n.y, Const(1.0)))
