"""`optimize`: the passes, and all that guards and measures them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from circleopt.driver.flags import add_profile_data, edit_interface
from circleopt.driver.memory import shrink, target_for
from circleopt.driver.promises import GuardedRun
from circleopt.driver.stages import Plan, reason_to_leave, select_passes, spare_bytes
from circleopt.errors import CircleOptWarning, UsageError, warn
from circleopt.files import Path, blaming, require_writable, write_atomically
from circleopt.module import Module
from circleopt.nodes.base import OPERATORS
from circleopt.passes.circle2circle import EDITS, SETTINGS
from circleopt.passes.pipeline import FOR_IMPORTED
from circleopt.report.arena import ArenaUse
from circleopt.report.fit import Fit
from circleopt.report.summary import Figures, Requirements, Summary
from circleopt.rewriting.internal import without_internal
from circleopt.rewriting.runner import Pass, PhaseListener
from circleopt.shape_infer import infer_untyped
from circleopt.targets.selection import (
    Combined,
    default_target,
    format_owner,
    plain_target,
    wanted_target,
)
from circleopt.targets.target import Target, find_target, rejections
from circleopt.validate import guarding
from circleopt.verification import engines
from circleopt.verification.verdict import VerificationError

if TYPE_CHECKING:
    from circleopt.report.html import History
    from circleopt.verification.reference import Options
    from circleopt.verification.samples import Data
    from circleopt.verification.verdict import Verdict


def optimize(
    module: Module,
    passes: Iterable[str | Pass] | None = None,
    *,
    skip: Iterable[str] = (),
    target: Target | str | None = None,
    partition: bool = False,
    signatures: Mapping[str, Mapping[str, int]] | None = None,
    arena: str | int | None = None,
    strip: bool = False,
    verify: bool | Path = False,
    data: Data | None = None,
    report: Path | None = None,
    listeners: Iterable[PhaseListener] = (),
    progress: Callable[[str], object] | None = None,
) -> Summary:
    """Change `module` into a faster one that gives the same answers.

    `passes`, given by name or as objects, run in place of the default pipeline; `skip` names
    passes to leave out. With a `target`, nothing is made that it rejects, and what it rejects is
    replaced where that is possible; `partition` then outlines what it runs into functions.
    `signatures` gives, by name, the axis sizes of fixed-shape forms that share the weights.

    `arena` is "min" or a size, and fits the model to tflite-micro's memory; `strip` drops all that
    the runtime does not read.

    `verify` compares the result on LiteRT with the module as it was, or with the file that it
    names, on `data` if given. Unless they agree, VerificationError names the pass to blame.
    `progress` is told of each step of that.
    `report` names a file for an HTML page on the run.
    """
    if isinstance(passes, str) or isinstance(skip, str):
        raise UsageError("give pass names in a list, even a single one")
    if partition and target is None:
        raise UsageError("partitioning needs a target")
    if data is not None and not verify:
        raise UsageError("input data is only used to verify")
    if verify:
        engines.BUILTIN.require()  # before the work, and not after it
    flags, passes = _split_flags(passes)
    listeners = list(listeners)
    plan = select_passes(passes, skip)
    if passes is None and not module.imported:
        plan = plan.without({each.name for each in FOR_IMPORTED})
    target = target_for(arena, target)
    target = None if target is None else find_target(target)
    if report is not None:
        require_writable(report)
    if partition and target and target.memory:
        raise UsageError(f"{target.name} cannot load the calls that partitioning makes")

    with ExitStack() as guards:
        if "mute_warnings" in flags:
            guards.enter_context(
                warnings.catch_warnings(action="ignore", category=CircleOptWarning)
            )
        module.gather_graphs()
        for graph in reversed(module.graphs):
            infer_untyped(graph)
        before = Figures.of(module, target)
        if "disable_validation" not in flags:
            guards.enter_context(guarding(module, refuse=bool(plan.general or target)))
        if "generate_profile_data" in flags:
            add_profile_data(module)
        if flags & EDITS.keys():
            edit_interface(module, flags)
            verify = bool(verify)  # the file no longer has this interface
        original = module.copy() if verify else module
        stored = Requirements.of(module)
        refused = [] if target is None else rejections(without_internal(module), target)
        held = _held(without_internal(module), target, named=passes is not None)
        resizable = plan.resizable and held.resizes and not module.fixed_sizes
        plan = plan._replace(legalizes=target is not None, resizable=resizable)
        if passes is None:
            plan = plan._replace(spare_bytes=spare_bytes(module))
        if strip and held.firmware and not module.imported:
            plan = plan._replace(forbidden=frozenset(OPERATORS.keys() - stored.operators))
        changes: Counter[str] = Counter()
        if signatures is not None:
            from circleopt.edit.signatures import check_signatures, set_signatures

            # Fold into the weights first, while they have one reader; shared ones stay as they are.
            check_signatures(module, signatures)
            early = plan._replace(tune=(), legalizes=False, may_fix_sizes=False)
            changes.update(_change(module, early, held, False, lambda: listeners))
            for each in dict.fromkeys((module, original)):
                set_signatures(each, signatures)
            plan, verify = plan._replace(resizable=False), bool(verify)
        histories: list[History] = []

        def listening() -> list[PhaseListener]:
            if report is not None:
                from circleopt.report.html import History

                histories[:] = [History(module)]
            return [*listeners, *histories]

        changes.update(_change(module, plan, held, partition, listening))
        if (fitted := shrink(module, held, arena, strip)) and fitted.steps:
            changes["fit_arena"] = len(fitted.steps)
        reference = original if isinstance(verify, bool) else verify
        options: Options = {"target": target, "progress": progress, "imported": original}
        options["fixed_sizes"] = module.fixed_sizes or not resizable
        verdict = _compared(reference, module, data, options) if verify else None

    fit = None if target is None else Fit.of(module, target, refused)
    summary = Summary(
        before,
        Figures.of(module, target),
        dict(changes),
        fit,
        verdict,
        _runtimes(module, held),
        Requirements.of(module).beyond(stored),
        ArenaUse.of(module, target),
        fitted,
    )
    if report is not None:
        from circleopt.report.html import render

        with blaming(report):
            write_atomically(report, [render(histories[0], summary).encode()])
    if verdict is not None and not verdict.ok:
        from circleopt.driver.bisection import first_breaking_change

        def change(copy: Module, watchers: Sequence[PhaseListener]) -> object:
            return _change(copy, plan, held, partition, lambda: watchers)

        culprit = first_breaking_change(original, change, reference=reference, data=data, **options)
        message = f"{verdict}\n{culprit}" if culprit else str(verdict)
        raise VerificationError(message, verdict, culprit.pass_name if culprit else None)
    return summary


def _split_flags(passes: Iterable[str | Pass] | None) -> tuple[set[str], list[str | Pass] | None]:
    """Take out circle2circle's edits and settings. As there, they run no pass by themselves."""
    if passes is None:
        return set(), None
    named = list(passes)
    flags = {each for each in named if isinstance(each, str) and each in (*EDITS, *SETTINGS)}
    return flags, [each for each in named if not (isinstance(each, str) and each in flags)]


