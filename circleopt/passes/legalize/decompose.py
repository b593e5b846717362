"""Decompositions that circle2circle has flags for."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.activations import ACTIVATIONS, CLAMPS
from circleopt.nodes import Act, Const, Node, i32
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType


@rewrite(op.HardSwish, inexact=True)
def decompose_hardswish(n: op.HardSwish) -> Node | None:
    """Spell a float HardSwish out as an Add with ReLU6 and two Muls."""
    if n.type.dtype is not DType.FLOAT32:
        return None
    gate = op.Add(n.x, Const(3.0), fused_activation_function=Act.RELU6)
    return op.Mul(n.x, op.Mul(gate, Const(1 / 6)))


@rewrite(op.Softmax, inexact=True)
def decompose_softmax(n: op.Softmax) -> Node | None:
    """Spell a float Softmax out as ReduceMax, Sub, Exp, Sum and Div."""
    if n.type.dtype is not DType.FLOAT32 or not n.x.type.rank:
        return None
    last = i32([n.x.type.rank - 1])
    lowered: Node = op.Sub(n.x, op.ReduceMax(n.x, last, keep_dims=True))
    if n.beta != 1:
        lowered = op.Mul(lowered, Const(n.beta))
    powers = op.Exp(lowered)
    return op.Div(powers, op.Sum(powers, last, keep_dims=True))


@rewrite(op.TransposeConv)
def separate_transpose_conv_activation(n: op.TransposeConv) -> Node | None:
    """Give a TransposeConv's fused activation an operator of its own, as ONE's back ends want."""
    if n.fused_activation_function not in CLAMPS:
        return None
    return ACTIVATIONS[n.fused_activation_function](
        n.with_fields(fused_activation_function=Act.NONE)
    )
