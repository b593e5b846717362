"""The layout pass: find the cheapest orders, and rebuild the graph in them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from circleopt.analysis.axes import Perm, compose, identity, inverse
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.shapes import shape_of
from circleopt.builder.movement import reshape
from circleopt.builder.movement import transpose as transposed
from circleopt.graph import Graph
from circleopt.nodes import Mean, Node, Reduce, ReduceProd, Sum, Transpose, i32
from circleopt.passes.layout.costs import Form, Plan, cheapest_plan, form_of, transpose_prices
from circleopt.passes.layout.network import Network, Operator, Read, Root
from circleopt.passes.layout.orders import Move, rebuilt, tensor_order
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass

MAX_ATTEMPTS = 8
_CLEAR_LOSS = 1.25


@graph_pass
def optimize_layout(graph: Graph, context: Context) -> bool:
    """Give every operator the axis order that leaves the cheapest Transposes."""
    network = Network(graph)
    if not network.roots:
        return False
    for node, operator in network.operators.items():
        if isinstance(node, Mean | Sum | ReduceProd) and context.rounding.feeds_rounding(node):
            operator.orders[:] = [o for o in operator.orders if _adds_in_order(node, o)]
    frozen: set[Root] = set()
    prices = transpose_prices(network, context.target.cost)
    present = dict.fromkeys(node for root in network.roots.values() for node, _ in root.transposes)
    for attempt in range(MAX_ATTEMPTS + 1):
        plan = cheapest_plan(network, prices, frozen) if attempt < MAX_ATTEMPTS else {}
        rebuild = _Rebuild(graph, network, plan, context)
        if rebuild.refused_orders or rebuild.refused_roots - frozen:
            frozen |= rebuild.refused_roots
            for operator in rebuild.refused_orders:
                operator.orders.remove(plan[operator])
        elif plan and len(rebuild.transposes) > len(present):
            # Never leave more Transposes than there were, even if smaller.
            prices = {root: price + 32**attempt for root, price in prices.items()}
        elif plan and (dear := _dear_roots(rebuild.transposes, present, context.target.cost)):
            frozen |= dear
        else:
            return not rebuild.refused_roots and rebuild.commit()
    return False


def _adds_in_order(n: Reduce, order: Perm) -> bool:
    """Whether a reduction rounds alike. The axes that it keeps choose the kernel's loops too."""
    units = {axis for axis, size in enumerate(shape_of(n.x)) if size == 1}
    axes = [axis for axis in order if axis not in units]
    return axes == sorted(axes)


def _dear_roots(
    planned: Mapping[Node, Root], present: Collection[Node], cost: Callable[[Node], float]
) -> set[Root]:
    """Prices know only sizes. If a plan loses by its actual orders, the roots of its new copies."""
    new = [node for node in planned if node not in present]
    saved = sum(cost(node) for node in present if node not in planned)
    return {planned[node] for node in new} if sum(map(cost, new)) > _CLEAR_LOSS * saved else set()


@graph_pass
def convert_nchw_to_nhwc(graph: Graph, context: Context) -> bool:
    """The same as optimize_layout."""
    return optimize_layout.apply(graph, context)


