"""The text form, .ctxt; docs/text-form.md describes it.

Every load asks `recognizes`, so the parser and the printer are imported only when needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from circleopt.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from circleopt.graph import Graph
    from circleopt.module import Module

VERSION = 1

_START = rb"(?:\xef\xbb\xbf)*\s*+(?://|/\*|#\[|def\b|meta\[)"
_WIDE_START = rb"\xff\xfe|\xfe\xff|\0?[#/d]\0[\[/*e]\0"


def recognizes(data: memoryview) -> bool:
    """Whether a file looks like the text form, even in an encoding that `read` refuses."""
    return bool(re.match(_START, data) or re.match(_WIDE_START, data))


def read(data: memoryview, origin: str) -> Module:
    from circleopt.formats.text.parser import parse_module
    from circleopt.formats.text.tokens import ParseError

    if re.match(_WIDE_START, data):
        raise ParseError(f"{origin}: it is saved as UTF-16 or UTF-32; save it as UTF-8")
    return parse_module(str(data, "utf-8", "surrogateescape"), origin, None, {})


def write(module: Module) -> Iterator[bytes]:
    """The file, piece by piece."""
    from circleopt.formats.text.printer import Printer

    return (piece.encode() for piece in Printer(module, elide=False).pieces())


def parse(
    text: str,
    *,
    module: Module | None = None,
    constants: Mapping[str, ArrayLike] | Sequence[ArrayLike] | None = None,
) -> Module:
    """Read the text form.

    With a `module`, the text may call its functions, and adds its own to it. `constants` holds
    arrays that the text refers to as `meta[key]`.
    """
    from circleopt.formats.text.parser import parse_module

    if not isinstance(text, str):
        raise UsageError(f"parse takes a str, not {type(text).__name__}; `load` reads files")
    given = () if constants is None else constants
    entries = given.items() if isinstance(given, Mapping) else enumerate(given)
    return parse_module(text, "<text>", module, {str(key): array for key, array in entries})


def to_text(subject: Module | Graph, *, elide: bool = False) -> str:
    """A module, or a graph with those that it calls, in the text form.

    `elide` leaves out large constants and storage details, so the result is only for reading.
    """
    from circleopt.formats.text.printer import Printer

    return "".join(Printer(subject, elide).pieces())
