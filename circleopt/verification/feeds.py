"""Seeded inputs that suit what a graph does with them."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Const, Input, Node
from circleopt.types import DType
from circleopt.types.dtype import Array
from circleopt.verification.child import RunError

_WORDS = np.array([w.encode() for w in ("a", "model", "two words", "", "7", "naïve", "The end.")])
_SATURATING = 4.0  # standard deviations; enough to reach both ends of a Relu6
_SMALL = 10  # an integer may count a loop's turns or a tensor's elements


class Style(IntEnum):
    """From what tells most to what the most models accept."""

    NORMAL = 0
    SATURATING = 1
    UNIT = 2
    """Floats between 0 and 1, as images are; integers 0 or 1, unless they are indices."""
    TAME = 3
    """As UNIT, but every plain integer is 1."""
    ZERO = 4


def make_input(
    node: Input, shape: tuple[int, ...], style: Style, random: np.random.Generator
) -> Array:
    dtype = node.type.dtype
    if dtype is DType.STRING:
        return np.asarray(random.choice(_WORDS, shape), _WORDS.dtype)
    if not dtype.has_arrays:
        raise RunError(f"no array can be given for an input of type {node.type}")
    return np.asarray(_values(node, shape, style, random)).astype(dtype.numpy)


def _values(
    node: Input, shape: tuple[int, ...], style: Style, random: np.random.Generator
) -> Array:
    dtype = node.type.dtype
    if dtype.is_integer and node.type.quantization:
        return _full_range(dtype, shape, random)
    if dtype.is_integer:
        return _integers(node, shape, style, random)
    if dtype is DType.BOOL:
        # A lone flag picks a branch, so the calls must not leave it to chance.
        return _mask(shape, random) if np.prod(shape) > 1 else np.full(shape, style % 2 == 0)
    if "mask" in node.name.lower():
        return _mask(shape, random)
    if style >= Style.UNIT:
        return random.uniform(0.01, 1, shape)
    values: Array = random.standard_normal(shape)
    if dtype.numpy.kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return values * _SATURATING if style is Style.SATURATING else values


def _full_range(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    bits = min(dtype.bits, 32)
    low = -(1 << bits - 1) if dtype.numpy.kind == "i" else 0
    return random.integers(low, low + (1 << bits), shape)


def _mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Mostly ones, and one at the start of each row: attention to nothing is all rounding error."""
    mask = np.asarray(random.random(shape) < 0.7)
    if mask.ndim:
        mask[..., :1] = True
    return mask


def _integers(
    node: Input, shape: tuple[int, ...], style: Style, random: np.random.Generator
) -> Array:
    for user in node.users:
        if (dictated := _dictated(user, node, random)) is not None and dictated.shape == shape:
            return dictated
    if style >= Style.TAME:
        return np.full(shape, style is Style.TAME)
    uses = list(_integer_uses(node))
    bounds = [bound for user, x in uses if (bound := _index_bound(user, x))]
    if "mask" in node.name.lower() or (not bounds and any(_reads_mask(*use) for use in uses)):
        return _mask(shape, random)
    if bounds:
        return random.integers(0, min(*bounds, np.iinfo(node.type.dtype.numpy).max), shape)
    if any(isinstance(n, op.Div | op.FloorDiv | op.FloorMod) and n.y is x for n, x in uses):
        return random.integers(1, _SMALL, shape)
    if node.type.dtype.bits <= 16:
        return _full_range(node.type.dtype, shape, random)
    loops = any(user.subgraphs for user, _ in uses)
    if style is Style.SATURATING and node.type.dtype.numpy.kind == "i" and not loops:
        return random.integers(-_SMALL * _SMALL, _SMALL * _SMALL, shape)
    return random.integers(0, 2 if style is Style.UNIT else _SMALL, shape)


def _integer_uses(source: Node) -> Iterator[tuple[Node, Node]]:
    """Each (reader, operand) that the values of `source` reach while they stay integers."""
    reached, seen = [source], {source}
    for node in reached:
        for user in node.users:
            yield user, node
            if isinstance(user, op.Shape | op.Rank) or _index_bound(user, node):
                continue
            for result in user.results:
                if result.type.dtype.is_integer and result not in seen:
                    seen.add(result)
                    reached.append(result)


def _index_bound(user: Node, x: Node) -> int | None:
    """How many places there are for `x` to address, if `user` takes it as an index."""
    match user:
        case op.Gather(table, indices) if indices is x:
            sizes = (table.type.shape or ())[user.axis :][:1]
        case op.EmbeddingLookup(indices, table) if indices is x:
            sizes = (table.type.shape or ())[:1]
        case op.GatherNd(indices=indices) | op.ScatterNd(indices=indices) if indices is x:
            table = user.x if isinstance(user, op.GatherNd) else user
            depth = (x.type.shape or (1,))[-1]
            sizes = (table.type.shape or ())[: depth if isinstance(depth, int) else None]
        case op.OneHot(indices, Const(ints=[depth])) if indices is x:
            sizes = (depth,)
        case op.UnsortedSegment(_, ids, Const(ints=[count])) if ids is x:
            sizes = (count,)
        case _:
            return None
    return min((size if isinstance(size, int) else 1 for size in sizes), default=1)


def _reads_mask(user: Node, x: Node) -> bool:
    match user:
        case op.Cast() if user.type.dtype is DType.BOOL:
            return True
        case op.Cast():
            return user.type.dtype.is_float and any(_complements(n, user) for n in user.users)
    return _complements(user, x)


def _complements(user: Node, x: Node) -> bool:
    return isinstance(user, op.Sub) and user.y is x and getattr(user.x, "uniform", None) == 1


def _dictated(user: Node, x: Node, random: np.random.Generator) -> Array | None:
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
