"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import values
from circleopt.analysis.shapes import known_shape
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, F32, I32, I64, add, cast, div, make, mul, select, sub
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.infinities import fully_masked_rows, is_attention, restored
from circleopt.formats.onnx.signs import is_monotonic, never_negative
from circleopt.formats.onnx.table import Call, lowers
from circleopt.formats.onnx.tensors import dtype_of
from circleopt.nodes import Const, Node, i32
from circleopt.types import Dim, DType, dim

atan2, xor, not_equal = b.binary(op.Atan2), b.binary(op.BitwiseXor), b.binary(op.NotEqual)
sin, cos = b.unary(op.Sin), b.unary(op.Cos)


def expm1(x: Node) -> Node:
    power = b.exp(x)
    return select(b.greater(x, 20), power, mul(b.tanh(mul(x, 0.5)), add(power, 1)))


def log1p(x: Node) -> Node:
    series = b.polynomial(x, -1 / 4, 1 / 3, -1 / 2, 1, 0)
    # Add turns an infinity into the largest float; the Maximum restores it.
    return select(b.less(b.absolute(x), 0.03), series, b.log(b.maximum(add(x, 1), x)))


def _sign(x: Node) -> Node:
    if x.type.dtype is F32:
        return make(op.Sign(x))
    return b.minimum(x, 1) if x.type.dtype.name.startswith("U") else b.clip(x, -1, 1)


def _sqrt_one_minus_square(x: Node) -> Node:
    return b.sqrt(mul(sub(1, x), add(x, 1)))


def _half_exp(x: Node) -> Node:
    return b.exp(sub(x, math.log(2)))


def _sinh(x: Node) -> Node:
    return mul(b.tanh(x), add(_half_exp(x), _half_exp(b.neg(x))))


def _asinh(x: Node) -> Node:
    size = b.absolute(x)
    inverse = div(1, size)  # in these terms nothing overflows or cancels
    rest = div(size, add(inverse, b.sqrt(add(mul(inverse, inverse), 1))))
    return mul(log1p(add(size, rest)), _sign(x))


def _complement(x: Node) -> Node:
    return cast(sub(-1, cast(x, I64 if x.type.dtype.bits > 16 else I32)), x.type.dtype)


def _is_nan_test(condition: Node, x: Node, masks: int) -> bool:
    """Whether `condition` is what IsNaN makes of an `x` with so many masks."""
    if masks:
        return isinstance(condition, op.LogicalOr) and _is_nan_test(condition.x, x, masks - 1)
    return isinstance(condition, op.NotEqual) and condition.x is condition.y is x


_UNARY: dict[str, Callable[[Node], Node]] = {
    "Abs": b.absolute,
    "Acos": lambda x: atan2(_sqrt_one_minus_square(x), x),
    "Acosh": lambda x: log1p(add(sub(x, 1), mul(b.sqrt(sub(x, 1)), b.sqrt(add(x, 1))))),
    "Asin": lambda x: atan2(x, _sqrt_one_minus_square(x)),
    "Asinh": _asinh,
    "Atan": lambda x: atan2(x, b.clip(x, 1, 1)),  # the kernel does not broadcast
    "Atanh": lambda x: mul(sub(log1p(x), log1p(b.neg(x))), 0.5),
    "BitwiseNot": _complement,
    "Ceil": b.ceil,
    "Cos": cos,
    "Cosh": lambda x: add(_half_exp(x), _half_exp(b.neg(x))),
    "Erf": lambda x: cast(make(op.Erf(cast(x, F32))), x.type.dtype),
    "Exp": b.exp,
    "Expm1": expm1,
    "Floor": b.floor,
    "IsNaN": lambda x: reduce(b.either, fully_masked_rows(x), not_equal(x, x)),
    "Log": b.log,
    "Neg": b.neg,
    "Not": b.unary(op.LogicalNot),
    "Reciprocal": lambda x: div(1, x),
    "Round": b.rounded,
    "Sign": _sign,
    "Sin": sin,
    "Sinh": _sinh,
    "Sqrt": b.sqrt,
    "Tan": lambda x: div(sin(x), cos(x)),
}


@lowers(*_UNARY)
def unary(n: Call) -> Node:
    return _UNARY[n.op_type](n.x)


@lowers("Log1p", any_type=True)
def log_of_one_plus(n: Call) -> Node:
    """Near -1 a float64 has digits that float32 loses. From -1 to -0.5 its bits count steps."""
    conversion = n.scope.conversion
    result = log1p(x := conversion.as_float32(n.x))
    if n.x.type.dtype is not DType.FLOAT64:
        return result
    conversion.note_float64()
    steps = sub(int(np.float64(-1).view(np.int64)), b.bitcast(n.x, I64))
    return select(b.less(x, -0.5), b.log(mul(cast(steps, F32), 2.0**-53)), result)


def remainder(x: Node, y: Node) -> Node:
    """With the sign of `x`."""
    size = b.floor_mod(b.absolute(x), b.absolute(y))
    return size if x.type.dtype.name.startswith("U") else select(b.less(x, 0), b.neg(size), size)


