"""Writing a model in the format that its name asks for."""

from __future__ import annotations

import os
from collections.abc import Iterator

from circleopt.errors import UsageError, printable
from circleopt.files.loading import load
from circleopt.files.lowering import convert as convert
from circleopt.files.lowering import lowerings
from circleopt.files.paths import Path, blaming, extension, require_writable, write_atomically
from circleopt.formats import c_source
from circleopt.formats.flatbuffer import writer
from circleopt.formats.flatbuffer.dialect import IDENTIFIERS
from circleopt.module import Format, Module
from circleopt.passes.legalize.outputs import aliased_outputs, separate_outputs
from circleopt.rewriting.internal import without_internal
from circleopt.shape_infer import infer_untyped

# A name that promises another kind of file must not get a flatbuffer.
_NOT_WRITTEN = {
    "ONNX is read, but not written": ".onnx .ort",
    "such source code is not written": ".h .hh .hpp .hxx .inc .c .cxx .ino .s .py .js .rs",
    "compressed files and archives are not written": ".gz .tgz .bz2 .xz .lzma .zst .lz4 .br .z "
    ".zip .tar .7z .rar .task .nnpackage .nnpkg",
    "that format is not written": ".pb .pbtxt .h5 .hdf5 .keras .pt .pth .pt2 .pte .safetensors "
    ".gguf .litertlm .mlmodel .mlpackage .mlir .tosa .engine .trt .dlc .rknn .tvn .npy .npz .pkl",
    "that kind of text is not written": ".json .yaml .yml .xml .txt .csv .md .html .htm .dot .svg "
    ".hex",
}


def save(module: Module, path: Path) -> None:
    """Write a model in the format that the path's extension names, or else in the module's.

    The module stays as it is, and so does an existing file if this fails.
    """
    with blaming(path):
        if extension(path) == ".ctxt":
            from circleopt.formats import text

            write_atomically(path, text.write(module))
        elif extension(path) in c_source.EXTENSIONS:
            _save_source(module, path)
        else:
            write_atomically(path, serialize(module, format_for(path, module)))


def _save_source(module: Module, path: Path) -> None:
    """C++ source, and beside it a header of the same name."""
    content = b"".join(serialize(module, "tflite"))
    base = os.path.splitext(os.fspath(path))[0]
    stem = os.path.basename(base)
    header = c_source.header(load(content), len(content), stem)
    require_writable(f"{base}.h")
    write_atomically(path, c_source.source(content, stem))
    write_atomically(f"{base}.h", [header])


def format_for(path: Path, module: Module) -> Format:
    """The format whose operators a file of this name may hold; text holds either's."""
    suffix = extension(path)
    if suffix in c_source.EXTENSIONS:
        return "tflite"
    for reason, suffixes in _NOT_WRITTEN.items():
        if suffix in suffixes.split():
            advice = "name the result .circle, .tflite, .ctxt, or .cc for C++ source with a header"
            raise UsageError(f"{printable(os.fspath(path))}: {reason}; {advice}")
    return next((name for name in IDENTIFIERS if suffix == f".{name}"), module.format)


def serialize(module: Module, format: Format) -> Iterator[bytes | memoryview]:
    """A binary file, piece by piece. The module stays as it is."""
    module.gather_graphs()
    for graph in reversed(module.graphs):
        infer_untyped(graph)
    module = without_internal(module)
    if format != module.format or any(
        aliased_outputs(graph) or any(lowerings(graph, format)) for graph in module.graphs
    ):
        module = module.copy()
        convert(module, format)
        for graph in module.graphs:
            separate_outputs(graph)
    return writer.write(module)
