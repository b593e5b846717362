"""The table of kernels, and what is checked around each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import CLAMPS, RANGES, activation_of
from circleopt.analysis.quantization import reinterprets
from circleopt.errors import ShapeError
from circleopt.nodes import Act, Const, Node
from circleopt.nodes.dispatch import Table
from circleopt.shape_infer import inferred_types, typed
from circleopt.types import DType, Type
from circleopt.types.dtype import Array

kernel: Table[Callable[..., Any]] = Table()
"""A kernel takes a typed node whose operands are constants, and then their arrays.

It returns the result, a list of them for a Multiple, or None where the runtime's kernel would
fail or has no defined answer. The result is given its dtype, shape and activation afterwards.
"""

_COMPUTED_IN = frozenset((DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL))
_COPY_ONLY = (op.Movement, op.Fill, op.EmbeddingLookup)


def evaluate(node: Node, operands: Sequence[Array | None]) -> tuple[Array, ...] | None:
    """A node's results, given the stored values of its operands; None if they are not certain."""
    if not can_evaluate(node):
        return None
    try:
        node = _on_constants(node, operands)
        types = inferred_types(node)
    except ShapeError:
        return None
    compute = kernel.find(type(node))
    assert compute is not None
    if types is None or any(each.shape is None for each in types):
        return None
    with np.errstate(all="ignore"):
        found = compute(node, *operands)
        if found is None:
            return None
        arrays = found if isinstance(node, op.Multiple) else [found]
        return tuple(
            _finished(node, np.asarray(array).astype(result.type.dtype.numpy, copy=False), type)
            for array, result, type in zip(arrays, node.results, types, strict=True)
        )


def can_evaluate(node: Node) -> bool:
    """Whether there is a kernel for a node of these types. It may still turn down some values."""
    if kernel.find(type(node)) is None:
        return False
    activation = getattr(node, "fused_activation_function", Act.NONE)
    if activation is not Act.NONE and not (
        activation in CLAMPS and isinstance(node, op.FusesActivation)
    ):
        return False
    types = [x.type for x in (*node.operands, *node.results) if x is not None]
    types = [each for each in types if each.dtype is not DType.NONE]
    if not all(each.dtype.has_arrays for each in types):
        return False
    quantizations = [each.quantization for each in types if each.quantization]
    if isinstance(node, op.Quantize | op.Dequantize):
        return _converts(node) and all(q.details is None for q in quantizations)
    if isinstance(node, op.Cast | op.Shape | op.Rank):  # these ignore quantization
        return all(each.dtype.bits >= 8 for each in types)
    if isinstance(node, _COPY_ONLY):
        return _only_copies(node) and all(q.per_tensor for q in quantizations)
    # Quantized arithmetic rounds differently from one kernel to the next.
    return not quantizations and all(each.dtype in _COMPUTED_IN for each in types)


def _converts(node: op.Quantize | op.Dequantize) -> bool:
    stored, real = (node.type, node.x.type)[:: 1 if isinstance(node, op.Quantize) else -1]
    if real.dtype not in (DType.FLOAT32, DType.NONE):
        return False
    if (quantization := stored.quantization) is None:
        return stored.dtype.is_float and isinstance(node, op.Dequantize)
    count, shape = len(quantization.scales), node.x.type.shape or ()
    along_axis = quantization.axis >= 0 and shape[quantization.axis :][:1] == (count,)
    return (
        stored.dtype.is_integer
        and len(quantization.zero_points) == count
        and (count == 1 or along_axis)
    )


def _only_copies(node: Node) -> bool:
    if node.results[0].type.dtype is DType.NONE:
        return True
    match node:
        case op.Fill(value=source) | op.EmbeddingLookup(table=source):
            return source.type.with_shape(None) == node.type.with_shape(None)
    return not reinterprets(node)


def _on_constants(node: Node, operands: Sequence[Array | None]) -> Node:
    """The node as it would be if it read constants, so that all its shapes are known."""
    constants = [
        x if x is None or array is None else Const(array, type=x.type)
        for x, array in zip(node.operands, operands, strict=True)
    ]
    return typed(node.with_operands(constants))


def _finished(node: Node, array: Array, type: Type) -> Array:
    if type.static_shape is not None:
        array = array.reshape(type.static_shape)
    if not isinstance(node, op.FusesActivation):
        return array
    # These kernels always clamp, so that an infinity becomes the largest finite number.
    limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
    low, high = RANGES[activation_of(node)]
    return np.asarray(np.clip(array, max(low, limits.min), min(high, limits.max)))
