"""Upsampling layers as one convolution at the low resolution, and a DepthToSpace."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.slices import Section, Span
from circleopt.analysis.windows import Window
from circleopt.builder.movement import sliced
from circleopt.nodes import Const, Node, Padding, i32
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import f32, read_once
from circleopt.passes.fuse.weights import (
    Layer,
    bias_of,
    float_weights,
    is_grouped,
    movable_shape,
    rearranged,
)
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types.dtype import Array

_ZERO = -1  # in a list of rows, one of padding
_LARGEST_FILTER_BYTES = 1 << 17  # to merge with a resize, which nearly doubles them


def _subpixel(
    n: Layer, x: Node, taps: Node, block: int, starts: Sequence[int], bias: Array
) -> Node | None:
    """`taps` give a block of pixels for each window of `x`; `n` is a crop of those blocks."""
    conv = op.Conv2D(x, taps, f32(np.tile(bias, block * block)), padding=Padding.VALID)
    if (active := with_activation_of(n, conv)) is None:
        return None
    result = typed(op.DepthToSpace(active, block_size=block))
    height, width = (n.type.shape or ())[1:3]
    if result.type.shape and result.type.shape[1:3] == (height, width):
        return result
    rows = Section.whole(result).with_span(1, Span(starts[0], height))
    return sliced(rows.with_span(2, Span(starts[1], width)))


def _padded(x: Node, margins: Sequence[Sequence[int]]) -> Node:
    return op.Pad(x, i32([[0, 0], *margins, [0, 0]])) if np.any(margins) else x


@rewrite(op.TransposeConv, inexact=True, only_if_cheaper=True)
def replace_transpose_conv_with_subpixel(n: op.TransposeConv) -> Node | None:
    """Turn a TransposeConv whose stride divides its filter into a Conv2D and a DepthToSpace."""
    taps, block = movable_shape(n), n.stride_h
    small, large = n.x.type.static_shape, n.type.static_shape
    if not (taps and small and large) or block != n.stride_w or block < 2:
        return None
    outputs, height, width, inputs = taps
    if height % block or width % block or (bias := bias_of(n)) is None or small[0] != large[0]:
        return None
    margins, starts = [], []
    for axis in (1, 2):
        window, size = Window(taps[axis], block), large[axis]
        same = n.padding is Padding.SAME
        if small[axis] != (-(-size // block) if same else window.places(size)):
            return None
        first, start = divmod(window.same_margin(size) if same else 0, block)
        last = first + (start + size - 1) // block
        margins.append([window.extent // block - 1 - first, max(last + 1 - small[axis], 0)])
        starts.append(start)
    rows, columns = height // block, width // block

    def phases(weights: Array) -> Array:
        split = weights.reshape(outputs, rows, block, columns, block, inputs)
        return split[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)

    filter = rearranged(n, (block * block * outputs, rows, columns, inputs), phases)
    return _subpixel(n, _padded(n.x, margins), filter, block, starts, bias)


def _doubled_rows(n: op.Conv2D) -> tuple[Node, list[Array]] | None:
    """The image that is doubled in size for `n`, and which of its rows and columns `n` reads."""
    x = n.x
    gathers: list[op.Gather] = []
    while isinstance(x, op.Gather) and read_once(x) and len(gathers) < 2:
        gathers.append(x)
        x = x.x
    if not isinstance(x, op.ResizeNearestNeighbor) or not read_once(x) or x.align_corners:
        return None
    match x.x.type.shape, x.type.shape:
        case [_, int(height), int(width), _], [_, *sizes, _] if sizes == [2 * height, 2 * width]:
            picks = [np.arange(2 * size) // 2 for size in (height, width)]
        case _:
            return None
    for gather in reversed(gathers):
        match gather:
            case op.Gather(_, Const(ints=[*rows], shape=[_]), axis=1 | 2, batch_dims=0):
                if not 0 <= min(rows) <= max(rows) < len(picks[gather.axis - 1]):
                    return None
                picks[gather.axis - 1] = picks[gather.axis - 1][rows]
            case _:
                return None
    return x.x, picks


@rewrite(op.Conv2D, inexact=True, only_if_cheaper=True)
def fuse_upsampling_with_conv(n: op.Conv2D) -> Node | None:
    """Run a 3x3 convolution before the doubling of its image, with 4 multiplications for 9."""
    if (found := _doubled_rows(n)) is None or (taps := float_weights(n)) is None:
        return None
    x, picks = found
    steps = n.stride_h, n.stride_w, n.dilation_h_factor, n.dilation_w_factor
    if max(steps) > 1 or taps.shape[1:3] != (3, 3) or is_grouped(n):
        return None
    if (bias := bias_of(n)) is None or taps.data.size > _LARGEST_FILTER_BYTES:
        return None
    sizes, margin = (x.type.shape or ())[1:3], int(n.padding is Padding.SAME)
    for axis, (rows, size) in enumerate(zip(picks, sizes, strict=True), 1):
        # With its first and last once more, the padded image has each row twice.
        pairs = np.pad(np.pad(rows, margin, constant_values=_ZERO), 1, "edge")
        single = pairs[::2].tolist()
        if single != pairs[1::2].tolist() or not isinstance(size, int):
            return None
        if (single := single[1:-1] if margin else single) != list(range(size)):
            x = op.Gather(x, i32(single), axis=axis)
    # The first of a pair of outputs sees a row twice and the next once, the second the reverse.
    sums = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float32)
    phases = np.einsum("pah,qbw,ohwi->pqoabi", sums, sums, taps.array)
    filter = f32(phases.reshape(-1, 2, 2, taps.shape[3]))
    return _subpixel(n, _padded(x, [[margin, margin]] * 2), filter, 2, (1, 1), bias)
