"""Running two models on the same inputs, and comparing their answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circleopt import files
from circleopt.errors import UsageError
from circleopt.module import Module
from circleopt.runtime.child import RunError
from circleopt.runtime.comparison import compare, rounding_steps
from circleopt.runtime.samples import Data, read_arrays, samples_for
from circleopt.runtime.sizes import FreeAxes
from circleopt.runtime.staging import Entry, Model, Source, Stage
from circleopt.runtime.trials import Trial, make_trials
from circleopt.runtime.verdict import OutputCheck, Verdict
from circleopt.types import Type
from circleopt.types.dtype import Array


def verify(a: Source, b: Source, *, data: Data | None = None) -> Verdict:
    """Run two models, given as modules or paths, and say whether B answers as A does.

    `data` is an .npz file, or arrays by input name, to use in place of seeded inputs.
    """
    with Stage() as stage:
        return Reference(stage, a, data).check(b)


class _UnlikeError(Exception):
    """The interfaces differ too much for one call to suit both."""


class _Step(NamedTuple):
    """One call, and what A answered."""

    entry: Entry
    inputs: list[Array]
    outputs: list[Array]


class Reference:
    """Model A with its answers, which are found once for any number of models to check."""

    def __init__(self, stage: Stage, source: Source, data: Data | None = None) -> None:
        self._stage, self._source, self.model = stage, source, Model(source)
        self._arrays = None if data is None else read_arrays(data)
        self._module = self.model.module
        self.sessions: list[list[_Step]] = []
        self._entries: list[Entry] = []
        self._warnings: list[str] = []

    def check(self, source: Source) -> Verdict:
        other = Model(source)
        # An ONNX file is called as the other side is, for that may not be a conversion of ours.
        module = self._module = self._module or other.module or files.load(str(self._source))
        other_module = other.module or module
        self._entries = self._entries or _entries(module, other_module)
        try:
            twins = {entry.signature: _twin(entry, other_module) for entry in self._entries}
        except _UnlikeError as error:
            return Verdict("different", str(error))
        try:
            self.sessions = self.sessions or self._record(twins)
        except RunError as error:
            return Verdict("unverified", f"{_runtime(self.model)} cannot run A: {error}")
        warnings = (*_renamings(module, other_module), *self._warnings)
        try:
            checks = self._replay(other, twins)
        except RunError as error:
            return Verdict("unverified", f"{_runtime(other)} cannot run B: {error}")
        except _UnlikeError as error:
            return Verdict("different", str(error))
        finally:
            self._stage.discard(other)
        differs = any(check.fault for check in checks)
        calls = sum(map(len, self.sessions))
        return Verdict("different" if differs else "same", None, checks, calls, warnings)

    def _record(self, twins: dict[str | None, Entry]) -> list[list[_Step]]:
        """Sessions, each a series of calls on a fresh interpreter."""
        samples = [samples_for(entry, self._arrays or {}) for entry in self._entries]
        if self._arrays is not None and not any(samples):
            names = [name for name, _ in self._entries[0].inputs]
            raise UsageError(f"the data has {list(self._arrays)}, but the inputs are {names}")
        sessions, openings = [], []
        for entry, given in zip(self._entries, samples, strict=True):
            trials = self._trials(entry, twins[entry.signature], given)
            found = [[_Step(entry, *call) for call in zip(*t[:2], strict=True)] for t in trials]
            self._warnings += _doubts(entry, [step for steps in found for step in steps])
            sessions += found
            openings.append(found[0][0])
        if len(openings) > 1 and any(entry.graph.has_effects for entry in self._entries):
            steps = openings * 2  # one signature may read what another stored
            outputs = self._stage.run(self.model, [s.entry.call(s.inputs) for s in steps])
            sessions.append([s._replace(outputs=o) for s, o in zip(steps, outputs, strict=True)])
        return sessions

    def _trials(self, entry: Entry, twin: Entry, given: list[list[Array]]) -> list[Trial]:
        if given:
            inputs = given * 2 if len(given) == 1 and entry.graph.has_effects else given
            return [Trial(inputs, self._stage.run(self.model, [*map(entry.call, inputs)]), {})]
        if self._arrays is not None:
            self._warnings.append(f"the data has no inputs for {_title(entry)}; it got seeded ones")
        pairs = zip(entry.inputs, twin.inputs, strict=True)
        types = [_narrower(a.type, b.type) for (_, a), (_, b) in pairs]
        trials = list(make_trials(self._stage, self.model, entry, types))
        for name in FreeAxes([node for _, node in entry.inputs], types).axes:
            if len(sizes := {trial.sizes[name] for trial in trials}) == 1:
                self._warnings.append(f"axis {name} ran only at size {min(sizes)}")
        return trials

    def _replay(self, other: Model, twins: dict[str | None, Entry]) -> tuple[OutputCheck, ...]:
        simulated = not (self.model.module and other.module)
        steps = {entry.signature: rounding_steps(entry.graph, simulated) for entry in self._entries}
        worst: dict[tuple[str | None, int], tuple[tuple[bool, float], OutputCheck]] = {}
        for session in self.sessions:
            calls = [twins[step.entry.signature].call(step.inputs) for step in session]
            for (entry, _, expected), actual in zip(
                session, self._stage.run(other, calls), strict=True
            ):
                if len(expected) != len(actual):
                    raise _UnlikeError(f"A gives {len(expected)} outputs, B {len(actual)}")
                for index, (name, node) in enumerate(entry.outputs):
                    step = steps[entry.signature].get(node, 0)
                    found = compare(expected[index], actual[index], step)
                    key = entry.signature, index
                    if key not in worst or found.severity > worst[key][0]:
                        worst[key] = found.severity, OutputCheck(*key, name, **found._asdict())
        return tuple(check for _, check in worst.values())


def _runtime(model: Model) -> str:
    return "LiteRT" if model.module else "the ONNX runtime"


def _title(entry: Entry) -> str:
    return "the main graph" if entry.signature is None else f"signature {entry.signature!r}"


def _entries(module: Module, other: Module) -> list[Entry]:
    """The main graph, and each signature that can answer otherwise than it."""
    theirs = {s.key: Entry.of(s) for s in other.signatures}
    entries = [Entry.main(module)]
    for entry in map(Entry.of, module.signatures):
        twin = theirs.get(entry.signature or "")
        if entry.graph is not module.main or (
            twin
            and _names(twin) == _names(entry)
            and (twin.graph is not other.main or _positions(twin) != _positions(entry))
        ):
            entries.append(entry)
    return entries


def _names(entry: Entry) -> list[list[str]]:
    return [[name for name, _ in side] for side in (entry.inputs, entry.outputs)]


def _positions(entry: Entry) -> list[int]:
    graph = entry.graph
    positions = {node: index for index, node in enumerate((*graph.inputs, *graph.outputs))}
    return [positions.get(node, -1) for _, node in (*entry.inputs, *entry.outputs)]


def _twin(entry: Entry, other: Module) -> Entry:
    """The same entry of the other model, which must take and give the same."""
    twin = Entry.main(other)
    if entry.signature is not None:
        found = [Entry.of(s) for s in other.signatures if s.key == entry.signature]
        if not found:
            raise _UnlikeError(f"B has no {_title(entry)}")
        if _names(twin := found[0]) != _names(entry):
            raise _UnlikeError(f"{_title(entry)} has {_names(entry)} in A, {_names(twin)} in B")
    for side, ours, theirs in (
        ("input", entry.inputs, twin.inputs),
        ("output", entry.outputs, twin.outputs),
    ):
        if len(ours) != len(theirs):
            raise _UnlikeError(f"{_title(entry)} has {len(ours)} {side}s in A, {len(theirs)} in B")
        for (name, a), (_, b) in zip(ours, theirs, strict=True):
            # Of an output's type, running shows all but what its integers stand for.
            x, y = (a.type, b.type) if side == "input" else (a.operands[0].type, b.operands[0].type)  # type: ignore[union-attr]
            if (side == "input" and not x.fits(y)) or (
                x.dtype is y.dtype and x.dtype.is_integer and x.quantization != y.quantization
            ):
                raise _UnlikeError(f"{side} {name!r} is {x} in A, {y} in B")
    return twin


def _narrower(a: Type, b: Type) -> Type:
    """An input's type with the sizes that either model fixes."""
    if a.shape is None or b.shape is None:
        return b if a.shape is None else a
    return a.with_shape(
        y if isinstance(y, int) else x for x, y in zip(a.shape, b.shape, strict=True)
    )


