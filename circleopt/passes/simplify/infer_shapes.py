"""Shape inference and dead code removal, as passes."""

from __future__ import annotations

from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.rewriting.passes import graph_pass, local_pass
from circleopt.shape_infer import infer
from circleopt.shape_infer.rules import shape_rule


@local_pass(*shape_rule.entries)
def infer_shapes(n: Node) -> bool:
    """Work out each result's dtype and shape."""
    return infer(n)


@graph_pass
def remove_dead_code(graph: Graph) -> bool:
    """Remove operators and constants that no output needs and that have no effect."""
    return graph.erase_dead()
