"""Grouped-query attention, which exporters spell by repeating each head of the cache."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.axes import permutation
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import known_shape, replaced
from circleopt.builder.sizes import dynamic_reshape
from circleopt.nodes import Act, Const, Node
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass
from circleopt.shape_infer import typed
from circleopt.types import DType, dim

_HEADS = 1  # the axis, in [batch, heads, positions, size]


def _unrepeated(y: Node) -> Node | None:
    """What `y` is made of by repeating each head, one copy after the other."""
    shape = known_shape(y)
    if shape is None or len(shape) != 4:
        return None
    match y:
        case op.View(op.BroadcastTo(source) | op.Tile(source) as wide) if wide.type.rank == 5:
            batch, groups, copies, *matrix = wide.type.shape or ()
            if shape != (batch, dim.mul(groups, copies), *matrix):
                return None
            if source.type.shape != (batch, groups, 1, *matrix):
                return None
            source = source.x if isinstance(source, op.View) else source
            return dynamic_reshape(source, (batch, groups, *matrix), source)
        case op.Gather(source, indices, axis=1, batch_dims=0) if heads := ints(indices):
            groups = (source.type.shape or ())[_HEADS]
            if isinstance(groups, int) and source.type.rank == 4 and len(heads) > groups:
                copies = len(heads) // groups
                return (
                    source if heads == tuple(i // copies for i in range(groups * copies)) else None
                )
        case op.Transpose(x) if permutation(y) == (0, 1, 3, 2) and (inner := _unrepeated(x)):
            return typed(y.with_fields(x=inner))
        case op.Mul(x, Const(shape=() | (1,))) if inner := _unrepeated(x):
            return typed(y.with_fields(x=inner))
    return None


def _on_unrepeated_heads(n: op.BatchMatMul) -> Node | None:
    shape, left = known_shape(n), known_shape(n.x)
    if not shape or not left or n.adj_x or n.type.dtype is not DType.FLOAT32:
        return None
    if (y := _unrepeated(n.y)) is None or left[:2] != (n.y.type.shape or ())[:2] or len(left) != 4:
        return None
    x, groups = n.x, (typed(y).type.shape or ())[_HEADS]
    if isinstance(y, op.Mul) and y.fused_activation_function is Act.NONE:
        x, y = typed(op.Mul(x, y.y)), y.x  # a query is shorter than the cache
    rows = dim.mul(dim.exact_div(left[_HEADS], groups), left[2])
    stacked = dynamic_reshape(x, replaced(replaced(left, _HEADS, groups), 2, rows), n.x)
    if stacked is None or rows is None:
        return None
    product = typed(n.with_fields(x=stacked, y=y))
    return dynamic_reshape(product, shape, n.x, y)


@local_pass(op.BatchMatMul, inexact=True)
def multiply_by_unrepeated_heads(n: op.BatchMatMul, context: Context) -> bool:
    """Stack the query heads that share a key or value head as rows, and repeat no head."""
    if (new := _on_unrepeated_heads(n)) is None or n.graph is None:
        return False
    # try_replace would weigh the Reshapes against a cache of a typical size, but a cache is long.
    if context.rounding.feeds_rounding(n) or not context.permits(n, unattached([typed(new)])):
        return False
    n.graph.replace(n, new)
    return True
