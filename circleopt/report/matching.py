"""Which node of one graph became which of another, in time linear in their size."""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from circleopt.graph import Graph
from circleopt.nodes import Const, Leaf, Node, Out
from circleopt.types.blob import release_mapped_pages


def match_nodes(a: Graph, b: Graph) -> dict[Node, Node]:
    """Map as many nodes of `a` as possible to a matching node of the same class in `b`.

    Constants are left out: they count as part of the operators that read them.
    """
    return _Matcher(a, b).run()


class _Matcher:
    """Matches on the most reliable keys first, and propagates each match to its neighbours."""

    def __init__(self, a: Graph, b: Graph) -> None:
        self.a, self.b = a, b
        self.left, self.right = (
            [node for node in graph.ordered() if not isinstance(node, Const | Out)]
            for graph in (a, b)
        )
        self.matches: dict[Node, Node] = {}
        self.taken: set[Node] = set()
        self.paired: list[Node] = []
        self.fingerprint = cache(_fingerprint)

    def run(self) -> dict[Node, Node]:
        for node, other in (
            *zip(self.a.inputs, self.b.inputs, strict=False),
            *zip(self.a.outputs, self.b.outputs, strict=False),
        ):
            self._pair(node, other)
        self._pair_unchanged()
        self._propagate(self._signature)
        self._pair_unique(lambda node: tuple(result.name for result in node.results))
        self._pair_unique(self._constants)
        self._pair_unique(self._signature)
        self._propagate(self._signature)
        self._propagate(type)
        self._pair_in_order(self.left, self.right, self._signature)
        # If a class has as many operators as before, its unmatched ones were changed in place.
        counts = [Counter(map(type, side)) for side in (self.left, self.right)]
        same_count = [node for node in self.left if counts[0][type(node)] == counts[1][type(node)]]
        self._pair_in_order(same_count, self.right, type)
        return self.matches

    def _pair(self, node: Node, other: Node) -> None:
        free = node not in self.matches and other not in self.taken
        if free and type(node) is type(other) and not isinstance(node, Const):
            for each, match in ((node, other), *zip(node.results, other.results, strict=False)):
                self.matches[each] = match
                self.taken.add(match)
            self.paired.append(node)

    def _constants(self, node: Node) -> tuple[Hashable, ...]:
        return tuple(self.fingerprint(x) for x in node.operands if isinstance(x, Const))

    def _signature(self, node: Node) -> Hashable:
        options = () if node.subgraph_options or isinstance(node, Leaf) else node.stored_options()
        return type(node), repr(options), *(n.type for n in node.results), self._constants(node)

    def _pair_unchanged(self) -> None:
        """Pair nodes with the same signature whose operands are paired already."""

        def key(node: Node, match_of: Callable[[Node], Node | None]) -> Hashable:
            read = (match_of(x) for x in node.operands if x and not isinstance(x, Const))
            return self._signature(node), *read

        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for other in self.right:
            if other not in self.taken:
                waiting[key(other, lambda x: x)].append(other)
        for node in self.left:
            if node not in self.matches and (same := waiting.get(key(node, self.matches.get))):
                self._pair(node, same.popleft())

    def _pair_unique(self, key: Callable[[Node], Hashable]) -> None:
        left = [((type(n), key(n)), n) for n in self.left if n not in self.matches]
        right = [((type(n), key(n)), n) for n in self.right if n not in self.taken]
        here, there, others = Counter(k for k, _ in left), Counter(k for k, _ in right), dict(right)
        for each, node in left:
            if each[1] not in ((), ("",)) and here[each] == there[each] == 1:
                self._pair(node, others[each])

    def _pair_in_order(
        self, left: Iterable[Node], right: Iterable[Node], key: Callable[[Node], Hashable]
    ) -> None:
        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for other in right:
            if other not in self.taken:
                waiting[key(other)].append(other)
        for node in left:
            if node not in self.matches and (same := waiting.get(key(node))):
                self._pair(node, same.popleft())

    def _propagate(self, key: Callable[[Node], Hashable]) -> None:
        """Pair the operands and the users of matched nodes, where they agree in `key`."""
        for node in self.paired:  # grows during the loop
            other = self.matches[node]
            for x, y in zip(node.operands, other.operands, strict=False):
                if x and y and x not in self.matches and not isinstance(x, Const):
                    x, y = (each.op if isinstance(each, Out) else each for each in (x, y))
                    self._pair_in_order([x], [y], key)
            for result, match in zip(node.results, other.results, strict=False):
                if any(user not in self.matches for user, _ in result.uses):
                    self._pair_in_order(result.users, match.users, key)


def _fingerprint(node: Const) -> Hashable:
    checksum = zlib.crc32(node.data.view())
    if node.data.size >> 20:
        release_mapped_pages()
    return node.type, checksum
