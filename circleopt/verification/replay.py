"""Making model A's calls on model B, on each runtime, and keeping the score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from circleopt.types.dtype import Array
from circleopt.verification import engines, noise
from circleopt.verification.child import RunError
from circleopt.verification.comparison import Difference
from circleopt.verification.edge_cases import Kind
from circleopt.verification.engines import Runtime
from circleopt.verification.interfaces import Twins, UnlikeError
from circleopt.verification.recording import Session
from circleopt.verification.sensitivity import Sensitivity
from circleopt.verification.staging import Model, Stage
from circleopt.verification.verdict import CANNOT_RUN_B, OutputCheck, Status, Verdict


class Replay:
    def __init__(
        self,
        stage: Stage,
        a: Model,
        b: Model,
        twins: Twins,
        sensitivity: Sensitivity,
        progress: Callable[[str], object],
    ) -> None:
        self._stage, self._a, self._b, self._twins = stage, a, b, twins
        self._sensitivity, self._progress = sensitivity, progress
        self._worst: dict[tuple[str | None, int, str], Difference] = {}
        self._worst_set_aside = self._worst.copy()
        self._ran = dict.fromkeys([b.runtime], False)
        self._refusals: dict[Runtime, str] = {}
        self._set_aside = self._calls = 0
        self._needs_xnnpack = False
        """Whether B is a conversion for LiteRT, which must load as LiteRT is mostly used."""
        self.proven: set[str | None] = set()
        """The signatures for which an ordinary call has passed."""
        self.warnings: list[str] = []
        self.failure: tuple[Status, str | None] | None = None

    @cached_property
    def _shared(self) -> frozenset[int]:
        return self._sensitivity.shared_with(self._b)

    def play(self, session: Session, others: Sequence[Runtime]) -> None:
        """Compare on B's own runtime, and then on the `others`, until something fails."""
        for_litert = bool(self._b.module and self._b.module.format == "tflite")
        self._needs_xnnpack = not self._a.module and for_litert and others == [engines.XNNPACK]
        for runtime in (None, *others):
            if self.failure is None and (runtime is None or _suits(runtime, session, self._ran)):
                self._progress(
                    f"verifying on {(runtime or self._b.runtime).title}: {session.title}"
                )
                if (answers := self._answers(session, runtime)) is None and runtime is None:
                    return
                if answers is not None:
                    self._score(session, answers, runtime)

    def _answers(self, session: Session, runtime: Runtime | None) -> list[list[Array]] | None:
        if runtime and runtime not in session.elsewhere:
            session.elsewhere[runtime] = None
            with suppress(RunError):
                if self._a.module:
                    calls = [step.call for step in session]
                    session.elsewhere[runtime] = self._stage.run(self._a, calls, runtime)
        calls = [self._twins[step.entry.signature].call(step.inputs) for step in session]
        try:
            answers = self._stage.run(self._b, calls, runtime)
        except RunError as error:
            if error.timed_out:
                raise
            self._refused(session, runtime, error)
            return None
        self._ran[runtime or self._b.runtime] = True
        if (ours := len(session[0].outputs)) != (theirs := len(answers[0])):
            raise UnlikeError(f"A gives {ours} outputs, B {theirs}")
        return answers

    def _refused(self, session: Session, runtime: Runtime | None, error: RunError) -> None:
        title = (runtime or self._b.runtime).title
        if session.resized and not (session.resized == "batch" and _follows_batch(session)):
            return  # B may fix a size on purpose, as long as it says so
        if runtime and session.elsewhere[runtime] is None:
            self._refusals.setdefault(runtime, str(error))
        elif not runtime and not self._ran[self._b.runtime]:
            self.failure = "unverified", f"{title} {CANNOT_RUN_B}: {error}"
        elif session.kind is not Kind.ORDINARY and not (self._a.module and self._b.module):
            self.warnings.append(f"{title} cannot run B on {session.title}: {error}")
        else:
            self.failure = "different", f"{title} runs A on {session.title}, but not B: {error}"

    def _score(self, session: Session, answers: list[list[Array]], runtime: Runtime | None) -> None:
        ordinary = session.kind is Kind.ORDINARY and runtime is None
        found = self._sensitivity.differences(session, answers, runtime, self._shared)
        for step, judgement in zip(session, found, strict=False):
            counts = judgement.fails or not judgement.swamped
            self._set_aside += ordinary and not counts
            self._calls += counts and runtime is None
            if counts and ordinary and not session.resized:
                self.proven.add(step.entry.signature)
            worst = self._worst if counts else self._worst_set_aside
            for index, difference in enumerate(judgement.differences):
                if difference.fault:
                    self.failure = "different", None
                    difference = difference._replace(fault=_placed(difference, session, runtime))
                elif not ordinary or (difference.error is None and not counts):
                    continue
                key = step.entry.signature, index, step.entry.outputs[index][0]
                known = worst.get(key, difference)
                worst[key] = max(known, difference, key=lambda each: each.severity)

    def verdict(self) -> Verdict:
        status, reason = self.failure or ("same", None)
        if self.failure is None and self.proven != self._twins.keys():
            status, reason = "unverified", noise.NO_EVIDENCE
        refusal = self._refusals.get(engines.XNNPACK)
        if (
            refusal
            and engines.XNNPACK not in self._ran
            and self._needs_xnnpack
            and not self.failure
        ):
            status, reason = "unverified", f"XNNPACK, LiteRT's default, {CANNOT_RUN_B}: {refusal}"
        warnings = list(self.warnings)
        if self._set_aside:
            calls = "1 call was" if self._set_aside == 1 else f"{self._set_aside} calls were"
            warnings.append(f"{calls} set aside: there rounding alone moves A's answers too far")
        for runtime, refusal in self._refusals.items():
            if runtime not in self._ran:
                who = "runs neither model" if self._a.module else "does not run B"
                warnings.append(f"{runtime.title} {who}: {refusal}")
        if failure := self._sensitivity.failure:
            warnings.append(f"tolerances were fixed, as A does not run with noise: {failure}")
        worst = self._worst_set_aside | self._worst
        checks = tuple(OutputCheck(*key, *found) for key, found in worst.items())
        ran = tuple(runtime.title for runtime, ran in self._ran.items() if ran)
        return Verdict(status, reason, checks, self._calls, tuple(warnings), ran)


