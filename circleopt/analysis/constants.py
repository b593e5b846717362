"""What is known of an operand's values before the model runs."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Const, Dequantize, Node
from circleopt.types import Dim, DType
from circleopt.types.limits import MAX_RANK


def values(node: Node) -> tuple[Dim, ...] | None:
    """The elements of a small integer tensor as far as they are known, flat."""
    if isinstance(node, Const):
        return node.ints
    if node.content is not None:
        return node.content
    count = node.type.element_count
    return (None,) * count if isinstance(count, int) and 0 <= count <= 2 * MAX_RANK else None


def ints(node: Node) -> tuple[int, ...] | None:
    """The elements of a small integer tensor, if every one is a known number."""
    known = node.ints if isinstance(node, Const) else node.content
    if known is None or not all(isinstance(value, int) for value in known):
        return None
    return known  # type: ignore[return-value]


def stored_constant(node: Node) -> Const | None:
    """The constant that `node` is, or that it dequantizes."""
    source = node.x if isinstance(node, Dequantize) else node
    return source if isinstance(source, Const) else None


def float_constant(n: Node | None) -> Const | None:
    """The float32 constant that `n` is, or the float16 one that it widens."""
    match n:
        case Const() if n.type.dtype is DType.FLOAT32:
            return n
        case op.Dequantize(Const() as stored) if stored.type.dtype is DType.FLOAT16:
            return stored
    return None


def is_weight(node: Node) -> bool:
    """Whether it is a constant, or only unpacks one, which runtimes do once."""
    while isinstance(node, op.Dequantize | op.Densify):
        node = node.x
    return isinstance(node, op.Const | op.Encoded)
