"""What a rule of validation reports."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Severity(IntEnum):
    ODD = 0
    """Real files have it, and some runtime runs them."""
    WRONG = 1
    """Against the format, but what the model means is still plain."""
    FATAL = 2
    """The model has no meaning, so no pass may look at it."""


class Fault(NamedTuple):
    severity: Severity
    kind: str  # identifies the fault before and after rewrites, wherever it then is
    reason: str


def odd(reason: str) -> Fault:
    return Fault(Severity.ODD, "", reason)


def wrong(kind: str, reason: str) -> Fault:
    return Fault(Severity.WRONG, kind, reason)


def fatal(reason: str) -> Fault:
    return Fault(Severity.FATAL, "fatal", reason)
