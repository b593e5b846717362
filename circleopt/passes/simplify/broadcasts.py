"""Broadcasting that is spelled out where the consumer would do it anyway."""

from __future__ import annotations

from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import stops_nan_by_broadcast
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import has_one_scale
from circleopt.analysis.shapes import known_shape
from circleopt.nodes import Const, Node
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer.rules import broadcast
from circleopt.types import DType

_BROADCASTING = (
    *(op.Add, op.Sub, op.Mul, op.Div, op.Maximum, op.Minimum, op.Pow, op.SquaredDifference),
    *(op.FloorDiv, op.FloorMod, op.Comparison, op.LogicalAnd, op.LogicalOr, op.SelectV2),
)
_EXPANDING = (op.BroadcastTo, op.Tile, op.Fill)
_LARGEST_EXPANSION_BYTES = 1 << 30


def _unexpanded(x: Node) -> Node:
    """What `x` is a broadcast of; `x` itself if of nothing."""
    match x:
        case op.BroadcastTo(source) | op.Fill(value=source):
            pass
        case op.Tile(source) if (counts := ints(x.multiples)) and source.type.shape:
            if not all(1 in pair for pair in zip(counts, source.type.shape, strict=True)):
                return x
        case _:
            return x
    usable = known_shape(source) is not None and source.type.quantization == x.type.quantization
    return source if usable else x


@rewrite(*_BROADCASTING, op.BatchMatMul, op.Unary, op.BroadcastTo)
def remove_explicit_broadcast(n: Node) -> Node | None:
    """Let an operator read past a BroadcastTo, Tile or Fill, and broadcast later if at all."""
    operands: Any = n.operands
    if not any(isinstance(x, _EXPANDING) for x in operands) or (shape := known_shape(n)) is None:
        return None
    if isinstance(n, op.BroadcastTo):
        return n.with_fields(x=_unexpanded(n.x))
    if len(shape) > 4 or (n.type.dtype is DType.INT16 and isinstance(n, op.Add | op.Sub)):
        return None  # not every such kernel broadcasts
    if not all(known_shape(x) is not None and has_one_scale(x) for x in (n, *operands)):
        return None
    if stops_nan_by_broadcast(n):
        return None
    narrow = [_unexpanded(x) for x in operands]
    if isinstance(n, op.BatchMatMul):
        return _product(n, *narrow)
    # One operand may have to stay as it is, to give the result its shape.
    choices = [narrow, *([*narrow[:i], x, *narrow[i + 1 :]] for i, x in enumerate(operands))]
    for choice in choices:
        if tuple(choice) != operands and broadcast(*(x.type.shape for x in choice)) == shape:
            return n.with_operands(choice)
    dying = [x for x in operands if isinstance(x, op.BroadcastTo) and x.users == [n]]
    if dying and dying[0].type.shape == shape and tuple(narrow) != operands:
        return op.BroadcastTo(n.with_operands(narrow), dying[0].shape)
    return None


def _product(n: op.BatchMatMul, x: Node, y: Node) -> Node | None:
    for pair in ((x, y), (x, n.y), (n.x, y)):
        new: Any = [each.type.shape for each in pair]
        old: Any = [n.x.type.shape, n.y.type.shape]
        same_matrices = all(a[-2:] == b[-2:] for a, b in zip(old, new, strict=True))
        if same_matrices and broadcast(new[0][:-2], new[1][:-2]) == (n.type.shape or ())[:-2]:
            return n.with_operands(pair) if n.type.dtype is DType.FLOAT32 else None
    return None


@rewrite(op.Add, op.Mul, op.Div)
def expand_broadcast_const(n: op.Binary) -> Node | None:
    """Repeat a constant that Add, Mul or Div broadcasts along the last axis only."""
    shape = n.type.static_shape
    if not shape or shape[-1] <= 1 or n.type.byte_count() > _LARGEST_EXPANSION_BYTES:
        return None
    for side in ("x", "y"):
        constant = getattr(n, side)
        if isinstance(constant, Const) and constant.shape == (*shape[:-1], 1):
            return n.with_fields(**{side: _repeated(constant, shape)})
    return None


def _repeated(constant: Const, shape: tuple[int, ...]) -> Const:
    type = constant.type.with_shape(shape)
    return Const.computed(type, lambda: np.broadcast_to(constant.array, shape), constant.name)
