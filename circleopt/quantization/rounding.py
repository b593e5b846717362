"""Rounding a matrix of weights to integers, with symmetric scales."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circleopt.quantization.statistics import Patches
from circleopt.types import DType
from circleopt.types.dtype import Array

BLOCK_SIZE = 32
"""How many int4 weights share a scale: the fewest that XNNPACK allows."""

_LIMITS = {DType.INT8: (-127, 127), DType.INT4: (-8, 7)}
_CLIPPINGS = {DType.INT8: (1, 0.98, 0.95), DType.INT4: (1, 1.05, 0.96, 0.92, 0.88, 0.84)}
_SMALLEST_SCALE = {DType.INT8: 1e-12, DType.INT4: 2.0**-23}  # XNNPACK refuses a scale of zero
_CHUNK_ELEMENTS = 1 << 16
_DAMPING = 0.01


class Rounded(NamedTuple):
    integers: Array
    """[rows, length]"""
    scales: Array
    """[rows, 1] for int8, and [rows, blocks] for int4."""

    @property
    def values(self) -> Array:
        blocks = self.integers.reshape(*self.scales.shape, -1)
        values: Array = blocks * self.scales[..., None]
        return values.reshape(self.integers.shape)


def rounded(matrix: Array, dtype: DType, patches: Patches | None = None) -> Rounded:
    """With `patches`, it is the error of the layer's result that is kept small."""
    blocks = matrix.reshape(-1, BLOCK_SIZE if dtype is DType.INT4 else matrix.shape[1])
    scales, integers = np.empty((len(blocks), 1), np.float32), np.empty(blocks.shape, np.int8)
    step = _CHUNK_ELEMENTS // blocks.shape[1] + 1
    for start in range(0, len(blocks), step):
        part = slice(start, start + step)
        scales[part] = _best_scales(blocks[part], dtype)
        integers[part] = _nearest(blocks[part], scales[part], dtype)
    if patches is not None:
        steps = np.broadcast_to(scales, blocks.shape).reshape(matrix.shape)
        integers = _compensated(matrix, steps, dtype, patches)
    return Rounded(integers.reshape(matrix.shape), scales.reshape(len(matrix), -1))


def _nearest(values: Array, scales: Array, dtype: DType) -> Array:
    nearest: Array = np.rint(values / scales).clip(*_LIMITS[dtype])
    return nearest


def _best_scales(blocks: Array, dtype: DType) -> Array:
    """For each row, the scale with the least squared error, which may clip its extremes."""
    lowest, highest = _LIMITS[dtype]
    covering = np.maximum(blocks.min(axis=1) / lowest, blocks.max(axis=1) / highest)
    tried = np.maximum(np.outer(_CLIPPINGS[dtype], covering), _SMALLEST_SCALE[dtype])
    tried = tried.astype(np.float16 if dtype is DType.INT4 else np.float32).astype(np.float32)
    errors = []
    for scales in tried[..., None]:
        error = _nearest(blocks, scales, dtype) * scales - blocks
        errors.append(np.einsum("rc,rc->r", error, error))
    return np.take_along_axis(tried, np.argmin(errors, axis=0, keepdims=True), axis=0).T


def _compensated(matrix: Array, steps: Array, dtype: DType, patches: Patches) -> Array:
    """GPTQ: round column by column, and let correlated later ones make up for each error."""
    covariance = patches.covariance
    groups, blocks, width, _ = covariance.shape
    # The strongest inputs go first, while many columns are left to make up for them.
    order = np.argsort(-np.einsum("gbii->gbi", covariance), kind="stable")[..., None]
    covariance = np.take_along_axis(covariance, order, axis=2)
    feedback = _feedback(
        np.take_along_axis(covariance, order.swapaxes(2, 3), axis=3), patches.count
    )
    weights, steps = (
        np.take_along_axis(np.moveaxis(each.reshape(groups, -1, blocks, width), 1, 3), order, 2)
        for each in (matrix, steps)
    )
    integers, errors = np.empty(weights.shape, np.int8), np.empty(weights.shape, np.float32)
    for i in range(width):
        column = np.s_[:, :, i : i + 1]
        wanted = weights[column] + feedback[column][..., :i] @ errors[:, :, :i]
        integers[column] = _nearest(wanted, steps[column], dtype)
        errors[column] = weights[column] - integers[column] * steps[column]
    return np.moveaxis(np.take_along_axis(integers, order.argsort(axis=2), axis=2), 3, 1)


def _feedback(covariance: Array, count: int) -> Array:
    """At [i, j], the share of column j's error that a later column i takes on."""
    width = covariance.shape[-1]
    variances = np.einsum("gbii->gbi", covariance).clip(0).astype(float)
    floor = _DAMPING * variances.mean(axis=-1, keepdims=True) + 1e-20
    # Few samples show correlations that are not there, so the diagonal counts for more.
    damped = covariance + np.eye(width) * (variances * width / count + floor)[..., None]
    upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
    shares = upper / np.einsum("gbii->gbi", upper)[..., None, :]
    return np.ascontiguousarray(shares.swapaxes(2, 3), np.float32)
