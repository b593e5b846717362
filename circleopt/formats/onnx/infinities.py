"""LiteRT's own Add and Sub turn an infinite result into the largest float.

That does no harm in a mask on its way to a Softmax, so infinities are put back only where a
model can tell: where it tests for them, and in its outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.nodes import Const, Node, i32

_REACH = 8
_MAX_MASK_BYTES = 16 << 20
_PASS_INFINITIES = (
    *(op.Add, op.Sub, op.Movement, op.SelectV2, op.Maximum, op.Minimum, op.Cast, op.Fill),
    *(op.ReduceMax, op.ReduceMin),
)


def _sources(x: Node) -> Iterator[Node]:
    level = [x]
    for _ in range(2 * _REACH):
        yield from level
        operands = (
            each for node in level if isinstance(node, _PASS_INFINITIES) for each in node.operands
        )
        level = list(dict.fromkeys(each for each in operands if each and each.type.dtype.is_float))


def is_masked(x: Node) -> bool:
    """Whether a constant's infinities can reach `x`."""
    return any(
        isinstance(source, Const)
        and source.data.size <= _MAX_MASK_BYTES
        and np.isinf(source.array).any()
        for source in _sources(x)
    )


def restored(x: Node, reach: int = _REACH, done: dict[Node, Node] | None = None) -> Node:
    """`x`, infinite wherever a term of the sums that it comes from is."""
    done = {} if done is None else done
    if x in done or not (reach and isinstance(x, _PASS_INFINITIES) and x.type.dtype.is_float):
        return done.get(x, x)
    operands = [each and restored(each, reach - 1, done) for each in x.operands]
    result: Node = x
    if isinstance(x, op.Add | op.Sub):
        for index, term in enumerate(operands):
            if term and (not isinstance(term, Const) or is_masked(term)):
                signed = b.neg(term) if index and isinstance(x, op.Sub) else term
                result = b.select(b.equal(b.absolute(term), math.inf), signed, result)
    elif operands != list(x.operands):
        result = b.make(x.with_operands(operands, type=x.type))
    done[x] = result
    return result


def is_attention(x: Node) -> bool:
    """Whether `x` is the Softmax of a sum, as of scores and a mask."""
    return isinstance(x, op.Softmax) and isinstance(x.x, op.Add)


def fully_masked_rows(x: Node) -> list[Node]:
    """For each mask, where a Softmax should give NaN but does not, its row being nearly -inf."""
    terms = x.operands[0].operands if is_attention(x) and x.operands[0] else ()
    return [
        b.equal(b.make(op.ReduceMax(restored(term), i32([-1]), keep_dims=True)), -math.inf)
        for term in terms
        if term
        and term.type.rank
        and (is_masked(term) or any(isinstance(source, op.Input) for source in _sources(term)))
    ]
