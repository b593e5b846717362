"""Measuring how far a quantized module's answers are from the float one's."""

from __future__ import annotations

import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.specification import to_real, to_stored
from circleopt.types.dtype import Array
from circleopt.verification.calibration import loaded, observe
from circleopt.verification.calibration_data import Sample, entries_of
from circleopt.verification.staging import Stage
from circleopt.verification.verdict import OutputError

_LARGEST_ANSWER = 1e30  # past this an answer is a mask, and would hide every other


class Difference:
    """Between one tensor's expected and actual values, over any number of samples."""

    def __init__(self) -> None:
        self._squares: list[tuple[float, float]] = []
        self._agreeing = self._rows = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._squares.append((math.inf, 1))
        elif expected.dtype.kind != "f":
            self._squares.append((int((expected != actual).sum()), expected.size))
        else:
            counted = np.abs(expected) < np.float32(_LARGEST_ANSWER)
            wanted = expected[counted].astype(float)
            error = actual[counted] - wanted
            self._squares.append(
                (np.nan_to_num(error @ error, nan=math.inf, posinf=math.inf), wanted @ wanted)
            )
            if expected.ndim and expected.size and expected.shape[-1] > 1:
                self._agreeing += int((expected.argmax(-1) == actual.argmax(-1)).sum())
                self._rows += expected.size // expected.shape[-1]

    def error(self, standard_errors: float = 0) -> float:
        """With `standard_errors`, it allows that much for other samples being worse."""
        errors, norms = np.array(self._squares, float).T
        if not (norms.any() and np.isfinite(errors).all()):
            return math.inf if errors.any() else 0.0
        ratio = errors.sum() / norms.sum()
        spread = np.linalg.norm(errors - ratio * norms) / norms.sum()
        return math.sqrt(ratio + standard_errors * spread)

    @property
    def top1_agreement(self) -> float | None:
        return self._agreeing / self._rows if self._rows else None


class Reference:
    """A float module's answers to some samples. They wait on disk, however many there are."""

    def __init__(
        self, stage: Stage, module: Module, samples: Callable[[], Iterable[Sample]]
    ) -> None:
        self._stage, self._samples, self._entries = stage, samples, entries_of(module)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.count = 0
        for _, answers in self._answers(module):
            pickle.dump(answers, self._file)
            self.count += 1

    def differences(self, module: Module) -> dict[tuple[int, int], Difference]:
        """For each entry and each of its outputs, by their indices."""
        found: dict[tuple[int, int], Difference] = defaultdict(Difference)
        self._file.seek(0)
        for entry, answers in self._answers(module):
            for index, pair in enumerate(zip(pickle.load(self._file), answers, strict=True)):
                found[entry, index].add(*pair)
        return found

    def worst_error(self, module: Module, standard_errors: float = 0) -> float:
        return max((d.error(standard_errors) for d in self.differences(module).values()), default=0)

    def errors(self, module: Module) -> Iterator[OutputError]:
        for (index, position), found in self.differences(module).items():
            entry = self._entries[index]
            name = entry.outputs[position][0]
            yield OutputError(entry.signature, position, name, found.error(), found.top1_agreement)

    def _answers(self, module: Module) -> Iterator[tuple[int, list[Array]]]:
        """As real numbers, also where the interface is quantized."""
        entries = entries_of(module)
        with loaded(self._stage, module, xnnpack=True) as invoke:
            for index, arrays in self._samples():
                entry = entries[index]
                inputs = map(to_stored, arrays, [x.type for _, x in entry.inputs])
                answers = invoke(entry.call(list(inputs)))
                yield index, list(map(to_real, answers, [y.type for _, y in entry.outputs]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class _Recording:
    def __init__(self, tensor: Node) -> None:
        self.tensor = tensor
        self.values: list[Array] = []

    def add(self, values: Array) -> None:
        self.values.append(to_real(values, self.tensor.type))


def inner_errors(
    stage: Stage,
    before: Module,
    after: Module,
    twins: Mapping[Node, Node],
    samples: Sequence[Sample],
) -> dict[Node, float]:
    """The error at each tensor of `before` that has a twin in `after`, if a sample reaches it."""
    recordings = [(_Recording(old), _Recording(new)) for old, new in twins.items()]
    observe(stage, before, [old for old, _ in recordings], samples)
    observe(stage, after, [new for _, new in recordings], samples)
    errors = {}
    for old, new in recordings:
        if old.values and new.values:
            difference = Difference()
            for pair in zip(old.values, new.values, strict=False):
                difference.add(*pair)
            errors[old.tensor] = difference.error()
    return errors