def _held(module: Module, wanted: Target | None, named: bool) -> Combined:
    if wanted is not None:
        return wanted_target(module, wanted)
    return plain_target(module.format) if named else default_target(module)


def _change(
    module: Module,
    plan: Plan,
    target: Combined,
    partition: bool,
    listeners: Callable[[], Sequence[PhaseListener]],
) -> dict[str, int]:
    """Returns how many changes each pass made."""
    reason = reason_to_leave(module)
    if reason or not (plan.general or plan.legalizes):
        if reason and (plan.general or plan.legalizes):
            warn(f"not optimized: {reason}")
        listeners()
        return {}
    run = GuardedRun(module, target, listeners)
    changes = dict(run.run(plan))
    module.fixed_sizes |= run.binds_sizes
    if partition:
        from circleopt.passes.legalize.partition import outline_regions

        if regions := outline_regions(module, target.lead):
            changes["partition"] = regions
    return changes


def _runtimes(module: Module, target: Combined) -> tuple[str, ...]:
    owner = format_owner(module.format)
    kept = (
        t
        for t in target.members
        if t is owner
        or (t in target.whole and (not target.tolerated[t] or t.accepts(module)))
        or (t is target.lead and (t.fallback or t.accepts(module)))
    )
    return tuple(each.name for each in kept)


def _compared(
    reference: Module | Path, module: Module, data: Data | None, options: Options
) -> Verdict:
    from circleopt.verification.reference import verify

    verdict = verify(reference, module, data=data, **options)
    for warning in verdict.warnings:
        warn(warning)
    return verdict
