"""All that is wrong with a model, and all that a target would reject."""

from __future__ import annotations

import warnings
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from circleopt import files, validate
from circleopt.driver.fixed_shapes import spared_by_fixed_shapes
from circleopt.driver.optimize import optimize
from circleopt.errors import Problem
from circleopt.module import Module
from circleopt.report.fit import fixed_by
from circleopt.rewriting.internal import without_internal
from circleopt.targets.target import Target, find_target, rejections


class Findings(NamedTuple):
    faults: list[Problem]
    rejections: list[Problem]
    """The operators that the target cannot run."""
    warnings: list[Problem]
    fixable: set[Problem]
    """The rejections that optimizing for the target would fix."""
    spared_by_fixed_shapes: int = 0
    """How many of the others would go if the inputs had no dynamic axes."""

    @property
    def problems(self) -> list[Problem]:
        return self.faults + self.rejections

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        fields = ("subgraph", "operator", "op", "name")
        problems = [
            {**{field: getattr(problem, field) for field in fields}, "reasons": [*problem.reasons]}
            for problem in self.problems
        ]
        for entry, rejection in zip(problems[len(self.faults) :], self.rejections, strict=True):
            entry["fixable"] = rejection in self.fixable
        spared = self.spared_by_fixed_shapes
        hint = {"spared_by_fixed_shapes": spared} if spared else {}
        return {"ok": self.ok, "problems": problems, **hint}


def check(
    model: Module | files.Path | bytes,
    *,
    target: Target | str | None = None,
    drop_unknown_fields: bool = False,
) -> Findings:
    """List a model's structural faults and, given a `target`, what that device would reject.

    A file may have faults that `load` refuses; only one that is no model at all raises.
    """
    target = None if target is None else find_target(target)
    found: list[Problem] = []
    module = (
        model if isinstance(model, Module) else files.salvage(model, found, drop_unknown_fields)
    )
    whole = all(problem.warning for problem in found)
    found += validate.problems(module)
    found.sort(key=lambda p: [-1 if i is None else i for i in (p.subgraph, p.operator)])
    faults, rejected = [problem for problem in found if not problem.warning], []
    if target is not None and whole:
        # A target's rules are written for well-formed models.
        with suppress(Exception) if faults else nullcontext():
            rejected = rejections(module := without_internal(module), target)
    refusals = [problem for problem in rejected if not problem.warning]
    notes = [problem for problem in found + rejected if problem.warning]
    if target is None or faults or not refusals:
        return Findings(faults, refusals, notes, set())
    with warnings.catch_warnings(action="ignore"):
        fixable = fixed_by(lambda trial: optimize(trial, target=target), module, target)
    spared = spared_by_fixed_shapes(module, target, len(refusals) - len(fixable))
    return Findings(faults, refusals, notes, fixable, spared)
