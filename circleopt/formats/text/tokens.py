"""Text to tokens, a cursor over them, and errors that point into the text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from circleopt.errors import ModelError, printable

MAX_DEPTH = 64  # of brackets and branches; the parser recurses on those and on nothing else

# The memory budget for what a short text can expand to: splats, results, reused table entries.
BUDGET = 256 << 20
BUDGET_PER_CHARACTER = 256

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?:[\s\ufeff]++|//[^\n]*+)*+(?:
      (?P<variable>%(?:\w++|{_STRING}))
    | (?P<field>(?<=[\w)"}}])\.[0-9]++)
    | (?P<number>0[xX][\w.]*+(?:(?<=[pP])[-+]\w++)?|\.?[0-9][\w.]*+(?:(?<=[eE])[-+]\w++)?)
    | (?P<comment>/\*)
    | (?P<sign>->|[<>=!]=|\#\[|\.\.\.|[-+*/<>=(){{}}\[\],:;?.])
    | (?P<base64>base64"[^"]*+")
    | (?P<bytes>b{_STRING})
    | (?P<word>\w++)
    | (?P<function>@(?:\w++|{_STRING}))
    | (?P<string>{_STRING})
    | (?P<end>\Z)
    | (?P<stray>.)
    )""",
    re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", '"': '"', "'": "'", "\\": "\\"}
_EXCERPT = 60  # characters on either side of the caret


class ParseError(ModelError):
    """A text is not the text form. The message starts with the file, line and column."""

    def in_file(self, path: object) -> ModelError:
        return self


class Tokens:
    """The tokens of a text, and a cursor over them. A token is identified by its index."""

    def __init__(self, source: str, origin: str) -> None:
        self.source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.origin = origin
        self.kinds: list[str] = []
        self.texts: list[str] = []
        self.starts: list[int] = []
        self.at = self.depth = 0
        self.budget = BUDGET + BUDGET_PER_CHARACTER * len(source)
        # A lexical error is raised only after the version check, whose message is more useful.
        self.lexical_error = self._tokenize()
        for _ in range(6):  # so that looking ahead needs no check
            self._append("end", "", len(self.source.rstrip()))

    def _append(self, kind: str, text: str, start: int) -> None:
        self.kinds.append(kind)
        self.texts.append(text)
        self.starts.append(start)

    def _tokenize(self) -> ParseError | None:
        source, position = self.source, 0
        if not source.isascii() and (undecoded := re.search("[\ud800-\udfff]", source)):
            return self._error_at(undecoded.start(), "this is not UTF-8; save the file as UTF-8")
        while (match := _TOKEN.match(source, position)) and (kind := match.lastgroup) != "end":
            assert kind is not None
            start, position = match.span(kind)
            if kind == "stray":
                what = "unterminated string" if match[kind] == '"' else "unexpected character"
                return self._error_at(start, f"{what} {match[kind]!r}")
            if kind != "comment":
                self._append(kind, match[kind], start)
                continue
            open_comments = 1
            while open_comments:
                if not (edge := _COMMENT_EDGE.search(source, position)):
                    return self._error_at(start, "this comment is never closed")
                open_comments += 1 if edge[0] == "/*" else -1
                position = edge.end()
        return None

    @property
    def kind(self) -> str:
        return self.kinds[self.at]

    def peek(self, ahead: int = 0) -> str:
        return self.texts[self.at + ahead]

    def take(self, kind: str, what: str) -> str:
        if self.kinds[self.at] != kind:
            raise self.expected(what)
        self.at += 1
        return self.texts[self.at - 1]

    def accept(self, text: str) -> bool:
        found = self.texts[self.at] == text
        self.at += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(f"'{text}'")

    def items(self, closing: str) -> Iterator[None]:
        """Yield once per item of a comma-separated list, after its opening bracket."""
        self.enter()
        while not self.accept(closing):
            yield
            if closing == ">" and self.peek() == ">=":  # as in `%y: i8<scale=1>= ...`
                self.texts[self.at] = "="
                break
            if not self.accept(",") and self.peek() != closing:
                raise self.expected(f"',' or '{closing}'")
        self.depth -= 1

    def enter(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(f"nesting is too deep: the limit is {MAX_DEPTH}", self.at - 1)

    @contextmanager
    def visiting(self, token: int) -> Iterator[None]:
        """Read elsewhere in the text, then come back."""
        before, self.at = self.at, token
        yield
        self.at = before

    def starts_line(self) -> bool:
        return self.source.find("\n", self.starts[self.at - 1], self.starts[self.at]) >= 0

    def charge(self, size: int, token: int) -> None:
        self.budget -= max(size, 0)
        if self.budget < 0:
            limit = f"{BUDGET >> 20} MiB"
            raise self.error(f"the text asks for over {limit} that it does not spell out", token)

    def unquoted(self, token: int) -> str:
        """A string, or a name without its sigil. Bytes that are not UTF-8 become surrogates."""
        text = self.texts[token]
        if not text.endswith('"'):
            return text[1:] if text.startswith(("%", "@")) else text

        def meaning(escape: re.Match[str]) -> str:
            if len(escape[1]) == 1 and escape[1] in ESCAPES:
                return ESCAPES[escape[1]]
            code = int(escape[1][1:] or "-1", 16)
            if code < 0 or code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
                raise self.error(f"{escape[0]} is not an escape; a backslash is \\\\", token)
            return chr(code + 0xDC00 * (escape[1][0] == "x" and code >= 0x80))

        escaped = _ESCAPE.sub(meaning, text[text.index('"') + 1 : -1])
        return escaped.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")

    def expected(self, what: str) -> ParseError:
        found = f"'{self.peek()[:30]}'" if self.peek() else "the end of the text"
        return self.error(f"expected {what}, found {found}")

    def error(self, message: str, token: int | None = None) -> ParseError:
        return self._error_at(self.starts[self.at if token is None else token], message)

    def _error_at(self, offset: int, message: str) -> ParseError:
        start = self.source.rfind("\n", 0, offset) + 1
        line, column = self.source.count("\n", 0, offset) + 1, offset - start + 1
        before = self.source[max(start, offset - _EXCERPT) : offset]
        after = self.source[offset : offset + _EXCERPT].partition("\n")[0]
        before, after = (printable(part.replace("\t", " ")) for part in (before, after))
        before = "..." * (offset - start > _EXCERPT) + before
        place = printable(f"{self.origin}:{line}:{column}: {message[:1000]}")
        return ParseError(f"{place}\n  {before}{after}\n  {' ' * len(before)}^")
