"""Giving an output a tensor of its own, where a file or a device needs that."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.slices import Section
from circleopt.builder.movement import copy_of, reshape_sizes
from circleopt.graph import Graph
from circleopt.nodes import Const, Node, Output, i32
from circleopt.shape_infer import typed
from circleopt.targets.target import Target


def aliased_outputs(graph: Graph) -> list[Output]:
    """The outputs whose tensor already has another public name. A tensor can have only one."""
    names: dict[Node, str] = {node: node.name for node in graph.inputs}
    return [n for n in graph.outputs if n.name and names.setdefault(n.x, n.name) != n.name]


def separate_outputs(graph: Graph) -> None:
    copies: dict[tuple[Node, str], Node] = {}
    for output in aliased_outputs(graph):
        x = output.x
        if (x, output.name) not in copies:
            copy = copies[x, output.name] = typed(_copy(x, graph))
            graph.add(copy, position=output.position, stem=output.name)
        graph.set_operand(output, 0, copies[x, output.name])


def shield_outputs(graph: Graph, target: Target) -> bool:
    """Hand the caller a copy of each output that the target lets no operator read."""
    computed = dict.fromkeys(output.x for output in graph.outputs if output.x.operands)
    return sum(_shield(x, graph, target) for x in computed) > 0


def _shield(x: Node, graph: Graph, target: Target) -> bool:
    readers = [user for user in x.users if user.code]
    outputs = [user for user in x.users if isinstance(user, Output)]
    if not (before := sum(len(target.faults(reader)) for reader in readers)):
        return False
    sliced = [copy_of(Section.whole(x))] if x.type.rank else []
    for copy in (_copy(x, graph), *sliced):
        added = graph.add(typed(copy), position=outputs[0].position, stem=outputs[0].name)
        for output in outputs:
            graph.set_operand(output, 0, copy)
        runs = not any(node.code and target.faults(node) for node in added)
        if runs and sum(len(target.faults(reader)) for reader in readers) < before:
            return True
        for output in outputs:
            graph.set_operand(output, 0, x)
        graph.erase_dead([copy])
    return False


def _copy(x: Node, graph: Graph) -> Node:
    """A second tensor with the value of `x`, built so that a second run leaves it alone."""
    if isinstance(x, Const):
        return x.with_fields(name=f"{x.name}'")
    if isinstance(x, op.Reshape):
        return op.Reshape(x.x, x.shape, new_shape=x.new_shape, type=x.type)
    sizes = reshape_sizes(x.type.shape)
    target = typed(op.Shape(x) if sizes is None else i32(sizes))
    there = (node for node in graph.nodes if _gives(node) == _gives(target))
    return op.Reshape(x, next(there, target))


def _gives(node: Node) -> tuple[object, ...]:
    return type(node), node.type, node.operands, node.ints if isinstance(node, Const) else None
