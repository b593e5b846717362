"""The calls that two models are compared on, and what model A answers to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from circleopt.errors import UsageError
from circleopt.types import Type, dim
from circleopt.types.dtype import Array
from circleopt.verification import sizes
from circleopt.verification.child import RunError
from circleopt.verification.comparison import Spread, typical_magnitudes
from circleopt.verification.edge_cases import EdgeCases, Kind
from circleopt.verification.engines import Call, Runtime
from circleopt.verification.interfaces import narrower
from circleopt.verification.noise import Precision
from circleopt.verification.samples import samples_for
from circleopt.verification.staging import Entry, Model, Stage
from circleopt.verification.trials import Trial, accepted, first_accepted, make_trials
from circleopt.verification.usage import Usage

_CHEAP_SECONDS = 0.02  # for one call


class Step(NamedTuple):
    """One call, and what A answered."""

    entry: Entry
    inputs: list[Array]
    outputs: list[Array]

    @property
    def call(self) -> Call:
        return self.entry.call(self.inputs)


class Session(list[Step]):
    """Calls in a row on a fresh interpreter, with all that is known of A's answers to them."""

    def __init__(
        self,
        steps: Iterable[Step],
        title: str,
        kind: Kind = Kind.ORDINARY,
        resized: Literal["batch", "extent"] | None = None,
        like: Session | None = None,
    ) -> None:
        """`resized` says which static axes have another size; `like` has the ordinary calls."""
        super().__init__(steps)
        self.title, self.kind, self.resized = title, kind, resized
        self.stateful = any(graph.has_effects for graph in {step.entry.graph for step in self})
        alike = len({id(step.entry) for step in self}) == 1
        self.typical: list[Array | None] = (
            like.typical if like else typical_magnitudes([s.outputs for s in self if alike])
        )
        self.elsewhere: dict[Runtime, list[list[Array]] | None] = {}
        """A's answers on other runtimes; None where one refused."""
        self.spreads: dict[tuple[Precision, int], list[Spread]] = {}
        """By call, how far noise moves each output."""
        self.noisy_runs: Counter[tuple[Precision, int]] = Counter()

    @classmethod
    def of(
        cls, entry: Entry, inputs: list[list[Array]], outputs: list[list[Array]], title: str
    ) -> Session:
        return cls(_steps(entry, inputs, outputs), title)


def _steps(entry: Entry, inputs: list[list[Array]], outputs: list[list[Array]]) -> list[Step]:
    return [Step(entry, *call) for call in zip(inputs, outputs, strict=True)]


class Subject(NamedTuple):
    """One way to call the models."""

    entry: Entry
    twin: Entry
    """The same entry of B."""
    graphs: list[Entry]
    """The entry in each model whose graph we have, A's first."""
    converted: Sequence[Model] = ()
    """If A is an ONNX file: B, and A's literal import."""


