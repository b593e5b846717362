"""Pads that one Pad, or a plainer one, can stand for."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.activations import range_of
from circleopt.analysis.axes import permutation
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import filler, stored_zero
from circleopt.analysis.shapes import known_shape
from circleopt.nodes import Node, i32
from circleopt.rewriting.passes import rewrite


@rewrite(op.Pad, op.PadV2)
def merge_pads(n: op.Pad | op.PadV2) -> Node | None:
    """Merge two stacked Pads that fill with the same value."""
    inner = n.x
    if not isinstance(inner, op.Pad | op.PadV2) or filler(n) is None:
        return None
    first, then = ints(inner.paddings), ints(n.paddings)
    if first is None or then is None or filler(inner) != filler(n):
        return None
    totals = [a + b for a, b in zip(first, then, strict=True)]
    return n.with_fields(x=inner.x, paddings=i32(zip(totals[::2], totals[1::2], strict=True)))


@rewrite(op.PadV2)
def substitute_padv2_to_pad(n: op.PadV2) -> Node | None:
    """Turn a PadV2 into a Pad if it fills with zero, or if a MaxPool cannot tell the difference."""
    value, zero = filler(n), stored_zero(n)
    if value is None or not value <= zero:
        return None
    if value < zero and not (range_of(n.x)[0] >= 0 and _only_max_pooled(n)):
        return None
    return op.Pad(n.x, n.paddings)


def _only_max_pooled(pad: op.PadV2) -> bool:
    """Whether all that reads a Pad is a MaxPool whose every window holds a real element."""
    flat = ints(pad.paddings)
    if flat is None or len(flat) != 8 or known_shape(pad.x) is None:
        return False
    widest = list(map(max, flat[::2], flat[1::2]))
    node: Node = pad
    while len(node.uses) == 1:
        match node := node.users[0]:
            case op.Transpose() if perm := permutation(node):
                widest = [widest[axis] for axis in perm]
            case op.MaxPool2D(padding=op.Padding.VALID):
                window = (1, node.filter_height, node.filter_width, 1)
                return all(margin < size for margin, size in zip(widest, window, strict=True))
            case _:
                break
    return False
