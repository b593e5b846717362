"""Derive schemas/*.json from the Python bindings that the formats' makers publish.

No wheel ships a .fbs file, but the generated bindings hold nearly all of it: the
`Add` functions give slots, scalar types and defaults, and the accessors give the rest.
"""

from __future__ import annotations

import importlib
import inspect
import json
import pkgutil
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

SCALARS = {
    "Bool": "bool", "Int8": "i8", "Uint8": "u8", "Int16": "i16", "Uint16": "u16", "Int32": "i32",
    "Uint32": "u32", "Int64": "i64", "Uint64": "u64", "Float32": "f32", "Float64": "f64",
}  # fmt: skip

# Bindings erase which enum a field holds. Keys are "field" or "Table.field".
ENUM_OF_FIELD = {
    "fused_activation_function": "ActivationFunctionType",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "algorithm": "RngAlgorithm",
    "reduce_function": "ReduceWindowFunction",
    "comparison_direction": "StablehloComparisonDirection",
    "compare_type": "StablehloComparisonType",
    "LSHProjectionOptions.type": "LSHProjectionType",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
    **dict.fromkeys(
        (
            *("Tensor.type", "VariantSubType.type", "quantized_bias_type", "in_data_type"),
            *("out_data_type", "output_type", "out_type", "idx_out_type", "key_dtype"),
            "value_dtype",
        ),
        "TensorType",
    ),
}

# Bindings also leave out deprecated fields, which old files still carry.
DEPRECATED: dict[str, list[list[Any]]] = {
    "ResizeBilinearOptions": [[0, "new_height", "i32", 0], [1, "new_width", "i32", 0]],
    "SignatureDef": [[3, "deprecated_tag", "string", None]],
}
DEPRECATED_IN_CIRCLE = {**DEPRECATED, "SubGraph": [[5, "data_format", "i8", 0]]}


class _Recorder:
    """Stands in for a Builder, to see which slot an `Add` function fills."""

    seen: tuple[str, int, Any]

    def __getattr__(self, method: str) -> Callable[[int, int, Any], None]:
        def record(slot: int, _value: int, default: Any) -> None:
            self.seen = method.removeprefix("Prepend").removesuffix("Slot"), slot, default

        return record


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _reference_kind(table: str, field: str, names: dict[str, Any]) -> str:
    """What an offset field points at, from the source of its accessor."""
    source = inspect.getsource(getattr(names[table], field))
    if "_tab.Union(" in source:
        unpack = inspect.getsource(names[table + "T"]._UnPack)
        return "union " + re.findall(rf"(\w+)Creator\([^,]*, \w+\.{field}\(\)\)", unpack)[0]
    if "_tab.String(" in source:
        kind = "string"
    elif child := re.search(r"obj = (\w+)\(\)", source):
        kind = child[1]
    else:
        kind = SCALARS[re.findall(r"_tab\.Get\(flatbuffers\.number_types\.(\w+)Flags", source)[0]]
    return f"[{kind}]" if "_tab.Vector(" in source else kind


def _fields(table: str, names: dict[str, Any]) -> list[list[Any]]:
    fields = []
    for function, add in names.items():
        field = function.removeprefix(table + "Add")
        if field == function or not inspect.isfunction(add):
            continue
        recorder = _Recorder()
        add(recorder, 0)
        scalar, slot, default = recorder.seen
        name = _snake_case(field)
        if scalar in SCALARS:
            enum = ENUM_OF_FIELD.get(f"{table}.{name}") or ENUM_OF_FIELD.get(name)
            kind = SCALARS[scalar] + (f" {enum}" if enum else "")
            fields.append([slot, name, kind, bool(default) if kind == "bool" else default])
        else:
            fields.append([slot, name, _reference_kind(table, field, names), None])
    union_tags = {slot - 1 for slot, _, kind, _ in fields if kind.startswith("union ")}
    return [field for field in fields if field[0] not in union_tags]


def _derive(package: str, names: dict[str, Any], deprecated: dict[str, Any]) -> str:
    classes = {name: cls for name, cls in sorted(names.items()) if inspect.isclass(cls)}
    tables = {
        name: sorted(_fields(name, names) + deprecated.get(name, []))
        for name in classes
        if name + "Start" in names
    }
    enums = {
        name: {key: value for key, value in vars(cls).items() if isinstance(value, int)}
        for name, cls in classes.items()
        if name not in tables and name[:-1] not in tables
    }
    # Python 3.13 records each class's line number among its attributes.
    enums = {name: {k: v for k, v in e.items() if k[0] != "_"} for name, e in enums.items()}

    def section(entries: dict[str, Any]) -> str:
        return ",\n".join(f'    "{name}": {json.dumps(body)}' for name, body in entries.items())

    return (
        f'{{\n  "source": "{package} {version(package)}",\n'
        f'  "enums": {{\n{section(enums)}\n  }},\n'
        f'  "tables": {{\n{section(tables)}\n  }}\n}}\n'
    )


def derive_schemas() -> dict[str, str]:
    """The JSON text of each schema, by format."""
    releases = pkgutil.iter_modules(importlib.import_module("circle_schema").__path__)
    newest = max((found.name for found in releases), key=lambda v: [*map(int, v[1:].split("_"))])
    package = importlib.import_module(f"circle_schema.{newest}.circle")
    circle = {
        name: member
        for found in pkgutil.iter_modules(package.__path__)
        for name, member in vars(
            importlib.import_module(f"{package.__name__}.{found.name}")
        ).items()
        if name.startswith(found.name)
    }
    tflite = vars(importlib.import_module("ai_edge_litert.schema_py_generated"))
    return {
        "circle": _derive("circle-schema", circle, DEPRECATED_IN_CIRCLE),
        "tflite": _derive("ai-edge-litert", tflite, DEPRECATED),
    }
