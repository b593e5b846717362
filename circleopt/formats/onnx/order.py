"""Which nodes of an ONNX graph are needed, and in what order."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

from circleopt.errors import ModelError, printable


def quoted(name: str) -> str:
    return f'"{printable(str(name))}"'


def label(node: NodeProto) -> str:
    """What to call a node, which need not have a name."""
    return str(node.name or next(filter(None, node.output), ""))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    return [*filter(None, node.input), *(name for g in subgraphs(node) for name in captured(g))]


def captured(graph: GraphProto) -> list[str]:
    own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    own.update(tensor.values.name for tensor in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for n in graph.node for name in reads(n)), *(out.name for out in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def needed(
    nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[tuple[NodeProto, list[str]]]:
    """The nodes that `outputs` depend on, each with what it reads, and after those that give it."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"two nodes give the tensor {quoted(name)}")
            producers[name] = index
    entered: dict[int, list[str]] = {}
    done: dict[int, None] = {}
    stack = [(name, False) for name in outputs][::-1]
    while stack:
        name, ready = stack.pop()
        if name not in producers:
            if name not in given:
                raise ModelError(f"the tensor {quoted(name)} is read, but nothing gives it")
        elif (index := producers[name]) not in done:
            if ready:
                done[index] = None
            elif index in entered:
                raise ModelError(f"the graph has a cycle through the tensor {quoted(name)}")
            else:
                entered[index] = reads(nodes[index])
                stack += [(name, True), *((read, False) for read in reversed(entered[index]))]
    return [(nodes[index], entered[index]) for index in done]
