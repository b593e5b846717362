"""Computing a run of operators on an image in bands of rows, each with the halo that it needs.

The arithmetic for every element stays the same, so the result is the same to the bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.windows import margins_of
from circleopt.analysis.work import macs
from circleopt.nodes import Const, Node, Padding, i32
from circleopt.passes.memory.order import arena_share
from circleopt.passes.memory.rows import (
    Rows,
    Sliding,
    band_axis,
    cut,
    is_free,
    own_margins,
    row_bytes,
    row_operands,
)
from circleopt.passes.memory.splits import JOIN_BYTES, Split, Timeline, extent, joined, resized
from circleopt.targets.tflite_micro_arena import operator_bytes
from circleopt.types.dtype import Array

MAX_BANDS = 32
MAX_OPERATORS = 32

_SLICE_BYTES, _PAD_BYTES = 104, 168  # of the tail, with their constants


@cache
def _counts(size: int) -> tuple[int, ...]:
    """The numbers of bands at which the highest gets lower."""
    return tuple(n for n in range(2, MAX_BANDS + 1) if -(-size // n) < -(-size // (n - 1)))


@cache
def _even_bands(size: int, counts: tuple[int, ...]) -> Rows:
    edges = [np.arange(count + 1) * size // count for count in counts]
    return Rows(np.concatenate([e[:-1] for e in edges]), np.concatenate([e[1:] for e in edges]))


def band_splits(timeline: Timeline, floor: int, max_macs: int) -> Iterator[Split]:
    """The bands that would lower some operator's head, where that is above `floor`."""
    for stop, last in enumerate(timeline.operators, 1):
        axis = band_axis(last)
        if axis is None or max(timeline.peaks[max(0, stop - MAX_OPERATORS) : stop]) <= floor:
            continue
        if last.uses and extent(last, axis) > 1:
            for pads_depthwise in (False, True):
                run = _Run(timeline, stop, axis, pads_depthwise)
                while run.grow() and run.extra_macs().min() <= max_macs:
                    if run.is_distinct and max(timeline.peaks[run.start : stop]) > floor:
                        yield from run.splits()


