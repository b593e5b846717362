"""Reading expressions: infix, calls with their options, tuples and projections."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from circleopt import nodes as op
from circleopt.errors import suggestion
from circleopt.formats.text import numbers, operators, storage
from circleopt.formats.text.calls import Builder, Call, Callee, Literal, Value
from circleopt.formats.text.literals import DTYPES, ENUMS, Literals
from circleopt.formats.text.scope import Label, Scope, text_of
from circleopt.formats.text.tokens import Tokens
from circleopt.nodes import Const, Node, Out
from circleopt.types import Blob, DType, Type

_INFIX: dict[str, tuple[int, type[Node]]] = {
    "==": (1, op.Equal), "!=": (1, op.NotEqual),
    "<": (2, op.Less), ">": (2, op.Greater), "<=": (2, op.LessEqual), ">=": (2, op.GreaterEqual),
    "+": (3, op.Add), "-": (3, op.Sub),
    "*": (4, op.Mul), "/": (4, op.Div),
}  # fmt: skip
_OPTION_KINDS: dict[str, Any] = {
    "int": storage.is_i64, "float": (storage.is_i64, float), "bool": bool, "str": str,
    "bytes": (bytes, Blob), "Blob": Blob, "DType": DType,
}  # fmt: skip


def take_label(tokens: Tokens, kind: str) -> Label:
    text = tokens.take(kind, "a name such as " + ("%x" if kind == "variable" else "@main"))
    return (text[1:],) if text[1:].isdigit() else tokens.unquoted(tokens.at - 1)


class Expressions(Builder):
    def __init__(
        self, literals: Literals, scope: Scope, callee: Callable[[Label, int], Callee]
    ) -> None:
        super().__init__(literals, scope)
        self.callee = callee
        self.statement_depth = self.tokens.depth
        self._suffixed: dict[Node, Literal] = {}  # constants with a dtype suffix, as in `3i64`

    def branches(self, condition: Value, token: int) -> Call:
        raise NotImplementedError

    def expression(self) -> Value:
        tokens, value = self.tokens, self._unary()
        pending: list[tuple[int, Call]] = []
        while True:
            precedence, cls = _INFIX.get(tokens.peek(), (0, Node))
            # Outside brackets, a line that starts with a minus is a statement of its own.
            if cls is op.Sub and tokens.depth == self.statement_depth and tokens.starts_line():
                precedence = 0
            while pending and pending[-1][0] >= precedence:
                call = pending.pop()[1]
                call.operands.append(self.built(value))
                value = call
            if not precedence:
                return value
            pending.append((precedence, Call(cls, tokens.at, self.built(value))))
            tokens.at += 1
            value = self._unary()

    def _unary(self) -> Value:
        tokens, start = self.tokens, self.tokens.at
        minuses = self.literals.signs()
        if found := self.literals.number():
            literal = Literal(numbers.negated(found[0]) if minuses % 2 else found[0], start)
            return self._with_dtype(literal, found[1])
        value = self._primary()
        while tokens.kind == "field":
            value = self._field(self.built(value))
        for _ in range(minuses):
            value = Call(op.Neg, start, self.built(value))
        return value

    def _with_dtype(self, literal: Literal, dtype: DType | None) -> Value:
        if dtype is None:
            return literal
        self._suffixed[constant := self.constant(literal, Type(dtype))] = literal
        return constant

    def _field(self, value: Value) -> Value:
        tokens = self.tokens
        fields = (value,) if isinstance(value, Out) and len(value.op.results) == 1 else value
        if not isinstance(fields, tuple):
            raise tokens.error("type mismatch: this is not a tuple, so it has no fields")
        if len(tokens.peek()) > 10 or (index := int(tokens.peek()[1:])) >= len(fields):
            raise tokens.error(f"this tuple has only {len(fields)} fields, counted from 0")
        tokens.at += 1
        return fields[index]

    def _primary(self) -> Value:
        tokens, start = self.tokens, self.tokens.at
        kind, text = tokens.kind, tokens.peek()
        if kind == "variable":
            label = take_label(tokens, kind)
            if (value := self.scope.find(label)) is None:
                hint = suggestion(f"%{text_of(label)}", [f"%{n}" for n in self.scope.visible()])
                raise tokens.error(f"{text} is not in scope{hint}", start)
            if type(value) is tuple and self.scope.parent:
                tokens.charge(storage.estimated_bytes(value), start)
            return value  # type: ignore[no-any-return]
        if kind == "function":
            label = take_label(tokens, kind)
            call = Call(op.StablehloComposite, start)
            call.options["decomposition_subgraph"] = self.callee(label, start)
            call.options["composite_name"] = text_of(label)
            call.options["composite_attributes"] = self.literals.flexbuffer({}, start)
            self._arguments(call)
            return call
        if kind == "string":
            return Literal(self.literals.value(), start)
        if text in ("(", "["):
            return self._bracketed()
        if text == "meta":
            if not isinstance(entry := self.literals.meta(), Const):
                raise tokens.error(
                    "this entry needs a type before it, as in `f32[2] meta[0]`", start
                )
            return Const(entry.data, type=entry.type)
        if kind != "word":
            raise tokens.expected("an expression")
        if tokens.peek(1) == "(":
            return self._call()
        if text in DTYPES or tokens.peek(1) in ("[", "{"):
            return self.literals.constant()
        raise tokens.error(f"expected an expression; a variable is written %{text}")

    def _bracketed(self) -> Value:
        tokens, start = self.tokens, self.tokens.at
        closing = ")" if tokens.peek() == "(" else "]"
        tokens.at += 1
        items: list[Value] = []
        for _ in tokens.items(closing):
            value = self.expression()
            alone = closing == ")" and not items and tokens.peek() == ")"
            items.append(value if alone else self.built(value))
        if closing == ")" and len(items) == 1 and tokens.peek(-2) != ",":
            return items[0]
        return self._list(items, start) if closing == "]" else tuple(items)

    def _list(self, items: list[Value], token: int) -> Value:
        """`[...]` is one constant if all items are literals, and otherwise a tuple."""
        values, dtypes = [], set()
        for item in items:
            if isinstance(item, Const) and item in self._suffixed and item not in self.scope.labels:
                dtypes.add(item.type.dtype)
                item = self._suffixed[item]
            if not isinstance(item, Literal):
                return tuple(items)
            values.append(item.value)
        if len(dtypes) > 1:
            raise self.tokens.error(
                f"type mismatch: {' and '.join(sorted(dtypes))} in a list", token
            )
        return self._with_dtype(Literal(values, token), next(iter(dtypes), None))

    def _call(self) -> Call:
        tokens, start = self.tokens, self.tokens.at
        name = tokens.take("word", "an operator")
        if (cls := operators.find(name)) is None:
            hint = suggestion(name.lower(), operators.NAMES)
            raise tokens.error(f"unknown operator {name!r}{hint}", start)
        call = self._arguments(Call(cls, start))
        match call.operands:
            case [condition] if cls is op.If and not call.options and condition is not None:
                return self.branches(condition, start)
        return call

    def _arguments(self, call: Call) -> Call:
        tokens, cls = self.tokens, call.cls
        given: set[str] = set()
        tokens.expect("(")
        for _ in tokens.items(")"):
            if tokens.kind != "word" or tokens.peek(1) != "=":
                if given:
                    raise tokens.error("operands come before keywords")
                call.operands.append(self._operand())
                continue
            key = tokens.peek()
            index = cls.operand_names.index(key) if key in cls.operand_names else None
            if index is None and key not in cls.option_defaults and key != "type":
                known = [*cls.option_defaults, *cls.operand_names]
                hint = suggestion(key, known) or f"; it has {', '.join(known) or 'none'}"
                raise tokens.error(f"{operators.name_of(cls)} has no option {key!r}{hint}")
            if key in given or (index is not None and any(call.operands[index : index + 1])):
                raise tokens.error(f"{key} is given twice")
            given.add(key)
            tokens.at += 2
            if index is not None:
                call.operands += [None] * (index + 1 - len(call.operands))
                call.operands[index] = self._operand()
            elif key == "type":
                call.declared = [self.literals.type()]
            else:
                call.options[key] = self._option(key, operators.kind_of(cls, key))
        return call

    def _operand(self) -> Value | None:
        if self.tokens.accept("none") or self.tokens.accept("None"):
            return None
        return self.built(self.expression())

    def _option(self, key: str, declaration: str) -> Any:
        """Parse an option's value, which must fit its `declaration` in the node class."""
        tokens, start = self.tokens, self.tokens.at
        kind = declaration.removesuffix(" | None")
        item = kind.removeprefix("Sequence[").removesuffix("]")
        if kind in ENUMS:
            if tokens.peek(1) == ".":
                tokens.at += 2
            return self.literals.member(ENUMS[kind])
        if kind == "Graph":
            return self.callee(take_label(tokens, "function"), start)
        if item == "Graph":
            tokens.expect("[")
            return tuple([self._option(key, item) for _ in tokens.items("]")])
        value = self.literals.value()
        if value is None and kind != declaration:
            return None
        if kind == "bytes" and isinstance(value, dict):
            return self.literals.flexbuffer(value, start)
        if not storage.conforms(
            value, _OPTION_KINDS[item] if item == kind else [_OPTION_KINDS[item]]
        ):
            wanted = item if item == kind else f"a list of {item}"
            raise tokens.error(f"type mismatch: {key} takes {wanted}, not {value!r:.40}", start)
        if item == "float":
            floats = self.literals.array([value] if item == kind else value, DType.FLOAT32, start)
            return floats.item() if item == kind else tuple(floats.tolist())
        if kind == "bytes" and isinstance(value, Blob):
            tokens.charge(value.size, start)
            return bytes(value)
        return int(value) if kind == "int" else value
