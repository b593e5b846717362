"""The operators whose weights can be quantized, with those weights seen as a matrix."""

from __future__ import annotations

from typing import TypeAlias, TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.nodes import Const, Node
from circleopt.types import DType
from circleopt.types.dtype import Array

Layer: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.FullyConnected
Lookup: TypeAlias = op.Gather | op.EmbeddingLookup

_SMALLEST_TABLE = 1024  # elements; a smaller one may hold sizes or anchors


def is_float(n: Node | None) -> TypeGuard[Node]:
    return n is not None and n.type.dtype is DType.FLOAT32


def is_float_constant(n: Node | None) -> TypeGuard[Const]:
    return isinstance(n, Const) and is_float(n)


def is_layer(n: Node) -> TypeGuard[Layer]:
    """Whether it is a convolution or product of floats, whose weights and bias are constants."""
    if not isinstance(n, Layer) or not is_float(n.x) or not is_float(n):
        return False
    if isinstance(n, op.FullyConnected) and n.weights_format:
        return False
    return all(_is_trained(x) for x in (n.operands[1], n.bias) if x)


def is_lookup(n: Node) -> TypeGuard[Lookup]:
    """Whether it picks rows of an embedding table."""
    if isinstance(n, op.Gather) and not n.batch_dims and named_axis(n) == 0:
        table = n.x
    elif isinstance(n, op.EmbeddingLookup):
        table = n.table
    else:
        return False
    return (
        table.type.rank == 2
        and _is_trained(table)
        and weights_of(n).data.size >= 4 * _SMALLEST_TABLE
    )


def _is_trained(n: Node) -> bool:
    return is_float_constant(n) and n.data.size > 0 and n.derived(largest) < 1e30


def largest(n: Const) -> float:
    """The largest magnitude; NaN if there is one."""
    values = n.array
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def weights_of(n: Layer | Lookup) -> Const:
    weights = n.x if isinstance(n, op.Gather) else n.operands[1]
    assert isinstance(weights, Const)
    return weights


def row_axis(n: Layer | Lookup) -> int:
    """The axis of the weights that has a scale for each index."""
    return 3 if isinstance(n, op.DepthwiseConv2D) else 0


def row_count(n: Layer | Lookup) -> int:
    return weights_of(n).shape[row_axis(n)]


def row_length(n: Layer | Lookup) -> int:
    return weights_of(n).data.size // 4 // row_count(n)


def as_matrix(n: Layer | Lookup) -> Array:
    """The weights, with a row for each output channel or table entry."""
    return np.moveaxis(weights_of(n).array, row_axis(n), 0).reshape(row_count(n), -1)


def from_matrix(n: Layer | Lookup, matrix: Array) -> Array:
    return (matrix.T if row_axis(n) else matrix).reshape(weights_of(n).shape)
