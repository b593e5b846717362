"""Ways to compute a run of operators in parts, and the choice among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.passes.memory.order import arena_share
from circleopt.types import DType, Type

MAX_JOINED = 10  # inputs of a Concatenation
JOIN_BYTES = 176  # what one takes of the tail
JOINED_DTYPES = (DType.FLOAT32, DType.INT8, DType.INT16)
THRESHOLDS = 96
MAC_LEVELS = 60


class Split(NamedTuple):
    """The operators from `start` up to `stop`, of which only the last has readers elsewhere."""

    start: int
    stop: int
    parts: int
    kind: str
    peak: int
    """An estimate of the arena's head while they run."""
    persistent: int
    """An estimate of what the new operators add to its tail."""
    macs: int
    build: Callable[[Sequence[Node], Split], list[Node]]
    """The new operators in running order, from the old ones."""
    backward: bool = False
    """Whether the last part is computed first."""


class Timeline:
    """A graph's operators in order, and the bytes that are alive between them."""

    def __init__(self, graph: Graph, peaks: list[int]) -> None:
        self.operators, self.peaks = graph.operators(), peaks
        self.index = {node: i for i, node in enumerate(self.operators)}
        end = len(self.operators)
        self.last_read: dict[Node, int] = {}
        changes = [0] * (end + 2)
        for born, node in [*((-1, x) for x in graph.inputs), *enumerate(self.operators)]:
            for tensor in node.results:
                last = max((self.index.get(user, end) for user in tensor.users), default=born)
                self.last_read[tensor] = last
                changes[born + 1] += arena_share(tensor)
                changes[last + 1] -= arena_share(tensor)
        self.before = list(accumulate(changes))

    def is_inside(self, node: Node, stop: int) -> bool:
        """Whether only operators before `stop` read the node."""
        return bool(node.uses) and self.last_read[node] < stop


def joined(parts: list[Node], axis: int, like: Node) -> list[Node]:
    """The Concatenations that make `like` of its parts, the last giving the whole."""
    joins: list[Node] = []
    while len(parts) > 1:
        head, parts = parts[:MAX_JOINED], parts[MAX_JOINED:]
        size = sum(extent(part, axis) for part in head)
        joins.append(op.Concatenation(head, axis=axis, type=resized(like.type, axis, size)))
        parts.insert(0, joins[-1])
    return joins


def extent(tensor: Node, axis: int) -> int:
    size = (tensor.type.shape or ())[axis]
    assert isinstance(size, int)
    return size


def resized(type: Type, axis: int, size: int) -> Type:
    shape = list(type.shape or ())
    shape[axis] = size
    return type.with_shape(shape)


class Choices:
    """For each limit on the head and on the extra MACs, the splits that add least to the tail.

    A shortest path over the places between operators, for all limits at once.
    """

    def __init__(self, peaks: list[int], splits: Iterable[Split], max_macs: int) -> None:
        self._peaks, self._unit = peaks, max(1, max_macs // MAC_LEVELS)
        self._ending: dict[int, list[Split]] = defaultdict(list)
        for split in splits:
            if split.macs <= min(max_macs, self._unit * MAC_LEVELS):
                self._ending[split.stop].append(split)
        heights = sorted({0, *peaks, *(s.peak for each in self._ending.values() for s in each)})
        reachable = np.array(heights[heights.index(self._lowest()) :])
        wanted = np.geomspace(max(1, reachable[0]), max(1, reachable[-1]), THRESHOLDS)
        picks = np.maximum(np.searchsorted(reachable, wanted * (1 + 1e-9), "right") - 1, 0)
        self.heads = np.unique(reachable[picks])
        self._tails = [np.zeros((len(self.heads), MAC_LEVELS + 1), np.float32)]
        for stop, peak in enumerate(peaks, 1):
            tails = self._tails[-1]
            if peak > self.heads[0] or stop in self._ending:
                tails = np.where(self.heads[:, None] >= peak, tails, np.float32(np.inf))
            for split in self._ending.get(stop, ()):
                row, level = int(self.heads.searchsorted(split.peak)), self._level(split)
                source = self._tails[split.start][row:, : MAC_LEVELS + 1 - level]
                np.minimum(tails[row:, level:], source + split.persistent, out=tails[row:, level:])
            self._tails.append(tails)
        self.tails = self._tails[-1]
        """By head and by level of MACs; infinite where nothing meets both."""

    def _level(self, split: Split) -> int:
        return max(0, -(-split.macs // self._unit))

    def _lowest(self) -> int:
        """The smallest head, were MACs free."""
        lowest = [0]
        for stop, peak in enumerate(self._peaks, 1):
            split = [max(lowest[s.start], s.peak) for s in self._ending.get(stop, ())]
            lowest.append(min([max(lowest[-1], peak), *split]))
        return lowest[-1]

    def splits(self, row: int, level: int) -> tuple[Split, ...]:
        chosen, stop, head = [], len(self._peaks), self.heads[row]
        while stop:
            tail = self._tails[stop][row, level]
            if self._peaks[stop - 1] <= head and self._tails[stop - 1][row, level] == tail:
                stop -= 1
                continue
            ways = (
                s
                for s in self._ending[stop]
                if s.peak <= head
                and self._level(s) <= level
                and self._tails[s.start][row, level - self._level(s)] + s.persistent == tail
            )
            chosen.append(min(ways, key=lambda split: split.macs))
            stop, level = chosen[-1].start, level - self._level(chosen[-1])
        return tuple(chosen[::-1])
