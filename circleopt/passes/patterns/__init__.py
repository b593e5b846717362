"""Passes that make one operator of several, or several of one."""

from circleopt.passes.entry import Entry
from circleopt.passes.patterns import decompose

ENTRIES: list[Entry] = [
    Entry(decompose.decompose_hardswish, default=False),
    Entry(decompose.decompose_softmax, default=False),
]
