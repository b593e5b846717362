"""A module to text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from circleopt.errors import ShapeError
from circleopt.formats.flatbuffer import runtime_version
from circleopt.formats.text import VERSION, formatting, operators, storage
from circleopt.formats.text.formatting import ValueFormatter, identifier, quoted
from circleopt.formats.text.functions import default_output_name
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import Const, Input, Multiple, Node, Out, Output, Variable
from circleopt.rewriting.internal import graph_without_internal, without_internal
from circleopt.shape_infer import infer_untyped
from circleopt.targets.versions import required_version
from circleopt.types import Blob, DType

MAX_LABEL = 48  # characters; converters join dozens of names into one
_LINE_WIDTH = 100


class Printer:
    def __init__(self, subject: Module | Graph, elide: bool) -> None:
        if isinstance(subject, Module):
            subject.gather_graphs()
            subject = without_internal(subject)
        else:
            subject = graph_without_internal(subject)
        self.module = subject if isinstance(subject, Module) else None
        self.graphs = subject.graphs if isinstance(subject, Module) else reachable_graphs([subject])
        self.elide, self.formatter = elide, ValueFormatter(elide)
        for graph in reversed(self.graphs):
            with suppress(ShapeError):  # an ill-typed graph must print too, for debugging
                infer_untyped(graph)
        self.labels: dict[Graph, str] = {}
        taken = set()
        for index, graph in enumerate(self.graphs):
            named = graph.name and graph.name not in taken
            self.labels[graph] = f"@{identifier(graph.name) if named else index}"
            taken |= {graph.name, "main"}  # only the first graph may be labelled @main

    def pieces(self) -> Iterator[str]:
        if self.module:
            yield "".join(f"#[{setting}]\n" for setting in self.settings()) + "\n"
        for graph in self.graphs:
            yield "\n" * (graph is not self.graphs[0])
            yield from (f"{line}\n" for line in FunctionPrinter(self, graph).lines())
        for index, piece in enumerate(self.formatter.table()):
            yield piece if index else f"\n{piece}"

    def settings(self) -> Iterator[str]:
        module, value = self.module, self.formatter.value
        assert module is not None
        yield f'version = "{VERSION}"'
        if module.format != "circle":
            yield f"format = {value(module.format)}"
        if module.description is not None:
            yield f"description = {value(module.description)}"
        for key, graph, inputs, outputs in module.signatures:
            ports = (
                f"({self._ports(inputs, graph.inputs)}) -> ({self._ports(outputs, graph.outputs)})"
            )
            yield f"signature = {quoted(key)} {self.labels[graph]}{ports}"
        for name, data in module.metadata:
            yield f"metadata = {value({'name': name, 'data': data})}"
        if module.archive is not None:
            yield f"archive = {value(module.archive)}"
        if module.extras and not self.elide:
            yield f"storage = {value(module.extras)}"

    def _ports(self, ports: Mapping[str, Node], nodes: Sequence[Node]) -> str:
        names, places = Counter(node.name for node in nodes), {n: i for i, n in enumerate(nodes)}
        return self.formatter.fields(
            {
                key: n.name if n.name and names[n.name] == 1 else places[n]
                for key, n in ports.items()
            }
        )

    @cached_property
    def too_new(self) -> set[tuple[str, int]]:
        """The operators and versions that are newer than the module's min_runtime_version."""
        metadata = self.module.metadata if self.module else []
        entries = [entry for entry in metadata if entry.name == runtime_version.NAME]
        return {operator for entry in entries for operator in runtime_version.releases_after(entry)}

    @cached_property
    def blob_uses(self) -> Counter[Blob]:
        """How often each Blob is referred to. Tensors that share one share a buffer."""
        held: list[Any] = [self.module.metadata, self.module.extras] if self.module else []
        for graph in self.graphs:
            for node in graph.nodes:
                details = node.type.quantization and node.type.quantization.details
                held += filter(None, (vars(node).get("data"), node.extras, details))
        return Counter(part for part in storage.walk(held) if isinstance(part, Blob))


