"""Finding the activation that a chain of quantized operators spells out.

A quantizer rounds after each step of a GELU or a HardSwish, and may fold clamps into the ranges.
Whatever the spelling, the chain is a function of one int8 value, so it is recognized by its 256
results. The single kernel rounds once, and so is closer to the float model.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import RANGES, activation_of
from circleopt.analysis.constants import stored_constant
from circleopt.evaluate.engine import kernel
from circleopt.nodes import Const, Node
from circleopt.types import DType, Type
from circleopt.types.dtype import Array

_MAX_OPERATORS = 24
_KERNELS: tuple[Callable[..., op.Unary], ...] = (
    op.Gelu,
    partial(op.Gelu, approximate=True),
    op.HardSwish,
)


def as_activation(x: Node, type: Type) -> op.Unary | None:
    """The int8 operator that gives the float `x` as `type`, to within a step."""
    assert type.quantization is not None
    for source in _sources(x):
        inputs = _real(np.arange(-128, 128), source.type)
        if (results := _table(x, {source: inputs})) is not None:
            for make in _KERNELS:
                candidate = make(source, type=type)
                exact = _table(candidate, {source: inputs})
                assert exact is not None
                if np.abs(_clipped(results, type) - exact).max() <= type.quantization.scales[0]:
                    return candidate
    return None


def _sources(x: Node) -> list[Node]:
    """The int8 tensors above `x` that two of the elementwise operators on the way read."""
    found, shared = [x], list[Node]()
    for node in found:
        if isinstance(node, op.Elementwise) and len(found) < _MAX_OPERATORS:
            for operand in node.operands:
                if operand is None or stored_constant(operand):
                    continue
                (shared if operand in found else found).append(operand)
    stored = (each.x if isinstance(each, op.Dequantize) else each for each in shared)
    return [
        each
        for each in dict.fromkeys(stored)
        if each.type.dtype is DType.INT8 and each.type.shape == x.type.shape
        if each.type.quantization and each.type.quantization.per_tensor
    ]


def _real(stored: Array, type: Type) -> Array:
    found, values = type.quantization, stored.astype(np.float64)
    return (values - found.zero_points[0]) * found.scales[0] if found else values


def _clipped(values: Array, type: Type) -> Array:
    if not type.quantization:
        return values
    limits = np.iinfo(type.dtype.numpy)
    return np.asarray(np.clip(values, *_real(np.array([limits.min, limits.max]), type)))


def _table(x: Node | None, known: dict[Node, Array], reach: int = _MAX_OPERATORS) -> Array | None:
    """The real values of `x` for those of the source, clamped at each step but not rounded."""
    if x is None or x in known:
        return known[x] if x else None
    if isinstance(x, Const):
        single = not x.type.quantization or x.type.quantization.per_tensor
        return _real(np.array(x.uniform), x.type) if single and x.uniform is not None else None
    compute = kernel.find(type(x))
    real = x.type.dtype is DType.FLOAT32 or x.type.quantization
    if not (reach and compute and real and isinstance(x, op.Elementwise)) or isinstance(x, op.Cast):
        return None
    operands = []
    for operand in x.operands:
        if (values := _table(operand, known, reach - 1)) is None:
            return None
        operands.append(values)
    with np.errstate(all="ignore"):
        result = (
            operands[0] if isinstance(x, op.Quantize | op.Dequantize) else compute(x, *operands)
        )
    if result is None or activation_of(x) not in RANGES:
        return None
    known[x] = _clipped(np.clip(result, *RANGES[activation_of(x)]), x.type)
    return known[x]
