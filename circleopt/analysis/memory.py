"""Which tensors are alive as each operator runs, and where they can lie in one arena."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.graph import Graph
from circleopt.nodes import Node

MAX_CALLS = 256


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


class Lifetimes(NamedTuple):
    """The first and last step of each tensor and operator, with callees run in line.

    Step 0 is before the first operator, and each callee takes a step for its inputs. An operator
    that calls nothing lives for one step, as does a result that nothing reads.
    """

    first: dict[Node, int]
    last: dict[Node, int]
    operators: dict[Node, tuple[int, int]]
    steps: int


def lifetimes(main: Graph) -> Lifetimes:
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    operators: dict[Node, tuple[int, int]] = {}
    step = 0

    def touch(tensors: Iterable[Node]) -> None:
        for tensor in tensors:
            first.setdefault(tensor, step)
            last[tensor] = step

    def run(graph: Graph) -> Iterator[Graph]:
        nonlocal step
        touch(graph.inputs)
        for node in graph.operators():
            step += 1
            start, results = step, node.results
            if node.subgraph_options:
                touch(results)
                yield from node.subgraphs
            touch(results)
            for operand in node.operands:
                if operand is not None:
                    last[operand] = step
            operators[node] = operators.get(node, (start,))[0], step
        touch(output.x for output in graph.outputs)

    # A callee is walked again at each call, but only so often: calls of calls multiply.
    calls: defaultdict[Graph, int] = defaultdict(int)
    running = {main: run(main)}
    while running:
        callee = next(running[next(reversed(running))], None)
        if callee is None:
            running.popitem()
        elif callee not in running and calls[callee] < MAX_CALLS:
            calls[callee] += 1
            step += 1
            running[callee] = run(callee)
    return Lifetimes(first, last, operators, step + 1)


def bytes_over_time(spans: Iterable[tuple[int, int, int]], steps: int) -> list[int]:
    """The sum at each step, of (size, first step, last step)."""
    changes = [0] * (steps + 1)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(accumulate(changes[:-1]))


class Occupancy:
    """Which addresses are taken at which steps.

    A segment tree over the steps. Its nodes hold merged address ranges, as flat lists of starts
    and ends, so a search does not grow with the number of tensors that are alive together.
    """

    def __init__(self, steps: int, longest: int) -> None:
        """No lifetime has more than `longest` steps."""
        self._leaves = 1 << steps.bit_length()
        self._levels = range(longest.bit_length())
        self._throughout: defaultdict[int, list[int]] = defaultdict(list)
        self._sometime: defaultdict[int, list[int]] = defaultdict(list)

    def _covering(self, first: int, last: int) -> list[int]:
        nodes = []
        low, high = first + self._leaves, last + self._leaves + 1
        while low < high:
            if low & 1:
                nodes.append(low)
            if high & 1:
                nodes.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        return nodes

    def taken(self, first: int, last: int) -> list[list[int]]:
        """Lists of the ranges in use at some step from `first` to `last`."""
        found = [self._sometime.get(node) for node in self._covering(first, last)]
        low, high, throughout = first + self._leaves, last + self._leaves, self._throughout.get
        for _ in self._levels:
            found.append(throughout(low))
            if low != high:
                found.append(throughout(high))
            low, high = low >> 1, high >> 1
        return [ranges for ranges in found if ranges]

    def lowest_gap(self, size: int, first: int, last: int, offset: int = 0) -> int:
        """The lowest address from `offset` on at which `size` bytes are free for these steps."""
        taken, moved = self.taken(first, last), True
        while moved:
            moved = False
            for ranges in taken:
                index = bisect_right(ranges, offset) & ~1
                while index < len(ranges) and ranges[index] < offset + size:
                    offset, index, moved = ranges[index + 1], index + 2, True
        return offset

    def take(self, offset: int, size: int, first: int, last: int) -> None:
        end = offset + size
        for leaf in (first + self._leaves, last + self._leaves):
            for level in self._levels:
                if not _add_range(self._sometime[leaf >> level], offset, end):
                    break  # so its ancestors have the range too
        for node in self._covering(first, last):
            _add_range(self._throughout[node], offset, end)
            _add_range(self._sometime[node], offset, end)


def _add_range(ranges: list[int], start: int, end: int) -> bool:
    """Returns whether any of the range is new."""
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    holder = bisect_right(ranges, start, low)
    if holder & 1 and ranges[holder] >= end:
        return False
    ranges[low:high] = (start, end)[low & 1 : 2 - (high & 1)]
    return True
