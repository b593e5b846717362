"""Passes that remove work: folding, sharing, identities and chains of views."""

from circleopt.passes.entry import Entry
from circleopt.passes.simplify import folding

ENTRIES: list[Entry] = [
    Entry(folding.fold_shape),
    Entry(folding.fold_constants),
    Entry(folding.fold_reshape_target),
    Entry(folding.fold_zeros_like),
    Entry(folding.fold_dequantize, default=False),
    Entry(folding.fold_densify, default=False),
]
