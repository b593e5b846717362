"""Finding sizes and inputs that a model accepts, and recording what it answers."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from circleopt.analysis.required_sizes import required_sizes
from circleopt.analysis.work import macs
from circleopt.errors import printable
from circleopt.graph import Graph
from circleopt.types import Type
from circleopt.types.dtype import Array
from circleopt.types.limits import MAX_SEEDED_VALUES
from circleopt.verification.child import RunError
from circleopt.verification.feeds import Style, make_input
from circleopt.verification.sizes import FreeAxes, Shapes, with_shapes
from circleopt.verification.staging import Entry, Model, Stage
from circleopt.verification.usage import Usage

# Calls to make in a row, so that state shows. A later row is for a model that refuses the earlier.
_PROGRAMS = (
    (Style.NORMAL, Style.SHIFTED, Style.UNIT, Style.SATURATING),
    (Style.UNIT, Style.UNIT),
    (Style.TAME, Style.TAME),
    (Style.ZERO, Style.ZERO),
)
_ENOUGH_VALUES, _MOST_ROUNDS = 64, 6  # a few numbers could miss a sign or a clamp by chance
_MOST_REFUSALS, _MOST_CRASHES = 48, 6  # each crash costs a new process
_SECONDS = 2.0  # of estimated work for the first calls at one size, though there are always two


class Trial(NamedTuple):
    """Calls in a row on a fresh interpreter: the inputs and the outputs of each."""

    inputs: list[list[Array]]
    outputs: list[list[Array]]
    sizes: dict[str, int]
    cost: float
    """Roughly the seconds that one call takes."""
    partial: bool = False
    """Whether the model refused some of the inputs."""

    @property
    def shapes(self) -> Shapes:
        return [array.shape for array in self.inputs[0]]


def make_trials(
    stage: Stage,
    model: Model,
    entry: Entry,
    types: Sequence[Type],
    usages: Sequence[Usage] | None = None,
    degenerate: Callable[[Trial], bool] = lambda _: False,
) -> Iterator[Trial]:
    """Trials on seeded inputs of these types, until each dynamic axis has had two sizes.

    A trial that is `degenerate` is used only for lack of a better one.
    """
    inputs = [node for _, node in entry.inputs]
    usages = usages or [Usage.of(node) for node in inputs]
    free = FreeAxes(inputs, types)
    tried: dict[str, set[int]] = {name: set() for name in free.axes}
    guesses = list(free.guesses())
    required = required_sizes(entry.graph) if free.axes else {}
    required = {name: size for name, size in required.items() if name in free.axes}
    pending, seen = deque([guesses[0], *(sizes | required for sizes in guesses), *guesses]), []
    refusals: list[RunError] = []
    postponed: list[Trial] = []
    ran = False
    while pending and len(refusals) + len(postponed) < _MOST_REFUSALS:
        sizes = pending.popleft()
        if sizes in seen or (shapes := free.shapes(sizes)) is None:
            continue
        if ran and not _adds_a_size(sizes, tried):
            continue
        seen.append(sizes)
        # Kernels may read out of bounds at a size that is not valid, so inference comes first.
        if (graph := with_shapes(entry.graph, dict(zip(inputs, shapes, strict=True)))) is None:
            stage.require_time()
            continue
        try:
            most = len(_PROGRAMS[0]) if free.axes else None  # each size has calls of its own
            trial = first_accepted(stage, model, entry, usages, shapes, graph, most)
            trial = trial._replace(sizes=sizes)
        except RunError as error:
            refusals.append(error)
            if error.timed_out or sum(each.crashed for each in refusals) == _MOST_CRASHES:
                break
        else:
            if free.axes and degenerate(trial):
                postponed.append(trial)
                continue
            yield trial
            ran = True
            for name, size in sizes.items():
                tried[name].add(size)
            near = free.near(
                sizes, [name for name in tried if len(tried[name]) == 1 and name not in required]
            )
            pending = deque([*pending, *near] if sizes == free.stored else [*near, *pending])
    for trial in reversed(postponed):
        if _adds_a_size(trial.sizes, tried):
            yield trial
            return
    if not ran and not refusals and (shapes := free.shapes(free.stored)) is not None:
        trial = first_accepted(stage, model, entry, usages, shapes, entry.graph)
        yield trial._replace(sizes=free.stored)
    elif not ran:
        raise refusals[0] if refusals else RunError("no size suits its dynamic axes")


def _adds_a_size(sizes: Mapping[str, int], tried: Mapping[str, set[int]]) -> bool:
    return any(len(tried[name]) < 2 and size not in tried[name] for name, size in sizes.items())


def first_accepted(
    stage: Stage,
    model: Model,
    entry: Entry,
    usages: Sequence[Usage],
    shapes: Shapes,
    graph: Graph,
    most_calls: int | None = None,
) -> Trial:
    """A trial at these shapes, for which `graph` is typed."""
    if (count := sum(map(math.prod, shapes))) > MAX_SEEDED_VALUES:
        raise RunError(
            f"its inputs hold {count} values, and at most {MAX_SEEDED_VALUES} are seeded"
        )
    cost = cost_of(graph)
    has_integers = any(u.type.dtype.is_integer and not u.type.quantization for u in usages)
    refusals = []
    for styles in _PROGRAMS if has_integers else _PROGRAMS[:2]:
        random = np.random.default_rng(0)
        program = (styles * rounds_for(shapes))[: max(2, int(_SECONDS / cost))][:most_calls]
        batch = [draw(usages, shapes, [style] * len(shapes), random) for style in program]
        try:
            inputs, outputs = accepted(stage, model, entry, batch)
        except RunError as error:
            if error.timed_out:
                raise
            refusals.append(error)
        else:
            return Trial(inputs, outputs, {}, cost, len(inputs) < len(batch))
    raise refusals[0]


def accepted(
    stage: Stage, model: Model, entry: Entry, batch: list[list[Array]]
) -> tuple[list[list[Array]], list[list[Array]]]:
    """The inputs that the model takes, and its answers. With state, it must take them all."""
    calls = list(map(entry.call, batch))
    if model.module and entry.graph.has_effects:
        return batch, stage.run(model, calls)
    answers = stage.attempt(model, calls)
    taken = [(x, y) for x, y in zip(batch, answers, strict=True) if not isinstance(y, str)]
    if not taken:
        raise RunError(printable(str(answers[0])))
    return [x for x, _ in taken], [y for _, y in taken]


def draw(
    usages: Sequence[Usage], shapes: Shapes, styles: Sequence[Style], random: np.random.Generator
) -> list[Array]:
    return [make_input(*port, random) for port in zip(usages, shapes, styles, strict=True)]


def rounds_for(shapes: Shapes) -> int:
    """How often to draw each style of input."""
    largest = max((math.prod(shape) for shape in shapes), default=_ENOUGH_VALUES)
    return min(-(-_ENOUGH_VALUES // max(largest, 1)), _MOST_ROUNDS)


def cost_of(graph: Graph) -> float:
    """An estimate, and no measurement, so that the same calls are made on every machine."""
    operators = graph.operators()
    written = sum(_bytes(x.type) for node in operators for x in node.results)
    ported = sum(node.type.byte_count() for node in (*graph.inputs, *graph.outputs))
    called = sum(len(callee.nodes) for node in operators for callee in node.subgraphs)
    work = sum(map(macs, operators)) / 5e9 + written / 1e9 + ported / 1e8
    return 2e-4 + work + 2e-6 * len(operators) + 2e-5 * called


def _bytes(type: Type) -> int:
    """A size that the data decides, such as the length of speech, is taken to be sizeable."""
    return max(type.byte_count(), min(type.byte_count(64), 1 << 18))
