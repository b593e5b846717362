"""What annotations may hold, so that a writer never meets a value that it cannot store.

A kind is a class, a predicate, `[kind]` for a list of such, `(kind, ...)` for a choice, or a dict
for a record with those keys. Keys that are not listed here are carried along unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from circleopt.formats.flatbuffer.dialect import IDENTIFIERS, STRUCT_CODES, Dialect, Field, dialect
from circleopt.types import Blob, StoredTensor


def conforms(value: Any, kind: Any) -> bool:
    match kind:
        case None:
            return value is None
        case type():
            return isinstance(value, kind)
        case list():
            return type(value) is tuple and all(conforms(each, kind[0]) for each in value)
        case tuple():
            return any(conforms(value, choice) for choice in kind)
        case dict():
            same_keys = isinstance(value, dict) and value.keys() == kind.keys()
            return same_keys and all(conforms(value[key], kind[key]) for key in kind)
    return bool(kind(value))


def walk(value: Any) -> Iterator[Any]:
    """A value, and every value nested in it."""
    stack = [value]
    while stack:
        yield (value := stack.pop())
        if isinstance(value, Mapping):
            stack += value.values()
        elif isinstance(value, tuple | list):
            stack += value


def estimated_bytes(value: Any) -> int:
    """About the bytes that a copy of `value` takes."""
    return sum(len(part) if isinstance(part, str | bytes) else 32 for part in walk(value))


def anything(value: Any) -> bool:
    return True


def is_i64(value: Any) -> bool:
    return isinstance(value, int) and -(1 << 63) <= value < 1 << 63


def _table(*names: str) -> Callable[[Any], bool]:
    """A record of one of these tables or unions, in either schema."""
    schemas = [dialect(format) for format in IDENTIFIERS]
    return lambda value: any(_is_record(value, name, s) for name in names for s in schemas)


def _is_record(value: Any, name: str, schema: Dialect) -> bool:
    if not isinstance(value, dict):
        return False
    if name in schema.enums:
        member = value.get("table")
        if not isinstance(member, str) or member not in schema.enums[name]:
            return False
        name, value = member, {key: item for key, item in value.items() if key != "table"}
    if name not in schema.tables:
        return False
    fields = schema.fields(name)
    return all(
        key in fields and _is_field(item, fields[key], schema) for key, item in value.items()
    )


def _is_field(value: Any, field: Field, schema: Dialect) -> bool:
    def is_item(item: Any) -> bool:
        if field.kind == "union" or field.kind in schema.tables:
            return _is_record(item, field.enum or field.kind, schema)
        if field.enum or field.kind not in STRUCT_CODES:
            return isinstance(item, str) or (field.enum is not None and is_i64(item))
        return is_i64(item) or (isinstance(item, float) and field.kind[0] == "f")

    if field.name in ("scales", "zero_points"):
        return conforms(value, (StoredTensor, None))
    return conforms(value, ([is_item], bytes) if field.vector else is_item)


_NUMBER = (is_i64, float)
_SIZES = ([is_i64], None)

NODE: dict[str, Any] = {
    **dict.fromkeys(("unchecked", "unnamed", "has_rank", "quantization_table"), bool),
    **dict.fromkeys(("offset", "is_variable", "large_custom_options"), bool),
    **dict.fromkeys(("buffer", "version", "operand_count", "operator_slot", "tensor_slot"), is_i64),
    **dict.fromkeys(("debug_metadata_index", "custom_options_format"), is_i64),
    "quantized_dimension": is_i64,
    "name": str,
    "min": [_NUMBER],
    "max": [_NUMBER],
    "zero_point": [is_i64],
    "stored_shape": {"shape": _SIZES, "shape_signature": _SIZES},
    "data": Blob,
    "bytecode": Blob,
    "custom_options": bytes,
    "compression_type": (str, is_i64),
    "mutating_variable_inputs": [bool],
    "intermediates": [StoredTensor],
    "options": ({}, _table("BuiltinOptions", "BuiltinOptions2")),
    "sparsity": _table("SparsityParameters"),
    "variant_tensors": [_table("VariantSubType")],
    "external": lambda value: (
        isinstance(value, dict)
        and conforms(value.get("id"), is_i64)
        and conforms(value.get("group"), str)
        and _table("ExternalBuffer")({**value, "group": 0})
    ),
}
GRAPH: dict[str, Any] = {
    "name": str,
    "data_format": (is_i64, str),
    "debug_metadata_index": is_i64,
    "slots": lambda value: conforms(value, [is_i64]) and len(value) == 2 and max(value) < 1 << 24,
}
MODULE: dict[str, Any] = {
    "habits": [str],
    "version": is_i64,
    "metadata_buffer": [(str, Blob)],
    "bytecode": Blob,
    "pinned_buffers": [Blob],
}
QUANTIZATION: dict[str, Any] = {
    "scale": (_NUMBER, [_NUMBER]),
    "zero_point": (is_i64, [is_i64]),
    "axis": is_i64,
    "details": _table("QuantizationDetails"),
}
