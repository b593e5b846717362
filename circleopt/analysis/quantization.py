"""What quantization means for operators that otherwise only copy or average."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.types import DType


def data_operands(node: Node) -> tuple[Node, ...]:
    """The operands whose elements a Movement copies."""
    return tuple(node.xs) if isinstance(node, op.Concatenation | op.Pack) else (node.x,)  # type: ignore[attr-defined]


def stored_zero(node: Node) -> int:
    """The stored value that stands for zero."""
    return (node.type.quantization.zero_points or (0,))[0] if node.type.quantization else 0


def filler(pad: op.Pad | op.PadV2) -> Any:
    """The stored value that a Pad fills with, or None if that is no constant."""
    if not isinstance(pad, op.PadV2) or (value := pad.value) is None:
        return stored_zero(pad)
    same_scale = value.type.quantization == pad.type.quantization
    return value.uniform if isinstance(value, op.Const) and same_scale else None


def reinterprets(node: Node) -> bool:
    """Whether a Movement's result is quantized unlike its operand.

    Most such kernels copy the stored values regardless, and so change the real ones.
    """
    if not isinstance(node, op.Movement) or node.type.dtype is DType.FLOAT32:
        return False
    found = [side.type.quantization for side in (*data_operands(node), *node.results)]
    return len({q and (q.scales, q.zero_points) for q in found}) > 1


def rounds_as_image_mean(node: op.Reduce, axes: Collection[int]) -> bool:
    """Whether LiteRT would give this reduction, over these axes, to its 8-bit kernel for images.

    That kernel rounds unlike the general one, so no rewrite may lead into or out of it.
    """
    return (
        isinstance(node, op.Mean)
        and node.type.dtype in (DType.INT8, DType.UINT8)
        and node.keep_dims
        and node.x.type.rank == 4
        and sorted(axes) == [1, 2]
    )


def has_one_scale(node: Node) -> bool:
    """Whether the quantization, if any, is indifferent to the shape."""
    return node.type.quantization is None or node.type.quantization.per_tensor
