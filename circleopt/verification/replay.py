"""Making model A's calls on model B, and judging the answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from circleopt.types.dtype import Array
from circleopt.verification import noise
from circleopt.verification.child import RunError
from circleopt.verification.comparison import Difference, compare, rounding_steps
from circleopt.verification.interfaces import Twins, UnlikeError
from circleopt.verification.recording import Recording, Step
from circleopt.verification.staging import Entry, Model
from circleopt.verification.verdict import OutputCheck, Verdict


class Replay:
    def __init__(self, recording: Recording, other: Model, twins: Twins) -> None:
        self._recording, self._other, self._twins = recording, other, twins
        simulated = not (recording.model.module and other.module)
        graphs = {step.entry.graph for session in recording.sessions for step in session}
        self._rounding = {graph: rounding_steps(graph, simulated) for graph in graphs}
        self._noisy_calls = 0

    def verdict(self) -> Verdict:
        sessions = [list(self._evidence(session)) for session in self._recording.sessions]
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

    def _evidence(self, session: list[Step]) -> Iterator[tuple[Entry, list[Difference]]]:
        """How B differs in each call that can tell, or in a tamer one that takes its place."""
        stateful = any(step.entry.graph.has_effects for step in session)
        for index, actual in enumerate(self._answers(session)):
            steps = session[0 if stateful else index : index + 1]
            found = self._differences(steps, actual)
            self._noisy_calls += found is None
            for _ in range(noise.HALVINGS if self._recording.own_data is None else 0):
                if found is None:
                    tamer = [step._replace(inputs=noise.halved(step.inputs)) for step in steps]
                    steps = self._recording.answered(tamer)
                    found = self._differences(steps, self._answers(steps)[-1])
            if found is not None:
                yield steps[-1].entry, found

    def _answers(self, steps: Sequence[Step]) -> list[list[Array]]:
        calls = [self._twins[step.entry.signature].call(step.inputs) for step in steps]
        return self._recording.stage.run(self._other, calls)

    def _differences(self, steps: list[Step], actual: list[Array]) -> list[Difference] | None:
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

    def _probes(self, steps: list[Step]) -> list[list[Array]]:
        """What A answers to the last of these calls when the inputs are off by a rounding error."""
        if not any(noise.is_rounded(array) for step in steps for array in step.inputs):
            return []
        random = np.random.default_rng(0)
        sessions = (
            [step._replace(inputs=noise.nudged(step.inputs, random)) for step in steps]
            for _ in range(noise.PROBES)
        )
        try:
            return [self._recording.answered(session)[-1].outputs for session in sessions]
        except RunError:
            return []
