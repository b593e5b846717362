"""Passes, and the runner that takes them to a fixpoint.

Each local pass has a queue of the nodes that it has yet to see, in execution order. A change
queues only the nodes around it, so going back to the first pass costs what the change did,
not what the graph does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from heapq import heappop, heappush
from inspect import signature
from itertools import count
from typing import Any, Protocol

from circleopt.errors import CircleOptError, InternalError, ShapeError
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.rewriting.context import Context
from circleopt.shape_infer import infer_untyped

BASE_BUDGET = 1000
CHANGES_PER_NODE = 50


class Pass(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, graph: Graph) -> bool:
        """Change the graph or not, and say which."""


class BuiltPass:
    """A pass made of a function, which gets the run's context if it has a `context` parameter.

    With `roots` the function is given each node of those classes, and otherwise the whole graph.
    An `inexact` pass regroups float arithmetic, which is refused ahead of a rounding step. One that
    is `only_if_cheaper` only proposes, and the target's cost decides.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        roots: tuple[type[Node], ...] = (),
        inexact: bool = False,
        only_if_cheaper: bool = False,
    ) -> None:
        self.name, self.__doc__ = function.__name__, function.__doc__
        self.function, self.roots = function, roots
        self.inexact, self.only_if_cheaper = inexact, only_if_cheaper
        self.call: Callable[[Any, Context], Any] = lambda subject, context: function(subject)
        if "context" in signature(function).parameters:
            self.call = function

    def apply(self, subject: Any, context: Context) -> bool:
        return bool(self.call(subject, context))

    def run(self, graph: Graph) -> bool:
        """Apply this pass alone until it finds no more to do; returns whether it found any."""
        return PhaseRunner(graph).run([self])

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


class PhaseStrategy(Enum):
    RESTART = "restart"
    """After any change, go back to the first pass."""
    SATURATE = "saturate"
    """Run whole rounds of all the passes."""


class NoFixpointError(InternalError):
    def __init__(self, changes: int, passes: Sequence[str]) -> None:
        names = ", ".join(passes)
        super().__init__(f"no fixpoint after {changes} changes: {names} keep undoing each other")
        self.passes = passes


class PhaseListener:
    """Override what you want to hear of."""

    def begin_pass(self, current: Pass, graph: Graph) -> None:
        """A pass that has work starts on it."""

    def changed(self, current: Pass, node: Node | None) -> None:
        """One change is made: at `node`, or None for a pass that works on the whole graph."""

    def end_pass(self, current: Pass, graph: Graph, changed: bool) -> None:
        """The pass has no more work for now."""


class PhaseRunner:
    """Runs passes on a graph until none of them changes it."""

    def __init__(
        self,
        graph: Graph,
        strategy: PhaseStrategy = PhaseStrategy.RESTART,
        listeners: Iterable[PhaseListener] = (),
        *,
        context: Context | None = None,
    ) -> None:
        self.graph, self.strategy, self.listeners = graph, strategy, list(listeners)
        self.context = context

    def run(self, passes: Iterable[Pass]) -> bool:
        """Returns whether anything changed."""
        if self.graph.protected:
            return False
        passes = list(passes)
        if not passes or passes[0].name != "infer_shapes":
            infer_untyped(self.graph)
        with self.graph.journal() as journal:
            return _Phase(self, passes, journal).run()


class _Work:
    """What one pass has yet to look at."""

    def __init__(self, owner: Pass, index: int) -> None:
        self.owner, self.bit = owner, 1 << index
        self.built = owner if isinstance(owner, BuiltPass) else None
        self.roots = self.built.roots if self.built else ()
        self.sweep: list[Node] = []  # the rest of a look at every node, last first
        self.woken: list[tuple[int, int, Node]] = []  # a heap
        self.queued: set[Node] = set()
        self.swept_at = -1  # how many changes had been made when the latest sweep began

    def take(self) -> Node:
        """The earliest node that waits."""
        sweep, woken = self.sweep, self.woken
        if woken and not (sweep and sweep[-1].position < woken[0][0]):
            node = heappop(woken)[2]
        else:
            node = sweep.pop()
        self.queued.remove(node)
        return node


