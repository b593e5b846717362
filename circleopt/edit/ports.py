"""Finding a model's tensors by name, and changing its inputs and outputs with their signatures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from circleopt.errors import UsageError, suggestion
from circleopt.graph import Graph
from circleopt.module import Module, Signature
from circleopt.nodes import Input, Node, Output
from circleopt.types import Type

LISTED_NAMES = 8


class NameIndex:
    """The nodes that `among` picks from each entry graph, by name or by a signature's name."""

    def __init__(self, module: Module, kind: str, among: Callable[[Graph], Iterable[Node]]) -> None:
        self.kind = kind
        self.named: dict[str, dict[Graph, list[Node]]] = {}
        for graph in module.entry_graphs():
            nodes = dict.fromkeys(among(graph))
            for node in nodes:
                self.named.setdefault(node.name, {}).setdefault(graph, []).append(node)
            for signature in module.signatures:
                for name, node in (*signature.inputs.items(), *signature.outputs.items()):
                    if node in nodes:
                        found = self.named.setdefault(name, {}).setdefault(graph, [])
                        found += [node] if all(other.name != name for other in found) else []
        self.named.pop("", None)

    def find(self, name: str) -> Iterable[tuple[Graph, list[Node]]]:
        """In each graph that has the name, the nodes that stand for that one tensor."""
        if name not in self.named:
            raise unknown(self.kind, name, self.named)
        for nodes in self.named[name].values():
            if (count := len(set(map(tensor_of, nodes)))) > 1:
                raise UsageError(f"{count} tensors are named {name!r}, so the name picks none")
        return self.named[name].items()


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    names = list(known)
    # Converters join the names of fused operators, and users remember only a part.
    containing = sorted((other for other in names if name and name in other), key=len)[:3]
    listed = f"; there is {', '.join(map(repr, names))}" if 0 < len(names) <= LISTED_NAMES else ""
    hint = containing and f"; did you mean {' or '.join(map(repr, containing))}?"
    return UsageError(f"no {kind} is named {name!r}{hint or suggestion(name, names, 3) or listed}")


def tensor_of(node: Node) -> Node:
    return node.x if isinstance(node, Output) else node


def set_ports(
    module: Module,
    graph: Graph,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    replacements: Mapping[Node, Node],
) -> None:
    """Give `graph` a new interface. In signatures, a replacement keeps the old port's name."""
    before = {*graph.inputs, *graph.outputs, *replacements.values()}
    graph.set_interface(inputs, outputs)

    def followed(named: Mapping[str, Any], ports: Sequence[Any]) -> dict[str, Any]:
        kept = {name: replacements.get(node, node) for name, node in named.items()}
        kept = {name: node for name, node in kept.items() if node in ports}
        for node in ports:
            if node not in before:
                kept[unused_name(node.name, kept)] = node
        return kept

    module.signatures = [
        Signature(s.key, graph, followed(s.inputs, inputs), followed(s.outputs, outputs))
        if s.graph is graph
        else s
        for s in module.signatures
    ]


def unused_name(like: str, taken: Mapping[str, Any] | set[str]) -> str:
    while like in taken:
        like += "'"
    return like


def free_names(graph: Graph, names: set[str]) -> None:
    """Rename the tensors inside a graph that hold names which its ports are about to take."""
    taken = {node.name for node in graph.nodes} | names
    for node in graph.nodes:
        if node.name in names and not isinstance(node, Input | Output):
            graph.describe(node, name=unused_name(node.name, taken))
            taken.add(node.name)


def stand_ins(node: Node) -> list[int]:
    """The shape that a file stores for a tensor, with a number even for each dynamic axis."""
    shape = node.type.shape or ()
    stored = (node.extras.get("stored_shape") or {}).get("shape") or ()
    stored = stored if len(stored) == len(shape) else [1] * len(shape)
    return [s if isinstance(s, int) else max(n, 1) for s, n in zip(shape, stored, strict=True)]


def shape_extras(node: Node, type: Type, numbers: Sequence[int] | None = None) -> dict[str, Any]:
    """The extras of `node` for a tensor of `type`, with `numbers` stored for its dynamic axes."""
    extras = {key: value for key, value in node.extras.items() if key != "stored_shape"}
    if numbers and type.shape and type.static_shape is None:
        pairs = list(zip(type.shape, numbers, strict=True))
        if any(number != 1 for size, number in pairs if not isinstance(size, int)):
            extras["stored_shape"] = {
                "shape": tuple(size if isinstance(size, int) else n for size, n in pairs),
                "shape_signature": tuple(
                    size if isinstance(size, int) else -1 for size, _ in pairs
                ),
            }
    return extras
