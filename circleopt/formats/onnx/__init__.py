"""ONNX, which is read only. Each operator is lowered literally; the passes clean up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circleopt.module import Module

# The keys with which the fields of a ModelProto begin; the first is ir_version's.
_IR_VERSION = 0x08
_FIELD_KEYS = frozenset(b"\x12\x1a\x22\x28\x32\x3a\x42\x72")


def recognizes(data: memoryview) -> bool:
    """Whether `data` starts as an ONNX model does: a small IR version, then another field."""
    return len(data) > 2 and data[0] == _IR_VERSION and data[1] < 0x40 and data[2] in _FIELD_KEYS


def read(
    data: memoryview,
    folder: str | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
) -> Module:
    """Convert a model, whose external data lies in `folder`.

    `dims` gives sizes to named axes and `input_shapes` shapes to inputs, before any operator is
    lowered: some can only be lowered for sizes that are known.
    """
    from circleopt.formats.onnx.model import convert, parse

    return convert(parse(data), folder, dims or {}, input_shapes or {})
