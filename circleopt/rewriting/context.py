"""What one run knows: its target, its caches, and which values feed a rounding step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from circleopt.analysis.rounding import Rounding
from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Node, Out, View
from circleopt.nodes.base import unattached
from circleopt.shape_infer import typed
from circleopt.targets.cost import generic_cost
from circleopt.targets.kernels import Kernels
from circleopt.targets.selection import Combined, plain_target

_PATTERN_REACH = 32  # operators
_CLEAR_GAIN = 0.8  # of the old cost; the prices are no more exact than that
_WORTH_ALL_BYTES = 0.2  # of the cost; a smaller gain gets a smaller share of the spare bytes
_TOLERATED_LOSS = 1.1  # on a device that is not the lead


class Context:
    """The runner owns this, and hands it to each pass that has a parameter named `context`."""

    def __init__(self, graphs: Sequence[Graph], target: Combined) -> None:
        self.target, self.rounding = target, Rounding(graphs)
        self.inexact = self.only_if_cheaper = False
        """What the pass at work has declared."""
        self.forbidden: Collection[str] = ()
        """Kinds of operator that no pass may make."""
        self.saving_kinds: set[str] = set()
        """The kinds that some rewrite has made to take the place of more operators."""
        self.other_kinds: set[str] = set()
        self.spare_bytes = math.inf
        """How much larger the file may still get."""
        self.byte_price: float | None = None
        """The cost that a proposal must save for each byte, so that the bytes go to large gains."""
        self.fits_memory: Callable[[], bool] | None = None
        self.can_legalize: Callable[[Node, Graph], bool] = lambda node, graph: False
        """Once the legalizer has run, no pass may make work for it."""
        self.folded_bytes: Counter[Graph | None] = Counter()
        self.inlined_into: set[Graph] = set()
        self._kernels: dict[Graph, Kernels] = {}

    @classmethod
    def of(cls, graph: Graph) -> Context:
        """For passes that are run on a graph directly."""
        if (module := graph.module) is None:
            return cls(reachable_graphs([graph]), plain_target("circle"))
        return cls(module.graphs, plain_target(module.format))

    def runs(self, new: Node, graph: Graph) -> bool:
        """Whether every runtime has a kernel for a typed node, or the graph came with the like."""
        if graph not in self._kernels:
            self._kernels[graph] = Kernels(graph)
        return self._kernels[graph].run(new)

    def permits(self, old: Node, made: Iterable[Node]) -> bool:
        """Whether these typed nodes may be made in the place of `old`."""
        return all(
            self.runs(new, old.graph)
            and new.code not in self.forbidden
            and self._suits_target(old, new)
            for new in made
        )

    def is_worthwhile(self, gone: Sequence[Node], made: Sequence[Node]) -> bool:
        """Whether the operators `made` earn their place, where that is in doubt."""
        if self.only_if_cheaper and not self.is_cheaper(gone, made):
            return False
        if self._adds_rejections(gone, made):
            return False
        if not (outside := sum(map(self.target.leaves_delegate, made))):
            return True
        before = sum(map(self.target.leaves_delegate, gone))
        return outside <= before or (before > 0 and self.is_cheaper(gone, made))

    def _adds_rejections(self, gone: Sequence[Node], made: Sequence[Node]) -> bool:
        """Whether one operator that a device leaves to its host would become several."""

        def rejected(nodes: Sequence[Node]) -> int:
            return sum(not isinstance(n, View) and bool(self.target.faults(n)) for n in nodes)

        return len(made) > 1 and (count := rejected(made)) > 1 and count > rejected(gone)

    def affords(self, growth: int, gone: Sequence[Node], made: Sequence[Node]) -> bool:
        if growth > max(self.spare_bytes, 0):
            return False
        if growth <= 0 or not self.only_if_cheaper or self.spare_bytes == math.inf:
            return True
        if self.byte_price is None:
            whole = sum(map(self.target.cost, gone[0].graph.operators()))
            self.byte_price = _WORTH_ALL_BYTES * whole / self.spare_bytes
        saved = sum(map(self.target.cost, gone)) - sum(map(self.target.cost, made))
        return saved >= growth * self.byte_price

    def cost_of(self, root: Node) -> float:
        """The cost of the operators that a proposal would add."""
        return sum(self.target.cost(n) for n in unattached([typed(root)]) if n.code)

    def is_dearer(self, gone: Iterable[Node], new: Sequence[Node]) -> bool:
        """Whether the lead would lose by a proposal that is a gain on most devices."""
        made = (n for n in unattached([typed(root) for root in new]) if n.code)
        return sum(map(self.target.cost, made)) > sum(map(self.target.cost, gone))

    def is_cheaper(self, gone: Sequence[Node], made: Sequence[Node]) -> bool:
        """Whether the lead gains clearly, and no other device that has prices loses much."""
        others = [each.cost for each in self.target.whole if each.cost is not generic_cost]
        if self.target.firmware and any(n.type.quantization for n in gone):
            others.append(self.target.firmware.cost)  # its kernels take as long as their MACs
        return self._gains(self.target.cost, gone, made, _CLEAR_GAIN) and all(
            self._gains(cost, gone, made, _TOLERATED_LOSS) for cost in others
        )

    @staticmethod
    def _gains(
        cost: Callable[[Node], float], gone: Sequence[Node], made: Sequence[Node], share: float
    ) -> bool:
        return sum(map(cost, made)) <= share * sum(map(cost, gone))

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
    found = [old.op if isinstance(old, Out) else old]
    for node in found:
        for x in node.operands:
            source = x.op if isinstance(x, Out) else x
            if source and source.code and x not in kept and len(found) < _PATTERN_REACH:
                found.append(source)
    return found
