"""Quantized weights and biases, as the constants that kernels expect."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from circleopt.nodes import Const, Encoded, Node
from circleopt.quantization.layers import (
    Layer,
    Lookup,
    as_matrix,
    from_matrix,
    row_axis,
    row_count,
    weights_of,
)
from circleopt.quantization.rounding import BLOCK_SIZE, Rounded, rounded
from circleopt.quantization.statistics import Patches
from circleopt.types import Blob, DType, Quantization, StoredTensor, Type
from circleopt.types.dtype import Array

_LARGEST_BIAS = 2.0**30  # leaves the accumulator room for the products


class Weights:
    """Rounds each buffer once, so that layers which shared it still do."""

    def __init__(self, patches: Mapping[Node, Patches]) -> None:
        self._patches = patches
        self._rounded: dict[object, Rounded] = {}
        self._stored: dict[object, tuple[Blob, Type]] = {}

    def halves(self, weights: Const) -> Const:
        type = weights.type.with_dtype(DType.FLOAT16)
        if weights.data not in self._stored:
            self._stored[weights.data] = Const.computed(type, lambda: weights.array).data, type
        return Const(self._stored[weights.data][0], type=type, name=weights.name)

    def integers(self, n: Layer | Lookup, dtype: DType) -> Node:
        if (key := _key(n, dtype)) not in self._stored:
            self._stored[key] = _packed(n, dtype, self._round(n, dtype))
        return _constant(*self._stored[key])

    def corrected_bias(self, n: Layer, dtype: DType) -> Const | None:
        """The bias, less the error that rounding the weights to `dtype` leaves on average."""
        if n not in self._patches:
            return None
        means = self._patches[n].mean
        error = as_matrix(n) - self._round(n, dtype).values
        lost = error.reshape(len(means), -1, error.shape[1]) @ means[..., None]
        return Const((_bias(n) + lost.reshape(-1)).astype(np.float32))

    def for_integers(self, n: Layer, x: Type) -> tuple[Node, Const]:
        """The weights and bias of an integer kernel whose operand has this type."""
        assert x.quantization is not None
        weights, (integers, scales) = self.integers(n, DType.INT8), self._round(n, DType.INT8)
        corrected = self.corrected_bias(n, DType.INT8)
        bias = (corrected.array if corrected else _bias(n)).astype(float)
        bias /= x.quantization.scales[0]
        # A channel of tiny weights needs a coarser scale, or its bias would overflow.
        coarser = np.maximum(scales, np.abs(bias)[:, None] / _LARGEST_BIAS).astype(np.float32)
        if (coarser > scales).any():
            integers, scales = np.rint(integers * scales / coarser), coarser
            weights = _constant(*_packed(n, DType.INT8, Rounded(integers, scales)))
        steps = scales[:, 0].astype(float)
        dtype = DType.INT32 if x.dtype is DType.INT8 else DType.INT64
        type = Type(dtype, None, Quantization((steps * x.quantization.scales[0]).tolist()))
        return weights, Const(np.rint(bias / steps), type=type)

    def _round(self, n: Layer | Lookup, dtype: DType) -> Rounded:
        if (key := _key(n, dtype)) not in self._rounded:
            self._rounded[key] = rounded(as_matrix(n), dtype, self._patches.get(n))
        return self._rounded[key]


def _key(n: Layer | Lookup, dtype: DType) -> object:
    return weights_of(n).data, weights_of(n).shape, row_axis(n), dtype


def _bias(n: Layer) -> Array:
    values = n.bias.array.reshape(-1) if isinstance(n.bias, Const) else 0.0
    return np.broadcast_to(values, row_count(n))


def _constant(data: Blob, type: Type) -> Node:
    return (Const if type.dtype is DType.INT8 else Encoded)(data=data, type=type)


def _packed(n: Layer | Lookup, dtype: DType, weights: Rounded) -> tuple[Blob, Type]:
    values = from_matrix(n, weights.integers)
    if dtype is DType.INT8:
        quantization = Quantization(weights.scales[:, 0].tolist(), axis=row_axis(n))
    else:
        halves = Const(weights.scales.astype(np.float16))
        scales = StoredTensor("", halves.type, halves.data, {})
        blocks = {"scales": scales, "zero_points": None, "block_size": BLOCK_SIZE}
        quantization = Quantization([], details={"table": "BlockwiseQuantization", **blocks})
    return Blob(dtype.pack(values)), Type(dtype, values.shape, quantization)
