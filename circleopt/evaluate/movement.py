"""Kernels for operators that move elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.quantization import stored_zero
from circleopt.analysis.slices import strided_slice_steps
from circleopt.evaluate.engine import kernel
from circleopt.types.dtype import Array


def within(indices: Array, sizes: Any) -> bool:
    return bool(((indices >= 0) & (indices < np.array(sizes, np.int64))).all())


@kernel(op.View)
def _view(n: op.View, x: Array, *_: Array | None) -> Array:
    return x


@kernel(op.Transpose)
def _transpose(n: op.Transpose, x: Array, perm: Array) -> Array | None:
    return x.transpose(perm.tolist()) if perm.dtype == np.int32 else None


@kernel(op.BroadcastTo)
def _broadcast_to(n: op.BroadcastTo, x: Array, shape: Array) -> Array | None:
    target = tuple(shape.reshape(-1).tolist())
    return np.broadcast_to(x, target) if np.broadcast_shapes(x.shape, target) == target else None


@kernel(op.Tile)
def _tile(n: op.Tile, x: Array, multiples: Array) -> Array:
    return np.tile(x, multiples.reshape(-1).tolist())


@kernel(op.ReverseV2)
def _reverse(n: op.ReverseV2, x: Array, axis: Array) -> Array | None:
    axes = axis.reshape(-1) + x.ndim * (axis.reshape(-1) < 0)
    valid = within(axes, x.ndim) and len(set(axes.tolist())) == len(axes)
    return np.flip(x, axes.tolist()) if valid else None


@kernel(op.Slice)
def _slice(n: op.Slice, x: Array, begin: Array, size: Array) -> Any:
    bounds = zip(begin.reshape(-1).tolist(), size.reshape(-1).tolist(), strict=True)
    return x[tuple(slice(start, None if count < 0 else start + count) for start, count in bounds)]


@kernel(op.StridedSlice)
def _strided_slice(n: op.StridedSlice, x: Array, *_: Array) -> Any:
    runs: Any = strided_slice_steps(n)
    if runs is None or any(run and run.start is None for run in runs):
        return None
    # The stop of a run that ends at the first element cannot be written as a number.
    starts = x[tuple(slice(run.start, None, run.stride) for run in runs if run)]
    return starts[tuple(slice(run.length) for run in runs if run)]


@kernel(op.Gather)
def _gather(n: op.Gather, x: Array, indices: Array) -> Any:
    axis = n.axis % x.ndim
    batch = n.batch_dims + indices.ndim * (n.batch_dims < 0)
    if not within(indices, x.shape[axis]) or x.shape[:batch] != indices.shape[:batch]:
        return None
    if not batch:
        return np.take(x, indices, axis)
    return [np.take(x[i], indices[i], axis - batch) for i in np.ndindex(x.shape[:batch])]


@kernel(op.EmbeddingLookup)
def _embedding_lookup(n: op.EmbeddingLookup, indices: Array, table: Array) -> Any:
    return table[indices] if within(indices, len(table)) else None


@kernel(op.GatherNd)
def _gather_nd(n: op.GatherNd, x: Array, indices: Array) -> Any:
    depth = indices.shape[-1]
    if not depth or not within(indices, x.shape[:depth]):
        return None
    return x[tuple(np.moveaxis(indices, -1, 0))]


@kernel(op.Pad, op.PadV2)
def _pad(n: op.Padded, x: Array, paddings: Array, value: Array | None = None) -> Array | None:
    if value is not None and value.size != 1:
        return None
    filler = stored_zero(n) if value is None else value.reshape(())
    return np.pad(x, paddings.reshape(-1, 2), constant_values=filler) if x.ndim else x


@kernel(op.MirrorPad)
def _mirror_pad(n: op.MirrorPad, x: Array, paddings: Array) -> Array | None:
    reflects, rows = n.mode is op.MirrorPadMode.REFLECT, paddings.reshape(-1, 2)
    if not x.ndim or not within(rows.T, np.array(x.shape) + (not reflects)):
        return None
    return np.pad(x, rows, "reflect" if reflects else "symmetric")


@kernel(op.DepthToSpace)
def _depth_to_space(n: op.DepthToSpace, x: Array) -> Array:
    block = n.block_size
    return x.reshape(*x.shape[:3], block, block, x.shape[3] // block**2).swapaxes(2, 3)


@kernel(op.SpaceToDepth)
def _space_to_depth(n: op.SpaceToDepth, x: Array) -> Array:
    (batch, height, width, depth), block = x.shape, n.block_size
    return x.reshape(batch, height // block, block, width // block, block, depth).swapaxes(2, 3)


@kernel(op.SpaceToBatchNd)
def _space_to_batch(n: op.SpaceToBatchNd, x: Array, blocks: Array, margins: Array) -> Array | None:
    if (margins < 0).any() or x.ndim != len(blocks) + 2:
        return None
    x = np.pad(
        x, [(0, 0), *margins.reshape(-1, 2).tolist(), (0, 0)], constant_values=stored_zero(n)
    )
    space = [part for i, block in enumerate(blocks, 1) for part in (x.shape[i] // block, block)]
    x = x.reshape(len(x), *space, x.shape[-1])
    return np.moveaxis(x, range(2, x.ndim - 1, 2), range(len(blocks)))


@kernel(op.BatchToSpaceNd)
def _batch_to_space(n: op.BatchToSpaceNd, x: Array, blocks: Array, crops: Array) -> Any:
    if (crops < 0).any() or x.ndim != len(blocks) + 2:
        return None
    batch, space = len(x) // blocks.prod(), (blocks * x.shape[1:-1]).tolist()
    parts = x.reshape(*blocks, batch, *x.shape[1:])
    whole = np.moveaxis(parts, range(len(blocks)), range(2, parts.ndim - 1, 2))
    rows = zip(space, crops.reshape(-1, 2).tolist(), strict=True)
    kept = [slice(before, size - after) for size, (before, after) in rows]
    return whole.reshape(batch, *space, x.shape[-1])[:, *kept]


@kernel(op.DynamicUpdateSlice)
def _update(n: op.DynamicUpdateSlice, x: Array, update: Array, start: Array) -> Array | None:
    if not x.ndim == update.ndim == start.size or not within(np.array(update.shape) - 1, x.shape):
        return None
    begin = np.clip(start, 0, np.subtract(x.shape, update.shape))
    result = x.copy()
    result[tuple(map(slice, begin, begin + update.shape))] = update
    return result


@kernel(op.Concatenation)
def _concatenation(n: op.Concatenation, *xs: Array) -> Array:
    return np.concatenate(xs, n.axis) if xs[0].ndim else np.stack(xs)


@kernel(op.Pack)
def _pack(n: op.Pack, *xs: Array) -> Array:
    return np.stack(xs, n.axis)


@kernel(op.Unpack)
def _unpack(n: op.Unpack, x: Array) -> list[Array]:
    return np.split(x, n.num, n.axis)


@kernel(op.Split)
def _split(n: op.Split, axis: Array, x: Array) -> list[Array]:
    return np.split(x, n.num_splits, axis.item())


@kernel(op.SplitV)
def _split_v(n: op.SplitV, x: Array, sizes: Array, axis: Array) -> list[Array]:
    sizes = np.where(sizes < 0, x.shape[axis.item()] - 1 - sizes.sum(), sizes)
    return np.split(x, sizes.cumsum()[:-1], axis.item())
