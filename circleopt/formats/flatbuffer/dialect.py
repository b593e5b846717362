"""The two schemas, indexed for the decoder and the encoder."""

from __future__ import annotations

import struct
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from circleopt.module import Format
from circleopt.schema import options
from circleopt.types import DType

Record: TypeAlias = dict[str, Any]
"""A table's fields by name. In a union's member, the key "table" says which table it is."""

IDENTIFIERS: dict[Format, bytes] = {"circle": b"CIR0", "tflite": b"TFL3"}
TITLES: dict[Format, str] = {"circle": "Circle", "tflite": "TFLite"}
DEFAULT_VERSIONS: dict[Format, int] = {"circle": 0, "tflite": 3}
STRUCT_CODES = {
    "bool": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I",
    "i64": "q", "u64": "Q", "f32": "f", "f64": "d",
}  # fmt: skip


class Field(NamedTuple):
    slot: int
    name: str
    kind: str  # a scalar, "string", a table's name, or "union"
    vector: bool
    enum: str | None  # for a union, the enum of its members
    default: Any  # None for all but scalars


class Dialect:
    def __init__(self, format: Format) -> None:
        schema = import_module(f"circleopt.schema.{format}")
        self.format = format
        self.title = TITLES[format]
        self.enums: dict[str, dict[str, int]] = schema.ENUMS
        self.tables = schema.TABLES
        self.fields = cache(self._fields)
        self.members = cache(self._members)

    def _fields(self, table: str) -> dict[str, Field]:
        fields = {}
        for slot, name, declared, default in self.tables[table]:
            kind, _, enum = declared.partition(" ")
            enum = enum if enum in self.enums else None
            if enum and kind != "union":
                default = self.members(enum)[default]
            fields[name] = Field(slot, name, kind.strip("[]"), kind[0] == "[", enum, default)
        return fields

    def _members(self, enum: str) -> dict[int, Any]:
        """An enum's members by number: typed where nodes hold them, otherwise as names."""
        typed: Any = DType if enum == "TensorType" else getattr(options, enum, None)
        return {code: typed[name] if typed else name for name, code in self.enums[enum].items()}


@cache
def dialect(format: Format) -> Dialect:
    return Dialect(format)


def unidentified(data: memoryview) -> Format | None:
    """TFLite, if the data is a model of its schema version that was packed without an identifier.

    tflite-micro runs such files.
    """
    try:
        (root,) = struct.unpack_from("<I", data)
        vtable = root - struct.unpack_from("<i", data, root)[0]
        size, _, version, _, subgraphs = struct.unpack_from("<5H", data, max(vtable, 0))
        stored = struct.unpack_from("<I", data, root + version)[0]
    except struct.error:
        return None
    whole = 10 <= size <= 24 and version and subgraphs
    return "tflite" if whole and stored == DEFAULT_VERSIONS["tflite"] else None


def identify(data: memoryview) -> Format | None:
    return next((name for name, magic in IDENTIFIERS.items() if data[4:8] == magic), None)
