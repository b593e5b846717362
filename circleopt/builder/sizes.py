"""Reshapes to shapes with several dynamic sizes."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, i32
from circleopt.types import Dim


def dynamic_reshape(x: Node, shape: Sequence[Dim], *measured: Node) -> Node | None:
    """`x` under this shape, by a constant if one can say it.

    Otherwise each dynamic size is read from an axis of the `measured` tensors. One that none of
    them has is left to the kernel; with two of those there is no such Reshape.
    """
    if plain := reshape(x, shape):
        return plain
    readings: dict[Dim, Node] = {}
    for source in reversed(measured):
        sizes = op.Shape(source)
        for axis, size in enumerate(source.type.shape or ()):
            readings[size] = op.Gather(sizes, i32(axis))
    readings.pop(None, None)
    parts = [i32(size) if isinstance(size, int) else readings.get(size) for size in shape]
    if parts.count(None) > 1:
        return None
    target = op.Pack([part or i32(-1) for part in parts])
    return op.Reshape(x, target, type=x.type.with_shape(shape))
