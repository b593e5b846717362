"""Running two models on the same inputs, and comparing their answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from circleopt import files
from circleopt.errors import ModelError, UsageError
from circleopt.module import Module
from circleopt.nodes import Quantize, Round
from circleopt.runtime import noise
from circleopt.runtime.child import RunError
from circleopt.runtime.comparison import Difference, compare, rounding_steps
from circleopt.runtime.interfaces import UnlikeError, entries, narrower, renamings, twin_of
from circleopt.runtime.samples import Data, read_arrays, samples_for
from circleopt.runtime.sizes import FreeAxes
from circleopt.runtime.staging import Entry, Model, Source, Stage
from circleopt.runtime.trials import Trial, make_trials
from circleopt.runtime.verdict import OutputCheck, Verdict
from circleopt.types.dtype import Array

_SIMULATED = (
    "B answers as a literal import of A does, but the ONNX runtime rounds quantized values "
    "otherwise, and that adds up from layer to layer; judge the errors above yourself"
)
_OVERWRITTEN = (
    "LiteRT overwrites a tensor of A that is still needed, and so answers wrongly; "
    "B was compared with what A gives when no tensors share memory"
)


def verify(a: Source, b: Source, *, data: Data | None = None) -> Verdict:
    """Run two models, given as modules or paths, and say whether B answers as A does.

    `data` is an .npz file, or arrays by input name, to use in place of seeded inputs.
    """
    with Stage() as stage:
        reference = Reference(stage, a, data)
        verdict = reference.check(b)
        if verdict.status == "different" and verdict.outputs and not reference.model.module:
            with suppress(ModelError):
                literal = files.load(str(a))
                if _is_quantized(literal) and Reference(stage, literal, data).check(b).ok:
                    return verdict._replace(status="unverified", reason=_SIMULATED)
        return verdict


def _is_quantized(module: Module) -> bool:
    nodes = (node for graph in module.graphs for node in graph.nodes)
    return any(isinstance(node, Quantize | Round) for node in nodes)


class _Step(NamedTuple):
    """One call, and what A answered."""

    entry: Entry
    inputs: list[Array]
    outputs: list[Array]


class Reference:
    """Model A with its answers, which are found once for any number of models to check."""

    def __init__(self, stage: Stage, source: Source, data: Data | None = None) -> None:
        self.stage, self._source, self.model = stage, source, Model(source)
        self.own_data = None if data is None else read_arrays(data)
        self.sessions: list[list[_Step]] = []
        """Each is a series of calls on a fresh interpreter."""
        self._module = self.model.module
        self._entries: list[Entry] = []
        self._warnings: list[str] = []

    def check(self, source: Source) -> Verdict:
        other = Model(source)
        # An ONNX file is called as the other side is, for that may not be a conversion of ours.
        module = self._module = self._module or other.module or files.load(str(self._source))
        other_module = other.module or module
        self._entries = self._entries or entries(module, other_module)
        try:
            twins = {entry.signature: twin_of(entry, other_module) for entry in self._entries}
            try:
                self.sessions = self.sessions or self._record(twins)
            except RunError as error:
                return Verdict("unverified", f"{_runtime(self.model)} cannot run A: {error}")
            verdict = _Replay(self, other, twins).verdict()
            if verdict.status == "different" and self._correct_for_sharing():
                verdict = _Replay(self, other, twins).verdict()
        except RunError as error:
            return Verdict("unverified", f"{_runtime(other)} cannot run B: {error}")
        except UnlikeError as error:
            return Verdict("different", str(error))
        finally:
            self.stage.discard(other)
        warnings = (*renamings(module, other_module), *self._warnings, *verdict.warnings)
        return verdict._replace(warnings=warnings)

    def answered(self, steps: Sequence[_Step]) -> list[_Step]:
        """These calls, made anew in a row."""
        outputs = self.stage.run(self.model, [step.entry.call(step.inputs) for step in steps])
        return [step._replace(outputs=new) for step, new in zip(steps, outputs, strict=True)]

    def _correct_for_sharing(self) -> bool:
        """Ask A again with no tensor sharing memory, and say whether its answers change.

        LiteRT can overwrite, through a Reshape, a tensor that is still to be read.
        """
        if self.model.module is None or self.model.unshared:
            return False
        self.model.unshared = True
        with suppress(RunError):
            sessions = list(map(self.answered, self.sessions))
            old, new = (
                [x for steps in side for step in steps for x in step.outputs]
                for side in (self.sessions, sessions)
            )
            if any(compare(*pair).fault for pair in zip(old, new, strict=True)):
                self.sessions = sessions
                self._warnings.append(_OVERWRITTEN)
                return True
        self.model.unshared = False
        return False

    def _record(self, twins: dict[str | None, Entry]) -> list[list[_Step]]:
        samples = [samples_for(entry, self.own_data or {}) for entry in self._entries]
        if self.own_data is not None and not any(samples):
            names = [name for name, _ in self._entries[0].inputs]
            raise UsageError(f"the data has {list(self.own_data)}, but the inputs are {names}")
        sessions, openings = [], []
        for entry, given in zip(self._entries, samples, strict=True):
            trials = self._trials(entry, twins[entry.signature], given)
            found = [[_Step(entry, *call) for call in zip(*t[:2], strict=True)] for t in trials]
            self._warnings += _doubts(entry, [step for steps in found for step in steps])
            sessions += found
            openings.append(found[0][0])
        if len(openings) > 1 and any(entry.graph.has_effects for entry in self._entries):
            sessions.append(self.answered(openings * 2))  # one may read what another stored
        return sessions

    def _trials(self, entry: Entry, twin: Entry, given: list[list[Array]]) -> list[Trial]:
        if given:
            inputs = given * 2 if len(given) == 1 and entry.graph.has_effects else given
            return [Trial(inputs, self.stage.run(self.model, [*map(entry.call, inputs)]), {})]
        if self.own_data is not None:
            self._warnings.append(f"the data has no inputs for {entry.title}; it got seeded ones")
        pairs = zip(entry.inputs, twin.inputs, strict=True)
        types = [narrower(a.type, b.type) for (_, a), (_, b) in pairs]
        trials = list(make_trials(self.stage, self.model, entry, types))
        for name in FreeAxes([node for _, node in entry.inputs], types).axes:
            if len(sizes := {trial.sizes[name] for trial in trials}) == 1:
                self._warnings.append(f"axis {name} ran only at size {min(sizes)}")
        return trials


class _Replay:
    """A's calls, made on B."""

    def __init__(self, reference: Reference, other: Model, twins: dict[str | None, Entry]) -> None:
        self._reference, self._other, self._twins = reference, other, twins
        simulated = not (reference.model.module and other.module)
        graphs = {step.entry.graph for session in reference.sessions for step in session}
        self._rounding = {graph: rounding_steps(graph, simulated) for graph in graphs}
        self._noisy_calls = 0

    def verdict(self) -> Verdict:
        sessions = [list(self._evidence(session)) for session in self._reference.sessions]
        calls = [call for session in sessions for call in session]
        worst: dict[tuple[str | None, int, str], Difference] = {}
        for entry, differences in calls:
            for index, ((name, _), found) in enumerate(
                zip(entry.outputs, differences, strict=True)
            ):
                key = entry.signature, index, name
                worst[key] = max(worst.get(key, found), found, key=lambda each: each.severity)
        checks = tuple(OutputCheck(*key, *found) for key, found in worst.items())
        differs = any(check.fault for check in checks)
        if not differs and not all(sessions):
            return Verdict("unverified", noise.NO_EVIDENCE)
        warnings = (noise.warning(self._noisy_calls),) if self._noisy_calls else ()
        return Verdict("different" if differs else "same", None, checks, len(calls), warnings)

    def _evidence(self, session: list[_Step]) -> Iterator[tuple[Entry, list[Difference]]]:
        """How B differs in each call that can tell, or in a tamer one that takes its place."""
        stateful = any(step.entry.graph.has_effects for step in session)
        for index, actual in enumerate(self._answers(session)):
            steps = session[0 if stateful else index : index + 1]
            found = self._differences(steps, actual)
            self._noisy_calls += found is None
            for _ in range(noise.HALVINGS if self._reference.own_data is None else 0):
                if found is None:
                    tamer = [step._replace(inputs=noise.halved(step.inputs)) for step in steps]
                    steps = self._reference.answered(tamer)
                    found = self._differences(steps, self._answers(steps)[-1])
            if found is not None:
                yield steps[-1].entry, found

    def _answers(self, steps: Sequence[_Step]) -> list[list[Array]]:
        calls = [self._twins[step.entry.signature].call(step.inputs) for step in steps]
        return self._reference.stage.run(self._other, calls)

    def _differences(self, steps: list[_Step], actual: list[Array]) -> list[Difference] | None:
        """Of the outputs of the last of these calls; None if A's own noise accounts for them."""
        entry, _, expected = steps[-1]
        if len(expected) != len(actual):
            raise UnlikeError(f"A gives {len(expected)} outputs, B {len(actual)}")
        rounding = self._rounding[entry.graph]
        found = [
            compare(expected[index], actual[index], rounding.get(node, 0))
            for index, (_, node) in enumerate(entry.outputs)
        ]
        failed = [index for index, difference in enumerate(found) if difference.fault]
        if not failed or not (probes := self._probes(steps)):
            return found
        excused = (
            noise.explains(
                expected[i], actual[i], [probe[i] for probe in probes], found[i].tolerance
            )
            for i in failed
        )
        return None if all(excused) else found

    def _probes(self, steps: list[_Step]) -> list[list[Array]]:
        """What A answers to the last of these calls when the inputs are off by a rounding error."""
        if not any(noise.is_rounded(array) for step in steps for array in step.inputs):
            return []
        random = np.random.default_rng(0)
        sessions = (
            [step._replace(inputs=noise.nudged(step.inputs, random)) for step in steps]
            for _ in range(noise.PROBES)
        )
        try:
            return [self._reference.answered(session)[-1].outputs for session in sessions]
        except RunError:
            return []


def _runtime(model: Model) -> str:
    return "LiteRT" if model.module else "the ONNX runtime"


def _doubts(entry: Entry, steps: Sequence[_Step]) -> Iterator[str]:
    """Outputs whose agreement would prove little."""
    for index, (name, _) in enumerate(entry.outputs):
        arrays = [step.outputs[index] for step in steps if index < len(step.outputs)]
        subject = f"output {name or index!r}" + f" of {entry.title}" * bool(entry.signature)
        if all(x.dtype.kind == "f" and x.size and np.isnan(x).all() for x in arrays):
            yield f"{subject} is all NaN, so it proves little; try other data"
        elif _never_varies(arrays):
            yield f"{subject} is constant, so it proves little; try other data"


def _never_varies(arrays: Sequence[Array]) -> bool:
    first = arrays[0]
    if len(arrays) == 1:
        return first.size > 1 and bool((first == first.flat[0]).all())
    return all(np.array_equal(x, first) for x in arrays[1:])
