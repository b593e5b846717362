"""Bytes that stay where they are, in a mapped file or not yet computed, until they are needed."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator
from weakref import ref

CHUNK_BYTES = 8 << 20

_READ_AHEAD_BYTES = 64 << 10  # what the system maps around any byte that is touched

# Resident memory is the process's, so these are too.
_mappings: set[ref[mmap.mmap]] = set()
_touched_bytes = 0


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """A file's content. Only a large file is mapped, for it must then stay as it is."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < 4 * CHUNK_BYTES:
            return memoryview(file.read())
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings.add(ref(mapping, _mappings.discard))
    return memoryview(mapping)


def release_mapped_pages() -> None:
    """Let go of the pages read so far; the system's cache keeps them for the next reader."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in filter(None, [alive() for alive in _mappings.copy()]):
            mapping.madvise(mmap.MADV_DONTNEED)


def _about_to_touch(size: int) -> None:
    """Many small weights would pile up in memory just as one large one does."""
    global _touched_bytes
    _touched_bytes += max(size, _READ_AHEAD_BYTES)
    if _touched_bytes > 4 * CHUNK_BYTES:
        _touched_bytes = 0
        release_mapped_pages()


class Blob:
    """Immutable bytes. Tensors that hold the same Blob share a buffer in the file."""

    __slots__ = ("_source", "size", "steps")

    def __init__(self, data: bytes | memoryview) -> None:
        view = memoryview(data).toreadonly()
        self._source: memoryview | Callable[[], memoryview] = view
        self.size = view.nbytes
        self.steps = 0
        """How many operators run each time the bytes are read."""

    @classmethod
    def deferred(cls, size: int, compute: Callable[[], memoryview], steps: int = 1) -> Blob:
        """Bytes that are computed anew for each reader, so that no one holds them all."""
        blob = cls(b"")
        blob._source, blob.size, blob.steps = compute, size, steps
        return blob

    @property
    def is_deferred(self) -> bool:
        return not isinstance(self._source, memoryview)

    def view(self) -> memoryview:
        if _mappings:
            _about_to_touch(self.size)
        return self._source if isinstance(self._source, memoryview) else self._source().toreadonly()

    def chunks(self) -> Iterator[memoryview]:
        """The bytes piece by piece, without the pieces piling up in memory."""
        view = self.view()
        for start in range(0, self.size, CHUNK_BYTES):
            yield view[start : start + CHUNK_BYTES]
            release_mapped_pages()

    def same_bytes(self, other: Blob) -> bool:
        return self is other or (
            self.size == other.size
            and all(
                bytes(a) == bytes(b) for a, b in zip(self.chunks(), other.chunks(), strict=True)
            )
        )

    def __bytes__(self) -> bytes:
        return bytes(self.view())

    def __repr__(self) -> str:
        return f"Blob({self.size} bytes)"
