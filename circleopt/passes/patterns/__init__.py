"""Passes that find one operator spelt out as several."""

from circleopt.passes.entry import Entry

ENTRIES: list[Entry] = []
