"""A Module is a whole model: its graphs, and what a file holds beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from circleopt.errors import UsageError
from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Input, Output
from circleopt.types import Blob

Format: TypeAlias = Literal["circle", "tflite"]


class Signature(NamedTuple):
    """A named entry point, with names of its own for a graph's inputs and outputs."""

    key: str
    graph: Graph
    inputs: dict[str, Input]
    outputs: dict[str, Output]


class Metadata(NamedTuple):
    name: str
    data: Blob


class Module:
    """A model. The first graph is the main one; graphs that others call need not be listed.

    `format` says which format's operators passes may use, and is what `save` falls back on.
    `archive` is the ZIP file appended to the model, if any.
    """

    def __init__(
        self,
        graphs: Graph | Iterable[Graph],
        *,
        format: Format = "circle",
        signatures: Iterable[Signature] = (),
        metadata: Iterable[Metadata] = (),
        description: str | None = None,
        archive: Blob | None = None,
    ) -> None:
        self.graphs = [graphs] if isinstance(graphs, Graph) else list(graphs)
        if not self.graphs:
            raise UsageError("a module needs at least one graph")
        self.format = format
        self.signatures = list(signatures)
        self.metadata = list(metadata)
        self.description = description
        self.archive = archive
        self.extras: dict[str, Any] = {}
        self.imported = False
        """Whether it came from ONNX, and so has never run on any of our targets."""
        self.fixed_sizes = False
        """Whether its static sizes are binding. Otherwise callers may resize its inputs."""
        self.gather_graphs()

    @property
    def main(self) -> Graph:
        return self.graphs[0]

    def gather_graphs(self) -> None:
        """List the graphs that calls and signatures have brought in."""
        self.graphs = reachable_graphs([*self.graphs, *(s.graph for s in self.signatures)])
        for graph in self.graphs:
            graph.module = self

    def entry_graphs(self) -> list[Graph]:
        """The graphs that an application calls: the public ones, and those that no graph calls."""
        called = {callee for graph in self.graphs for callee in graph.callees}
        called -= {self.main, *(signature.graph for signature in self.signatures)}
        return [graph for graph in self.graphs if graph not in called]

    def keep_only(self, entries: Iterable[Graph]) -> bool:
        """Drop the graphs that are neither public nor reached from `entries`; say if any went."""
        used = set(reachable_graphs([self.main, *entries, *(s.graph for s in self.signatures)]))
        count, self.graphs = len(self.graphs), [graph for graph in self.graphs if graph in used]
        return len(self.graphs) < count

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes every change to the graphs from now on."""
        graphs, undo = list(self.graphs), [graph.checkpoint() for graph in self.graphs]

        def restore() -> None:
            self.graphs = list(graphs)
            for each in undo:
                each()

        return restore

    def copy(self) -> Module:
        """A module that can be changed freely; it shares only the weights."""
        twins = {graph: object.__new__(Graph) for graph in reachable_graphs(self.graphs)}
        ports: dict[Any, Any] = {}
        for graph, twin in twins.items():
            graph.copy(twins)
            ports.update(zip(graph.inputs + graph.outputs, twin.inputs + twin.outputs, strict=True))
        module = Module(
            twins.values(),
            format=self.format,
            signatures=[
                Signature(
                    key,
                    twins[graph],
                    {name: ports[node] for name, node in inputs.items()},
                    {name: ports[node] for name, node in outputs.items()},
                )
                for key, graph, inputs, outputs in self.signatures
            ],
            metadata=self.metadata,
            description=self.description,
            archive=self.archive,
        )
        module.extras = dict(self.extras)
        module.imported, module.fixed_sizes = self.imported, self.fixed_sizes
        return module

    def __repr__(self) -> str:
        return f"<Module ({self.format}): {', '.join(map(repr, self.graphs))}>"
