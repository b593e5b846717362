"""Local rewrites of Transposes and Reshapes, on which layout optimization leans."""

from __future__ import annotations

from circleopt.analysis.axes import compose, identity, moves_data, permutation
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.shapes import reshape_target
from circleopt.builder.movement import permuted_constant, reshape
from circleopt.nodes import Node, Reshape, Transpose, View, i32
from circleopt.rewriting.passes import rewrite


@rewrite(Transpose)
def remove_redundant_transpose(n: Transpose) -> Node | None:
    """Merge stacked Transposes; drop one that moves nothing."""
    if (perm := permutation(n)) is None:
        return None
    source = n.x
    if isinstance(source, Transpose) and (first := permutation(source)) is not None:
        source, perm = source.x, compose(first, perm)
    if perm == identity(len(perm)):
        return source
    return None if source is n.x else Transpose(source, i32(perm))


@rewrite(Transpose)
def fold_transpose(n: Transpose) -> Node | None:
    """Store a transposed constant that way, also one behind a Dequantize."""
    perm = permutation(n)
    return permuted_constant(n.x, perm) if perm and stored_constant(n.x) else None


@rewrite(Transpose)
def substitute_transpose_to_reshape(n: Transpose) -> Node | None:
    """Turn a Transpose that moves only axes of size 1 into a Reshape."""
    perm, shape = permutation(n), n.x.type.shape
    if perm is None or shape is None or moves_data(shape, perm):
        return None
    return reshape(n.x, [shape[axis] for axis in perm])


@rewrite(Reshape)
def remove_redundant_reshape(n: Reshape) -> Node | None:
    """Let a Reshape read past the Reshape, Squeeze or ExpandDims before it."""
    return n.with_fields(x=n.x.x) if isinstance(n.x, View) else None


@rewrite(Reshape)
def remove_unnecessary_reshape(n: Reshape) -> Node | None:
    """Drop a Reshape that gives its operand's shape."""
    before, target = n.x.type.shape, reshape_target(n)
    if before is None or target is None or len(before) != len(target):
        return None
    # With all other sizes equal, the last one has no choice.
    differing = [new for old, new in zip(before, target, strict=True) if new is None or new != old]
    return n.x if not differing or (differing in ([-1], [None]) and 0 not in before) else None
