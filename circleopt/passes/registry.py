"""All passes, in the order in which the default pipeline tries them."""

from __future__ import annotations

from circleopt.errors import UsageError, suggestion
from circleopt.passes import fuse, layout, patterns, shapes, simplify, transposes
from circleopt.passes.entry import Entry
from circleopt.phase import Pass

ENTRIES: dict[str, Entry] = {
    entry.implementation.name: entry
    for entry in (
        Entry(shapes.infer_shapes),
        Entry(shapes.remove_dead_code),
        Entry(transposes.remove_redundant_transpose),
        Entry(transposes.fold_transpose),
        Entry(transposes.substitute_transpose_to_reshape),
        Entry(transposes.remove_redundant_reshape),
        Entry(transposes.remove_unnecessary_reshape),
        *simplify.ENTRIES,
        *patterns.ENTRIES,
        *fuse.ENTRIES,
        *layout.ENTRIES,
    )
}


def find_pass(name: str) -> Pass:
    if name not in ENTRIES:
        hint = suggestion(name, ENTRIES) or "; `circleopt passes` lists them"
        raise UsageError(f"there is no pass {name!r}{hint}")
    return ENTRIES[name].implementation
