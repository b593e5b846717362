"""Rules for operators that rearrange elements."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of, permutation
from circleopt.analysis.constants import ints, values
from circleopt.analysis.shapes import reshape_target
from circleopt.errors import ShapeError
from circleopt.nodes import Node
from circleopt.shape_infer.rules import (
    broadcast,
    same_size,
    shape_of_rank,
    shape_rule,
    single_axis,
    sizes_from,
    unknown_sizes,
)
from circleopt.types import Dim, Shape, Type, dim
from circleopt.types.tensor import shape_text


@shape_rule(op.ReverseV2, op.ReverseSequence, op.DynamicUpdateSlice)
def same(n: op.ReverseV2) -> Type:
    return n.x.type


@shape_rule(op.Reshape)
def reshape(n: op.Reshape) -> Type:
    target, count = reshape_target(n), n.x.type.element_count
    if target is None:
        return n.x.type.with_shape(None)
    sizes = list(target)
    open_axes = [axis for axis, size in enumerate(sizes) if size is None or size == -1]
    known = dim.mul(*(size for axis, size in enumerate(sizes) if axis not in open_axes))
    impossible = sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes)
    if isinstance(count, int) and isinstance(known, int):
        impossible |= count != known and (not open_axes or not known or count % known > 0)
    elif isinstance(count, int) and (fixed := math.prod(s for s in sizes if isinstance(s, int))):
        impossible |= count % fixed != 0
    if impossible:
        raise ShapeError(f"{n.x.type} cannot be reshaped to {shape_text(target)}")
    for axis in open_axes:
        sizes[axis] = dim.div(count, known) if len(open_axes) == 1 else None
    return n.x.type.with_shape(sizes)


@shape_rule(op.Squeeze)
def squeeze(n: op.Squeeze) -> Type:
    shape = n.x.type.shape
    if shape is None or not (n.squeeze_dims or n.x.type.static_shape is not None):
        return n.x.type.with_shape(None)
    axes = {axis_of(axis, len(shape)) for axis in n.squeeze_dims or ()}
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in axes):
        raise ShapeError(f"axes {sorted(axes)} of {n.x.type} are not all of size 1")
    axes = axes or {axis for axis, size in enumerate(shape) if size == 1}
    return n.x.type.with_shape(size for axis, size in enumerate(shape) if axis not in axes)


@shape_rule(op.ExpandDims)
def expand_dims(n: op.ExpandDims) -> Type:
    shape = n.x.type.shape
    if shape is None or (axis := single_axis(n.axis, len(shape) + 1)) is None:
        return unknown_sizes(n.x.type, None if shape is None else len(shape) + 1)
    return n.x.type.with_shape((*shape[:axis], 1, *shape[axis:]))


@shape_rule(op.Transpose)
def transpose(n: op.Transpose) -> Type:
    perm = permutation(n)
    return unknown_sizes(n.x.type, n.x.type.rank) if perm is None else n.x.type.permuted(perm)


@shape_rule(op.BroadcastTo)
def broadcast_to(n: op.BroadcastTo) -> Type:
    shape = sizes_from(n.shape)
    broadcast(n.x.type.shape, shape)
    return n.x.type.with_shape(shape)


def _per_axis(x: Node, operand: Node, width: int) -> list[Shape] | None:
    """For each axis of `x`, its size and its `width` values of `operand`."""
    shape, flat = x.type.shape, values(operand)
    if shape is None or flat is None:
        return None
    if len(flat) != width * len(shape) or any(isinstance(v, int) and v < 0 for v in flat):
        raise ShapeError(f"{list(flat)} is not {width} counts for each axis of {x.type}")
    return [(size, *flat[width * axis : width * (axis + 1)]) for axis, size in enumerate(shape)]


@shape_rule(op.Tile)
def tile(n: op.Tile) -> Type:
    if (rows := _per_axis(n.x, n.multiples, 1)) is None:
        return unknown_sizes(n.x.type, n.x.type.rank)
    return n.x.type.with_shape(dim.mul(*row) for row in rows)


@shape_rule(op.Padded)
def pad(n: op.Padded) -> Type:
    if (rows := _per_axis(n.x, n.paddings, 2)) is None:
        return unknown_sizes(n.x.type, n.x.type.rank)
    return n.x.type.with_shape(dim.add(*row) for row in rows)


def _divided(size: Dim, parts: Dim) -> Dim:
    if isinstance(parts, int) and (parts <= 0 or (isinstance(size, int) and size % parts)):
        raise ShapeError(f"size {size} does not divide into {parts} parts")
    return dim.div(size, parts)


@shape_rule(op.DepthToSpace)
def depth_to_space(n: op.DepthToSpace) -> Type:
    batch, *space, depth = shape_of_rank(n.x, 4)
    block = max(n.block_size, 0)
    return n.x.type.with_shape(
        [batch, *(dim.mul(s, block) for s in space), _divided(depth, block**2)]
    )


@shape_rule(op.SpaceToDepth)
def space_to_depth(n: op.SpaceToDepth) -> Type:
    batch, *space, depth = shape_of_rank(n.x, 4)
    block = n.block_size
    return n.x.type.with_shape(
        [batch, *(_divided(s, block) for s in space), dim.mul(depth, block**2)]
    )


@shape_rule(op.SpaceToBatchNd, op.BatchToSpaceNd)
def batch_and_space(n: op.SpaceToBatchNd | op.BatchToSpaceNd) -> Type:
    to_batch = isinstance(n, op.SpaceToBatchNd)
    margins = values(n.paddings if isinstance(n, op.SpaceToBatchNd) else n.crops)
    shape, blocks = n.x.type.shape, values(n.block_shape)
    if shape is None or blocks is None or margins is None:
        return unknown_sizes(n.x.type, n.x.type.rank)
    if len(margins) != 2 * len(blocks) or len(blocks) >= len(shape):
        raise ShapeError(
            f"blocks {list(blocks)} and margins {list(margins)} do not suit {n.x.type}"
        )
    sizes = list(shape)
    sizes[0] = (dim.mul if to_batch else _divided)(sizes[0], dim.mul(*blocks))
    for axis, block in enumerate(blocks, 1):
        margin = dim.add(*margins[2 * axis - 2 : 2 * axis])
        if to_batch:
            sizes[axis] = _divided(dim.add(sizes[axis], margin), block)
        else:
            sizes[axis] = dim.sub(dim.mul(sizes[axis], block), margin)
    return n.x.type.with_shape(sizes)


def _columns(n: op.Concatenation | op.Pack) -> list[Shape] | None:
    """For each axis, the size that each operand has on it."""
    if not n.xs:
        raise ShapeError("it needs an operand")
    ranks = {x.type.rank for x in n.xs} - {None}
    if len(ranks) > 1:
        raise ShapeError(f"the operands' ranks differ: {[x.type for x in n.xs[:8]]}")
    if not ranks:
        return None
    rank = ranks.pop() or 0
    return list(zip(*(shape_of_rank(x, rank) for x in n.xs), strict=True))


@shape_rule(op.Concatenation)
def concatenation(n: op.Concatenation) -> Type:
    columns = _columns(n)
    if columns is None:
        return n.xs[0].type.with_shape(None)
    if not columns and n.axis == 0:
        return n.xs[0].type.with_shape([len(n.xs)])  # the kernel joins scalars into a vector
    joined = axis_of(n.axis, len(columns))
    return n.xs[0].type.with_shape(
        dim.add(*sizes) if axis == joined else same_size(sizes, f"the sizes on axis {axis}")
        for axis, sizes in enumerate(columns)
    )


@shape_rule(op.Pack)
def pack(n: op.Pack) -> Type:
    columns = _columns(n)
    if columns is None:
        return n.xs[0].type.with_shape(None)
    shape = [same_size(sizes, f"the sizes on axis {axis}") for axis, sizes in enumerate(columns)]
    shape.insert(axis_of(n.axis, len(shape) + 1), len(n.xs))
    return n.xs[0].type.with_shape(shape)


def _part_count(n: op.Unpack | op.Split | op.SplitV) -> int:
    if n.result_count != len(n.results):
        raise ShapeError(f"it has {len(n.results)} outputs, and gives {n.result_count}")
    return n.result_count


@shape_rule(op.Unpack)
def unpack(n: op.Unpack) -> list[Type]:
    if n.x.type.shape is None:
        return [n.x.type] * _part_count(n)
    shape = list(n.x.type.shape)
    same_size([shape.pop(axis_of(n.axis, len(shape))), n.num], "the axis's size and num")
    return [n.x.type.with_shape(shape)] * _part_count(n)


@shape_rule(op.Split, op.SplitV)
def split(n: op.Split | op.SplitV) -> list[Type]:
    shape, count = n.x.type.shape, _part_count(n)
    if shape is None or (axis := single_axis(n.axis, len(shape))) is None:
        return [unknown_sizes(n.x.type, n.x.type.rank)] * count
    sizes: list[Dim] = [None] * count
    if isinstance(n, op.Split):
        sizes = [_divided(shape[axis], count)] * count
    elif (given := ints(n.sizes)) is not None:
        rest = dim.sub(shape[axis], sum(size for size in given if size != -1))
        adds_up = not isinstance(rest, int) or (rest >= 0 if -1 in given else rest == 0)
        if not adds_up or len(given) != count or given.count(-1) > 1 or min(given, default=0) < -1:
            raise ShapeError(f"{list(given)} does not split size {shape[axis]} in {count}")
        sizes = [rest if size == -1 else size for size in given]
    return [n.x.type.with_shape((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
