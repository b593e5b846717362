"""Data after the tables, addressed by file offset: the ZIP archive and compiled NPU code."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

from circleopt.errors import ModelError
from circleopt.formats.flatbuffer.dialect import Record
from circleopt.module import Metadata
from circleopt.types import Blob

_DIRECTORY_END = struct.Struct("<4s6xHIIH")  # magic, entries, size, offset, comment length
_ENTRY = struct.Struct("<4s24xHHH8xI")  # magic, three lengths, offset of the member
_LISTED_BYTECODE = re.compile(rb"(<npu_byte_code>)(\d+\0*?)(?:(?<=\0)|(?<=\d{11}))(\d+)(\0*)")


def read_archive(data: memoryview, model_end: int, expected: bool) -> Blob | None:
    """The ZIP that follows the model's last vector, as a file of its own."""
    window = bytes(data[max(model_end, len(data) - _DIRECTORY_END.size - 0xFFFF) :])
    found = window.rfind(b"PK\5\6")
    whole = 0 <= found <= len(window) - _DIRECTORY_END.size
    if whole:
        _, _, size, offset, comment = _DIRECTORY_END.unpack_from(window, found)
        last = found + _DIRECTORY_END.size + comment
        whole = last <= len(window) and not window[last:].strip(b"\0")
    if not whole:
        if expected and re.search(rb"PK\x03\x04[\x0a-\x3f]\0", data[model_end:]):
            raise ModelError("truncated: the appended ZIP has no end")
        return None
    end = len(data) - len(window) + found
    first = min((member for _, member in _entries(data, end)), default=offset)
    start = first + end - size - offset
    if start < 0:
        raise ModelError("the appended ZIP is corrupt")
    return Blob(_shifted(data[start : end - found + last], -first))


def relocated_archive(archive: Blob, position: int) -> bytes:
    """A ZIP whose offsets count from the start of the model's file, as its readers expect."""
    return _shifted(archive.view(), position)


def _entries(data: memoryview | bytearray, end: int) -> list[tuple[int, int]]:
    """For each directory entry, the position and the value of its member's offset field."""
    _, count, size, _, _ = _DIRECTORY_END.unpack_from(data, end)
    position, entries = end - size, []
    for _ in range(count):
        inside = 0 <= position <= end - _ENTRY.size
        if not inside or bytes(data[position : position + 4]) != b"PK\1\2":
            raise ModelError("the appended ZIP is corrupt, or a ZIP64")
        _, *lengths, member = _ENTRY.unpack_from(data, position)
        entries.append((position + _ENTRY.size - 4, member))
        position += _ENTRY.size + sum(lengths)
    return entries


def _shifted(archive: memoryview, distance: int) -> bytes:
    moved = bytearray(archive)
    end = moved.rfind(b"PK\5\6")
    if not 0 <= end <= len(moved) - _DIRECTORY_END.size:
        raise ModelError("the archive is not a ZIP")
    for field, offset in [
        *_entries(moved, end),
        (end + 16, _DIRECTORY_END.unpack_from(moved, end)[3]),
    ]:
        if not 0 <= offset + distance < 1 << 32:
            raise ModelError("a ZIP cannot be appended to a model of 4 GiB or more")
        struct.pack_into("<I", moved, field, offset + distance)
    return bytes(moved)


def read_custom_options(operator: Record, data: memoryview, extras: Record) -> bytes | None:
    if (offset := operator.get("large_custom_options_offset", 0)) > 1:
        extras["large_custom_options"] = True
        return bytes(data[offset : offset + operator.get("large_custom_options_size", 0)])
    return bytes(operator["custom_options"]) if "custom_options" in operator else None


def read_dispatch_bytecode(
    custom_code: str, options: bytes | None, data: memoryview
) -> Blob | None:
    """The compiled code that a DISPATCH_OP's options point at."""
    if custom_code != "DISPATCH_OP" or not options or b"bytecode_offset" not in options:
        return None
    from flatbuffers import flexbuffers

    try:
        fields = flexbuffers.GetRoot(options).AsMap
        return _bytecode(data, fields["bytecode_offset"].AsInt, fields["bytecode_size"].AsInt)
    except (ValueError, TypeError, LookupError, struct.error):
        raise ModelError("the options of a DISPATCH_OP are corrupt") from None


def relocated_dispatch_options(options: bytes, position: int) -> bytes:
    from flatbuffers import flexbuffers

    moved = bytearray(options)
    if not flexbuffers.GetRoot(moved).AsMap["bytecode_offset"].MutateInt(position):
        raise ModelError("the options of a DISPATCH_OP have no room for its code's new position")
    return bytes(moved)


def read_listed_bytecode(metadata: Sequence[Metadata], data: memoryview) -> Blob | None:
    """Older files give the position of their compiled code in a metadata entry, as text."""
    for name, blob in metadata:
        if name == "NPU_BYTE_CODE" and (match := _LISTED_BYTECODE.fullmatch(blob.view()[:64])):
            return _bytecode(data, int(match[2].rstrip(b"\0")), int(match[3]))
    return None


def relocated_listing(listing: Blob, position: int) -> Blob:
    match = _LISTED_BYTECODE.fullmatch(listing.view())
    if match is None:
        return listing
    return Blob(match[1] + str(position).encode().ljust(len(match[2]), b"\0") + match[3] + match[4])


def _bytecode(data: memoryview, offset: int, size: int) -> Blob | None:
    if not 0 <= offset <= offset + size <= len(data):
        raise ModelError("truncated: its compiled code lies past the end of the file")
    return Blob(data[offset : offset + size]) if size else None