def _renamings(module: Module, other: Module) -> Iterator[str]:
    """What a caller of A could trip over in B, although the answers agree."""
    ours, theirs = Entry.main(module), Entry.main(other)
    for side, a, b in zip(("inputs", "outputs"), _names(ours), _names(theirs), strict=True):
        if changed := [(x, y) for x, y in zip(a, b, strict=True) if x and x != y]:
            yield "{} were matched by position: A's {!r} is B's {!r}".format(side, *changed[0])
    for (name, x), (_, y) in zip(ours.inputs, theirs.inputs, strict=True):
        if x.type.shape is not None and _narrower(x.type, y.type) != x.type:
            yield f"input {name!r} is {x.type} in A, but only {y.type} in B"
    known = {s.key: _names(Entry.of(s)) for s in other.signatures}
    for signature in module.signatures:
        if known.get(signature.key) != _names(Entry.of(signature)):
            yield f"B has no signature {signature.key!r} with A's input and output names"


def _doubts(entry: Entry, steps: Sequence[_Step]) -> Iterator[str]:
    """Outputs whose agreement would prove little."""
    for index, (name, _) in enumerate(entry.outputs):
        arrays = [step.outputs[index] for step in steps if index < len(step.outputs)]
        subject = f"output {name or index!r}" + f" of {_title(entry)}" * bool(entry.signature)
        if all(x.dtype.kind == "f" and x.size and np.isnan(x).all() for x in arrays):
            yield f"{subject} is all NaN, so it proves little; try other data"
        elif _never_varies(arrays):
            yield f"{subject} is constant, so it proves little; try other data"


def _never_varies(arrays: Sequence[Array]) -> bool:
    first = arrays[0]
    if len(arrays) == 1:
        return first.size > 1 and bool((first == first.flat[0]).all())
    return all(np.array_equal(x, first) for x in arrays[1:])
