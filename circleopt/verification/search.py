"""A search for inputs that take each decision inside a graph both ways.

A copy of the graph gives the operands of its comparisons, ArgMaxes and lookups as outputs. Each
outcome is a goal with a score, which is positive once the outcome occurs. Hill climbing raises
the scores; bisection then finds inputs just to either side of each turning point.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

from circleopt import nodes as op
from circleopt.analysis.constants import ints, is_weight
from circleopt.errors import printable
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Input, Node
from circleopt.types.dtype import Array
from circleopt.verification.child import RunError
from circleopt.verification.engines import Call
from circleopt.verification.feeds import shifts, stored
from circleopt.verification.staging import Model, Stage
from circleopt.verification.usage import dependents, lookup_of, real_values

Inputs: TypeAlias = list[Array]

_MOST_DECISIONS = 32
_ELEMENTS, _CLASSES = 6, 256  # goals of one comparison, and of one ArgMax or table
_BROOD = 32  # inputs tried in one round
_PATIENCE = 12  # rounds in which no goal is reached
_USUAL_BOUNDARIES, _MOST_BOUNDARIES, _HALVINGS = 12, 48, 24
_LARGEST = 1e9


class Search:
    def __init__(
        self, stage: Stage, graph: Graph, inputs: Sequence[Input], free: Sequence[bool]
    ) -> None:
        """`free` says which of the inputs may be given any value."""
        self._stage, self._graph, self._inputs, self._free = stage, graph, inputs, free
        moved = dependents(node for node, flag in zip(inputs, free, strict=True) if flag)
        decisions = [n for n in graph.operators() if any(x in moved for x in _deciding(n))]
        usable = not graph.has_effects and len(inputs) == len(graph.inputs)
        self.decisions = decisions[:_MOST_DECISIONS] if usable else []
        self._watched = list(dict.fromkeys(x for n in self.decisions for x in _deciding(n)))
        self._random = np.random.default_rng(0)
        self._goals: list[Node] = []
        self.one_way: list[str] = []
        """The comparisons and ArgMaxes that had the same outcome on every input."""

    def run(self, seeds: Sequence[Inputs], budget: int) -> list[Inputs]:
        """Inputs worth comparing on, found in about `budget` calls."""
        if not self.decisions:
            return []
        self._model, self._budget = self._watcher(), budget
        found: list[Inputs] = []
        with suppress(RunError):
            if tried := self._scored(seeds):
                known = {id(inputs) for inputs in seeds}
                above, below = self._climb(tried)
                found += {id(x): x for x in above if x and id(x) not in known}.values()
                found += self._boundaries(above, below)
        self._stage.discard(self._model)
        return found

    def _watcher(self) -> Model:
        """A model that gives the operands of the decisions."""
        original = self._graph.module
        assert original is not None
        graph = original.copy().graphs[original.graphs.index(self._graph)]
        copies: dict[Node | None, Any] = dict(zip(self._graph.inputs, graph.inputs, strict=True))
        for old, new in zip(self._graph.operators(), graph.operators(), strict=True):
            copies.update(zip(old.operands, new.operands, strict=True))
        outputs = [op.Output(copies[x], type=x.type) for x in self._watched]
        graph.set_interface([copies[node] for node in self._inputs], outputs)
        return Model(Module(graph, format=original.format))

    def _scored(self, batch: Sequence[Inputs]) -> list[tuple[Inputs, Array]]:
        """Each input that the graph accepts, with the score of every goal."""
        return [(x, s) for x, s in zip(batch, self._scores(batch), strict=True) if s is not None]

    def _scores(self, batch: Sequence[Inputs]) -> Iterator[Array | None]:
        self._budget -= len(batch)
        for answer in self._stage.attempt(self._model, list(map(Call, batch))):
            if isinstance(answer, str) or not all(x.size for x in answer):
                yield None
                continue
            values = {x: real_values(y, x.type) for x, y in zip(self._watched, answer, strict=True)}
            with np.errstate(all="ignore"):
                parts = [_goal_scores(node, values) for node in self.decisions]
            goals = [n for n, part in zip(self.decisions, parts, strict=True) for _ in part]
            self._goals = self._goals or goals
            yield (
                np.nan_to_num(np.concatenate(parts), nan=-np.inf) if goals == self._goals else None
            )

    def _climb(
        self, tried: list[tuple[Inputs, Array]]
    ) -> tuple[list[Inputs | None], list[Inputs | None]]:
        """For each goal, the first input that reached it and the first that did not."""
        best = np.full(len(self._goals), -np.inf)
        leaders = [tried[0][0]] * len(best)
        below: list[Inputs | None] = [None] * len(best)
        parents, idle = [inputs for inputs, _ in tried], 0
        while True:
            idle += 1
            reached = np.count_nonzero(best > 0)
            for inputs, scores in tried:
                for goal in np.flatnonzero((best <= 0) & (scores > best)):
                    best[goal], leaders[goal] = scores[goal], inputs
                for goal in np.flatnonzero(scores <= 0):
                    below[goal] = below[goal] or inputs
            idle *= np.count_nonzero(best > 0) == reached
            if (best > 0).all() or idle > _PATIENCE or self._budget < _BROOD:
                break
            chosen = self._random.choice(np.flatnonzero(best <= 0), _BROOD)
            tried = self._scored([self._mutated(leaders[goal], parents) for goal in chosen])
        above = [x if score > 0 else None for x, score in zip(leaders, best, strict=True)]
        outcomes = Counter(node for node, x in zip(self._goals, above, strict=True) if x)
        turned = {node for node, x, y in zip(self._goals, above, below, strict=True) if x and y}
        self.one_way = [
            f'{node.code} "{printable(node.name)}"' if node.name else node.code
            for node in self.decisions
            if isinstance(node, op.Comparison | op.ArgMax | op.ArgMin)
            if node not in turned and outcomes[node] < self._goals.count(node)
        ]
        return above, below

    def _mutated(self, inputs: Inputs, others: Sequence[Inputs]) -> Inputs:
        random = self._random
        other, mutant = others[int(random.integers(len(others)))], list(inputs)
        everything = random.random() < 0.3
        chosen = random.choice(np.flatnonzero(self._free))
        for index, node in enumerate(self._inputs):
            if self._free[index] and (everything or index == chosen):
                values = _mutation(inputs[index].astype(np.float64), other[index], random)
                mutant[index] = stored(np.clip(values, -_LARGEST, _LARGEST), node.type)
        return mutant

    def _boundaries(
        self, above: Sequence[Inputs | None], below: Sequence[Inputs | None]
    ) -> Iterator[Inputs]:
        """Inputs that close in on where a goal turns, so that a slightly moved threshold shows."""
        ends = {g: [x, y] for g, (x, y) in enumerate(zip(above, below, strict=True)) if x and y}
        # The goals of all decisions take turns.
        order = sorted(ends, key=lambda goal: goal - self._goals.index(self._goals[goal]))
        affordable = max(self._budget, 0) // _HALVINGS
        wanted = np.clip(affordable // 3, _USUAL_BOUNDARIES, _MOST_BOUNDARIES)
        goals = order[: min(wanted, affordable)]
        for halving in range(_HALVINGS if goals else 0):
            middles = [self._between(*ends[goal]) for goal in goals]
            for goal, middle, scores in zip(goals, middles, self._scores(middles), strict=True):
                ends[goal][scores is None or bool(scores[goal] <= 0)] = middle
            if halving % 4 == 3:
                yield from {id(x): x for goal in goals for x in ends[goal]}.values()

    def _between(self, a: Inputs, b: Inputs) -> Inputs:
        return [
            stored((x.astype(np.float64) + y) / 2, node.type) if free else x
            for x, y, node, free in zip(a, b, self._inputs, self._free, strict=True)
        ]


def _mutation(x: Array, other: Array, random: Generator) -> Array:
    size = (np.abs(x).mean() + 1e-3) * 10 ** random.uniform(-2, 1)
    match random.integers(6):
        case 0:
            return np.asarray(x * random.choice([-1, 0.01, 0.3, 0.9, 1.1, 3, 30]))
        case 1:
            return np.asarray(x + size * random.standard_normal(x.shape))
        case 2:
            return np.asarray(x + size * shifts(x.shape, random))
        case 3 if x.ndim:  # one row, column or channel
            moved, axis = x.copy(), random.integers(x.ndim)
            np.moveaxis(moved, axis, 0)[random.integers(x.shape[axis])] += size * random.normal()
            return moved
        case 4:
            return np.where(random.random(x.shape) < 0.3, other, x)
    return np.asarray(x + size * random.normal())


def _deciding(node: Node) -> list[Node]:
    """The numbers on which an operator's choice rests; none if it makes no choice."""
    found: list[Node] = []
    match node:
        case op.Comparison() if node.x is not node.y:
            found = [node.x, node.y]
        case op.Maximum() | op.Minimum() if is_weight(node.x) or is_weight(node.y):
            found = [node.x, node.y]
        case op.ArgMax(x, Const(ints=[_])) | op.ArgMin(x, Const(ints=[_])) | op.TopKV2(x):
            found = [x]
        case op.Softmax() if node.type.quantization and _is_answer(node):
            found = [node.x]  # away from a tie, its few steps hide what changed before it
        case op.LogicalAnd() | op.LogicalOr() if _is_condition(node):
            found = [*_deciding(node.x), *_deciding(node.y)]
        case op.Gather() | op.EmbeddingLookup() | op.OneHot():
            found = [_before_rounding(node.indices)]
    return found if all(x.type.dtype.is_float or x.type.dtype.is_integer for x in found) else []


