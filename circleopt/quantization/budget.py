"""Finding the narrowest plan whose error is within a budget."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain

from circleopt.quantization.modes import Precision
from circleopt.quantization.plan import Plan, Unit, size_of

_MOST_UNITS = 64  # each takes a run of the model to rank
_SPENT = 0.95  # of the budget; what is left then is not worth another search


def within_budget(
    units: Sequence[Unit],
    precisions: Sequence[Precision],
    budget: float,
    error: Callable[[Plan], float],
    rough_error: Callable[[Plan], float],
) -> Plan:
    """From the widest precision down, narrows as many units as the budget allows.

    Those go first that add the least error for each byte. If nothing meets the budget, this
    gives the widest plan. `error` judges a plan, and `rough_error` only ranks the units.
    """
    if error(narrowest := _narrowed({}, units, precisions[0])) <= budget:
        return narrowest
    units = _merged(units)
    plan = _narrowed({}, units, precisions[-1])
    for precision in reversed(precisions[:-1]):
        if not units or error(plan) > _SPENT * budget:
            break
        if error(_narrowed(plan, units, precision)) > budget:
            units = _ranked(units, precision, rough_error)
            units = units[: _affordable(plan, units, precision, lambda p: error(p) > budget)]
        plan = _narrowed(plan, units, precision)
    return plan


def _narrowed(plan: Plan, units: Sequence[Unit], precision: Precision) -> Plan:
    return {**plan, **dict.fromkeys(chain(*units), precision)}


def _merged(units: Sequence[Unit]) -> list[Unit]:
    size = -(-len(units) // _MOST_UNITS)
    return [list(chain(*units[start : start + size])) for start in range(0, len(units), size)]


def _ranked(
    units: Sequence[Unit], precision: Precision, error: Callable[[Plan], float]
) -> list[Unit]:
    """Errors from different layers are nearly independent, so their squares add up."""
    floor = error({}) ** 2

    def price(unit: Unit) -> float:
        return (error(dict.fromkeys(unit, precision)) ** 2 - floor) / (size_of(unit) + 1)

    return sorted(units, key=price)


def _affordable(
    plan: Plan, units: Sequence[Unit], precision: Precision, exceeds: Callable[[Plan], bool]
) -> int:
    """How many of the first units can be narrowed. It is known that not all can."""
    counts = range(1, len(units))
    return bisect_left(counts, True, key=lambda n: exceeds(_narrowed(plan, units[:n], precision)))
