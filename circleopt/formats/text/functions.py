"""Reading a function: its parameters, statements, branches and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.formats.text import storage
from circleopt.formats.text.calls import NODE_BYTES, Call, Callee, Value
from circleopt.formats.text.expressions import Expressions, take_label
from circleopt.formats.text.literals import Declared, Literals
from circleopt.formats.text.scope import Label, Scope, name_in, text_of
from circleopt.graph import Graph
from circleopt.nodes import Const, Input, Multiple, Node, Output
from circleopt.types import Blob, Type
from circleopt.validate.equality import same_value

MAX_TUPLE_DEPTH = 8


class _Target(NamedTuple):
    """A variable where it is bound: `%x: type #[...]`."""

    label: Label
    token: int
    declared: Declared | list[Declared] | None
    extras: dict[str, Any]


def default_output_name(node: Node, index: int, count: int) -> str:
    if node.name or "unnamed" in node.extras:
        return node.name
    return "output" if count == 1 else f"output_{index}"


class FunctionParser(Expressions):
    def __init__(
        self,
        literals: Literals,
        scope: Scope,
        callee: Callable[[Label, int], Callee],
        buffers: dict[tuple[int, bytes], Blob],
    ) -> None:
        super().__init__(literals, scope, callee)
        self.buffers = buffers

    def function(self, argument_types: Sequence[Type]) -> Graph:
        """Parse the rest of a definition, after `def @name`."""
        tokens = self.tokens
        inputs: list[Input] = []
        attributes: dict[str, Any] = {}
        tokens.expect("(")
        for _ in tokens.items(")"):
            if tokens.kind == "variable" or tokens.peek(1) != "=":
                inputs.append(self._parameter(argument_types[len(inputs) :]))
            else:
                self._attribute(attributes)
        returns = self._types() if tokens.accept("->") else None
        extras = self.literals.annotation(storage.GRAPH)
        outputs = self._block([returns] if isinstance(returns, Declared) else returns)
        name = extras.pop("name", self.scope.name)
        graph = Graph(inputs, outputs, name=name, attributes=attributes, keep=self.scope.nodes)
        graph.extras = extras
        return graph

    def _parameter(self, passed: Sequence[Type]) -> Input:
        label, token, declared, extras = target = self._target()
        if label in self.scope.values:
            if declared or extras:
                raise self.tokens.error(f"%{text_of(label)} is a parameter twice", token)
            return self.scope.values[label]  # type: ignore[no-any-return]
        if isinstance(declared, list) or not (declared or passed):
            raise self.tokens.error(f"%{text_of(label)} needs a tensor type, such as f32[2]", token)
        node = Input(type=declared.or_scalar() if declared else passed[0])
        self._bind(target._replace(declared=None), node)
        return node

    def _attribute(self, attributes: dict[str, Any]) -> None:
        start, key = self.tokens.at, self.literals.key()
        self.tokens.expect("=")
        if key in attributes:
            raise self.tokens.error(f"{key} is given twice", start)
        attributes[key] = self.literals.plain(self.literals.value(), start)

    def _types(self) -> Declared | list[Declared]:
        if self.tokens.accept("("):
            return [self.literals.type() for _ in self.tokens.items(")")]
        return self.literals.type()

    def _target(self) -> _Target:
        token, label = self.tokens.at, take_label(self.tokens, "variable")
        declared = self._types() if self.tokens.accept(":") else None
        return _Target(label, token, declared, self.literals.annotation())

    # Statements

    def _block(self, returns: Sequence[Declared] | None) -> list[Output]:
        tokens = self.tokens
        tokens.expect("{")
        tokens.enter()
        self.statement_depth = tokens.depth
        while True:
            start = tokens.at
            if tokens.accept(";"):
                continue
            if tokens.accept("let") or self._at_binding():
                self._binding()
                continue
            if tokens.accept("return") or tokens.peek() == "}":
                value = None
                break
            value = self.expression()
            # An operator with no result stands alone; any other expression is the block's value.
            if not isinstance(value, Call) or not issubclass(value.cls, Multiple):
                break
            if tokens.peek() == "#[":
                value.extras = self.literals.annotation()
            if (value := self.built(self._annotated(value, returns))) != ():
                break
        outputs = self._outputs(value, start, returns)
        while tokens.accept(";"):
            pass
        if tokens.peek() != "}" and tokens.kind != "end" and value is not None:
            raise tokens.error(
                "this value is not used: bind it, as in `%y = ...`, or end here", start
            )
        tokens.expect("}")
        tokens.depth -= 1
        return outputs

    def _at_binding(self) -> bool:
        tokens = self.tokens
        ahead = first = int(tokens.peek() == "(")
        while tokens.kinds[tokens.at + ahead] == "variable" or tokens.peek(ahead) == ",":
            ahead += 1
        closed = first and tokens.peek(ahead) == ")"
        return ahead > first and (
            tokens.peek(ahead + 1) == "=" if closed else tokens.peek(ahead) in ("=", ":", "#[")
        )

    def _binding(self) -> None:
        tokens = self.tokens
        if tokens.accept("("):
            targets = [self._target() for _ in tokens.items(")")]
        else:
            targets = [self._target()]
            while tokens.accept(","):
                targets.append(self._target())
        tokens.expect("=")
        start, value = tokens.at, self.expression()
        extras = self.literals.annotation()
        if isinstance(value, Call):
            declared = [each.declared for each in targets]
            flat = declared[0] if len(targets) == 1 and type(declared[0]) is list else declared
            if any(flat) or len(flat) > 1:
                value.declared = [each if isinstance(each, Declared) else None for each in flat]
            value.extras = {key: item for key, item in extras.items() if key != "name"}
            extras = {key: item for key, item in extras.items() if key == "name"}
        value = self.built(value)
        if len(targets) == 1:
            self._bind(targets[0]._replace(extras={**targets[0].extras, **extras}), value)
            return
        values = value if isinstance(value, tuple) else (value,)
        if len(values) != len(targets):
            raise tokens.error(f"{len(values)} values are given for {len(targets)} names", start)
        for target, each in zip(targets, values, strict=True):
            self._bind(target, each)

    def _bind(self, target: _Target, value: Value) -> None:
        label, token, declared, extras = target
        if isinstance(declared, list) or (isinstance(value, tuple) and not declared):
            fields = value if isinstance(value, tuple) else (value,)
            if declared is not None and len(declared) != len(fields):
                raise self.tokens.error(f"type mismatch: this has {len(fields)} fields", token)
            self.scope.values[label] = tuple(
                self._field_of_tuple(field, declared[index] if declared else None, token)
                for index, field in enumerate(fields)
            )
            return
        node = self.scope.values[label] = self._checked_tensor(value, declared, token)
        if node in self.scope.labels or node.name:
            return
        self.scope.labels[node] = label
        self.scope.nodes.append(node)
        extras = dict(extras)
        name = extras.pop("name") if "name" in extras else self.scope.tensor_name(label)
        if isinstance(node, Const) and "buffer" in extras:
            vars(node)["data"] = self._shared_buffer(extras.pop("buffer"), node.data)
        vars(node).update(name=name, extras={**node.extras, **extras})

    def _field_of_tuple(
        self, value: Value, declared: Declared | None, token: int, depth: int = 1
    ) -> Value:
        self.tokens.charge(NODE_BYTES, token)  # tuples of tuples could double with every line
        if declared or not isinstance(value, tuple):
            return self._checked_tensor(value, declared, token)
        if depth == MAX_TUPLE_DEPTH:
            raise self.tokens.error(f"nesting is too deep: tuples hold {depth} levels", token)
        return tuple([self._field_of_tuple(item, None, token, depth + 1) for item in value])

    def _checked_tensor(self, value: Value, declared: Declared | None, token: int) -> Node:
        node = self.tensor(value, token, declared.type if declared else None)
        own = node.type.quantization
        if declared and not (
            node.type.fits(declared.type) and same_value(declared.type.quantization or own, own)
        ):
            message = f"type mismatch: the value is {node.type}, but is declared as {declared.type}"
            raise self.tokens.error(message, declared.token)
        return node

    def _shared_buffer(self, number: int, data: Blob) -> Blob:
        """Give constants with the same buffer number and equal bytes the same Blob."""
        entry = self.literals.table.get(str(number))
        if isinstance(entry, Blob) and entry.same_bytes(data):
            return entry
        return self.buffers.setdefault((number, bytes(data)), data)

    # Results

    def _annotated(self, value: Value, returns: Sequence[Declared] | None) -> Value:
        """Give a function's final call the dtypes that the function declares for its results."""
        last = self.tokens.peek() == "}" or (self.tokens.peek(), self.tokens.peek(1)) == (";", "}")
        if isinstance(value, Call) and returns and last and not value.declared:
            value.declared = [each._replace(shaped=False) for each in returns]
        return value

    def _outputs(
        self, first: Value | None, start: int, returns: Sequence[Declared] | None
    ) -> list[Output]:
        """Parse `value as "name" #[...], ...`. `first` is the first value, if already parsed."""
        tokens = self.tokens
        found: list[tuple[Value, int, dict[str, Any]]] = []
        more = first is not None or tokens.peek() not in ("}", ";")
        while more:
            token = start if first is not None else tokens.at
            value = self.expression() if first is None else first
            value, first = self.built(value if found else self._annotated(value, returns)), None
            fields = self._alias(value, token)
            if tokens.accept("as"):
                fields["name"] = self.literals.key()
            fields.update(self.literals.annotation())
            if isinstance(value, tuple):
                tokens.charge(NODE_BYTES * len(value), token)
                found += [(item, token, {}) for item in value]
            else:
                found.append((value, token, fields))
            more = tokens.accept(",")
        if returns is not None and len(returns) != len(found):
            message = f"type mismatch: {len(returns)} results are declared, {len(found)} given"
            raise tokens.error(message, start)
        outputs = []
        for index, (value, token, fields) in enumerate(found):
            declared = returns[index] if returns else None
            checked = None if fields.pop("unchecked", False) else declared
            node = self._checked_tensor(value, checked, token)
            name = fields.pop("name", default_output_name(node, index, len(found)))
            outputs.append(
                Output(node, name=name, type=_output_type(node, declared, checked), extras=fields)
            )
        return outputs

    def _alias(self, value: Value, token: int) -> dict[str, Any]:
        """After `%y = %x`, returning %y gives an output named y."""
        if self.tokens.at == token + 1 and isinstance(value, Node) and value in self.scope.labels:
            with self.tokens.visiting(token):
                label = take_label(self.tokens, "variable")
            if label != self.scope.labels[value] and name_in(label):
                return {"name": label}
        return {}

    # Branches

    def branches(self, condition: Value, token: int) -> Call:
        """Parse `{ ... } else { ... }` into two graphs. Both take every value that either reads."""
        tokens = self.tokens
        tokens.enter()
        parsers = [
            FunctionParser(
                self.literals,
                Scope(f"{self.scope.name}_{side}", self.scope),
                self.callee,
                self.buffers,
            )
            for side in ("then", "else")
        ]
        results = [parsers[0]._block(None)]
        tokens.expect("else")
        if tokens.peek() == "if":
            results.append(parsers[1]._outputs(parsers[1]._call(), token, None))
        else:
            results.append(parsers[1]._block(None))
        tokens.depth -= 1
        read = dict.fromkeys(outer for parser in parsers for outer in parser.scope.captured)
        passed = [outer for outer in read if not isinstance(outer, Const)]
        call = Call(op.If, token, condition, *passed)
        for key, parser, outputs in zip(op.If.subgraph_options, parsers, results, strict=True):
            scope = parser.scope
            graph = Graph(map(scope.capture, passed), outputs, name=scope.name, keep=scope.nodes)
            call.options[key] = lambda _, graph=graph: graph
        return call


def _output_type(node: Node, declared: Declared | None, checked: Declared | None) -> Type:
    if declared is None or not declared.shaped or declared.type == node.type:
        return node.type
    return node.type.with_shape(declared.type.shape) if checked else declared.type
