"""What a choice of orders costs, and the cheapest choice.

A root pays its bytes and a price for each memory order that a reader wants and its producer does
not make, and a smaller price for each further shape that such an order is wanted in.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from circleopt.analysis.axes import Perm
from circleopt.analysis.constants import stored_constant
from circleopt.nodes import Elementwise, Input, Output
from circleopt.passes.layout.network import Network, Operator, Root
from circleopt.passes.layout.solver import Factor, minimize
from circleopt.types import Shape

# In bytes.
TRANSPOSE_PRICE = 64.0
RESHAPE_PRICE = 16.0
RESPELLING_PRICE = 1e-4  # among equal plans, leave operators as written
IMPOSSIBLE = 1e30

DYNAMIC_SIZE = 32  # what an axis of unknown size counts as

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


def cheapest_plan(network: Network, frozen: Collection[Root], transpose_price: float) -> Plan:
    """The best orders; a frozen root is not to be copied in any way that it is not already."""
    problem = _Problem([each for each in network.operators.values() if len(each.orders) > 1])
    if not problem.variables:
        return {}
    bills = [
        _Bill(root, transpose_price, root in frozen)
        for root in network.roots.values()
        if root.reads and not stored_constant(root.node)
    ]
    for bill in bills:
        problem.charge(bill)
    values = minimize(problem.sizes, problem.factors)
    chosen = {each: values[v] for each, v in problem.variables.items() if values[v]}
    # The solver's sum can be an estimate, so the plan has to prove itself.
    gain = sum(bill.total({}) - bill.total(chosen) for bill in bills)
    gain += sum(_surcharge(each, 0) - _surcharge(each, index) for each, index in chosen.items())
    return {each: each.orders[index] for each, index in chosen.items()} if gain > 0 else {}


def _surcharge(operator: Operator, index: int) -> float:
    assert operator.rule is not None
    extra = RESHAPE_PRICE * operator.rule.extra_ops(operator.orders[index])
    return extra + RESPELLING_PRICE * (index > 0)


class _Bill:
    """What one root costs, for each order of its producer and of its readers."""

    def __init__(self, root: Root, transpose_price: float, frozen: bool) -> None:
        producer = self.producer = root.producer
        self.made = tuple([form_of(root, root.made(o), producer.loose) for o in producer.orders])
        self.wants = [
            (read.reader, tuple([form_of(root, read.wanted(o), read.loose) for o in orders]))
            for read in root.reads
            for orders in [read.reader.orders]
        ]
        self.price = root.node.type.byte_count(DYNAMIC_SIZE) + transpose_price + _intrusion(root)
        self.written = frozenset(forms[0] for _, forms in self.wants)
        self.frozen = frozen

    def table(self, stocks: tuple[frozenset[Form], ...]) -> NDArray[np.float64]:
        """For each order of the producer, what it costs to have each set of forms in stock."""
        costs = _priced(self.made, stocks, self.price)
        if self.frozen:
            new = costs > 0
            new[0] &= [not stock <= self.written for stock in stocks]
            return np.where(new, IMPOSSIBLE, costs)
        return costs

    def total(self, chosen: Mapping[Operator, int]) -> float:
        stock = frozenset(forms[chosen.get(reader, 0)] for reader, forms in self.wants)
        return float(self.table((stock,))[chosen.get(self.producer, 0), 0])


def _intrusion(root: Root) -> int:
    """Breaks ties: a Transpose is least in the way of fusions at the edge of the graph."""
    readers = [read.reader.node for read in root.reads]
    if isinstance(root.node, Input) or any(isinstance(node, Output) for node in readers):
        return 0
    return 2 if any(isinstance(node, Elementwise) for node in readers) else 1


@lru_cache(maxsize=4096)
def _priced(
    made: tuple[Form, ...], stocks: tuple[frozenset[Form], ...], price: float
) -> NDArray[np.float64]:
    transposes, reshapes = _copies(made, stocks)
    costs: NDArray[np.float64] = price * transposes + RESHAPE_PRICE * reshapes
    return costs


@lru_cache(maxsize=4096)
def _copies(made: tuple[Form, ...], stocks: tuple[frozenset[Form], ...]) -> NDArray[np.float64]:
    """How many Transposes, and how many Reshapes, lead from each form made to each stock."""
    counts = np.zeros((2, len(made), len(stocks)))
    for column, stock in enumerate(stocks):
        shapes: dict[Perm, set[Shape | None]] = {}
        for memory, shape in stock:
            shapes.setdefault(memory, set()).update([] if shape is None else [shape])
        beyond_first = sum(max(len(each) - 1, 0) for each in shapes.values())
        for row, (memory, shape) in enumerate(made):
            unlike = shape is not None and bool(shapes.get(memory)) and shape not in shapes[memory]
            counts[:, row, column] = len(shapes) - (memory in shapes), beyond_first + unlike
    return counts


class _Problem:
    """Cost tables over the orders of operators, and over the stocks of roots with many readers."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.variables = {operator: index for index, operator in enumerate(operators)}
        self.sizes = [len(operator.orders) for operator in operators]
        self.factors = [
            Factor((variable,), np.array([_surcharge(each, i) for i in range(len(each.orders))]))
            for each, variable in self.variables.items()
        ]

    def charge(self, bill: _Bill) -> None:
        fixed = frozenset(forms[0] for _, forms in bill.wants if len(set(forms)) == 1)
        choosers = [(self.variables[r], forms) for r, forms in bill.wants if len(set(forms)) > 1]
        producer = self.variables.get(bill.producer)
        if not choosers:
            self._add(producer, None, bill.table((fixed,)))
        elif len(choosers) == 1:
            [(reader, forms)] = choosers
            self._add(producer, reader, bill.table(tuple([fixed | {form} for form in forms])))
        else:
            # Readers share a copy. A variable for what is in stock keeps the tables pairwise.
            stocks = _stocks(fixed, bill.written, (f for _, forms in choosers for f in forms))
            self.sizes.append(len(stocks))
            stock = len(self.sizes) - 1
            self._add(producer, stock, bill.table(stocks))
            for reader, forms in choosers:
                self._add(reader, stock, _shortages(forms, stocks))

    def _add(self, row: int | None, column: int | None, costs: NDArray[np.float64]) -> None:
        if row is not None and column is not None:
            rising = (
                Factor((row, column), costs) if row < column else Factor((column, row), costs.T)
            )
            self.factors.append(rising)
        elif (only := column if row is None else row) is not None:
            self.factors.append(Factor((only,), costs.reshape(-1)))


def _stocks(
    fixed: frozenset[Form], written: frozenset[Form], asked: Iterable[Form]
) -> tuple[frozenset[Form], ...]:
    """The sets of forms worth having: all of them, or among many forms the small sets."""
    optional = [form for form in dict.fromkeys(asked) if form not in fixed]
    most = len(optional) if len(optional) <= 4 else 2 if len(optional) <= 8 else 1
    sets = (fixed.union(some) for n in range(most + 1) for some in combinations(optional, n))
    return tuple(dict.fromkeys([written, *filter(None, sets)]))


@lru_cache(maxsize=4096)
def _shortages(forms: tuple[Form, ...], stocks: tuple[frozenset[Form], ...]) -> NDArray[np.float64]:
    return np.array([[IMPOSSIBLE * (form not in stock) for stock in stocks] for form in forms])
