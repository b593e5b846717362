"""Finding passes and circle2circle's flags by name."""

from __future__ import annotations

from typing import NamedTuple

from circleopt.errors import UsageError, suggestion
from circleopt.passes.circle2circle import EDITS, FLAGS, O1, PARTS, SETTINGS, UNSUPPORTED
from circleopt.passes.pipeline import DEFAULT, LOSSY, OPTIONAL
from circleopt.rewriting.runner import Pass

PASSES = {each.name: each for each in (*DEFAULT, *OPTIONAL, *PARTS, *LOSSY)}


def find_pass(name: str) -> Pass:
    if name in UNSUPPORTED:
        raise UsageError(f"circle2circle's --{name} is not supported")
    if name not in PASSES:
        hint = suggestion(name, [*PASSES, *EDITS, *SETTINGS]) or "; `circleopt passes` lists them"
        raise UsageError(f"there is no pass {name!r}{hint}")
    return PASSES[name]


class Listing(NamedTuple):
    name: str
    kind: str
    """One of default, optional, lossy, edit, setting and unsupported."""
    flag: str | None
    """Where circle2circle has a flag of this name, "O1" if that is in its O1, or else "yes"."""
    description: str


def list_passes() -> list[Listing]:
    """Every pass and circle2circle flag: the default pipeline in its order, then the rest."""
    rows = [(each.name, "default", each.__doc__ or "") for each in DEFAULT]
    rows += sorted(
        (each.name, "lossy" if each in LOSSY else "optional", each.__doc__ or "")
        for each in (*OPTIONAL, *PARTS, *LOSSY)
    )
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
        hint = f"; give it as --pass {name}" if name in PASSES else suggestion(flag, flags)
        raise UsageError(f"there is no option {flag!r}{hint}")
