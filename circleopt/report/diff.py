"""What changed between two models, op by op."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from circleopt.errors import printable
from circleopt.formats.text.operators import name_of
from circleopt.formats.text.printer import FunctionPrinter, Printer
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Input, Node, Out, Output
from circleopt.report.matching import match_nodes
from circleopt.validate.equality import differences, same_value


class Diff(NamedTuple):
    """`str()` gives the report. The counts are of operators."""

    lines: tuple[str, ...]
    """Each starts with `- ` if it is from the first model, `+ ` if from the second, or a space."""
    removed: int
    added: int
    changed: int
    unchanged: int

    def __bool__(self) -> bool:
        return bool(self.lines)

    def __str__(self) -> str:
        if not self.lines:
            return "no differences"
        counts = ", ".join(f"{getattr(self, name)} {name}" for name in self._fields[1:])
        return "\n".join([*self.lines, "", f"operators: {counts}"])


def diff(a: Module, b: Module) -> Diff:
    """Compare two models. Only the names of inputs and outputs count, and no storage details."""
    left, right = Printer(a, elide=True), Printer(b, elide=True)
    callees = _match_graphs(a, b)
    tally: Counter[str] = Counter()
    sections = [list(_settings(left, right))]
    for graph in a.graphs:
        before = FunctionPrinter(left, graph)
        if graph in callees:
            comparison = _Comparison(before, FunctionPrinter(right, callees[graph]), callees, tally)
            sections.append(comparison.lines())
        else:
            sections.append([f"- {line}" for line in before.lines()])
            tally["removed"] += len(graph.operators())
    matches = set(callees.values())
    for graph in b.graphs:
        if graph not in matches:
            sections.append([f"+ {line}" for line in FunctionPrinter(right, graph).lines()])
            tally["added"] += len(graph.operators())
    sections.append(list(_histogram(a, b)))
    lines = [line for section in sections if section for line in ("", *section)]
    return Diff(tuple(lines[1:]), *(tally[name] for name in Diff._fields[1:]))


def _match_graphs(a: Module, b: Module) -> dict[Graph, Graph]:
    """Pair the main graphs, then graphs of the same name, then the rest in order."""
    matches = {a.main: b.main}
    named: dict[str, deque[Graph]] = defaultdict(deque)
    for graph in b.graphs[1:]:
        named[graph.name].append(graph)
    matches.update((g, named[g.name].popleft()) for g in a.graphs[1:] if named[g.name])
    taken = set(matches.values())
    rest = [g for g in a.graphs if g not in matches], [g for g in b.graphs if g not in taken]
    return {**matches, **dict(zip(*rest, strict=False))}


def _settings(left: Printer, right: Printer) -> Iterator[str]:
    before, after = (dict.fromkeys(side.settings()) for side in (left, right))
    yield from (f"- #[{setting}]" for setting in before if setting not in after)
    yield from (f"+ #[{setting}]" for setting in after if setting not in before)
    assert left.module and right.module
    old, new = (
        {**{f"metadata {name}": data for name, data in m.metadata}, "the archive": m.archive}
        for m in (left.module, right.module)
    )
    for name, data in old.items():
        if data and new.get(name) and not same_value(data, new[name]):
            yield f"  // {printable(name)}: the content differs"


def _histogram(a: Module, b: Module) -> Iterator[str]:
    before, after = (
        Counter(name_of(type(n)) for graph in m.graphs for n in graph.nodes if n.code)
        for m in (a, b)
    )
    names = sorted(name for name in before | after if before[name] != after[name])
    for name in names:
        yield f"  {name:<{max(map(len, names))}}  {before[name]:>4} -> {after[name]}"


class _Comparison:
    """Two functions, merged in the order of the second."""

    def __init__(
        self,
        before: FunctionPrinter,
        after: FunctionPrinter,
        callees: dict[Graph, Graph],
        tally: Counter[str],
    ) -> None:
        self.before, self.after, self.callees, self.tally = before, after, callees, tally
        for side in (before, after):
            side.needs_name.clear()  # names are not compared, and long ones would add noise
        self.matches = match_nodes(before.graph, after.graph)

    def lines(self) -> list[str]:
        a, b = self.before.graph, self.after.graph
        body, unchanged = [], 0
        for change in self._changes():
            if change and unchanged:
                body.append(f"    ... {unchanged} unchanged")
            body += change
            unchanged = 0 if change else unchanged + 1
        if body and unchanged:
            body.append(f"    ... {unchanged} unchanged")
        if _names(a.outputs) != _names(b.outputs) or not all(
            map(self._same_operand, (n.x for n in a.outputs), (n.x for n in b.outputs))
        ):
            body += [f"-   {self.before.returns()}", f"+   {self.after.returns()}"]
        old, new = ((g.type, _names(g.inputs), g.attributes) for g in (a, b))
        if not same_value(old, new):
            return [
                *_marked("-", self.before.header()),
                *_marked("+", self.after.header()),
                *body,
                "  }",
            ]
        return [*_marked(" ", self.after.header()), *body, "  }"] if body else []

    def _changes(self) -> Iterator[list[str]]:
        """The lines for each statement; none for one that stayed."""
        origins = {new: old for old, new in self.matches.items()}
        # What was removed is shown before the next statement that has a match.
        removed: dict[Node | None, list[Node]] = {}
        run: list[Node] = []
        for node in _statements(self.before):
            if node in self.matches:
                removed[node], run = run, []
            else:
                run.append(node)
        removed[None] = run
        added: list[Node] = []
        for new in (*_statements(self.after), None):
            old = origins.get(new) if new else None
            if new and not old:
                added.append(new)
                continue
            yield from (self._line("removed", "-", self.before, node) for node in removed[old])
            yield from (self._line("added", "+", self.after, node) for node in added)
            added = []
            if old and new:
                yield self._change(old, new)

    def _line(self, what: str, mark: str, side: FunctionPrinter, node: Node) -> list[str]:
        self.tally[what] += bool(node.code)
        return [f"{mark}   {side.statement(node)}"]

    def _change(self, old: Node, new: Node) -> list[str]:
        operands = list(zip(old.operands, new.operands, strict=False))
        own = list(differences(old, new))
        calls_same = [self.callees.get(graph) for graph in old.subgraphs] == new.subgraphs
        if not own and calls_same and all(self._same_operand(x, y) for x, y in operands):
            self.tally["unchanged"] += bool(new.code)
            return []
        self.tally["changed"] += bool(new.code)
        names = new.operand_names
        notes = [
            f"{names[min(index, len(names) - 1)]}: {difference}"
            for index, (x, y) in enumerate(operands)
            if isinstance(x, Const) and isinstance(y, Const) and not self.after.elements[y]
            for difference in differences(x, y)
            if str(x.type) == str(y.type)
        ]
        was, now = self.before.statement(old), self.after.statement(new)
        if not notes and was == now:
            notes = own or ["it reads another value of the same name"]
        return [f"-   {was}", f"+   {now}" + f"  // {printable('; '.join(notes))}" * bool(notes)]

    def _same_operand(self, x: Node | None, y: Node | None) -> bool:
        if isinstance(x, Const) and isinstance(y, Const):
            return not any(differences(x, y))
        return x is y if x is None or y is None else self.matches.get(x) is y


def _statements(function: FunctionPrinter) -> list[Node]:
    return [node for node in function.order if not isinstance(node, Const | Input | Out | Output)]


def _names(ports: tuple[Node, ...]) -> list[str]:
    return [node.name for node in ports]


def _marked(mark: str, text: str) -> list[str]:
    return [f"{mark} {line}" for line in text.splitlines()]
