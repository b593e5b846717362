"""What calibration learns of a tensor. Each observer takes one value at a time, and stays small."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circleopt import nodes as op
from circleopt.analysis.windows import windows_of
from circleopt.module import Module
from circleopt.nodes import Node, Padding
from circleopt.quantization.layers import row_length
from circleopt.types.dtype import Array

_DROPPED_BITS = 19  # of a float32; the rest name one of 8192 bins, each 3% to 6% wide
_BIN_COUNT = 1 << 32 - _DROPPED_BITS
_MOST_PATCHES = 512  # from one sample
_WIDEST_BLOCK = 640


class Observer(Protocol):
    @property
    def tensor(self) -> Node: ...

    def add(self, values: Array) -> None: ...


Observe: TypeAlias = Callable[[Module, Sequence[Observer]], None]
"""Runs a module on the calibration samples, and shows each observer its tensor's values."""


class Channels:
    """The extremes and the power along the last axis, whose size must not change."""

    def __init__(self, tensor: Node, floor: float) -> None:
        self.tensor, self.rows, self._floor = tensor, 0, floor
        self.low = self.high = self.squares = np.zeros(1)

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, values.shape[-1])
        self.low = np.minimum(self.low, rows.min(axis=0).clip(self._floor))
        self.high = np.maximum(self.high, rows.max(axis=0))
        self.squares = self.squares + np.einsum("rc,rc->c", rows, rows)
        self.rows += len(rows)

    @property
    def is_usable(self) -> bool:
        return self.rows > 0 and bool(np.isfinite(self.squares).all())


class Histogram:
    """Counts values by their leading bits, so it needs no range in advance.

    Those below their channel's floor count as that.
    """

    def __init__(self, tensor: Node, floors: Array | None = None) -> None:
        self.tensor, self._floors = tensor, floors
        self.low, self.high = math.inf, -math.inf
        self.lowest_peak = math.inf
        """For the operand of a Softmax, the least of its rows' largest values."""
        self.is_masked = False
        self._counts = np.zeros(_BIN_COUNT, np.int64)

    def expect_mask(self, value: float) -> None:
        self.low, self.is_masked = min(self.low, value), True

    def add(self, values: Array) -> None:
        if self._floors is not None:
            values = np.maximum(values, self._floors, dtype=np.float32)
        self.low = float(np.minimum(self.low, values.min()))
        self.high = float(np.maximum(self.high, values.max()))
        bins = values.reshape(-1).view(np.uint32) >> _DROPPED_BITS
        self._counts += np.bincount(bins, minlength=_BIN_COUNT)
        if any(isinstance(user, op.Softmax) for user in self.tensor.users):
            self.lowest_peak = min(self.lowest_peak, float(values.max(axis=-1).min()))

    @property
    def count(self) -> int:
        return int(self._counts.sum())

    def bins(self) -> tuple[Array, Array]:
        """The middle of each bin that holds a finite value, and its count."""
        used = np.flatnonzero(self._counts).astype(np.uint32)
        middles = (used << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32)
        finite = np.isfinite(middles)
        return middles[finite].astype(float), self._counts[used][finite]


class Patches:
    """The mean and covariance of the vectors that a layer multiplies its rows of weights by.

    Both come in blocks: one for each group of a convolution, and several for a long row.
    """

    def __init__(self, layer: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected) -> None:
        self.tensor, self.count = layer.x, 0
        self._layer, self._length = layer, row_length(layer)
        self._width = max(w for w in range(1, _WIDEST_BLOCK + 1) if self._length % w == 0)
        self._random = np.random.default_rng(0)
        self._origin = self._sums = self._products = np.zeros(1, np.float32)

    def add(self, values: Array) -> None:
        patches = self._some_patches(values)
        blocks = patches.reshape(len(patches), -1, self._width).swapaxes(0, 1)
        if not self.count:  # sums of squares about a near mean do not cancel
            self._origin = blocks.mean(axis=1, keepdims=True)
        blocks = np.ascontiguousarray(blocks - self._origin)
        self._sums = self._sums + blocks.sum(axis=1, keepdims=True)
        self._products = self._products + blocks.swapaxes(1, 2) @ blocks
        self.count += len(patches)

    @property
    def is_usable(self) -> bool:
        return self.count > 0 and bool(np.isfinite(self._products).all())

    @property
    def mean(self) -> Array:
        """[groups, row length]"""
        mean: Array = self._origin + self._sums / self.count
        return mean.reshape(-1, self._length)

    @property
    def covariance(self) -> Array:
        """[groups, blocks, width, width]"""
        offset = self._sums / self.count
        blocks: Array = self._products / self.count - offset.swapaxes(1, 2) * offset
        return blocks.reshape(-1, self._length // self._width, self._width, self._width)

    def _some_patches(self, x: Array) -> Array:
        """[patches, groups, row length]"""
        n = self._layer
        if isinstance(n, op.FullyConnected):
            rows = x.reshape(-1, 1, self._length)
            return rows[self._chosen(rows.shape[:1])]
        down, across = windows_of(n) or []
        if n.padding is Padding.SAME:
            margins = down.same_margins(x.shape[1]), across.same_margins(x.shape[2])
            x = np.pad(x, [(0, 0), *margins, (0, 0)])
        windows = sliding_window_view(x, (down.extent, across.extent), (1, 2))
        windows = windows[:, :: down.stride, :: across.stride]
        taps = windows[self._chosen(windows.shape[:3])]
        taps = taps[..., :: n.dilation_h_factor, :: n.dilation_w_factor]
        area = taps.shape[2] * taps.shape[3]
        grouped = taps.reshape(len(taps), -1, self._length // area, area)
        return grouped.swapaxes(2, 3).reshape(len(taps), -1, self._length)

    def _chosen(self, shape: tuple[int, ...]) -> tuple[Array, ...]:
        count = math.prod(shape)
        places = self._random.choice(count, min(count, _MOST_PATCHES), replace=False)
        return np.unravel_index(places, shape)
