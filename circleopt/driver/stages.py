"""Which passes run, in which stages, on which of a module's graphs."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from circleopt.analysis.footprint import footprint
from circleopt.errors import UsageError
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import CallOnce, Custom, If, Node, Reshape, SplitV, StablehloComposite, While
from circleopt.passes.pipeline import GENERAL, TUNE
from circleopt.passes.registry import find_pass
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.passes.simplify.litert_inplace_workaround import copy_shared_views
from circleopt.passes.symbolic_axes import resizable_axes, unknown_axes_named
from circleopt.passes.tune.size_checks import fixing, resizable_input_axes
from circleopt.rewriting.context import Context
from circleopt.rewriting.internal import expand_internal_operators
from circleopt.rewriting.runner import Pass, PhaseListener, PhaseRunner
from circleopt.shape_infer.arrays import suits
from circleopt.shape_infer.resizing import may_be_resized
from circleopt.targets.target import Target

_WORTH_FIXING = 0.95  # of the cost
_LEAST_GAIN = 10  # times what the checks cost


class Plan(NamedTuple):
    """What a run does to each graph."""

    general: Sequence[Pass]
    tune: Sequence[Pass] = ()
    legalizes: bool = False
    resizable: bool = False
    """Whether the result must stay right when callers resize its inputs."""
    may_fix_sizes: bool = True
    spare_bytes: float = math.inf
    """How much larger the passes may make the file."""
    forbidden: frozenset[str] = frozenset()
    """Kinds of operator that no pass may make."""
    repairs: Mapping[Target, Container[object]] = {}
    """Targets that a run may wrong without this, each with the faults that the input had."""

    def without(self, names: Container[str]) -> Plan:
        general, tune = ([p for p in stage if p.name not in names] for stage in self[:2])
        may_fix_sizes = self.may_fix_sizes and "fix_sizes" not in names
        return self._replace(general=general, tune=tune, may_fix_sizes=may_fix_sizes)


def select_passes(passes: Iterable[str | Pass] | None, skip: Iterable[str]) -> Plan:
    skipped = {find_pass(name).name for name in skip} - {infer_shapes.name}
    if passes is None:
        return Plan(GENERAL, TUNE, resizable=True).without(skipped)
    chosen = [find_pass(each) if isinstance(each, str) else each for each in passes]
    if unfit := [each for each in chosen if not (hasattr(each, "name") and hasattr(each, "run"))]:
        raise UsageError(f"{unfit[0]!r} is no pass: it needs a name and a run(graph) method")
    named = [each for each in chosen if each is not infer_shapes]
    return Plan([infer_shapes, *named] if chosen else []).without(skipped)


def spare_bytes(module: Module) -> float:
    """A file may grow by 2%, less a margin for the estimates; a tiny one by a few operators."""
    largest = max(map(footprint, module.graphs))  # graphs may share their weights
    return math.inf if module.imported else max(0.015 * largest, 2048)


def run_stages(
    module: Module, plan: Plan, context: Context, listeners: Sequence[PhaseListener]
) -> bool:
    """Returns whether the target has made the declared sizes binding."""
    context.forbidden, context.spare_bytes, bound = plan.forbidden, plan.spare_bytes, False
    entries = module.entry_graphs()
    resized = set(entries) if plan.resizable else set()
    for graph in _safe_graphs(module):
        with unknown_axes_named(graph):
            unknown = math.inf
            while unknown:
                with resizable_axes(graph, inputs=graph in resized):
                    # A simpler graph may show that more sizes are fixed, and so allow more.
                    fewer = _unknown_sizes(graph) < unknown
                    changed = fewer and _run_on(graph, plan, context, listeners)
                    unknown = _unknown_sizes(graph) if changed else 0
                    axes = [(graph.inputs.index(x), a) for x, a in resizable_input_axes(graph)]
                    callees = set(_resized_callees(graph))
            resized |= callees
            if graph in resized and graph in entries and plan.may_fix_sizes:
                bound |= _fix_sizes_if_worthwhile(graph, axes, plan, context, listeners)
    module.gather_graphs()
    return bound


def _unknown_sizes(graph: Graph) -> int:
    shapes = ([None] if n.type.shape is None else n.type.shape for n in graph.nodes)
    return sum(not isinstance(size, int) for shape in shapes for size in shape)


def _run_on(graph: Graph, plan: Plan, context: Context, listeners: Sequence[PhaseListener]) -> bool:
    run = PhaseRunner(graph, listeners=listeners, context=context).run
    general, last = plan.general or [infer_shapes], []
    changed = False
    if plan.legalizes:
        from circleopt.passes.legalize import legalizer

        changed = run([infer_shapes, *legalizer.STORAGE])
        last = [legalizer.separate_outputs, legalizer.legalize]
    ceiling = footprint(graph) + context.spare_bytes
    changed |= run(general)
    context.spare_bytes = ceiling - footprint(graph)
    context.byte_price = None
    # Each later stage has the general passes tidy up after it, if it has changed anything.
    if run([expand_internal_operators, *plan.tune, *last]):
        changed = True
        run([*general, *plan.tune, *last])
    if changed and plan.repairs:
        from circleopt.passes.legalize.legalizer import repairing

        if run([repairing(plan.repairs)]):
            run([*general, *plan.tune, *last])
    if changed:
        run([copy_shared_views])  # any pass can make the need for it
    return changed


def _resized_callees(graph: Graph) -> Iterator[Graph]:
    for node in graph.nodes:
        if node.subgraph_options and any(map(may_be_resized, node.operands)):
            yield from node.subgraphs


def _fix_sizes_if_worthwhile(
    graph: Graph,
    axes: Sequence[tuple[int, int]],
    plan: Plan,
    context: Context,
    listeners: Sequence[PhaseListener],
) -> bool:
    """Run again with fixed sizes, where a rehearsal on a copy shows a gain.

    For speed, the runtime is made to refuse other sizes. A device that runs the graph only at its
    declared sizes makes those binding, which is what this returns.
    """
    target = context.target

    def again(subject: Graph, checks: bool) -> Graph:
        own = context if subject is graph else Context([subject], target)
        own.forbidden, own.spare_bytes = plan.forbidden, context.spare_bytes
        heard = listeners if subject is graph else ()
        if not checks or PhaseRunner(subject, listeners=heard, context=own).run([fixing(axes)]):
            with resizable_axes(subject, inputs=checks):
                _run_on(subject, plan, own, heard)
        return subject

    def rejected(each: Graph) -> int:
        return sum(
            not isinstance(n, Reshape) and bool(target.lead.faults(n)) for n in each.operators()
        )

    stuck = plan.legalizes and not target.lead.fallback and rejected(graph)
    if stuck and rejected(again(graph.copy(), checks=False)) < stuck:
        return bool(again(graph, checks=False))
    if axes:
        old, trial = sum(map(target.cost, graph.operators())), again(graph.copy(), checks=True)
        new = sum(map(target.cost, trial.operators()))
        checks = sum(target.cost(n) for n in trial.nodes if isinstance(n, SplitV) and n.checks_size)
        if new <= _WORTH_FIXING * old and old - new >= _LEAST_GAIN * checks:
            again(graph, checks=True)
    return False


def reason_to_leave(module: Module) -> str | None:
    names = {entry.name for entry in module.metadata}
    if "COMPRESSION_METADATA" in names:
        return "its constants are compressed; optimize before compressing"
    if "CIRCLE_TRAINING" in names:
        return "its training metadata needs the operators as they are"
    if "OfflineMemoryAllocation" in names and any(isinstance(n, Custom) for n in module.main.nodes):
        return "its custom operators may rely on its memory plan; optimize before compiling"
    return None


def _safe_graphs(module: Module) -> Iterator[Graph]:
    """The graphs whose declared types can be trusted, callers first."""
    calls = [node for graph in module.graphs for node in graph.nodes if node.subgraph_options]
    unsafe = set(
        reachable_graphs(g for call in calls if not _keeps_to_types(call) for g in call.subgraphs)
    )
    for graph in reachable_graphs(module.entry_graphs()):
        if graph in module.graphs and not graph.protected and graph not in unsafe:
            yield graph


def _keeps_to_types(call: Node) -> bool:
    """Runtimes resize a callee to what it is passed, which may then be not what it declares."""
    match call:
        case If() | StablehloComposite():
            passed = [[x.type for x in call.inputs]]
        case While():
            passed = [[x.type for x in call.inputs], [n.x.type for n in call.body_subgraph.outputs]]
        case _:  # StableHLO kernels look for one particular operator in their callee
            return isinstance(call, CallOnce)
    return all(suits(callee, types) for callee in call.subgraphs for types in passed)
