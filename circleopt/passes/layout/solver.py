"""Minimizing a sum of small cost tables over discrete variables, by eliminating them in turn.

This is exact while tables stay small, as they do on the narrow graphs of real models. Where one
would not, the variable is eliminated from parts of its tables separately, which only estimates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LARGEST_TABLE = 1 << 12


class Factor(NamedTuple):
    variables: tuple[int, ...]
    """In rising order, one for each axis of `costs`."""
    costs: NDArray[np.float64]


def minimize(sizes: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    """A value in range(size) for each variable, with the least total cost."""
    tables = dict(enumerate(factors))
    tables_of: list[list[int]] = [[] for _ in sizes]
    neighbours: list[set[int]] = [set() for _ in sizes]

    def enter(key: int, factor: Factor) -> None:
        tables[key] = factor
        for variable in factor.variables:
            tables_of[variable].append(key)
            neighbours[variable].update(factor.variables)

    for key, factor in enumerate(factors):
        enter(key, factor)
    next_key = len(factors)
    buckets: dict[int, list[Factor]] = {}
    queue = [(len(others), variable) for variable, others in enumerate(neighbours)]
    heapify(queue)
    while queue:
        degree, variable = heappop(queue)
        if variable in buckets or degree != len(neighbours[variable]):
            continue
        bucket = [tables.pop(key) for key in tables_of[variable] if key in tables]
        buckets[variable] = sums = list(_sums(bucket, sizes))
        for variables, costs in sums:
            axis = variables.index(variable)
            rest = variables[:axis] + variables[axis + 1 :]
            enter(next_key := next_key + 1, Factor(rest, np.minimum.reduce(costs, axis)))
        for other in neighbours[variable] - {variable}:
            neighbours[other].discard(variable)
            heappush(queue, (len(neighbours[other]), other))

    values = [0] * len(sizes)
    for variable, sums in reversed(buckets.items()):
        rows = [
            costs[tuple([slice(None) if v == variable else values[v] for v in variables])]
            for variables, costs in sums
        ]
        values[variable] = int(sum(rows[1:], rows[0]).argmin()) if rows else 0
    return values


def _sums(bucket: list[Factor], sizes: Sequence[int]) -> Iterator[Factor]:
    """The factors added up into one, or into several where one would be too large."""
    parts: list[tuple[set[int], list[Factor]]] = []
    for factor in bucket:
        for scope, members in parts[-4:]:
            if prod([sizes[v] for v in scope.union(factor.variables)]) <= LARGEST_TABLE:
                scope.update(factor.variables)
                members.append(factor)
                break
        else:
            parts.append((set(factor.variables), [factor]))
    for scope, members in parts:
        variables = tuple(sorted(scope))
        terms = [
            costs.reshape([sizes[v] if v in own else 1 for v in variables])
            for own, costs in members
        ]
        yield Factor(variables, sum(terms[1:], terms[0]))