def quotient(x: Node, y: Node) -> Node:
    """Integers are rounded towards zero."""
    dtype = x.type.dtype
    if dtype not in (I64, DType.UINT32):
        return div(x, y)
    x, y = cast(x, I64), cast(y, I64)
    if _fits_int32(x) and _fits_int32(y):
        return cast(div(cast(x, I32), cast(y, I32)), dtype)
    # No kernel divides int64. Each float32 estimate settles 22 more bits of an exact multiple.
    multiple, divisor = sub(x, remainder(x, y)), cast(y, F32)
    result = cast(b.rounded(mul(div(cast(multiple, F32), divisor), 1 - 2**-23)), I64)
    for _ in range(3):
        rest = cast(sub(multiple, mul(result, y)), F32)
        result = add(result, cast(b.rounded(div(rest, divisor)), I64))
    return cast(result, dtype)


def _fits_int32(x: Node) -> bool:
    if isinstance(x, Const):
        return bool(((x.array > -(1 << 31)) & (x.array < 1 << 31)).all())
    return isinstance(x, op.Cast) and x.x.type.dtype is I32


def _bitwise_and(x: Node, y: Node) -> Node:
    """From x + y = (x ^ y) + 2 (x & y), with the last bits apart so that nothing overflows."""
    dtype = x.type.dtype
    if dtype.bits > 32:
        return _on_halves(_bitwise_and, x, y)
    x, y = cast(x, I32), cast(y, I32)
    high_x, high_y = b.floor_div(x, 2), b.floor_div(y, 2)
    high = sub(add(high_x, high_y), xor(high_x, high_y))
    return cast(add(high, mul(b.floor_mod(x, 2), b.floor_mod(y, 2))), dtype)


def _on_halves(apply: Callable[[Node, Node], Node], x: Node, y: Node) -> Node:
    """A bitwise operator for 64 bits, which LiteRT has only for 32."""
    return b.bitcast(apply(b.bitcast(x, I32), b.bitcast(y, I32)), x.type.dtype)


def _bitwise_xor(x: Node, y: Node) -> Node:
    if x.type.dtype.bits > 32:
        return _on_halves(xor, x, y)
    if x.type.dtype is DType.UINT32:
        return cast(xor(cast(x, I32), cast(y, I32)), DType.UINT32)
    return xor(x, y)


def _equal(x: Node, y: Node) -> Node:
    """Exporters compare sizes with -1 for every expand; deciding that keeps shapes known."""

    def verdict(size: m.Size, other: Dim) -> bool | None:
        if isinstance(gap := dim.sub(m.known(size), other), int):
            return gap == 0
        negative = isinstance(other, int) and other < 0
        return False if negative and never_negative(m.scalar(size)) else None

    result = b.equal(restored(x) if b.number(y) in (math.inf, -math.inf) else x, y)
    shape = result.type.static_shape
    if b.is_size(x) and values(x) and (others := values(y)) and shape == x.type.shape:
        alike = len(others) == 1 or y.type.shape == shape
        found = list(map(verdict, m.elements(x), itertools.cycle(others)))
        if alike and shape is not None and None not in found:
            return b.constant(np.reshape(np.array(found), shape), BOOL)
    return result


_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "Add": add,
    "And": b.both,
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": lambda x, y: _bitwise_xor(_bitwise_xor(x, y), _bitwise_and(x, y)),
    "BitwiseXor": _bitwise_xor,
    "Equal": _equal,
    "Greater": b.greater,
    "GreaterOrEqual": b.at_least,
    "Less": b.less,
    "LessOrEqual": b.binary(op.LessEqual),
    "Max": b.maximum,
    "Min": b.minimum,
    "Mul": mul,
    "Or": b.either,
    "Sub": sub,
    "Sum": add,
    "Xor": not_equal,
}


@lowers(*_BINARY)
def binary(n: Call) -> Node:
    return reduce(lambda x, y: _BINARY[n.op_type](*_unfilled(x, y)), n.inputs)


def _unfilled(x: Node, y: Node) -> tuple[Node, Node]:
    """A Fill of the other operand's shape, as `zeros_like` gives, is replaced by its value."""
    if known_shape(x) is None or x.type.shape != y.type.shape:
        return x, y
    if isinstance(x, op.Fill):
        return x.value, y
    return x, y.value if isinstance(y, op.Fill) else y


@lowers("Div")
def divide(n: Call) -> Node:
    """PyTorch writes `(length - 3) // 2` as a Div, but inference can only follow a FloorDiv."""
    floors = any("target=operator.floordiv]" in entry.value for entry in n.node.metadata_props)
    if floors and all(map(is_monotonic, n.x.content or [None])) and (b.number(n.y) or 0) > 0:
        return b.floor_div(n.x, n.y)
    return quotient(n.x, n.y)


@lowers("Mean")
def mean(n: Call) -> Node:
    return div(reduce(add, n.inputs), len(n.inputs))


