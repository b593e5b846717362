"""Moving operators from one graph into another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from circleopt.graph import Graph, copy_node
from circleopt.nodes import Node

_INDICES_IN_FILE = ("operator_slot", "tensor_slot")


def moved_copy(node: Node, copies: Mapping[Node | None, Any]) -> Node:
    """`node` for another graph, reading the `copies` of its operands."""
    copy = copy_node(node, copies, {})
    vars(copy)["extras"] = {k: v for k, v in node.extras.items() if k not in _INDICES_IN_FILE}
    return copy


def inlined(callee: Graph, arguments: Sequence[Node]) -> list[Node]:
    """The results of a call, computed by copies of the callee's operators."""
    copies: dict[Node | None, Any] = {
        None: None,
        **dict(zip(callee.inputs, arguments, strict=True)),
    }
    for node in callee.ordered():
        if node not in copies:
            copies[node] = moved_copy(node, copies)
            vars(copies[node]).update(type=node.type.without_names(), content=None)
    return [copies[output.x] for output in callee.outputs]
