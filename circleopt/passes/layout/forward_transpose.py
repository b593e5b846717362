"""Moving one Transpose below the operator that reads it."""

from __future__ import annotations

from circleopt.analysis.axes import identity, inverse
from circleopt.analysis.constants import stored_constant
from circleopt.builder.movement import transpose
from circleopt.nodes import Binary, Mean, Node, Transpose, Unary
from circleopt.passes.layout.network import transparent
from circleopt.passes.layout.orders import Move, operator_order, rebuilt, tensor_order
from circleopt.passes.layout.rules import layout_rule
from circleopt.rewriting.passes import rewrite


def _forwarded(n: Node, transposes: int) -> Node | None:
    """`n` above its operands' Transposes, if it has that many, alike, and otherwise constants."""
    if not any(isinstance(x, Transpose) for x in n.operands) or not (rule := layout_rule(n)):
        return None
    data = {index: x for index in rule.operands if (x := n.operands[index])}
    moving = {index: x for index, x in data.items() if not stored_constant(x)}
    perms = {transparent(x) for x in moving.values()}
    if len(moving) != transposes or len(perms) != 1 or (perm := perms.pop()) is None:
        return None
    order = operator_order(rule.operands[next(iter(moving))], inverse(perm))
    if order is None or order not in rule.offers(order):
        return None
    operands = list(n.operands)
    for index, x in data.items():
        if index in moving:
            operands[index] = x.operands[0]
        elif x.type.element_count != 1:
            operands[index] = transpose(
                x, tensor_order(rule.operands[index], order, x.type.rank or 0)
            )
    made = tensor_order(rule.result, order, n.type.rank or 0)
    new = rebuilt(rule, Move(n, order, made, operands))
    return new if made == identity(len(made)) else transpose(new, inverse(made))


@rewrite(Unary, Binary)
def forward_transpose(n: Unary | Binary) -> Node | None:
    """Move a Transpose below an elementwise operator whose other operand, if any, is constant."""
    return _forwarded(n, 1)


@rewrite(Unary, Binary)
def forward_transpose_op(n: Unary | Binary) -> Node | None:
    """Do as forward_transpose, and move two equal Transposes below a binary operator."""
    return _forwarded(n, 1) or _forwarded(n, 2)


@rewrite(Mean)
def fuse_transpose_with_mean(n: Mean) -> Node | None:
    """Drop a Transpose before a Mean that leaves the remaining axes in their order."""
    new = _forwarded(n, 1)
    return None if isinstance(new, Transpose) else new
