"""A Target says which operators a device runs, and why not the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from itertools import chain
from typing import Any, TypeAlias

from circleopt.errors import Problem, UsageError, printable, suggestion
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import Custom, Node, StablehloComposite
from circleopt.shape_infer import infer_untyped
from circleopt.targets.cost import generic_cost

Constraint: TypeAlias = Callable[[Any], "str | Iterable[str | None] | None"]
"""Gives the reason, or the reasons, why a node will not run; None if it has nothing against it."""

Operators: TypeAlias = Mapping[Any, Iterable[Constraint]]

BUILT_IN = {
    "ethos-n": "ethos_n",
    "ethos-n-uint8": "ethos_n",
    "ethos-u55": "ethos_u",
    "ethos-u85": "ethos_u",
    "litert-cpu": "litert_cpu",
    "litert-gpu": "litert_gpu",
    "one": "one",
    "onert": "onert",
    "tflite-micro": "tflite_micro",
}


class Target:
    """The operators that a device runs, and on what conditions.

    `operators` maps a node class, or a tuple of them, to its constraints. A class stands for its
    subclasses too, and one that is listed twice has to meet both lists. `constraints` hold for
    every operator.

    `cost` gives an operator's time in any one unit, and `memory` the bytes that a module needs.
    With `resizes`, callers can give a loaded model inputs of other sizes, unless those reach
    an operator of the `unresizable` classes. `fallback` is the target that runs what this one
    rejects, so that a rejection only costs time.
    """

    def __init__(
        self,
        name: str,
        operators: Operators,
        constraints: Iterable[Constraint] = (),
        *,
        cost: Callable[[Any], float] | None = None,
        memory: Callable[[Module], int] | None = None,
        resizes: bool = False,
        unresizable: Iterable[type[Node]] = (),
        fallback: Target | None = None,
    ) -> None:
        if not name or not isinstance(name, str):
            raise UsageError(f"a target needs a name, not {name!r}")
        if not isinstance(operators, Mapping):
            raise UsageError(f"target {name!r} needs a dict from node classes to constraints")
        for key in operators:
            for cls in key if isinstance(key, tuple) else (key,):
                if not (isinstance(cls, type) and issubclass(cls, Node)):
                    raise UsageError(f"target {name!r} lists {cls!r}, which is no node class")
        if not all(each is None or callable(each) for each in (cost, memory)):
            raise UsageError(f"the cost and memory of target {name!r} must be functions")
        self.name, self.cost, self.memory = name, cost or generic_cost, memory
        self.resizes, self.unresizable, self.fallback = resizes, tuple(unresizable), fallback
        self.operators = {key: _functions(listed) for key, listed in operators.items()}
        self.constraints = _functions(constraints)
        self._by_class: dict[type, tuple[Constraint, ...]] = {}

    def faults(self, node: Node) -> dict[object, list[str]]:
        """The reasons against an operator by constraint, or by its class if that is unlisted."""
        cls = type(node)
        if cls not in self._by_class:
            rows = [row for key, row in self.operators.items() if issubclass(cls, key)]
            self._by_class[cls] = (*(chain(*rows) if rows else [_unlisted]), *self.constraints)
        found: dict[object, list[str]] = {}
        try:
            for constraint in self._by_class[cls]:
                answer = constraint(node)
                if answer is not None and (reasons := _reasons(constraint, answer)):
                    found[cls if constraint is _unlisted else constraint] = reasons
        except Exception as error:
            ours = getattr(constraint, "__module__", "").startswith("circleopt.")
            if ours or isinstance(error, UsageError):
                raise
            raise UsageError(f"the constraint {constraint!r} fails on {node}: {error!r}") from error
        return found

    def fault_kinds(self, module: Module) -> Iterator[object]:
        """The constraint of each fault in a typed module."""
        operators = (n for graph in module.graphs for n in graph.nodes if n.code)
        return (kind for node in operators for kind in self.faults(node))

    def accepts(self, module: Module) -> bool:
        return next(self.fault_kinds(module), None) is None

    def reasons(self, node: Node) -> tuple[str, ...]:
        """Why the device will not run this operator; empty if it will."""
        found = (reason for reasons in self.faults(node).values() for reason in reasons)
        return tuple(dict.fromkeys(found))

    def __repr__(self) -> str:
        return f"<Target {self.name}>"


def _functions(constraints: Iterable[Constraint]) -> tuple[Constraint, ...]:
    if not isinstance(constraints, Iterable) or not all(map(callable, listed := [*constraints])):
        raise UsageError(f"constraints must be a list of functions, not {constraints!r}")
    return tuple(listed)


def _unlisted(node: Node) -> str:
    name = printable(node.custom_code) if isinstance(node, Custom) else node.code
    return f"the target has no {name} operator"


def _reasons(constraint: Constraint, answer: Any) -> list[str]:
    reasons = []
    for reason in (
        [answer] if isinstance(answer, str) or not hasattr(answer, "__iter__") else answer
    ):
        if reason is not None and not isinstance(reason, str):
            raise UsageError(f"{constraint!r} gave {reason!r}; a constraint gives a reason or None")
        if reason:
            reasons.append(reason)
    return reasons


def find_target(target: str | Target) -> Target:
    """The built-in target of this name; a Target stands for itself."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in BUILT_IN:
        hint = suggestion(str(target), BUILT_IN) or "."
        raise UsageError(f"there is no target {target!r}{hint} There are: {', '.join(BUILT_IN)}")
    targets: list[Target] = import_module(f"{__package__}.{BUILT_IN[target]}").TARGETS
    return next(each for each in targets if each.name == target)


def region_of(node: Node) -> Graph | None:
    """The function that a node calls, if that was outlined for some compiler."""
    if isinstance(node, StablehloComposite):
        callee: Graph = node.decomposition_subgraph
        return callee if callee.attributes.get("compiler") else None
    return None


def rejected(module: Module, target: Target) -> dict[Node, Problem]:
    """Every operator that the target will not run, with its place and all its reasons."""
    module.gather_graphs()
    for graph in reversed(module.graphs):
        infer_untyped(graph)
    # What was handed to another compiler is rejected whole, at its call.
    others = (g for g in module.graphs if g.attributes.get("compiler") not in (None, target.name))
    skipped = set(reachable_graphs(others)) - {module.main}
    found = {}
    for subgraph, graph in enumerate(module.graphs):
        for index, node in enumerate(() if graph in skipped else graph.operators()):
            region = region_of(node)
            if (region is None or region in skipped) and (reasons := target.reasons(node)):
                name = next((n.name for n in (node, *node.results) if n.name), None)
                found[node] = Problem(reasons, subgraph, index, node.code, name)
    return found


def rejections(module: Module, target: str | Target) -> list[Problem]:
    return list(rejected(module, find_target(target)).values())
