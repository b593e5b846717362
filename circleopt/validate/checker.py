"""Applying the rules to a whole module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.errors import InternalError, ModelError, Problem, ShapeError, warn
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Leaf, Node, Output
from circleopt.shape_infer.contents import content_of
from circleopt.shape_infer.engine import inferred_types, settle
from circleopt.types import DType, Type
from circleopt.types.limits import MAX_NESTING
from circleopt.validate.faults import Fault, Severity, fatal, odd, wrong
from circleopt.validate.operands import operator_faults
from circleopt.validate.repair import repair
from circleopt.validate.tensors import tensor_faults

Finding: TypeAlias = tuple[Problem, Fault]
"""A place, as a Problem without reasons, and a fault there."""


def problems(module: Module) -> list[Problem]:
    """Every fault of a module, with its place; oddities have `warning` set."""
    return _merged(_findings(module))


@contextmanager
def guarding(module: Module, *, refuse: bool = True) -> Iterator[None]:
    """Validate a module before a change, and check afterwards that it has no new kind of fault.

    A module without meaning raises ModelError, or with `refuse` off only gets the warning that
    lesser faults get. A kind of fault that the module did not come with raises InternalError.
    """
    before = _findings(module)
    if refuse and (
        fatal_ones := [found for found in before if found[1].severity is Severity.FATAL]
    ):
        if not _is_repairable(module):
            raise ModelError.of(*_merged(fatal_ones))
        repair(module)
        warn(f"{ModelError.of(*_merged(fatal_ones))}; repaired, as runtimes overlook that")
        before = _findings(module)
    known = {fault.kind for _, fault in before}
    inherited = sorted(_merged(before), key=lambda problem: problem.warning)
    if inherited:
        warn(str(ModelError.of(*inherited)))
    try:
        yield
        if new := [f for f in _findings(module) if f[1].severity and f[1].kind not in known]:
            raise InternalError(f"the result is malformed: {_merged(new)[0]}")
    except InternalError as error:
        if all(problem.warning for problem in inherited):
            raise
        reason = f"its faults keep it from being optimized: {ModelError.of(*inherited)}"
        raise ModelError(reason, inherited) from error


def _is_repairable(module: Module) -> bool:
    """Found on a copy, so that a module which is refused stays as it was."""
    try:
        repair(trial := module.copy())
    except ModelError:
        return False
    return not any(fault.severity is Severity.FATAL for _, fault in _findings(trial))


def _merged(findings: Iterable[Finding]) -> list[Problem]:
    reasons: dict[Problem, dict[str, None]] = {}
    for place, fault in findings:
        reasons.setdefault(place._replace(warning=not fault.severity), {})[fault.reason] = None
    return [place._replace(reasons=tuple(found)) for place, found in reasons.items()]


def _findings(module: Module) -> list[Finding]:
    module.gather_graphs()
    findings = [(Problem(()), fault) for fault in _signature_faults(module)]
    findings += _nesting_findings(module)
    for number, graph in enumerate(module.graphs):
        for side, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            tensors = {n.x if isinstance(n, Output) else n: n.name for n in ports if n.name}
            for name in _repeated(tensors.values()):
                findings.append((Problem((), number), odd(f"several {side} are named {name!r}")))
        try:
            faults = _node_faults(graph)
        except ModelError as error:  # a cycle
            findings += [(p._replace(reasons=()), fatal(p.reasons[0])) for p in error.problems]
            continue
        if module.format == "tflite" and module.extras.get("version", 3) in (1, 2):
            faults = [(node, _downgraded(fault)) for node, fault in faults]
        if faults:
            locate = graph.locator()
            findings += [(locate(node, ()), fault) for node, fault in faults]
    return findings


def _downgraded(fault: Fault) -> Fault:
    """The rules describe schema version 3; operators had other operands before it."""
    return fault._replace(severity=Severity.ODD) if fault.severity is Severity.WRONG else fault


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _signature_faults(module: Module) -> Iterator[Fault]:
    for key in _repeated(signature.key for signature in module.signatures):
        yield wrong("signature key", f"several signatures have the key {key!r}")
    for key, graph, inputs, outputs in module.signatures:
        ports = {*graph.inputs, *graph.outputs}
        for name, node in (*inputs.items(), *outputs.items()):
            if node not in ports:
                yield fatal(f"signature {key!r}: {name!r} is no input or output of its subgraph")
        if unnamed := len(set(graph.inputs) - set(inputs.values())):
            yield odd(f"signature {key!r} leaves out {unnamed} of its subgraph's inputs")


def _nesting_findings(module: Module) -> Iterator[Finding]:
    if len(module.graphs) == 1 and not any(node.subgraph_options for node in module.main.nodes):
        return
    calls = {g: g.callees for g in module.graphs}
    depths: dict[Graph, int] = {}
    try:
        for graph in TopologicalSorter(calls).static_order():
            depths[graph] = max((depths[callee] + 1 for callee in calls[graph]), default=0)
    except CycleError as error:
        place = Problem((), module.graphs.index(error.args[1][0]))
        yield place, fatal("it calls itself, directly or through other subgraphs")
    if (depth := max(depths.values(), default=0)) > MAX_NESTING:
        yield Problem(()), fatal(f"its calls nest {depth} deep, past the limit of {MAX_NESTING}")


def _node_faults(graph: Graph) -> list[tuple[Node, Fault]]:
    """Shapes flow from the inputs, as in a runtime, so that one stale shape is one fault.

    Rules read their operands' types from the nodes, which therefore hold the inferred ones
    until the walk is over.
    """
    found: list[tuple[Node, Fault]] = []
    declared: dict[Node, tuple[Type, object]] = {}
    try:
        for node in graph.ordered():
            if node.code:
                faults = _operator_faults(node, declared)
            elif isinstance(node, Leaf):
                faults = list(tensor_faults(node))
            elif isinstance(node, Output) and _has_no_source(node.x):
                faults = [wrong("no source", "it is an output, but nothing writes it")]
            elif isinstance(node, Output) and node.type != declared.get(node.x, [node.x.type])[0]:
                faults = list(_mismatch(node, node.x.type))
            else:
                continue
            if faults:
                found += [(node, fault) for fault in faults]
    finally:
        for node, (type, content) in declared.items():
            vars(node).update(type=type, content=content)
    return found


def _has_no_source(node: Node) -> bool:
    """A custom operator may write to what it is given."""
    return isinstance(node, op.Scratch) and not any(isinstance(u, op.Foreign) for u in node.users)


def _operator_faults(node: Node, declared: dict[Node, tuple[Type, object]]) -> list[Fault]:
    faults = list(operator_faults(node))
    try:
        sound = not faults or all(fault.severity < Severity.FATAL for fault in faults)
        types = inferred_types(node) if sound else None
        for result, inferred in zip(node.results, types or (), strict=False):
            type = result.type
            if inferred.shape != type.shape or inferred.dtype is not type.dtype:
                faults += _mismatch(result, inferred)
                type = settle(type, inferred)
            content = content_of(result, type)
            if type is not result.type or content != result.content:
                declared[result] = result.type, result.content
                vars(result).update(type=type, content=content)
    except ShapeError as error:
        faults.append(fatal(str(error)))
    for result in node.results:
        faults += tensor_faults(result)
    return faults


def _mismatch(result: Node, inferred: Type) -> Iterator[Fault]:
    declared = result.type
    if declared.fits(inferred):
        return
    what = f"output {result.index}" if isinstance(result, op.Out) else "its result"
    reason = f"{what} is declared as {_bare(declared)}, but is {_bare(inferred)}"
    if declared.with_shape(None).fits(inferred):
        # Old converters wrote an empty shape where they did not know it.
        unknown = declared.shape == () and "version" in result.extras
        yield Fault(Severity.ODD if unknown else Severity.WRONG, "shape", reason)
    elif declared.quantization and inferred.quantization and declared.dtype is not DType.FLOAT32:
        yield wrong("dtype", reason)  # some kernels do requantize
    else:
        yield fatal(reason)


def _bare(type: Type) -> Type:
    return Type(type.dtype, type.shape)
