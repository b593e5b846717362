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
from itertools import count
from typing import Any, Protocol, TypeAlias

from circleopt.errors import CircleOptError, InternalError, ShapeError, UsageError
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.rewriting import try_replace
from circleopt.shape_infer import infer_untyped

Replacement: TypeAlias = Node | Sequence[Node] | None

BASE_BUDGET = 1000
CHANGES_PER_NODE = 50


class Pass(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, graph: Graph) -> bool:
        """Change the graph or not, and say which."""


class LocalPass:
    """A pass that looks at one node at a time, of the classes in `roots`."""

    def __init__(
        self,
        name: str,
        roots: tuple[type[Node], ...],
        visit: Callable[[Any], bool],
        doc: str | None = None,
    ) -> None:
        self.name, self.roots, self.visit, self.__doc__ = name, roots, visit, doc

    def run(self, graph: Graph) -> bool:
        """Apply this pass alone until it finds no more to do; returns whether it found any."""
        return PhaseRunner(graph).run([self])

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


class Rewrite(LocalPass):
    """A local pass made of a function that proposes a node's replacement."""

    def __init__(
        self,
        name: str,
        roots: tuple[type[Node], ...],
        propose: Callable[[Any], Replacement],
        doc: str | None = None,
    ) -> None:
        super().__init__(name, roots, self._apply, doc)
        self.propose = propose

    def _apply(self, node: Node) -> bool:
        new = self.propose(node)
        return new is not None and try_replace(node, new)

    def part(
        self, name: str, doc: str, *roots: type[Node], when: Callable[[Any], object] | None = None
    ) -> Rewrite:
        """This rewrite under another name, for only these classes and nodes that suit `when`."""

        def propose(node: Node) -> Replacement:
            return self.propose(node) if when is None or when(node) else None

        return Rewrite(name, roots or self.roots, propose, doc)


def rewrite(*roots: type[Node]) -> Callable[[Callable[[Any], Replacement]], Rewrite]:
    """Make a pass of a function that takes a node of these classes and returns its replacement.

    The function returns None to decline, and one node per result for an operator with several.
    It never rewires, names or types anything.
    """
    if not roots or not all(isinstance(root, type) and issubclass(root, Node) for root in roots):
        raise UsageError("@rewrite needs the node classes to look at, as in @rewrite(Transpose)")
    return lambda propose: Rewrite(propose.__name__, roots, propose, propose.__doc__)


class GraphPass:
    """A pass made of a function that changes a whole graph and says whether it did."""

    def __init__(self, change: Callable[[Graph], bool]) -> None:
        self.name, self.__doc__, self._change = change.__name__, change.__doc__, change

    def run(self, graph: Graph) -> bool:
        if graph.protected:
            return False
        infer_untyped(graph)
        return self._change(graph)

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


class PhaseStrategy(Enum):
    RESTART = "restart"
    """After any change, go back to the first pass."""
    SATURATE = "saturate"
    """Run whole rounds of all the passes."""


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
    ) -> None:
        self.graph, self.strategy, self.listeners = graph, strategy, list(listeners)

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
        self.local = owner if isinstance(owner, LocalPass) else None
        self.heap: list[tuple[int, int, Node]] = []
        self.queued: set[Node] = set()


class _Phase:
    def __init__(self, runner: PhaseRunner, passes: list[Pass], journal: list[Node]) -> None:
        self.graph, self.listeners, self.journal = runner.graph, runner.listeners, journal
        self.restart = runner.strategy is PhaseStrategy.RESTART
        self.work = [_Work(each, index) for index, each in enumerate(passes)]
        # Sets of passes, a bit for each.
        self.whole = sum(work.bit for work in self.work if work.local is None)
        self.unstarted = self.due = self.whole
        self.interested: dict[type, list[_Work]] = {}
        self.ticket = count()
        self.changes = 0
        self.budget = BASE_BUDGET + CHANGES_PER_NODE * len(self.graph.nodes)
        self.recent: deque[str] = deque(maxlen=100)

    def run(self) -> bool:
        swept = -1
        # A pattern can reach further than a change wakes nodes, so end with a sweep over all.
        while swept != self.changes:
            swept = self.changes
            self._wake(self.graph.ordered())
            while self.due:
                for work in [self._earliest()] if self.restart else self.work:
                    if self.due & work.bit:
                        self._run_pass(work)
        return self.changes > 0

    def _earliest(self) -> _Work:
        """A pass over the whole graph has its first turn in order; later ones cost, and wait."""
        local = self.due & ~self.whole
        ready = local | self.unstarted if local else self.due
        return self.work[(ready & -ready).bit_length() - 1]

    def _run_pass(self, work: _Work) -> None:
        before, graph, heap = self.changes, self.graph, work.heap
        for listener in self.listeners:
            listener.begin_pass(work.owner, graph)
        if work.local is None:
            self.unstarted &= ~work.bit
            self.due &= ~work.bit
            if self._attempt(work.owner, work.owner.run, graph):
                self._count(work.owner, None)
        else:
            earlier = (work.bit - 1) & ~self.whole if self.restart else 0
            while heap and not self.due & earlier:
                node = heappop(heap)[2]
                work.queued.discard(node)
                if node.graph is graph and self._attempt(work.owner, work.local.visit, node):
                    self._count(work.owner, node)
            if not heap:
                self.due &= ~work.bit
        for listener in self.listeners:
            listener.end_pass(work.owner, graph, self.changes > before)

    def _attempt(self, current: Pass, step: Callable[[Any], bool], subject: Node | Graph) -> bool:
        try:
            return step(subject)
        except Exception as error:
            placed = isinstance(error, ShapeError) and error.problems[0].op is not None
            if placed or (
                isinstance(error, CircleOptError)
                and not isinstance(error, ShapeError | InternalError)
            ):
                raise
            place = self.graph.problem(subject).place if isinstance(subject, Node) else subject
            raise InternalError(
                f"pass {current.name} failed at {place}: {type(error).__name__}: {error}"
            ) from error

    def _count(self, current: Pass, node: Node | None) -> None:
        self.changes += 1
        self.due |= self.whole
        self.recent.append(current.name)
        if self.changes > self.budget:
            names = ", ".join(dict.fromkeys(self.recent))
            raise InternalError(
                f"no fixpoint after {self.changes} changes: {names} keep undoing each other"
            )
        self._wake(self.journal)
        self.journal.clear()
        for listener in self.listeners:
            listener.changed(current, node)

    def _wake(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.graph is None:
                continue
            if (interested := self.interested.get(type(node))) is None:
                interested = self.interested[type(node)] = [
                    work for work in self.work if work.local and isinstance(node, work.local.roots)
                ]
            for work in interested:
                if node not in work.queued:
                    self.due |= work.bit
                    work.queued.add(node)
                    heappush(work.heap, (node.position, next(self.ticket), node))