class _Run:
    """The operators that end at one place, taken in backward; all bands of all counts at once."""

    def __init__(self, timeline: Timeline, stop: int, axis: int, pads_depthwise: bool) -> None:
        self.timeline, self.start, self.stop = timeline, stop, stop
        self.axis, self.pads_depthwise = axis, pads_depthwise
        self.last = timeline.operators[stop - 1]
        self.counts = _counts(extent(self.last, axis))
        self.firsts = np.cumsum((0, *self.counts[:-1]))
        self.bands = _even_bands(extent(self.last, axis), self.counts)
        self.reads: dict[Node, list[Rows]] = {self.last: [self.bands]}
        """The rows that each reader takes of the tensors that the run does not make itself."""
        # Each operator has two steps, counted from the end: a Pad, if it needs one, and itself.
        self.working = np.zeros((2 * MAX_OPERATORS, sum(self.counts)), np.int64)
        self.last_steps = {self.last: 0}
        self.tails, self.work = np.zeros(sum(self.counts)), np.zeros(sum(self.counts))
        self.old_tail = self.old_work = 0
        self.is_distinct = not pads_depthwise
        """Whether it differs from the same run without `pads_depthwise`."""

    def grow(self) -> bool:
        """Take in the operator before the run, if that can be."""
        step, axis = 2 * (self.stop - self.start), self.axis
        if not self.start or step == len(self.working):
            return False
        n = self.timeline.operators[self.start - 1]
        operands = row_operands(n, axis) if n in self.reads else None
        if operands is None or (step and not _is_banded(self.timeline, n, self.stop, axis)):
            return False
        self.start -= 1
        wanted = self.reads.pop(n)
        reads, gives, padded = cut(n, axis, reduce(Rows.hull, wanted), self.pads_depthwise)
        crops = sum(gives.differs(rows).astype(int) for rows in wanted)
        size = gives.size * row_bytes(
            n, axis
        )  # the last goes straight into the whole, if uncropped
        self.working[self.last_steps[n] : step + 1] += size if step else size * (crops > 0)
        self.tails += operator_bytes(n) + crops * _SLICE_BYTES + np.where(reads.size > 0, 0, np.inf)
        self.work += gives.size * (macs(n) // extent(n, axis))
        self.old_tail, self.old_work = self.old_tail + operator_bytes(n), self.old_work + macs(n)
        read_at = step
        if padded is not None and isinstance(n, Sliding):
            across = extent(n.x, 3 - axis)
            row = row_bytes(n.x, axis) // across * (across + sum(own_margins(n)[3 - axis]))
            self.working[step : step + 2] += padded.size * row
            self.tails += _PAD_BYTES
            self.is_distinct |= isinstance(n, op.DepthwiseConv2D)
            read_at += 1
        for x in operands:
            # What comes from just before, for one reader, seldom needs cropping.
            if x in self.reads or self.timeline.index.get(x) != self.start - 1:
                copied = reads.size * ~is_free(x, axis, reads.start)
                self.working[read_at : step + 2] += copied * row_bytes(x, axis)
            self.reads.setdefault(x, []).append(reads)
            self.last_steps.setdefault(x, read_at)
        return True

    def extra_macs(self) -> Array:
        return np.add.reduceat(self.work, self.firsts) - self.old_work

    def splits(self) -> Iterator[Split]:
        """Those counts that need a smaller head than all lower counts do."""
        views = sum(map(len, self.reads.values())) * _SLICE_BYTES
        tails = np.add.reduceat(self.tails + views, self.firsts) + JOIN_BYTES - self.old_tail
        lowest = max(self.timeline.peaks[self.start : self.stop])
        build = partial(in_bands, pads_depthwise=self.pads_depthwise)
        figures = self.counts, self._peaks().tolist(), tails, self.extra_macs()
        for count, peak, tail, more in zip(*figures, strict=True):
            if peak < lowest and tail < np.inf:
                yield Split(
                    self.start, self.stop, count, "bands", peak, int(tail), int(more), build
                )
                lowest = peak

    def _peaks(self) -> Array:
        """The result grows band by band, while the inputs that end here shrink."""
        timeline, axis = self.timeline, self.axis
        held = timeline.before[self.start] + self.bands.stop * row_bytes(self.last, axis)
        for x, reads in self.reads.items():
            if timeline.last_read.get(x, self.stop) < self.stop:
                spent = reduce(Rows.hull, reads).start
                held -= (
                    np.repeat(self._all_free(x, spent), self.counts) * spent * row_bytes(x, axis)
                )
        working = self.working[: 2 * (self.stop - self.start)].max(0)
        # Packing cannot use the gap that opens between input and result, so the maxima add up.
        peaks = np.maximum.reduceat(held, self.firsts) + np.maximum.reduceat(working, self.firsts)
        copied = arena_share(self.last) * ~self._all_free(self.last, self.bands.start)
        return np.maximum(peaks, timeline.before[self.stop] + copied)  # type: ignore[no-any-return]

    def _all_free(self, x: Node, starts: Array) -> Array:
        return np.logical_and.reduceat(is_free(x, self.axis, starts), self.firsts)


def _is_banded(timeline: Timeline, x: Node, stop: int, axis: int) -> bool:
    """Whether no reader needs `x` whole."""
    inside = timeline.is_inside(x, stop)
    return inside and all(x in (row_operands(user, axis) or ()) for user in x.users)


def in_bands(operators: Sequence[Node], split: Split, pads_depthwise: bool) -> list[Node]:
    last = operators[-1]
    axis = band_axis(last)
    assert axis is not None
    bands = _even_bands(extent(last, axis), (split.parts,))
    wanted, cuts = {last: bands}, {}
    for n in reversed(operators):
        cuts[n] = cut(n, axis, wanted[n], pads_depthwise)
        for x in row_operands(n, axis) or ():
            wanted[x] = wanted[x].hull(cuts[n].reads) if x in wanted else cuts[n].reads
    builder = _Builder(axis)
    parts = []
    direction = -1 if split.backward else 1
    for band in range(split.parts)[::direction]:
        made: dict[Node, tuple[Node, int]] = {}
        for n in operators:
            reads, gives, padded = (r and (int(r.start[band]), int(r.stop[band])) for r in cuts[n])
            assert reads and gives
            cropped = {
                x: builder.rows(*made.get(x, (x, 0)), reads, early=x not in made)
                for x in row_operands(n, axis) or ()
            }
            margins = (reads[0] - padded[0], padded[1] - reads[1]) if padded else None
            made[n] = builder.band(n, cropped, gives[1] - gives[0], margins), gives[0]
        parts.append(builder.rows(*made[last], (int(bands.start[band]), int(bands.stop[band]))))
    return [*builder.early, *builder.operators, *joined(parts[::direction], axis, last)]


class _Builder:
    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.operators: list[Node] = []
        self.early: list[Node] = []
        """Slices of the run's inputs that cost nothing. Once all are taken, the whole can go."""

    def rows(self, x: Node, offset: int, rows: tuple[int, int], early: bool = False) -> Node:
        """Some rows of an image, from `x`, which holds those from `offset` on."""
        count, axis = rows[1] - rows[0], self.axis
        if count == extent(x, axis):
            return x
        begin = i32(rows[0] - offset if each == axis else 0 for each in range(4))
        size = i32(count if each == axis else -1 for each in range(4))
        view = op.Slice(x, begin, size, type=resized(x.type, axis, count))
        (self.early if early and is_free(x, axis, rows[0]) else self.operators).append(view)
        return view

    def band(
        self, n: Node, cropped: dict[Node, Node], rows: int, margins: tuple[int, int] | None
    ) -> Node:
        operands = [cropped.get(x, x) if x else None for x in n.operands]
        fields: dict[str, Any] = {"type": resized(n.type, self.axis, rows)}
        if isinstance(n, op.Pad | op.PadV2):
            operands[1] = self._paddings(margins_of(n.paddings) or [], margins)
        elif isinstance(n, op.ResizeNearestNeighbor):
            operands[1] = i32(fields["type"].shape[1:3])
        elif isinstance(n, Sliding) and (margins or not any(map(any, own_margins(n)))):
            fields["padding"] = Padding.VALID
            x, paddings = cropped[n.x], self._paddings(own_margins(n), margins or (0, 0))
            if paddings.array.any():
                sizes = [extent(x, a) + int(paddings.array[a].sum()) for a in (1, 2)]
                wider = resized(resized(x.type, 1, sizes[0]), 2, sizes[1])
                operands[0] = pad = op.Pad(x, paddings, type=wider)
                self.operators.append(pad)
        # Always a new node, even where a band needs the whole of `n`.
        self.operators.append(type(n).from_operands(operands, **{**n.options, **fields}))
        return self.operators[-1]

    def _paddings(self, whole: list[tuple[int, int]], margins: tuple[int, int] | None) -> Const:
        return i32(margins if axis == self.axis else sides for axis, sides in enumerate(whole))
