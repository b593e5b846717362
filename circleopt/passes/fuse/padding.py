"""Padding, dilation and cropping that a sliding window can do by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import range_of
from circleopt.analysis.axes import moved_axes
from circleopt.analysis.constants import ints, values
from circleopt.analysis.quantization import filler, stored_zero
from circleopt.analysis.shapes import known_shape, shape_of
from circleopt.analysis.windows import Margins, Sliding, Window, margins_of, windows_of
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, Padding, i32
from circleopt.passes.fuse.affine import f32, read_once
from circleopt.passes.fuse.weights import bias_of, movable_shape, rearranged
from circleopt.rewriting.passes import rewrite
from circleopt.types import Dim, DType, Shape, dim


def _fill(pad: op.Pad | op.PadV2) -> float | None:
    """The real value that is filled in; the lowest that the type has counts as minus infinity."""
    if (value := filler(pad)) is None:
        return None
    if pad.type.dtype is DType.FLOAT32:
        return -np.inf if value <= np.finfo(np.float32).min else float(value)
    if value == stored_zero(pad):
        return 0
    lowest = pad.type.dtype.is_integer and value == np.iinfo(pad.type.dtype.numpy).min
    return -np.inf if lowest else None


def _unpadded(x: Node) -> tuple[op.Pad | op.PadV2, Margins] | None:
    """The Pad that gives `x`, also behind the Reshape of a 1-D convolution, and its margins."""
    pad = x.x if isinstance(x, op.View) else x
    if not isinstance(pad, op.Pad | op.PadV2) or (margins := margins_of(pad.paddings)) is None:
        return None
    if pad is x:
        return pad, margins
    padded = [axis for axis, margin in enumerate(margins) if any(margin)]
    if not known_shape(x) or (places := moved_axes(pad, shape_of(x), padded)) is None:
        return None
    moved = {new: margins[old] for old, new in zip(padded, places, strict=True)}
    return pad, [moved.get(axis, (0, 0)) for axis in range(x.type.rank or 0)]


@rewrite(op.Conv2D, op.DepthwiseConv2D, op.Conv3D, op.MaxPool2D)
def fuse_pad(n: Sliding) -> Node | None:
    """Drop a Pad before a convolution or max pool where SAME padding gives the same."""
    if n.padding is not Padding.VALID or (found := _unpadded(n.x)) is None:
        return None
    pad, margins = found
    windows, padded, fill = windows_of(n), n.x.type.shape, _fill(pad)
    if not windows or not padded or fill is None or any(margins[0] + margins[-1]):
        return None
    if fill > range_of(pad.x)[0] if isinstance(n, op.MaxPool2D) else fill != 0:
        return None
    shape = [dim.sub(size, sum(margin)) for size, margin in zip(padded, margins, strict=True)]
    axes = zip(windows, shape[1:], margins[1:], strict=False)
    if not all(window.is_same(size, *margin) for window, size, margin in axes):
        return None
    x = pad.x if pad is n.x else reshape(pad.x, shape)
    return x and n.with_fields(x=x, padding=Padding.SAME)


@rewrite(op.BatchToSpaceNd, inexact=True)
def fuse_dilation(n: op.BatchToSpaceNd) -> Node | None:
    """Turn a convolution between SpaceToBatchNd and BatchToSpaceNd into a dilated one."""
    conv = n.x.x if isinstance(n.x, op.View) and read_once(n.x) else n.x
    if not isinstance(conv, op.Conv2D | op.DepthwiseConv2D) or not read_once(conv):
        return None
    spread = conv.x.x if isinstance(conv.x, op.View) else conv.x
    steps = conv.stride_h, conv.stride_w, conv.dilation_h_factor, conv.dilation_w_factor
    if not isinstance(spread, op.SpaceToBatchNd) or conv.padding is Padding.SAME or max(steps) > 1:
        return None
    # With integer weights, the kernel picks a scale for each image of the batch.
    if conv.x.type.dtype.is_float and not conv.filter.type.dtype.is_float:
        return None
    block, pads, crops = ints(spread.block_shape), values(spread.paddings), values(n.crops)
    if not block or block != ints(n.block_shape) or not pads or not crops:
        return None
    # For an image of unknown size both are computed, but their differences are numbers.
    flat: Any = list(map(dim.sub, pads, crops))
    if not all(isinstance(margin, int) and margin >= 0 for margin in flat):
        return None
    margins = list(zip(flat[::2], flat[1::2], strict=False))
    x: Node | None = spread.x
    if x and any(map(any, margins)):
        x = op.Pad(x, i32([[0, 0], *margins, [0, 0]]))
    if len(block) == 2 and conv is n.x and conv.x is spread:
        # XNNPACK has a better kernel for a single tap, but only if that is not dilated.
        down, across = (1, 1) if shape_of(conv.filter)[1:3] == (1, 1) else block
        return conv.with_fields(x=x, dilation_h_factor=down, dilation_w_factor=across)
    axis = _added_axis(spread.type.shape, conv.x.type.shape)
    if x is None or len(block) != 1 or not axis or not _is_flat(conv, axis, n.x.type.shape):
        return None
    sizes = list(spread.x.type.shape or ())
    if len(sizes) != 3:
        return None
    sizes[1] = dim.add(sizes[1], sum(margins[0]))
    x = reshape(x, [*sizes[:axis], 1, *sizes[axis:]])
    dilation = "dilation_w_factor" if axis == 1 else "dilation_h_factor"
    return x and reshape(conv.with_fields(x=x, **{dilation: block[0]}), n.type.shape)


def _added_axis(flat: Sequence[Dim] | None, image: Sequence[Dim] | None) -> int | None:
    """Whether it is the height or the width that makes an image of a sequence."""
    if flat is None or image is None or None in flat:
        return None
    return next((axis for axis in (1, 2) if (*flat[:axis], 1, *flat[axis:]) == image), None)


def _is_flat(conv: Node, axis: int, flat: Shape | None) -> bool:
    return flat is not None and (*flat[:axis], 1, *flat[axis:]) == conv.type.shape


@rewrite(op.Slice)
def fuse_slice_with_tconv(n: op.Slice) -> Node | None:
    """Let a TransposeConv crop its own result, by SAME padding or with fewer filters."""
    conv = n.x
    if not isinstance(conv, op.TransposeConv) or not read_once(conv):
        return None
    match [each.type.static_shape for each in (conv.x, conv.filter, conv, n)], ints(n.begin):
        case [[*small], [*taps], [*whole], [*kept]], [0, *begin, first] if whole[0] == kept[0]:
            cropped = whole[1:3] != kept[1:3]
        case _:
            return None
    if whole == kept or not all(kept) or (cropped and conv.padding is Padding.SAME):
        return None
    for axis, stride in ((1, conv.stride_h), (2, conv.stride_w)) if cropped else ():
        window = Window(taps[axis], stride)
        if window.places(whole[axis]) != small[axis] or -(-kept[axis] // stride) != small[axis]:
            return None
        if window.same_margin(kept[axis]) != begin[axis - 1]:
            return None
    replacement = conv.with_fields(
        output_shape=i32(kept), padding=Padding.SAME if cropped else conv.padding
    )
    if whole[3] == kept[3]:
        return replacement
    if not movable_shape(conv) or (bias := bias_of(conv)) is None:
        return None
    channels = slice(first, first + kept[3])
    filter = rearranged(conv, (kept[3], *taps[1:]), lambda w: w[channels])
    return replacement.with_fields(filter=filter, bias=conv.bias and f32(bias[channels]))


@rewrite(op.Conv2D, op.DepthwiseConv2D, inexact=True)
def trim_filter(n: op.Conv2D | op.DepthwiseConv2D) -> Node | None:
    """Drop the rim of a filter that is so large for its image that it only ever meets padding."""
    image, taps = n.x.type.shape, n.filter.type.static_shape
    if n.padding is not Padding.SAME or not image or not taps or taps[1:3] == (1, 1):
        return None
    shape, kept = list(taps), [slice(None)] * 4
    steps = (n.stride_h, n.dilation_h_factor), (n.stride_w, n.dilation_w_factor)
    for axis, (stride, dilation) in enumerate(steps, 1):
        size = image[axis]
        if isinstance(size, int) and size > 0 and stride == 1 and shape[axis] % 2:
            rim = max(shape[axis] // 2 - (size - 1) // dilation, 0)
            kept[axis] = slice(rim, shape[axis] - rim)
            shape[axis] -= 2 * rim
    if tuple(shape) == taps or not movable_shape(n):
        return None
    return n.with_fields(filter=rearranged(n, shape, lambda w: w[*kept]))
