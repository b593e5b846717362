"""Why a Transpose is still there."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from circleopt.analysis.axes import Perm, compose, inverse
from circleopt.analysis.constants import stored_constant
from circleopt.nodes import Node, Out, Transpose
from circleopt.passes.layout.network import transparent
from circleopt.passes.layout.orders import operator_order, tensor_order
from circleopt.passes.layout.rules import layout_rule

_REACH = 200  # nodes on each side


def forcing_ops(transpose: Transpose) -> tuple[list[Node], list[Node]]:
    """The nearest nodes above it and below it that cannot work in the other side's order."""
    perm = transparent(transpose)
    if perm is None:
        return [], []
    return _blockers(transpose.x, perm, _upward), _blockers(transpose, inverse(perm), _downward)


_Step = tuple[Node, list[tuple[Node, Perm]] | None]
"""A node, and the tensors to which it hands an order on; None if it cannot take that order."""


def _blockers(
    tensor: Node, order: Perm, steps: Callable[[Node, Perm], Iterable[_Step]]
) -> list[Node]:
    pending, blockers = [(tensor, order)], []
    seen: set[Node] = set()
    for each, its_order in pending:
        for node, onward in steps(each, its_order):
            if node not in seen and len(seen) < _REACH:
                seen.add(node)
                pending += onward or []
                blockers += [node] * (onward is None)
    return blockers


def _upward(tensor: Node, order: Perm) -> Iterable[_Step]:
    node = tensor.op if isinstance(tensor, Out) else tensor
    if isinstance(node, Transpose) and (perm := transparent(node)):
        return [(node, [(node.x, compose(perm, order))])]
    rule = layout_rule(node)
    own = rule and operator_order(rule.result, order)
    if rule is None or not own or own not in rule.offers(own):
        return [] if stored_constant(node) else [(node, None)]
    data = [(x, runs) for index, runs in rule.operands.items() if (x := node.operands[index])]
    return [(node, [(x, tensor_order(runs, own, x.type.rank or 0)) for x, runs in data])]


def _downward(tensor: Node, order: Perm) -> Iterable[_Step]:
    for node, index in tensor.uses:
        rule = layout_rule(node)
        runs = rule.operands.get(index) if rule else None
        own = None if runs is None else operator_order(runs, order)
        if perm := transparent(node):
            yield node, [(node, compose(inverse(perm), order))]
        elif rule is None or own is None or own not in rule.offers(own):
            yield node, None
        else:
            ranks = [(result, result.type.rank or 0) for result in node.results]
            yield node, [(x, tensor_order(rule.result, own, rank)) for x, rank in ranks]
