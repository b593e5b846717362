"""Rotary embeddings that a converter has spelled out."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.shapes import broadcasts_to, shape_of
from circleopt.analysis.slices import Span, section_of
from circleopt.nodes import Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.formulas import both_ways, is_inner
from circleopt.rewriting.passes import rewrite
from circleopt.types import Shape, dim


def _half(n: Node) -> tuple[Node, int] | None:
    """The operand whose rows `n` takes the first or the second half of, and which."""
    section = section_of(n)
    if not section or section.shape != n.type.shape or section.cut_axes != [3]:
        return None
    half = dim.exact_div(shape_of(section.source)[3], 2)
    index = {Span(0, half): 0, (half, half, 1): 1}.get(section.spans[3])
    return None if index is None else (section.source, index)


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
