"""Loading and saving: pick the format, and lower what it cannot hold."""

from circleopt.files.loading import format_of, is_onnx, load, salvage, stored_size
from circleopt.files.lowering import convert
from circleopt.files.paths import Path, blaming, require_writable, write_atomically
from circleopt.files.saving import format_for, save, serialize

__all__ = [
    "Path", "blaming", "convert", "format_for", "format_of", "is_onnx", "load", "require_writable",
    "salvage", "save", "serialize", "stored_size", "write_atomically",
]  # fmt: skip
