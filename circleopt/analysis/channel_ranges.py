"""Bounds on each channel of an 8-bit tensor, which hold for every input and on every runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import RANGES, activation_of
from circleopt.analysis.quantization import filler, stored_zero
from circleopt.analysis.windows import windows_of
from circleopt.nodes import Const, Node, Padding
from circleopt.types import DType
from circleopt.types.dtype import Array

ACCUMULATOR_LIMIT = 2**31 - 1
_CHUNK = 1 << 15  # weights at a time, so that they stay in the cache
_FLOAT_ERROR = 1e-6  # some kernels scale in float32
_ADD_ERROR = 0.1  # XNNPACK adds with multipliers of 20 bits


class Bounds(NamedTuple):
    """The least and the greatest stored value, by channel or for all at once."""

    low: Array
    high: Array


def is_8_bit(tensor: Node) -> bool:
    scales = tensor.type.quantization
    if tensor.type.dtype not in (DType.INT8, DType.UINT8) or not scales or not scales.per_tensor:
        return False
    return 0 < scales.scales[0] < np.inf


def reads_padding(n: Node) -> bool:
    """Whether a window may hang over the edge, at this input size or any other."""
    if not isinstance(n, op.Conv2D | op.DepthwiseConv2D) or n.padding is Padding.VALID:
        return False
    return any(window.extent > 1 for window in windows_of(n) or ())


def offset_weights(weights: Const) -> Array:
    """The stored weights less their zero point, which is one for all channels."""
    return weights.array.astype(np.int16) - np.int16(stored_zero(weights))


def any_value(tensor: Node) -> Bounds:
    limits = np.iinfo(tensor.type.dtype.numpy)
    return Bounds(np.array(float(limits.min)), np.array(float(limits.max)))


def layer_bounds(
    n: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected, weights: Const, x: Bounds
) -> Bounds:
    """For a layer with 8-bit weights. Bounds by channel in `x` must be those of its weights."""
    low, high = (side - stored_zero(n.x) for side in x)
    if reads_padding(n):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    middle, reach = _weighted(n, weights, (low + high) / 2, (high - low) / 2)
    if isinstance(n.bias, Const):
        middle += n.bias.array
    least, most = middle - reach, middle + reach
    assert weights.type.quantization
    factor = _scale(n.x) * np.array(weights.type.quantization.scales) / _scale(n)
    # Fixed-point kernels round twice: to a multiple of up to twice the factor, then to an integer.
    largest = np.maximum(-least, most)
    error = 0.5 + factor + _FLOAT_ERROR * factor * largest
    # Sums can overflow, all the more where a factor above 1 shifts them left.
    error[(largest >= ACCUMULATOR_LIMIT) | ~((factor >= 0) & (factor < 1))] = np.inf
    return _rounded(n, least * factor - error, most * factor + error)


def _weighted(n: Node, weights: Const, middle: Array, reach: Array) -> tuple[Array, Array]:
    """The middle of each sum and how far it can stray, from the same of its terms. Exact."""
    stored, zero = weights.array, stored_zero(weights)
    if isinstance(n, op.DepthwiseConv2D):
        taps = stored.reshape(-1, stored.shape[-1]).astype(np.float64) - zero
        return taps.sum(0) * middle, np.abs(taps).sum(0) * reach
    middle, reach = (np.broadcast_to(each, stored.shape[1:]).ravel() for each in (middle, reach))
    middles, reaches = np.empty(len(stored)), np.empty(len(stored))
    step = max(1, _CHUNK // max(1, len(middle)))
    for start in range(0, len(stored), step):
        rows = slice(start, start + step)
        taps = stored[rows].reshape(-1, len(middle)).astype(np.float64)
        if zero:
            taps -= zero
        middles[rows], reaches[rows] = taps @ middle, np.abs(taps, out=taps) @ reach
    return middles, reaches


def carried_bounds(n: Node, known: Mapping[Node, Bounds]) -> Bounds | None:
    """For an operator that keeps its operands' channels apart."""
    if isinstance(n, op.Add) and is_8_bit(n.x) and is_8_bit(n.y):
        low, high = (
            sum(
                (known.get(x, any_value(x))[side] - stored_zero(x)) * (_scale(x) / _scale(n))
                for x in (n.x, n.y)
            )
            for side in (0, 1)
        )
        return _rounded(n, np.array(low - 0.5 - _ADD_ERROR), np.array(high + 0.5 + _ADD_ERROR))
    if not isinstance(n, op.Pad | op.PadV2 | op.AveragePool2D | op.MaxPool2D | op.Reshape):
        return None
    if (x := known.get(n.x)) is None or n.x.type.quantization != n.type.quantization:
        return None
    if isinstance(n, op.Pad | op.PadV2):
        value = filler(n)
        return (
            None if value is None else Bounds(np.minimum(x.low, value), np.maximum(x.high, value))
        )
    return _rounded(n, x.low - stored_zero(n), x.high - stored_zero(n))


def _scale(tensor: Node) -> float:
    assert tensor.type.quantization
    return tensor.type.quantization.scales[0]


def _rounded(n: Node, low: Array, high: Array) -> Bounds:
    """The integers between two bounds, in steps from zero, after the fused activation."""
    if (clamp := RANGES.get(activation_of(n))) is None:
        return any_value(n)
    steps, zero, limits = np.array(clamp) / _scale(n), stored_zero(n), any_value(n)
    # A runtime may round a clamp that lies halfway between two steps either way.
    least = (np.ceil(low) + zero).clip(*(np.ceil(steps - 0.501) + zero).clip(*limits))
    most = (np.floor(high) + zero).clip(*(np.floor(steps + 0.501) + zero).clip(*limits))
    return Bounds(least, most)
