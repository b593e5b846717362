"""The table of rules, and what rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from circleopt.analysis.axes import axis_of
from circleopt.analysis.constants import ints, values
from circleopt.errors import ShapeError
from circleopt.nodes import Node
from circleopt.nodes.dispatch import Table
from circleopt.types import Dim, DType, Shape, Type
from circleopt.types.tensor import shape_text

shape_rule: Table[Callable[[Any], Type | Sequence[Type]]] = Table()
"""A rule gives the type of a node's result, or of each of a Multiple's."""


def has_rule(cls: type[Node]) -> bool:
    return shape_rule.find(cls) is not None


def shape_of_rank(node: Node, *ranks: int) -> Shape:
    """The shape of an operand that must have one of these ranks."""
    shape = node.type.shape
    if shape is None:
        return (None,) * ranks[0]
    if len(shape) not in ranks:
        raise ShapeError(
            f"an operand is {node.type}, but must have rank {' or '.join(map(str, ranks))}"
        )
    return shape


def unknown_sizes(type: Type, rank: int | None) -> Type:
    return type.with_shape(None if rank is None else [None] * rank)


def sizes_from(node: Node) -> Shape | None:
    """The shape that an operand spells out."""
    sizes = values(node)
    if sizes and any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"{shape_text(sizes)} is not a shape")
    return sizes


def own_dtype(node: Node, otherwise: DType, shape: Iterable[Dim] | None) -> Type:
    """The type of a result whose element type only its declaration can tell."""
    if node.type.dtype is DType.NONE:
        return Type(otherwise, shape)
    return node.type.with_shape(shape)


def same_size(sizes: Sequence[Dim], what: str) -> Dim:
    """The size that all of `sizes` must be."""
    numbers = sorted({size for size in sizes if isinstance(size, int)})
    if len(numbers) > 1:
        raise ShapeError(f"{what} differ: {numbers[0]} and {numbers[1]}")
    return numbers[0] if numbers else next((size for size in sizes if size is not None), None)


@lru_cache(maxsize=1024)
def broadcast(*shapes: Shape | None) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    if known.count(known[0]) == len(known):
        return known[0]
    result: list[Dim] = []
    for sizes in zip_longest(*(shape[::-1] for shape in known), fillvalue=1):
        wide = set(sizes) - {1}
        numbers = [size for size in wide if isinstance(size, int)]
        if len(numbers) > 1:
            raise ShapeError(f"shapes {' and '.join(map(shape_text, known))} do not broadcast")
        # Of two different symbols, either may turn out to be 1.
        result.append(numbers[0] if numbers else None if len(wide) > 1 else next(iter(wide), 1))
    return tuple(reversed(result))


def single_axis(node: Node, rank: int | None) -> int | None:
    """The axis that an operand names, counted from the front."""
    known = ints(node)
    if known is None or rank is None:
        return None
    if len(known) != 1:
        raise ShapeError(f"one axis is needed, not {list(known)}")
    return axis_of(known[0], rank)
