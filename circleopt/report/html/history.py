"""What becomes of each operator in a run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Literal, NamedTuple, TypeAlias

from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node, Transpose, View
from circleopt.rewriting.runner import Pass, PhaseListener
from circleopt.shape_infer import infer_untyped

Outcome: TypeAlias = Literal["kept", "fused", "removed"]


class Fate(NamedTuple):
    outcome: Outcome
    by: str | None = None
    """The pass that fused or removed the operator."""
    replacement: Node | None = None
    """The operator that does its work now."""


class History(PhaseListener):
    """Make one before a module is optimized, and give it to `optimize` among the `listeners`."""

    def __init__(self, module: Module) -> None:
        module.gather_graphs()
        for graph in reversed(module.graphs):
            infer_untyped(graph)
        self.before, self.after = module.copy(), module
        self._originals = dict(zip(_operators(self.before), _operators(module), strict=True))
        self._alive = set(self._originals.values())
        self._ends: dict[Node, Fate] = {}  # of every erased operator, temporary ones too
        self.passes: dict[str, Pass] = {}
        self._journal: list[Node] = []
        self._listening = ExitStack()

    def begin_pass(self, current: Pass, graph: Graph) -> None:
        self._journal = self._listening.enter_context(graph.journal())

    def end_pass(self, current: Pass, graph: Graph, changed: bool) -> None:
        self._listening.close()

    def changed(self, current: Pass, node: Node | None) -> None:
        self.passes[current.name] = current
        touched = [each for each in dict.fromkeys(self._journal) if each.code]
        self._journal.clear()
        gone = [each for each in touched if each.graph is None and each in self._alive]
        made = [each for each in touched if each.graph is not None and each not in self._alive]
        self._alive.difference_update(gone)
        self._alive.update(made)
        # Within one rewrite, pair operators by code; after a whole-graph pass, by position too.
        replacements = _paired(gone, made, lambda n: (n.code, None if node else n.position))
        fusing = [each for each in made if not isinstance(each, Transpose | View)]
        at = {each.position: each for each in fusing}
        for each in gone:
            fused_into = fusing[-1] if node and fusing else at.get(each.position)
            if each in replacements:
                self._ends[each] = Fate("kept", None, replacements[each])
            elif fused_into and not isinstance(each, Transpose | View):
                self._ends[each] = Fate("fused", current.name, fused_into)
            else:
                self._ends[each] = Fate("removed", current.name)

    def fates(self) -> dict[Node, Fate]:
        """The fate of each operator of `before`; replacements are operators of `after`."""
        present = dict.fromkeys(_operators(self.after))
        final: dict[Node | None, Fate] = {node: Fate("kept", None, node) for node in present}
        # Operators that were moved outside any pass are found again by their names.
        lost = [node for node in self._alive if node not in present]
        untracked = [node for node in present if node not in self._alive]
        lost.sort(key=lambda node: node.position)
        for node, replacement in _paired(lost, untracked, _signature).items():
            final[node] = final[replacement]
        for node, end in reversed(self._ends.items()):
            later = final.get(end.replacement, Fate("removed"))
            if end.outcome == "kept" or (end.outcome == "fused" and later.replacement is None):
                final[node] = later
            else:
                final[node] = end._replace(replacement=later.replacement)
        return {old: final.get(node, Fate("removed")) for old, node in self._originals.items()}


def _operators(module: Module) -> list[Node]:
    return [node for graph in module.graphs for node in graph.operators()]


def _signature(node: Node) -> Hashable:
    return type(node), *(result.name for result in node.results)


def _paired(
    old: Iterable[Node], new: Iterable[Node], key: Callable[[Node], Hashable]
) -> dict[Node, Node]:
    waiting: dict[Hashable, deque[Node]] = {}
    for node in new:
        waiting.setdefault(key(node), deque()).append(node)
    return {node: waiting[key(node)].popleft() for node in old if waiting.get(key(node))}
