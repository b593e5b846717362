"""Questions about shapes that many rewrites ask. An unknown size equals no other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from circleopt import nodes as op
from circleopt.analysis.constants import values
from circleopt.nodes import Node
from circleopt.types import Dim, DType, Expr, Shape, dim


def known_shape(node: Node) -> Shape | None:
    """The shape, if each size is a positive number or an expression of named axes."""
    shape = node.type.shape
    return None if shape is None or None in shape or 0 in shape else shape


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape_target(n: op.Reshape) -> tuple[Dim, ...] | None:
    """The sizes that the kernel is given, with -1 for the one that it works out."""
    if n.shape is not None and n.shape.type.rank is None:
        return None
    if n.shape is not None and n.shape.type.rank == 1 and n.shape.type.dtype is DType.INT32:
        return values(n.shape)
    if n.new_shape is None and n.shape is not None:
        return None  # runtimes differ on what such an operand means
    return () if n.new_shape in (None, (0,)) else tuple(n.new_shape or ())


def broadcasts_to(small: Shape | None, shape: Shape | None) -> bool:
    """Whether broadcasting `small` against `shape` is sure to give `shape`."""
    if small is None or shape is None:
        return small == ()
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(a == 1 or (a is not None and a == b) for a, b in pairs)


def shape_of(node: Node) -> Shape:
    """The shape; empty if the rank is unknown."""
    return node.type.shape or ()


def rank_of(node: Node) -> int:
    return len(node.type.shape or ())


def placeholders(inputs: Iterable[Node]) -> dict[str, int]:
    """The size that the inputs store in the file for each named axis."""
    found = {}
    for node in inputs:
        stored = node.extras.get("stored_shape", {}).get("shape") or ()
        for size, placeholder in zip(shape_of(node), stored, strict=False):
            if isinstance(size, Expr):
                found[str(size)] = placeholder
    return found


def at_placeholders(shape: Iterable[Dim], given: Mapping[str, int]) -> tuple[int, ...]:
    """A shape as a file stores it: each named axis has its `given` size, or else 1."""
    sizes = (
        dim.substitute(s, {name: given.get(name, 1) for name in dim.symbols(s)}) for s in shape
    )
    return tuple(size if isinstance(size, int) and size >= 0 else 1 for size in sizes)
