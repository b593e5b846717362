"""Copying a module while knowing, or changing, what stands for each of its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt.graph import Graph, copy_node
from circleopt.module import Module, Signature
from circleopt.nodes import Node


class Copier:
    """Leaves the module as it is. Override `visit` to put other nodes in the copy."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.nodes: dict[Node | None, Any] = {None: None}
        self.graphs: dict[Graph, Graph] = {}

    def visit(self, node: Node) -> Sequence[Node]:
        """What stands for each of the node's results. Its operands have been visited."""
        self.nodes[node] = copy = copy_node(node, self.nodes, self.graphs)
        for out in node.results:
            if out is not node:
                copy_node(out, self.nodes, self.graphs)
        return copy.results

    def copy(self) -> Module:
        copy = self.module.copy()
        copy.graphs = [self._graph(graph) for graph in self.module.graphs]
        copy.signatures = [
            Signature(key, self.graphs[graph], self._ports(inputs), self._ports(outputs))
            for key, graph, inputs, outputs in self.module.signatures
        ]
        copy.gather_graphs()
        return copy

    def _graph(self, graph: Graph) -> Graph:
        if graph not in self.graphs:
            for callee in graph.callees:
                self._graph(callee)
            for node in graph.ordered():
                if node not in self.nodes:
                    self.nodes.update(zip(node.results, self.visit(node), strict=True))
            copy = self.graphs[graph] = Graph(
                map(self._port, graph.inputs),
                map(self._port, graph.outputs),
                name=graph.name,
                attributes=graph.attributes,
                keep=[self.nodes[node] for node in graph.ordered() if node in self.nodes],
            )
            copy.extras = dict(graph.extras)
            copy.erase_dead()
        return self.graphs[graph]

    def _ports(self, ports: dict[str, Any]) -> dict[str, Any]:
        return {name: self._port(node) for name, node in ports.items()}

    def _port(self, node: Node) -> Any:
        """An input of another type stands in the copy behind the operator that converts it."""
        copy = self.nodes[node]
        return copy.x if copy.code else copy
