"""Finding inputs that a model accepts, and recording what it answers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circleopt.graph import Graph
from circleopt.types import Type
from circleopt.types.dtype import Array
from circleopt.types.limits import MAX_SEEDED_VALUES
from circleopt.verification.child import RunError
from circleopt.verification.feeds import Style, make_input
from circleopt.verification.sizes import FreeAxes, Shapes, with_shapes
from circleopt.verification.staging import Entry, Model, Stage

# Calls to make in a row, so that state shows. A later row is for a model that refuses the earlier.
_PROGRAMS = (
    (Style.NORMAL, Style.SATURATING, Style.UNIT),
    (Style.UNIT, Style.UNIT),
    (Style.TAME, Style.TAME),
    (Style.ZERO, Style.ZERO),
)
_ENOUGH_VALUES, _MOST_ROUNDS = 64, 8  # a few numbers could miss a sign or a clamp by chance
_MOST_REFUSALS = 8  # of sizes that inference has nothing against


class Trial(NamedTuple):
    """Calls in a row on a fresh interpreter: the inputs and the outputs of each."""

    inputs: list[list[Array]]
    outputs: list[list[Array]]
    sizes: dict[str, int]


def make_trials(stage: Stage, model: Model, entry: Entry, types: Sequence[Type]) -> Iterator[Trial]:
    """Trials on seeded inputs of these types, until each dynamic axis has had two sizes."""
    free = FreeAxes([node for _, node in entry.inputs], types)
    tried: dict[str, set[int]] = {name: set() for name in free.axes}
    refusals: list[RunError] = []
    ran = False
    for sizes, shapes, graph in _plausible(free, entry):
        if ran and all(len(tried[name]) > 1 or size in tried[name] for name, size in sizes.items()):
            continue
        try:
            yield _first_accepted(stage, model, entry, graph, shapes, sizes)
        except RunError as error:
            refusals.append(error)
            if error.timed_out or len(refusals) == _MOST_REFUSALS:
                break
        else:
            ran = True
            for name, size in sizes.items():
                tried[name].add(size)
    if not ran:
        raise refusals[0] if refusals else RunError("no size suits its dynamic axes")


def _plausible(free: FreeAxes, entry: Entry) -> Iterator[tuple[dict[str, int], Shapes, Graph]]:
    """Kernels may read out of bounds at a size that is not valid, so inference sifts them first."""
    found = False
    for sizes, shapes in free.guesses():
        given = {node: shape for (_, node), shape in zip(entry.inputs, shapes, strict=True)}
        if graph := with_shapes(entry.graph, given):
            found = True
            yield sizes, shapes, graph
    if not found and (stored := next(free.guesses(), None)):
        yield *stored, entry.graph


def _first_accepted(
    stage: Stage, model: Model, entry: Entry, graph: Graph, shapes: Shapes, sizes: dict[str, int]
) -> Trial:
    if (count := sum(map(math.prod, shapes))) > MAX_SEEDED_VALUES:
        raise RunError(
            f"its inputs hold {count} values, and at most {MAX_SEEDED_VALUES} are seeded"
        )
    twins = dict(zip(entry.graph.inputs, graph.inputs, strict=True))
    ports = [(twins[node], shape) for (_, node), shape in zip(entry.inputs, shapes, strict=True)]
    has_integers = any(n.type.dtype.is_integer and not n.type.quantization for n, _ in ports)
    largest = max((math.prod(shape) for shape in shapes), default=_ENOUGH_VALUES)
    rounds = min(-(-_ENOUGH_VALUES // max(largest, 1)), _MOST_ROUNDS)
    refusals = []
    for styles in _PROGRAMS if has_integers else _PROGRAMS[:1]:
        random = np.random.default_rng(0)
        inputs = [[make_input(*port, style, random) for port in ports] for style in styles * rounds]
        try:
            return Trial(inputs, stage.run(model, list(map(entry.call, inputs))), sizes)
        except RunError as error:
            if error.timed_out:
                raise
            refusals.append(error)
    raise refusals[0]