@lowers("Mod")
def mod(n: Call) -> Node:
    return remainder(n.x, n.y) if n["fmod"] else b.floor_mod(n.x, n.y)


@lowers("Pow")
def power(n: Call) -> Node:
    x, y = n.x, n.y
    if x.type.dtype is F32 and m.rank(y) <= (x.type.rank or 0) and b.number(y) in (2, 3):
        return reduce(mul, [x] * int(b.number(y)))  # as onnxruntime computes these
    if x.type.dtype is F32 or x.type.dtype is y.type.dtype is I32:
        return make(op.Pow(x, cast(y, x.type.dtype)))
    exponents = np.array(n.numbers("Y")).reshape(y.type.static_shape or ())
    if not ((exponents >= 0) & (exponents < 64) & (exponents % 1 == 0)).all():
        raise ModelError("LiteRT raises integers only to small whole powers")
    result: b.Operand = 1
    for bit in range(max(1, int(exponents.max(initial=0)).bit_length())):
        taken = b.constant(exponents.astype(int) >> bit & 1, BOOL)
        result, x = mul(select(taken, x, 1), result), mul(x, x)
    assert isinstance(result, Node)
    return result


@lowers("BitShift")
def bit_shift(n: Call) -> Node:
    dtype = n.x.type.dtype
    wide = dtype is DType.UINT64
    x, count = (b.bitcast(each, I64) if wide else cast(each, I64) for each in (n.x, n.y))
    count = cast(select(b.less(count, 0), dtype.bits, b.minimum(count, dtype.bits)), I32)

    def power_of_two(exponents: Node) -> Node:
        return m.gather(
            b.constant([*(1 << bits for bits in range(63)), -1 << 63, 0], I64), exponents
        )

    def shifted_right(x: Node, bits: Node) -> Node:
        return quotient(sub(x, b.floor_mod(x, factor := power_of_two(bits))), factor)

    if n.choice("direction", "LEFT", "RIGHT") == "LEFT":
        result = mul(x, power_of_two(count))
    elif dtype.bits < 64:
        result = shifted_right(x, count)
    else:  # in two steps, since 2 ** 63 is no int64
        half = b.floor_div(count, 2)
        result = shifted_right(shifted_right(x, half), sub(count, half))
        if wide:  # take away the copies of the sign bit
            result = add(result, select(b.less(x, 0), power_of_two(sub(64, count)), 0))
    return b.bitcast(result, dtype) if wide else cast(result, dtype)


@lowers("IsInf")
def is_inf(n: Call) -> Node:
    x = restored(n.x)
    above = b.equal(x, math.inf if n["detect_positive"] else math.nan)
    return b.either(above, b.equal(x, -math.inf)) if n["detect_negative"] else above


@lowers("Where")
def where(n: Call) -> Node:
    condition, x, y = n.inputs
    if is_attention(y) and b.number(x) == 0 and m.rank(x) <= m.rank(y):
        hidden = fully_masked_rows(y)
        if _is_nan_test(condition, y, len(hidden)):
            # PyTorch's guard for fully masked rows, computed from the masks alone.
            return reduce(mul, [select(rows, 0, b.constant(1, F32)) for rows in hidden], y)
    result = select(condition, x, y)
    if isinstance(condition, Const) and not isinstance(result, Const):
        shape = result.type.shape
        chosen = {True: x, False: y}.get(condition.uniform)
        if chosen and chosen.type.shape == shape and None not in (shape or ()):
            return chosen
        if b.is_size(result) and x.type.shape == y.type.shape == condition.shape != ():
            count = condition.shape[0]  # a Gather, unlike a select, lets inference follow sizes
            return m.gather(m.concat([y, x], 0), i32(np.arange(count) + count * condition.array))
    return result


@lowers("Cast", "CastLike", any_type=True)
def cast_to(n: Call) -> Node:
    x, dtype = n.x, dtype_of(n["to"]) if n.op_type == "Cast" else n.y.type.dtype
    ends = {x.type.dtype, dtype}
    if len(ends) > 1 and not ends.isdisjoint(b.OTHER_FLOATS):
        conversion = n.scope.conversion
        if DType.FLOAT64 in ends and F32 not in ends:
            conversion.note_float64()
        # A cast down and straight back is meant to round. Others only mark a half-precision part.
        undoes = isinstance(x, op.Cast) and x.x.type.dtype is dtype and x in conversion.casts
        x = cast(x, F32) if undoes else conversion.as_float32(x)
        if dtype in b.OTHER_FLOATS:
            conversion.casts.add(x := conversion.declared_as(x, dtype))
    return cast(x, dtype)


@lowers("BitCast", any_type=True)
def bit_cast(n: Call) -> Node:
    x, dtype = n.x, dtype_of(n["to"])
    if dtype.bits != x.type.dtype.bits or dtype.bits < 8 or dtype is BOOL:
        raise ModelError(f"LiteRT cannot read {x.type.dtype} as {dtype}")
    x = n.scope.conversion.plain(x, keep_quantized=False) if x.type.quantization else x
    return b.bitcast(x, dtype)
