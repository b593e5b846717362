"""Transposes that no order removes, but that are another operator or an order of channels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import inverse
from circleopt.analysis.quantization import reinterprets
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, Reshape, Transpose
from circleopt.passes.layout.channels import (
    Weight,
    channels,
    reorder,
    weights_after,
    weights_before,
    weights_reading,
)
from circleopt.passes.layout.network import transparent
from circleopt.passes.layout.transpose_chains import chains_to
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass
from circleopt.rewriting.replace import try_replace
from circleopt.types import Dim, dim

_MAX_CHANNELS = 1 << 22


def wide_axes(n: Transpose) -> tuple[list[Dim], list[int]] | None:
    """A Transpose's operand shape and perm, without the axes of size 1."""
    perm, shape = transparent(n), n.x.type.shape or ()
    if perm is None or 0 in shape:
        return None
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    return [shape[axis] for axis in wide], [wide.index(axis) for axis in perm if axis in wide]


def row_order(n: Transpose, length: Dim) -> list[int] | None:
    """Where each element of a row of this length comes from, if no element leaves its row."""
    if not isinstance(length, int) or length > _MAX_CHANNELS or not (found := wide_axes(n)):
        return None
    shape, perm = found
    first = next((axis for axis, source in enumerate(perm) if axis != source), len(perm))
    moved = dim.mul(*shape[first:])
    if first == len(perm) or not isinstance(moved, int) or length % moved:
        return None
    order = [0, *(axis - first + 1 for axis in perm[first:])]
    return _reordered([length // moved, *shape[first:]], order)


def _reordered(sizes: Sequence[Dim], perm: Sequence[int]) -> list[int]:
    shape = [size for size in sizes if isinstance(size, int)]
    order: list[int] = np.arange(prod(shape)).reshape(shape).transpose(perm).ravel().tolist()
    return order


def sole_reshape(n: Node) -> Reshape | None:
    """The Reshape that alone reads `n`."""
    if len(n.uses) != 1:
        return None
    [(user, index)] = n.uses
    return user if isinstance(user, Reshape) and index == 0 and not reinterprets(user) else None


@local_pass(Transpose)
def fold_transpose_into_weights(n: Transpose, context: Context) -> bool:
    """Fold a flatten order or a channel shuffle into the weights before or after it."""
    before, after = n.x, sole_reshape(n)
    if isinstance(before, op.View) and len(before.uses) == 1 and not reinterprets(before):
        order = row_order(n, channels(before.x))
        if order and (weights := weights_before(before.x, before)):
            return replace_and_reorder(_skipping(n, after), weights, order, context)
    if after and (order := row_order(n, channels(after))) and (weights := weights_after(after)):
        return replace_and_reorder(_skipping(n, after), weights, inverse(order), context)
    match n.users:
        case [op.FullyConnected(keep_num_dims=False) as product] if len(n.uses) == 1:
            order = row_order(n, channels(product.weights)) if product.x is n else None
            if order and (weights := weights_reading(product)):
                return replace_and_reorder(_skipping(n, None), weights, inverse(order), context)
    return False


def _skipping(n: Transpose, after: Reshape | None) -> tuple[Node, Node | None]:
    """The node to replace, and a Reshape for it that leaves out the Transpose."""
    return (after, after.with_fields(x=n.x)) if after else (n, reshape(n.x, n.type.shape))


def replace_and_reorder(
    pair: tuple[Node, Node | None], weights: list[Weight], order: Sequence[int], context: Context
) -> bool:
    old, new = pair
    if new is None or not try_replace(old, new, context):
        return False
    reorder(weights, order)
    return True


@local_pass(Transpose)
def fuse_pixel_shuffle(n: Transpose, context: Context) -> bool:
    """Turn a pixel shuffle or its inverse into DepthToSpace or SpaceToDepth, reordering filters."""
    if (after := sole_reshape(n)) is None:
        return False
    if (found := wide_axes(n)) and _fuse_blocks(n.x, after, *found, context):
        return True
    # Google's converter keeps to rank 4, and so spells a shuffle with two Transposes.
    return any(
        _fuse_blocks(x, after, list(shape), perm, context) for x, shape, perm in chains_to(n)
    )


def _fuse_blocks(
    before: Node, after: Reshape, shape: list[Dim], perm: Sequence[int], context: Context
) -> bool:
    if not isinstance(before, Reshape) or len(before.uses) > 1 or reinterprets(before):
        return False
    source = before.x
    if (source.type.rank, after.type.rank) != (4, 4):
        return False
    if pattern := _pixel_shuffle(source, after, shape, perm):
        block, order = pattern
        weights = [] if order == sorted(order) else weights_before(source, before)
        new: Node = op.DepthToSpace(source, block_size=block)
    elif pattern := _pixel_shuffle(after, source, [shape[a] for a in perm], inverse(perm)):
        block, order = pattern
        weights = [] if order == sorted(order) else weights_after(after)
        new = op.SpaceToDepth(source, block_size=block)
    else:
        return False
    return weights is not None and replace_and_reorder((after, new), weights, order, context)


def _pixel_shuffle(
    deep: Node, wide: Node, shape: list[Dim], perm: Sequence[int]
) -> tuple[int, list[int]] | None:
    """The block size and channel order with which DepthToSpace takes `deep` to `wide`.

    `shape` is `deep` with its axes split, and `perm` takes that to the order of `wide`.
    """
    batch, height, width, depth = deep.type.shape or ()
    column = next((axis for axis, source in enumerate(perm) if axis != source), len(perm))
    if width is None or shape[column : column + 1] != [width] or perm[column + 1] != column:
        return None
    block, inner = shape[perm[column]], shape[column + 1 :]
    if not isinstance(block, int) or not isinstance(depth, int) or dim.mul(*inner) != depth:
        return None
    spread = (batch, dim.mul(height, block), dim.mul(width, block), depth // block**2)
    if depth % block**2 or depth > _MAX_CHANNELS or None in spread or wide.type.shape != spread:
        return None
    return block, _reordered(inner, [axis - column - 1 for axis in perm if axis > column])
