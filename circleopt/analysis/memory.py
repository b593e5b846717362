"""Which tensors are alive as each operator runs."""

from __future__ import annotations

from itertools import accumulate

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.graph import Graph
from circleopt.nodes import Node


def activation_memory(graph: Graph) -> list[int]:
    """For each operator in running order, the bytes of the tensors that are alive as it runs.

    No tensor shares memory with another, and the tensors of called subgraphs are left out.
    """
    steps = {node: step for step, node in enumerate(graph.operators())}
    changes = [0] * (len(steps) + 1)
    for node in graph.nodes:
        if isinstance(node, op.Multiple | op.Output) or is_weight(node) or not steps:
            continue
        first = steps.get(node.op if isinstance(node, op.Out) else node, 0)
        last = max((steps.get(user, len(steps) - 1) for user, _ in node.uses), default=first)
        if "is_variable" in node.extras:
            first, last = 0, len(steps) - 1
        if node.uses or not isinstance(node, op.Scratch):
            changes[first] += node.type.byte_count()
            changes[last + 1] -= node.type.byte_count()
    return list(accumulate(changes[:-1]))


def schedule(graph: Graph) -> dict[Node, int]:
    """`activation_memory` by operator, with each callee's operators after its first call."""
    steps: dict[Node, int] = {}
    seen = {graph}
    stack = list(zip(graph.operators(), activation_memory(graph), strict=True))[::-1]
    while stack:
        node, alive = stack.pop()
        steps[node] = alive
        for callee in reversed(node.subgraphs):
            if callee not in seen:
                seen.add(callee)
                passed = {x for x in (*node.operands, *node.results) if x and not is_weight(x)}
                outside = alive - sum(x.type.byte_count() for x in passed)
                inside = zip(callee.operators(), activation_memory(callee), strict=True)
                stack += [(inner, outside + size) for inner, size in inside][::-1]
    return steps
