"""The samples that a model is calibrated and judged on, read one file at a time."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circleopt.errors import UsageError, printable
from circleopt.module import Module
from circleopt.types.dtype import Array
from circleopt.verification.samples import Data, read_arrays, samples_for
from circleopt.verification.staging import Entry, Model, Stage
from circleopt.verification.trials import make_trials

Dataset: TypeAlias = Data | Array | Sequence[Data | Array]
"""Also a folder of .npy or .npz files. A bare array is for the first input."""

HELD_OUT_EVERY = 4


class Sample(NamedTuple):
    entry: int
    """An index into `entries_of`, which holds for any copy of the module."""
    inputs: list[Array]


def entries_of(module: Module) -> list[Entry]:
    """One way to call each public graph."""
    signed = {s.graph: Entry.of(s) for s in module.signatures if s.graph is not module.main}
    return [Entry.main(module), *signed.values()]


def seeded_samples(stage: Stage, module: Module) -> list[Sample]:
    """For lack of data, inputs to measure on. Nothing is ever calibrated on these."""
    model, samples = Model(module), []
    for index, entry in enumerate(entries_of(module)):
        trial = next(make_trials(stage, model, entry, [x.type for _, x in entry.inputs]))
        samples += [Sample(index, inputs) for inputs in trial.inputs]
    stage.discard(model)
    return samples


class Samples:
    """Every fourth sample of each entry is held out; of two or three, the last is."""

    def __init__(self, data: Dataset, module: Module) -> None:
        self._sources, self._entries = _sources(data), entries_of(module.copy())
        self._counts = Counter(sample.entry for sample in self._all())
        for index, entry in enumerate(self._entries):
            if entry.inputs and not self._counts[index]:
                raise UsageError(f"the data has no sample for {_expected(entry)}")
        if not self._counts:
            raise UsageError("the model has no inputs to give data to")
        self.holds_out = min(self._counts.values()) > 1
        held_out = sum(count // min(count, HELD_OUT_EVERY) for count in self._counts.values())
        self.calibration_count = self._counts.total() - held_out * self.holds_out

    def calibration(self) -> Iterator[Sample]:
        return self._part(held_out=False)

    def held_out(self) -> Iterator[Sample]:
        """With a single sample, that has to serve for both."""
        return self._part(held_out=self.holds_out)

    def first_of_each(self, count: int) -> Iterator[Sample]:
        for entry in self._counts:
            yield from islice((s for s in self.calibration() if s.entry == entry), count)

    def first_arrays(self) -> dict[str, Array]:
        return read_arrays(self._sources[0])

    def _part(self, held_out: bool) -> Iterator[Sample]:
        seen: Counter[int] = Counter()
        for sample in self._all():
            seen[sample.entry] += 1
            period = min(self._counts[sample.entry], HELD_OUT_EVERY)
            if (self.holds_out and seen[sample.entry] % period == 0) == held_out:
                yield sample

    def _all(self) -> Iterator[Sample]:
        for source in self._sources:
            arrays = read_arrays(source)
            with _naming(source):
                found = self._fitting(arrays)
                for sample in found:
                    _require_numbers(self._entries[sample.entry], sample)
            if len(self._sources) == len(found) == 1:
                found = _rows(self._entries[found[0].entry], found[0])
            yield from found

    def _fitting(self, arrays: Mapping[str, Array]) -> list[Sample]:
        """Signatures may have inputs of one name, so arrays need suit only one of them."""
        found, misfits = [], []
        for index, entry in enumerate(self._entries):
            try:
                found += [Sample(index, inputs) for inputs in samples_for(entry, arrays)]
            except UsageError as misfit:
                misfits.append(misfit)
        if not found:
            expected = "; or ".join(map(_expected, self._entries))
            misfits.append(UsageError(f"the data has {list(arrays)}, but is for {expected}"))
            raise misfits[0]
        return found


def _rows(entry: Entry, sample: Sample) -> list[Sample]:
    """One batch that is all the data is taken apart, so that some of it can be held out."""
    shapes = [node.type.shape or () for _, node in entry.inputs]
    if any(len(shape) < 2 or isinstance(shape[0], int) for shape in shapes):
        return [sample]
    if len({len(array) for array in sample.inputs}) != 1:
        return [sample]
    rows = zip(*sample.inputs, strict=True)
    return [Sample(sample.entry, [array[None] for array in row]) for row in rows]


def _sources(data: Dataset) -> list[Data]:
    if isinstance(data, str | os.PathLike) and os.path.isdir(data):
        paths = [path for path in Path(data).iterdir() if path.suffix.lower() in (".npy", ".npz")]
        if found := sorted(path for path in paths if not path.name.startswith(".")):
            return list(found)
        raise UsageError(f"{printable(os.fspath(data))}: the folder has no .npy or .npz file")
    parts = [data] if isinstance(data, str | os.PathLike | Mapping | np.ndarray) else data
    return [_named(part) for part in parts]


def _named(part: Data | ArrayLike) -> Data:
    return part if isinstance(part, str | os.PathLike | Mapping) else {"arr_0": part}


@contextmanager
def _naming(source: Data) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if isinstance(source, Mapping):
            raise
        raise UsageError(f"{printable(os.fspath(source))}: {error}") from None


def _expected(entry: Entry) -> str:
    inputs = ", ".join(f"{name!r}: {node.type}" for name, node in entry.inputs)
    return f"{entry.title}, which takes {inputs or 'nothing'}"


def _require_numbers(entry: Entry, sample: Sample) -> None:
    """A mask may well hold -inf."""
    for (name, _), array in zip(entry.inputs, sample.inputs, strict=True):
        if array.dtype.kind == "f" and not (array < np.inf).all():
            raise UsageError(f"the data for {name!r} holds NaN or +inf; it must be numbers")
