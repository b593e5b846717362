"""Reading a model in whichever format its content shows."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from circleopt.errors import ModelError, Problem
from circleopt.files.paths import Path, blaming, extension
from circleopt.formats import text
from circleopt.formats.flatbuffer import reader
from circleopt.formats.flatbuffer.dialect import identify, unidentified
from circleopt.module import Format, Module
from circleopt.types.blob import map_file

_TELLING_BYTES = 1 << 16


def load(
    source: Path | bytes,
    *,
    drop_unknown_fields: bool = False,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
) -> Module:
    """Read a model from a path or from bytes. Its content tells its format.

    `dims` gives sizes to named axes, and `input_shapes` shapes to inputs. Some ONNX operators
    can only be imported once their sizes are fixed.
    """
    with _opened(source) as (data, path):
        format = _recognize(data, path)
        if format == "onnx":
            from circleopt.formats import onnx

            folder = path and os.path.dirname(os.path.abspath(path))
            module = onnx.read(data, folder, dims=dims, input_shapes=input_shapes)
            module.imported = module.fixed_sizes = True
            return module
        if format == "text":
            from circleopt.formats import text

            module = text.read(data, path or "<bytes>")
        else:
            module = reader.read(data, format, drop_unknown_fields)
    if dims or input_shapes:
        from circleopt import edit

        if dims:
            edit.set_dims(module, dims)
        if input_shapes:
            edit.set_input_shapes(module, input_shapes)
    return module


def format_of(path: Path) -> Format | Literal["text", "onnx"] | None:
    """What `load` would take a file for. It does not look into a pipe."""
    if not os.path.isfile(path):
        return None
    with blaming(path), open(path, "rb") as file:
        return _recognize(memoryview(file.read(_TELLING_BYTES)), os.fspath(path))


def is_onnx(path: Path) -> bool:
    return format_of(path) == "onnx"


def stored_size(path: Path) -> int:
    """The bytes that a model takes on disk, with each data file of an ONNX model counted once."""
    with blaming(path):
        size = os.path.getsize(path)
        if not is_onnx(path):
            return size
        from circleopt.files.external_data import data_files

        return size + sum(map(os.path.getsize, data_files(path)))


def salvage(source: Path | bytes, found: list[Problem], drop_unknown_fields: bool) -> Module:
    """As `load`, but add a flatbuffer's faults to `found`, and leave the faulty parts out."""
    with _opened(source) as (data, path):
        if format := identify(data) or unidentified(data):
            return reader.read(data, format, drop_unknown_fields, found)
    return load(path if path and os.path.isfile(path) else bytes(data))


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[memoryview, str | None]]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield memoryview(bytes(source)), None
    else:
        with blaming(source):
            if stat.S_ISCHR(os.stat(source).st_mode):  # reading a device may never end
                raise ModelError("a device, not a file")
            yield map_file(source), os.fspath(source)


def _recognize(data: memoryview, path: str | None) -> Format | Literal["text", "onnx"]:
    if format := identify(data):
        return format
    from circleopt.formats.impostors import unmask

    if cause := unmask(data):
        raise ModelError(cause)
    from circleopt.formats import onnx

    if onnx.recognizes(data):
        return "onnx"

    if text.recognizes(data) or (path and extension(path) == ".ctxt"):
        return "text"
    if format := unidentified(data):
        return format
    if len(data) < 8:
        raise ModelError(f"truncated: {len(data)} bytes are too few for a model")
    raise ModelError("not a Circle, TFLite, ONNX or .ctxt model")
