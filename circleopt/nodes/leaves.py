"""Nodes that are not operators: a graph's inputs and outputs, constants and state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from circleopt.errors import UsageError
from circleopt.nodes.base import NO_EXTRAS, Node
from circleopt.types import UNTYPED, Blob, DType, Type
from circleopt.types.dtype import Array

if TYPE_CHECKING:
    from dataclasses import KW_ONLY

DEFERRED_FROM_BYTES = 1 << 20
MAX_INTS = 4096

Fact = TypeVar("Fact")


class Leaf(Node):
    """A tensor that no operator gives."""


class Input(Leaf):
    """A tensor that the caller gives."""


class Variable(Leaf):
    """State that the operators reading it change in place, such as an LSTM's."""

    def __init__(self, *, name: str = "", type: Type, extras: Mapping[str, Any] = NO_EXTRAS):
        super().__init__(name=name, type=type, extras={**extras, "is_variable": True})


class Scratch(Leaf):
    """A tensor that has a type but no content, such as a custom operator's work area."""


class Encoded(Leaf):
    """A constant that is no plain array: sparse, compressed, blockwise or in another file.

    Its type and extras say which.
    """

    _: KW_ONLY
    data: Blob | None = None


class Const(Leaf):
    """A constant. Python numbers become float32 and int32 unless `type` says otherwise."""

    _: KW_ONLY
    data: Blob

    def __init__(
        self,
        data: ArrayLike | Blob,
        *,
        name: str = "",
        type: Type = UNTYPED,
        extras: Mapping[str, Any] = NO_EXTRAS,
    ) -> None:
        if not isinstance(data, Blob):
            array = np.asarray(data)
            dtype = type.dtype
            if dtype is DType.NONE:
                dtype = DType.of(array.dtype)
                if not isinstance(data, np.ndarray | np.generic):
                    dtype = _narrowed(dtype, array)
            type = Type(dtype, array.shape, type.quantization)
            data = Blob(dtype.pack(array))
        elif type.static_shape is None or data.size < type.byte_count():
            raise UsageError(f"{data.size} bytes cannot be a constant of type {type}")
        vars(self).update(data=data, name=name, type=type, extras=extras, operands=(), uses={})

    @classmethod
    def computed(
        cls, type: Type, compute: Callable[[], Array], name: str = "", steps: int = 1
    ) -> Const:
        """A constant made from others. A large one is computed when read, and not kept."""
        size = type.byte_count()

        def stored() -> memoryview:
            return type.dtype.pack(compute())

        data = Blob.deferred(size, stored, steps) if size >= DEFERRED_FROM_BYTES else Blob(stored())
        return cls(data, type=type, name=name)

    def _remade(self, fields: dict[str, Any], reshaped: bool) -> Self:
        if fields["type"].shape is None and isinstance(fields["data"], Blob):
            fields["type"] = fields["type"].with_shape(self.shape)
        return super()._remade(fields, reshaped)

    def with_fields(self, **changes: Any) -> Self:
        if "data" in changes and not isinstance(changes["data"], Blob):
            made = Const(changes["data"], type=changes.get("type", self.type))
            same = made.type == self.type and made.data.same_bytes(self.data)
            changes.update(data=self.data if same else made.data, type=made.type)
        return super().with_fields(**changes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape  # type: ignore[return-value]

    @property
    def array(self) -> Array:
        """The stored values, read-only and not dequantized."""
        return self.type.dtype.unpack(self.data.view(), math.prod(self.shape)).reshape(self.shape)

    def derived(self, compute: Callable[[Const], Fact]) -> Fact:
        """`compute(self)`, computed once: a constant never changes."""
        facts: dict[object, Fact] = vars(self).setdefault("_facts", {})
        if compute not in facts:
            facts[compute] = compute(self)
        return facts[compute]

    @cached_property
    def ints(self) -> tuple[int, ...] | None:
        """The elements of a small integer constant, flat: axes, sizes, paddings."""
        if self.type.dtype.is_integer and math.prod(self.shape) <= MAX_INTS:
            return tuple(self.array.reshape(-1).tolist())
        return None

    @cached_property
    def uniform(self) -> Any:
        """The one stored value that every element has, or None."""
        flat = self.array.reshape(-1)
        same = flat.size and flat[0] == flat[-1] and (flat == flat[0]).all()
        return flat[:1].tolist()[0] if same else None


class Output(Node):
    """Hands a value to the caller, under a name and type that no rewrite changes."""

    x: Node


def i32(values: int | Iterable[Any]) -> Const:
    """An int32 constant, as operators want their axes and sizes."""
    return Const(np.array(values if isinstance(values, int) else list(values), np.int32))


def _narrowed(dtype: DType, array: Array) -> DType:
    if dtype is DType.INT64 and (array == array.astype(np.int32)).all():
        return DType.INT32
    return DType.FLOAT32 if dtype is DType.FLOAT64 else dtype
