"""What several passes ask of an operator, said once on its class."""

from __future__ import annotations

from circleopt.nodes.base import Node

SETTING_OPERANDS = (
    "axes", "axis", "begin", "block_shape", "crops", "depth", "end", "multiples", "output_shape",
    "paddings", "perm", "shape", "size", "sizes", "strides",
)  # fmt: skip
"""Operands of these names hold axes or sizes, in every operator."""

WEIGHT_OPERANDS = ("bias", "feature_weights", "filter", "time_weights", "weights")


class Selects(Node):
    """Each element of the result is an element of `x`, chosen by its position."""

    x: Node


class Commutative(Node):
    """Its two operands may be swapped."""


class Rounds(Node):
    """Rounds to evenly spaced steps, so the last bit of a float can move it by a whole step."""


class Decides(Node):
    """The result jumps where an operand passes one threshold."""


class FusesActivation(Node):
    """Its kernels apply a fused RELU, RELU6 or RELU_N1_TO_1. Others ignore or refuse one."""
