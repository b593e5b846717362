"""Decomposing internal operators, before a file or a target sees them."""

from __future__ import annotations

from collections.abc import Iterable

from circleopt.builder.decompositions import expanded
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import Internal
from circleopt.rewriting.passes import graph_pass
from circleopt.shape_infer import typed


def _internal(graphs: Iterable[Graph]) -> list[tuple[Graph, Internal]]:
    return [(g, n) for g in reachable_graphs(graphs) for n in g.nodes if isinstance(n, Internal)]


def expand_internal(module: Module) -> None:
    """Replace each internal operator by its decomposition."""
    for graph in reachable_graphs(module.graphs):
        expand_internal_operators.function(graph)


def without_internal(module: Module) -> Module:
    """`module`, or if it has internal operators, a copy with those decomposed."""
    if _internal(module.graphs):
        expand_internal(module := module.copy())
    return module


def graph_without_internal(graph: Graph) -> Graph:
    """The same for a graph and those that it calls."""
    homes = {each: each.module for each in reachable_graphs([graph])}
    result = without_internal(Module(graph)).main
    for each, home in homes.items():  # the temporary Module has claimed them
        each.module = home
    return result


@graph_pass
def expand_internal_operators(graph: Graph) -> bool:
    """Spell out the operators that no file has, once no pattern wants them."""
    changed = False
    for node in [n for n in graph.nodes if isinstance(n, Internal)]:
        if lowered := expanded(node):
            graph.replace(node, typed(lowered))
            changed = True
    return changed
