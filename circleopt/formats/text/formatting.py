"""Values, types, constants and the meta table as text."""

from __future__ import annotations

import binascii
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from circleopt.errors import CircleOptError, UsageError
from circleopt.formats.text.numbers import float_text, to_array
from circleopt.formats.text.tokens import ESCAPES
from circleopt.nodes import Const
from circleopt.types import Blob, DType, Quantization, StoredTensor, Type
from circleopt.types.tensor import shape_text

MAX_INLINE = 16  # elements of a constant or a list
MAX_INLINE_BYTES = 256
_MAX_SPLAT_BYTES = 2048  # larger splats could exceed the parser's memory budget
_LINE_BYTES = 72
_BLOCK_BYTES = _LINE_BYTES << 14
_ESCAPED = {char: f"\\{letter}" for letter, char in ESCAPES.items() if letter != "'"}


def quoted(text: str) -> str:
    """A string literal, with nothing in it that a terminal would act on."""
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return f'"{"".join(map(_escaped, text))}"'


def _escaped(char: str) -> str:
    if char in _ESCAPED or char.isprintable():
        return _ESCAPED.get(char, char)
    code = ord(char)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def identifier(name: str) -> str:
    """A name, quoted unless it is a plain identifier."""
    return name if re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) else quoted(name)


class ValueFormatter:
    """Formats values. Long ones go into the meta table, or with `elide` are left out."""

    def __init__(self, elide: bool) -> None:
        self.elide = elide
        self._numbers: dict[int, tuple[int, object]] = {}  # by id; holding the object pins its id
        self._entries: dict[int, Blob | str] = {}

    def number(self, subject: object) -> int:
        return self._numbers.setdefault(id(subject), (len(self._numbers), subject))[0]

    def _entry(self, subject: object, entry: Blob | str) -> str:
        self._entries[number := self.number(subject)] = entry
        return f"meta[{number}]"

    def value(self, value: Any, hoist: bool = True) -> str:
        match value:
            case None:
                return "none"
            case bool() | np.bool_():
                return "true" if value else "false"
            case IntEnum():
                return f"{type(value).__name__}.{value.name}"
            case DType() | int() | np.integer():
                return str(value)
            case float() | np.floating():
                return float_text(value)
            case str():
                return quoted(value)
            case Blob():
                return f"<{value.size} bytes>" if self.elide else self._entry(value, value)
            case bytes():
                if self.elide and len(value) > MAX_INLINE_BYTES // 4:
                    return f"<{len(value)} bytes>"
                text = "b" + quoted(value.decode("ascii", "surrogateescape"))
                return self._entry(value, text) if hoist and len(value) > 64 else text
            case StoredTensor(name, kind, data, extras):
                if self.elide:
                    return f"tensor({kind})"
                fields = {"name": name, **({"data": data} if data else {}), **extras}
                text = f"tensor({self.type(kind, False)}, {self.fields(fields, False)})"
                return self._entry(value, text) if hoist else text
            case Mapping():
                return f"{{{self.fields(value, hoist)}}}"
            case tuple() | list():
                long = len(value) > MAX_INLINE and not isinstance(value[0], Blob | tuple | dict)
                if long and self.elide:
                    return "[...]"
                text = f"[{', '.join([self.value(item, hoist and not long) for item in value])}]"
                return self._entry(value, text) if long and hoist else text
        raise UsageError(f"the text form cannot hold {value!r:.60}")

    def fields(self, record: Mapping[str, Any], hoist: bool = True) -> str:
        return ", ".join(f"{identifier(str(k))}={self.value(v, hoist)}" for k, v in record.items())

    def annotation(self, record: Mapping[str, Any]) -> str:
        return f" #[{self.fields(record)}]" if record else ""

    def type(self, type: Type, hoist: bool = True) -> str:
        quantization = (
            type.quantization and f"<{self.fields(_parameters(type.quantization), hoist)}>"
        )
        return f"{type.dtype}{shape_text(type.shape)}{quantization or ''}"

    def constant(self, node: Const, elements: str | None) -> str:
        data = "{...}" if self.elide else None
        return f"{self.type(node.type)} {elements or data or self.value(node.data)}"

    def table(self) -> Iterator[str]:
        for number, entry in sorted(self._entries.items()):
            if isinstance(entry, str):
                yield f"meta[{number}] = {entry}\n"
                continue
            yield f'meta[{number}] = base64"'
            view, line_break = entry.view(), "\n" * (entry.size > _LINE_BYTES)
            for start in range(0, entry.size, _BLOCK_BYTES):
                digits = binascii.b2a_base64(
                    view[start : start + _BLOCK_BYTES], newline=False
                ).decode()
                width = _LINE_BYTES // 3 * 4
                yield line_break + "\n".join(
                    [digits[i : i + width] for i in range(0, len(digits), width)]
                )
            yield '"\n'


def _parameters(quantization: Quantization) -> dict[str, Any]:
    scales, points = single_precision(quantization.scales), quantization.zero_points
    fields: dict[str, Any] = {"scale": scales[0] if len(scales) == 1 else scales}
    if len(points) != len(scales) or len(set(points)) > 1:
        fields["zero_point"] = points
    elif any(points):
        fields["zero_point"] = points[0]
    if quantization.axis or len(scales) > 1:
        fields["axis"] = quantization.axis
    if quantization.details is not None:
        fields["details"] = quantization.details
    return fields


def single_precision(values: Iterable[float]) -> list[np.float32]:
    return [np.float32(value) for value in values]


def elements(node: Const) -> str | None:
    """`{1, 2, 3}` for a small constant, if parsing that gives the same bytes; else None."""
    dtype, count = node.type.dtype, math.prod(node.shape)
    if not dtype.has_arrays or node.data.size > _MAX_SPLAT_BYTES or count > 8 * _MAX_SPLAT_BYTES:
        return None
    try:
        flat = dtype.unpack(node.data.view(), count)
    except CircleOptError:
        return None
    if dtype is DType.STRING:
        values = [item.decode("utf-8", "surrogateescape") for item in flat]
        fits = node.data.size <= MAX_INLINE_BYTES
        texts = list(map(quoted, values))
    else:
        if count > 4 and flat.tobytes() == flat[:1].tobytes() * count:
            flat = flat[:1]
        if not (fits := len(flat) <= MAX_INLINE):
            return None
        values = list(map(_as_read, flat.tolist()))
        texts = [_element(item) for item in flat]
    if not fits or bytes(node.data) != bytes(dtype.pack(np.resize(to_array(values, dtype), count))):
        return None
    return f"{{{', '.join(texts)}}}"


def _as_read(value: Any) -> Any:
    """The value as the parser would read it back: a NaN keeps its sign but loses its payload."""
    if isinstance(value, complex):
        return _as_read(value.real), _as_read(value.imag)
    return math.copysign(math.nan, value) if value != value else value


def _element(item: Any) -> str:
    if isinstance(item, np.complexfloating):
        return f"({float_text(item.real)}, {float_text(item.imag)})"
    if isinstance(item, np.bool_ | np.integer):
        return str(item).lower()
    return float_text(item if isinstance(item, np.floating) else np.float32(item))
