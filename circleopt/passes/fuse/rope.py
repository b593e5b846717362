"""Rotary embeddings that a converter has spelled out."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.shapes import broadcasts_to
from circleopt.analysis.strided_slice import strided_slice_steps
from circleopt.nodes import Const, Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.formulas import both_ways, is_inner
from circleopt.rewriting.passes import rewrite
from circleopt.types import Shape


def _half(n: Node) -> tuple[Node, int] | None:
    """The operand whose rows `n` takes the first or the second half of, and which."""
    match n:
        case op.Out(op.Split(x=x, num_splits=2) | op.SplitV(x=x, num_splits=2)):
            index: int | None = n.index
        case op.Slice(x, Const(ints=[*before, start])) if not any(before):
            index = {0: 0, (n.type.shape or [0])[-1]: 1}.get(start)
        case op.StridedSlice(x) if (steps := strided_slice_steps(n)) and (last := steps[-1]):
            if not all(step and step.stride == 1 for step in steps):
                return None
            index = {0: 0, last.length: 1}.get(last.start)
        case _:
            return None
    match n.type.shape, x.type.shape:
        case [*leading, int(half)], [*same, int(whole)] if leading == same and whole == 2 * half:
            return None if index is None or None in leading else (x, index)
    return None


@rewrite(op.Add)
def fuse_rope(n: op.Add) -> Node | None:
    """Turn x * cos + rotate_half(x) * sin into a RoPE, in a Circle model."""
    if n.type.rank != 4 or not all(isinstance(y, op.Mul) and is_inner(y) for y in (n.x, n.y)):
        return None
    for straight, crossed in both_ways(n):
        assert isinstance(straight, op.Mul) and isinstance(crossed, op.Mul)
        for turned, sin in both_ways(crossed):
            match turned:
                case op.Concatenation([op.Neg(high), low], axis=3 | -1) if is_inner(turned):
                    for x, cos in both_ways(straight):
                        tables = [table.type.shape for table in (sin, cos)]
                        if (_half(low), _half(high)) == ((x, 0), (x, 1)) and all(
                            broadcasts_to(shape, x.type.shape) and _is_table(shape, x)
                            for shape in tables
                        ):
                            return with_activation_of(n, op.RoPE(x, sin, cos))
    return None


def _is_table(shape: Shape | None, x: Node) -> bool:
    """ONE's kernels want one of rank 4, as deep as x."""
    return bool(shape and x.type.shape and len(shape) == 4 and shape[-1] == x.type.shape[-1])


@rewrite(op.Add)
def fuse_rope_of_one_position(n: op.Add) -> Node | None:
    """Make a RoPE where its tables have one row, the only one that ONE's runtime reads."""
    new = fuse_rope.function(n)
    if not isinstance(new, op.RoPE):
        return None
    rows = {(table.type.shape or ())[:3] for table in (new.sin, new.cos)}
    return new if rows == {(1, 1, 1)} else None
