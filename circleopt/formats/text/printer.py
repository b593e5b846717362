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
from circleopt.formats.flatbuffer import releases
from circleopt.formats.text import VERSION, operators, spelling, storage
from circleopt.formats.text.functions import default_output_name
from circleopt.formats.text.spelling import Speller, quoted, word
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
        self.elide, self.speller = elide, Speller(elide)
        for graph in reversed(self.graphs):
            with suppress(ShapeError):  # a faulty graph is one that people need to look at
                infer_untyped(graph)
        self.labels: dict[Graph, str] = {}
        taken = set()
        for index, graph in enumerate(self.graphs):
            named = graph.name and graph.name not in taken
            self.labels[graph] = f"@{word(graph.name) if named else index}"
            taken |= {graph.name, "main"}  # only the first may be called so

    def pieces(self) -> Iterator[str]:
        if self.module:
            yield "".join(f"#[{setting}]\n" for setting in self.settings()) + "\n"
        for graph in self.graphs:
            yield "\n" * (graph is not self.graphs[0])
            yield from (f"{line}\n" for line in FunctionPrinter(self, graph).lines())
        for index, piece in enumerate(self.speller.table()):
            yield piece if index else f"\n{piece}"

    def settings(self) -> Iterator[str]:
        module, value = self.module, self.speller.value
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
        return self.speller.fields(
            {
                key: n.name if n.name and names[n.name] == 1 else places[n]
                for key, n in ports.items()
            }
        )

    @cached_property
    def too_new(self) -> set[tuple[str, int]]:
        """The operators and versions for which a writer raises min_runtime_version, if new."""
        entries = (
            [e for e in self.module.metadata if e.name == releases.NAME] if self.module else []
        )
        return {operator for entry in entries for operator in releases.releases_after(entry)}

    @cached_property
    def holders(self) -> Counter[Blob]:
        """How often each Blob is referred to. Tensors that share one share a buffer."""
        held: list[Any] = [self.module.metadata, self.module.extras] if self.module else []
        for graph in self.graphs:
            for node in graph.nodes:
                details = node.type.quantization and node.type.quantization.details
                held += filter(None, (vars(node).get("data"), node.extras, details))
        return Counter(part for part in storage.parts(held) if isinstance(part, Blob))


class FunctionPrinter:
    def __init__(self, printer: Printer, graph: Graph) -> None:
        self.printer, self.graph = printer, graph
        self.speller, self.elide = printer.speller, printer.elide
        self.order = graph.ordered()
        self.elements = {n: spelling.elements(n) for n in self.order if isinstance(n, Const)}
        self.unchecked = set() if self.elide else _contradicted(graph, self.order)
        self.labels: dict[Node, str] = {}
        self.named_apart: set[Node] = set()
        names: set[str] = set()
        numbered = 0
        for node in (*graph.inputs, *self.order):
            if isinstance(node, Multiple | Output) or node in self.labels or self._is_inline(node):
                continue
            short = len(node.name) <= MAX_LABEL or isinstance(node, Input)
            if node.name and short and node.name not in names:
                self.labels[node] = f"%{word(node.name)}"
                names.add(node.name)
            else:
                self.labels[node], numbered = f"%{numbered}", numbered + 1
                self.named_apart |= {node} if node.name else set()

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
        parameters += [self.speller.fields({k: v}) for k, v in graph.attributes.items()]
        results = ", ".join(map(self.speller.type, graph.type.outputs))
        results = results if len(graph.outputs) == 1 else f"({results})"
        extras = {"name": graph.name} if graph.name and label[1:].isdigit() else {}
        ending = self.speller.annotation(extras if self.elide else {**extras, **graph.extras})
        listed = ", ".join(parameters)
        if len(parameters) > 1 and len(label + listed + results) > _LINE_WIDTH - 12:
            listed = "\n" + "".join(f"  {parameter},\n" for parameter in parameters)
        return f"def {label}({listed}) -> {results}{ending} {{"

    def statement(self, node: Node) -> str:
        ending = self.speller.annotation(self._extras(node))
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
            items.append(text + self.speller.annotation(extras))
        return f"return {', '.join(items)}".rstrip()

    def _target(self, node: Node, annotated: bool) -> str:
        untyped = node.type.dtype is DType.NONE and not isinstance(node, Input | Out)
        text = self.labels[node] + ("" if untyped else f": {self.speller.type(node.type)}")
        return text + self.speller.annotation(self._extras(node) if annotated else {})

    def _operand(self, node: Node | None) -> str:
        if isinstance(node, Const) and node not in self.labels:
            return self._constant(node)
        return "none" if node is None else self.labels[node]

    def _constant(self, node: Const) -> str:
        return self.speller.constant(node, self.elements[node])

    def _option(self, value: Any) -> str:
        match value:
            case Graph():
                return self.printer.labels[value]
            case IntEnum():
                return value.name
            case float():
                return self.speller.value(np.float32(value))
            case bytes() if len(value) > spelling.MAX_INLINE_BYTES:
                return self.speller.value(Blob(value))
            case tuple():
                return f"[{', '.join(map(self._option, value))}]"
        return self.speller.value(value)

    def _extras(self, node: Node) -> dict[str, Any]:
        """What the statement does not say, less what a writer would work out by itself."""
        extras = {"name": node.name} if node in self.named_apart else {}
        if self.elide:
            return {key: _shortened(name) for key, name in extras.items()}
        stored = dict(node.extras)
        if isinstance(node, Variable):
            stored.pop("is_variable", None)
        if "version" in stored and self._version_goes_unsaid(node):
            del stored["version"]
        if isinstance(node, Const) and self.elements[node] and self.printer.holders[node.data] > 1:
            stored["buffer"] = self.speller.number(node.data)
        if node in self.unchecked:
            stored["unchecked"] = True
        return {**extras, **stored}

    def _version_goes_unsaid(self, node: Node) -> bool:
        """A version also marks an operator as read from a file, so that its gaps are left open."""
        gaps = None in node.operands or any(result.type.shape is None for result in node.results)
        if gaps or "slots" in self.graph.extras or node in self.unchecked:
            return False
        version = required_version(node)
        return (
            node.extras["version"] == version and (node.code, version) not in self.printer.too_new
        )


def _shortened(name: str) -> str:
    return name if len(name) <= 2 * MAX_LABEL else f"{name[:MAX_LABEL]}...{name[-MAX_LABEL // 2 :]}"


def _contradicted(graph: Graph, order: list[Node]) -> set[Node]:
    """The nodes whose types the parser would refuse, found as it would, on a copy."""
    copy = graph.copy()
    twins = [node for node in copy.ordered() if not isinstance(node, Input)]
    for twin in twins:
        twin.content = None
    found = set()
    for node, twin in zip((n for n in order if not isinstance(n, Input)), twins, strict=True):
        if isinstance(node, Const | Output | Out):
            continue
        try:
            if isinstance(twin, Multiple) and len(twin.results) != twin.result_count:
                raise ShapeError("it has another number of results than its options say")
            operators.settle(twin, [True] * len(twin.results))
        except ShapeError:
            found.add(node)
    return found
