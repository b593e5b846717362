"""Flatbuffer bytes to records, trusting no offset."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from circleopt.errors import ModelError, warn
from circleopt.formats.flatbuffer.dialect import STRUCT_CODES, Dialect, Field, Record
from circleopt.types.blob import CHUNK_BYTES, release_mapped_pages
from circleopt.types.limits import MAX_COUNTS, MAX_SHARED_TABLES, MAX_SHARING, SHARING_ALLOWANCE

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_FEW_INTS = [struct.Struct(f"<{count}i").unpack_from for count in range(9)]  # shapes, operands
_TWO_U16 = struct.Struct("<HH").unpack_from


class _Layout(NamedTuple):
    """Where the tables that share one vtable have their fields."""

    unpack: Callable[[memoryview, int], tuple[Any, ...]]
    names: list[str]
    enums: list[tuple[str, dict[int, Any]]]
    references: list[tuple[str, int, str, Field, int]]  # with the offset of a union's tag


class Decoder:
    """A record has the fields that its table stores; byte vectors are views into `data`."""

    def __init__(self, data: memoryview, dialect: Dialect, drop_unknown_fields: bool) -> None:
        self.end = 0  # where the last vector ends, or a little before
        self._data = data
        self._dialect = dialect
        self._drop_unknown = drop_unknown_fields
        self._layouts: dict[tuple[str, int], _Layout] = {}
        self._dropped: set[str] = set()
        self._budget = len(data) + min(MAX_SHARING * len(data), 256 << 20) + SHARING_ALLOWANCE
        self._listed: set[int] = set()  # positions of the tables that vectors have pointed at
        self._listings = 0
        self._passed_bytes = 0

    def model(self) -> Record:
        try:
            return self._table("Model", _U32(self._data, 0)[0])
        except (struct.error, IndexError):
            raise ModelError(
                f"truncated or corrupt: an offset points outside its {len(self._data)} bytes"
            ) from None

    def _table(self, table: str, position: int) -> Record:
        data = self._data
        vtable = position - _I32(data, position)[0]
        layout = self._layouts.get((table, vtable)) or self._layout(table, vtable)
        unpack, names, enums, references = layout
        if not names:
            return {}
        record = dict(zip(names, unpack(data, position)))  # noqa: B905 (a keyword is slow)
        for name, members in enums:
            if record[name] not in members:
                raise ModelError(f"{table}.{name} has the unknown value {record[name]}")
            record[name] = members[record[name]]
        for name, offset, kind, field, tag_offset in references:
            target = position + offset + record[name]
            if kind == "i32" and (count := _U32(data, target)[0]) < len(_FEW_INTS):
                record[name] = _FEW_INTS[count](data, target + 4)
            elif field.vector or kind == "string":
                record[name] = self._vector(field, target)
            elif kind != "union":
                record[name] = self._table(kind, target)
            elif member := self._member(table, field, tag_offset and data[position + tag_offset]):
                record[name] = {"table": member, **self._table(member, target)}
            else:
                del record[name]
        return record

    def _member(self, table: str, union: Field, tag: int) -> str | None:
        member = self._dialect.members(union.enum).get(tag) if tag else None
        if tag and not member:
            self._unknown(f"table {table} has the unknown table number {tag} in slot {union.slot}")
        return member

    def _vector(self, field: Field, position: int) -> Any:
        data, kind = self._data, field.kind
        count = _U32(data, position)[0]
        start = position + 4
        if start + count > len(data):
            raise IndexError
        if start + count > self.end:
            self.end = start + count
        if field.name == "data":
            # Reading a buffer's length maps nearby pages; release them before they pile up.
            self._passed_bytes += count
            if self._passed_bytes > CHUNK_BYTES:
                self._passed_bytes = 0
                release_mapped_pages()
            return data[start : start + count]
        self._budget -= count if kind in ("string", "u8") else 4 * count
        if self._budget < 0:
            raise ModelError("it points at the same vectors too many times to be read")
        if kind == "string":
            return str(data[start : start + count], "utf-8", "surrogateescape")
        if kind == "u8":
            return data[start : start + count]
        if count > MAX_COUNTS.get(field.name, count):
            raise ModelError(f"{count} {field.name} are past the limit of {MAX_COUNTS[field.name]}")
        values = struct.unpack_from(f"<{count}{STRUCT_CODES.get(kind, 'I')}", data, start)
        if kind in STRUCT_CODES:
            return values
        positions = [start + 4 * i + step for i, step in enumerate(values)]
        self._listed.update(positions)
        self._listings += count
        if self._listings - len(self._listed) > MAX_SHARED_TABLES:
            raise ModelError(
                f"it points at the same tables again and again, past the limit of "
                f"{MAX_SHARED_TABLES} times"
            )
        return tuple([self._table(kind, position) for position in positions])

    def _layout(self, table: str, vtable: int) -> _Layout:
        if vtable < 0:
            raise IndexError
        vtable_size, table_size = _TWO_U16(self._data, vtable)
        self._budget -= vtable_size
        if self._budget < 0:
            raise ModelError("it points at the same vtables too many times to be read")
        stored = struct.unpack_from(f"<{max(vtable_size // 2 - 2, 0)}H", self._data, vtable + 4)
        offsets = {slot: offset for slot, offset in enumerate(stored) if offset}
        present = []
        for field in self._dialect.fields(table).values():
            tag_offset = offsets.pop(field.slot - 1, 0) if field.kind == "union" else 0
            if offset := offsets.pop(field.slot, 0):
                present.append((offset, field, tag_offset))
        if offsets:
            self._unknown(f"table {table} has an unknown field in slot {min(offsets)}")
        present.sort(key=lambda entry: entry[0])
        # Up to Circle 0.4 the seeds had 32 bits; only the spacing of the fields shows which.
        narrow = table == "RandomOptions" and any(
            table_size - offset < 8 or offset + 4 in stored for offset, _, _ in present
        )
        codes, enums, references = "<", [], []
        for offset, field, tag_offset in present:
            if (gap := offset - struct.calcsize(codes)) < 0:
                raise ModelError(f"corrupt: the fields of a table {table} overlap")
            if field.default is None:
                codes += f"{gap}xI"
                references.append((field.name, offset, field.kind, field, tag_offset))
                continue
            codes += f"{gap}x{'i' if narrow else STRUCT_CODES[field.kind]}"
            if field.enum:
                enums.append((field.name, self._dialect.members(field.enum)))
        names = [field.name for _, field, _ in present]
        layout = _Layout(struct.Struct(codes).unpack_from, names, enums, references)
        self._layouts[table, vtable] = layout
        return layout

    def _unknown(self, what: str) -> None:
        if not self._drop_unknown:
            raise ModelError(
                f"{what}, so the file is corrupt or newer than our {self._dialect.title} schema; "
                "--drop-unknown-fields reads it without that field"
            )
        if what not in self._dropped:
            self._dropped.add(what)
            warn(f"{what}; dropped")


def detached(value: Any) -> Any:
    """A copy of a decoded value that holds no views into the file."""
    if isinstance(value, dict):
        return {key: detached(item) for key, item in value.items()}
    if isinstance(value, tuple) and value and isinstance(value[0], dict):
        return tuple(map(detached, value))
    return bytes(value) if isinstance(value, memoryview) else value
