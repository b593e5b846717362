"""Choosing the range of real values that each activation's integers cover."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import ANY, Range, overlap, range_of
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.quantization.specification import PICKING
from circleopt.quantization.statistics import Histogram
from circleopt.types import DType

LARGEST_VALUE = 1e8  # past this a number is a mask or a sentinel, and would swamp the rest
_CLIPPINGS = np.linspace(1, 0.4, 25)
_MANY_VALUES = 4096
_SIMILAR_SPANS = 1.5
# Outside these, the function is flat to within half a step of eight bits.
_SENSITIVE: dict[type[Node], Range] = {
    op.Logistic: (-8, 8), op.Tanh: (-4, 4), op.HardSwish: (-3, math.inf), op.Gelu: (-4, math.inf),
    op.Elu: (-8, math.inf),
}  # fmt: skip
_SOFTMAX_REACH = 12.0  # a value this far below its row's largest adds nothing to the sum


def choose_ranges(
    graph: Graph, histograms: Mapping[Node, Histogram], dtype: DType
) -> dict[Node, Range]:
    """A range for each tensor that was seen, and whose values can share a scale."""
    ranges: dict[Node, Range] = {}
    too_wide: set[Node] = set()
    for tensor in reversed(graph.ordered()):
        seen = histograms.get(tensor)
        if not (seen and -LARGEST_VALUE < seen.low <= seen.high < LARGEST_VALUE):
            continue
        if _spans_magnitudes(seen, too_wide):
            too_wide.add(tensor)
        else:
            own = _own_range(seen, dtype)
            ranges[tensor] = _range_of_reader(tensor, own, ranges) or own
    return ranges


def _spans_magnitudes(seen: Histogram, later: set[Node]) -> bool:
    """Whether it is a power, as of a spectrum, whose small values count as much as its large ones.

    Many would fall in the first steps of eight bits, or of the table that an int16 kernel has.
    """
    readers = seen.tensor.users
    if seen.low < 0 or not any(isinstance(n, op.Log | op.Rsqrt) or n in later for n in readers):
        return False
    values, counts = seen.bins()
    return bool(8 * counts[values < seen.high / 64].sum() > seen.count)


def _own_range(seen: Histogram, dtype: DType) -> Range:
    tensor = seen.tensor
    lows, highs = zip(
        *[_sensitive_range(seen, user) for user in tensor.users] or [ANY], strict=True
    )
    limits = overlap((min(lows), max(highs)), range_of(tensor))
    match tensor:
        case op.Minimum(_, op.Const(uniform=float(ceiling))):
            limits = overlap(limits, (-math.inf, ceiling))
    # Leave room for values that calibration did not see, if it saw few or there are bits to spare.
    few = seen.count < _MANY_VALUES
    room = (1 + few * 2 / math.sqrt(seen.count)) * (2 if dtype is DType.INT16 else 1)
    extremes = overlap((min(seen.low, 0) * room, max(seen.high, 0) * room), limits)
    whole = (
        seen.is_masked or isinstance(tensor, op.Input) or any(map(_needs_extremes, tensor.users))
    )
    if whole or room > 1:
        return extremes
    return _least_error(seen, extremes)


def _sensitive_range(seen: Histogram, reader: Node) -> Range:
    """The values of a tensor that one of its readers can tell apart."""
    if isinstance(reader, op.Softmax) and reader.beta > 0:
        return seen.lowest_peak - _SOFTMAX_REACH / reader.beta, math.inf
    if isinstance(reader, op.Mul) and any(
        isinstance(gate, op.Logistic) and gate.x is seen.tensor for gate in reader.operands
    ):
        return _SENSITIVE[op.Logistic][0], math.inf  # x * sigmoid(x)
    return _SENSITIVE.get(type(reader), ANY)


def _needs_extremes(reader: Node) -> bool:
    """Whether the rare large values are the very ones that count."""
    return isinstance(reader, op.Output | op.Softmax | op.Decides | op.ReduceMax | op.Exp)


def _least_error(seen: Histogram, extremes: Range) -> Range:
    """Clipping a few values makes the steps finer for all the others."""
    values, counts = seen.bins()
    values = values.clip(*extremes)
    lows, highs = np.outer(extremes, _CLIPPINGS)
    below = (lows[:, None] - values).clip(0) ** 2 @ counts
    above = (values - highs[:, None]).clip(0) ** 2 @ counts
    steps = (highs - lows[:, None]) / 255
    rounding = steps**2 / 12 * counts[np.abs(values) > 1e-30].sum()
    low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), steps.shape)
    return float(lows[low]), float(highs[high])


def _range_of_reader(tensor: Node, own: Range, ranges: Mapping[Node, Range]) -> Range | None:
    """The range that a reader wants its operand in, where that saves a requantization."""
    readers = [user for user in tensor.users if not isinstance(user, op.Shape)]
    for reader in readers:
        if isinstance(reader, PICKING) and (wanted := ranges.get(reader)):
            covers = wanted[0] <= own[0] and own[1] <= wanted[1]
            similar = covers and wanted[1] - wanted[0] <= _SIMILAR_SPANS * (own[1] - own[0])
            if len(readers) == 1 or similar:
                return wanted
    return None
