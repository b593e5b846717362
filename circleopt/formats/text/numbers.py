"""Numbers to and from text, exact to the bit."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from circleopt.types import DType
from circleopt.types.dtype import Array

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(
    rf"""(?P<hex>0x(?:[0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)p[-+]?[0-9]+)
    | (?P<based>0x[0-9a-f]+(?:_[0-9a-f]+)*|0b[01]+|0o[0-7]+)
    | (?P<decimal>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?)(?P<suffix>\w*)
    """,
    re.VERBOSE,
)
_MAX_LENGTH = 1200  # the longest float64 has 1,074 decimals
WORDS = {"true": True, "false": False, "inf": math.inf, "infinity": math.inf, "nan": math.nan}


class _NearTie(float):
    """A decimal so near a narrower type's rounding tie that float64 cannot tell the side."""

    side: float

    def __neg__(self) -> float:
        negated = _NearTie(-float(self))
        negated.side = -self.side
        return negated


class _MinusZero(int):
    """`-0`, which keeps its sign if it turns out to be a float."""

    def __float__(self) -> float:
        return -0.0


def negated(value: Any) -> Any:
    return _MinusZero() if type(value) is int and not value else -value


def read_number(text: str) -> tuple[int | float, DType | None]:
    """A literal's value, and the dtype that its suffix names. Raises ValueError."""
    if len(text) < 19 and text.isdecimal():
        return int(text), None
    match = _NUMBER.fullmatch(text.lower()) if len(text) < _MAX_LENGTH else None
    suffix = (match and match["suffix"]) or ""
    if match is None or (suffix not in ("", "f") and suffix not in DType.__members__.values()):
        raise ValueError(f"{text[:30]} is not a number")
    dtype = DType(suffix) if suffix[1:] else DType.FLOAT32 if suffix else None
    if match["based"]:
        return int(text, 0), None
    digits = (match["decimal"] or "").replace("_", "")
    if digits.isdecimal():
        return int(digits), dtype
    try:
        value = float.fromhex(text) if match["hex"] else _decimal(digits)
    except OverflowError:
        value = math.inf
    if value == math.inf:
        raise ValueError(f"{text[:30]} is too large for any float")
    return value, dtype


def _decimal(digits: str) -> float:
    value = float(digits)
    if not value or struct.unpack("<Q", struct.pack("<d", value))[0] & 0xFFFFFFF:
        return value
    from decimal import Decimal

    if value == math.inf or (exact := Decimal(digits)) == Decimal.from_float(value):
        return value
    near = _NearTie(value)
    near.side = math.nextafter(value, math.inf if exact > Decimal.from_float(value) else 0)
    return near


def to_array(values: Sequence[Any], dtype: DType) -> Array:
    """Literals as a flat array. Raises ValueError for one that the dtype cannot hold."""
    if dtype is DType.STRING:
        _require(values, dtype, str, bytes)
        encoded = [
            v if isinstance(v, bytes) else v.encode("utf-8", "surrogateescape") for v in values
        ]
        return np.array(encoded, object)
    if dtype is DType.BOOL or dtype.is_integer:
        _require(values, dtype, int)
        bits = 1 if dtype is DType.BOOL else dtype.bits
        low = -(1 << bits - 1) if dtype.name.startswith("INT") else 0
        for value in values:
            if not low <= value < low + (1 << bits):
                raise ValueError(f"{value} is out of range for {dtype}")
        return np.array(values, dtype.numpy)
    if dtype.is_float:
        _require(values, dtype, int, float)
        return _floats(values, dtype)
    if not dtype.has_arrays:
        raise ValueError(f"{dtype} has no literals")
    pairs = [v if isinstance(v, tuple) and len(v) == 2 else (v, 0) for v in values]
    _require(parts := [part for pair in pairs for part in pair], dtype, int, float)
    return _floats(parts, DType(f"f{dtype.bits // 2}")).view(dtype.numpy)


def _require(values: Sequence[Any], dtype: DType, *kinds: type) -> None:
    for value in values:
        if not isinstance(value, kinds):
            raise ValueError(f"type mismatch: {value!r:.30} is not a value of type {dtype}")


def _floats(values: Sequence[Any], dtype: DType) -> Array:
    reals = [_decimal(str(v)) if isinstance(v, int) and abs(v) >> 53 else v for v in values]
    if dtype.bits < 64:
        reals = [v.side if isinstance(v, _NearTie) else v for v in reals]
    wide = np.array([float(v) for v in reals], np.float64)
    with np.errstate(all="ignore"):
        result = (wide if dtype.bits >= 32 else _rounded_to_odd(wide)).astype(dtype.numpy)
    for value, kept in zip(values, result.astype(np.float64).tolist(), strict=True):
        if not math.isfinite(kept) and kept != value and value == value:
            raise ValueError(f"{value!s:.30} is out of range for {dtype}")
    return result


def _rounded_to_odd(wide: Array) -> Array:
    """Round to odd in float32, so that narrowing further causes no double rounding."""
    single = wide.astype(np.float32)
    inexact = (single != wide) & np.isfinite(single) & (single.view(np.uint32) & 1 == 0)
    beyond = np.where(wide > single, np.inf, -np.inf).astype(np.float32)
    return np.where(inexact, np.nextafter(single, beyond), single)


def float_text(value: Any) -> str:
    """The shortest text that gives the value back, at the precision of its own type."""
    if value != value:
        return "-nan" if math.copysign(1, value) < 0 else "nan"
    if not isinstance(value, float):  # shortest digits for its type, then in Python's notation
        value = np.format_float_scientific(value)
    return repr(float(value))
