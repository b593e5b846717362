"""All passes, in the order in which the default pipeline tries them."""

from __future__ import annotations

from typing import NamedTuple

from circleopt.errors import UsageError, suggestion
from circleopt.passes import fuse, layout, patterns, shapes, simplify, transposes
from circleopt.passes.circle2circle import EDITS, FLAGS, O1, SETTINGS, UNSUPPORTED
from circleopt.passes.entry import Entry
from circleopt.phase import Pass

# Most patterns only show once the Transposes between their parts are gone, so these go first.
_FIRST = (
    "infer_shapes",
    "remove_dead_code",
    "fold_shape",
    "fold_constants",
    "fold_reshape_target",
    "remove_idle_movement",
    "remove_redundant_transpose",
    "fold_transpose",
    "optimize_layout",
)
_BY_FAMILY = {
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
        *simplify.LATE_ENTRIES,
    )
}
ENTRIES: dict[str, Entry] = {name: _BY_FAMILY[name] for name in (*_FIRST, *_BY_FAMILY)}


def find_pass(name: str) -> Pass:
    if name in UNSUPPORTED:
        raise UsageError(f"circle2circle's --{name} is not supported")
    if name not in ENTRIES:
        hint = suggestion(name, [*ENTRIES, *EDITS, *SETTINGS]) or "; `circleopt passes` lists them"
        raise UsageError(f"there is no pass {name!r}{hint}")
    return ENTRIES[name].implementation


class Listing(NamedTuple):
    name: str
    kind: str
    """One of default, optional, lossy, edit, setting and unsupported."""
    flag: str | None
    """Where circle2circle has a flag of this name, "O1" if that is in its O1, or else "yes"."""
    description: str


def list_passes() -> list[Listing]:
    """Every pass and circle2circle flag: the default pipeline in its order, then the rest."""
    rows = [
        (name, "lossy" if lossy else "default" if default else "optional", each.__doc__ or "")
        for name, (each, default, lossy) in ENTRIES.items()
    ]
    rows.sort(key=lambda row: (row[1] != "default", row[0] if row[1] != "default" else ""))
    for kind, flags in (("edit", EDITS), ("setting", SETTINGS), ("unsupported", UNSUPPORTED)):
        rows += [(name, kind, text) for name, text in flags.items()]
    return [
        Listing(name, kind, "O1" if name in O1 else "yes" if name in FLAGS else None, summary)
        for name, kind, text in rows
        for summary in [text.strip().partition("\n")[0]]
    ]


def require_flag(name: str) -> None:
    """Refuse all but the flags of circle2circle that are supported."""
    if name in UNSUPPORTED:
        find_pass(name)
    if name not in FLAGS:
        flag, flags = f"--{name}", [f"--{each}" for each in sorted(FLAGS)]
        hint = f"; give it as --pass {name}" if name in ENTRIES else suggestion(flag, flags)
        raise UsageError(f"there is no option {flag!r}{hint}")
