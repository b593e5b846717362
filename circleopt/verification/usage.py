"""What a graph does with an input, and so which values of it are valid and which are telling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import RANGES
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import data_operands
from circleopt.nodes import Act, Const, Input, Node
from circleopt.types import DType, Type
from circleopt.types.dtype import Array

_MOST_VALUES = 1 << 16  # a larger constant holds weights, not thresholds
_MOST_THRESHOLDS = 64
_MASKING_GAIN = 1e3  # (1 - x) times this much or more hides what x leaves out
_SIZE_OPERANDS = ("begin", "depth", "end", "k", "limit", "multiples", "paddings", "shape", "size")
_CLAMPS: dict[type, tuple[float, ...]] = {
    op.Relu: (0,),
    op.Relu6: (0, 6),
    op.Relu0To1: (0, 1),
    op.ReluN1To1: (-1, 1),
}
_SINGULAR_AT_ZERO = (op.Sign, op.Log, op.Sqrt, op.Rsqrt)
_KEEPING_SCALE = (
    op.Cast, op.Quantize, op.Dequantize, op.Floor, op.Ceil, op.Round, op.Abs, op.Pool, op.Mean,
    op.ReduceMax, op.ReduceMin,
)  # fmt: skip


class Affine(NamedTuple):
    """How a tensor's values follow from the input's: `scale * input + offset`."""

    scale: Array
    offset: Array
    clamped: bool = False

    def solve(self, value: Array | float) -> Array:
        """The input that gives this value."""
        return np.asarray((value - self.offset) / self.scale)


class Lookup(NamedTuple):
    """A table whose rows the input picks."""

    sizes: tuple[int, ...]
    """Of the axes that one index addresses: several for a GatherNd."""
    row: Affine
    """How the row follows from the input."""
    table: Const | None
    axis: int

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)


@dataclass
class Usage:
    type: Type
    thresholds: list[Array] = field(default_factory=list)
    """Real values of the input at which a comparison, a clamp or a domain changes sides."""
    keys: list[Array] = field(default_factory=list)
    """The thresholds that are tested for equality."""
    lookups: list[Lookup] = field(default_factory=list)
    compared: bool = False
    is_mask: bool = False
    is_divisor: bool = False
    sets_sizes: bool = False
    """Whether its values decide how large a tensor is, or how long a loop runs."""
    readers: list[tuple[Node, Node]] = field(default_factory=list)
    """Its direct readers, each with the input as that graph has it."""

    @classmethod
    def of(cls, *inputs: Input) -> Usage:
        """Of one input, as each of the models has it."""
        usage = cls(inputs[0].type)
        for node in inputs:
            usage.is_mask |= "mask" in node.name.lower()
            usage.sets_sizes |= any(map(_is_size, dependents([node])))
            usage.readers += [(user, node) for user in node.users]
            with np.errstate(all="ignore"):
                for user, x, affine in _uses(node):
                    try:
                        usage._note(user, x, affine)
                    except ValueError:  # constants of shapes that do not broadcast
                        continue
        return usage

    @property
    def lookup(self) -> Lookup:
        """The table that limits the input, or if it cannot leave any, the one that spans most."""

        def span(each: Lookup) -> float:
            return each.rows / (float(np.abs(each.row.scale).max()) or 1)

        limiting = [each for each in self.lookups if not each.row.clamped]
        return min(limiting, key=span) if limiting else max(self.lookups, key=span)

    def _note(self, user: Node, x: Node, affine: Affine) -> None:
        if lookup := lookup_of(user, x, affine):
            self.lookups.append(lookup)
        for value in _turning_points(user, x):
            found = affine.solve(value)
            new = not any(np.array_equal(found, known) for known in self.thresholds)
            if new and np.isfinite(found).all() and len(self.thresholds) < _MOST_THRESHOLDS:
                self.thresholds.append(found)
                if isinstance(user, op.Equal | op.NotEqual):
                    self.keys.append(found)
        self.compared |= isinstance(user, op.Comparison)
        self.is_divisor |= isinstance(user, op.Div | op.FloorDiv | op.FloorMod) and user.y is x
        complement = bool((affine.scale + affine.offset == 0).all())
        if self.type.dtype.is_float:
            self.is_mask |= complement and np.abs(affine.scale).max() >= _MASKING_GAIN
        elif not self.type.quantization:
            to_bool = isinstance(user, op.Cast) and user.type.dtype is DType.BOOL
            self.is_mask |= to_bool or (complement and affine.scale.min() < 0)


def dependents(sources: Iterable[Node]) -> dict[Node, None]:
    """The sources, and the nodes of their graph that depend on their values."""
    found = dict.fromkeys(sources)
    pending = list(found)
    while pending:
        for user, _ in pending.pop().uses:
            if user not in found and not isinstance(user, op.Shape | op.Rank):
                found[user] = None
                pending.append(user)
    return found


def real_values(array: Array, type: Type) -> Array:
    """Stored values as the numbers that they stand for."""
    values = array.astype(np.float64)
    if (q := type.quantization) and q.per_tensor and type.dtype.is_integer:
        return (values - q.zero_points[0]) * q.scales[0]
    return values


def lookup_of(user: Node, x: Node, index: Affine | None = None) -> Lookup | None:
    """The table that `x` addresses, if `user` takes it as an index."""
    table: Node | None = None
    axis = 0
    match user:
        case op.Gather(table, indices) if indices is x:
            axis = user.axis
            sizes = (table.type.shape or ())[axis:][:1]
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
    known = tuple(max(size, 1) if isinstance(size, int) else 1 for size in sizes) or (1,)
    stored = stored_constant(table) if table else None
    return Lookup(known, index or _identity(), stored, axis)


def _identity() -> Affine:
    return Affine(np.array(1.0), np.array(0.0))


def _is_size(x: Node) -> bool:
    return any(
        isinstance(user, op.While) or any(getattr(user, n, None) is x for n in _SIZE_OPERANDS)
        for user in (x.users if x.type.dtype.is_integer or x.type.rank == 0 else ())
    )


def _uses(source: Node) -> Iterator[tuple[Node, Node, Affine]]:
    """Each (reader, operand) that the source's values reach while they can be traced back."""
    reached, seen = [(source, _identity())], {source}
    for x, affine in reached:
        for user, index in x.uses:
            yield user, x, affine
            if isinstance(user, op.Calling):
                position = index - isinstance(user, op.If)
                following = [g.inputs[position] for g in user.subgraphs if position >= 0]
                onward: Affine | None = affine
            else:
                following, onward = list(user.results), _through(user, x, affine)
            for result in following:
                if onward and result not in seen:
                    seen.add(result)
                    reached.append((result, onward))


