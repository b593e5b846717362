"""RoiAlign and DeformConv, which sample an image at places that are computed from data."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, cast, div, mul, sub
from circleopt.errors import ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.convolutions import convolved, kernel_of
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.sampling import interpolated, real, taps_at
from circleopt.formats.onnx.lowerings.windows import Window, declared_windows
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32


def _bin_taps(n: Call, start: Node, end: Node, bins: int, size: m.Size) -> tuple[Node, Node]:
    """Along one axis, the elements that each bin reads, and their weights: [rois, bins, taps]."""
    extent = sub(end, start)
    if n["coordinate_transformation_mode"] == "half_pixel":
        start = sub(start, 0.5)
    else:
        extent = b.maximum(extent, 1)
    width, most = div(extent, bins), n["sampling_ratio"]
    count = real(most)
    if most <= 0:  # each region has its own number of samples, so the surplus is masked
        count = b.ceil(width)
        most = cast(b.maximum(reduced(op.ReduceMax, count, [0, 1, 2], keep=False), 1), I32)
    samples, divisor = real(m.iota(most)), b.maximum(count, 1)
    steps = div(mul(add(b.minimum(samples, sub(divisor, 1)), 0.5), width), divisor)
    places = add(add(start, mul(real(m.unsqueeze(m.iota(bins), [1])), width)), steps)
    inside = b.both(b.at_least(places, -1), b.at_least(real(size), places))
    if n["mode"] == "avg":
        share = b.select(b.both(inside, b.less(samples, count)), div(1, divisor), 0)
    else:
        share = cast(b.both(inside, b.greater(count, 0)), F32)
    places = b.clip(places, 0, sub(real(size), 1))
    low = b.floor(places)
    fraction, index = sub(places, low), cast(low, I32)
    indices = m.concat([index, b.minimum(add(index, 1), sub(size, 1))], 2)
    return indices, m.concat([mul(sub(1, fraction), share), mul(fraction, share)], 2)


@lowers("RoiAlign")
def roi_align(n: Call) -> Node:
    x, rois, images = n.inputs
    if (m.rank(x), m.rank(rois), m.rank(images)) != (4, 2, 1):
        raise ShapeError(f"regions {rois.type} of images {images.type} do not suit {x.type}")
    n.choice("mode", "avg", "max")
    _, channels, height, width = m.sizes_of(x)
    corners = m.unsqueeze(mul(rois, n["spatial_scale"]), [1])
    left, top, right, bottom = b.make_all(op.Split(i32(2), corners, num_splits=4))
    bins = n["output_height"], n["output_width"]
    rows, row_weights = _bin_taps(n, top, bottom, bins[0], height)
    columns, column_weights = _bin_taps(n, left, right, bins[1], width)
    rows = mul(add(rows, mul(m.unsqueeze(cast(images, I32), [1, 2]), height)), width)
    # [rois, bin row, bin column, row tap, column tap], and then a row for each bin.
    places = m.flatten(add(m.unsqueeze(rows, [2, 4]), m.unsqueeze(columns, [1, 3])), 3)
    weights = mul(m.unsqueeze(row_weights, [2, 4]), m.unsqueeze(column_weights, [1, 3]))
    values = m.gather(m.flatten(m.channels_last(x), 3), places)
    weighted = mul(values, m.flatten(weights, 3, 5))
    pooled = reduced(op.Sum if n["mode"] == "avg" else op.ReduceMax, weighted, [1], keep=False)
    return m.channels_first(m.reshape(pooled, [m.sizes_of(rois)[0], *bins, channels]))


@lowers("DeformConv")
def deformable_convolution(n: Call) -> Node:
    """Gathers each window's samples into the channels of one pixel, for a 1x1 convolution."""
    x, weights, offsets = n.inputs[:3]
    kernel, groups = kernel_of(n, weights), n["offset_group"] or 1
    (batch, channels, *lengths), counts = m.sizes_of(x), m.sizes_of(offsets)[2:]
    taps, pixels, depth = math.prod(kernel), m.product(counts), m.static(m.known(channels))
    images = m.product([batch, groups])
    table = m.channels_last(m.reshape(x, [images, depth // groups, m.product(lengths)]))
    offsets = m.reshape(offsets, [images, taps, len(kernel), *counts])
    axes = []
    for axis, window in enumerate(declared_windows(n, kernel)):
        within = np.indices(kernel)[axis].reshape(-1) * window.dilation
        first = b.constant(within - window.known_margins(None)[0], F32)
        starts = m.along(mul(real(m.iota(counts[axis])), window.stride), axis, len(kernel))
        grid = add(m.along(first, 0, len(kernel) + 1), starts)
        places = m.flatten(add(m.gather(offsets, i32(axis), 2), grid), 1)
        axes.append(taps_at(places, lengths[axis], "linear", "zeros"))
    samples = interpolated(table, axes, lengths)
    if mask := n.operand("mask"):
        samples = mul(samples, m.reshape(mask, [images, m.product([taps, pixels]), 1]))
    samples = m.reshape(samples, [batch, groups, taps, pixels, depth // groups])
    columns = m.reshape(m.transpose(samples, [0, 3, 1, 4, 2]), [batch, pixels, depth * taps])
    filter = m.flatten(weights, 1, m.rank(weights))
    result = convolved(columns, filter, n.operand("B"), [Window(1)], n["group"] or 1)
    return m.channels_first(m.reshape(result, [batch, *counts, m.sizes_of(weights)[0]]))
