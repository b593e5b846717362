"""What a choice of orders costs, and the cheapest choice.

A root pays the target's price of a Transpose for each memory order that a reader wants and its
producer does not make, and a smaller price for each further shape that such an order is wanted in.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from circleopt.analysis.axes import Perm, identity
from circleopt.analysis.constants import stored_constant
from circleopt.nodes import Elementwise, Input, Node, Output, Transpose, i32
from circleopt.passes.layout.network import Network, Operator, Root
from circleopt.passes.layout.solver import Factor, minimize
from circleopt.targets.cost import DYNAMIC_SIZE
from circleopt.types import Shape, Type, dim

# A target's prices are scaled so that the smallest Transpose costs 1.
RESHAPE_PRICE = 0.25
TIE_BREAKER = 1e-4
RESPELLING_PRICE = 1e-8  # among equal plans, leave operators as written
IMPOSSIBLE = 1e30

Plan: TypeAlias = dict[Operator, Perm]
"""The operators that do not stay as written, with their orders."""


class Form(NamedTuple):
    """What tells two orders of a tensor apart."""

    memory: Perm
    """The order of the axes whose size is not 1."""
    shape: Shape | None
    """None where any will do."""


def form_of(root: Root, order: Perm, loose: bool = False) -> Form:
    return _form(root.node.type.shape, order, loose)


@lru_cache(maxsize=4096)
def _form(shape: Shape, order: Perm, loose: bool) -> Form:
    memory = tuple([axis for axis in order if shape[axis] != 1])
    return Form(memory, None if loose else tuple([shape[axis] for axis in order]))


def transpose_prices(network: Network, cost: Callable[[Node], float]) -> dict[Root, float]:
    """What it costs to transpose each root that is computed and read.

    A price ignores the order that the root has now, or else plans could undo each other.
    """

    @cache
    def price(type: Type) -> float:
        perm = identity(type.rank or 0)[::-1]
        return cost(Transpose(Input(type=type), i32(perm), type=type.permuted(perm)))

    unit = price(Type("f32", (2, 2))) or 1
    return {
        root: price(root.node.type.with_shape(_sorted_sizes(root.node))) / unit
        + TIE_BREAKER * _blocked_fusions(root)
        for root in network.roots.values()
        if root.reads and not stored_constant(root.node)
    }


def _sorted_sizes(node: Node) -> list[int]:
    """A dynamic axis counts the same in every place, also as the batch."""
    sizes = map(dim.declared, node.type.shape or ())
    return sorted(DYNAMIC_SIZE if size is None else size for size in sizes)


def cheapest_plan(network: Network, prices: Mapping[Root, float], frozen: Collection[Root]) -> Plan:
    """The best orders; a frozen root is not to be copied in any way that it is not already."""
    problem = _Problem([each for each in network.operators.values() if len(each.orders) > 1])
    if not problem.variables:
        return {}
    root_costs = [_RootCost(root, price, root in frozen) for root, price in prices.items()]
    for root_cost in root_costs:
        problem.charge(root_cost)
    values = minimize(problem.sizes, problem.factors)
    chosen = {each: values[v] for each, v in problem.variables.items() if values[v]}
    # The solver may only estimate the total, so recompute the gain exactly.
    gain = sum(root_cost.total({}) - root_cost.total(chosen) for root_cost in root_costs)
    gain += sum(
        _operator_cost(each, 0) - _operator_cost(each, index) for each, index in chosen.items()
    )
    return {each: each.orders[index] for each, index in chosen.items()} if gain > 0 else {}


def _operator_cost(operator: Operator, index: int) -> float:
    assert operator.rule is not None
    extra = RESHAPE_PRICE * operator.rule.extra_ops(operator.orders[index])
    return extra + RESPELLING_PRICE * (index > 0)


class _RootCost:
    """What one root costs, for each order of its producer and of its readers."""

    def __init__(self, root: Root, price: float, frozen: bool) -> None:
        producer = self.producer = root.producer
        self.made = tuple([form_of(root, root.made(o), producer.loose) for o in producer.orders])
        self.wants = [
            (read.reader, tuple([form_of(root, read.wanted(o), read.loose) for o in orders]))
            for read in root.reads
            for orders in [read.reader.orders]
        ]
        self.price = price
        self.written = frozenset(forms[0] for _, forms in self.wants)
        self.frozen = frozen

    def table(self, form_sets: tuple[frozenset[Form], ...]) -> NDArray[np.float64]:
        """For each order of the producer, what it costs to have each set of forms available."""
        costs = _priced(self.made, form_sets, self.price)
        if self.frozen:
            new = costs > 0
            new[0] &= [not available <= self.written for available in form_sets]
            return np.where(new, IMPOSSIBLE, costs)
        return costs

    def total(self, chosen: Mapping[Operator, int]) -> float:
        available = frozenset(forms[chosen.get(reader, 0)] for reader, forms in self.wants)
        return float(self.table((available,))[chosen.get(self.producer, 0), 0])


def _blocked_fusions(root: Root) -> int:
    """Among equal plans, Transposes belong at the graph's edge, where they block no fusion."""
    readers = [read.reader.node for read in root.reads]
    if isinstance(root.node, Input) or any(isinstance(node, Output) for node in readers):
        return 0
    return 2 if any(isinstance(node, Elementwise) for node in readers) else 1


