"""What a rule of validation reports."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Gravity(IntEnum):
    ODD = 0
    """Real files have it, and some runtime runs them."""
    WRONG = 1
    """Against the format, but what the model means is still plain."""
    FATAL = 2
    """The model has no meaning, so no pass may look at it."""


class Fault(NamedTuple):
    gravity: Gravity
    kind: str  # stays the same wherever rewrites carry the fault
    reason: str


def odd(reason: str) -> Fault:
    return Fault(Gravity.ODD, "", reason)


def wrong(kind: str, reason: str) -> Fault:
    return Fault(Gravity.WRONG, kind, reason)


def fatal(reason: str) -> Fault:
    return Fault(Gravity.FATAL, "fatal", reason)
