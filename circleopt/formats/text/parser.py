"""Parsing a whole text: its header, its functions and its meta table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from circleopt.errors import suggestion
from circleopt.formats.text import VERSION, storage
from circleopt.formats.text.calls import Callee
from circleopt.formats.text.expressions import take_label
from circleopt.formats.text.functions import FunctionParser
from circleopt.formats.text.literals import Literals
from circleopt.formats.text.scope import Label, Scope, name_in, text_of
from circleopt.formats.text.tokens import Tokens
from circleopt.graph import Graph
from circleopt.module import Format, Metadata, Module, Signature
from circleopt.types import Blob, Type

_DATA = (Blob, bytes)
_HEADER: dict[str, Any] = {
    "version": (str, int),
    "format": lambda value: value in get_args(Format),
    "description": str,
    "metadata": {"name": str, "data": _DATA},
    "archive": Blob,
    "storage": dict,
    "signature": None,
}


class _Definition(NamedTuple):
    start: int  # the token after the name
    end: int
    is_generic: bool  # a parameter has no type, and takes its first caller's


def parse_module(
    text: str, origin: str, module: Module | None, constants: Mapping[str, Any]
) -> Module:
    return _Parser(Tokens(text, origin), module, constants).module()


class _Parser:
    def __init__(self, tokens: Tokens, base: Module | None, constants: Mapping[str, Any]) -> None:
        self.tokens, self.base, self.literals = tokens, base, Literals(tokens, constants)
        self.graphs: dict[Label, Graph] = {g.name: g for g in base.graphs[::-1]} if base else {}
        self.definitions: dict[Label, _Definition] = {}
        self.buffers: dict[tuple[int, bytes], Blob] = {}

    def module(self) -> Module:
        tokens = self.tokens
        if tokens.texts[:3] == ["#[", "version", "="]:
            self._check_version(3)
        if tokens.lexical_error:
            raise tokens.lexical_error
        header_end = self._scan_top_level()
        for label in self._callees_first():
            if not self.definitions[label].is_generic:
                self._graph(label, ())
        own = [self._graph(label, ()) for label in self.definitions]
        tokens.at = 0
        fields, extras = self._header()
        if tokens.at != header_end:
            raise tokens.expected("'def'")
        if not own and self.base is None:
            raise tokens.expected("a function, such as `def @main(%x: f32[2]) { relu(%x) }`")
        # Nothing can fail from here on, so a module that is extended is never left half done.
        graphs = [*(self.base.graphs if self.base else ()), *own]
        if "main" in self.definitions:
            graphs.insert(0, graphs.pop(graphs.index(self.graphs["main"])))
        module = self.base or Module(graphs)
        module.graphs = graphs
        module.signatures += fields.pop("signature")
        module.metadata += fields.pop("metadata")
        vars(module).update(fields)
        module.extras.update(extras)
        module.gather_graphs()
        return module

    def _check_version(self, token: int) -> None:
        if (found := self.tokens.texts[token].strip('"')) != str(VERSION):
            advice = "; upgrade circleopt" if found[:1].isdigit() and found[0] != "0" else ""
            message = f"this text has version {found[:20]!r}, and we read version {VERSION}{advice}"
            raise self.tokens.error(message, token)

    def _scan_top_level(self) -> int:
        """Parse the meta table and locate the functions. Returns the token after the header."""
        tokens, texts = self.tokens, self.tokens.texts
        starts = [
            index
            for index, text in enumerate(texts)
            if (text == "def" and tokens.kinds[index + 1] == "function")
            or (text == "meta" and texts[index + 1] == "[" and texts[index + 4] == "=")
        ]
        starts.append(tokens.kinds.index("end"))
        # Parse base64 entries first, since other entries may refer to them.
        data = {start for start in starts if tokens.kinds[start + 5] == "base64"}
        for start, end in sorted(pairwise(starts), key=lambda span: span[0] not in data):
            tokens.at = start
            if not tokens.accept("def"):
                self.literals.table_entry()
                self._finish(end)
                continue
            label = take_label(tokens, "function")
            if label in self.definitions or label in self.graphs:
                raise tokens.error(f"function {texts[start + 1]} is defined twice", start + 1)
            self.definitions[label] = _Definition(tokens.at, end, self._is_generic(tokens.at, end))
        return starts[0]

    def _is_generic(self, start: int, end: int) -> bool:
        depth, typed = 0, set()
        for index in range(start, end):
            text = self.tokens.texts[index]
            if not (depth := depth + (text == "(") - (text == ")")):
                break
            if text[0] == "%" and self.tokens.texts[index + 1] == ":":
                typed.add(text)
            elif text[0] == "%" and text not in typed:
                return True
        return False

    def _finish(self, end: int) -> None:
        while self.tokens.accept(";"):
            pass
        if self.tokens.at != end:
            raise self.tokens.expected("'def' or an entry of the meta table")

    def _callees_first(self) -> list[Label]:
        """Order functions so that calls can be typed. Iterative, as call chains may be long."""
        order: dict[Label, None] = {}
        entered: set[Label] = set()
        stack = list(self.definitions)[::-1]
        while stack:
            if (label := stack[-1]) in entered:
                order[stack.pop()] = None
                continue
            entered.add(label)
            for index in range(*self.definitions[label][:2]):
                if self.tokens.kinds[index] == "function":
                    self.tokens.at = index
                    callee = take_label(self.tokens, "function")
                    if callee in entered and callee not in order:
                        raise self.tokens.error("a function cannot call itself; use while", index)
                    if callee in self.definitions and callee not in order:
                        stack.append(callee)
        return list(order)

    def _callee(self, label: Label, token: int) -> Callee:
        if label not in self.graphs and label not in self.definitions:
            known = [f"@{text_of(name)}" for name in (*self.definitions, *self.graphs)]
            hint = suggestion(f"@{text_of(label)}", known)
            raise self.tokens.error(f"there is no function @{text_of(label)}{hint}", token)
        return partial(self._graph, label)

    def _graph(self, label: Label, argument_types: Sequence[Type]) -> Graph:
        if label not in self.graphs:
            start, end, _ = self.definitions[label]
            with self.tokens.visiting(start):
                self.tokens.enter()
                scope = Scope(name_in(label))
                parser = FunctionParser(self.literals, scope, self._callee, self.buffers)
                self.graphs[label] = parser.function(argument_types)
                self._finish(end)
                self.tokens.depth -= 1
        return self.graphs[label]

    def _header(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The module's fields, and its extras."""
        tokens = self.tokens
        fields: dict[str, Any] = {"signature": [], "metadata": []}
        while tokens.accept("#["):
            for _ in tokens.items("]"):
                start = tokens.at
                if (key := self.literals.key()) not in _HEADER:
                    raise tokens.error(f"unknown setting {key!r}{suggestion(key, _HEADER)}", start)
                tokens.expect("=")
                if key == "signature":
                    fields[key].append(self._signature())
                    continue
                if key == "version":
                    self._check_version(tokens.at)
                value = self.literals.checked({key: self.literals.value()}, _HEADER, start)[key]
                if key == "metadata":
                    data = value["data"] if isinstance(value["data"], Blob) else Blob(value["data"])
                    fields[key].append(Metadata(value["name"], data))
                elif key == "storage":
                    fields[key] = self.literals.checked(value, storage.MODULE, start)
                else:
                    fields[key] = value
        fields.pop("version", None)
        return fields, fields.pop("storage", {})

    def _signature(self) -> Signature:
        """`"key" @function(name = input, ...) -> (name = output, ...)`."""
        tokens, key = self.tokens, self.literals.key()
        start = tokens.at
        graph = self._callee(take_label(tokens, "function"), start)(())
        inputs = self._ports(graph.inputs)
        tokens.expect("->")
        return Signature(key, graph, inputs, self._ports(graph.outputs))

    def _ports(self, nodes: Sequence[Any]) -> dict[str, Any]:
        """Parse one side of a signature, where each tensor is given by name or by position."""
        start = self.tokens.at
        self.tokens.expect("(")
        self.tokens.charge(64 * len(nodes), start)
        known: dict[Any, Any] = {**dict(enumerate(nodes)), **{n.name: n for n in nodes[::-1]}}
        ports = self.literals.record(")")
        for port in ports.values():
            if type(port) not in (str, int) or port not in known:
                hint = suggestion(str(port), [node.name for node in nodes])
                raise self.tokens.error(f"the function has no {port!r:.80} here{hint}", start)
        return {name: known[port] for name, port in ports.items()}
