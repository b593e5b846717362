"""Whether two answers are the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.types import DType
from circleopt.types.dtype import Array
from circleopt.types.tensor import shape_text

RELATIVE_TOLERANCE = 1e-4
MARGIN = 8  # times the furthest that noise moved an element: a few runs do not find its limit
NORM_MARGIN = 2  # the same for a whole output, whose norm varies far less from run to run

_CANCELLED = 1e-5  # of an element's typical size, where this time its terms cancel
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # some kernels flush less than this to zero
_LARGEST = float(np.finfo(np.float32).max)
_NEGLIGIBLE = 1e-6  # the error of a sigmoid's approximation, in a map where nothing shows
_OUTLIERS = 0.02  # the share of elements that a flipped rounding may move unlike the noise

_NO_NUMBERS = (DType.STRING, DType.BOOL)


class Difference(NamedTuple):
    """`error` is the largest absolute one, among those at fault if any are, and `tolerance` what
    that element was allowed. `error` is None where there is no number to give."""

    error: float | None
    tolerance: float
    fault: str | None = None

    @property
    def severity(self) -> tuple[bool, float]:
        if self.error is None:
            return bool(self.fault), np.inf if self.fault else 0
        return bool(self.fault), self.error


class Spread:
    """How far noise has moved one output of one call, over the runs so far."""

    def __init__(self, first: Array, nan_is_unbounded: bool = False) -> None:
        self._first = first
        self.reach = np.zeros(first.size)
        """For each element, its furthest distance from the first run."""
        if nan_is_unbounded and first.dtype.kind == "f":
            self.reach[np.isnan(first).reshape(-1)] = np.inf
        self.norm = 0.0
        self.reshapes = False

    def add(self, array: Array) -> None:
        if array.shape != self._first.shape:
            self.reshapes = True
        else:
            gaps = distances(self._first, array)
            self.reach = np.maximum(self.reach, gaps)
            self.norm = max(self.norm, _norm(gaps))


class Allowance(NamedTuple):
    """What B's answer may be off by, beyond a relative error of each element."""

    typical: Array | None = None
    spread: Spread | None = None
    peers: Sequence[Spread] = ()
    """The spreads of this call and any like it, if the model is quantized. One flipped rounding
    moves a few elements much, so those runs show how far, but not which."""
    step: float = 0
    """One step of a quantized output, if the two sides round it in their own ways."""
    share: float = 0
    """Of the output's largest magnitude."""
    elsewhere: Array | None = None
    """A's answer on another runtime."""
    overflows: bool = False
    """Whether only the elements count in which A is finite."""


def judge(expected: Array, actual: Array, allowance: Allowance) -> Difference:
    """Compare element by element."""
    if fault := _unlike_types(expected, actual):
        return Difference(None, 0, fault)
    errors = distances(expected, actual)
    allowed, noise_norm = _allowed(expected, allowance)
    if allowance.overflows and expected.dtype.kind in "fc":
        for answer in (expected, allowance.elsewhere):
            if answer is not None and answer.shape == expected.shape:
                errors = np.where(np.isfinite(_widened(answer).reshape(-1)), errors, 0)
    wrong = errors > allowed
    if wrong.any() and allowance.peers:
        furthest = max(_largest(spread.reach) for spread in allowance.peers)
        few = np.count_nonzero(wrong) <= max(_OUTLIERS * wrong.size, 2)
        if few and errors[wrong].max() <= 2 * furthest:
            allowed, wrong = np.where(wrong, 2 * furthest, allowed), np.zeros_like(wrong)
    if not wrong.any() and allowance.step + len(allowance.peers) and _norm(errors) > noise_norm:
        # Steps are coarse, so a wrong answer may well be near in every single element.
        allowed = allowed * (noise_norm / _norm(allowed))
        wrong = errors > allowed
    if not errors.size:
        return Difference(0.0, 0)
    worst = int(np.where(wrong if wrong.any() else np.isfinite(errors), errors, -1).argmax())
    fault = _fault(wrong, expected, actual, worst) if wrong.any() else None
    if DType.of(expected.dtype) in _NO_NUMBERS or np.isinf(errors[worst]):
        return Difference(None, 0, fault)
    return Difference(float(errors[worst]), float(min(allowed[worst], _LARGEST)), fault)