def _through(user: Node, x: Node, affine: Affine) -> Affine | None:
    if isinstance(user, op.Shape | op.Rank | op.Comparison | op.ArgMax | op.ArgMin):
        return None
    if lookup_of(user, x) or not user.results or user.results[0].type.dtype is DType.BOOL:
        return None
    if isinstance(user, (op.Maximum, op.Minimum, op.FloorMod, *_CLAMPS)):
        return affine._replace(clamped=True)
    if isinstance(user, op.Neg):
        return affine._replace(scale=-affine.scale, offset=-affine.offset)
    if isinstance(user, op.Binary) and (c := _other_constant(user, x)) is not None:
        try:
            if found := _with_constant(user, user.x is x, c, affine):
                return found
        except ValueError:  # constants of shapes that do not broadcast
            return None
    if isinstance(user, op.Movement):
        return affine if x in data_operands(user) else None
    if isinstance(user, (*_KEEPING_SCALE, op.Select, op.SelectV2, op.Out)):
        return affine
    # Whatever else is done to plain integers, small ones are the best guess for an index.
    plain = all(n.type.dtype.is_integer and not n.type.quantization for n in (x, user.results[0]))
    return affine if plain else None


def _with_constant(user: Node, first: bool, c: Array, affine: Affine) -> Affine | None:
    scale, offset, clamped = affine
    match user:
        case op.Add():
            return Affine(scale, offset + c, clamped)
        case op.Sub():
            sign = 1 if first else -1
            return Affine(sign * scale, sign * (offset - c), clamped)
        case op.Mul():
            return Affine(scale * c, offset * c, clamped)
        case op.Div() | op.FloorDiv() if first:
            return Affine(scale / c, offset / c, clamped)
    return None


def _other_constant(user: op.Binary, x: Node) -> Array | None:
    stored = stored_constant(user.y if user.x is x else user.x)
    if stored is None or not 0 < np.prod(stored.shape) <= _MOST_VALUES:
        return None
    if not (stored.type.dtype.is_float or stored.type.dtype.is_integer):
        return None
    values = real_values(stored.array, stored.type)
    return values if stored.uniform is None else np.asarray(values.flat[0])


def _turning_points(user: Node, x: Node) -> list[Array | float]:
    """The values of operand `x` on either side of which `user` behaves otherwise."""
    if isinstance(user, op.Comparison | op.Maximum | op.Minimum):
        return [c] if (c := _other_constant(user, x)) is not None else []
    if isinstance(user, op.Bucketize):
        return list(user.boundaries or ())
    if isinstance(user, op.Round | op.Floor | op.Ceil):
        return [np.array([-1.5, -1, -0.5, 0.5, 1, 1.5, 2.5])]
    if isinstance(user, _SINGULAR_AT_ZERO) or (isinstance(user, op.Div) and user.y is x):
        return [0]
    if isinstance(user, op.Cast) and user.type.dtype is DType.BOOL:
        return [0]
    if isinstance(user, op.Add) and user.fused_activation_function is not Act.NONE:
        c, bounds = _other_constant(user, x), RANGES.get(user.fused_activation_function, ())
        return [] if c is None else [bound - c for bound in bounds]
    return list(_CLAMPS.get(type(user), ()))
