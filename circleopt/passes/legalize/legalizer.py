"""Making a graph suit a target, and keeping other passes from spoiling that.

An operator that the target rejects is replaced by the first of its equivalents that the target
runs. Other passes may make a rejected operator only in the place of one that was as bad, so the
two never undo each other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Effect, Foreign, Node, Out, View
from circleopt.nodes.base import unattached
from circleopt.passes.legalize import outputs
from circleopt.passes.legalize.equivalents import equivalents
from circleopt.passes.legalize.narrow_int64 import narrow_int64
from circleopt.passes.legalize.ranks import at_other_ranks
from circleopt.passes.legalize.unpack_constants import unpack_constants
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.rewriting.replace import restricted, try_replace
from circleopt.rewriting.runner import GraphPass, Pass
from circleopt.shape_infer import typed
from circleopt.targets.constraints import highest_rank
from circleopt.targets.kernels import runs
from circleopt.targets.target import Target, faults
from circleopt.targets.versions import required_version

_DEPTH = 3  # how often an equivalent's own operators may be replaced in turn
_PATTERN_REACH = 32  # operators

Heirs = Sequence[Node]


def _with_callees(graph: Graph) -> Iterator[tuple[Graph, Node]]:
    """A callee's turn comes after its caller's, which may inline it."""
    homes = (home for home in reachable_graphs([graph]) if not home.protected)
    return ((home, node) for home in homes for node in home.nodes)


@GraphPass
def set_op_versions(graph: Graph) -> bool:
    """Give each operator the lowest version that covers what it does."""
    changed = False
    for home, node in _with_callees(graph):
        known = "version" in node.extras and not isinstance(node, Foreign | Effect)
        if known and node.extras["version"] != (version := required_version(node)):
            home.describe(node, extras={**node.extras, "version": version})
            changed = True
    return changed


@GraphPass
def inline_buffers(graph: Graph) -> bool:
    """Store constants inside the flatbuffer, the only place where every runtime looks."""
    outside = [(home, node) for home, node in _with_callees(graph) if "offset" in node.extras]
    for home, node in outside:
        home.describe(node, extras={k: v for k, v in node.extras.items() if k != "offset"})
    return bool(outside)


@GraphPass
def separate_outputs(graph: Graph) -> bool:
    """Add now the Reshapes that saving would add, so that the target has its say on them."""
    crowded = bool(outputs.crowded_outputs(graph))
    outputs.separate_outputs(graph)
    return crowded


class Legalizer:
    """For one run: the pass that legalizes, and the restriction on all the others."""

    name = "legalize"

    def __init__(self, target: Target) -> None:
        self.target = target
        self._legalized: set[Graph | None] = set()

    def around(self, stages: Sequence[Sequence[Pass]]) -> list[list[Pass]]:
        """The stages, with this pass last: what the others remove needs no legalizing."""
        *earlier, final = stages or [[infer_shapes]]
        storage: list[Pass] = [infer_shapes, set_op_versions, inline_buffers]
        return [storage, *map(list, earlier), [*final, separate_outputs, self]]

    # The restriction

    def permits(self, old: Node, new: Node) -> bool:
        found = faults(self.target, new).keys()
        if not found:
            return True
        if old.graph in self._legalized and not isinstance(new, View) and self._fix(new, old):
            return False
        excused: set[object] = set()
        for node in _replaced(old, new):
            # Legalizing leaves rejected Reshapes at the ends of a chain; they excuse nothing else.
            if isinstance(new, View) or not isinstance(node, View):
                excused |= faults(self.target, node).keys()
        return found <= excused

    # The pass

    def run(self, graph: Graph) -> bool:
        if graph.protected:
            return False
        callees = {callee for node in graph.nodes for callee in node.subgraphs}
        with restricted(lambda old, new: True):
            changed = narrow_int64(graph, self.target) | unpack_constants(graph, self.target)
            for node in graph.operators():
                if node.graph is graph and not node.stateful and faults(self.target, node):
                    heirs = self._fix(node, node)
                    changed |= heirs is not None and try_replace(node, heirs)
        if changed:
            self._legalized.add(graph)
            _drop_uncalled(graph, callees)
        return changed

    def _fix(self, node: Node, old: Node) -> Heirs | None:
        assert old.graph is not None
        return self._accepted(node, old.graph, set()) or self._improved(node, old.graph)

    def _accepted(self, node: Node, graph: Graph, tried: set[object]) -> Heirs | None:
        """An equivalent of which the target runs every operator."""
        trouble = type(node), frozenset(faults(self.target, node))
        if trouble in tried or len(tried) == _DEPTH:
            return None
        high, faulty = highest_rank(node) > 4, []
        for heirs in _candidates(node):
            if any(self._rejects(new, high) for new in unattached(heirs)):
                faulty.append(heirs)
            elif all(runs(new, graph) for new in unattached(heirs)):
                return heirs
        repairs = (self._repaired(heirs, graph, {*tried, trouble}, high) for heirs in faulty)
        return next(filter(None, repairs), None)

    def _rejects(self, new: Node, high: bool) -> bool:
        """A Reshape to or from a `high` rank passes: it goes once its neighbour comes down too."""
        seam = high and isinstance(new, View) and highest_rank(new) > 4
        return bool(new.code and not seam and faults(self.target, new))

    def _repaired(self, heirs: Heirs, graph: Graph, tried: set[object], high: bool) -> Heirs | None:
        moved: dict[Node | None, Node] = {}
        for node in list(unattached(heirs)):
            if not node.code:
                continue
            new = node
            if any(x in moved for x in node.operands):
                new = typed(node.with_operands([moved.get(x, x) for x in node.operands]))
            results: Heirs | None = new.results
            if self._rejects(new, high):
                results = self._accepted(new, graph, tried)
            elif not runs(new, graph):
                results = None
            if results is None:
                return None
            if results != node.results:
                moved.update(zip(node.results, results, strict=True))
        return [moved.get(heir, heir) for heir in heirs]

    def _improved(self, node: Node, graph: Graph) -> Heirs | None:
        """For too high a rank or a missing operator, an equivalent with fewer faults.

        It pays where those go later, as when a float model is quantized for the device.
        """
        found = faults(self.target, node).keys()
        if isinstance(node, View) or not (highest_rank(node) > 4 or type(node) in found):
            return None

        def milder(new: Node) -> bool:
            left = faults(self.target, new)
            return len(left) < len(found) and type(new) not in left and highest_rank(new) <= 4

        for heirs in _candidates(node):
            added = [n for n in unattached(heirs) if n.code]
            core = [n for n in added if not isinstance(n, View)]
            if (
                core
                and all(milder(n) for n in core)
                and (highest_rank(node) > 4 or len(core) == 1)
                and all(runs(n, graph) for n in added)
            ):
                return heirs
        return None


def _candidates(node: Node) -> Iterator[Heirs]:
    if all(x is None or x.type.shape is not None for x in (*node.operands, *node.results)):
        for found in chain(at_other_ranks(node), equivalents(node)):
            heirs = found.results if isinstance(found, Node) else found
            read = {x for new in unattached(heirs) for x in new.operands}
            if not {*heirs, *read} & set(node.results):  # what still reads the node is no cure
                yield [typed(heir) for heir in heirs]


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


def _drop_uncalled(graph: Graph, former: set[Graph]) -> None:
    """Remove the functions whose last call was inlined: runtimes load them all the same."""
    if former and (module := graph.module):
        used = {callee for each in module.graphs for n in each.nodes for callee in n.subgraphs}
        used |= {module.main, *(signature.graph for signature in module.signatures)}
        module.graphs = [each for each in module.graphs if each in used or each not in former]
