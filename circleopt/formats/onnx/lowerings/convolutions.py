"""Convolutions in one to three dimensions, plain and transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import make, make_all
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.windows import (
    Window,
    auto_pad,
    declared_windows,
    dilations,
    is_same,
    strides,
    windows_of,
    with_margins,
)
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, Padding, i32

_MAX_SPLIT_GROUPS = 4096
_MAX_BLOCK = 4096  # elements


def kernel_of(n: Call, weights: Node) -> list[int]:
    if m.rank(n.x) != m.rank(weights):
        raise ShapeError(f"weights {weights.type} do not suit {n.x.type}")
    if not 3 <= m.rank(n.x) <= 5:
        raise ModelError(f"only 1 to 3 dimensions are supported, not {n.x.type} by {weights.type}")
    return [m.static(size) for size in m.shape(weights)[2:]]


@lowers("Conv")
def conv(n: Call) -> Node:
    return convolution(n, n.x, n.y, n.operand("B"))


def convolution(n: Call, x: Node, weights: Node, bias: Node | None) -> Node:
    windows = windows_of(n, kernel_of(n, weights))
    return m.channels_first(convolved(m.channels_last(x), weights, bias, windows, n["group"]))


def _bias(bias: Node | None, channels: int, like: Node) -> Node:
    if bias is not None and m.shape(bias) != (channels,):
        raise ShapeError(f"the bias {bias.type} does not suit {channels} channels")
    return bias or m.zeros([channels], like)


def convolved(
    x: Node, weights: Node, bias: Node | None, windows: Sequence[Window], groups: int
) -> Node:
    """`x` and the result are channel-last; `weights` is [out, in / groups, ...]."""
    if len(windows) == 1:
        lifted = m.unsqueeze(x, [1]), m.unsqueeze(weights, [2])
        return m.squeeze(convolved(*lifted, bias, [Window(1), *windows], groups), [1])
    outputs, depth = map(m.static, m.shape(weights)[:2])
    channels = m.shape(x)[-1]
    if groups < 1 or outputs % groups or (isinstance(channels, int) and channels != depth * groups):
        raise ShapeError(
            f"weights {weights.type} in {groups} groups do not suit {channels} channels"
        )
    bias = _bias(bias, outputs, x)
    same = is_same(x, windows)
    x, padding = (x, Padding.SAME) if same else (with_margins(x, windows), Padding.VALID)
    options = {"padding": padding, **strides(windows), **dilations(windows)}
    if len(windows) == 3:
        return _conv_3d(x, m.transpose(weights, [2, 3, 4, 1, 0]), bias, groups, options)
    if depth == 1 and groups > 1:
        filter = m.transpose(weights, [1, 2, 3, 0])
        return make(
            op.DepthwiseConv2D(x, filter, bias, depth_multiplier=outputs // groups, **options)
        )
    return make(op.Conv2D(x, m.channels_last(weights), bias, **options))


def _conv_3d(x: Node, filter: Node, bias: Node, groups: int, options: dict[str, Any]) -> Node:
    """CONV_3D has no groups, so each group is a convolution of its own."""
    if groups > _MAX_SPLIT_GROUPS:
        raise ModelError(f"{groups} groups are too many in three dimensions")
    parts = [
        make_all(op.Split(i32(m.rank(whole) - 1), whole, num_splits=groups))
        if groups > 1
        else [whole]
        for whole in (x, filter, bias)
    ]
    return m.concat([make(op.Conv3D(*each, **options)) for each in zip(*parts, strict=True)], -1)


def _dilated(x: Node, axis: int, step: int) -> Node:
    """`x` with `step - 1` zeros between its elements along an axis."""
    if step == 1:
        return x
    sizes = m.sizes_of(x)
    rows = m.pad(m.flatten(x, axis + 1, axis + 1), {1: (0, step - 1)})
    sizes[axis] = m.product([sizes[axis], step])
    return m.pad(m.reshape(rows, sizes), {axis: (0, 1 - step)})


def _cropping_windows(n: Call) -> list[Window]:
    """Margins are what is cut off the full result; a negative one adds to it."""
    windows, mode = declared_windows(n, kernel_of(n, n.y)), auto_pad(n)
    extras = n["output_padding"] or [0] * len(windows)
    wanted = (n["output_shape"] or [None] * len(windows))[-len(windows) :]
    lengths = m.shape(n.x)[2:]
    for axis, (window, extra, size) in enumerate(zip(windows, extras, wanted, strict=True)):
        before, after = (0, 0) if mode == "VALID" else window.known_margins(None)
        if size is not None or mode.startswith("SAME"):
            total = window.span + extra - window.stride
            total += 0 if size is None else m.static(lengths[axis]) * window.stride - size
            before = max(total, 0) // 2 if mode == "SAME_UPPER" else (max(total, 0) + 1) // 2
            after = total - before
        if before < 0:
            raise ModelError("its pads are negative")
        windows[axis] = window._replace(margins=(before, after - extra))
    return windows


@lowers("ConvTranspose")
def conv_transpose(n: Call) -> Node:
    x, weights, windows = m.channels_last(n.x), n.y, _cropping_windows(n)
    if n["group"] != 1:
        return m.channels_first(_as_convolution(x, weights, n.operand("B"), windows, n["group"]))
    return m.channels_first(_transposed(x, weights, n.operand("B"), windows))


@lowers("Col2Im")
def columns_to_image(n: Call) -> Node:
    """Each column is added back to its window, by a filter that only puts elements in place."""
    kernel, image = n.numbers("block_shape") or [], n.numbers("image_shape") or []
    windows, counts, area = declared_windows(n, kernel, len(kernel)), [], math.prod(kernel)
    if len(kernel) > 3 or area > _MAX_BLOCK:
        raise ModelError(f"blocks of {kernel} are too large")
    for axis, (window, size) in enumerate(zip(windows, image, strict=True)):
        before, after = window.known_margins(None)
        steps, unreached = divmod(before + size + after - window.span, window.stride)
        windows[axis] = window._replace(margins=(before, after - unreached))
        counts.append(steps + 1)
    x = m.channels_last(m.reshape(n.x, [-1, area, *counts]))
    x = _transposed(x, b.constant(np.eye(area).reshape(area, 1, *kernel), b.F32), None, windows)
    return m.reshape(x, [m.sizes_of(n.x)[0], m.static(m.shape(n.x)[1]) // area, *image])


def _transposed(x: Node, weights: Node, bias: Node | None, windows: Sequence[Window]) -> Node:
    """`x` and the result are channel-last; `weights` is [in, out, ...]."""
    if len(windows) == 1:
        lifted = m.unsqueeze(x, [1]), m.unsqueeze(weights, [2])
        return m.squeeze(_transposed(*lifted, bias, [Window(1), *windows]), [1])
    batch, *lengths, channels = m.sizes_of(x)
    inputs, outputs = map(m.static, m.shape(weights)[:2])
    if isinstance(channels, int) and channels != inputs:
        raise ShapeError(f"weights {weights.type} do not suit {channels} channels")
    margins = [window.known_margins(None) for window in windows]
    spares = [w.span - w.stride - sum(pair) for w, pair in zip(windows, margins, strict=True)]
    same = any(map(any, margins)) and all(
        spare == 0 and 0 <= after - before <= 1
        for spare, (before, after) in zip(spares, margins, strict=True)
    )
    sizes, crops = [], {}
    for axis, (window, (before, after)) in enumerate(zip(windows, margins, strict=True), 1):
        added = max(-after, 0)  # output_padding adds rows, as a filter longer by zeros does
        weights = m.pad(_dilated(weights, axis + 1, window.dilation), {axis + 1: (0, added)})
        beyond = 0 if same else window.span + added - window.stride
        sizes.append(b.add(b.mul(lengths[axis - 1], window.stride), beyond))
        crops[axis] = (0, 0) if same else (-before, -max(after, 0))
    shape, bias = m.vector([batch, *sizes, outputs]), _bias(bias, outputs, x)
    options = {"padding": Padding.SAME if same else Padding.VALID, **strides(windows)}
    flat = len(windows) == 2
    filter = m.transpose(weights, [1, 2, 3, 0] if flat else [2, 3, 4, 1, 0])
    cls = op.TransposeConv if flat else op.Conv3DTranspose
    return m.pad(make(cls(shape, filter, x, bias, **options)), crops)


def _as_convolution(
    x: Node, weights: Node, bias: Node | None, windows: Sequence[Window], groups: int
) -> Node:
    """TRANSPOSE_CONV has no groups, so use CONV_2D: a flipped filter on a dilated input."""
    inputs, outputs, *kernel = map(m.static, m.shape(weights))
    weights = m.transpose(m.reshape(weights, [groups, inputs // groups, outputs, -1]), [0, 2, 1, 3])
    weights = m.sliced(weights, {3: slice(None, None, -1)})
    weights = m.reshape(weights, [groups * outputs, inputs // groups, *kernel])
    plain = []
    for axis, window in enumerate(windows, 1):
        x = _dilated(x, axis, window.stride)
        before, after = (window.span - 1 - margin for margin in window.known_margins(None))
        plain.append(window._replace(stride=1, margins=(before, after)))
    return convolved(x, weights, bias, plain, groups)
