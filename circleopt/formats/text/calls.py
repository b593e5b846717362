"""Building typed nodes from parsed expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.errors import ShapeError, UsageError
from circleopt.formats.text import operators
from circleopt.formats.text.literals import Declared, Literals
from circleopt.formats.text.scope import Scope
from circleopt.graph import Graph
from circleopt.nodes import Const, Multiple, Node
from circleopt.types import DType, Type

NODE_BYTES = 1024  # about what a node takes
_OPERAND_BYTES = 128

Callee: TypeAlias = Callable[[Sequence[Type]], Graph]
"""Gives a function's graph. Its untyped parameters take the given argument types."""


class Literal:
    """A number, string or list, whose dtype depends on where it is used."""

    def __init__(self, value: Any, token: int) -> None:
        self.value, self.token = value, token


class Call:
    """A parsed call. Its node is built later, as the statement may still add types or extras."""

    def __init__(self, cls: type[Node], token: int, *operands: Value | None) -> None:
        self.cls, self.token, self.operands = cls, token, list(operands)
        self.options: dict[str, Any] = {}
        self.declared: Sequence[Declared | None] = ()
        self.extras: dict[str, Any] = {}


Value: TypeAlias = "Node | Literal | Call | tuple[Value, ...]"


class Builder:
    """Makes nodes in a scope, in the order in which they are to run."""

    def __init__(self, literals: Literals, scope: Scope) -> None:
        self.literals, self.tokens, self.scope = literals, literals.tokens, scope

    def built(self, value: Value) -> Value:
        return self._operator(value) if isinstance(value, Call) else value

    def tensor(self, value: Value, token: int, like: Type | None = None) -> Node:
        """`value` as one node. A literal takes the dtype of `like`."""
        value = self.built(value)
        if isinstance(value, Literal):
            return self.constant(value, like)
        if isinstance(value, tuple):
            hint = "; pick one, as in `%t.0`" if value else ""
            raise self.tokens.error(f"expected one tensor, not {len(value)}{hint}", token)
        assert isinstance(value, Node)
        return value

    def constant(self, literal: Literal, like: Type | None = None) -> Const:
        """A constant of type `like`. If that has no static shape, the literal supplies one."""
        nested = isinstance(literal.value, list)
        elements = literal.value if nested else [literal.value]
        shape, flat = self.literals.flattened(elements, literal.token)
        type = like or Type(_natural_dtype(flat))
        if type.static_shape is None:
            type = type.with_shape(shape if nested else ())
        return self.literals.filled(type, elements, literal.token)

    def _operator(self, call: Call) -> Value:
        cls, name = call.cls, operators.name_of(call.cls)
        operands = self._operands(call)
        options, extras = dict(call.options), dict(call.extras)
        unchecked = extras.pop("unchecked", False)
        passed = [x.type for x in operands[len(cls.operand_names) - 1 :] if x]
        for key in options.keys() & cls.subgraph_options:
            callee = options[key]
            options[key] = [c(passed) for c in callee] if type(callee) is tuple else callee(passed)
        if issubclass(cls, op.Foreign) and call.declared:
            options.setdefault("result_count", len(call.declared))
        stored = extras.get("options", {})
        if any(v and stored.get(key) != v for key, v in call.options.items() if key not in _OURS):
            extras.pop("options", None)  # the call's options were edited, and override stored ones
        try:
            node = cls.from_operands(operands, **options, type=Type(DType.NONE), extras=extras)
        except UsageError as error:
            raise self.tokens.error(str(error).replace(cls.__name__, name), call.token) from None
        declared = self._declare(node, call, unchecked)
        if not unchecked:
            try:
                operators.infer_results(node, [bool(each and each.shaped) for each in declared])
            except ShapeError as error:
                raise self.tokens.error(f"type mismatch in {name}: {error}", call.token) from None
        self.scope.nodes.append(node)
        return node.results[0] if len(node.results) == 1 else node.results

    def _declare(self, node: Node, call: Call, unchecked: bool) -> Sequence[Declared | None]:
        count = max(node.result_count, 0) if isinstance(node, Multiple) else 1
        if unchecked and isinstance(node, Multiple):
            count = len(node.make_results(len(call.declared)))
        if call.declared and len(call.declared) != count:
            name = operators.name_of(call.cls)
            message = f"{name} gives {count} results here, not {len(call.declared)}"
            raise self.tokens.error(message, call.token)
        self.tokens.charge((count - 1) * NODE_BYTES, call.token)
        for result, declared in zip(node.results, call.declared, strict=False):
            if declared:
                vars(result)["type"] = (
                    declared.type if node.code or declared.type.shape else declared.or_scalar()
                )
        return [None] * count if not call.declared else call.declared

    def _operands(self, call: Call) -> list[Node | None]:
        cls, fixed = call.cls, len(call.cls.operand_names) - call.cls.variadic
        given = call.operands[:fixed]
        for value in call.operands[fixed:]:
            if not cls.variadic:
                takes = ", ".join(cls.operand_names) or "no operand"
                message = f"{operators.name_of(cls)} takes {takes}; options need their names"
                raise self.tokens.error(message, call.token)
            if value is None and "None" not in operators.kind_of(cls, cls.operand_names[-1]):
                raise self.tokens.error("no operand can be left out here", call.token)
            given += value if isinstance(value, tuple) else [value]
            self.tokens.charge(
                len(value) * _OPERAND_BYTES if type(value) is tuple else 0, call.token
            )
        if cls.variadic:
            given += [None] * (fixed - len(given))
        literal_types = self._literal_types(call, given)
        return [
            None if value is None else self.tensor(value, call.token, literal_types.get(index))
            for index, value in enumerate(given)
        ]

    def _literal_types(self, call: Call, given: list[Value | None]) -> dict[int, Type]:
        """The type of each literal data operand, by index: the dtype of the other data operands."""
        if not any(isinstance(value, Literal) for value in given):
            return {}
        names = call.cls.operand_names
        roles = [names[min(index, len(names) - 1)] for index in range(len(given))]
        peers = {i: given[i] for i, role in enumerate(roles) if role in _DATA_OPERANDS}
        literals = {i: peer for i, peer in peers.items() if isinstance(peer, Literal)}
        node = next((peer for peer in peers.values() if isinstance(peer, Node)), None)
        if node and node.type.quantization and literals:
            message = f"a literal beside {node.type} needs its own type, as in `i8<scale=1> {{3}}`"
            raise self.tokens.error(message, literals[min(literals)].token)
        flat = [
            x for v in literals.values() for x in self.literals.flattened([v.value], v.token)[1]
        ]
        return dict.fromkeys(literals, Type(node.type.dtype if node else _natural_dtype(flat)))


_DATA_OPERANDS = frozenset(("x", "y", "xs", "value", "filter", "weights", "bias", "gamma", "beta"))
_OURS = ("result_count", "custom_code", "custom_options", "builtin_code")


def _natural_dtype(values: Sequence[Any]) -> DType:
    if any(isinstance(value, str) for value in values):
        return DType.STRING
    if any(isinstance(value, float) for value in values):
        return DType.FLOAT32
    if values and all(isinstance(value, bool) for value in values):
        return DType.BOOL
    return DType.INT32 if all(-(1 << 31) <= value < 1 << 31 for value in values) else DType.INT64
