"""Quantize and Dequantize operators that can go, exactly or because the user says so."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.nodes import Act, Node
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType, Type

_ROUND_TRIP_EXACTLY = (DType.INT8, DType.UINT8, DType.INT16)
_KEEPS_GRID = (op.Selects, op.Pad, op.MaxPool2D)
_LONGEST_CHAIN = 16


def _grid(type: Type) -> tuple[float, int, int] | None:
    """The real values that a type can hold: their spacing, the lowest in steps, and their bits."""
    quantization = type.quantization
    if type.dtype not in _ROUND_TRIP_EXACTLY or not (quantization and quantization.per_tensor):
        return None
    if not quantization.zero_points or not 1e-30 < quantization.scales[0] < 1e30:
        return None
    lowest = 0 if type.dtype is DType.UINT8 else -(1 << type.dtype.bits - 1)
    return quantization.scales[0], lowest - quantization.zero_points[0], type.dtype.bits


def _same_values(a: Node, b: Node) -> bool:
    grid = _grid(a.type)
    return grid is not None and grid == _grid(b.type)


def _requantized(x: Node, n: op.Quantize) -> Node:
    return x if x.type.with_shape(None) == n.type.with_shape(None) else n.with_fields(x=x)


@rewrite(op.Quantize, op.Dequantize)
def remove_exact_requantization(n: op.Quantize | op.Dequantize) -> Node | None:
    """Drop the Quantize and Dequantize operators that change no value."""
    match n:
        case op.Dequantize(op.Quantize(x) as inner) if _same_values(x, inner):
            return n.with_fields(x=x)
        case op.Dequantize():
            return None
        case op.Quantize(x) if x.type.dtype is n.type.dtype and _same_values(x, n):
            return x
        case op.Quantize(op.Quantize(x) as inner) if _same_values(inner, n) and (
            _same_values(x, n) or (x.type.dtype is DType.FLOAT32 and len(inner.uses) == 1)
        ):
            return _requantized(x, n)
    return _without_float_round_trip(n)


def _without_float_round_trip(n: op.Quantize) -> Node | None:
    """`n`, where what led to it from a Dequantize only picked elements, as integers can be too."""
    chain: list[Node] = []
    node = n.x
    while isinstance(node, _KEEPS_GRID) and len(node.uses) == 1 and len(chain) < _LONGEST_CHAIN:
        if activation_of(node) is not Act.NONE:
            return None
        chain.append(node)
        node = node.x
    if not isinstance(node, op.Dequantize) or not _same_values(node.x, n):
        return None
    result = node.x
    for step in reversed(chain):
        result = step.with_fields(x=result, type=result.type.with_shape(None))
    return _requantized(result, n) if not chain or result.type.dtype is n.type.dtype else None


@rewrite(op.Quantize)
def remove_redundant_quantize(n: op.Quantize) -> Node | None:
    """Keep only the last of stacked Quantizes, and drop one to its operand's own type."""
    x = n.x.x if isinstance(n.x, op.Quantize) else n.x
    # LiteRT requantizes only between some types, and per axis only from floats.
    if x is not n.x and x.type.dtype is not DType.FLOAT32 and not (_grid(x.type) and _grid(n.type)):
        return None
    if (x.type.dtype, n.type.dtype) == (DType.INT16, DType.UINT8):
        return None
    return _requantized(x, n)


@rewrite(op.Dequantize)
def remove_quantdequant(n: op.Dequantize) -> Node | None:
    """Drop a Quantize and the Dequantize after it, and with them their rounding."""
    return n.x.x if isinstance(n.x, op.Quantize) and n.x.x.type.dtype is n.type.dtype else None


@rewrite(op.FakeQuant)
def remove_fakequant(n: op.FakeQuant) -> Node:
    """Drop FakeQuant operators, and with them their rounding."""
    return n.x


@rewrite(op.Dequantize)
def remove_qdq_for_mpo(n: op.Dequantize) -> Node | None:
    """Of two Quantize and Dequantize pairs after a matrix product, drop the first."""
    match n.x:
        case op.Quantize(op.Dequantize(op.Quantize(op.FullyConnected() | op.BatchMatMul() as x))):
            return n.with_fields(x=n.x.with_fields(x=x))
    return None
