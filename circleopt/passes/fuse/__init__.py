"""Passes that fold an operator into a convolution, product or pool beside it."""

from circleopt.passes.entry import Entry

ENTRIES: list[Entry] = []
