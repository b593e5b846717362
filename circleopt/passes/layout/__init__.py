"""Passes that move and remove Transposes."""

from circleopt.passes.entry import Entry

ENTRIES: list[Entry] = []
