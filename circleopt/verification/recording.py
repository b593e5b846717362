"""The calls that two models are compared on, and what model A answers to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from circleopt.errors import UsageError
from circleopt.types.dtype import Array
from circleopt.verification.child import RunError
from circleopt.verification.comparison import compare
from circleopt.verification.interfaces import Twins, narrower
from circleopt.verification.samples import Data, read_arrays, samples_for
from circleopt.verification.sizes import FreeAxes
from circleopt.verification.staging import Entry, Model, Source, Stage
from circleopt.verification.trials import Trial, make_trials

_OVERWRITTEN = (
    "LiteRT overwrites a tensor of A that is still needed, and so answers wrongly; "
    "B was compared with what A gives when no tensors share memory"
)


class Step(NamedTuple):
    """One call, and what A answered."""

    entry: Entry
    inputs: list[Array]
    outputs: list[Array]


class Recording:
    def __init__(self, stage: Stage, source: Source, data: Data | None) -> None:
        self.stage, self.model = stage, Model(source)
        self.own_data = None if data is None else read_arrays(data)
        self.sessions: list[list[Step]] = []
        """Each is a series of calls on a fresh interpreter."""
        self.warnings: list[str] = []

    def answered(self, steps: Sequence[Step]) -> list[Step]:
        """These calls, made anew in a row."""
        outputs = self.stage.run(self.model, [step.entry.call(step.inputs) for step in steps])
        return [step._replace(outputs=new) for step, new in zip(steps, outputs, strict=True)]

    def correct_for_sharing(self) -> bool:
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
                self.warnings.append(_OVERWRITTEN)
                return True
        self.model.unshared = False
        return False

    def record(self, entries: Sequence[Entry], twins: Twins) -> None:
        """Find calls for each entry that its twin in B takes too, and make them."""
        samples = [samples_for(entry, self.own_data or {}) for entry in entries]
        if self.own_data is not None and not any(samples):
            names = [name for name, _ in entries[0].inputs]
            raise UsageError(f"the data has {list(self.own_data)}, but the inputs are {names}")
        sessions, openings = [], []
        for entry, given in zip(entries, samples, strict=True):
            trials = self._trials(entry, twins[entry.signature], given)
            found = [[Step(entry, *call) for call in zip(*t[:2], strict=True)] for t in trials]
            self.warnings += _doubts(entry, [step for steps in found for step in steps])
            sessions += found
            openings.append(found[0][0])
        if len(openings) > 1 and any(entry.graph.has_effects for entry in entries):
            sessions.append(self.answered(openings * 2))  # one may read what another stored
        self.sessions = sessions

    def _trials(self, entry: Entry, twin: Entry, given: list[list[Array]]) -> list[Trial]:
        if given:
            inputs = given * 2 if len(given) == 1 and entry.graph.has_effects else given
            return [Trial(inputs, self.stage.run(self.model, [*map(entry.call, inputs)]), {})]
        if self.own_data is not None:
            self.warnings.append(f"the data has no inputs for {entry.title}; it got seeded ones")
        pairs = zip(entry.inputs, twin.inputs, strict=True)
        types = [narrower(a.type, b.type) for (_, a), (_, b) in pairs]
        trials = list(make_trials(self.stage, self.model, entry, types))
        for name in FreeAxes([node for _, node in entry.inputs], types).axes:
            if len(sizes := {trial.sizes[name] for trial in trials}) == 1:
                self.warnings.append(f"axis {name} ran only at size {min(sizes)}")
        return trials


def _doubts(entry: Entry, steps: Sequence[Step]) -> Iterator[str]:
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
