"""The promises that only a whole result can keep, and running again when one is broken.

A rewrite sees one place. Whether the arena grows, a new kind of operator has earned its place, or
a device now rejects an operator that no rewrite touched shows only in the end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from circleopt.driver.memory import fits_by_plan
from circleopt.driver.stages import Plan, run_stages
from circleopt.errors import warn
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.passes.legalize.outputs import aliased_outputs, separate_outputs
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.rewriting.context import Context
from circleopt.rewriting.internal import without_internal
from circleopt.rewriting.runner import NoFixpointError, Pass, PhaseListener
from circleopt.targets.selection import Combined
from circleopt.targets.target import Target

_WORTH_A_KIND = 0.9  # of the model's cost


class Tally(PhaseListener):
    """Counts the changes of each pass."""

    def __init__(self) -> None:
        self.changes: Counter[str] = Counter()

    def changed(self, current: Pass, node: Node | None) -> None:
        if current is not infer_shapes:
            self.changes[current.name] += 1


def operator_kinds(module: Module) -> Counter[str]:
    return Counter(n.code for graph in module.graphs for n in graph.nodes if n.code)


def _as_saved(module: Module) -> Module:
    """Saving adds a Reshape for an output whose tensor has another name already."""
    module = without_internal(module)
    if any(map(aliased_outputs, module.entry_graphs())):
        for graph in (module := module.copy()).entry_graphs():
            separate_outputs(graph)
    return module


class _Outcome(NamedTuple):
    plan: Plan
    changes: Counter[str]
    operators: Counter[str]
    cost: float
    doubtful_kinds: set[str]
    """New ones, of which no single rewrite has shown that they save operators."""


class GuardedRun:
    """`listeners` is asked before each attempt, and hears that attempt."""

    def __init__(
        self, module: Module, target: Combined, listeners: Callable[[], Sequence[PhaseListener]]
    ) -> None:
        self.module, self.target, self.listeners = module, target, listeners
        stored = _as_saved(module)
        self.operators = operator_kinds(stored)
        self.memory = target.firmware.memory if target.firmware else None
        self.budget = self.memory(stored) if self.memory else 0
        self.tolerated = target.tolerated
        self.undo = module.checkpoint()
        self.attempts, self.binds_sizes = 0, False

    def run(self, plan: Plan) -> Counter[str]:
        """Run the plan, less what breaks a promise. Returns how many changes each pass made."""
        try:
            return self._run(plan)
        except NoFixpointError as error:
            # Passes that the user has named against each other are the user's to choose from.
            rivals = [p.name for p in (*plan.general, *plan.tune) if p.name in error.passes]
            if not rivals or not (plan.tune or "legalize" in error.passes):
                raise
            warn(f"skipped {', '.join(rivals)}, which found no fixpoint; please report this")
            return self.run(plan.without(rivals))

    def _run(self, plan: Plan) -> Counter[str]:
        plan = plan._replace(repairs={} if self.module.imported else self._lucky())
        first = self._with_earned_kinds(plan)
        if not self.tolerated or not first.changes or self._keeps_promises():
            return first.changes
        if rejecting := self._wronged(_as_saved(self.module)):
            repairs = {**plan.repairs, **{each: self.tolerated[each] for each in rejecting}}
            repaired = self._with_earned_kinds(first.plan._replace(repairs=repairs))
            if repaired.operators != self.operators and self._keeps_promises():
                return repaired.changes
        # Give up one pass, and failing that more and more; a late pass before an early one.
        order = [each.name for each in (*plan.general, *plan.tune)] + ["fix_sizes"]
        suspects = [name for name in reversed(order) if name in first.changes]
        singles = ([name] for name in suspects)
        for skipped in chain(singles, (suspects[:n] for n in range(2, len(suspects) + 1))):
            outcome = self._with_earned_kinds(first.plan.without(skipped))
            if not outcome.changes or self._keeps_promises():
                return outcome.changes
        self.undo()
        self.listeners()
        return Counter()

    def _lucky(self) -> dict[Target, set[object]]:
        """The runtimes that may get the input right by luck, which no change is sure to keep,
        each with the faults that may stay.

        An accelerator does if what it computes wrongly lies in a part that it leaves to the host.
        """
        found = {}
        for target, kinds in self.tolerated.items():
            known = {kind for kind in kinds if not hasattr(kind, "silent")}
            if known and (known != kinds or target in self.target.whole):
                found[target] = known
        return found

    def _attempt(self, plan: Plan) -> _Outcome:
        if self.attempts:
            self.undo()
        self.attempts += 1
        context, tally = Context(self.module.graphs, self.target), Tally()
        context.fits_memory = self._fits_memory if self.memory else None
        self.binds_sizes = run_stages(self.module, plan, context, [tally, *self.listeners()])
        if not self.binds_sizes and "fix_sizes" not in tally.changes:
            plan = plan.without(["fix_sizes"])  # later attempts need not rehearse that again
        operators = operator_kinds(self.module)
        doubtful = operators.keys() - self.operators.keys()
        if operators.total() < self.operators.total():
            doubtful &= context.other_kinds - context.saving_kinds
        if not self.memory or not (doubtful or plan.forbidden):
            return _Outcome(plan, tally.changes, operators, 0, set())
        cost = sum(self.target.cost(n) for g in self.module.graphs for n in g.nodes if n.code)
        return _Outcome(plan, tally.changes, operators, cost, doubtful)

    def _with_earned_kinds(self, plan: Plan) -> _Outcome:
        """Firmware links each kind of operator. A new one must save operators, or much time."""
        best = last = self._attempt(plan)
        if len(best.doubtful_kinds) > 1:  # mostly none is needed, which one attempt shows
            last = self._without_kinds(best, best.doubtful_kinds)
            best = best if self._earns(best, last) else last
        earned: set[str] = set()
        while kind := min(best.doubtful_kinds - earned - best.plan.forbidden, default=None):
            last = self._without_kinds(best, {kind})
            if self._earns(best, last):
                earned.add(kind)
            else:
                best = last
        return best if last is best else self._attempt(best.plan)

    def _without_kinds(self, outcome: _Outcome, kinds: set[str]) -> _Outcome:
        return self._attempt(outcome.plan._replace(forbidden=outcome.plan.forbidden | kinds))

    def _earns(self, with_kinds: _Outcome, without: _Outcome) -> bool:
        count = with_kinds.operators.total()
        gains = count < without.operators.total() or with_kinds.cost < _WORTH_A_KIND * without.cost
        return gains and count < self.operators.total()

    def _fits_memory(self) -> bool:
        return not self.memory or self.memory(self.module) <= self.budget

    def _keeps_promises(self) -> bool:
        saved = _as_saved(self.module)
        if self._wronged(saved) or self._links_more_for_nothing(saved):
            return False
        if not self.memory or self.memory(saved) <= self.budget:
            return True
        return fits_by_plan(self.module, self.target, self.budget)

    def _links_more_for_nothing(self, saved: Module) -> bool:
        """Forbidding a kind does not stop saving, or a repair, from adding it."""
        operators = operator_kinds(saved)
        new = operators.keys() - self.operators.keys()
        return bool(self.memory and new) and operators.total() >= self.operators.total()

    def _wronged(self, saved: Module) -> list[Target]:
        """The targets that find a kind of fault which the input did not have."""
        tolerated = self.tolerated.items()
        return [each for each, kinds in tolerated if not kinds.issuperset(each.fault_kinds(saved))]
