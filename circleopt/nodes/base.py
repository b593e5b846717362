"""What every node has: operands, options, a type and a list of its uses."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from struct import Struct
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from circleopt.errors import UsageError, printable, suggestion
from circleopt.schema import Graph, Options
from circleopt.types import UNTYPED, Dim, Type

if TYPE_CHECKING:
    from dataclasses import KW_ONLY

OPERATORS: dict[str, type[Node]] = {}
"""The class of each builtin operator, by its name in the schemas."""

NO_EXTRAS: Mapping[str, Any] = MappingProxyType({})

STORAGE_EXTRAS = frozenset(
    ("version", "options", "operand_count", "stored_shape", "offset", "tensor_slot")
)
"""Extras that say how the very node was stored, and would be untrue of a changed one."""

_FLOAT32 = Struct("f")
_REQUIRED = object()


@dataclass_transform(eq_default=False, frozen_default=True)
class _Declared:
    """Reads a node class's annotations: operands in file order, then keyword-only options."""

    code: ClassVar[str] = ""
    """The operator's name in the schemas; empty for nodes that are not operators."""
    options_table: ClassVar[str | None] = None
    operand_names: ClassVar[tuple[str, ...]] = ()
    required_operands: ClassVar[int] = 0
    variadic: ClassVar[bool] = False
    """Whether the last operand is a sequence."""
    option_defaults: ClassVar[dict[str, Any]] = {}
    required_options: ClassVar[frozenset[str]] = frozenset()
    subgraph_options: ClassVar[tuple[str, ...]] = ()

    # What follows belongs to the Graph that holds the node.
    operands: tuple[Node | None, ...]
    """Every operand in file order; None for one that is left out."""
    uses: dict[tuple[Node, int], None]
    """Who reads this node, and as which operand, oldest first."""
    graph: Graph = None
    position: int = 0
    """The place in execution order; nodes made by one rewrite share theirs."""
    content: tuple[Dim, ...] | None = None
    """The elements, where inference knows them: a Shape's result and what is made of it."""

    def __init_subclass__(cls, code: str | None = None, table: str | None = None) -> None:
        """`table` names the operator's options table where that has no fields, so no class."""
        declared = list(cls.__annotations__.items())
        if not any(base is _Declared for base in cls.__bases__):
            cls._declare([(name, kind) for name, kind in declared if "ClassVar" not in kind])
        if table is not None:
            cls.options_table = table
        if code is not None:
            cls.code = code
            OPERATORS[code] = cls  # type: ignore[assignment]

    @classmethod
    def _declare(cls, fields: list[tuple[str, str]]) -> None:
        split = next((i for i, (name, _) in enumerate(fields) if name == "_"), len(fields))
        operands, options = fields[:split], fields[split + 1 :]
        for base in cls.__bases__:
            if Options in base.__bases__:
                cls.options_table = base.__name__
                options += base.__annotations__.items()
        if operands:
            cls.operand_names += tuple(name for name, _ in operands)
            cls.variadic = operands[-1][1].startswith("Sequence")
            cls.required_operands = sum(not hasattr(cls, name) for name in cls.operand_names)
            cls.__match_args__ = cls.operand_names  # type: ignore[attr-defined, misc]
        if options:
            defaults = {name: getattr(cls, name, _REQUIRED) for name, _ in options}
            cls.option_defaults = {**cls.option_defaults, **defaults}
            cls.required_options |= {name for name in defaults if defaults[name] is _REQUIRED}
            cls.subgraph_options += tuple(name for name, kind in options if "Graph" in kind)