class Recorder:
    """Makes the sessions one by one, the most telling first, so that time can cut them short."""

    def __init__(
        self, stage: Stage, model: Model, data: Mapping[str, Array] | None, dims: Mapping[str, int]
    ) -> None:
        self._stage, self._model, self._data, self._dims = stage, model, data, dims
        self.warnings: list[str] = []
        self.unreached: list[str] = []
        self._seeded: list[tuple[Subject, list[Usage], list[tuple[Trial, Session]]]] = []

    def ordinary(self, subjects: Sequence[Subject]) -> Iterator[Session]:
        """The user's data, or typical inputs at two sizes of each dynamic axis."""
        samples = [samples_for(subject.entry, self._data or {}) for subject in subjects]
        if self._data is not None and not any(samples):
            names = [name for name, _ in subjects[0].entry.inputs]
            raise UsageError(f"the data has {list(self._data)}, but the inputs are {names}")
        _require_axes(self._dims, subjects)
        self._seeded.clear()
        openings = []
        for subject, given in zip(subjects, samples, strict=True):
            sessions = self._given(subject.entry, given) if given else self._drawn(subject)
            for number, session in enumerate(sessions):
                openings += session[: number == 0]
                yield session
        if len(openings) > 1 and any(step.entry.graph.has_effects for step in openings):
            steps = openings * 2  # one signature may read what another stored
            outputs = self._stage.run(self._model, [step.call for step in steps])
            answered = (s._replace(outputs=new) for s, new in zip(steps, outputs, strict=True))
            yield Session(answered, "all signatures in turn")

    def _given(self, entry: Entry, given: list[list[Array]]) -> Iterator[Session]:
        inputs = given * 2 if len(given) == 1 and entry.graph.has_effects else given
        outputs = self._stage.run(self._model, [*map(entry.call, inputs)])
        yield Session.of(entry, inputs, outputs, "your data")

    def _drawn(self, subject: Subject) -> Iterator[Session]:
        entry = subject.entry
        if self._data is not None:
            self.warnings.append(f"the data has no inputs for {entry.title}; it got seeded ones")
        pairs = zip(entry.inputs, subject.twin.inputs, strict=True)
        types = [_sized(narrower(a.type, b.type), self._dims) for (_, a), (_, b) in pairs]
        ports = zip(*([node for _, node in each.inputs] for each in subject.graphs), strict=True)
        usages = [Usage.of(*nodes) for nodes in ports]
        axes = sizes.FreeAxes([node for _, node in entry.inputs], types).axes
        found: list[tuple[Trial, Session]] = []
        self._seeded.append((subject, usages, found))

        def degenerate(trial: Trial) -> bool:
            """onnxruntime also gets through sizes that leave a tensor empty, or that suit only
            one branch. LiteRT does not, and that is no fault of a pass."""
            for model in subject.converted[: 1 if trial.partial else None]:
                with suppress(RunError):
                    self._stage.run(model, [entry.call(trial.inputs[0])])
                    return False
            return bool(subject.converted)

        try:
            for trial in make_trials(self._stage, self._model, entry, types, usages, degenerate):
                title = f"inputs of {_shapes_text(trial.shapes)}"
                found.append((trial, Session.of(entry, trial.inputs, trial.outputs, title)))
                yield found[-1][1]
        except RunError as error:
            if not axes or found:
                raise
            advice = f"set the dynamic axes ({', '.join(axes)}) with --dim NAME=SIZE or --data"
            raise RunError(f"{error}; {advice}", timed_out=error.timed_out) from None
        for name in axes:
            if len(tried := {trial.sizes[name] for trial, _ in found}) == 1:
                advice = "give another with --dim or --data"
                self.warnings.append(f"axis {name} ran only at size {min(tried)}; {advice}")

    def resized(self) -> Iterator[Session]:
        """Typical inputs at other sizes of the static axes, where A can run them."""
        for subject, usages, found in self._seeded:
            entry, shapes = subject.entry, found[-1][0].shapes
            inputs = [node for _, node in entry.inputs]
            if entry.graph.has_effects or not inputs:  # state keeps the size that it has
                continue
            extents = partial(sizes.other_extents, inputs, shapes)
            yield from self._first_to_run(entry, usages, sizes.other_batches(inputs, shapes), True)
            yield from self._first_to_run(entry, usages, extents(odd=True), False)
            yield from self._first_to_run(entry, usages, extents(odd=False), False)

    def _first_to_run(
        self, entry: Entry, usages: list[Usage], choices: Iterable[sizes.Shapes], batch: bool
    ) -> Iterator[Session]:
        for shapes in dict.fromkeys(map(tuple, choices)):
            given = {node: shape for (_, node), shape in zip(entry.inputs, shapes, strict=True)}
            graph = sizes.with_shapes(entry.graph, given)
            if graph and sizes.keeps_meaning(entry.graph, graph, batch):
                with suppress(RunError):
                    trial = first_accepted(
                        self._stage, self._model, entry, usages, [*shapes], graph, most_calls=3
                    )
                    steps = _steps(entry, trial.inputs, trial.outputs)
                    title = f"inputs resized to {_shapes_text(shapes)}"
                    yield Session(steps, title, resized="batch" if batch else "extent")
                    return

    def edge_cases(self) -> Iterator[Session]:
        for subject, usages, found in self._seeded:
            cheap = [pair for pair in found if pair[0].cost <= _CHEAP_SECONDS]
            trial, like = max(cheap or found[:1], key=lambda pair: pair[0].cost)
            cases = EdgeCases(self._stage, subject.graphs, usages, trial)
            for kind, title, batch in cases.batches() if usages else ():
                with suppress(RunError):  # A need not take what is this far from typical
                    if batch:
                        answered = accepted(self._stage, self._model, subject.entry, batch)
                        yield Session(_steps(subject.entry, *answered), title, kind, like=like)
            self.unreached += cases.unreached


def _shapes_text(shapes: Iterable[tuple[int, ...]]) -> str:
    texts = [str(list(shape)) for shape in shapes]
    return ", ".join(texts[:3] + ["..."] * (len(texts) > 3)) or "none"


def _sized(type: Type, dims: Mapping[str, int]) -> Type:
    return type.with_shape(type.shape and [dim.substitute(size, dims) for size in type.shape])


def _require_axes(dims: Mapping[str, int], subjects: Sequence[Subject]) -> None:
    entries = (entry for subject in subjects for entry in (subject.entry, *subject.graphs))
    shapes = (node.type.shape or () for entry in entries for _, node in entry.inputs)
    known = sorted({name for shape in shapes for size in shape for name in dim.symbols(size)})
    if unknown := [name for name in dims if name not in known]:
        raise UsageError(f"no input has an axis named {unknown[0]!r}; the names are {known}")


def constant_outputs(sessions: Sequence[Session]) -> dict[tuple[str | None, int], str]:
    """The outputs whose agreement proves little, by signature and position, with the reason."""
    answers: dict[tuple[str | None, int], list[Array]] = {}
    for step in (step for session in sessions if not session.resized for step in session):
        for index, array in enumerate(step.outputs):
            answers.setdefault((step.entry.signature, index), []).append(array)
    found = {}
    for key, (first, *rest) in answers.items():
        if all(x.dtype.kind == "f" and x.size and not np.isfinite(x).any() for x in (first, *rest)):
            found[key] = "all NaN or infinite"
        elif all(np.array_equal(x, first) for x in rest) and (
            rest or (first.size > 1 and (first == first.flat[0]).all())
        ):
            found[key] = "constant"
    return found
