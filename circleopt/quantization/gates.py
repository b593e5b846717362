"""Swish and hard swish are x times a gate of x. Only the gate has to see x without its factors."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.graph import Graph
from circleopt.nodes import Act, Node, Padding
from circleopt.passes.fuse.affine import f32
from circleopt.quantization.layers import is_layer
from circleopt.shape_infer import typed
from circleopt.types.dtype import Array

_SHUT: dict[type[Node], float] = {op.Logistic: -8, op.HardSwish: -3}


def gated_tensor(n: Node) -> Node | None:
    """The x of a hard swish, or of the Logistic in a swish, if nothing else reads it."""
    if not isinstance(n, op.Logistic | op.HardSwish) or n.x.type.rank != 4 or not is_layer(n.x):
        return None
    if isinstance(n, op.HardSwish):
        return n.x if len(n.x.uses) == 1 else None
    match list(n.users):
        case [op.Mul() as swish] if n.x in swish.operands and activation_of(swish) is Act.NONE:
            return n.x if len(n.x.uses) == 2 else None
    return None


def floor_of(gate: Node) -> float:
    """The gate is shut for all values below this, so they need not be told apart."""
    return _SHUT[type(gate)]


def unstretch(graph: Graph, gate: Node, factors: Array) -> None:
    """Let a gate divide its operand by these factors. That takes one more operator."""
    assert isinstance(gate, op.Logistic | op.HardSwish)
    if isinstance(gate, op.Logistic):
        graph.replace(gate, typed(op.Logistic(_affine(gate.x, 1 / factors, 0, Act.NONE))))
    else:
        opening = op.Minimum(_affine(gate.x, 1 / (6 * factors), 0.5, Act.RELU), f32(1))
        graph.replace(gate, typed(op.Mul(gate.x, opening)))


def _affine(x: Node, scales: Array, shift: float, activation: Act) -> Node:
    """Unlike the constant of a Mul, a filter has a scale for each channel, and so is exact."""
    return op.DepthwiseConv2D(
        x,
        f32(scales.reshape(1, 1, 1, -1)),
        f32(np.full(len(scales), shift)),
        padding=Padding.VALID,
        stride_h=1,
        stride_w=1,
        depth_multiplier=1,
        fused_activation_function=activation,
    )
