"""ONNX's element types and stored tensors, in the model or in files beside it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from circleopt.builder.eager import Weights, checked
from circleopt.errors import ModelError, printable
from circleopt.nodes import Const
from circleopt.types import DType, Type
from circleopt.types.blob import map_file

OTHER_TYPE = "export the model with a float or integer type there"
_MAX_DENSIFIED_BYTES = 1 << 30

_RENAMED = {
    "FLOAT": "FLOAT32", "DOUBLE": "FLOAT64", "FLOAT8E4M3FN": "FLOAT8_E4M3FN",
    "FLOAT8E5M2": "FLOAT8_E5M2",
}  # fmt: skip
_DTYPES: dict[int, DType] = {
    number: DType[_RENAMED.get(name, name)]
    for name, number in TensorProto.DataType.items()
    if _RENAMED.get(name, name) in DType.__members__ and name != "STRING"
}
ELEMENT_TYPES = {dtype: number for number, dtype in _DTYPES.items()}


def type_name(element_type: int) -> str:
    """As ONNX's operator definitions spell it."""
    known = element_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(element_type) if known else element_type).lower()


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        raise ModelError(
            f"the element type {type_name(element_type)} is not supported; {OTHER_TYPE}"
        )
    return _DTYPES[element_type]


def axis_name(text: str) -> str:
    """An axis name as an identifier. To ONNX even "past + 1" is only a name, not a sum."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return text if text.isidentifier() else f"_{name}" if name[:1].isdigit() else name


class Store:
    """Makes constants of a model's tensors. Each external file is mapped once."""

    def __init__(self, folder: str | None) -> None:
        self._folder = None if folder is None else os.path.realpath(folder)
        self._files: dict[str, memoryview] = {}

    def constant(self, tensor: TensorProto | SparseTensorProto) -> Const:
        dense = isinstance(tensor, TensorProto)
        try:
            return self._dense(tensor) if dense else self._densified(tensor)
        except (ModelError, ValueError, TypeError, IndexError) as error:
            name = tensor.name if dense else tensor.values.name
            raise ModelError(f'tensor "{printable(str(name))}": {error}') from None

    def _dense(self, tensor: TensorProto) -> Const:
        type = _stored_type(tensor.data_type, tensor.dims)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external({e.key: e.value for e in tensor.external_data}, type.byte_count())
        elif tensor.HasField("raw_data"):
            data = memoryview(tensor.raw_data)
        else:
            data = type.dtype.pack(numpy_helper.to_array(tensor).astype(type.dtype.numpy))
        if len(data) != type.byte_count():
            raise ModelError(f"it has {len(data)} bytes, but {type} needs {type.byte_count()}")
        return Const(Weights(data), type=type)

    def _densified(self, tensor: SparseTensorProto) -> Const:
        type = _stored_type(tensor.values.data_type, tensor.dims)
        if type.byte_count() > _MAX_DENSIFIED_BYTES:
            raise ModelError(f"it is sparse, and too large to be made a dense {type}")
        values, indices = self._dense(tensor.values).array, self._dense(tensor.indices).array
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return Const(dense, type=type)

    def _external(self, place: dict[str, str], size: int) -> memoryview:
        location = place.get("location", "")
        file = f'its data file "{printable(str(location))}"'
        if self._folder is None:
            raise ModelError(f"{file} can only be found if the model is loaded by its path")
        path = os.path.realpath(os.path.join(self._folder, location))
        if os.path.commonpath([self._folder, path]) != self._folder:
            raise ModelError(f"{file} lies outside the model's folder; copy it there")
        if path not in self._files:
            if not os.path.isfile(path):
                raise ModelError(f"{file} is missing")
            try:
                self._files[path] = map_file(path)
            except OSError as error:
                raise ModelError(f"{file} cannot be read: {error.strerror}") from None
        data = self._files[path]
        start, length = int(place.get("offset", 0)), int(place.get("length", size))
        if not 0 <= start <= start + length <= len(data):
            raise ModelError(f"{file} has {len(data)} bytes, too few for {length} at {start}")
        return data[start : start + length]


def _stored_type(element_type: int, sizes: Iterable[int]) -> Type:
    return checked(Type(dtype_of(element_type), sizes))
