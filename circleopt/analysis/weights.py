"""What the values of a layer's weights say about its rounding errors."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import float_constant, stored_constant
from circleopt.nodes import Const, Node

_SAMPLE = 64
_TRAINED_REACH = 12  # operators


def is_trained_layer(n: Node) -> bool:
    """Sums of arbitrary weights neither tie nor cancel exactly, as those of round ones do."""
    if not isinstance(n, op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.FullyConnected):
        return False
    weights = float_constant(n.operands[1])
    return weights is not None and (weights.data.is_deferred or weights.derived(_look_arbitrary))


def follows_trained_layer(n: Node) -> bool:
    reached = [n]
    for node in reached:
        if is_trained_layer(node):
            return True
        if len(reached) < _TRAINED_REACH and isinstance(node, op.Elementwise | op.Selects):
            count = n.type.element_count
            reached += [x for x in node.operands if x and x.code and x.type.element_count == count]
    return False


def may_sit_at_offset(n: Node) -> bool:
    """Whether all values may lie close to one large number, as an input's raw readings can.

    What a trained layer or a normalization gives is spread out around its mean.
    """
    for _ in range(_TRAINED_REACH):
        sources = {x for x in n.operands if x and not stored_constant(x)}
        if len(sources) != 1 or is_trained_layer(n) or isinstance(n, op.Rowwise | op.InstanceNorm):
            break
        n = sources.pop()
    return isinstance(n, op.Input)


def takes_differences(n: Node, weights: Const, output_axis: int) -> bool:
    """Whether some output has round weights that add up to zero, as an edge filter has.

    Such a layer cancels an offset in its input exactly. With rounded weights it would not.
    """
    if is_trained_layer(n):
        return False
    others = tuple(axis for axis in range(len(weights.shape)) if axis != output_axis)
    total, size = (values.sum(others) for values in (weights.array, np.abs(weights.array)))
    return bool((np.abs(total) < 1e-3 * size).any())


def _look_arbitrary(weights: Const) -> bool:
    flat = weights.array.reshape(-1)[: _SAMPLE << 8]  # a mapped file is read no further
    sample = np.abs(flat[:: flat.size // _SAMPLE + 1].astype(np.float64))
    is_round = np.isclose(sample * 3200, np.round(sample * 3200), rtol=1e-6, atol=0)
    return len(set(sample[~is_round].tolist())) > max(sample.size // 4, 2)
