"""Seeded inputs that suit what a graph does with them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import combinations
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.types import DType, Type
from circleopt.types.dtype import Array
from circleopt.verification.child import RunError
from circleopt.verification.usage import Usage

Shape: TypeAlias = tuple[int, ...]

_WORDS = np.array([w.encode() for w in ("a", "model", "two words", "", "7", "naïve", "The end.")])
_SATURATING = 4.0  # standard deviations; enough to reach both ends of a Relu6
_SMALL = 10  # an integer may count a loop's turns or a tensor's elements
_MOST_SETTINGS = 8  # a float input of so few values that sets sizes is a speed or a scale
_OFFSETS = (0, 1e-4, -1e-4, 1e-2, -1e-2, 0.5, -0.5)  # from a threshold, relative to it


class Style(Enum):
    NORMAL = auto()
    SATURATING = auto()
    UNIT = auto()
    """Floats between 0 and 1, as images are; integers 0 or 1, unless they are indices."""
    SHIFTED = auto()
    """Each row, column and channel has a mean of its own, which averaging does not remove."""
    TAME = auto()
    """As UNIT, but every plain integer is 1."""
    ZERO = auto()
    SPARSE = auto()
    """Zeros in single places and in whole slices; masks that leave out the start."""
    TINY = auto()
    """So small that an epsilon shows."""
    WHOLE = auto()
    """Small whole numbers, with many ties."""
    BINARY = auto()
    NEGATIVE = auto()
    PIXELS = auto()
    WIDE = auto()
    """Magnitudes from a thousandth to ten thousand, side by side."""
    LARGE = auto()
    NON_FINITE = auto()


def make_input(usage: Usage, shape: Shape, style: Style, random: Generator) -> Array:
    dtype = usage.type.dtype
    if dtype is DType.STRING:
        return np.asarray(random.choice(_WORDS, shape), _WORDS.dtype)
    if not dtype.has_arrays:
        raise RunError(f"no array can be given for an input of type {usage.type}")
    return stored(_values(usage, shape, style, random), usage.type)


def is_free(usage: Usage, shape: Shape) -> bool:
    """Whether any number is a valid value of this input."""
    dtype = usage.type.dtype
    numbers = dtype.is_float or dtype.is_integer
    return numbers and not (usage.is_mask or _is_index(usage) or _is_setting(usage, shape))


def stored(values: Array, type: Type) -> Array:
    """The nearest values that an input of this type can hold."""
    if type.dtype.is_integer and np.asarray(values).dtype.kind == "f":
        low, high = _limits(type.dtype)
        values = np.clip(np.round(values), low, high)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(type.dtype.numpy)


def _limits(dtype: DType) -> tuple[int, int]:
    bits = min(dtype.bits, 53)  # which a float64 holds exactly
    low = -(1 << bits - 1) if dtype.numpy.kind == "i" else 0
    return low, low + (1 << bits) - 1


def _is_index(usage: Usage) -> bool:
    return any(usage.type.dtype.is_integer or not x.row.clamped for x in usage.lookups)


def _is_setting(usage: Usage, shape: Shape) -> bool:
    plain_integers = usage.type.dtype.is_integer and not usage.type.quantization
    return usage.sets_sizes and (plain_integers or math.prod(shape) <= _MOST_SETTINGS)


def _values(usage: Usage, shape: Shape, style: Style, random: Generator) -> Array:
    dtype = usage.type.dtype
    if dtype.is_integer and usage.type.quantization:
        return _quantized(usage.type, shape, style, random)
    if dtype.is_integer:
        return _integers(usage, shape, style, random)
    if dtype is DType.BOOL or (usage.is_mask and style is not Style.WIDE):
        return _mask(shape, style, random)
    if _is_index(usage):
        return _indices(usage, shape, random)
    if _is_setting(usage, shape):
        return random.uniform(0.6, 1.2, shape)
    if dtype.numpy.kind == "c":
        return _floats(shape, style, random) + 1j * _floats(shape, style, random)
    return _floats(shape, style if usage.compared else _finite(style), random)


def _finite(style: Style) -> Style:
    return Style.NORMAL if style is Style.NON_FINITE else style


def _floats(shape: Shape, style: Style, random: Generator) -> Array:
    normal = random.standard_normal(shape)
    match style:
        case Style.SATURATING:
            return _SATURATING * normal
        case Style.UNIT | Style.TAME:
            return random.uniform(0.01, 1, shape)
        case Style.SHIFTED:
            return 0.5 * normal + shifts(shape, random)
        case Style.ZERO:
            return np.zeros(shape)
        case Style.SPARSE:
            return normal * _holes(shape, random)
        case Style.TINY:
            return np.asarray(normal * 10 ** random.uniform(-4, -2))
        case Style.WHOLE:
            return np.round(2 * normal)
        case Style.BINARY:
            return 1.0 * (normal > 0)
        case Style.NEGATIVE:
            return np.asarray(-np.abs(normal) - 0.1)
        case Style.PIXELS:
            return random.uniform(0, 255, shape)
        case Style.WIDE:
            return np.asarray(np.sign(normal) * 10 ** random.uniform(-3, 4, shape))
        case Style.LARGE:
            return np.asarray((normal + shifts(shape, random)) * 10 ** random.uniform(1, 3))
        case Style.NON_FINITE:
            special = random.choice([np.nan, np.nan, np.inf, -np.inf], shape)
            return np.where(random.random(shape) < 0.25, special, normal)
    return normal


def shifts(shape: Shape, random: Generator) -> Array:
    """An offset for the whole, plus one for each position along each axis."""
    total = np.full(shape, 0.5 * random.standard_normal())
    for axis, size in enumerate(shape):
        total += 0.7 * random.standard_normal((size,) + (1,) * (len(shape) - axis - 1))
    return total


def _holes(shape: Shape, random: Generator) -> Array:
    kept = np.asarray(random.random(shape) < 0.8)
    for axis, size in enumerate(shape):
        if size > 1:
            np.moveaxis(kept, axis, 0)[random.integers(size)] = False
    return kept


def _quantized(type: Type, shape: Shape, style: Style, random: Generator) -> Array:
    assert type.quantization is not None
    low, high = _limits(type.dtype if type.dtype.bits <= 32 else DType.INT32)
    if style in (Style.NORMAL, Style.PIXELS):
        return random.integers(low, high + 1, shape)
    zero, span = (type.quantization.zero_points or (0,))[0], high - low
    if style in (Style.SATURATING, Style.SHIFTED, Style.LARGE):
        return np.asarray((low + high) / 2 + _floats(shape, style, random) * span / 8)
    unit = 1 if style in (Style.WHOLE, Style.WIDE) else span / 16
    return np.asarray(zero + _floats(shape, _finite(style), random) * unit)


def _mask(shape: Shape, style: Style, random: Generator) -> Array:
    if math.prod(shape) <= 1:  # a lone flag picks a branch, which must not be left to chance
        return np.full(shape, style.value % 2 == 1)
    if style in (Style.UNIT, Style.TAME, Style.ZERO):
        return np.full(shape, style is not Style.ZERO)
    mask = random.random(shape) < (0.7 if style is Style.NORMAL else 0.5)
    # Attention to nothing is all rounding error, and a causal model's first token sees only itself.
    if style in (Style.NORMAL, Style.SATURATING, Style.SHIFTED):
        mask[..., 0] = True
    elif style is Style.SPARSE:
        mask[..., 0], mask[..., -1] = False, True
    return mask


def _integers(usage: Usage, shape: Shape, style: Style, random: Generator) -> Array:
    for user, x in usage.readers:
        if (dictated := _dictated(user, x, random)) is not None and dictated.shape == shape:
            return dictated
    if style in (Style.TAME, Style.ZERO):
        return np.full(shape, style is Style.TAME)
    if usage.is_mask and all(lookup.rows == 2 for lookup in usage.lookups):
        return _mask(shape, style, random) * (1 + (style is Style.WIDE and not usage.lookups))
    if usage.lookups:
        return _indices(usage, shape, random)
    if usage.keys and math.prod(shape) == 1 and style in (Style.NORMAL, Style.UNIT):
        return np.full(shape, random.choice(np.concatenate(usage.keys, axis=None)))
    if usage.is_divisor or usage.sets_sizes:
        return random.integers(1, 2 if style is Style.UNIT else _SMALL, shape)
    if usage.type.dtype.bits <= 16 and style in (Style.NORMAL, Style.SHIFTED):
        return random.integers(*_limits(usage.type.dtype), shape, endpoint=True)
    if style in (Style.NORMAL, Style.NON_FINITE):
        return random.integers(0, _SMALL, shape)
    return _floats(shape, style, random) * (_SMALL if style is Style.SATURATING else 1)


def _indices(usage: Usage, shape: Shape, random: Generator) -> Array:
    return _addressing(usage, random.integers(0, usage.lookup.rows, shape))


def _addressing(usage: Usage, rows: Array) -> Array:
    """The input that picks these rows."""
    lookup = usage.lookup
    if len(lookup.sizes) > 1 and rows.shape[-1:] == (len(lookup.sizes),):
        rows = np.stack(np.unravel_index(rows[..., 0], lookup.sizes), axis=-1)
    elif len(lookup.sizes) > 1:
        rows = rows % min(lookup.sizes)
    scale, offset = (_spread_over(rows.shape, x) for x in lookup.row[:2])
    # A quarter into the row is safe from rounding, and is that row for Round as well as for Floor.
    inside = 0.25 * (usage.type.dtype.is_float and (np.any(scale != 1) or np.any(offset % 1)))
    values = (rows + inside - offset) / np.where(scale == 0, 1, scale)
    return np.asarray(values if usage.type.dtype.is_float else np.ceil(values - 1e-6))


def _spread_over(shape: Shape, values: Array) -> Array:
    """The values in this shape: broadcast if they can be, and otherwise repeated."""
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        return np.resize(values, shape)


def _dictated(user: Node, x: Node, random: Generator) -> Array | None:
    """The values of an operand that spells out a shape, as the result's declared type has it."""
    result = user.type.shape
    sizes = np.array([size if isinstance(size, int) else 1 for size in result or ()])
    match user:
        case op.Transpose(_, perm) if perm is x:
            return random.permutation(x.type.byte_count() * 8 // x.type.dtype.bits)
        case op.Resize(_, size) if size is x:
            return sizes[1:3]
        case op.Reshape(_, shape) if shape is x and user.type.static_shape is None:
            return np.array([1] * (len(sizes) - 1) + [-1])
    spelling = (getattr(user, name, None) for name in ("shape", "output_shape"))
    return sizes if x in spelling and result is not None else None


def at_thresholds(usage: Usage, shape: Shape, random: Generator) -> Iterator[Array]:
    """Inputs on each threshold and to either side of it: mixed ones first, then one at a time."""
    if not usage.thresholds or _is_setting(usage, shape):
        return
    grids = [_spread_over(shape, np.clip(each, -1e18, 1e18)) for each in usage.thresholds]
    pool = np.concatenate([np.unique(each)[:64] for each in usage.thresholds]).clip(-1e18, 1e18)
    for _ in range(3):
        base = make_input(usage, shape, Style.NORMAL, random)
        near = _beside(usage.type, random.choice(pool, shape), random.choice(_OFFSETS, shape))
        yield np.where(random.random(shape) < 0.7, near, base)
    for offset in _OFFSETS[: 3 if usage.type.dtype.is_integer else None]:
        for grid in grids:
            yield _beside(usage.type, grid, np.array(offset))


def _beside(type: Type, thresholds: Array, offsets: Array) -> Array:
    if not type.dtype.is_integer:
        return stored(thresholds + offsets * np.where(thresholds, np.abs(thresholds), 1), type)
    if (q := type.quantization) and q.per_tensor and q.scales[0]:
        thresholds = thresholds / q.scales[0] + q.zero_points[0]
    return stored(np.round(thresholds) + np.sign(offsets), type)


def rows_to_read(usage: Usage) -> tuple[Array, bool]:
    """A table's rows, the most suspect first, and whether the models' copies of it are equal."""
    lookup = usage.lookup
    rows = np.random.default_rng(0).permutation(lookup.rows)
    rows = np.concatenate([[0, lookup.rows - 1], rows])
    tables = [each.table for each in usage.lookups if each.table and each.sizes == lookup.sizes]
    unmatched, suspicion = set(tables), np.zeros(lookup.rows)
    pairs = [
        (a, b) for a, b in combinations(tables, 2) if a.graph is not b.graph and a.shape == b.shape
    ]
    for a, b in pairs:
        if a.type == b.type and a.data.same_bytes(b.data):
            unmatched -= {a, b}
    for a, b in pairs:
        if {a, b} <= unmatched and a.shape[lookup.axis :][: len(lookup.sizes)] == lookup.sizes:
            moved = (np.moveaxis(table.array, lookup.axis, 0) for table in (a, b))
            suspicion += _row_gaps(*(array.reshape(lookup.rows, -1) for array in moved))
    suspects = np.argsort(-suspicion, kind="stable")[: min(np.count_nonzero(suspicion), 256)]
    return np.concatenate([suspects, rows]), not unmatched


def _row_gaps(a: Array, b: Array) -> Array:
    """How far each row differs, apart from a scale of each column, which a pass may fold in."""
    if a.dtype.kind == "O" or not a.size:
        return np.asarray((a != b).any(axis=1), np.float64)
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float32), b.astype(np.float32)
        scales = np.nan_to_num((a * b).sum(axis=0) / (a * a).sum(axis=0))
        return np.asarray(np.nan_to_num(np.abs(a * scales - b).max(axis=1)))


def reading(usage: Usage, rows: Sequence[int] | Array, shape: Shape) -> Array:
    """An input that picks these rows of a table."""
    repeated = np.repeat(rows, len(usage.lookup.sizes))
    return stored(_addressing(usage, np.resize(repeated, shape)), usage.type)
