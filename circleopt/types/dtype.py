"""Element types, and how their values are laid out in bytes."""

from __future__ import annotations

import struct
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from circleopt.errors import ModelError, UsageError

Array = NDArray[Any]


class DType(StrEnum):
    """An element type. `name` is as in the schemas, and `value` as in the text form."""

    bits: int  # 0 where elements have no fixed size
    _numpy_name: str | None

    def __new__(cls, text: str, bits: int = 0, numpy_name: str | None = None) -> Self:
        member = str.__new__(cls, text)
        member._value_, member.bits, member._numpy_name = text, bits, numpy_name
        return member

    NONE = "none"  # not inferred yet, or an operator whose results are read through `Out`
    FLOAT16 = "f16", 16, "float16"
    FLOAT32 = "f32", 32, "float32"
    FLOAT64 = "f64", 64, "float64"
    BFLOAT16 = "bf16", 16, "bfloat16"
    FLOAT8_E4M3FN = "f8e4m3fn", 8, "float8_e4m3fn"
    FLOAT8_E5M2 = "f8e5m2", 8, "float8_e5m2"
    INT8 = "i8", 8, "int8"
    INT16 = "i16", 16, "int16"
    INT32 = "i32", 32, "int32"
    INT64 = "i64", 64, "int64"
    UINT8 = "u8", 8, "uint8"
    UINT16 = "u16", 16, "uint16"
    UINT32 = "u32", 32, "uint32"
    UINT64 = "u64", 64, "uint64"
    INT2 = "i2", 2, "int8"
    INT4 = "i4", 4, "int8"
    UINT4 = "u4", 4, "uint8"
    BOOL = "bool", 8, "bool"
    COMPLEX64 = "c64", 64, "complex64"
    COMPLEX128 = "c128", 128, "complex128"
    STRING = "string", 0, "object"
    RESOURCE = "resource"
    VARIANT = "variant"
    GGML_Q4_0 = "ggml_q4_0"
    GGML_Q4_1 = "ggml_q4_1"
    GGML_Q8_0 = "ggml_q8_0"
    GGML_Q8_1 = "ggml_q8_1"
    MXFP4 = "mxfp4"
    MXINT8 = "mxint8"

    @cached_property
    def is_float(self) -> bool:
        return "FLOAT" in self.name

    @cached_property
    def is_integer(self) -> bool:
        return self.name.startswith(("INT", "UINT"))

    @property
    def has_arrays(self) -> bool:
        return self._numpy_name is not None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of arrays that hold such elements; those under a byte are widened."""
        if self._numpy_name is None:
            raise UsageError(f"{self.name} values cannot be held in an array")
        if self.name.startswith(("BFLOAT", "FLOAT8")):
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self._numpy_name)
            return np.dtype(scalar)
        return np.dtype(self._numpy_name)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        if dtype.kind in "SUO":
            return DType.STRING
        if dtype not in _OF_NUMPY:
            found = [member for member in DType if member._numpy_name == dtype.name]
            if not found:
                raise UsageError(f"no tensor type holds numpy's {dtype}")
            _OF_NUMPY[dtype] = found[0]
        return _OF_NUMPY[dtype]

    def unpack(self, data: memoryview, count: int) -> Array:
        """The first `count` elements stored in `data`, as a flat array."""
        if self is DType.STRING:
            return _decode_strings(data, count)
        if self.bits >= 8:
            return np.frombuffer(data, self.numpy, count)
        # Shifting a field to the top of its byte and back extends its sign.
        lifts = np.arange(8 - self.bits, -1, -self.bits, dtype=np.uint8)
        lifted = np.frombuffer(data, np.uint8)[:, None] << lifts
        fields: Array = lifted.view(self.numpy) >> (8 - self.bits)
        return fields.reshape(-1)[:count]

    def pack(self, array: Array) -> memoryview:
        """The bytes that store `array`."""
        flat = np.ascontiguousarray(array, self.numpy).reshape(-1)
        if self is DType.STRING:
            return memoryview(_encode_strings(flat))
        stored: Array = flat.view(np.uint8)
        if self.bits < 8:
            per_byte = 8 // self.bits
            fields = np.pad(stored & (1 << self.bits) - 1, (0, -flat.size % per_byte))
            shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
            stored = np.bitwise_or.reduce(fields.reshape(-1, per_byte) << shifts, axis=1)
        return stored.data


_OF_NUMPY: dict[np.dtype[Any], DType] = {}


def _decode_strings(data: memoryview, count: int) -> Array:
    """Strings are stored as a count, count + 1 offsets from the start, and their bytes."""
    if count == 0:
        return np.empty(0, object)
    if len(data) < 4 * (count + 2):
        raise ModelError(f"{len(data)} bytes are too few for {count} strings")
    stored, *offsets = struct.unpack_from(f"<{count + 2}I", data)
    if stored != count or offsets != sorted(offsets) or offsets[-1] > len(data):
        raise ModelError(f"the buffer does not hold {count} strings")
    return np.array([bytes(data[start:end]) for start, end in pairwise(offsets)], object)


def _encode_strings(array: Array) -> bytes:
    strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array]
    offsets = accumulate(map(len, strings), initial=4 * (len(strings) + 2))
    return struct.pack(f"<{len(strings) + 2}I", len(strings), *offsets) + b"".join(strings)
