"""Moving the nodes after an If into its branches, where the branches give different ranks.

PyTorch exports the squeeze of a dynamic axis so. Each copy of the nodes then has one rank.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, helper

from circleopt.formats.onnx.order import all_nodes, reads, subgraphs


def with_tail_moved(
    branching: NodeProto, later: Sequence[NodeProto], outputs: Sequence[str]
) -> list[NodeProto] | None:
    """Nodes that stand for an If and those `later`; None if none of them reads the If."""
    dependent, tail, others = set(branching.output), [], []
    for node in later:
        if dependent.isdisjoint(reads(node)):
            others.append(node)
        else:
            tail.append(node)
            dependent.update(node.output)
    if not tail:
        return None
    results = [name for name in dict.fromkeys(outputs) if name in dependent]
    taken = {name for node in all_nodes(later) for name in (*node.input, *node.output)}
    branches = {}
    for attribute in branching.attribute:
        branch = branches[attribute.name] = _renamed(attribute.g, {*taken, *dependent})
        for inner, name in zip(branch.output, branching.output, strict=True):
            branch.node.append(helper.make_node("Identity", [inner.name], [name]))
        branch.node.extend(tail)
        del branch.output[:]
        branch.output.extend(map(helper.make_empty_tensor_value_info, results))
    return [*others, helper.make_node("If", branching.input, results, branching.name, **branches)]


def _renamed(original: GraphProto, taken: set[str]) -> GraphProto:
    """A copy of a graph whose own tensors have none of the `taken` names."""
    graph: GraphProto = GraphProto.FromString(original.SerializeToString())
    nodes = list(all_nodes(graph.node))
    own = {name for node in graph.node for name in node.output}
    own.update(tensor.name for tensor in graph.initializer)
    used = {"", *taken, *own, *(name for node in nodes for name in (*node.input, *node.output))}
    names = {}
    for name in sorted(own & taken - {""}):
        names[name] = name
        while names[name] in used:
            names[name] += "'"
        used.add(names[name])
    for node in nodes:
        for side in node.input, node.output:
            side[:] = [names.get(name, name) for name in side]
    for each in graph, *(inner for node in nodes for inner in subgraphs(node)):
        for named in (*each.input, *each.output, *each.initializer):
            named.name = names.get(named.name, named.name)
    return graph
