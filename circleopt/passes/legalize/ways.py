"""The table of other ways to compute what an operator does, and what its entries share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from circleopt.nodes import Node
from circleopt.types import DType

Ways: TypeAlias = Iterator[Node | Sequence[Node]]
Entry = TypeVar("Entry", bound=Callable[[Any], Ways])

WAYS: list[tuple[tuple[type, ...], Callable[[Any], Ways]]] = []
"""In the order in which they are tried."""


def ways(*classes: type) -> Callable[[Entry], Entry]:
    def enter(entry: Entry) -> Entry:
        WAYS.append((classes, entry))
        return entry

    return enter


def floats(n: Node) -> bool:
    """Decomposing a quantized operator would round at other places."""
    return all(x is None or x.type.dtype is DType.FLOAT32 for x in (n, *n.operands))


def shape(x: Node) -> list[Any]:
    return list(x.type.shape or ())
