"""The table of lowerings, and what a lowering is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from onnx import NodeProto, defs, helper

from circleopt.analysis.axes import axis_of
from circleopt.errors import ModelError, printable
from circleopt.formats.onnx.moves import rank, static
from circleopt.nodes import Const, Node

if TYPE_CHECKING:
    from circleopt.formats.onnx.scope import Scope


class Tensors(NamedTuple):
    """An ONNX sequence. It exists only while lowering, so its length must be known then."""

    items: tuple[Node, ...]


Value: TypeAlias = Node | Tensors
Lowering: TypeAlias = "Callable[[Call], Value | list[Any]]"
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
TAKE_ANY_TYPE: set[str] = set()
TAKE_QUANTIZED: set[str] = set()


def lowers(
    *names: str, quantized: bool = False, any_type: bool = False
) -> Callable[[AnyLowering], AnyLowering]:
    """Enter a lowering.

    It is given every float as float32, unless `any_type`, and integers that were made by a
    Quantize as plain ones, unless `any_type` or `quantized`.
    """

    def enter(lowering: AnyLowering) -> AnyLowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        TAKE_ANY_TYPE.update(names if any_type else ())
        TAKE_QUANTIZED.update(names if quantized else ())
        return lowering

    return enter


class Definition:
    """One version of an operator, as the onnx package defines it."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.version = schema.since_version
        self.inputs, self.outputs = schema.inputs, schema.outputs
        self.attributes = schema.attributes
        self.positions = {formal.name: index for index, formal in enumerate(self.inputs)}
        self.types = [frozenset(formal.types) for formal in self.inputs]
        self.defaults = {
            name: attribute.default_value
            for name, attribute in self.attributes.items()
            if attribute.default_value.type
        }
        self.has_body = schema.has_function or schema.has_context_dependent_function


@cache
def definition(op_type: str, opset: int, domain: str) -> Definition | None:
    try:
        return Definition(defs.get_schema(op_type, opset, domain))
    except (defs.SchemaError, TypeError):
        return None


def plain_value(attribute: Any) -> Any:
    match value := helper.get_attribute_value(attribute):
        case bytes():
            return printable(value.decode(errors="replace"))
        case [bytes(), *_]:
            return [printable(item.decode(errors="replace")) for item in value]
    return value


class Call:
    """One ONNX node. `n["name"]` is an attribute, or its default, or None."""

    def __init__(
        self,
        node: NodeProto,
        definition: Definition,
        values: Sequence[Value | None],
        attributes: dict[str, Any],
        wanted: Sequence[bool],
        scope: Scope,
    ) -> None:
        self.node, self.op_type, self.version = node, node.op_type, definition.version
        self.values, self.scope = values, scope
        self._positions, self._attributes = definition.positions, attributes
        self.wanted = wanted
        """For each output, whether anything reads it."""

    def __getitem__(self, name: str) -> Any:
        return self._attributes.get(name)

    @property
    def inputs(self) -> list[Node]:
        """Those that are not left out."""
        return [_tensor(value) for value in self.values if value is not None]

    @property
    def x(self) -> Node:
        return _tensor(self.values[0])

    @property
    def y(self) -> Node:
        return _tensor(self.values[1])

    def operand(self, name: str) -> Node | None:
        """The input of this name, or the attribute that other opsets have in its place."""
        if name not in self._positions:
            value = self[name]
            return None if value is None else Const(np.array(value))
        index = self._positions[name]
        return _tensor(self.values[index]) if any(self.values[index : index + 1]) else None

    def required(self, name: str) -> Node:
        if (found := self.operand(name)) is None:
            raise ModelError(f"its {name!r} is missing")
        return found

    def numbers(self, name: str) -> list[Any] | None:
        """The elements of an operand that must be constant."""
        if (found := self.operand(name)) is None:
            return None
        if not isinstance(found, Const):
            for size in found.content or ():
                static(size)
            raise ModelError(f"its {name!r} must be a constant")
        return list(found.array.reshape(-1).tolist())

    def axis(self, name: str = "axis") -> int:
        """An axis of the first input, counted from the front."""
        return axis_of(self[name], rank(self.x))

    def choice(self, name: str, *supported: Any) -> Any:
        if self[name] not in supported:
            raise ModelError(f"{name}={self[name]!r} is not supported")
        return self[name]


def _tensor(value: Value | None) -> Node:
    if not isinstance(value, Node):
        raise ModelError("an input is left out" if value is None else "an input is a sequence")
    return value
