"""Whether two answers are the same, by the tolerances that the default pipeline promises."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.types import DType
from circleopt.types.dtype import Array
from circleopt.types.tensor import shape_text

RELATIVE_TOLERANCE = 1e-4
"""Of a float output's largest magnitude."""

_NO_NUMBERS = (DType.STRING, DType.BOOL)


class Difference(NamedTuple):
    """`error` is the largest absolute one, or None where there is no number to give."""

    error: float | None
    tolerance: float
    fault: str | None = None

    @property
    def severity(self) -> tuple[bool, float]:
        if self.error is None:
            return bool(self.fault), np.inf if self.fault else 0
        return bool(self.fault), self.error / self.tolerance if self.tolerance else self.error


def compare(expected: Array, actual: Array, step: float = 0) -> Difference:
    """`step` is how far a value that was rounded from floats may move."""
    kinds = [f"{DType.of(x.dtype)}{shape_text(x.shape)}" for x in (expected, actual)]
    if kinds[0] != kinds[1]:
        return Difference(None, 0, f"A gives {kinds[0]}, B gives {kinds[1]}")
    errors = distances(expected, actual)
    if (unlike := np.isinf(errors)).any() or DType.of(expected.dtype) in _NO_NUMBERS:
        return Difference(None, 0, _fault(unlike, expected, actual))
    tolerance = 0.0
    if not DType.of(expected.dtype).is_integer:
        values = _widened(expected)
        tolerance = RELATIVE_TOLERANCE * float(np.abs(values[np.isfinite(values)]).max(initial=0))
    # Rounding moves the odd value that lay near a boundary, never most of them.
    if step and 0 < np.count_nonzero(errors > tolerance) <= (errors.size + 1) // 2:
        tolerance += step
    fault = _fault(errors > tolerance, expected, actual)
    return Difference(float(errors.max(initial=0)), tolerance, fault)


def distances(expected: Array, actual: Array) -> Array:
    """Between the values of two arrays, flat; infinite where they differ, but not by a number."""
    dtype, a, b = DType.of(expected.dtype), expected.reshape(-1), actual.reshape(-1)
    if dtype in _NO_NUMBERS:
        unlike = _as_bytes(a) != _as_bytes(b) if dtype is DType.STRING else a != b
        return np.where(unlike, np.inf, 0)
    if dtype.is_integer:
        # In unsigned arithmetic, since floats cannot tell large int64 values apart.
        gaps: Array = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
        return gaps.astype(np.float64)
    a, b = _widened(a), _widened(b)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _fault(wrong: Array, expected: Array, actual: Array) -> str | None:
    if not wrong.any():
        return None
    first, shape = int(wrong.argmax()), expected.shape
    place = f" at {list(map(int, np.unravel_index(first, shape)))}" if shape else ""
    values = expected.item(first), actual.item(first)
    a, b = (f"{x:.7g}" if isinstance(x, float) else repr(x) for x in values)
    return f"{np.count_nonzero(wrong)} of {wrong.size} values differ;{place} A gives {a}, B {b}"


def _widened(values: Array) -> Array:
    """Kernels that can clamp give the largest float for infinity; it must not set the scale."""
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if values.dtype != np.float32:
        return wide
    return np.where(np.abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, wide), wide)


def _as_bytes(strings: Array) -> Array:
    return np.array([s.encode() if isinstance(s, str) else s for s in strings.tolist()], object)


def rounding_steps(graph: Graph, simulated: bool = False) -> dict[Node, float]:
    """For each tensor that holds computed floats after rounding, the size of one step of it.

    What is rounded straight from an input or a constant has no excuse to move. `simulated` says
    that one side does quantized arithmetic in floats, as ONNX does.
    """
    computed: set[Node | None] = set()
    steps: dict[Node, float] = {}
    for node in graph.ordered():
        operands = [x for x in node.operands if x is not None]
        inherited = max((steps.get(x, 0) for x in operands), default=0)
        inexact = not computed.isdisjoint(operands)
        carries = isinstance(node, op.Movement | op.Out | op.Output)
        quantization = operands[0].type.quantization if operands else None
        if isinstance(node, op.Dequantize) and quantization and inherited:
            steps[node] = max(quantization.scales, default=0)
        elif inherited and (carries or node.type.quantization or isinstance(node, op.Cast)):
            steps[node] = inherited
        elif (inexact and _rounds(node)) or (simulated and node.code and node.type.quantization):
            steps[node] = 1
        computes = node.code and not carries and not isinstance(node, op.Dequantize | op.Cast)
        if inexact if carries else (computes or inexact) and _gives_floats(node):
            computed.add(node)
    return steps


def _rounds(node: Node) -> bool:
    if isinstance(node, op.Quantize | op.Cast):
        return node.type.dtype.is_integer
    return isinstance(node, op.Round | op.Floor | op.Ceil)


def _gives_floats(node: Node) -> bool:
    return any(result.type.dtype.is_float for result in node.results)