@lru_cache(maxsize=4096)
def _priced(
    made: tuple[Form, ...], form_sets: tuple[frozenset[Form], ...], price: float
) -> NDArray[np.float64]:
    transposes, reshapes = _copies(made, form_sets)
    costs: NDArray[np.float64] = price * transposes + RESHAPE_PRICE * reshapes
    return costs


@lru_cache(maxsize=4096)
def _copies(made: tuple[Form, ...], form_sets: tuple[frozenset[Form], ...]) -> NDArray[np.float64]:
    """How many Transposes, and how many Reshapes, lead from each form made to each set."""
    counts = np.zeros((2, len(made), len(form_sets)))
    for column, available in enumerate(form_sets):
        shapes: dict[Perm, set[Shape | None]] = {}
        for memory, shape in available:
            shapes.setdefault(memory, set()).update([] if shape is None else [shape])
        beyond_first = sum(max(len(each) - 1, 0) for each in shapes.values())
        for row, (memory, shape) in enumerate(made):
            unlike = shape is not None and bool(shapes.get(memory)) and shape not in shapes[memory]
            counts[:, row, column] = len(shapes) - (memory in shapes), beyond_first + unlike
    return counts


class _Problem:
    """Cost tables over the orders of operators, and over the form sets of much-read roots."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.variables = {operator: index for index, operator in enumerate(operators)}
        self.sizes = [len(operator.orders) for operator in operators]
        self.factors = [
            Factor(
                (variable,), np.array([_operator_cost(each, i) for i in range(len(each.orders))])
            )
            for each, variable in self.variables.items()
        ]

    def charge(self, root_cost: _RootCost) -> None:
        fixed = frozenset(forms[0] for _, forms in root_cost.wants if len(set(forms)) == 1)
        choosers = [
            (self.variables[r], forms) for r, forms in root_cost.wants if len(set(forms)) > 1
        ]
        producer = self.variables.get(root_cost.producer)
        if not choosers:
            self._add(producer, None, root_cost.table((fixed,)))
        elif len(choosers) == 1:
            [(reader, forms)] = choosers
            self._add(producer, reader, root_cost.table(tuple([fixed | {form} for form in forms])))
        else:
            # Readers share a copy. A variable for the available forms keeps the tables pairwise.
            form_sets = _form_sets(
                fixed, root_cost.written, (f for _, forms in choosers for f in forms)
            )
            self.sizes.append(len(form_sets))
            available = len(self.sizes) - 1
            self._add(producer, available, root_cost.table(form_sets))
            for reader, forms in choosers:
                self._add(reader, available, _missing_form_costs(forms, form_sets))

    def _add(self, row: int | None, column: int | None, costs: NDArray[np.float64]) -> None:
        if row is not None and column is not None:
            rising = (
                Factor((row, column), costs) if row < column else Factor((column, row), costs.T)
            )
            self.factors.append(rising)
        elif (only := column if row is None else row) is not None:
            self.factors.append(Factor((only,), costs.reshape(-1)))


def _form_sets(
    fixed: frozenset[Form], written: frozenset[Form], asked: Iterable[Form]
) -> tuple[frozenset[Form], ...]:
    """The sets of forms worth having: all of them, or among many forms the small sets."""
    optional = [form for form in dict.fromkeys(asked) if form not in fixed]
    most = len(optional) if len(optional) <= 4 else 2 if len(optional) <= 8 else 1
    sets = (fixed.union(some) for n in range(most + 1) for some in combinations(optional, n))
    return tuple(dict.fromkeys([written, *filter(None, sets)]))


@lru_cache(maxsize=4096)
def _missing_form_costs(
    forms: tuple[Form, ...], form_sets: tuple[frozenset[Form], ...]
) -> NDArray[np.float64]:
    return np.array(
        [[IMPOSSIBLE * (form not in available) for available in form_sets] for form in forms]
    )
