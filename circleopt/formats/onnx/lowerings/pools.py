"""Pools in any number of dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, cast, make
from circleopt.errors import ModelError
from circleopt.formats.onnx import int8
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.windows import (
    Window,
    auto_pad,
    is_same,
    strides,
    windows_of,
    with_margins,
)
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Const, Node, Padding

MAX_SLICES = 1024
_power = b.binary(op.Pow, 1)


def _windows(n: Call) -> tuple[list[Window], list[Window]]:
    """As declared, and with the margin that the last window of `ceil_mode` reaches into."""
    declared = windows_of(n, n["kernel_shape"])
    if any(margin < 0 for window in declared for margin in window.margins or ()):
        raise ModelError("its pads are negative")
    if not n["ceil_mode"] or auto_pad(n).startswith("SAME"):
        return declared, declared
    extended = []
    for window, length in zip(declared, m.shape(n.x)[2:], strict=True):
        before, after = window.known_margins(length)
        reach = min(after + window.stride - 1, window.span - 1)  # no window starts in the margin
        if isinstance(length, int):
            reach = max(reach - (before + length + reach - window.span) % window.stride, 0)
        extended.append(window._replace(margins=(before, reach)))
    return declared, extended


def _taps(x: Node, window: Window, axis: int) -> list[Node]:
    """For each place in the window, what every window has there."""
    if window.size > MAX_SLICES:
        raise ModelError(f"a window of {window.size} is too large for this form of it")
    starts = range(0, window.span, window.dilation)
    cuts = [slice(start, start + 1 - window.span or None, window.stride) for start in starts]
    return [m.sliced(x, {axis: cut}) for cut in cuts]


def window_sums(x: Node, windows: Sequence[Window], combine: Callable[[Node, Node], Node]) -> Node:
    """Without a kernel: along each axis from the second on, combine a slice for each place."""
    for axis, window in enumerate(windows, 1):
        x = reduce(combine, _taps(x, window, axis))
    return x


def _has_kernel(windows: Sequence[Window]) -> bool:
    return len(windows) <= 2 and all(window.span == window.size for window in windows)


def _pooled(cls: type[op.Pool], x: Node, windows: Sequence[Window], padding: Padding) -> Node:
    if len(windows) == 1:
        return m.squeeze(_pooled(cls, m.unsqueeze(x, [1]), [Window(1), *windows], padding), [1])
    height, width = (window.size for window in windows)
    return make(
        cls(x, padding=padding, filter_height=height, filter_width=width, **strides(windows))
    )


@lowers("MaxPool", quantized=True)
def max_pool(n: Call) -> list[Node]:
    given = n.x.type
    x = int8.dequantized(n.x) if given.quantization else cast(n.x, F32)
    x, (_, windows) = m.channels_last(x), _windows(n)
    places = [_argmax_indices(x, windows, n["storage_order"])] if any(n.wanted[1:]) else []
    if _has_kernel(windows) and is_same(x, windows):
        x = _pooled(op.MaxPool2D, x, windows, Padding.SAME)
    else:
        # Zeros do as well after a Relu, and more devices can pad with them.
        lowest = 0 if isinstance(n.x, op.Relu | op.Relu6) else np.finfo(np.float32).min
        x = with_margins(x, windows, b.constant(lowest, F32))
        if _has_kernel(windows):
            x = _pooled(op.MaxPool2D, x, windows, Padding.VALID)
        else:
            x = window_sums(x, windows, b.maximum)
    x = m.channels_first(x)
    return [int8.quantized(x, given) if given.quantization else cast(x, given.dtype), *places]


def _argmax_indices(x: Node, windows: Sequence[Window], column_major: bool) -> Node:
    """Of the first maximum in each window, numbered as in the channel-first tensor."""
    batch, *lengths, channels = m.sizes_of(x)
    numbers = m.iota(m.product([batch, channels, *lengths]))
    numbers = m.reshape(numbers, [batch, channels, *(lengths[::-1] if column_major else lengths)])
    space = range(2, m.rank(x))
    numbers = m.transpose(numbers, [0, *(space[::-1] if column_major else space), 1])
    x, numbers = with_margins(x, windows, b.constant(-np.inf, F32)), with_margins(numbers, windows)
    for axis, window in reversed(list(enumerate(windows, 1))):
        (x, numbers), *others = zip(
            _taps(x, window, axis), _taps(numbers, window, axis), strict=True
        )
        for other, its_numbers in others:
            x, numbers = b.maximum(x, other), b.select(b.greater(other, x), its_numbers, numbers)
    return cast(m.channels_first(numbers), b.I64)


def _padded_means(x: Node, windows: Sequence[Window]) -> Node:
    """Margins count, as zeros."""
    x = with_margins(x, windows)
    if _has_kernel(windows):
        return _pooled(op.AveragePool2D, x, windows, Padding.VALID)
    return b.div(window_sums(x, windows, b.add), m.product(window.size for window in windows))


@lowers("AveragePool")
def average_pool(n: Call) -> Node:
    x, (declared, windows) = m.channels_last(n.x), _windows(n)
    counts_pads = n["count_include_pad"] and any(w.margins != (0, 0) for w in declared)
    if _has_kernel(windows) and is_same(x, windows) and not counts_pads:
        return m.channels_first(_pooled(op.AveragePool2D, x, windows, Padding.SAME))
    overhangs = any(
        w.dilation > 1 and w != given for w, given in zip(windows, declared, strict=True)
    )
    if overhangs and n["count_include_pad"]:
        raise ModelError("runtimes differ on count_include_pad with both dilations and ceil_mode")
    result, factors = _padded_means(x, windows), []
    for axis, (given, window) in enumerate(zip(declared, windows, strict=True), 1):
        before, after = window.known_margins(m.shape(x)[axis])
        counted = given.known_margins(m.shape(x)[axis]) if counts_pads else (0, 0)
        if before > counted[0] or after > counted[1]:
            # The same pool over ones tells what share of each window counts.
            ones = m.full([1, b.add(m.sizes_of(x)[axis], sum(counted)), 1], b.constant(1, F32))
            rest = window._replace(margins=(before - counted[0], after - counted[1]))
            shares = b.maximum(m.reshape(_padded_means(ones, [rest]), [-1]), 1 / window.size)
            if not (isinstance(shares, Const) and shares.uniform == 1):
                factors.append(m.along(b.div(1, shares), axis, m.rank(x)))
    return m.channels_first(b.mul(result, reduce(b.mul, factors)) if factors else result)


@lowers("LpPool")
def lp_pool(n: Call) -> Node:
    _, windows = _windows(n)
    means = _padded_means(_power(b.absolute(m.channels_last(n.x)), n["p"]), windows)
    count = m.product(window.size for window in windows)
    return m.channels_first(_power(b.mul(means, count), 1 / n["p"]))


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: Call) -> Node:
    cls = op.Mean if n.op_type == "GlobalAveragePool" else op.ReduceMax
    return reduced(cls, n.x, range(2, m.rank(n.x)))


@lowers("GlobalLpPool")
def global_lp_pool(n: Call) -> Node:
    total = reduced(op.Sum, _power(b.absolute(n.x), n["p"]), range(2, m.rank(n.x)))
    return _power(total, 1 / n["p"])
