"""Passes that remove work: folding, sharing, identities and chains of views."""

from circleopt.passes.entry import Entry

ENTRIES: list[Entry] = []
