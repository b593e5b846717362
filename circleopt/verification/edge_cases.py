"""The inputs that follow the ordinary ones: each batch looks for a kind of fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from circleopt.errors import printable
from circleopt.nodes import Const
from circleopt.types.dtype import Array
from circleopt.verification import feeds
from circleopt.verification.feeds import Style
from circleopt.verification.search import Search
from circleopt.verification.staging import Entry, Stage
from circleopt.verification.trials import Trial, draw, rounds_for
from circleopt.verification.usage import Usage

_EDGES = (Style.ZERO, Style.SPARSE, Style.TINY, Style.WHOLE, Style.NEGATIVE, Style.BINARY)
_TYPICAL = (Style.SHIFTED, Style.SATURATING, Style.NORMAL, Style.UNIT)
_MOST_TYPICAL = 128
_EXTREMES = (Style.PIXELS, Style.LARGE, Style.WIDE)
_SECONDS = 0.25  # of estimated work for each kind of batch, though each gets a few calls
_SEARCH_SECONDS = 1.0
_MODERATE = 20  # past this, a product of exponentials overflows


class Kind(Enum):
    ORDINARY = auto()
    """Typical seeded inputs, or the user's own."""
    EDGE = auto()
    EXTREME = auto()
    """So large that A may overflow."""
    NON_FINITE = auto()


class Batch(NamedTuple):
    kind: Kind
    title: str
    inputs: list[list[Array]]


class EdgeCases:
    """For one entry, at the sizes of a trial. `entries` has it as each model does, A first."""

    def __init__(
        self, stage: Stage, entries: Sequence[Entry], usages: Sequence[Usage], trial: Trial
    ) -> None:
        self._stage, self._entries, self._usages, self._trial = stage, entries, usages, trial
        self._random = np.random.default_rng(1)
        self._affordable = int(_SECONDS / trial.cost)
        self.unreached: list[str] = []
        """What no input reached, in words."""

    def batches(self) -> Iterator[Batch]:
        edges, extremes = self._drawn(_EDGES, least=3), self._drawn(_EXTREMES, least=1)
        yield Batch(Kind.EDGE, "zeros, ties and tiny values", edges)
        rows = self._rows()
        while some := list(islice(rows, _MOST_TYPICAL)):  # the suspects come first
            yield Batch(Kind.EDGE, "rows of tables", some)
        near = list(self._thresholds())
        yield Batch(Kind.EDGE, "thresholds", [x for x in near if not _is_extreme(x)])
        yield Batch(Kind.EXTREME, "large thresholds", [x for x in near if _is_extreme(x)])
        yield Batch(Kind.EXTREME, "large values", extremes)
        if any(usage.compared and usage.type.dtype.is_float for usage in self._usages):
            yield Batch(Kind.NON_FINITE, "NaN", self._drawn([Style.NON_FINITE] * 4, least=1))
        yield Batch(Kind.EDGE, "more typical inputs", more := self._more())
        seeds = [*self._trial.inputs, *edges, *extremes, *more]
        free = [feeds.is_free(*port) for port in zip(self._usages, self._trial.shapes, strict=True)]
        budget = int(_SEARCH_SECONDS / self._trial.cost)
        for entry in self._entries:
            search = Search(self._stage, entry.graph, [node for _, node in entry.inputs], free)
            found = search.run(seeds, budget)
            if search.one_way and entry is self._entries[0]:
                others = f" and {len(search.one_way) - 1} more" * (len(search.one_way) > 1)
                self.unreached.append(f"no input took {search.one_way[0]}{others} both ways")
            yield Batch(Kind.EXTREME, "decisions", found[: max(self._affordable, 4)])

    def _drawn(self, styles: Sequence[Style], least: int) -> list[list[Array]]:
        """Each style for all inputs at once, then for some of them beside ordinary values."""
        count, random = len(self._usages), self._random
        rounds = rounds_for(self._trial.shapes)
        program = [[style] * count for style in styles]
        program += [row for row in program if Style.ZERO not in row] * (rounds // 2)
        for index in range(count if count > 1 else 0):
            program += [[s if i == index else Style.NORMAL for i in range(count)] for s in styles]
        chosen = program[: max(min(self._affordable, 48), least)]
        return [draw(self._usages, self._trial.shapes, styles, random) for styles in chosen]

    def _more(self) -> list[list[Array]]:
        """A single weight shows only on an input that leaves its unit active."""
        constants = (node for node in self._entries[0].graph.nodes if isinstance(node, Const))
        weights = sum(math.prod(node.shape) for node in constants)
        styles = islice(cycle(_TYPICAL), min(self._affordable, weights // 32, _MOST_TYPICAL))
        count = len(self._usages)
        return [draw(self._usages, self._trial.shapes, [s] * count, self._random) for s in styles]

    def _with(self, index: int, array: Array, turn: int) -> list[Array]:
        """Ordinary inputs, but for one."""
        inputs = list(self._trial.inputs[turn % len(self._trial.inputs)])
        inputs[index] = array
        return inputs

    def _thresholds(self) -> Iterator[list[Array]]:
        ports = list(enumerate(zip(self._usages, self._trial.shapes, strict=True)))
        share = self._affordable // max(sum(bool(usage.thresholds) for usage in self._usages), 1)
        for index, (usage, shape) in ports:
            arrays = islice(feeds.at_thresholds(usage, shape, self._random), max(share, 1))
            yield from (self._with(index, array, turn) for turn, array in enumerate(arrays))

    def _rows(self) -> Iterator[list[Array]]:
        for index, (usage, shape) in enumerate(zip(self._usages, self._trial.shapes, strict=True)):
            if not usage.lookups or usage.type.quantization or not (count := math.prod(shape)):
                continue
            lookup, (rows, equal) = usage.lookup, feeds.rows_to_read(usage)
            count = max(count // len(lookup.sizes), 1)
            # Where the models hold the same table, only the way to it can be at fault.
            calls = max(min(self._affordable, _MOST_TYPICAL) if equal else 2 * self._affordable, 2)
            for turn, start in enumerate(range(0, len(rows), count)[:calls]):
                array = feeds.reading(usage, rows[start : start + count], shape)
                yield self._with(index, array, turn)
            if not equal and (read := len(set(rows[: calls * count]))) < lookup.rows:
                name = printable(self._entries[0].inputs[index][0])
                self.unreached.append(f"input {name!r} read {read} of a table's {lookup.rows} rows")


def _is_extreme(inputs: list[Array]) -> bool:
    return any(x.dtype.kind == "f" and np.abs(x).max(initial=0) > _MODERATE for x in inputs)
