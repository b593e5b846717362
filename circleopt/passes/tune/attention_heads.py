"""Attention's projections, computed head by head so that nothing has to be transposed.

It suits devices on which a Transpose is dear. On LiteRT's CPU kernels a projection takes two to
three times as long this way, so the default pipeline leaves it out.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.builder.movement import permuted_constant, reshape
from circleopt.nodes import Const, Node
from circleopt.passes.layout.network import transparent
from circleopt.rewriting.passes import rewrite
from circleopt.types import Dim, DType, dim


@rewrite(op.Transpose)
def project_per_head(n: op.Transpose) -> Node | None:
    """Turn a projection, split into heads and transposed, into a BatchMatMul over the heads."""
    match n.x:
        case op.Reshape(
            op.FullyConnected(x, Const() as weights, Const() | None as bias) as product
        ) if len(n.x.uses) == len(product.uses) == 1:
            pass
        case _:
            return None
    perm, shape = transparent(n), n.x.type.shape or ()
    if perm is None or {x.type.dtype, weights.type.dtype} != {DType.FLOAT32}:
        return None
    outputs, depth = weights.shape
    # The axes from `first` on split the projection's channels; those before it split its rows.
    first = next((axis for axis in range(len(shape)) if dim.mul(*shape[axis:]) == outputs), 0)
    rows = [axis for axis in perm if axis < first]
    if product.weights_format.value or not first or rows != sorted(rows):
        return None
    if sorted(axis < first for axis in perm[-2:]) != [False, True]:
        return None
    rows_last = perm[-1] < first
    batch, (row, column) = perm[:-2], sorted(perm[-2:])

    def spread(constant: Const, *trailing: Dim) -> Const:
        sizes = [size if axis >= first else 1 for axis, size in enumerate(shape)]
        return constant.with_fields(type=constant.type.with_shape([*sizes, *trailing]))

    tokens = reshape(
        x, [*(shape[axis] if axis < first else 1 for axis in batch), shape[row], depth]
    )
    if tokens is None:
        return None
    # The weights have size 1 on the rows' axis, which can therefore make way for the depth.
    stack = permuted_constant(spread(weights, depth), [row, *batch, column, len(shape)])
    stack = stack.with_fields(type=stack.type.with_shape((stack.type.shape or ())[1:]))
    heads = op.BatchMatMul(*((stack, tokens) if rows_last else (tokens, stack)), adj_y=True)
    activation = product.fused_activation_function
    if bias is None:
        return heads if activation is op.Act.NONE else None
    return op.Add(
        heads, permuted_constant(spread(bias), perm), fused_activation_function=activation
    )
