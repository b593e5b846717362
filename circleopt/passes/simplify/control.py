"""Branches that are always taken, and subgraphs that are never run."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.builder.calls import inlined
from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Const, Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass, rewrite
from circleopt.shape_infer.arrays import suits
from circleopt.types import DType

_HIDE_INDICES = (op.Custom, op.Opaque, op.Delegate)
_LISTS_SUBGRAPHS = ("model_control_dependencies", "OfflineMemoryAllocation")


@rewrite(op.If)
def fold_if(n: op.If, context: Context) -> Sequence[Node] | None:
    """Replace an If on a constant by the operators of the branch that it takes."""
    condition = n.condition
    if not isinstance(condition, Const) or condition.type.dtype is not DType.BOOL:
        return None
    if condition.type.element_count != 1:
        return None
    branch = n.then_subgraph if condition.uniform else n.else_subgraph
    if (
        branch.protected
        or branch.has_effects
        or not suits(branch, [x.type.as_declared() for x in n.inputs])
    ):
        return None
    pairs = list(zip(branch.inputs, n.inputs, strict=True))
    if any(declared.type.with_shape(None) != x.type.with_shape(None) for declared, x in pairs):
        return None
    assert n.graph is not None
    if n.graph in reachable_graphs([branch]):
        return None  # a recursion would unroll for ever
    context.inlined_into.add(n.graph)
    return inlined(branch, n.inputs)


@graph_pass
def remove_unused_subgraphs(graph: Graph, context: Context) -> bool:
    """Remove the subgraphs that no signature names and no operator calls."""
    module = graph.module
    if module is None or len(module.graphs) == 1:
        return False
    if graph is not module.main and graph not in context.inlined_into:
        return False
    if any(entry.name in _LISTS_SUBGRAPHS for entry in module.metadata):
        return False
    if any(isinstance(node, _HIDE_INDICES) for each in module.graphs for node in each.nodes):
        return False
    # LiteRT's benchmarks find their validation graphs by name.
    named = (g for g in module.graphs if g.protected or g.name.startswith("VALIDATION:"))
    return bool(module.keep_only(named))
