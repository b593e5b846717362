"""Kernels for operators that measure, build, scatter and search arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.evaluate.engine import kernel
from circleopt.evaluate.movement import within
from circleopt.types.dtype import Array


@kernel(op.Shape)
def _shape(n: op.Shape, x: Array) -> Any:
    return x.shape


@kernel(op.Rank)
def _rank(n: op.Rank, x: Array) -> int:
    return x.ndim


@kernel(op.BroadcastArgs)
def _broadcast_args(n: op.BroadcastArgs, x: Array, y: Array) -> Any:
    try:
        return np.broadcast_shapes(tuple(x.tolist()), tuple(y.tolist()))
    except ValueError:
        return None


@kernel(op.Fill)
def _fill(n: op.Fill, shape: Array, value: Array) -> Array | None:
    return np.broadcast_to(value, shape.reshape(-1).tolist()) if value.ndim == 0 else None


@kernel(op.Range)
def _range(n: op.Range, start: Array, limit: Array, delta: Array) -> Array | None:
    shape = n.type.static_shape
    if shape is None or (limit.item() - start.item()) * delta.item() < 0:
        return None
    steps = np.full(shape, delta.item(), start.dtype)
    steps[:1] = start
    return steps.cumsum(dtype=start.dtype)  # the kernel adds up its rounding errors too


@kernel(op.OneHot)
def _one_hot(n: op.OneHot, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    hot = np.moveaxis(indices[..., None] == np.arange(depth.item()), -1, n.axis)
    return np.where(hot, on.reshape(()), off.reshape(()))


@kernel(op.Where)
def _where(n: op.Where, condition: Array) -> Array:
    return np.argwhere(condition)


@kernel(op.ScatterNd)
def _scatter_nd(n: op.ScatterNd, indices: Array, updates: Array, shape: Array) -> Array | None:
    result = np.zeros(shape.tolist(), updates.dtype)
    depth = indices.shape[-1] if indices.ndim else 0
    if not 0 < depth <= result.ndim or updates.shape != indices.shape[:-1] + result.shape[depth:]:
        return None
    if not within(indices, result.shape[:depth]):
        return None
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates)
    return result


@kernel(op.SparseToDense)
def _sparse_to_dense(
    n: op.SparseToDense, indices: Array, shape: Array, values: Array, default: Array
) -> Array | None:
    result = np.full(shape.tolist(), default.item(), values.dtype)
    if indices.size == 0:
        return result
    places = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    if places.shape[1] != result.ndim or values.shape not in ((), places.shape[:1]):
        return None
    if not within(places, result.shape):
        return None
    result[tuple(places.T)] = values
    return result


@kernel(op.MatrixDiag)
def _matrix_diag(n: op.MatrixDiag, x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0)


@kernel(op.TopKV2)
def _top_k(n: op.TopKV2, x: Array, k: Array) -> list[Array] | None:
    if not x.ndim or k.item() > x.shape[-1] or np.isnan(x).any():
        return None
    # Of equal values the first wins, so sort the mirrored rows and mirror the answer.
    rising = np.argsort(x[..., ::-1], axis=-1, stable=True)
    indices = x.shape[-1] - 1 - rising[..., ::-1][..., : k.item()]
    return [np.take_along_axis(x, indices, -1), indices]


def densified(sparse: op.Encoded) -> Array | None:
    """All the elements of a sparse constant; None for any other kind, or a malformed one."""
    sparsity, shape = sparse.extras.get("sparsity"), sparse.type.static_shape
    if sparsity is None or shape is None or sparse.data is None or sparse.type.dtype.bits < 8:
        return None
    try:
        places = _stored_places(sparsity, shape)
        values = np.frombuffer(sparse.data.view(), sparse.type.dtype.numpy, len(places))
    except (KeyError, IndexError, ValueError, ZeroDivisionError):
        return None
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    return dense.reshape(shape)


def _stored_places(sparsity: Any, shape: tuple[int, ...]) -> Any:
    """The flat index of each stored value. Axes past the rank lie within blocks."""
    order, levels = list(sparsity["traversal_order"]), sparsity["dim_metadata"]
    blocked = list(sparsity.get("block_map") or ())
    blocks = [levels[order.index(len(shape) + i)]["dense_size"] for i in range(len(blocked))]
    coordinates: dict[int, Array] = {}
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if level.get("format"):
            segments, indices = (
                np.array(list(level[key]["values"]), np.int64)
                for key in ("array_segments", "array_indices")
            )
            children, indices = np.diff(segments[: count + 1]), indices[: segments[count]]
            if children.sum() != len(indices):
                raise ValueError("the segments do not cover the indices")
        else:
            children = level["dense_size"]
            if count * children > math.prod(shape):
                raise ValueError("there are more values than elements")
            indices = np.tile(np.arange(children), count)
        coordinates = {key: np.repeat(found, children) for key, found in coordinates.items()}
        coordinates[axis], count = indices, len(indices)
    for i, (axis, block) in enumerate(zip(blocked, blocks, strict=True)):
        coordinates[axis] = coordinates[axis] * block + coordinates[len(shape) + i]
    return np.ravel_multi_index([coordinates[axis] for axis in range(len(shape))], shape)
