"""Which passes run, in which stages, on which of a module's graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from circleopt.errors import UsageError, warn
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import CallOnce, Custom, If, Node, StablehloComposite, While
from circleopt.passes.pipeline import DEFAULT
from circleopt.passes.registry import find_pass
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.passes.simplify.litert_inplace_workaround import copy_shared_views
from circleopt.passes.symbolic_axes import unknown_axes_named
from circleopt.rewriting.context import Context
from circleopt.rewriting.runner import Pass, PhaseListener, PhaseRunner
from circleopt.shape_infer.arrays import suits
from circleopt.targets.target import Target


def select_stages(passes: Iterable[str | Pass] | None, skip: Iterable[str]) -> list[list[Pass]]:
    skipped = {find_pass(name).name for name in skip}
    if passes is None:
        chosen = list(DEFAULT)
    else:
        chosen = [find_pass(each) if isinstance(each, str) else each for each in passes]
    if unfit := [each for each in chosen if not (hasattr(each, "name") and hasattr(each, "run"))]:
        raise UsageError(f"{unfit[0]!r} is no pass: it needs a name and a run(graph) method")
    if not chosen:
        return []
    chosen = [each for each in chosen if each.name not in skipped and each is not infer_shapes]
    return [[infer_shapes, *chosen]]


def run_stages(
    module: Module,
    stages: Sequence[Sequence[Pass]],
    target: Target,
    listeners: Sequence[PhaseListener],
) -> None:
    if stages and (reason := reason_to_leave(module)):
        warn(f"not optimized: {reason}")
    elif stages:
        context = Context(module.graphs, target)
        for graph in _safe_graphs(module):
            with unknown_axes_named(graph):
                runner = PhaseRunner(graph, listeners=listeners, context=context)
                if sum(map(runner.run, stages)):
                    runner.run([copy_shared_views])  # any pass can make the need for it
        module.gather_graphs()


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