class _Phase:
    def __init__(self, runner: PhaseRunner, passes: list[Pass], journal: list[Node]) -> None:
        self.graph, self.listeners, self.journal = runner.graph, runner.listeners, journal
        self.context = runner.context or Context.of(runner.graph)
        self.restart = runner.strategy is PhaseStrategy.RESTART
        self.work = [_Work(each, index) for index, each in enumerate(passes)]
        # Sets of passes, a bit for each.
        self.whole = sum(work.bit for work in self.work if not work.roots)
        self.unstarted = self.due = self.whole
        self.unswept = 0
        self.interested: dict[type, list[_Work]] = {}
        self.sweeps: dict[_Work, list[Node]] = {}  # true until the next change
        self.ticket = count()
        self.changes = 0
        self.budget = BASE_BUDGET + CHANGES_PER_NODE * len(self.graph.nodes)
        self.recent: deque[str] = deque(maxlen=100)

    def run(self) -> bool:
        # A pattern can reach further than a change wakes nodes, so each pass ends with a sweep.
        while True:
            self.unswept = sum(w.bit for w in self.work if w.roots and w.swept_at != self.changes)
            self.due |= self.unswept
            if not self.due:
                return self.changes > 0
            while self.due:
                for work in [self._earliest()] if self.restart else self.work:
                    if self.due & work.bit:
                        self._run_pass(work)

    def _earliest(self) -> _Work:
        """A whole-graph pass runs first in its place; reruns wait until the rewrites are done."""
        local = self.due & ~self.whole
        ready = local | self.unstarted if local else self.due
        return self.work[(ready & -ready).bit_length() - 1]

    def _run_pass(self, work: _Work) -> None:
        before, graph, queued = self.changes, self.graph, work.queued
        self.context.inexact = bool(work.built and work.built.inexact)
        self.context.only_if_cheaper = bool(work.built and work.built.only_if_cheaper)
        if self.unswept & work.bit:
            self._begin_sweep(work)
        for listener in self.listeners:
            listener.begin_pass(work.owner, graph)
        if not work.roots:
            self.unstarted &= ~work.bit
            self.due &= ~work.bit
            if self._attempt(work, graph):
                self._count(work.owner, None)
        else:
            earlier = (work.bit - 1) & ~self.whole if self.restart else 0
            while queued and not self.due & earlier:
                node = work.take()
                if node.graph is graph and self._attempt(work, node):
                    self._count(work.owner, node)
            if not queued:
                self.due &= ~work.bit
        for listener in self.listeners:
            listener.end_pass(work.owner, graph, self.changes > before)

    def _begin_sweep(self, work: _Work) -> None:
        """List the pass's nodes at its turn, so that it never visits what earlier passes erased."""
        if work not in self.sweeps:
            self.sweeps = {each: [] for each in self.work}
            for node in reversed(self.graph.ordered()):
                for each in self._interested_in(type(node)):
                    self.sweeps[each].append(node)
        work.sweep, work.swept_at = self.sweeps.pop(work), self.changes
        work.queued.update(work.sweep)
        self.unswept &= ~work.bit

    def _attempt(self, work: _Work, subject: Any) -> bool:
        try:
            return (
                work.built.apply(subject, self.context) if work.built else work.owner.run(subject)
            )
        except Exception as error:
            placed = isinstance(error, ShapeError) and error.problems[0].op is not None
            if placed or (
                isinstance(error, CircleOptError)
                and not isinstance(error, ShapeError | InternalError)
            ):
                raise
            place = self.graph.problem(subject).place if isinstance(subject, Node) else subject
            raise InternalError(
                f"pass {work.owner.name} failed at {place}: {type(error).__name__}: {error}"
            ) from error

    def _count(self, current: Pass, node: Node | None) -> None:
        self.changes += 1
        self.due |= self.whole
        self.sweeps.clear()
        self.recent.append(current.name)
        if self.changes > self.budget:
            raise NoFixpointError(self.changes, list(dict.fromkeys(self.recent)))
        self._wake(self.journal)
        self.journal.clear()
        for listener in self.listeners:
            listener.changed(current, node)

    def _wake(self, nodes: Iterable[Node]) -> None:
        for node in dict.fromkeys(nodes):
            for work in self._interested_in(type(node)) if node.graph else ():
                if not self.unswept & work.bit and node not in work.queued:
                    self.due |= work.bit
                    work.queued.add(node)
                    heappush(work.woken, (node.position, next(self.ticket), node))

    def _interested_in(self, cls: type) -> list[_Work]:
        if (interested := self.interested.get(cls)) is None:
            interested = self.interested[cls] = [
                work for work in self.work if issubclass(cls, work.roots)
            ]
        return interested
