"""Writing HTML. Every string is escaped unless it is `Markup`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

from circleopt.errors import printable


class Markup(str):
    """HTML that is safe to put in a page as it is."""


Content: TypeAlias = "str | int | Iterable[Content] | None"


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """An element. `class_` is written `class`, and `aria_label` is written `aria-label`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if content is None:
        return Markup()
    if isinstance(content, str | int):
        return Markup(escape(printable(str(content)), quote=False))
    return Markup("".join(map(joined, content)))


def lines(texts: Iterable[str | None]) -> Markup:
    return Markup("\n".join(joined(text) for text in texts if text))


def table(columns: Sequence[str], rows: Iterable[Sequence[Content]], limit: int = 200) -> Markup:
    """A table of at most `limit` rows. A column whose title starts with # holds numbers."""
    kinds = ["number" if column.startswith("#") else None for column in columns]
    head = [tag("th", c.lstrip("#"), class_=kind) for c, kind in zip(columns, kinds, strict=True)]
    listed = list(rows)
    body = [
        tag("tr", (tag("td", cell, class_=kind) for cell, kind in zip(row, kinds, strict=True)))
        for row in listed[:limit]
    ]
    grid = tag("table", tag("thead", tag("tr", head)), tag("tbody", body))
    return joined([tag("div", grid, class_="table"), left_out(len(listed) - limit, "rows")])


def left_out(count: int, what: str) -> Markup | None:
    return note(f"{count:,} more {what} are left out.") if count > 0 else None


def note(*content: Content) -> Markup:
    return tag("p", content, class_="note")


def shortened(text: str, length: int) -> str:
    """The end of a name, which is where converters put what sets it apart."""
    return text if len(text) <= length else "…" + text[1 - length :]
