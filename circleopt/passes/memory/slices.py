"""Computing a layer, and the operators after it that keep channels apart, in slices of channels.

Nothing is computed twice, and no sum is split, so the result is the same to the bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from circleopt.builder.channels import (
    Layer,
    channel_count,
    channel_operands,
    makes_channels,
    with_channels,
)
from circleopt.nodes import Node
from circleopt.passes.memory.order import arena_share
from circleopt.passes.memory.splits import (
    JOIN_BYTES,
    JOINED_DTYPES,
    MAX_JOINED,
    Split,
    Timeline,
    joined,
)
from circleopt.targets.tflite_micro_arena import operator_bytes
from circleopt.targets.tflite_micro_kernels import EVAL_TENSOR, needs, stored_sizes

MAX_OPERATORS = 12
LANES = 4  # optimized kernels work on this many channels at once


def _edges(channels: int, count: int) -> list[int]:
    lanes = LANES if channels >= LANES * count else 1
    groups = -(-channels // lanes)
    return [min(channels, groups * part // count * lanes) for part in range(count + 1)]


def slice_splits(timeline: Timeline, floor: int) -> Iterator[Split]:
    """The slices that would lower some operator's head, where that is above `floor`."""
    for start, first in enumerate(timeline.operators):
        if not makes_channels(first) or first.stateful:
            continue
        run: list[Node] = [first]
        for n in timeline.operators[start + 1 : start + MAX_OPERATORS]:
            carried = channel_operands(n)
            if not carried or n.stateful or any(x not in run for x in carried):
                break
            run.append(n)
            stop = start + len(run)
            closed = all(timeline.is_inside(each, stop) for each in run[:-1])
            if closed and n.uses and _can_be_joined(n):
                yield from _counts(timeline, run, start, floor)


def _can_be_joined(n: Node) -> bool:
    """New tensors are stored with 1 for a dynamic size, so that must be the size it runs at."""
    plain = stored_sizes(n) == tuple(d if isinstance(d, int) else 1 for d in n.type.shape or ())
    return plain and n.type.dtype in JOINED_DTYPES and (n.type.rank or 0) <= 6


def _counts(timeline: Timeline, run: list[Node], start: int, floor: int) -> Iterator[Split]:
    stop, channels, result = start + len(run), channel_count(run[0]) or 0, arena_share(run[-1])
    plain = max(timeline.peaks[start:stop])
    working = max(
        sum(arena_share(x) for x in run[: i + 1] if timeline.last_read[x] >= start + i)
        + sum(needs(n).scratch)
        for i, n in enumerate(run)
    )
    # A layer's multipliers are shared out among its slices, but its weights are two more tensors.
    tail = sum(
        operator_bytes(n) + (2 * EVAL_TENSOR - sum(needs(n).prepared)) * isinstance(n, Layer)
        for n in run
    )
    for count in range(2, min(channels, MAX_JOINED) + 1):
        share = max(b - a for a, b in pairwise(_edges(channels, count))) / channels
        last_slice = timeline.before[start] + int(result * (1 - share) + working * share)
        peak = max(last_slice, timeline.before[stop] + result)
        if peak < plain and plain > floor:
            added = (count - 1) * tail + JOIN_BYTES
            yield Split(start, stop, count, "slices", peak, added, 0, in_slices)
            plain = peak


def in_slices(operators: Sequence[Node], split: Split) -> list[Node]:
    last = operators[-1]
    made: list[Node] = []
    parts = []
    for start, stop in pairwise(_edges(channel_count(last) or 0, split.parts)):
        narrowed: dict[Node, Node] = {}
        for n in operators:
            narrowed[n] = with_channels(n, np.arange(start, stop), narrowed)
        made += narrowed.values()
        parts.append(narrowed[last])
    return [*made, *joined(parts, (last.type.rank or 0) - 1, last)]
