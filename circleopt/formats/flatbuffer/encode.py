"""Records to flatbuffer bytes."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from flatbuffers import Builder

from circleopt.errors import ModelError
from circleopt.formats.flatbuffer.dialect import IDENTIFIERS, STRUCT_CODES, Dialect, Field, Record

ALIGNMENT = 16

_PREPEND = {
    "bool": Builder.PrependBool, "i8": Builder.PrependInt8, "u8": Builder.PrependUint8,
    "i32": Builder.PrependInt32, "u32": Builder.PrependUint32, "i64": Builder.PrependInt64,
    "u64": Builder.PrependUint64, "f32": Builder.PrependFloat32,
}  # fmt: skip


class Following(NamedTuple):
    """A byte vector that the caller writes itself, this far past the end of the tables."""

    distance: int


def encode(model: Record, dialect: Dialect) -> bytes:
    """The tables of a model; their size is a multiple of ALIGNMENT."""
    encoder = _Encoder(dialect)
    root = encoder.table("Model", model)
    encoder.builder.Prep(ALIGNMENT, 0)
    encoder.builder.Finish(root, IDENTIFIERS[dialect.format])
    return bytes(encoder.builder.Output())


class _Encoder:
    def __init__(self, dialect: Dialect) -> None:
        self.builder = Builder(1 << 16)
        self._dialect = dialect

    def table(self, table: str, record: Record) -> int:
        builder, fields = self.builder, self._dialect.fields(table)
        entries: list[tuple[int, Any, Any]] = []
        for name, value in record.items():
            if value is None or name == "table":
                continue
            if (field := fields.get(name)) is None:
                raise ModelError(f"{self._dialect.title} cannot hold {table}.{name}")
            if field.kind == "union":
                entries.append((field.slot - 1, _PREPEND["u8"], self._code(field, value["table"])))
                child = self.table(value["table"], value)
            elif field.vector or field.kind == "string":
                child = self._vector(field, value)
            elif field.kind not in STRUCT_CODES:
                child = self.table(field.kind, value)
            else:
                if value != field.default or str(value) == "-0.0":
                    number = self._code(field, value) if field.enum else value
                    entries.append((field.slot, _PREPEND[field.kind], number))
                continue
            entries.append((field.slot, Builder.PrependUOffsetTRelative, child))
        builder.StartObject(2 * len(fields))
        for slot, prepend, value in sorted(entries):
            try:
                prepend(builder, value)
            except (TypeError, struct.error):
                name = next(field.name for field in fields.values() if field.slot == slot)
                raise ModelError(f"{table}.{name} cannot be {value!r}") from None
            builder.Slot(slot)
        return int(builder.EndObject())

    def _code(self, field: Field, member: Any) -> int:
        name = getattr(member, "name", member)
        if (code := self._dialect.enums[field.enum or ""].get(name)) is None:
            raise ModelError(f"{self._dialect.title} cannot hold the {field.enum} {name}")
        return code

    def _vector(self, field: Field, value: Any) -> int:
        builder = self.builder
        if isinstance(value, Following):
            return -value.distance  # the builder counts back from the end of its buffer
        if field.kind == "string":
            return int(builder.CreateString(value.encode("utf-8", "surrogateescape")))
        code = STRUCT_CODES.get(field.kind)
        if code is None:
            children = [self.table(field.kind, record) for record in value]
            builder.StartVector(4, len(children), 4)
            for child in reversed(children):
                builder.PrependUOffsetTRelative(child)
            return int(builder.EndVector())
        try:
            packed = bytes(value) if code == "B" else struct.pack(f"<{len(value)}{code}", *value)
        except (TypeError, ValueError, OverflowError, struct.error):
            raise ModelError(f"{field.name} cannot be {value!r:.80}") from None
        size = struct.calcsize(code)
        builder.StartVector(size, len(value), ALIGNMENT if code == "B" else size)
        builder.head -= len(packed)
        builder.Bytes[builder.head : builder.head + len(packed)] = packed
        return int(builder.EndVector())
