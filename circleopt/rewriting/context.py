"""What one run knows: its target, its caches, and which values feed a rounding step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from circleopt.analysis.rounding import Rounding
from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Node, Out, View
from circleopt.nodes.base import unattached
from circleopt.targets.kernels import Kernels
from circleopt.targets.selection import select_target
from circleopt.targets.target import Target

_PATTERN_REACH = 32  # operators


class Context:
    """The runner owns this, and hands it to each pass that has a parameter named `context`."""

    def __init__(self, graphs: Sequence[Graph], target: Target) -> None:
        self.target, self.rounding = target, Rounding(graphs)
        self.inexact = False
        """Whether the pass at work may change the last bits of floats."""
        self.folded_bytes: Counter[Graph | None] = Counter()
        self.inlined_into: set[Graph] = set()
        self.can_legalize: Callable[[Node, Graph], bool] = lambda node, graph: False
        """Once the legalizer has run, no pass may make work for it."""
        self._kernels: dict[Graph, Kernels] = {}

    @classmethod
    def of(cls, graph: Graph) -> Context:
        """For passes that are run on a graph directly."""
        if (module := graph.module) is None:
            return cls(reachable_graphs([graph]), select_target("circle"))
        return cls(module.graphs, select_target(module.format))

    def runs(self, new: Node, graph: Graph) -> bool:
        """Whether every runtime has a kernel for a typed node, or the graph came with the like."""
        if graph not in self._kernels:
            self._kernels[graph] = Kernels(graph)
        return self._kernels[graph].run(new)

    def permits(self, old: Node, made: Iterable[Node]) -> bool:
        """Whether these typed nodes may be made in the place of `old`."""
        graph = old.graph
        assert graph is not None
        return all(self.runs(new, graph) and self._suits_target(old, new) for new in made)

    def _suits_target(self, old: Node, new: Node) -> bool:
        """An operator may be rejected only for reasons that held against what it replaces."""
        found = self.target.faults(new).keys() if new.code else ()
        if not found:
            return True
        if old.graph and not isinstance(new, View) and self.can_legalize(new, old.graph):
            return False
        # Legalizing leaves rejected Reshapes at the ends of a chain. They excuse only Reshapes.
        replaced = (
            n for n in _replaced(old, new) if isinstance(new, View) or not isinstance(n, View)
        )
        return {fault for node in replaced for fault in self.target.faults(node)}.issuperset(found)


def _replaced(old: Node, new: Node) -> list[Node]:
    """`old`, and the operators above it that `new` may stand for."""
    kept = {x for node in unattached([new]) for x in node.operands}
    found = [old]
    for node in found:
        for x in node.operands:
            source = x.op if isinstance(x, Out) else x
            if source and source.code and x not in kept and len(found) < _PATTERN_REACH:
                found.append(source)
    return found
