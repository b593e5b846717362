"""The type of a tensor: element type, shape and quantization."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from circleopt.errors import ShapeError
from circleopt.types import dim
from circleopt.types.blob import Blob
from circleopt.types.dim import Dim, Expr
from circleopt.types.dtype import DType

Shape: TypeAlias = tuple[Dim, ...]


class Quantization:
    """real = scale * (stored - zero_point), per tensor or per slice along `axis`.

    `details` holds the schema's other schemes (blockwise, MX, custom) as a record whose
    "table" key names the scheme. Passes leave such tensors as they are.
    """

    __slots__ = ("axis", "details", "scales", "zero_points")

    def __init__(
        self,
        scales: float | Sequence[float],
        zero_points: int | Sequence[int] = 0,
        axis: int = 0,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self.scales: tuple[float, ...] = tuple(np.array(scales, np.float32, ndmin=1).tolist())
        points = np.array(zero_points, np.int64)
        self.zero_points: tuple[int, ...] = (
            tuple(points.tolist()) if points.ndim else (int(points),) * len(self.scales)
        )
        self.axis = axis
        self.details = details

    @property
    def per_tensor(self) -> bool:
        return len(self.scales) == 1 and self.details is None

    @property
    def per_axis(self) -> bool:
        return len(self.scales) > 1 and self.details is None

    def along(self, axis: int) -> Quantization:
        """The same parameters, for a tensor whose quantized axis has moved to `axis`."""
        return Quantization(self.scales, self.zero_points, axis) if self.per_axis else self

    def _key(self) -> tuple[object, ...]:
        return self.scales, self.zero_points, self.axis if len(self.scales) > 1 else 0

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Quantization)
            and self._key() == other._key()
            and self.details == other.details
        )

    def __hash__(self) -> int:
        return hash((self.scales[:4], self.zero_points[:4]))

    def __repr__(self) -> str:
        if self.details is not None:
            return f"<{self.details['table']}>"
        if self.per_tensor and self.zero_points:
            return f"<scale={self.scales[0]:.9g}, zero_point={self.zero_points[0]}>"
        return f"<{len(self.scales)} scales, axis={self.axis}>"


class Type:
    """An immutable tensor type. A shape of None means that even the rank is unknown."""

    __slots__ = ("dtype", "quantization", "shape")

    def __init__(
        self,
        dtype: DType | str,
        shape: Iterable[Dim | str] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        self.dtype = dtype if isinstance(dtype, DType) else DType(dtype)
        self.shape: Shape | None = (
            None if shape is None else tuple([d if type(d) is int else _to_dim(d) for d in shape])
        )
        self.quantization = quantization

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size in it is a number."""
        for size in self.shape or ():
            if type(size) is not int:
                return None
        return self.shape  # type: ignore[return-value]

    @property
    def element_count(self) -> Dim:
        return None if self.shape is None else dim.mul(*self.shape)

    def byte_count(self, dynamic_size: int = 1) -> int:
        """The size in memory, if each dynamic axis is `dynamic_size` long."""
        bits = self.dtype.bits
        for size in self.shape or ():
            known = size if isinstance(size, int) else dim.declared(size)
            bits *= dynamic_size if known is None else known
        return (bits + 7) // 8

    def declared_sizes(self, dynamic_size: int = 1) -> tuple[int, ...]:
        """The shape as the model declares it, with each dynamic axis `dynamic_size` long."""
        sizes = map(dim.declared, self.shape or ())
        return tuple([dynamic_size if size is None else size for size in sizes])

    def with_shape(self, shape: Iterable[Dim | str] | None) -> Type:
        return Type(self.dtype, shape, self.quantization)

    def as_declared(self) -> Type:
        """With each resizable size at the number that the model declares."""
        if self.shape is None or self.static_shape is not None:
            return self
        return self.with_shape(map(dim.as_declared, self.shape))

    @property
    def is_resizable(self) -> bool:
        return self.as_declared().shape != self.shape

    def without_names(self) -> Type:
        """As another graph sees it: an axis's name means nothing there."""
        return self.with_shape(
            self.shape and [s if isinstance(s, int) else None for s in self.shape]
        )

    def common(self, other: Type) -> Type:
        """What is certain of a tensor that has one of two types."""
        if self.shape is None or other.shape is None or self.rank != other.rank:
            return self.with_shape(None)
        pairs = zip(self.shape, other.shape, strict=True)
        return self.with_shape(a if a == b else None for a, b in pairs)

    def with_dtype(self, dtype: DType, quantization: Quantization | None = None) -> Type:
        return Type(dtype, self.shape, quantization)

    def permuted(self, perm: Sequence[int]) -> Type:
        """The type after a Transpose; a quantized axis moves along."""
        shape, quantization = self.shape or [None] * len(perm), self.quantization
        if quantization and quantization.per_axis and quantization.axis in perm:
            quantization = quantization.along(perm.index(quantization.axis))
        return Type(self.dtype, [shape[axis] for axis in perm], quantization)

    def fits(self, other: Type) -> bool:
        """Whether one tensor could have both types, going by dtype and shape."""
        if self.dtype is not other.dtype and DType.NONE not in (self.dtype, other.dtype):
            return False
        if self.shape is None or other.shape is None or self.shape == other.shape:
            return True
        return len(self.shape) == len(other.shape) and not any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(self.shape, other.shape, strict=True)
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Type)
            and self.shape == other.shape
            and self.dtype is other.dtype
            and self.quantization == other.quantization
        )

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape, self.quantization))

    def __repr__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}{self.quantization or ''}"


def shape_text(shape: Sequence[Dim] | None) -> str:
    if shape is None:
        return "[*]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _to_dim(size: Dim | str) -> Dim:
    if size is None or isinstance(size, Expr):
        return size
    if isinstance(size, str):
        return dim.parse(size)
    try:
        return operator.index(size)
    except TypeError:
        raise ShapeError(f"{size!r} is not an axis size") from None


UNTYPED = Type(DType.NONE)


class StoredTensor(NamedTuple):
    """A tensor that only describes something: blockwise scales, an LSTM's intermediates."""

    name: str
    type: Type
    data: Blob | None
    extras: Mapping[str, Any]
