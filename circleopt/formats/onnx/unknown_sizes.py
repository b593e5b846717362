"""Names for the sizes that depend on data, or that inference cannot express.

Two unknown sizes may differ. Once one has a name, inference follows it through later operators,
and it is computed once however many of them ask for it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import count

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.types import Dim, dim

PREFIX = "unknown_"


def is_made_up(size: Dim) -> bool:
    return any(name.startswith(PREFIX) for name in dim.symbols(size))


class UnknownSizes:
    def __init__(self, taken: Iterable[str]) -> None:
        names = set(taken)
        self._fresh = (f"{PREFIX}{i}" for i in count() if f"{PREFIX}{i}" not in names)
        self._by_cause: dict[Hashable, Dim] = {}
        self._broadcast_from: dict[Dim, frozenset[Dim]] = {}

    def name(self, x: Node) -> None:
        """Name the unknown sizes of a new node."""
        shape = x.type.shape
        if shape and None in shape and x.graph is None and not isinstance(x, op.Leaf):
            sizes = [self._size(x, axis) if s is None else s for axis, s in enumerate(shape)]
            vars(x)["type"] = x.type.with_shape(sizes)

    def _size(self, x: Node, axis: int) -> Dim:
        sources = self._broadcast(x, axis - len(x.type.shape or ()))
        cause = sources or (axis, _identity(x))
        if cause not in self._by_cause:
            self._by_cause[cause] = size = dim.symbol(next(self._fresh))
            self._broadcast_from[size] = sources or frozenset([size])
        return self._by_cause[cause]

    def _broadcast(self, x: Node, axis: int) -> frozenset[Dim]:
        """The sizes that an axis is the broadcast of. The same set always gives the same size."""
        shapes = [each.type.shape or () for each in x.operands if each]
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if not isinstance(x, op.Elementwise) or None in sizes:
            return frozenset()
        return frozenset(each for size in sizes for each in self._broadcast_from.get(size, [size]))


def _identity(x: Node | None, reach: int = 4) -> Hashable:
    """Equal for nodes that compute the same from the same, as far as a short look shows."""
    if isinstance(x, op.Const) and x.data.size <= 64:
        return x.type, bytes(x.data)
    if x is None or not reach or isinstance(x, op.Leaf | op.Calling) or x.has_effects:
        return x
    if x.content and None not in x.content:
        return x.type, x.content
    if isinstance(x, op.Out):
        return x.index, _identity(x.op, reach)
    operands = tuple(_identity(each, reach - 1) for each in x.operands)
    return x.code, x.type.dtype, tuple(x.options.values()), operands
