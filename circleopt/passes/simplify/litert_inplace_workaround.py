"""Keeping clear of a fault in LiteRT's memory planner.

A View shares its operand's memory, and some kernels write over an operand that nothing else
reads. The planner counts the readers of that operand and of the first tensor in the memory, but
not of those between them. So in `b = a + 1; c = reshape(b) * 2`, a later reader of b gets c.
Any rewrite that makes a Reshape, or removes what lay beside one, can lead to such a graph.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.slices import Section
from circleopt.builder.movement import copy_of
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.rewriting.passes import graph_pass
from circleopt.shape_infer import typed

_OVERWRITING = (op.Add, op.Sub, op.Mul, op.Div, op.Softmax, op.DynamicUpdateSlice)
_ALIASING = (op.View, op.Bitcast)


def _may_take_over(n: Node, x: Node) -> bool:
    """Whether `n` may get the memory of its operand `x`."""
    if isinstance(x, op.Leaf) or any(isinstance(user, op.Output) for user, _ in n.uses):
        return False
    if isinstance(n, _ALIASING):
        return x is n.x
    if not isinstance(n, _OVERWRITING) or len(x.uses) > 1:
        return False
    counts = x.type.element_count, n.type.element_count
    return counts[0] == counts[1] != 1 or not all(isinstance(count, int) for count in counts)


def _unguarded_value(view: Node) -> Node | None:
    """The value behind a View, if it has other readers that the planner may overlook."""
    shared = None
    while isinstance(view, _ALIASING) and _may_take_over(view, view.x):
        view = view.x
        shared = view if len(view.uses) > 1 else shared
    if shared is view and not any(x and _may_take_over(view, x) for x in view.operands):
        return None  # it is the first tensor in its memory
    return shared


def is_needed_copy(n: Node) -> bool:
    """Whether `n` may be a slice that `copy_shared_views` would put back."""
    if not isinstance(n, op.Slice | op.StridedSlice) or not _unguarded_value(n.x):
        return False
    return any(isinstance(user, _OVERWRITING) for user, _ in n.uses)


@graph_pass
def copy_shared_views(graph: Graph) -> bool:
    """Copy a reshaped value where LiteRT would overwrite it while it is still needed."""
    suspects = [
        (view, value)
        for view in graph.nodes
        if isinstance(view, _ALIASING) and len(view.uses) == 1 and view.type.rank
        if isinstance(view.users[0], _OVERWRITING) and _may_take_over(view.users[0], view)
        if (value := _unguarded_value(view))
    ]
    turns = {node: turn for turn, node in enumerate(graph.ordered())} if suspects else {}
    copied = []
    for view, value in suspects:
        readers = value.users
        for reader in readers:
            readers += reader.users if isinstance(reader, _ALIASING) else []
        if max(turns[reader] for reader in readers) > turns[view.users[0]]:
            copied.append(view)
    for view in copied:
        [(writer, index)], copy = view.uses, typed(copy_of(Section.whole(view)))
        graph.add(copy, position=writer.position, stem=view.name or "copy")
        graph.set_operand(writer, index, copy)
    return bool(copied)
