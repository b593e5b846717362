"""Placing a graph's boxes in layers, top to bottom.

Networks are mostly long chains, and read best with each chain drawn straight. So the longest
path is placed first, and every other chain, and every edge that skips layers, takes the free
columns nearest to where it branches off.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import count
from operator import or_
from typing import NamedTuple

BOX_COLUMNS = 19
"""The width of a box and the gap beside it; an edge takes one column."""

_GUTTER = 2  # columns kept for edges between boxes
_MARGIN = 3  # and to the left of the longest path


class Placement(NamedTuple):
    layers: list[int]
    columns: list[int]
    """The first column of each box."""
    lanes: dict[int, int]
    """The column in which a box's edges run past other layers, if any does."""
    width: int


def place(sources: Sequence[Sequence[int]]) -> Placement:
    """`sources` lists, for each box, the earlier ones that it reads."""
    readers: list[list[int]] = [[] for _ in sources]
    layers: list[int] = []
    for box, its_sources in enumerate(sources):
        layers.append(max((layers[source] + 1 for source in its_sources), default=0))
        for source in its_sources:
            readers[source].append(box)
    heights = [0] * len(sources)
    for box in reversed(range(len(sources))):
        heights[box] = max((heights[reader] + 1 for reader in readers[box]), default=0)
        if readers[box] and not sources[box]:
            layers[box] = min(layers[reader] for reader in readers[box]) - 1

    grid = _Grid(max(layers, default=0) + 1)
    columns: dict[int, int] = {}
    lanes = {}
    for box in sorted(range(len(sources)), key=lambda box: (layers[box], -heights[box])):
        if box not in columns:
            chain = [box]
            while following := [
                reader
                for reader in readers[chain[-1]]
                if layers[reader] == layers[chain[-1]] + 1 and reader not in columns
            ]:
                chain.append(max(following, key=heights.__getitem__))
            anchors = [*sources[box], *readers[chain[-1]]]
            near = next((columns[anchor] for anchor in anchors if anchor in columns), _MARGIN)
            column = grid.take(range(layers[box], layers[chain[-1]] + 1), BOX_COLUMNS, near)
            columns.update(dict.fromkeys(chain, column))
        last = max((layers[reader] for reader in readers[box]), default=0)
        if skipped := range(layers[box] + 1, last):
            lanes[box] = (skipped, columns[box] + BOX_COLUMNS // 2)
    # Short edges go first, and so lie inside the long ones that span them.
    by_length = sorted(lanes.items(), key=lambda lane: len(lane[1][0]))
    taken = {box: grid.take(skipped, 1, near) for box, (skipped, near) in by_length}
    return Placement(layers, [columns[box] for box in range(len(sources))], taken, grid.width)


class _Grid:
    def __init__(self, layers: int) -> None:
        self.taken = [0] * layers  # a bit for each column
        self.width = 0

    def take(self, layers: range, width: int, near: int) -> int:
        """The first of `width` columns that were free in all these layers."""
        taken, block = reduce(or_, self.taken[layers.start : layers.stop]), (1 << width) - 1
        column = next(
            column
            for distance in count(step=width + _GUTTER if width > 1 else 1)
            for column in (near - distance, near + distance)
            if column >= 0 and not taken >> column & block
        )
        for layer in layers:
            self.taken[layer] |= block << column
        self.width = max(self.width, column + width)
        return column
