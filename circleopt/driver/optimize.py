"""`optimize`: the passes, and all that guards and measures them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from circleopt.driver.flags import add_profile_data, edit_interface
from circleopt.driver.stages import reason_to_leave, run_stages, select_stages
from circleopt.errors import CircleOptWarning, UsageError, warn
from circleopt.files import Path, blaming, require_writable, write_atomically
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.passes.circle2circle import EDITS, SETTINGS
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.report.fit import Fit
from circleopt.report.summary import Figures, Summary
from circleopt.rewriting.runner import Pass, PhaseListener
from circleopt.shape_infer import infer_untyped
from circleopt.targets.selection import select_target
from circleopt.targets.target import Target, find_target
from circleopt.validate import guarding
from circleopt.verification.verdict import VerificationError

if TYPE_CHECKING:
    from circleopt.verification.samples import Data
    from circleopt.verification.verdict import Verdict


def optimize(
    module: Module,
    passes: Iterable[str | Pass] | None = None,
    *,
    skip: Iterable[str] = (),
    target: Target | str | None = None,
    partition: bool = False,
    verify: bool | Path = False,
    data: Data | None = None,
    report: Path | None = None,
    listeners: Iterable[PhaseListener] = (),
) -> Summary:
    """Change `module` into a faster one that gives the same answers.

    `passes`, given by name or as objects, run in place of the default pipeline; `skip` names
    passes to leave out. With a `target`, nothing is made that it rejects, and what it rejects is
    replaced where that is possible; `partition` then outlines what it runs into functions.

    `verify` compares the result on LiteRT with the module as it was, or with the file that it
    names, on `data` if given. Unless they agree, VerificationError names the pass to blame.
    `report` names a file for an HTML page on the run.
    """
    if isinstance(passes, str) or isinstance(skip, str):
        raise UsageError("give pass names in a list, even a single one")
    if partition and target is None:
        raise UsageError("partitioning needs a target")
    if data is not None and not verify:
        raise UsageError("input data is only used to verify")
    flags, passes = _split_flags(passes)
    stages = select_stages(passes, skip)
    target = None if target is None else find_target(target)
    if report is not None:
        require_writable(report)
    change = partial(_change, stages=stages, target=target, partition=partition)

    with ExitStack() as guards:
        if "mute_warnings" in flags:
            guards.enter_context(
                warnings.catch_warnings(action="ignore", category=CircleOptWarning)
            )
        module.gather_graphs()
        for graph in reversed(module.graphs):
            infer_untyped(graph)
        before, tally = Figures.of(module), _Tally()
        if "disable_validation" not in flags:
            guards.enter_context(guarding(module, refuse=bool(stages or target)))
        if "generate_profile_data" in flags:
            add_profile_data(module)
        if flags & EDITS.keys():
            edit_interface(module, flags)
            verify = bool(verify)  # the file no longer has this interface
        original = module.copy() if verify else module
        listeners = [tally, *listeners]
        if report is not None:
            from circleopt.report import html

            listeners.append(history := html.History(module))
        if regions := change(module, listeners):
            tally.changes["partition"] = regions
        verdict = (
            _compared(original if verify is True else verify, module, data) if verify else None
        )

    fit = None if target is None else Fit.of(module, target)
    summary = Summary(before, Figures.of(module), dict(tally.changes), fit, verdict)
    if report is not None:
        with blaming(report):
            write_atomically(report, [html.render(history, summary).encode()])
    if verdict is not None and not verdict.ok:
        from circleopt.driver.bisection import first_breaking_change

        culprit = first_breaking_change(original, change, data=data)
        message = f"{verdict}\n{culprit}" if culprit else str(verdict)
        raise VerificationError(message, verdict, culprit.pass_name if culprit else None)
    return summary


def _split_flags(passes: Iterable[str | Pass] | None) -> tuple[set[str], list[str | Pass] | None]:
    """Take out circle2circle's edits and settings. Settings alone leave the default pipeline."""
    if passes is None:
        return set(), None
    named = list(passes)
    flags = {each for each in named if isinstance(each, str) and each in (*EDITS, *SETTINGS)}
    rest = [each for each in named if not (isinstance(each, str) and each in flags)]
    return flags, None if flags and not rest and flags <= SETTINGS.keys() else rest


def _change(
    module: Module,
    listeners: Sequence[PhaseListener],
    stages: Sequence[Sequence[Pass]],
    target: Target | None,
    partition: bool,
) -> int:
    """Returns how many regions were outlined."""
    if target is None:
        run_stages(module, stages, select_target(module.format), listeners)
        return 0
    from circleopt.passes.legalize.legalizer import legalizing_stages
    from circleopt.passes.legalize.partition import outline_regions

    stages = legalizing_stages(stages, target)
    run_stages(module, stages, select_target(module.format, target), listeners)
    return outline_regions(module, target) if partition and not reason_to_leave(module) else 0


def _compared(reference: Module | Path, module: Module, data: Data | None) -> Verdict:
    from circleopt.verification.reference import verify

    verdict = verify(reference, module, data=data)
    for warning in verdict.warnings:
        warn(warning)
    return verdict


class _Tally(PhaseListener):
    def __init__(self) -> None:
        self.changes: Counter[str] = Counter()

    def changed(self, current: Pass, node: Node | None) -> None:
        if current is not infer_shapes:
            self.changes[current.name] += 1
