"""Equivalents of convolutions, products and resizes."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import float_constant, ints
from circleopt.analysis.windows import Window, group_count
from circleopt.builder.movement import transpose
from circleopt.nodes import Act, Const, Node, Padding, i32
from circleopt.passes.legalize.axis_actions import view
from circleopt.passes.legalize.decompose import separate_transpose_conv_activation
from circleopt.passes.legalize.ways import Ways, floats, shape, ways
from circleopt.shape_infer import typed
from circleopt.targets.constraints import channel_multiplier, pair
from circleopt.types import DType, dim
from circleopt.types.dtype import Array

Layer = op.Conv2D | op.DepthwiseConv2D | op.FullyConnected | op.TransposeConv

_MOST_GROUPS = 64  # each becomes a convolution


def _reals(weights: Node) -> Array | None:
    stored = float_constant(weights)
    return None if stored is None else stored.array.astype(np.float32)


@ways(op.TransposeConv)
def _separate_activation(n: op.TransposeConv) -> Ways:
    if n.type.dtype is DType.FLOAT32 and (apart := separate_transpose_conv_activation.function(n)):
        yield apart


@ways(op.Conv2D, op.DepthwiseConv2D, op.FullyConnected, op.TransposeConv)
def _other_bias(n: Layer) -> Ways:
    """A bias of zeros for none, or an Add for one that the kernel cannot take."""
    if not floats(n) or not isinstance(depth := shape(n)[-1], int):
        return
    if n.bias is None:
        yield n.with_fields(bias=Const(np.zeros(depth, np.float32)))
        return
    zeros = None if isinstance(n, op.FullyConnected) else Const(np.zeros(depth, np.float32))
    if zeros is None or not isinstance(n.bias, Const):
        plain = n.with_fields(bias=zeros, fused_activation_function=Act.NONE)
        bias = view(n.bias, [depth])
        yield op.Add(plain, bias, fused_activation_function=n.fused_activation_function)


@ways(op.TransposeConv)
def _by_phases(n: op.TransposeConv) -> Ways:
    """One convolution gives, for each pixel of the input, the block of pixels that it grows to."""
    strides, taps = pair(n, "stride_{}"), _reals(n.filter)
    small, large = shape(n.x)[1:3], shape(n)[1:3]
    if taps is None or n.x.type.dtype is not DType.FLOAT32 or min(strides) < 1:
        return
    if not all(isinstance(size, int) for size in (*small, *large)):
        return
    outputs, *extents, inputs = taps.shape
    reaches, margins, starts = [], [], []
    for extent, stride, size, result in zip(extents, strides, small, large, strict=True):
        skipped = Window(extent, stride).same_margin(result) if n.padding is Padding.SAME else 0
        reach = -(-extent // stride)
        first, start = divmod(skipped, stride)
        last = first + (start + result - 1) // stride
        reaches.append(reach)
        margins.append([reach - 1 - first, max(last + 1 - size, 0)])
        starts.append(start)
    (rows, columns), (down, across) = reaches, strides
    whole = np.zeros((outputs, rows * down, columns * across, inputs), np.float32)
    whole[:, : extents[0], : extents[1]] = taps
    phases = whole.reshape(outputs, rows, down, columns, across, inputs)[:, ::-1, :, ::-1]
    filter = Const(phases.transpose(2, 4, 0, 1, 3, 5).reshape(-1, rows, columns, inputs))
    if (bias := np.zeros(outputs, np.float32) if n.bias is None else _reals(n.bias)) is None:
        return
    x = op.Pad(n.x, i32([[0, 0], *margins, [0, 0]])) if np.any(margins) else n.x
    blocks = op.Conv2D(
        x,
        filter,
        Const(np.tile(bias, down * across)),
        padding=Padding.VALID,
        fused_activation_function=n.fused_activation_function,
    )
    result = _spread(blocks, down, across)
    if shape(result)[1:3] != large:
        result = op.Slice(result, i32([0, *starts, 0]), i32([-1, *large, -1]))
    yield result


def _spread(blocks: Node, down: int, across: int) -> Node:
    """DepthToSpace, for blocks that need not be square."""
    batch, height, width, depth = shape(typed(blocks))
    if down == across > 1:
        return typed(op.DepthToSpace(blocks, block_size=down))
    if down > 1:
        rows = view(blocks, [dim.mul(batch, height), width, down, depth // down])
        blocks = op.Transpose(rows, i32([0, 2, 1, 3]))
    return view(blocks, [batch, height * down, width * across, depth // (down * across)])


@ways(op.Conv2D)
def _group_by_group(n: op.Conv2D) -> Ways:
    groups, taps = group_count(n) or 1, _reals(n.filter)
    if taps is None or not floats(n) or groups < 2 or len(taps) % groups:
        return
    if (bias := np.zeros(len(taps), np.float32) if n.bias is None else _reals(n.bias)) is None:
        return
    if taps.shape[3] == 1:
        filter, multiplier = Const(taps.transpose(3, 1, 2, 0)), len(taps) // groups
        options = {k: v for k, v in n.options.items() if k in op.DepthwiseConv2D.option_defaults}
        yield op.DepthwiseConv2D(n.x, filter, Const(bias), depth_multiplier=multiplier, **options)
    if groups <= _MOST_GROUPS:
        xs = op.Split(i32(3), n.x, num_splits=groups).results
        parts = zip(xs, np.split(taps, groups), np.split(bias, groups), strict=True)
        convolved = [op.Conv2D(x, Const(w), Const(b), **n.options) for x, w, b in parts]
        yield op.Concatenation(convolved, axis=3)


@ways(op.DepthwiseConv2D)
def _other_multiplier(n: op.DepthwiseConv2D) -> Ways:
    if isinstance(channels := shape(n.x)[-1], int):
        yield n.with_fields(depth_multiplier=(times := channel_multiplier(n)))
        if times > 1:
            repeated = op.Gather(n.x, i32(np.arange(channels).repeat(times)), axis=3)
            yield n.with_fields(x=repeated, depth_multiplier=1)


@ways(op.Conv2D, op.DepthwiseConv2D, op.FullyConnected, op.Pool)
def _padded_apart(n: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected | op.Pool) -> Ways:
    """The Pad before it, on whole rows: a device cannot then mistake it for the window's own."""
    pad = n.x
    if not isinstance(pad, op.Pad | op.PadV2) or len(margins := ints(pad.paddings) or ()) != 8:
        return
    batch, height, width, depth = shape(pad.x)
    if isinstance(depth, int) and not any(margins[6:]):
        rows = view(pad.x, [batch, height, dim.mul(width, depth), 1])
        paddings = i32([margins[:2], margins[2:4], [depth * m for m in margins[4:6]], [0, 0]])
        yield n.with_fields(x=view(pad.with_fields(x=rows, paddings=paddings), pad.type.shape))


