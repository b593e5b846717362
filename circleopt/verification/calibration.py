"""Running a module on LiteRT so as to see the tensors inside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.module import Module, Signature
from circleopt.nodes import Node, Output
from circleopt.quantization.copying import Copier
from circleopt.quantization.statistics import Observer
from circleopt.types.dtype import Array
from circleopt.verification import calibration_child
from circleopt.verification.calibration_data import Sample, entries_of
from circleopt.verification.engines import Call, Invoker
from circleopt.verification.staging import Model, Stage

_MOST_TURNS = 256  # of a loop, in one sample


@contextmanager
def loaded(stage: Stage, module: Module, *, xnnpack: bool) -> Iterator[Invoker]:
    """Calls go to one interpreter in the child, so state carries over from each to the next."""
    model = Model(module)
    path = stage.path(model)
    try:
        yield lambda call: stage.call([path], calibration_child.invoke, path, xnnpack, call)
    finally:
        stage.discard(model)


def observe(
    stage: Stage, module: Module, observers: Sequence[Observer], samples: Iterable[Sample]
) -> None:
    """Show each observer the values that its tensor takes."""
    if not observers:
        return
    probe, entries = _Probe(module, observers), entries_of(module)
    with loaded(stage, probe.module, xnnpack=False) as invoke:
        for index, inputs in samples:
            entry = entries[index]
            given = {node: array for (_, node), array in zip(entry.inputs, inputs, strict=True)}
            probe.run(invoke, entry.graph, [given[node] for node in entry.graph.inputs])


class _Probe:
    """A module with a signature for each graph of another, which gives its inner tensors too.

    A called graph is run again by itself on what it was passed, so every turn of a loop is seen.
    One with effects is not, because that would change the state twice.
    """

    def __init__(self, module: Module, observers: Sequence[Observer]) -> None:
        self._observers: dict[Node, list[Observer]] = defaultdict(list)
        for observer in observers:
            self._observers[observer.tensor].append(observer)
        self._calls = {g: list(filter(_can_follow, g.operators())) for g in module.graphs}
        graphs = [entry.graph for entry in entries_of(module)]
        graphs += [g for calls in self._calls.values() for n in calls for g in n.subgraphs]
        self._shown = {graph: self._tensors_of(graph) for graph in graphs}
        copier = Copier(module)
        copier.copy()
        signatures = []
        for key, (graph, tensors) in enumerate(self._shown.items()):
            outputs = [Output(copier.nodes[x], name=f"shown{i}") for i, x in enumerate(tensors)]
            opened = copier.graphs[graph].with_fields(outputs=outputs)
            ports = (
                {str(i): x for i, x in enumerate(side)} for side in (opened.inputs, opened.outputs)
            )
            signatures.append(Signature(str(key), opened, *ports))  # type: ignore[arg-type]
        self._signatures = dict(zip(self._shown, signatures, strict=True))
        self.module = Module(
            [s.graph for s in signatures], signatures=signatures, format=module.format
        )

    def _tensors_of(self, graph: Graph) -> list[Node]:
        passed = [x for call in self._calls[graph] for x in call.operands if x]
        observed = [x for x in graph.nodes if x in self._observers]
        wanted = dict.fromkeys([*(output.x for output in graph.outputs), *passed, *observed])
        return [x for x in wanted if x.type.dtype.has_arrays]

    def run(self, invoke: Invoker, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        key, _, input_names, output_names = self._signatures[graph]
        answers = invoke(Call(inputs, key, list(input_names), list(output_names)))
        values = dict(zip(self._shown[graph], answers, strict=True))
        for tensor, array in values.items():
            for observer in self._observers.get(tensor, ()) if array.size else ():
                observer.add(array)
        for call in self._calls[graph]:
            passed = [values[x] for x in call.operands if x]
            _follow(call, passed, lambda callee, given: self.run(invoke, callee, given))
        return [values[output.x] for output in graph.outputs if output.x in values]


def _can_follow(n: Node) -> bool:
    if not isinstance(n, op.Calling) or n.stateful:
        return False
    return all(x and x.type.dtype.has_arrays for x in (*n.operands, *n.results))


def _follow(
    call: Node, passed: list[Array], run: Callable[[Graph, list[Array]], list[Array]]
) -> None:
    match call:
        case op.If():
            run(call.then_subgraph if passed[0].all() else call.else_subgraph, passed[1:])
        case op.While():
            for _ in range(_MOST_TURNS):
                if not run(call.cond_subgraph, passed)[0].all():
                    break
                passed = run(call.body_subgraph, passed)
        case op.StablehloComposite():
            run(call.decomposition_subgraph, passed)
