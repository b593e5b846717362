"""What can go wrong, and how it is put into words."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import NamedTuple


class CircleOptError(Exception):
    """The base of every error that circleopt raises."""


class UsageError(CircleOptError):
    """The request cannot be met: an unknown name, a bad argument, a path that cannot be used."""


class InternalError(CircleOptError):
    """A bug in circleopt, or in a pass that it was given."""


class Problem(NamedTuple):
    """What is wrong at one place in a model."""

    reasons: tuple[str, ...]
    subgraph: int | None = None
    operator: int | None = None
    op: str | None = None
    name: str | None = None
    warning: bool = False

    @property
    def place(self) -> str:
        subject = " ".join(filter(None, [self.op, self.name and f'"{printable(self.name)}"']))
        if self.operator is not None:
            subject = f"operator {self.operator}" + (f" ({subject})" if subject else "")
        elif subject and not self.op:
            subject = f"tensor {subject}"
        graph = "" if self.subgraph is None else f"subgraph {self.subgraph}"
        return ", ".join(filter(None, [graph, subject]))

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.place, "; ".join(self.reasons)]))


class ModelError(CircleOptError):
    """A model is malformed, or holds something that cannot be written where it should go."""

    def __init__(self, message: str, problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = tuple(problems) or (Problem((message,)),)

    @classmethod
    def of(cls, *problems: Problem) -> ModelError:
        more = f" (and {len(problems) - 1} more; see `circleopt check`)" if problems[1:] else ""
        return cls(f"{problems[0]}{more}", problems)

    def in_file(self, path: object) -> ModelError:
        return type(self)(f"{printable(str(path))}: {self}", self.problems)


class ShapeError(ModelError):
    """An operator's operands contradict each other."""


class CircleOptWarning(UserWarning):
    """Something was dropped or left alone, and the user should know."""


def warn(message: str) -> None:
    warnings.warn(message, CircleOptWarning, stacklevel=2)


def printable(text: str) -> str:
    """Text from a model, with everything that a terminal would act on escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggestion(word: str, known: Iterable[str], count: int = 1) -> str:
    """The end of a message about an unknown `word`: the nearest known ones, if any are near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(known), n=count, cutoff=0.5)
    return f"; did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