def _suits(runtime: Runtime, session: Session, ran: dict[Runtime, bool]) -> bool:
    if runtime == engines.XNNPACK:
        # Its clamps turn NaN into a number, and its approximations hold only for a usual range.
        return session.kind in (Kind.ORDINARY, Kind.EDGE)
    if session.resized or any(step.entry.signature is not None for step in session):
        return False
    if runtime == engines.GPU:  # compiling for it is slow, and float16 has a small range
        return session.kind is Kind.ORDINARY and runtime not in ran
    return session.kind is Kind.ORDINARY or (session.kind is Kind.EDGE and runtime in ran)


def _follows_batch(session: Session) -> bool:
    """Whether A answers for each item of the larger batch, so that the batch was resizable."""
    entry, inputs, outputs = session[0]
    batches = {
        x.shape[0]
        for x, (_, node) in zip(inputs, entry.inputs, strict=True)
        if x.ndim and x.shape[:1] != (node.type.shape or ())[:1]
    }
    return any(y.ndim and y.shape[0] in batches for y in outputs)


def _placed(difference: Difference, session: Session, runtime: Runtime | None) -> str:
    """A fault, with where it showed if that is not obvious."""
    places = [f"on {runtime.title}"] if runtime else []
    if session.resized or session.kind is not Kind.ORDINARY:
        places.append(f"with {session.title}")
    if session.resized:
        places.append("which --fixed-sizes leaves out")
    return f"{difference.fault} ({', '.join(places)})" if places else str(difference.fault)
