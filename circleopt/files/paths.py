"""Paths: writing to one atomically, and naming one in errors."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from circleopt.errors import ModelError, UsageError, printable

Path: TypeAlias = str | os.PathLike[str]


def extension(path: Path) -> str:
    return os.path.splitext(path)[1].lower()


def require_writable(path: Path) -> None:
    """Raise if `path` cannot be written, so that this shows before the work and not after."""
    with blaming(path):
        if os.path.isdir(path) or not os.path.basename(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not _is_stream(path):
            with _temporary(os.path.realpath(path)) as temporary, open(temporary, "xb"):
                pass


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a temporary file beside `path`, and rename it once all is on the disk."""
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
    """Put the file's name into the errors that are raised inside."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{printable(os.fspath(path))}: {error.strerror or error}") from error
    except ModelError as error:
        if str(error).startswith(f"{printable(os.fspath(path))}:"):  # named already
            raise
        raise error.in_file(os.fspath(path)) from None
