"""Cutting a model at named tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.edit.guard import all_or_nothing, note_change
from circleopt.edit.ports import NameIndex, set_ports, shape_extras, stand_ins, tensor_of
from circleopt.errors import UsageError
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import Input, Node, Output
from circleopt.types import DType

_ONLY_READ_STATE = (op.VarHandle, op.ReadVariable, op.Hashtable, op.HashtableFind, op.HashtableSize)


@all_or_nothing
def cut(module: Module, *, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
    """Keep only what lies between these tensors.

    The `inputs` come first, and then those of the old ones that are still needed. Without
    `outputs`, the old ones stay.
    """
    if isinstance(inputs, str) or isinstance(outputs, str):
        raise UsageError("give tensor names in a list, even a single one")
    tensors = NameIndex(module, "tensor", lambda graph: graph.nodes)
    cuts: dict[Graph, tuple[list[Node], list[Node]]] = {}
    for side, names in enumerate((inputs, outputs)):
        for name in names:
            for graph, nodes in tensors.find(name):
                node = next((n for n in nodes if isinstance(n, Output)), nodes[0])
                if "is_variable" in tensor_of(node).extras or node.type.dtype is DType.RESOURCE:
                    raise UsageError(f"{name!r} is the model's own state, and no place to cut")
                cuts.setdefault(graph, ([], []))[side].append(node)
    for graph, (starts, ends) in cuts.items():
        before = graph.inputs, graph.outputs
        _cut(module, graph, starts, ends or list(graph.outputs))
        if (graph.inputs, graph.outputs) != before:
            note_change(module, graph, "the inputs and outputs")


def _cut(module: Module, graph: Graph, starts: list[Node], ends: list[Node]) -> None:
    outputs = [
        node if isinstance(node, Output) else Output(node, name=node.name, **_declared(node))
        for node in dict.fromkeys(ends)
    ]
    set_ports(module, graph, graph.inputs, outputs, {})
    chosen = []
    for tensor, node in {tensor_of(start): start for start in starts}.items():
        if isinstance(tensor, Input):
            chosen.append(tensor)
        else:
            chosen.append(Input(name=node.name, **_declared(tensor)))
            graph.replace_all_uses(tensor, chosen[-1])
            if tensor.graph:  # its operator stays if another result is still used
                graph.describe(tensor, name=f"{tensor.name}'")
    needed = _needed(module, graph)
    for node in chosen:
        if node not in needed and node not in graph.inputs:
            raise UsageError(f"no output depends on {node.name!r}, so it cannot be an input")
    inputs = [*chosen, *(node for node in graph.inputs if node in needed and node not in chosen)]
    for node in reversed(graph.ordered()):
        if node.graph and node not in needed and not isinstance(node, Input | op.Out):
            graph.erase(node)
    set_ports(module, graph, inputs, outputs, {})


def _declared(node: Node) -> dict[str, Any]:
    kept = shape_extras(node, node.type, stand_ins(node))
    extras = {key: kept[key] for key in ("stored_shape", "min", "max") if key in kept}
    return {"type": node.type, "extras": extras}


def _needed(module: Module, graph: Graph) -> set[Node]:
    """What the outputs read, and whatever writes the state that they or other signatures read."""
    writers: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if node.code and not isinstance(node, _ONLY_READ_STATE):
            for state in _state([node]):
                writers.setdefault(state, []).append(node)
    stack: list[Node] = list(graph.outputs)
    for state in _state(
        n for other in module.entry_graphs() if other is not graph for n in other.nodes
    ):
        stack += writers.pop(state, ())
    needed: set[Node] = set()
    while stack:
        if (node := stack.pop()) not in needed:
            needed.add(node)
            stack += filter(None, node.operands)
            for state in _state([node]):
                stack += writers.pop(state, ())
    return needed


def _state(nodes: Iterable[Node]) -> set[Hashable]:
    """The variables and tables that these nodes are given, or that the graphs they call name."""
    found: set[Hashable] = set()
    for node in nodes:
        inner = [n for callee in reachable_graphs(node.subgraphs) for n in callee.nodes]
        for handle in (*node.operands, *inner):
            match handle:
                case op.VarHandle():
                    found.add((handle.container, handle.shared_name))
                case op.Hashtable():
                    found.add(handle.table_id)
                case Node() if "is_variable" in handle.extras:
                    found.add(handle)
    return found
