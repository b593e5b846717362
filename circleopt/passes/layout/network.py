"""A graph as seen through its Transposes: root tensors, who reads them, and the orders on offer.

Only the part that the Transposes can influence is ever looked at.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from circleopt.analysis.axes import Perm, compose, identity, inverse, permutation
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import reinterprets
from circleopt.graph import Graph
from circleopt.nodes import Node, Out, Transpose
from circleopt.passes.layout.orders import LayoutRule, operator_order, tensor_order
from circleopt.passes.layout.rules import layout_rule

MAX_ORDERS = 12  # per operator; those asked for by the nearest Transposes come first


class Operator:
    """A node with the orders worth trying for it. The first is the order as written."""

    __slots__ = ("node", "orders", "rule")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.rule: LayoutRule | None = layout_rule(node)
        self.orders = [identity(len(self.rule.result) if self.rule else 0)]

    @property
    def loose(self) -> bool:
        return self.rule is not None and self.rule.loose


class Read(NamedTuple):
    """An operand that is a root, through any number of Transposes that add up to `perm`."""

    reader: Operator
    operand: int
    perm: Perm

    @property
    def loose(self) -> bool:
        return self.reader.loose and self.operand == 0

    def wanted(self, order: Perm) -> Perm:
        """The order in which the root is needed when the reader is in `order`."""
        rule = self.reader.rule
        if rule is None or self.operand not in rule.operands:
            return self.perm
        own = tensor_order(rule.operands[self.operand], order, len(self.perm))
        return compose(self.perm, own)


class Root:
    """A tensor that no Transpose gives."""

    __slots__ = ("asked", "node", "producer", "rank", "reads", "transposes")

    def __init__(self, node: Node, producer: Operator) -> None:
        self.node, self.producer, self.rank = node, producer, node.type.rank or 0
        self.reads: list[Read] = []
        self.transposes: list[tuple[Transpose, Perm]] = []
        """The Transposes below it, each with the order in which it has the root."""
        self.asked = {identity(self.rank)}

    def made(self, order: Perm) -> Perm:
        """The order in which the root comes when its producer is in `order`."""
        rule = self.producer.rule
        return tensor_order(rule.result, order, self.rank) if rule else identity(self.rank)


def transparent(node: Node) -> Perm | None:
    """The perm of a Transpose that can be read through."""
    if not isinstance(node, Transpose) or not node.x.type.shape or node.stateful:
        return None
    quantization = node.x.type.quantization
    if reinterprets(node) or (quantization and not quantization.per_tensor):
        return None
    return permutation(node)


def through_transposes(node: Node) -> tuple[Node, Perm]:
    """The root that `node` is, and in which order."""
    order = identity(node.type.rank or 0)
    while perm := transparent(node):
        node, order = node.x, compose(perm, order)  # type: ignore[attr-defined]
    return node, order


class Network:
    def __init__(self, graph: Graph) -> None:
        self.operators: dict[Node, Operator] = {}
        self.roots: dict[Node, Root] = {}
        self._root_of: dict[Node, Root] = {}
        self._pending: deque[tuple[Operator, Perm]] = deque()
        for node in graph.nodes:
            if isinstance(node, Transpose) and transparent(node):
                self._root(node)
        for root in list(self.roots.values()):
            for order in {read.perm: None for read in root.reads}:
                self._ask(root, order)
            self._ask_readers(root, identity(root.rank))
        while self._pending:
            for root, order in self._consequences(*self._pending.popleft()):
                self._ask(root, order)

    def _operator(self, node: Node) -> Operator:
        if (operator := self.operators.get(node)) is None:
            operator = self.operators[node] = Operator(node)
        return operator

    def _root(self, tensor: Node) -> Root:
        if tensor in self._root_of:
            return self._root_of[tensor]
        node = through_transposes(tensor)[0]
        root = self.roots[node] = Root(
            node, self._operator(node.op if isinstance(node, Out) else node)
        )
        below = [(node, identity(root.rank))]
        for each, order in below:
            self._root_of[each] = root
            for user, index in each.uses:
                if index == 0 and isinstance(user, Transpose) and (perm := transparent(user)):
                    root.transposes.append((user, compose(order, perm)))
                    below.append(root.transposes[-1])
                else:
                    root.reads.append(Read(self._operator(user), index, order))
        return root

    def _consequences(self, operator: Operator, order: Perm) -> Iterator[tuple[Root, Perm]]:
        """The order that each tensor of an operator takes when it is in `order`."""
        rule, node = operator.rule, operator.node
        assert rule is not None
        for index, runs in rule.operands.items():
            operand = node.operands[index]
            assert operand is not None
            if not stored_constant(operand):
                root = self._root(operand)
                own = tensor_order(runs, order, root.rank)
                yield root, compose(through_transposes(operand)[1], own)
        for result in node.results:
            root = self._root(result)
            yield root, root.made(order)

    def _ask(self, root: Root, order: Perm) -> None:
        """Let all who make or read `root` consider having it in `order`."""
        if order not in root.asked and not stored_constant(root.node):
            root.asked.add(order)
            if rule := root.producer.rule:
                self._consider(root.producer, operator_order(rule.result, order))
            self._ask_readers(root, order)

    def _ask_readers(self, root: Root, order: Perm) -> None:
        for reader, index, perm in root.reads:
            if reader.rule and index in reader.rule.operands:
                own = compose(inverse(perm), order)
                self._consider(reader, operator_order(reader.rule.operands[index], own))

    def _consider(self, operator: Operator, order: Perm | None) -> None:
        assert operator.rule is not None
        offers: Iterable[Perm] = operator.rule.offers(order or operator.orders[0])
        for offer in offers:
            if offer not in operator.orders and len(operator.orders) < MAX_ORDERS:
                operator.orders.append(offer)
                self._pending.append((operator, offer))
