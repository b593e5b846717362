"""Questions about shapes that many rewrites ask. An unknown size equals no other."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.nodes import Const, Dequantize, Node
from circleopt.passes.build import reshape
from circleopt.shape_infer import typed
from circleopt.types import Dim, Shape


def known_shape(node: Node) -> Shape | None:
    """The shape, if each size is a positive number or an expression of named axes."""
    shape = node.type.shape
    return None if shape is None or None in shape or 0 in shape else shape


def viewed(x: Node, shape: Sequence[Dim] | None) -> Node | None:
    """`x` under this shape: itself if it has it, or a Reshape if a constant can say it."""
    return x if shape is not None and known_shape(typed(x)) == tuple(shape) else reshape(x, shape)


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshaped_constant(node: Node, shape: Shape) -> Node:
    """A `stored_constant` that is quantized per tensor at most, under another shape."""
    if isinstance(node, Dequantize):
        return node.with_fields(x=reshaped_constant(node.x, shape))
    assert isinstance(node, Const)
    return node.with_fields(type=node.type.with_shape(shape))


def has_one_scale(node: Node) -> bool:
    """Whether the quantization, if any, is indifferent to the shape."""
    return node.type.quantization is None or node.type.quantization.per_tensor
