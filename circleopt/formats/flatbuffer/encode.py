"""Records to flatbuffer bytes.

Tables are written front to back, each before what it points at, with one `struct` call for all
that have the same fields. That is several times as fast as the flatbuffers package's Builder.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from circleopt.errors import ModelError
from circleopt.formats.flatbuffer.dialect import IDENTIFIERS, STRUCT_CODES, Dialect, Field, Record

ALIGNMENT = 16
MAX_SIZE = (1 << 31) - 1

_U32 = struct.Struct("<I")
_PADDING = [bytes(count) for count in range(ALIGNMENT + 1)]
_PACK_ERRORS = (TypeError, ValueError, OverflowError, AttributeError, struct.error)


class DeferredVector(NamedTuple):
    """A byte vector that the caller writes itself, this far past the end of the tables."""

    distance: int


class _Layout(NamedTuple):
    """How the tables that store one set of fields are written."""

    vtable: int
    wide: bool  # the table starts with 8-byte fields, which must be aligned
    pack: Callable[..., bytes]
    names: list[str]
    references: list[tuple[Field, int]]


def encode(model: Record, dialect: Dialect, compact: bool = False) -> bytes:
    """The tables of a model; their size is a multiple of ALIGNMENT.

    With `compact`, equal tables and vectors are stored once, which takes longer. Equal zero points
    always are: they take eight bytes for each channel of a weight or bias, and are mostly zeros.
    """
    encoder = _Encoder(dialect, compact)
    data = encoder.data
    _U32.pack_into(data, 0, encoder.table("Model", model))
    encoder.write_shared()
    data += _PADDING[-len(data) % ALIGNMENT]
    for position, distance in encoder.deferred:
        if len(data) + distance > MAX_SIZE:
            raise ModelError("its tables and small constants are past a flatbuffer's 2 GiB")
        _U32.pack_into(data, position, len(data) + distance - position)
    return bytes(data)


class _Encoder:
    """The length of `data` is a multiple of 4 between calls."""

    def __init__(self, dialect: Dialect, compact: bool) -> None:
        self.data = bytearray(bytes(4) + IDENTIFIERS[dialect.format])
        self.deferred: list[tuple[int, int]] = []
        self._dialect, self._compact = dialect, compact
        self._shared: dict[str, tuple[Field, Any, list[int]]] = {}
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._vtables: dict[bytes, int] = {}

    def table(self, table: str, record: Record) -> int:
        data, fields = self.data, self._dialect.fields(table)
        stored: Record = {}
        for name, value in record.items():
            if value is None or name == "table":
                continue
            if name not in fields:
                raise ModelError(f"{self._dialect.title} cannot hold {table}.{name}")
            _, _, kind, _, enum, default = fields[name]
            if default is None:  # an offset, filled in below
                stored[name] = 0
                if enum and kind == "union":
                    stored[name + "_type"] = self._code(enum, value["table"])
            elif value != default or (kind == "f32" and str(value) == "-0.0"):
                stored[name] = self._code(enum, value) if enum else value
        layout = self._layouts.get((table, *stored)) or self._layout(table, stored)
        vtable, wide, pack, names, references = layout
        if wide and not len(data) & 4:
            data += _PADDING[4]
        position = len(data)
        try:
            data += pack(position - vtable, *map(stored.get, names))
        except _PACK_ERRORS:
            raise ModelError(f"{table} cannot hold {stored!r:.200}") from None
        for field, offset in references:
            value, offset = record[field.name], position + offset
            if type(value) is DeferredVector:
                self.deferred.append((offset, value.distance))
            elif field.name == "zero_point" or (
                self._compact and (field.kind in STRUCT_CODES or not field.vector)
            ):
                key = repr((field.kind, bytes(value) if type(value) is memoryview else value))
                self._shared.setdefault(key, (field, value, []))[2].append(offset)
            else:
                _U32.pack_into(data, offset, self._child(field, value) - offset)
        return position

    def write_shared(self) -> None:
        """Offsets only point forward, so tables go first: they have vectors to share too."""
        while self._shared:
            tables = [key for key, (field, _, _) in self._shared.items() if not field.vector]
            for key in tables or list(self._shared):
                field, value, offsets = self._shared.pop(key)
                child = self._child(field, value)
                for offset in offsets:
                    _U32.pack_into(self.data, offset, child - offset)

    def _child(self, field: Field, value: Any) -> int:
        if field.vector or field.kind == "string":
            return self._vector(field.name, field.kind, value)
        return self.table(value["table"] if field.kind == "union" else field.kind, value)

    def _layout(self, table: str, stored: Record) -> _Layout:
        fields = self._dialect.fields(table)
        entries = []
        for name in stored:
            if (field := fields.get(name)) is None:
                entries.append((fields[name.removesuffix("_type")].slot - 1, name, "B"))
            else:
                code = "I" if field.default is None else STRUCT_CODES[field.kind]
                entries.append((field.slot, name, code))
        entries.sort(key=lambda entry: (-struct.calcsize(entry[2]), entry[0]))
        offsets = [0] * (max((slot for slot, _, _ in entries), default=-1) + 1)
        codes, references = "<i", []
        for slot, name, code in entries:
            offsets[slot] = struct.calcsize(codes)
            codes += code
            if name in fields and fields[name].default is None:
                references.append((fields[name], offsets[slot]))
        body = struct.Struct(codes + "x" * (-struct.calcsize(codes) % 4))
        vtable = struct.pack(f"<{len(offsets) + 2}H", 2 * len(offsets) + 4, body.size, *offsets)
        if vtable not in self._vtables:
            self._vtables[vtable] = len(self.data)
            self.data += vtable + _PADDING[len(vtable) % 4]
        wide = bool(entries) and struct.calcsize(entries[0][2]) == 8
        names = [name for _, name, _ in entries]
        layout = _Layout(self._vtables[vtable], wide, body.pack, names, references)
        self._layouts[table, *stored] = layout
        return layout

    def _code(self, enum: str, member: Any) -> int:
        name = getattr(member, "_name_", member)
        if (code := self._dialect.enums[enum].get(name)) is None:
            raise ModelError(f"{self._dialect.title} cannot hold the {enum} {name}")
        return code

    def _vector(self, name: str, kind: str, value: Any) -> int:
        data = self.data
        position = len(data)
        try:
            if kind == "i32":
                data += struct.pack(f"<I{len(value)}i", len(value), *value)
                return position
            if kind == "string":
                text = value.encode("utf-8", "surrogateescape")
                data += _U32.pack(len(text)) + text + _PADDING[4 - len(text) % 4]
                return position
            if code := STRUCT_CODES.get(kind):
                packed = (
                    bytes(value) if code == "B" else struct.pack(f"<{len(value)}{code}", *value)
                )
                alignment = ALIGNMENT if code == "B" else struct.calcsize(code)
                data += _PADDING[-(position + 4) % alignment]
                position = len(data)
                data += _U32.pack(len(value)) + packed + _PADDING[-len(packed) % 4]
                return position
        except _PACK_ERRORS:
            raise ModelError(f"{name} cannot be {value!r:.80}") from None
        start = position + 4
        data += bytes(4 + 4 * len(value))
        steps = [self.table(kind, record) - start - 4 * i for i, record in enumerate(value)]
        struct.pack_into(f"<{len(steps) + 1}I", data, position, len(steps), *steps)
        return position
