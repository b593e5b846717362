"""What convolutions and pools share: a window that slides along each spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from circleopt.analysis import windows as analysis
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.table import Call
from circleopt.nodes import Node
from circleopt.types import Dim

MAX_STEP = (1 << 15) - 1  # kernels hold strides and dilations in 16 bits

CONVOLUTION_ATTRIBUTES: dict[str, Any] = {
    "auto_pad": "NOTSET",
    "group": 1,
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), list[int]),
}


class Window(NamedTuple):
    """Along one axis. Margins of None are those of SAME padding, for a size that is not known."""

    size: int
    stride: int = 1
    dilation: int = 1
    margins: tuple[int, int] | None = (0, 0)

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def same_margins(self, length: Dim) -> tuple[int, int] | None:
        if not isinstance(length, int) and self.stride > 1 and self.span > 1:
            return None
        # An odd margin goes after the data, so a window one longer has that one before it.
        plain, longer = (analysis.Window(self.span + i, self.stride) for i in (0, 1))
        size = length if isinstance(length, int) else 1
        return plain.same_margin(size), longer.same_margin(size)

    def is_same(self, length: Dim) -> bool:
        plain = analysis.Window(self.span, self.stride)
        return self.margins is None or plain.is_same(length, *self.margins)

    def known_margins(self, length: Dim) -> tuple[int, int]:
        return self.margins or self.same_margins(m.static(length)) or (0, 0)


def strides(windows: Sequence[Window]) -> dict[str, Any]:
    return {f"stride_{c}": w.stride for c, w in zip("whd", windows[::-1], strict=False)}


def dilations(windows: Sequence[Window]) -> dict[str, Any]:
    return {f"dilation_{c}_factor": w.dilation for c, w in zip("whd", windows[::-1], strict=False)}


def declared_windows(n: Call, kernel: Sequence[int], count: int | None = None) -> list[Window]:
    """For so many axes, with the margins of `pads`, whatever `auto_pad` says."""
    count = count or m.rank(n.x) - 2
    steps, gaps = n["strides"] or [1] * count, n["dilations"] or [1] * count
    pads = n["pads"] or [0] * 2 * count
    if not len(kernel) == len(steps) == len(gaps) == len(pads) / 2 == count > 0:
        raise ShapeError(f"its kernel, strides, dilations or pads do not suit {n.x.type}")
    if min(*kernel, *steps, *gaps) < 1 or max(*steps, *gaps) > MAX_STEP:
        raise ModelError(f"its kernel, strides and dilations must be from 1 to {MAX_STEP}")
    margins = zip(pads[:count], pads[count:], strict=True)
    return list(map(Window, kernel, steps, gaps, margins))


def auto_pad(n: Call) -> str:
    mode: str = n.choice("auto_pad", "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return mode or "NOTSET"


def windows_of(n: Call, kernel: Sequence[int]) -> list[Window]:
    windows, mode = declared_windows(n, kernel), auto_pad(n)
    for axis, (window, length) in enumerate(zip(windows, m.shape(n.x)[2:], strict=True)):
        if mode != "NOTSET":
            margins = (0, 0) if mode == "VALID" else window.same_margins(length)
            windows[axis] = window = window._replace(margins=margins)
        if mode == "SAME_LOWER":
            before, after = window.known_margins(length)
            windows[axis] = window._replace(margins=(after, before))
    return windows


def is_same(x: Node, windows: Sequence[Window]) -> bool:
    """Whether SAME padding does all the padding of a channel-last `x`, and there is some."""
    lengths = m.shape(x)[1:-1]
    return any(window.margins != (0, 0) for window in windows) and all(
        map(Window.is_same, windows, lengths)
    )


def with_margins(x: Node, windows: Sequence[Window], value: Node | None = None) -> Node:
    margins = map(Window.known_margins, windows, m.shape(x)[1:-1])
    return m.pad(x, dict(enumerate(margins, 1)), value)
