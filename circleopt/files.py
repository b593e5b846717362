"""Loading and saving: pick the format, and lower what it cannot hold."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, TypeAlias

from circleopt.errors import ModelError, Problem, UsageError, printable
from circleopt.formats.flatbuffer import reader, writer
from circleopt.formats.flatbuffer.dialect import IDENTIFIERS, identify
from circleopt.formats.flatbuffer.versions import required_version
from circleopt.graph import Graph
from circleopt.module import Format, Module
from circleopt.nodes import Node
from circleopt.passes import lowering
from circleopt.shape_infer import infer_untyped, typed
from circleopt.types.blob import map_file

Path: TypeAlias = str | os.PathLike[str]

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
            return onnx.read(data, folder, dims=dims, input_shapes=input_shapes)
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


def salvage(source: Path | bytes, found: list[Problem], drop_unknown_fields: bool) -> Module:
    """`load`, but a flatbuffer's faults go to `found`, and what has them is left out."""
    with _opened(source) as (data, path):
        if format := identify(data):
            return reader.read(data, format, drop_unknown_fields, found)
    return load(path if path and os.path.isfile(path) else bytes(data))


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[memoryview, str | None]]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield memoryview(bytes(source)), None
    else:
        with blaming(source):
            if stat.S_ISCHR(os.stat(source).st_mode):  # which may never end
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
    from circleopt.formats import text

    if text.recognizes(data) or (path and _extension(path) == ".ctxt"):
        return "text"
    if len(data) < 8:
        raise ModelError(f"truncated: {len(data)} bytes are too few for a model")
    raise ModelError("not a Circle, TFLite, ONNX or .ctxt model")


def save(module: Module, path: Path) -> None:
    """Write a model in the format that the path's extension names, or else in the module's.

    The module stays as it is, and so does an existing file if this fails.
    """
    with blaming(path):
        if _extension(path) == ".ctxt":
            from circleopt.formats import text

            write_atomically(path, text.write(module))
        else:
            write_atomically(path, serialize(module, format_for(path, module)))


def format_for(path: Path, module: Module) -> Format:
    """The format whose operators a file of this name may hold; text holds either's."""
    extension = _extension(path)
    if extension == ".onnx":
        raise UsageError(
            f"{printable(os.fspath(path))}: ONNX is read, but not written; "
            "name the result .circle, .tflite or .ctxt"
        )
    return next((name for name in IDENTIFIERS if extension == f".{name}"), module.format)


def _extension(path: Path) -> str:
    return os.path.splitext(path)[1].lower()


def serialize(module: Module, format: Format) -> Iterator[bytes | memoryview]:
    """A binary file, piece by piece. The module stays as it is."""
    module.gather_graphs()
    for graph in reversed(module.graphs):
        infer_untyped(graph)
    if format != module.format or any(
        lowering.crowded_outputs(graph) or any(_lowerings(graph, format)) for graph in module.graphs
    ):
        module = module.copy()
        convert(module, format)
        for graph in module.graphs:
            lowering.separate_outputs(graph)
    return writer.write(module)


def convert(module: Module, format: Format) -> None:
    """Make a module one of this format, so that passes see the operators that will be saved."""
    for graph in module.graphs:
        for node, lowered in _lowerings(graph, format):
            graph.replace(node, typed(lowered))
        for node in graph.nodes if format != module.format else ():
            # Circle's runtimes cannot read buffers by offset; LiteRT minds versions.
            extras = {key: value for key, value in node.extras.items() if key != "offset"}
            if "version" in extras and format == "tflite":
                extras["version"] = max(extras["version"], required_version(node))
            graph.describe(node, extras=extras)
    if format != module.format:
        module.extras.pop("version", None)
        module.format = format


def _lowerings(graph: Graph, format: Format) -> Iterator[tuple[Node, Node]]:
    for node in list(graph.nodes):
        foreign = node.circle_only and format != "circle"
        if lowered := lowering.expanded(node) if foreign else lowering.with_zero_bias(node):
            yield node, lowered


def require_writable(path: Path) -> None:
    """Fail now, and not after all the work, if `save` would for the path's sake."""
    with blaming(path):
        if os.path.isdir(path) or not os.path.basename(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not _is_stream(path):
            with _temporary(os.path.realpath(path)) as temporary, open(temporary, "xb"):
                pass


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write beside `path`, and take its place only once all is on the disk."""
    require_writable(path)
    if _is_stream(path):
        with open(path, "wb") as stream:
            stream.writelines(pieces)
        return
    path = os.path.realpath(path)
    with _temporary(path) as temporary:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


@contextmanager
def _temporary(neighbour: str) -> Iterator[str]:
    path = os.path.join(os.path.dirname(neighbour), f".circleopt-{os.urandom(6).hex()}.tmp")
    try:
        yield path
    finally:
        with suppress(OSError):
            os.unlink(path)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Let errors name the file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{printable(os.fspath(path))}: {error.strerror or error}") from error
    except ModelError as error:
        if str(error).startswith(f"{printable(os.fspath(path))}:"):  # named already
            raise
        raise error.in_file(os.fspath(path)) from None
