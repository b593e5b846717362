"""Running two models on the same inputs, and comparing their answers."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TypedDict, Unpack

from circleopt import files
from circleopt.errors import CircleOptError, CircleOptWarning, UsageError
from circleopt.module import Module
from circleopt.targets import Target, find_target
from circleopt.validate.equality import structural_equal
from circleopt.verification import engines
from circleopt.verification.child import RunError
from circleopt.verification.comparison import compare
from circleopt.verification.engines import Runtime
from circleopt.verification.interfaces import Twins, UnlikeError, entries, renamings, twin_of
from circleopt.verification.recording import Recorder, Session, Subject, constant_outputs
from circleopt.verification.replay import Replay
from circleopt.verification.samples import Data, read_arrays
from circleopt.verification.sensitivity import Sensitivity
from circleopt.verification.staging import Entry, Model, Source, Stage, time_limit
from circleopt.verification.verdict import Verdict

# Shares of the time limit, after which no further size, and no further kind of input, is begun.
_ORDINARY_SHARE, _EXTRA_SHARE = 0.6, 0.4
_GPU_FACTOR = 3  # compiling a whole network for the GPU can take a minute
_OVERWRITTEN = (
    "LiteRT overwrites a tensor of A that is still needed, and so answers wrongly; "
    "B was compared with what A gives when no tensors share memory"
)
_CONSTANT_NOISE = "random operators gave a constant on both sides, as no two runtimes draw alike"


class Options(TypedDict, total=False):
    """The keywords of `verify`, but for `data`."""

    target: Target | str | None
    dims: Mapping[str, int] | None
    fixed_sizes: bool
    seconds: float | None
    progress: Callable[[str], object] | None
    imported: Module | None
    """If A is an ONNX file, its literal import, to save the time of reading it again."""


def verify(
    a: Source, b: Source, *, data: Data | None = None, **options: Unpack[Options]
) -> Verdict:
    """Run two models, given as modules or paths, and say whether B answers as A does.

    `data` is an .npz file, or arrays by input name, to use in place of seeded inputs. `dims`
    gives sizes to named axes. With `fixed_sizes`, static axes are tried at no other size.
    `target` names a device whose runtime is run too, where it is installed. `seconds` is the time
    limit, and `progress` is told of each step.
    """
    with Stage() as stage:
        return Reference(stage, a, data, **options).check(b)


class Reference:
    """Model A with its answers, which are found once for any number of models to check.

    The first of those has a say in the inputs. `quick` keeps to ordinary inputs on one runtime.
    """

    def __init__(
        self,
        stage: Stage,
        source: Source,
        data: Data | None = None,
        *,
        target: Target | str | None = None,
        dims: Mapping[str, int] | None = None,
        fixed_sizes: bool = False,
        seconds: float | None = None,
        progress: Callable[[str], object] | None = None,
        imported: Module | None = None,
        quick: bool = False,
    ) -> None:
        if seconds is not None and not seconds > 0:
            raise UsageError(f"the time limit must be above 0 seconds, not {seconds}")
        self.stage, self.model = stage, Model(source)
        self.sessions: list[Session] = []
        self._target = None if target is None else find_target(target)
        self._fixed_sizes = fixed_sizes or not (self._target is None or self._target.resizes)
        self._seconds, self._quick = seconds, quick
        self._literal = imported if imported and imported.imported else None
        self._progress = progress or (lambda _: None)
        arrays = None if data is None else read_arrays(data)
        self._recorder = Recorder(stage, self.model, arrays, dims or {})
        self._pending: Iterator[Session] | None = None
        self._interface: Module | None = self.model.module
        self._entries: list[Entry] = []
        self._warnings: list[str] = []
        self._start = 0.0
        self._optional = False
        """Whether the ordinary sessions are all recorded."""

    def check(self, source: Source, deadline: float = math.inf) -> Verdict:
        """`deadline`, by `time.monotonic`, can end it sooner than the time limit does."""
        start, other = time.monotonic(), Model(source)
        limit = self.time_limit
        self.stage.deadline = min(start + limit, deadline)
        self._start = start
        try:
            return self._check(other)
        except UnlikeError as error:
            return Verdict("different", str(error))
        finally:
            self.stage.deadline = None
            self.stage.discard(other)
            if self.sessions:
                self._sensitivity.discard()

    @property
    def time_limit(self) -> float:
        factor = _GPU_FACTOR if self._target_runtime == engines.GPU else 1
        return self._seconds or factor * time_limit(self.model.size)

    def keep_first_and_last_session(self) -> None:
        """From now on check only with the first calls, and those on which the last check ended."""
        del self.sessions[1:-1]
        self._pending = iter(())

    @property
    def _target_runtime(self) -> Runtime | None:
        return engines.OF_TARGET.get(self._target.name) if self._target else None

    def _check(self, other: Model) -> Verdict:
        for model in (self.model, other):
            model.runtime.require()
        if any("RandomNormal" in x for m in (self.model, other) for x in m.onnx_operators):
            self.model.draws = other.draws = False
        # An ONNX file is called as the other side is, for that may not be a conversion of ours.
        module = self._interface = (
            self._interface or other.module or files.load(str(self.model.path))
        )
        other_module = other.module or module
        self._entries = self._entries or entries(module, other_module)
        twins = {entry.signature: twin_of(entry, other_module) for entry in self._entries}
        if self._pending is None:
            self._pending = self._plan(other, twins)
        verdict = self._replay(other, twins)
        if verdict.status == "different" and self._corrected_for_sharing():
            verdict = self._replay(other, twins)
        elif not self.sessions and self._moved_to_target(other):
            self._pending = self._plan(other, twins)
            verdict = self._replay(other, twins)
        notes = [*renamings(module, other_module), *self._warnings, *self._recorder.warnings]
        verdict = verdict._replace(warnings=(*dict.fromkeys(notes), *verdict.warnings))
        return self._with_doubts(verdict, other) if verdict.ok else verdict

    def _plan(self, other: Model, twins: Twins) -> Iterator[Session]:
        graphs = self.model.module or self._literal or self._imported(other)
        self._sensitivity = Sensitivity(self.stage, graphs, [self.model, other])
        converted = [other, Model(graphs)] if other.module and not self.model.module else []
        subjects = []
        for entry in self._entries:
            twin = twins[entry.signature]
            own = entry if self.model.module else Entry.main(graphs)
            both = [own] if twin.graph is own.graph else [own, twin]
            subjects.append(Subject(entry, twin, both, converted))
        if not self.model.draws:
            self._warnings.append(_CONSTANT_NOISE)
        modules = self.model.module, other.module
        resizes = not self._fixed_sizes and all(m and not m.fixed_sizes for m in modules)

        def sessions() -> Iterator[Session]:
            yield from self._recorder.ordinary(subjects)
            self._optional = True
            if not self._quick:
                yield from self._recorder.resized() if resizes else ()
                yield from self._recorder.edge_cases()

        return sessions()

    def _imported(self, other: Model) -> Module:
        """A graph to study in place of the ONNX file: its literal import, or failing that, B."""
        assert self._interface is not None
        inputs = self._interface.main.inputs
        shapes = {n.name: n.type.static_shape for n in inputs if n.type.static_shape is not None}
        self._progress("verifying: reading A")
        for given in (None, shapes) if other.module else ():
            with suppress(CircleOptError, UnlikeError), warnings.catch_warnings():
                warnings.simplefilter("ignore", CircleOptWarning)
                module = files.load(str(self.model.path), input_shapes=given)
                twin_of(Entry.main(module), self._interface)
                return module
        return self._interface

    def _other_runtimes(self, other: Model) -> list[Runtime]:
        if self._quick or other.runtime != engines.BUILTIN:
            return []
        runtime, name = self._target_runtime, self._target and self._target.name
        if name and not (runtime and runtime.installed):
            cause = f"{runtime.package} is not installed" if runtime else "it has no runtime here"
            self._warnings.append(f"nothing ran on target {name}: {cause}")
            runtime = None
        return list(dict.fromkeys([engines.XNNPACK, runtime or engines.XNNPACK]))

    def _replay(self, other: Model, twins: Twins) -> Verdict:
        replay = Replay(self.stage, self.model, other, twins, self._sensitivity, self._progress)
        runtimes, session, pace = self._other_runtimes(other), None, 0.0
        try:
            for session in self._all_sessions():
                share = _EXTRA_SHARE if self._optional else _ORDINARY_SHARE
                begun, values = time.monotonic(), sum(x.size for s in session for x in s.inputs)
                spent = begun - self._start
                late = spent > share * self.time_limit or spent + pace * values > self.time_limit
                if replay.proven == twins.keys() and late:
                    replay.warnings.append(self._cut_short())
                    break
                replay.play(session, runtimes)
                # Seconds for each input value, at best: short calls are mostly overhead.
                pace = min((time.monotonic() - begun) / max(values, 1), pace or math.inf)
                if replay.failure:
                    break
                session = None
            else:
                self.stage.require_time()  # the recorder passes over what A does not finish
        except RunError as error:
            if session is None and error.timed_out and replay.proven == twins.keys():
                replay.warnings.append(self._cut_short())
            elif session is None:
                if not self.sessions:
                    self._pending = None  # so that the next check tries again
                replay.failure = "unverified", f"{self.model.runtime.title} cannot run A: {error}"
            else:
                advice = "give more with --seconds, or smaller inputs with --dim or --data"
                ran_out = f"the limit of {self.time_limit:g} s ran out on {session.title}; {advice}"
                replay.failure = "unverified", ran_out
        return replay.verdict()

    def _cut_short(self) -> str:
        left = "kinds of input" if self._optional else "sizes and kinds of input"
        return f"to end within {self.time_limit:g} s, further {left} were left out; see --seconds"

    def _all_sessions(self) -> Iterator[Session]:
        assert self._pending is not None
        yield from list(self.sessions)
        self._progress(f"verifying: running A on {self.model.runtime.title}")
        for session in self._pending:
            self.sessions.append(session)
            yield session

    def _moved_to_target(self, other: Model) -> bool:
        """Compare on the target's runtime alone, for models with operators that only it has."""
        runtime = self._target_runtime
        if not (runtime and runtime.installed and self.model.module and other.module):
            return False
        if runtime.package == engines.BUILTIN.package:
            return False
        self.model.runtime = other.runtime = runtime
        self._fixed_sizes = True
        return True

    def _corrected_for_sharing(self) -> bool:
        """Ask A again with no tensor sharing memory, and say whether its answers change.

        LiteRT can overwrite, through a Reshape, a tensor that is still to be read.
        """
        if self.model.runtime != engines.BUILTIN:
            return False
        with suppress(RunError):
            last = self.sessions[-1]
            answers = self.stage.run(self.model, [step.call for step in last], engines.UNSHARED)
            pairs = zip((step.outputs for step in last), answers, strict=True)
            if any(compare(*both).fault for pair in pairs for both in zip(*pair, strict=True)):
                self.model.runtime = engines.UNSHARED
                for session in self.sessions:
                    outputs = self.stage.run(self.model, [step.call for step in session])
                    session[:] = [
                        s._replace(outputs=y) for s, y in zip(session, outputs, strict=True)
                    ]
                self._warnings.append(_OVERWRITTEN)
                return True
        return False

    def _with_doubts(self, verdict: Verdict, other: Model) -> Verdict:
        """Say where agreement proves little. If it proves nothing at all, that is no pass."""
        constant, unreached = constant_outputs(self.sessions), self._recorder.unreached
        doubts = [
            f"output {check.label!r} is {constant[check[:2]]}, so it proves little"
            for check in verdict.outputs
            if check[:2] in constant
        ]
        blind = len(doubts) == len(verdict.outputs) and unreached
        a, b = self.model.module, other.module
        if blind and not (a and b and structural_equal(a, b)):
            reason = f"the answers never change, and {unreached[0]}; give real inputs with --data"
            return verdict._replace(status="unverified", reason=reason)
        advice = (f"{doubt}; give real inputs with --data" for doubt in (*doubts, *unreached))
        return verdict._replace(warnings=(*verdict.warnings, *advice))
