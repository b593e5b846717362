"""Moving operators from one graph into another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from circleopt.graph import Graph, copy_node
from circleopt.nodes import Multiple, Node
from circleopt.nodes.base import unattached
from circleopt.shape_infer import typed

_INDICES_IN_FILE = ("operator_slot", "tensor_slot")


def moved_copy(node: Node, copies: Mapping[Node | None, Any]) -> Node:
    """`node` for another graph, reading the `copies` of its operands."""
    copy = copy_node(node, copies, {})
    vars(copy)["extras"] = {k: v for k, v in node.extras.items() if k not in _INDICES_IN_FILE}
    return copy


def inlined(callee: Graph, arguments: Sequence[Node]) -> list[Node] | None:
    """The results of a call, computed by copies of the callee's operators.

    None if the arguments may be resized, and inference cannot tell what sizes follow from that.
    """
    resized = any(x.type.is_resizable for x in arguments)
    copies: dict[Node | None, Any] = {
        None: None,
        **dict(zip(callee.inputs, arguments, strict=True)),
    }
    for node in callee.ordered():
        if node not in copies:
            copies[node] = moved_copy(node, copies)
            computed = resized and bool(node.operands)
            type = node.type.with_shape(None) if computed else node.type.without_names()
            vars(copies[node]).update(type=type, content=None)
    results = [typed(copies[output.x]) for output in callee.outputs]
    shapes = (n.type.shape for n in unattached(results) if not isinstance(n, Multiple))
    return None if resized and any(s is None or None in s for s in shapes) else results
