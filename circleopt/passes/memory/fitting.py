"""The search for the smallest arena on tflite-micro, or for the cheapest model that fits one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from circleopt.analysis.work import macs
from circleopt.errors import CircleOptError, UsageError
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Node
from circleopt.passes.legalize.outputs import separate_outputs
from circleopt.passes.memory.bands import band_splits
from circleopt.passes.memory.offline_plan import (
    QUICK,
    best_plan,
    forget_plan,
    homes,
    is_frozen,
    store_better_plan,
)
from circleopt.passes.memory.order import arena_share, leanest_order
from circleopt.passes.memory.slices import slice_splits
from circleopt.passes.memory.splits import MAC_LEVELS, Choices, Split, Timeline
from circleopt.passes.memory.stripping import drop_unread_tensors
from circleopt.targets.tflite_micro_arena import Demand, aligned, arena

MAX_EXTRA_MACS = 0.15
MAC_PRICE = 0.1
"""In the search for the smallest arena, 10% more MACs must save 1% of it."""

TRIALS, FINALISTS = 12, 3
MAX_BUILT = 12_000  # operators, in all the trials for the smallest arena
THOROUGH = 15 * QUICK
MAX_SPLIT_OPERATORS = 5_000  # larger graphs are only planned

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


class Fitted(NamedTuple):
    """What fitting the arena did."""

    macs: int
    extra_macs: int
    steps: tuple[str, ...]

    def lines(self) -> Iterator[str]:
        more = f"{self.extra_macs / self.macs:.1%} more" if self.extra_macs > 0 else "no more"
        yield f"fitted with {more} MACs{':' if self.steps else ', as it was'}"
        yield from (f"  {step}" for step in self.steps)

    def as_json(self) -> dict[str, Any]:
        return {"macs": self.macs, "extra_macs": self.extra_macs, "steps": list(self.steps)}


def parse_budget(arena: str | int) -> int | None:
    """Bytes, or None for "min". As in linker scripts, k is 1024."""
    if arena == "min":
        return None
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?) ?(?:([km])i?)?b?", str(arena).lower())
    if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) <= 0:
        raise UsageError(f"the arena is 'min' or a size such as 98304, 96k or 1.5M, not {arena!r}")
    return size


class Recipe(NamedTuple):
    order: tuple[int, ...]
    splits: tuple[Split, ...] = ()


class _Trial(NamedTuple):
    required: int
    total: int
    macs: int
    recipe: Recipe
    effort: int
    operators: int
    gaps: int
    """What the plan takes beyond the most that is ever in use."""


def fit_arena(module: Module, budget: int | None) -> Fitted:
    """Make the arena as small as can be found, or with a budget, small enough at the least cost.

    Nothing may change the graphs afterwards, or the order and the offline plan are lost.
    """
    old, work = arena(module), sum(map(macs, module.main.operators()))
    untouched = Fitted(work, 0, ())
    if budget is not None and old.required <= budget:
        return untouched
    best = None if is_frozen(module) else _Search(module, work).best(budget)
    if best and (best.required, best.total) >= (old.required, old.total):
        best = None
    smallest = best.required if best else old.required
    if budget is not None and smallest > budget:
        raise CircleOptError(
            f"it does not fit an arena of {budget:,} bytes; the smallest found is {smallest:,}"
        )
    if best is None:
        return untouched
    apply_recipe(module, best.recipe)
    planned = store_better_plan(module, best.effort)
    return Fitted(work, best.macs, tuple(_steps(best.recipe, planned)))


def _steps(recipe: Recipe, planned: bool) -> Iterator[str]:
    if list(recipe.order) != sorted(recipe.order):
        yield "operators reordered"
    for split in recipe.splits:
        first, last = split.start, split.stop - 1
        which = f"operators {first} to {last}" if last > first else f"operator {first}"
        yield f"what was {which}, in {split.parts} {split.kind}"
    if planned:
        yield "an offline memory plan"


class _Search:
    """Estimates pick a few recipes; each is then built on a copy, planned and measured."""

    def __init__(self, module: Module, work: int) -> None:
        self.module, self.work = module, work
        self.trials: dict[tuple[Recipe, int], _Trial] = {}
        self.built = 0
        operators = module.main.operators()
        self.orders = [tuple(range(len(operators)))]
        self.splittable = len(operators) <= MAX_SPLIT_OPERATORS
        # A circular buffer ends the run early, so what comes before it must stay there.
        if self.splittable and not any(
            getattr(n, "custom_code", "") == "CIRCULAR_BUFFER" for n in operators
        ):
            index = {node: i for i, node in enumerate(operators)}
            lean = tuple(index[node] for node in leanest_order(module.main))
            self.orders = list(dict.fromkeys([*self.orders, lean]))

    def best(self, budget: int | None) -> _Trial:
        whole = [self._tried(Recipe(order), THOROUGH // 4) for order in self.orders]
        if budget is not None and (fits := [t for t in whole if t.required <= budget]):
            return fits[0]
        options = [self._choices(order) for order in self.orders if self.splittable]
        if budget is not None and (cheap := self._cheapest(options, budget)):
            return cheap
        self.built = 0
        finalists = [*whole, *self._smallest(options)]
        for each in sorted(finalists, key=self._promise)[:FINALISTS]:
            if self.built < MAX_BUILT and self._promise(each) < min(map(self._price, finalists)):
                finalists.append(self._polished(each))
        fits = [each for each in finalists if budget is not None and each.required <= budget]
        return min(fits, key=lambda each: each.macs) if fits else min(finalists, key=self._price)

    def _price(self, trial: _Trial) -> tuple[float, int]:
        return trial.required * (1 + MAC_PRICE * trial.macs / max(1, self.work)), trial.total

    def _promise(self, trial: _Trial) -> tuple[float, int]:
        """The price with a perfect plan."""
        gaps = trial.gaps
        return self._price(trial._replace(required=trial.required - gaps, total=trial.total - gaps))

    def _polished(self, trial: _Trial) -> _Trial:
        """Bands overwrite their input from one end; which end packs better is found by trying."""
        for index, split in list(enumerate(trial.recipe.splits))[:TRIALS]:
            if split.kind == "bands" and trial.gaps and self.built < MAX_BUILT:
                splits = list(trial.recipe.splits)
                splits[index] = split._replace(backward=True)
                turned = self._tried(trial.recipe._replace(splits=tuple(splits)), QUICK)
                trial = min(trial, turned, key=self._price)
        longer = self._tried(trial.recipe, THOROUGH) if trial.gaps else trial
        return min(trial, longer, key=self._price)

    def _tried(self, recipe: Recipe, effort: int) -> _Trial:
        if (recipe, effort) not in self.trials:
            module = self.module.copy()
            apply_recipe(module, recipe)
            demand = Demand(module)
            (head, bound, _), tail = best_plan(demand, effort), demand.persistent()
            required = aligned(max(head, demand.loading()) + tail)
            extra = sum(map(macs, module.main.operators())) - self.work
            trial = _Trial(
                required, head + tail, extra, recipe, effort, len(demand.needs), head - bound
            )
            self.trials[recipe, effort] = trial
        self.built += self.trials[recipe, effort].operators
        return self.trials[recipe, effort]

    def _choices(self, order: tuple[int, ...]) -> _Options:
        module = self.module.copy()
        apply_recipe(module, Recipe(order))
        graph, measured = module.main, arena(module)
        free = dict.fromkeys(graph.operators(), 0)
        for part, (whole, _) in homes(graph).items():
            copier = whole if part in whole.operands else getattr(part, "op", part)
            free[copier] += arena_share(part)
        timeline = Timeline(graph, [measured.over_time[n] - saved for n, saved in free.items()])
        floor = max(timeline.before[0], timeline.before[len(free)], measured.loading)
        limit = int(MAX_EXTRA_MACS * self.work)
        splits = [*slice_splits(timeline, floor), *band_splits(timeline, floor, limit)]
        choices = Choices(timeline.peaks, splits, limit)
        return _Options(
            order, choices, choices.heads[:, None] + choices.tails + measured.persistent
        )

    def _smallest(self, options: list[_Options]) -> list[_Trial]:
        prices = 1 + MAC_PRICE * MAX_EXTRA_MACS * np.arange(MAC_LEVELS + 1) / MAC_LEVELS
        ranked = sorted(
            (float(row.min()), index, head, int(row.argmin()))
            for index, each in enumerate(options)
            for head, row in enumerate(each.totals * prices)
        )
        trials: dict[Recipe, _Trial] = {}
        for estimate, index, head, level in ranked:
            best = min((self._price(each)[0] for each in trials.values()), default=np.inf)
            if len(trials) == TRIALS or 2 * self.built > MAX_BUILT or estimate >= 1.04 * best:
                break
            recipe = options[index].recipe(head, level)
            trials[recipe] = self._tried(recipe, QUICK)
        return list(trials.values())

    def _cheapest(self, options: list[_Options], budget: int) -> _Trial | None:
        """The fewest MACs, and then the fewest new operators, that the estimates let fit."""
        slack = 0.0
        for _ in range(TRIALS):
            fitting = [
                (int(level), float(each.choices.tails[head, level]), index, int(head))
                for index, each in enumerate(options)
                for head, level in np.argwhere(each.totals + slack <= budget)
            ]
            if not fitting:
                return None
            level, _, index, head = min(fitting)
            trial = self._tried(options[index].recipe(head, level), 3 * QUICK)
            if trial.required <= budget:
                return trial
            slack = budget + 1 - float(options[index].totals[head, level])
        return None


class _Options(NamedTuple):
    order: tuple[int, ...]
    choices: Choices
    totals: Any
    """The estimated arena, by head and by level of MACs."""

    def recipe(self, head: int, level: int) -> Recipe:
        return Recipe(self.order, self.choices.splits(head, level))


def apply_recipe(module: Module, recipe: Recipe) -> None:
    forget_plan(module)
    graph = module.main
    operators = graph.operators()
    order = [operators[index] for index in recipe.order]
    constants = {(n.type, n.ints): n for n in graph.nodes if _is_setting(n)}
    for split in reversed(recipe.splits):
        old = order[split.start : split.stop]
        new = split.build(old, split)
        graph.add(*filter(None, new[-1].operands), position=old[-1].position, stem="part")
        graph.replace(old[-1], new[-1])
        _share_settings(graph, new, constants)
        order[split.start : split.stop] = new
    graph.reorder([n for n in order if n.graph is graph])
    for each in module.graphs:
        separate_outputs(each)
        drop_unread_tensors(each)


def _is_setting(n: Node | None) -> TypeGuard[Const]:
    return isinstance(n, Const) and n.type.byte_count() <= 32 and n.ints is not None


def _share_settings(graph: Graph, operators: Sequence[Node], known: dict[Any, Any]) -> None:
    """Each tensor has a record in the arena, so equal sizes and paddings had better be one."""
    for n in operators:
        for index, x in enumerate(n.operands):
            if _is_setting(x):
                if (same := known.get((x.type, x.ints))) is None or same.graph is not graph:
                    same = known[x.type, x.ints] = x
                graph.set_operand(n, index, same)
                graph.erase_dead([x])
