"""Replacing each operator that a target rejects by the first equivalent that it runs."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain

from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Effect, Foreign, Node, View
from circleopt.nodes.base import unattached
from circleopt.passes.legalize import outputs
from circleopt.passes.legalize.equivalents import equivalents
from circleopt.passes.legalize.narrow_int64 import narrow_int64
from circleopt.passes.legalize.ranks import at_other_ranks
from circleopt.passes.legalize.unpack_constants import unpack_constants
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass
from circleopt.rewriting.replace import try_replace
from circleopt.rewriting.runner import Pass
from circleopt.shape_infer import typed
from circleopt.targets.constraints import highest_rank
from circleopt.targets.target import Target
from circleopt.targets.versions import required_version

_DEPTH = 3  # how often an equivalent's own operators may be replaced in turn

Replacements = Sequence[Node]


def _with_callees(graph: Graph) -> Iterator[tuple[Graph, Node]]:
    """The nodes of a graph and of its callees, which the graph may inline before their turn."""
    homes = (home for home in reachable_graphs([graph]) if not home.protected)
    return ((home, node) for home in homes for node in home.nodes)


@graph_pass
def set_op_versions(graph: Graph) -> bool:
    """Give each operator the lowest version that covers what it does."""
    changed = False
    for home, node in _with_callees(graph):
        known = "version" in node.extras and not isinstance(node, Foreign | Effect)
        if known and node.extras["version"] != (version := required_version(node)):
            home.describe(node, extras={**node.extras, "version": version})
            changed = True
    return changed


@graph_pass
def inline_buffers(graph: Graph) -> bool:
    """Store constants inside the flatbuffer, the only place where every runtime looks."""
    outside = [(home, node) for home, node in _with_callees(graph) if "offset" in node.extras]
    for home, node in outside:
        home.describe(node, extras={k: v for k, v in node.extras.items() if k != "offset"})
    return bool(outside)


@graph_pass
def separate_outputs(graph: Graph) -> bool:
    """Add now the Reshapes that saving would add, so that the target judges them too."""
    aliased = bool(outputs.aliased_outputs(graph))
    outputs.separate_outputs(graph)
    return aliased


STORAGE = (set_op_versions, inline_buffers)
"""These run first: a device may reject an operator only for how it is stored."""


@graph_pass
def legalize(graph: Graph, context: Context) -> bool:
    """Replace each operator that the target rejects by an equivalent that it runs."""
    return _Legalizer(context.target.lead, context).run(graph)


def repairing(tolerated: Mapping[Target, Container[object]]) -> Pass:
    """For the faults that a run has brought in, beyond the `tolerated` ones of each target."""

    @graph_pass
    def repair(graph: Graph, context: Context) -> bool:
        """Replace an operator that a runtime rejects for what has become of its neighbours."""
        changed = outputs.shield_outputs(graph, context.target)
        for node in graph.operators():
            for target, kinds in tolerated.items():
                if node.graph and any(kind not in kinds for kind in target.faults(node)):
                    fixed = _Legalizer(context.target, context).accepted(node, graph, set())
                    changed |= fixed is not None and try_replace(
                        node, fixed, context, legalizing=True
                    )
        return changed

    return repair


class _Legalizer:
    def __init__(self, target: Target, context: Context) -> None:
        self.target, self.context = target, context

    def run(self, graph: Graph) -> bool:
        target, context, callees = self.target, self.context, set(graph.callees)
        changed = outputs.shield_outputs(graph, target) | narrow_int64(graph, target, context)
        if target.fallback is None:  # a larger file is no price for speed
            changed |= unpack_constants(graph, target, context)
        for node in graph.operators():
            rejected = node.graph is graph and not node.stateful and target.faults(node)
            if rejected and (replacements := self._fix(node, graph)):
                changed |= try_replace(node, replacements, context, legalizing=True)
        if changed:
            context.can_legalize = lambda new, home: home is graph and bool(self._fix(new, home))
            if callees and graph.module:  # runtimes load a function even if nothing calls it
                graph.module.keep_only(set(graph.module.graphs) - callees)
        return changed

    def _fix(self, node: Node, graph: Graph) -> Replacements | None:
        found = self.accepted(node, graph, set())
        if self.target.fallback is None:
            return found or self._improved(node, graph)
        made = [new for new in unattached(found or ()) if new.code]
        return found if sum(map(self.target.cost, made)) <= self.target.cost(node) else None

    def accepted(self, node: Node, graph: Graph, tried: set[object]) -> Replacements | None:
        """An equivalent of which the target runs every operator."""
        trouble = type(node), repr(node.options), frozenset(self.target.faults(node))
        if trouble in tried or len(tried) == _DEPTH:
            return None
        high, faulty = highest_rank(node) > 4, []
        for replacements in _candidates(node):
            if any(self._rejects(new, high) for new in unattached(replacements)):
                faulty.append(replacements)
            elif all(self.context.runs(new, graph) for new in unattached(replacements)):
                return replacements
        repairs = (
            self._repaired(replacements, graph, {*tried, trouble}, high) for replacements in faulty
        )
        return next(filter(None, repairs), None)

    def _rejects(self, new: Node, high: bool) -> bool:
        """A Reshape to or from a `high` rank passes: it goes once its neighbour comes down too."""
        seam = high and isinstance(new, View) and highest_rank(new) > 4
        return bool(new.code and not seam and self.target.faults(new))

    def _repaired(
        self, replacements: Replacements, graph: Graph, tried: set[object], high: bool
    ) -> Replacements | None:
        moved: dict[Node | None, Node] = {}
        for node in list(unattached(replacements)):
            if not node.code:
                continue
            new = node
            if any(x in moved for x in node.operands):
                new = typed(node.with_operands([moved.get(x, x) for x in node.operands]))
            results: Replacements | None = new.results
            if self._rejects(new, high):
                results = self.accepted(new, graph, tried)
            elif not self.context.runs(new, graph):
                results = None
            if results is None:
                return None
            if results != node.results:
                moved.update(zip(node.results, results, strict=True))
        return [moved.get(replacement, replacement) for replacement in replacements]

    def _improved(self, node: Node, graph: Graph) -> Replacements | None:
        """For too high a rank or a missing operator, an equivalent with fewer faults.

        It pays where those go later, as when a float model is quantized for the device.
        """
        found = self.target.faults(node).keys()
        if isinstance(node, View) or not (highest_rank(node) > 4 or type(node) in found):
            return None

        def milder(new: Node) -> bool:
            left = self.target.faults(new)
            return left.keys() < found and type(new) not in left and highest_rank(new) <= 4

        for replacements in _candidates(node):
            added = [n for n in unattached(replacements) if n.code]
            core = [n for n in added if not isinstance(n, View)]
            if (
                core
                and all(milder(n) for n in core)
                and (highest_rank(node) > 4 or len(core) == 1)
                and all(self.context.runs(n, graph) for n in added)
            ):
                return replacements
        return None


def _candidates(node: Node) -> Iterator[Replacements]:
    if all(x is None or x.type.shape is not None for x in (*node.operands, *node.results)):
        for found in chain(at_other_ranks(node), equivalents(node)):
            replacements = found.results if isinstance(found, Node) else found
            read = {x for new in unattached(replacements) for x in new.operands}
            if not {*replacements, *read} & set(node.results):  # it must not read the node itself
                yield [typed(replacement) for replacement in replacements]
