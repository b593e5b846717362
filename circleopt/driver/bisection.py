"""Finding the rewrite that broke a model, by running the optimizer only part of the way."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Unpack

from circleopt.errors import CircleOptWarning, Problem
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.rewriting.runner import Pass, PhaseListener
from circleopt.verification.reference import Options, Reference
from circleopt.verification.samples import Data
from circleopt.verification.staging import Source, Stage
from circleopt.verification.verdict import Verdict

Optimizer = Callable[[Module, Sequence[PhaseListener]], object]


class Culprit(NamedTuple):
    pass_name: str
    place: str
    """The operator that was rewritten; for a pass over a whole graph, the first of them."""
    change: int
    """How many changes had been made with this one."""
    verdict: Verdict

    def __str__(self) -> str:
        return f"pass {self.pass_name} broke it at {self.place} (change {self.change})"


def first_breaking_change(
    original: Module,
    optimize: Optimizer,
    *,
    reference: Source | None = None,
    data: Data | None = None,
    **options: Unpack[Options],
) -> Culprit | None:
    """The change with which a copy of `original` stops giving the answers of the `reference`.

    That is `original` itself unless given. `optimize(copy, listeners)` must make the same changes
    each time. None means that no change is to blame (the result verifies, or `original` does
    not), or that none was found within the time limit of one verification.
    """

    def after(limit: int | None) -> tuple[Module, _Counter]:
        module, counter = original.copy(), _Counter(limit)
        with (
            suppress(_LimitReached),
            warnings.catch_warnings(action="ignore", category=CircleOptWarning),
        ):
            optimize(module, [counter])
        return module, counter

    with Stage() as stage:
        judge = Reference(stage, original if reference is None else reference, data, **options)
        deadline = time.monotonic() + judge.time_limit

        def fault(module: Module) -> Verdict | None:
            verdict = judge.check(module, deadline)
            return verdict if verdict.blames_b else None

        good, bad = 0, after(None)[1].changes
        module, counter = after(bad)
        if not bad or (verdict := fault(module)) is None:
            return None  # nothing broke it, or what did came after the last pass
        judge.keep_first_and_last_session()
        if fault(original) is not None:
            return None
        while bad - good > 1:
            middle = (good + bad) // 2
            module, stopped = after(middle)
            found = fault(module)
            if time.monotonic() >= deadline:
                return None
            if found is None:
                good = middle
            else:
                bad, verdict, counter = middle, found, stopped
    return Culprit(counter.pass_name, counter.place, bad, verdict)


class _LimitReached(BaseException):
    """Stops the optimizer between two changes. No `except Exception` catches it."""


class _Counter(PhaseListener):
    """Stops the run with change number `limit`, and remembers what that one was."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self.changes = limit, 0
        self.pass_name = self.place = ""
        self._graph: Graph | None = None
        self._before: dict[Node, tuple[Node | None, ...]] = {}

    def begin_pass(self, current: Pass, graph: Graph) -> None:
        self._graph = graph
        if self.changes + 1 == self.limit:
            self._before = {node: node.operands for node in graph.operators()}

    def changed(self, current: Pass, node: Node | None) -> None:
        self.changes += current is not infer_shapes
        if self.changes != self.limit:
            return
        graph = self._graph
        assert graph is not None
        gone = (n for n in self._before if n.graph is None)
        rewired = (n for n, operands in self._before.items() if n.operands != operands)
        node = node or next(gone, None) or next(rewired, None)
        subgraph = graph.module.graphs.index(graph) if graph.module else None
        named = (node, *node.results) if node else ()
        name = next((n.name for n in named if n.name), None)
        self.pass_name = current.name
        self.place = Problem((), subgraph, None, node.code if node else None, name).place
        raise _LimitReached
