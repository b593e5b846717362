"""Kernels for convolutions, products, pools, normalizations and reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.windows import Window
from circleopt.evaluate.engine import kernel
from circleopt.evaluate.movement import within
from circleopt.types.dtype import Array


def _biased(result: Array, bias: Array | None) -> Array:
    return result if bias is None else result + bias.reshape(-1)


def _taps(n: Any, x: Array, window: tuple[int, ...], filler: float = 0) -> Iterator[Array]:
    """For each place in the window, row by row, the pixels that it meets."""
    dilations = getattr(n, "dilation_h_factor", 1), getattr(n, "dilation_w_factor", 1)
    margins, runs, same = [], [], n.padding is op.Padding.SAME
    for axis, stride in enumerate((n.stride_h, n.stride_w)):
        span = (n.type.shape[axis + 1] - 1) * stride + 1
        extent = (window[axis] - 1) * dilations[axis] + 1
        margins.append(Window(extent, stride).same_margins(x.shape[axis + 1]) if same else (0, 0))
        starts = range(0, window[axis] * dilations[axis], dilations[axis])
        runs.append([slice(start, start + span, stride) for start in starts])
    padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=filler)
    return (padded[:, rows, columns] for rows in runs[0] for columns in runs[1])


@kernel(op.Conv2D)
def _conv(n: op.Conv2D, x: Array, filter: Array, bias: Array | None) -> Array:
    channels, height, width, depth = filter.shape
    groups = x.shape[3] // depth
    weights = filter.reshape(groups, channels // groups, -1, depth).transpose(2, 0, 3, 1)
    products = (
        pixels.reshape(-1, groups, depth).swapaxes(0, 1) @ matrices
        for pixels, matrices in zip(_taps(n, x, (height, width)), weights, strict=True)
    )
    return _biased(reduce(np.add, products).swapaxes(0, 1).reshape(-1, channels), bias)


@kernel(op.DepthwiseConv2D)
def _depthwise_conv(n: op.DepthwiseConv2D, x: Array, filter: Array, bias: Array | None) -> Array:
    channels = filter.shape[3]
    taps = _taps(n, x.repeat(channels // x.shape[3], axis=3), filter.shape[1:3])
    return _biased(reduce(np.add, map(np.multiply, taps, filter.reshape(-1, channels))), bias)


@kernel(op.MaxPool2D)
def _max_pool(n: op.MaxPool2D, x: Array) -> Array:
    return reduce(np.maximum, _taps(n, x, (n.filter_height, n.filter_width), -np.inf))


@kernel(op.AveragePool2D)
def _average_pool(n: op.AveragePool2D, x: Array) -> Any:
    total, count = (
        reduce(np.add, _taps(n, image, (n.filter_height, n.filter_width)))
        for image in (x, np.ones_like(x[:1, :, :, :1]))
    )
    return total / count


@kernel(op.FullyConnected)
def _dense(n: op.FullyConnected, x: Array, weights: Array, bias: Array | None) -> Array | None:
    if n.weights_format:
        return None
    return _biased(x.reshape(-1, weights.shape[1]) @ weights.T, bias)


@kernel(op.BatchMatMul)
def _batch_matmul(n: op.BatchMatMul, x: Array, y: Array) -> Any:
    return (x.mT if n.adj_x else x) @ (y.mT if n.adj_y else y)


@kernel(op.Softmax, op.LogSoftmax)
def _softmax(n: op.Softmax | op.LogSoftmax, x: Array) -> Any:
    shifted = (x - x.max(axis=-1, keepdims=True)) * getattr(n, "beta", 1)
    total = np.exp(shifted).sum(axis=-1, keepdims=True)
    return np.exp(shifted) / total if isinstance(n, op.Softmax) else shifted - np.log(total)


@kernel(op.L2Normalization)
def _l2_normalization(n: op.L2Normalization, x: Array) -> Any:
    return x / np.maximum(np.sqrt(np.square(x).sum(axis=-1, keepdims=True)), 1e-6)


@kernel(op.RmsNorm)
def _rms_norm(n: op.RmsNorm, x: Array, gamma: Array) -> Any:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + n.epsilon) * gamma


_REDUCTIONS: dict[type, Callable[..., Any]] = {
    op.Sum: np.sum, op.ReduceProd: np.prod, op.ReduceMax: np.max, op.ReduceMin: np.min,
    op.ReduceAll: np.all, op.ReduceAny: np.any, op.Mean: np.sum,
}  # fmt: skip


@kernel(op.Reduce)
def _reduce(n: op.Reduce, x: Array, axes: Array) -> Any:
    if x.size == 0:
        return None
    reduced = tuple({axis % x.ndim for axis in axes.reshape(-1).tolist()} if x.ndim else ())
    result = _REDUCTIONS[type(n)](x, axis=reduced)
    if not isinstance(n, op.Mean):
        return result
    count = x.size // result.size
    return result / count if x.dtype.kind == "f" else (result - np.fmod(result, count)) // count


@kernel(op.ArgMax, op.ArgMin)
def _arg_extreme(n: op.ArgMax | op.ArgMin, x: Array, axis: Array) -> Any:
    if x.size == 0 or np.isnan(x).any():
        return None
    return x.argmax(axis.item()) if isinstance(n, op.ArgMax) else x.argmin(axis.item())


@kernel(op.Cumsum)
def _cumsum(n: op.Cumsum, x: Array, axis: Array) -> Array | None:
    if axis.size != 1 or not within(axis + x.ndim, 2 * x.ndim):
        return None
    direction = slice(None, None, -1 if n.reverse else 1)
    sums = np.moveaxis(x, axis.item(), 0)[direction].cumsum(axis=0, dtype=x.dtype)
    if n.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[direction], 0, axis.item())