class Node(_Declared):
    """An operator, or a leaf such as a constant, and at once the value that it gives.

    Making a node touches nothing else: it starts to use its operands when a Graph takes it.
    `extras` keeps what a file said beyond the node's meaning; docs/architecture.md lists them.
    """

    _: KW_ONLY
    name: str = ""
    type: Type = UNTYPED
    extras: Mapping[str, Any] = NO_EXTRAS

    has_effects: ClassVar[bool] = False
    circle_only: ClassVar[bool] = False
    stored_operands: ClassVar[int] = 0
    """Runtimes want at least this many operands in the file, even if as -1."""

    def __init__(self, *operands: Any, **fields: Any) -> None:
        cls = builtins.type(self)
        state = self.__dict__
        state.update(zip(cls.operand_names, operands, strict=False))
        for key, value in fields.items():
            if key in cls.option_defaults:
                state[key] = _normalized(value)
            elif key in ("name", "type", "extras") or key in cls.operand_names[len(operands) :]:
                state[key] = value
            else:
                known = [*cls.operand_names, *cls.option_defaults]
                raise UsageError(f"{cls.__name__} has no field {key!r}{suggestion(key, known)}")
        if len(operands) > len(cls.operand_names):
            raise UsageError(f"{cls.__name__} takes {cls.operand_names}, not {len(operands)}")
        for required in (*cls.operand_names[: cls.required_operands], *cls.required_options):
            if state.get(required) is None:
                raise UsageError(f"{cls.__name__} needs its {required!r}")
        flat = [state.get(name) for name in cls.operand_names]
        if cls.variadic:
            rest = state[cls.operand_names[-1]] = _sequence(flat.pop() or (), cls)
            flat += rest
        for operand in flat:
            if operand is not None and not isinstance(operand, Node):
                raise UsageError(f"an operand of {cls.__name__} must be a node, not {operand!r}")
        state["operands"] = tuple(flat)
        state["uses"] = {}

    @classmethod
    def from_operands(cls, operands: Sequence[Node | None], **fields: Any) -> Self:
        """A node from its operands as a file lists them, in one flat sequence."""
        if cls.variadic:
            fixed = len(cls.operand_names) - 1
            return cls(*operands[:fixed], operands[fixed:], **fields)
        return cls(*operands, **fields)

    def with_fields(self, **changes: Any) -> Self:
        """This node if nothing differs; otherwise a copy, in no graph, with the changes.

        New operands or options leave the copy its dtype and quantization, but no shape,
        unless `type` is given.
        """
        new_type = changes.get("type") or self.type.with_shape(None)
        changes = {
            key: value
            for key, value in changes.items()
            if getattr(self, key, _REQUIRED) != _normalized(value)
        }
        if not changes:
            return self
        fields = {name: getattr(self, name) for name in self.operand_names}
        fields.update(self.options, name=self.name, type=self.type, extras=self.extras)
        reshaped = bool(changes.keys() - {"name", "type", "extras"})
        if reshaped:
            fields["type"] = new_type
        if reshaped or "type" in changes:
            fields["extras"] = lasting_extras(self)
        return self._remade({**fields, **changes}, reshaped)

    def _remade(self, fields: dict[str, Any], reshaped: bool) -> Self:
        return builtins.type(self)(**fields)

    def with_operands(self, operands: Sequence[Node | None], **changes: Any) -> Self:
        """`with_fields`, for all the operands at once, in file order."""
        named: list[Any] = list(operands)
        if self.variadic:
            fixed = len(self.operand_names) - 1
            named[fixed:] = [operands[fixed:]]
        return self.with_fields(**{**dict(zip(self.operand_names, named, strict=True)), **changes})

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_defaults}

    def stored_options(self) -> dict[str, Any]:
        """The options as a file has them, with those that only repeat a fact filled in."""
        return self.options

    @property
    def results(self) -> tuple[Node, ...]:
        """The nodes that stand for the tensors which this one gives."""
        return (self,)

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(user for user, _ in self.uses))

    @property
    def subgraphs(self) -> list[Graph]:
        found: list[Graph] = []
        for name in self.subgraph_options:
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else [value]
        return found

    @property
    def stateful(self) -> bool:
        """Whether the node must run, and in its turn, even if nothing reads it."""
        if self.has_effects or "is_variable" in self.extras:
            return True
        for operand in self.operands:
            if operand is not None and "is_variable" in operand.extras:
                return True
        return False

    def __repr__(self) -> str:
        name = f' "{printable(self.name)}"' if self.name else ""
        return f"<{builtins.type(self).__name__}{name}: {self.type}>"


class Multiple(Node):
    """An operator with any number of results, each read through an `Out`."""

    @property
    def result_count(self) -> int:
        raise NotImplementedError

    @cached_property
    def results(self) -> tuple[Out, ...]:
        return self.make_results(self.result_count)

    def make_results(self, count: int) -> tuple[Out, ...]:
        """Give a new node `count` results, for a reader that knows better than the options."""
        outs = vars(self)["results"] = tuple(object.__new__(Out) for _ in range(count))
        for index, out in enumerate(outs):
            vars(out).update(op=self, index=index, operands=(self,), uses={})
        return outs

    @property
    def stateful(self) -> bool:
        return super().stateful or any("is_variable" in out.extras for out in self.results)

    def _remade(self, fields: dict[str, Any], reshaped: bool) -> Self:
        copy = super()._remade(fields, reshaped)
        for old, new in zip(self.results, copy.results, strict=False):
            kept = old.type.with_shape(None) if reshaped else old.type
            vars(new).update(name=old.name, type=kept, extras=lasting_extras(old))
        return copy


class Out(Node):
    """One result of an operator with several. `Out(op, i)` is `op.results[i]`."""

    op: Multiple
    _: KW_ONLY
    index: int

    def __new__(cls, op: Multiple, index: int, **fields: Any) -> Self:
        if not isinstance(op, Multiple) or not 0 <= index < len(op.results):
            raise UsageError(f"{op} has no result {index} to read through Out")
        return op.results[index]  # type: ignore[return-value]

    def __init__(self, op: Multiple, index: int, **fields: Any) -> None:
        if unknown := fields.keys() - {"name", "type", "extras"}:
            raise UsageError(f"Out has no field {min(unknown)!r}")
        if fields and self.graph is not None:
            raise UsageError(f"{self} is in a graph already, so it cannot be declared again")
        vars(self).update(fields)

    def _remade(self, fields: dict[str, Any], reshaped: bool) -> Self:
        op = fields["op"]
        if op is self.op:  # a result belongs to its operator, so a copy needs one of its own
            same = {name: getattr(op, name) for name in (*op.operand_names, *op.option_defaults)}
            fields["op"] = op._remade({**same, "extras": op.extras}, reshaped=False)
        return super()._remade(fields, reshaped)


def lasting_extras(node: Node) -> Mapping[str, Any]:
    """The extras that pass from a node to whatever takes its place."""
    kept = {key: value for key, value in node.extras.items() if key not in STORAGE_EXTRAS}
    return kept or NO_EXTRAS


def unattached(roots: Sequence[Node]) -> Iterator[Node]:
    """The nodes that `roots` need and no graph holds yet, operands before their users."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
            if isinstance(node, Multiple):
                yield from node.results
        elif node.graph is None and node not in seen:
            seen.add(node)
            if not isinstance(node, Out):
                stack.append((node, True))
            stack += [(operand, False) for operand in node.operands[::-1] if operand is not None]


def _normalized(value: Any) -> Any:
    """An option as a file would give it back."""
    if isinstance(value, float):
        return _FLOAT32.unpack(_FLOAT32.pack(value))[0]
    return tuple(map(_normalized, value)) if isinstance(value, list | tuple) else value


def _sequence(operands: Any, cls: type) -> tuple[Any, ...]:
    if isinstance(operands, Node):
        raise UsageError(f"{cls.__name__} takes its operands as one sequence")
    return tuple(operands)