class _Rebuild:
    """The nodes that a plan needs, made without touching the graph."""

    def __init__(self, graph: Graph, network: Network, plan: Plan, context: Context) -> None:
        self.graph, self.network, self.plan, self.context = graph, network, plan, context
        self.transposes: dict[Node, Root] = {}
        self.refused_orders: list[Operator] = []
        self.refused_roots: set[Root] = set()
        self._available: dict[Root, dict[Form, tuple[Node, Perm]]] = {}
        self._new: list[tuple[Node, Node]] = []  # each with the node whose place it takes
        self._rewired: list[tuple[Node, int, Node]] = []
        self._constants: dict[tuple[Node, Perm], Node] = {}
        self._example = next(r.transposes[0][0] for r in network.roots.values() if r.transposes)
        self._reads: dict[Node, list[tuple[Root, Read]]] = {}
        for root in network.roots.values():
            for read in root.reads:
                self._reads.setdefault(read.reader.node, []).append((root, read))
        for node in graph.ordered():
            if node in network.operators:
                self._place(network.operators[node])

    def commit(self) -> bool:
        graph = self.graph
        for new, old in self._new:
            stem = next((result.name for result in old.results if result.name), new.code.lower())
            helpers = [x for x in new.operands if x is not None and x.graph is None]
            graph.add(*helpers, position=old.position, stem=stem)
            graph.add(new, position=old.position, stem="" if new.results[0].name else stem)
        for node, index, operand in self._rewired:
            graph.set_operand(node, index, operand)
        if self._rewired or self._new:
            graph.erase_dead()
        return bool(self._rewired)

    def _place(self, operator: Operator) -> None:
        node, rule = operator.node, operator.rule
        order = self.plan.get(operator, operator.orders[0])
        operands = list(node.operands)
        for root, read in self._reads.get(node, ()):
            operands[read.operand] = self._supply(root, read.wanted(order), read)
        roots = [self.network.roots.get(result) for result in node.results]
        first = next(filter(None, roots), None)
        made = self._result_order(first, order) if first else ()
        new = node
        if rule and (operator in self.plan or made != identity(len(made))):
            read_already = {read.operand for _, read in self._reads.get(node, ())}
            for index, axes in rule.operands.items():
                if index not in read_already and (x := operands[index]) and stored_constant(x):
                    operands[index] = self._constant(x, tensor_order(axes, order, x.type.rank or 0))
            new = rebuilt(rule, Move(node, order, made, operands))
            if new is not node:
                helpers = [x for x in new.operands if x and x not in operands]
                if operator in self.plan and not self.context.permits(node, (new, *helpers)):
                    self.refused_orders.append(operator)
                self._new.append((new, node))
        else:
            pairs = enumerate(zip(node.operands, operands, strict=True))
            self._rewired += [(node, i, x) for i, (old, x) in pairs if x and x is not old]
        for given, result in zip(roots, new.results, strict=True):
            if given is not None:
                held = made if rule else identity(given.rank)  # a call's results differ in rank
                self._available[given] = {form_of(given, held): (result, held)}

    def _result_order(self, root: Root, order: Perm) -> Perm:
        """A Reshape can put its axes of size 1 where a reader wants them."""
        made = root.made(order)
        if not root.producer.loose:
            return made
        own = form_of(root, made)
        wanted = [
            read.wanted(self.plan.get(read.reader, read.reader.orders[0]))
            for read in root.reads
            if not read.loose
        ]
        fitting = [each for each in wanted if form_of(root, each).memory == own.memory]
        return made if not fitting or own in (form_of(root, o) for o in fitting) else fitting[0]

    def _supply(self, root: Root, order: Perm, read: Read) -> Node:
        """`root` in `order`, from an available form if possible."""
        if stored_constant(root.node):
            return self._constant(root.node, order)
        available, form = self._available[root], form_of(root, order)
        alike = [each for each in available if each.memory == form.memory]
        if form in available or (alike and read.loose):
            return available[form if form in available else alike[0]][0]
        copy: Node | None = reshape(available[alike[0]][0], form.shape) if alike else None
        if copy is None:
            source, held = next(iter(available.values()))  # transpose the root, not a copy of it
            there = (
                t for t, its in root.transposes if t.x is source and form_of(root, its) == form
            )
            perm = compose(inverse(held), order)
            copy = next(there, None) or Transpose(
                source, i32(perm), type=source.type.permuted(perm)
            )
            self.transposes[copy] = root
        if copy.graph is None:
            replaced = root.transposes[0][0] if root.transposes else self._example
            if not self.context.permits(replaced, [copy]):
                self.refused_roots.add(root)
            self._new.append((copy, read.reader.node))
        available[form] = copy, order
        return copy

    def _constant(self, node: Node, order: Perm) -> Node:
        if (node, order) not in self._constants:
            single = node.type.element_count == 1
            self._constants[node, order] = node if single else transposed(node, order)
        return self._constants[node, order]
