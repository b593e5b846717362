"""The order of operators that keeps the fewest bytes alive."""

from __future__ import annotations

from heapq import nsmallest
from typing import NamedTuple

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.targets.tflite_micro_arena import aligned
from circleopt.targets.tflite_micro_kernels import needs, tensor_bytes

MAX_BEAM = 200
MAX_EXPANSIONS = 100_000


class _Prefix(NamedTuple):
    """The start of an order. Sets of operators are bit masks."""

    peak: int
    alive: int
    ready: tuple[int, ...]
    last: int
    before: _Prefix | None


def arena_share(tensor: Node) -> int:
    """The bytes that a tensor takes of the arena's head."""
    planned = not isinstance(tensor, op.Const | op.Encoded | op.VarHandle | op.Variable)
    return aligned(tensor_bytes(tensor)) if planned else 0


def leanest_order(graph: Graph) -> list[Node]:
    """A beam search over sets of operators that have run; exact while few branches are open."""
    operators = graph.operators()
    index = {node: i for i, node in enumerate(operators)}
    earlier = _prerequisites(operators, index)
    later: list[list[int]] = [[] for _ in operators]
    for i, each in enumerate(earlier):
        for j in each:
            later[j].append(i)
    waits = [sum(1 << j for j in each) for each in earlier]
    made = [sum(map(arena_share, n.results)) for n in operators]
    scratch = [sum(needs(n).scratch) for n in operators]
    # An output's reader is past the last operator, so it never runs.
    readers = [
        [
            (arena_share(t), sum({1 << index.get(user, len(index)) for user in t.users}))
            for t in dict.fromkeys((*n.operands, *n.results))
            if t is not None and arena_share(t)
        ]
        for n in operators
    ]
    inputs = sum(map(arena_share, graph.inputs))
    first = tuple(i for i, mask in enumerate(waits) if not mask)
    beam = {0: _Prefix(inputs, inputs, first, -1, None)}
    effort = max(1, MAX_EXPANSIONS // max(1, len(operators)))
    for _ in operators:
        found: dict[int, _Prefix] = {}
        left = effort
        for done, prefix in beam.items():
            for i in prefix.ready[:left]:
                now, alive = done | 1 << i, prefix.alive + made[i]
                peak = max(prefix.peak, alive + scratch[i])
                if now not in found or peak < found[now].peak:
                    alive -= sum(size for size, mask in readers[i] if not mask & ~now)
                    ready = [j for j in later[i] if not waits[j] & ~now]
                    ready += [j for j in prefix.ready if j != i]
                    found[now] = _Prefix(peak, alive, tuple(ready), i, prefix)
            left = max(0, left - len(prefix.ready))
        beam = dict(nsmallest(MAX_BEAM, found.items(), key=lambda item: item[1][:2]))
    (end,) = beam.values()
    order = []
    while end.before is not None:
        order.append(operators[end.last])
        end = end.before
    return order[::-1]


def _prerequisites(operators: list[Node], index: dict[Node, int]) -> list[set[int]]:
    """An operator waits for its operands, and for those before it that touch the same state."""
    earlier = []
    barrier: set[int] = set()
    latest: dict[str | None, int] = {}
    for i, node in enumerate(operators):
        sources = (x.op if isinstance(x, op.Out) else x for x in node.operands)
        waits = {index[x] for x in sources if x in index}
        if node.stateful:
            handle = getattr(node, "resource", node)
            waits |= barrier
            if isinstance(handle, op.VarHandle):
                waits |= {latest[handle.shared_name]} if handle.shared_name in latest else set()
                latest[handle.shared_name] = i
            else:
                waits |= set(latest.values())
                barrier, latest = {i}, {}
        earlier.append(waits)
    return earlier