def _is_answer(node: Node) -> bool:
    passing = (
        user for user in node.users if isinstance(user, op.View | op.Quantize | op.Dequantize)
    )
    return any(isinstance(user, op.Output) for user in node.users) or any(map(_is_answer, passing))


def _before_rounding(x: Node) -> Node:
    """A score that follows the unrounded value shows which way to climb."""
    while isinstance(x, op.Cast | op.Floor | op.View):
        x = x.x
    return x


def _is_condition(node: Node, depth: int = 6) -> bool:
    if isinstance(node, op.LogicalAnd | op.LogicalOr):
        return depth > 0 and all(_is_condition(x, depth - 1) for x in (node.x, node.y))
    return isinstance(node, op.Comparison) and bool(_deciding(node))


def _goal_scores(node: Node, values: Mapping[Node, Array]) -> Array:
    if isinstance(node, op.Binary):
        gaps = _margin(node, values).reshape(-1)
        if isinstance(node, op.Equal | op.NotEqual):  # bisection then passes through equality
            gaps = (values[node.x] - values[node.y]).reshape(-1)
        some = gaps[_spaced(len(gaps), _ELEMENTS, repeat=True)]
        some = some[: 0 if isinstance(node, op.Maximum | op.Minimum) else None]
        return np.concatenate([[gaps.max(), -gaps.min()], some, -some])
    if isinstance(node, op.ArgMax | op.ArgMin | op.TopKV2 | op.Softmax):
        (axis,) = (isinstance(node, op.ArgMax | op.ArgMin) and ints(node.axis)) or (-1,)
        x = np.moveaxis(values[node.x], axis, -1) * (-1 if isinstance(node, op.ArgMin) else 1)
        x = x.reshape(-1, x.shape[-1])
        top = np.sort(x, axis=1)[:, -2:]
        classes = x[:, _spaced(x.shape[1], _CLASSES)]
        rivals = np.where(classes == top[:, -1:], top[:, :1], top[:, -1:])
        return np.asarray((classes - rivals).max(axis=0))
    assert isinstance(node, op.Gather | op.EmbeddingLookup | op.OneHot)
    lookup, indices = lookup_of(node, node.indices), np.unique(values[_deciding(node)[0]])
    middles = _spaced(lookup.rows if lookup else 1, _CLASSES) + 0.499
    return np.asarray(0.5 - np.abs(indices[:, None] - middles).min(axis=0))


def _margin(node: Node, values: Mapping[Node, Array]) -> Array:
    """How far a condition is from turning: positive where it holds."""
    assert isinstance(node, op.Binary)
    if isinstance(node, op.LogicalAnd | op.LogicalOr):
        join = np.minimum if isinstance(node, op.LogicalAnd) else np.maximum
        return np.asarray(join(_margin(node.x, values), _margin(node.y, values)))
    gap = np.asarray(values[node.x] - values[node.y])
    if isinstance(node, op.Equal | op.NotEqual):
        return np.asarray((1e-9 - np.abs(gap)) * (1 if isinstance(node, op.Equal) else -1))
    return -gap if isinstance(node, op.Less | op.LessEqual) else gap


def _spaced(count: int, most: int, repeat: bool = False) -> Array:
    """Up to `most` evenly spaced positions; with `repeat`, always that many."""
    return np.linspace(0, count - 1, most if repeat else min(count, most)).round().astype(int)