class FunctionPrinter:
    def __init__(self, printer: Printer, graph: Graph) -> None:
        self.printer, self.graph = printer, graph
        self.formatter, self.elide = printer.formatter, printer.elide
        self.order = graph.ordered()
        self.elements = {n: formatting.elements(n) for n in self.order if isinstance(n, Const)}
        self.unchecked = set() if self.elide else _ill_typed(graph, self.order)
        self.labels: dict[Node, str] = {}
        self.needs_name: set[Node] = set()
        names: set[str] = set()
        numbered = 0
        for node in (*graph.inputs, *self.order):
            if isinstance(node, Multiple | Output) or node in self.labels or self._is_inline(node):
                continue
            short = len(node.name) <= MAX_LABEL or isinstance(node, Input)
            if node.name and short and node.name not in names:
                self.labels[node] = f"%{identifier(node.name)}"
                names.add(node.name)
            else:
                self.labels[node], numbered = f"%{numbered}", numbered + 1
                self.needs_name |= {node} if node.name else set()

    def _is_inline(self, node: Node) -> bool:
        """Whether a constant is written where it is used, with no statement of its own."""
        if not isinstance(node, Const) or not node.uses:
            return False
        if self.elide:
            return len(node.uses) == 1 or self.elements[node] is not None
        return len(node.uses) == 1 and not node.name and not self._extras(node)

    def lines(self) -> Iterator[str]:
        yield self.header()
        for node in self.order:
            if not isinstance(node, Input | Output | Out) and (node.code or node in self.labels):
                yield f"  {self.statement(node)}"
        yield f"  {self.returns()}"
        yield "}"

    def header(self) -> str:
        graph, label = self.graph, self.printer.labels[self.graph]
        parameters, seen = [], set()
        for node in graph.inputs:
            parameters.append(self.labels[node] if node in seen else self._target(node, True))
            seen.add(node)
        parameters += [self.formatter.fields({k: v}) for k, v in graph.attributes.items()]
        results = ", ".join(map(self.formatter.type, graph.type.outputs))
        results = results if len(graph.outputs) == 1 else f"({results})"
        extras = {"name": graph.name} if graph.name and label[1:].isdigit() else {}
        ending = self.formatter.annotation(extras if self.elide else {**extras, **graph.extras})
        listed = ", ".join(parameters)
        if len(parameters) > 1 and len(label + listed + results) > _LINE_WIDTH - 12:
            listed = "\n" + "".join(f"  {parameter},\n" for parameter in parameters)
        return f"def {label}({listed}) -> {results}{ending} {{"

    def statement(self, node: Node) -> str:
        ending = self.formatter.annotation(self._extras(node))
        if isinstance(node, Const):
            return f"{self.labels[node]} = {self._constant(node)}{ending}"
        operands = list(node.operands)
        while operands and operands[-1] is None and not node.variadic:
            operands.pop()
        arguments = [self._operand(operand) for operand in operands]
        for key, value in node.options.items():
            implied = key == "result_count" and value == len(node.results) > 0
            default = node.option_defaults[key]
            if not implied and (value != default or repr(value) == "-0.0"):
                arguments.append(f"{key}={self._option(value)}")
        targets = ", ".join(self._target(result, result is not node) for result in node.results)
        call = f"{operators.name_of(type(node))}({', '.join(arguments)})"
        return f"{targets} = {call}{ending}" if targets else f"{call}{ending}"

    def returns(self) -> str:
        items = []
        outputs = self.graph.outputs
        for index, (node, declared) in enumerate(
            zip(outputs, self.graph.type.outputs, strict=True)
        ):
            text, extras = self._operand(node.x), {} if self.elide else dict(node.extras)
            shown = node.x.name if node.x in self.labels else ""
            usual = shown if self.elide else default_output_name(node.x, index, len(outputs))
            if node.name != usual and (node.name or not self.elide):
                text += f" as {quoted(node.name)}"
            agree = declared.fits(node.x.type) and declared.quantization == node.x.type.quantization
            if not agree and not self.elide:
                extras["unchecked"] = True
            items.append(text + self.formatter.annotation(extras))
        return f"return {', '.join(items)}".rstrip()

    def _target(self, node: Node, annotated: bool) -> str:
        untyped = node.type.dtype is DType.NONE and not isinstance(node, Input | Out)
        text = self.labels[node] + ("" if untyped else f": {self.formatter.type(node.type)}")
        return text + self.formatter.annotation(self._extras(node) if annotated else {})

    def _operand(self, node: Node | None) -> str:
        if isinstance(node, Const) and node not in self.labels:
            return self._constant(node)
        return "none" if node is None else self.labels[node]

    def _constant(self, node: Const) -> str:
        return self.formatter.constant(node, self.elements[node])

    def _option(self, value: Any) -> str:
        match value:
            case Graph():
                return self.printer.labels[value]
            case IntEnum():
                return value.name
            case float():
                return self.formatter.value(np.float32(value))
            case bytes() if len(value) > formatting.MAX_INLINE_BYTES:
                return self.formatter.value(Blob(value))
            case tuple():
                return f"[{', '.join(map(self._option, value))}]"
        return self.formatter.value(value)

    def _extras(self, node: Node) -> dict[str, Any]:
        """The node's annotation: its extras, less those that the writer would derive anyway."""
        extras = {"name": node.name} if node in self.needs_name else {}
        if self.elide:
            return {key: _shortened(name) for key, name in extras.items()}
        stored = dict(node.extras)
        if isinstance(node, Variable):
            stored.pop("is_variable", None)
        if "version" in stored and self._version_is_implied(node):
            del stored["version"]
        uses = self.printer.blob_uses
        if isinstance(node, Const) and self.elements[node] and uses[node.data] > 1:
            stored["buffer"] = self.formatter.number(node.data)
        if node in self.unchecked:
            stored["unchecked"] = True
        return {**extras, **stored}

    def _version_is_implied(self, node: Node) -> bool:
        """Whether to omit the version, which also marks a loaded operator whose gaps must stay."""
        gaps = None in node.operands or any(result.type.shape is None for result in node.results)
        if gaps or "slots" in self.graph.extras or node in self.unchecked:
            return False
        version = required_version(node)
        return (
            node.extras["version"] == version and (node.code, version) not in self.printer.too_new
        )


def _shortened(name: str) -> str:
    return name if len(name) <= 2 * MAX_LABEL else f"{name[:MAX_LABEL]}...{name[-MAX_LABEL // 2 :]}"


def _ill_typed(graph: Graph, order: list[Node]) -> set[Node]:
    """The nodes whose types the parser would refuse, found by running its checks on a copy."""
    copy = graph.copy()
    clones = [node for node in copy.ordered() if not isinstance(node, Input)]
    for clone in clones:
        clone.content = None
    found = set()
    for node, clone in zip((n for n in order if not isinstance(n, Input)), clones, strict=True):
        if isinstance(node, Const | Output | Out):
            continue
        try:
            if isinstance(clone, Multiple) and len(clone.results) != clone.result_count:
                raise ShapeError("it has another number of results than its options say")
            operators.infer_results(clone, [True] * len(clone.results))
        except ShapeError:
            found.add(node)
    return found