def _allowed(expected: Array, allowance: Allowance) -> tuple[Array, float]:
    """The error that each element may have, and the norm that all the errors may have."""
    typical, spread, peers, step, share, elsewhere, _ = allowance
    allowed = np.zeros(expected.size)
    dtype = DType.of(expected.dtype)
    if dtype not in _NO_NUMBERS and (share or not dtype.is_integer):
        sizes = np.nan_to_num(np.abs(_widened(expected)).reshape(-1), posinf=0)
        allowed += share * sizes.max(initial=0)
        if not dtype.is_integer:
            relative = max(
                RELATIVE_TOLERANCE, 2 * float(np.spacing(abs(np.ones((), expected.dtype))))
            )
            allowed += relative * sizes + _SMALLEST_NORMAL
            if typical is not None and typical.shape == expected.shape:
                allowed += _CANCELLED * typical.reshape(-1)
    norm = _norm(allowed) + step * np.sqrt((expected.size + 1) // 2)
    if elsewhere is not None and elsewhere.shape == expected.shape:
        gaps = distances(expected, elsewhere)
        allowed, norm = allowed + MARGIN * gaps, norm + NORM_MARGIN * _norm(gaps)
    if spread is not None and spread.reach.size == expected.size:
        allowed = allowed + MARGIN * spread.reach
    return allowed + step, norm + NORM_MARGIN * max((each.norm for each in peers), default=0)


def is_swamped(expected: Array, actual: Array, spread: Spread, share: float) -> bool:
    """Whether noise excuses a real error, over a `share` of the largest value, and would do so in
    most elements. It would then excuse a fault as well."""
    numbers = DType.of(expected.dtype) not in _NO_NUMBERS
    real = max(share * _largest(np.abs(_widened(expected))) if numbers else 0, _NEGLIGIBLE)
    excusable = np.count_nonzero(MARGIN * spread.reach > real)
    return bool(2 * excusable > expected.size and (distances(expected, actual) > real).any())


def typical_magnitudes(answers: Sequence[Sequence[Array]]) -> list[Array | None]:
    """For each float output, the median size of each element over these calls."""
    return [
        np.nan_to_num(np.median(np.abs(_widened(np.stack(arrays))), axis=0), posinf=0)
        if len(arrays) > 2 and arrays[0].dtype.kind == "f" and len({x.shape for x in arrays}) == 1
        else None
        for arrays in zip(*answers, strict=True)
    ]


def compare(expected: Array, actual: Array, step: float = 0) -> Difference:
    """Compare by a fixed share of the largest magnitude, where A's sensitivity is not known.

    `step` is how far a value that was rounded from floats may move.
    """
    share = 0 if DType.of(expected.dtype).is_integer else RELATIVE_TOLERANCE
    return judge(expected, actual, Allowance(step=step, share=share))


def _unlike_types(expected: Array, actual: Array) -> str | None:
    dtypes = DType.of(expected.dtype), DType.of(actual.dtype)
    if dtypes[0] is dtypes[1] and expected.shape == actual.shape:
        return None
    a, b = shape_text(expected.shape), shape_text(actual.shape)
    return f"A gives {dtypes[0]}{a}, B gives {dtypes[1]}{b}"


def _largest(values: Array) -> float:
    return float(values[np.isfinite(values)].max(initial=0))


def _norm(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(values[np.isfinite(values)]))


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


def _fault(wrong: Array, expected: Array, actual: Array, worst: int) -> str:
    shape = expected.shape
    place = f" at {list(map(int, np.unravel_index(worst, shape)))}" if shape else ""
    values = expected.item(worst), actual.item(worst)
    a, b = (f"{x:.7g}" if isinstance(x, float) else repr(x) for x in values)
    return f"{np.count_nonzero(wrong)} of {wrong.size} values differ;{place} A gives {a}, B {b}"


def _widened(values: Array) -> Array:
    """In float64, with the largest float32 as infinity: kernels that clamp give it for that."""
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if values.dtype != np.float32:
        return wide
    return np.where(np.abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, wide), wide)


def _as_bytes(strings: Array) -> Array:
    return np.array([s.encode() if isinstance(s, str) else s for s in strings.tolist()], object)


def rounding_steps(graph: Graph, simulated: bool = False) -> dict[Node, float]:
    """For each tensor that holds computed floats after rounding, the size of one step of it.

    What is rounded straight from an input or a constant must not move. `simulated` says
    that one side does quantized arithmetic in floats, as ONNX does.
    """
    computed: set[Node | None] = set()
    steps: dict[Node, float] = {}
    for node in graph.ordered():
        operands = [x for x in node.operands if x is not None]
        inherited = max((steps.get(x, 0) for x in operands), default=0)
        inexact = not computed.isdisjoint(operands)
        copies = isinstance(node, op.Movement | op.Out | op.Output)
        quantization = operands[0].type.quantization if operands else None
        if isinstance(node, op.Dequantize) and quantization and inherited:
            steps[node] = max(quantization.scales, default=0)
        elif inherited and (copies or node.type.quantization or isinstance(node, op.Cast)):
            steps[node] = inherited
        elif (inexact and _rounds(node)) or (simulated and node.code and node.type.quantization):
            steps[node] = 1
        computes = node.code and not copies and not isinstance(node, op.Dequantize | op.Cast)
        if inexact if copies else (computes or inexact) and _gives_floats(node):
            computed.add(node)
    return steps


def _rounds(node: Node) -> bool:
    if isinstance(node, op.Quantize | op.Cast):
        return node.type.dtype.is_integer
    return isinstance(node, op.Round | op.Floor | op.Ceil)


def _gives_floats(node: Node) -> bool:
    return any(result.type.dtype.is_float for result in node.results)