@ways(op.FullyConnected)
def _flattened_first(n: op.FullyConnected) -> Ways:
    if not n.keep_num_dims:
        yield n.with_fields(x=view(n.x, [shape(n)[0], shape(n.weights)[-1]]))


@ways(op.BatchMatMul)
def _other_operands(n: op.BatchMatMul) -> Ways:
    def turned(x: Node, adjoint: bool = True) -> Node:
        *batch, rows, columns = range(len(shape(typed(x))))
        return transpose(x, [*batch, columns, rows]) if adjoint else x

    def broadcast(x: Node) -> Node:
        wide = [*shape(n)[:-2], *shape(x)[-2:]]
        if dim.mul(*wide) == dim.mul(*shape(x)):
            return view(x, wide)
        return op.BroadcastTo(x, i32(wide))

    if len(shape(n.y)) > 2 and set(shape(n.y)[:-2]) == {1}:
        yield view(n.with_fields(y=view(n.y, shape(n.y)[-2:])), n.type.shape)
    if n.adj_x or n.adj_y:
        x, y = turned(n.x, n.adj_x), turned(n.y, n.adj_y)
        yield n.with_fields(x=x, y=y, adj_x=False, adj_y=False)
    if isinstance(n.x, Const) and floats(n):
        yield turned(op.BatchMatMul(turned(n.y, not n.adj_y), turned(n.x, not n.adj_x)))
    if shape(n.x)[:-2] != shape(n.y)[:-2] and all(x.type.static_shape for x in (n.x, n.y)):
        yield n.with_fields(x=broadcast(n.x), y=broadcast(n.y))


@ways(op.L2Pool2D)
def _root_mean_square(n: op.L2Pool2D) -> Ways:
    if floats(n) and n.fused_activation_function is Act.NONE:
        yield op.Sqrt(op.AveragePool2D(op.Mul(n.x, n.x), **n.options))


@ways(op.ResizeNearestNeighbor)
def _nearest(n: op.ResizeNearestNeighbor) -> Ways:
    """A Gather for each axis. Columns go first, while there are few rows to pick them from."""
    x = n.x
    for axis in (2, 1):
        old, new = shape(n.x)[axis], shape(n)[axis]
        if not (isinstance(old, int) and isinstance(new, int)):
            return
        ends = int(n.align_corners and new > 1)
        # In float32, as the kernel does: a row on the border between two depends on it.
        step = np.float32(old - ends) / np.float32(new - ends)
        places = (np.arange(new, dtype=np.float32) + np.float32(n.half_pixel_centers / 2)) * step
        rows = np.floor(places.astype(np.float64) + 0.5 * n.align_corners).clip(0, old - 1)
        if rows.tolist() != list(range(old)):
            x = op.Gather(x, i32(rows.astype(int)), axis=axis)
    yield x
