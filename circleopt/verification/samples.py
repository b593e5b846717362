"""Inputs that the user brings, from an .npz or .npy file or as arrays."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from typing import TypeAlias
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from circleopt import files
from circleopt.errors import UsageError, printable
from circleopt.types import DType, Type
from circleopt.types.dtype import Array
from circleopt.types.tensor import shape_text
from circleopt.verification.staging import Entry

Data: TypeAlias = files.Path | Mapping[str, ArrayLike]


def read_arrays(data: Data) -> dict[str, Array]:
    if isinstance(data, Mapping):
        return {name: np.asarray(value) for name, value in data.items()}
    try:
        with files.blaming(data), open(data, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, BadZipFile, zlib.error):
        raise UsageError(
            f"{printable(os.fspath(data))}: not an .npz or .npy file of plain arrays"
        ) from None


def samples_for(entry: Entry, arrays: Mapping[str, Array]) -> list[list[Array]]:
    """The inputs of each call that `arrays` hold for an entry; none if they name no input of it."""
    keys = [
        next((key for key in _keys(entry, index) if key in arrays), None)
        for index in range(len(entry.inputs))
    ]
    if not any(keys):
        return []
    columns = []
    for key, (name, node) in zip(keys, entry.inputs, strict=True):
        if key is None:
            raise UsageError(f"the data has no array for input {name!r}; it has {list(arrays)}")
        columns.append(_fitted(key, np.asarray(arrays[key]), node.type))
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise UsageError(f"the data's arrays hold {[len(c) for c in columns]} samples")
    return [[column[index % len(column)] for column in columns] for index in range(count)]


def _keys(entry: Entry, index: int) -> list[str]:
    """What an input's array may be called, the most exact first."""
    node = entry.inputs[index][1]
    signatures = entry.graph.module.signatures if entry.graph.module else []
    aliases = [(s.key, name) for s in signatures for name, x in s.inputs.items() if x is node]
    keys = [*(f"{key}/{name}" for key, name in aliases), *(name for _, name in aliases), node.name]
    return keys + [f"in_{index}", f"arr_{index}"] * (entry.signature is None)


def _fitted(key: str, array: Array, type: Type) -> list[Array]:
    """An array as inputs of this type: one, or with an extra first axis, one for each row."""
    stacked = type.rank is not None and array.ndim == type.rank + 1 and len(array) > 0
    shape = array.shape[stacked:]
    found = f"{array.dtype}{shape_text(array.shape)}"
    misfit = UsageError(f"the data's {key!r} is {found}, which does not suit an input of {type}")
    if not type.fits(type.with_shape(shape)):
        if any(type.fits(type.with_shape((1, *array.shape[start:]))) for start in (0, 1)):
            raise UsageError(f"{misfit}; each sample needs a first axis of size 1, for the batch")
        raise misfit
    if (array.dtype.kind in "SUO") != (type.dtype is DType.STRING):
        raise misfit
    if type.dtype is DType.STRING:
        cast = array if array.dtype.kind == "S" else np.char.encode(array.astype(str))
    else:
        with np.errstate(invalid="ignore"):
            cast = array.astype(type.dtype.numpy)
        if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
            raise misfit
    return [np.asarray(row) for row in cast] if stacked else [cast]
