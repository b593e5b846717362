"""Sliding windows: their extents, strides and SAME padding."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from circleopt import nodes as op
from circleopt.nodes import Const, Node
from circleopt.types import Dim, dim

Sliding: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.Conv3D | op.MaxPool2D

Margins: TypeAlias = list[tuple[int, int]]


class Window(NamedTuple):
    """Along one axis; the extent counts the gaps of a dilated filter."""

    extent: int
    stride: int

    def same_margins(self, size: int) -> tuple[int, int]:
        """How much SAME padding puts before the first element, and after the last."""
        total = max((size - 1) // self.stride * self.stride + self.extent - size, 0)
        return total // 2, total - total // 2

    def same_margin(self, size: int) -> int:
        return self.same_margins(size)[0]

    def places(self, size: int) -> int:
        """Without padding."""
        return (size - self.extent) // self.stride + 1

    def is_same(self, size: Dim, before: int, after: int) -> bool:
        """Whether these margins give what SAME padding does, even with rows that none reads."""
        if isinstance(size, int):
            places = self.places(before + size + after)
            return places == -(-size // self.stride) and before == self.same_margin(size)
        # SAME padding depends only on the size's remainder by the stride.
        sizes = range(1, self.stride + 1)
        return all(self.is_same(each, before, after) for each in sizes)


def windows_of(n: Sliding) -> list[Window] | None:
    if isinstance(n, op.Pool):
        return [Window(n.filter_height, n.stride_h), Window(n.filter_width, n.stride_w)]
    if (shape := n.filter.type.static_shape) is None:
        return None
    axes, taps = ("dhw", shape[:3]) if isinstance(n, op.Conv3D) else ("hw", shape[1:3])
    return [
        Window(
            (count - 1) * getattr(n, f"dilation_{axis}_factor") + 1, getattr(n, f"stride_{axis}")
        )
        for axis, count in zip(axes, taps, strict=True)
    ]


def margins_of(paddings: Node) -> Margins | None:
    flat = paddings.ints if isinstance(paddings, Const) else None
    if flat is None or min(flat, default=0) < 0:
        return None
    return list(zip(flat[::2], flat[1::2], strict=False))


def group_count(n: op.Conv2D) -> int | None:
    """Into how many groups a convolution divides its channels, if that is known."""
    channels, per_group = (dim.declared((x.type.shape or [None])[-1]) for x in (n.x, n.filter))
    return (
        channels // per_group
        if isinstance(channels, int) and isinstance(per_group, int) and per_group
        else None
    )
