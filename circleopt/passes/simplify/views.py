"""Operators that leave every element where it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.axes import named_axes
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import known_shape
from circleopt.analysis.slices import section_of
from circleopt.builder.movement import reshape
from circleopt.nodes import Act, Node
from circleopt.passes.simplify.arithmetic import is_exact_in_any_order
from circleopt.passes.simplify.litert_inplace_workaround import is_needed_copy
from circleopt.rewriting.passes import rewrite


@rewrite(
    *(op.Squeeze, op.ExpandDims, op.Slice, op.StridedSlice, op.Gather, op.Split, op.SplitV),
    *(op.Unpack, op.Pack, op.Concatenation, op.AddN, op.Padded, op.Tile, op.BroadcastTo),
    *(op.ReverseV2, op.DepthToSpace, op.SpaceToDepth, op.Resize, op.MaxPool2D, op.AveragePool2D),
    op.Reduce,
)
def remove_idle_movement(n: Node) -> Node | None:
    """Drop an operator that keeps its elements in order, or make it a Reshape."""
    xs: Sequence[Node] = getattr(n, "xs", None) or [n.x]  # type: ignore[attr-defined]
    if len(xs) != 1 or len(n.results) != 1:
        return None
    x, result = xs[0], n.results[0]
    if x.type.quantization != result.type.quantization or not _keeps_order(n, x):
        return None
    if is_needed_copy(n):
        return None
    if isinstance(n, op.Padded | op.Tile | op.Split | op.SplitV | op.AddN):
        return x  # even where the sizes are unknown
    return reshape(x, result.type.shape)


def _keeps_order(n: Node, x: Node) -> bool:
    if activation_of(n) is not Act.NONE:
        return False
    shape: Any = x.type.shape
    match n:
        case op.Slice() | op.StridedSlice() | op.Gather():
            if n.type.element_count != x.type.element_count:
                return False
            section = section_of(n)
            return section is not None and not section.cut_axes
        case op.Padded():
            return set(ints(n.paddings) or [1]) == {0}
        case op.Tile():
            return set(ints(n.multiples) or [0]) == {1}
        case op.BroadcastTo():
            return known_shape(x) is not None and n.type.element_count == x.type.element_count
        case op.ReverseV2():
            return all(shape[axis] == 1 for axis in axes) if (axes := named_axes(n)) else False
        case op.DepthToSpace() | op.SpaceToDepth():
            return n.block_size == 1
        case op.Resize():
            return bool(shape) and ints(n.size) == shape[1:3] and x.type.dtype.is_float
        case op.Pool():
            return n.filter_height == n.filter_width == n.stride_h == n.stride_w == 1
        case op.Reduce():
            reduced = named_axes(n)
            idle = reduced is not None and all(shape[axis] == 1 for axis in reduced)
            return idle and is_exact_in_any_order(n)
    return True
