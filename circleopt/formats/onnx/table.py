"""The table of lowerings, and what a lowering is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from onnx import GraphProto, NodeProto, defs, helper

from circleopt.analysis.axes import axis_of
from circleopt.errors import ModelError, printable
from circleopt.formats.onnx.conversion import Conversion
from circleopt.formats.onnx.moves import rank, static
from circleopt.formats.onnx.refusals import NotKnown
from circleopt.formats.onnx.tensors import ELEMENT_TYPES, type_name
from circleopt.nodes import Const, Node


class Tensors(NamedTuple):
    """An ONNX sequence. It exists only while lowering, so its length must be known then."""

    items: tuple[Node, ...]


Value: TypeAlias = Node | Tensors
Lowering: TypeAlias = "Callable[[Call], Value | list[Any]]"
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

NEWEST_OPSET = 29
OWN_DOMAIN = "circleopt"
"""Of the nodes that `fusions` makes."""


class Entry(NamedTuple):
    lower: Lowering
    quantized: bool = False
    any_type: bool = False


LOWERINGS: dict[tuple[str, str], Entry] = {}
"""By domain and operator."""
CONTRIB: dict[tuple[str, str], Definition] = {}
"""The operators that the onnx package does not define."""


def lowers(
    *names: str, quantized: bool = False, any_type: bool = False
) -> Callable[[AnyLowering], AnyLowering]:
    """Enter a lowering.

    It is given every float as float32, unless `any_type`, and integers that were made by a
    Quantize as plain ones, unless `any_type` or `quantized`.
    """

    def enter(lowering: AnyLowering) -> AnyLowering:
        LOWERINGS.update((("", name), Entry(lowering, quantized, any_type)) for name in names)
        return lowering

    return enter


def lowers_contrib(
    name: str, inputs: str, /, *, domain: Any = "com.microsoft", outputs: Any = 1, **attributes: Any
) -> Callable[[AnyLowering], AnyLowering]:
    """Enter a lowering, and define its operator.

    In `inputs`, `?` marks an optional one, and `*` the one whose type the results have if that is
    not the first. Each attribute is given by its default, or by its type if it has none.
    """
    schema, words = defs.OpSchema, inputs.split()
    optional = schema.FormalParameterOption.Optional
    single = schema.FormalParameterOption.Single
    typed = next((index for index, word in enumerate(words) if "*" in word), 0)
    tensors = [f"tensor({type_name(number)})" for number in ELEMENT_TYPES.values()]
    declared = schema(
        name,
        domain,
        1,
        inputs=[
            schema.FormalParameter(
                word.rstrip("?*"), f"T{index}", param_option=optional if "?" in word else single
            )
            for index, word in enumerate(words)
        ],
        outputs=[schema.FormalParameter(f"Y{index}", f"T{typed}") for index in range(outputs)],
        type_constraints=[(f"T{index}", tensors, "") for index in range(len(words))],
        attributes=[
            schema.Attribute(key, getattr(schema.AttrType, _KINDS[value]), required=False)
            if value in _KINDS
            else schema.Attribute(key, helper.make_attribute(key, value))
            for key, value in attributes.items()
        ],
    )

    def enter(lowering: AnyLowering) -> AnyLowering:
        LOWERINGS[domain, name] = Entry(lowering, quantized=True)
        CONTRIB[domain, name] = Definition(declared)
        return lowering

    return enter


_KINDS: dict[object, str] = {
    int: "INT", float: "FLOAT", str: "STRING",
    list[int]: "INTS", list[float]: "FLOATS", list[str]: "STRINGS",
}  # fmt: skip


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
        self._key = schema.domain, schema.name

    @property
    def lowering(self) -> Entry | None:
        return LOWERINGS.get(self._key) if self.version <= NEWEST_OPSET else None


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


class Surroundings(Protocol):
    """The scope that a node lies in."""

    @property
    def conversion(self) -> Conversion: ...

    @property
    def values(self) -> Mapping[str, Value]: ...

    def graph(self, graph: GraphProto, given: Mapping[str, Value]) -> list[Value]: ...


class Call:
    """One ONNX node. `n["name"]` is an attribute, or its default, or None."""

    def __init__(
        self,
        node: NodeProto,
        definition: Definition,
        values: Sequence[Value | None],
        attributes: dict[str, Any],
        wanted: Sequence[bool],
        scope: Surroundings,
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
            raise NotKnown(f"its {name!r} must be a constant; export the model with it as one")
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
