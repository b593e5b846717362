"""Computing now what does not depend on the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import has_one_scale, reinterprets
from circleopt.analysis.shapes import reshape_target
from circleopt.builder.movement import reshape
from circleopt.evaluate import can_evaluate, evaluate
from circleopt.evaluate.arrays import densified
from circleopt.evaluate.engine import kernel
from circleopt.nodes import Const, Node
from circleopt.nodes.leaves import DEFERRED_FROM_BYTES
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types import DType
from circleopt.types.dtype import Array

GROWTH_PER_FOLD = 64 << 10
GROWTH_PER_GRAPH = 16 << 20
LARGEST_DENSE_BYTES = 1 << 31
_LONGEST_LAZY_CHAIN = 8  # operators that are run again whenever a large constant is read

# Kernels that accept any values, so their evaluation can wait until the result is read.
_TOTAL = (op.Dequantize, op.Slice, op.Concatenation, op.Pack, op.Split, op.SplitV)
_TOTAL_ON_FLOATS = (op.Add, op.Sub, op.Mul, op.Div, op.Neg, op.Cast)


@rewrite(*kernel.entries)
def fold_constants(n: Node, context: Context) -> Sequence[Node] | None:
    """Replace an operator on constants by its result, unless that is much larger."""
    for operand in n.operands:
        if not isinstance(operand, Const | None):
            return None
    # Keep weights quantized, unless the Dequantize is an output: XNNPACK would never write it.
    if isinstance(n, op.Dequantize) and not any(isinstance(user, op.Output) for user in n.users):
        return None
    if not _is_foldable(n):
        return None
    growth = 0 if isinstance(n, op.View) else max(_growth(n), 0)
    grown = context.folded_bytes[n.graph] + growth
    if growth > GROWTH_PER_FOLD or grown > GROWTH_PER_GRAPH or not (results := _folded(n)):
        return None
    context.folded_bytes[n.graph] = grown
    return results


@rewrite(op.Dequantize)
def fold_dequantize(n: op.Dequantize) -> Sequence[Node] | None:
    """Store dequantized and float16 weights as float32, which makes the file larger."""
    if isinstance(n.x, op.Gather) and len(n.x.uses) == 1 and not reinterprets(n.x):
        table = typed(op.Dequantize(n.x.x))
        floats = _folded(table) if isinstance(table.x, Const) and _is_foldable(table) else None
        return floats and [n.x.with_fields(x=floats[0], type=n.type)]
    return _folded(n) if isinstance(n.x, Const) and _is_foldable(n) else None


@rewrite(op.View, op.Slice, op.StridedSlice, op.Gather)
def fold_behind_dequantize(n: op.View | op.Slice | op.StridedSlice | op.Gather) -> Node | None:
    """Reshape or slice weights as they are stored, ahead of their Dequantize."""
    match n.x:
        case op.Dequantize(Const() as stored) if len(n.x.uses) == 1 and has_one_scale(stored):
            moved = typed(n.with_fields(x=stored, type=stored.type.with_shape(None)))
            if all(isinstance(x, Const | None) for x in moved.operands) and _is_foldable(moved):
                fits = moved.type.byte_count() <= stored.data.size
                results = _folded(moved) if fits else None
                return n.x.with_fields(x=results[0]) if results else None
    return None


@rewrite(op.Densify)
def fold_densify(n: op.Densify) -> Node | None:
    """Store sparse weights with all their zeros, which makes the file larger."""
    if not isinstance(n.x, op.Encoded) or n.type.byte_count() > LARGEST_DENSE_BYTES:
        return None
    dense = densified(n.x)
    return None if dense is None else Const(dense, type=n.type)


@rewrite(
    *(op.Shape, op.Rank, op.View, op.Cast, op.Binary, op.ReduceProd, op.Pack, op.Concatenation),
    *(op.Gather, op.Slice, op.StridedSlice, op.Out),
)
def fold_shape(n: Node) -> Node | None:
    """Replace Shape, Rank and arithmetic on sizes by constants, where the sizes are known."""
    if n.content is None or not n.uses or not (sizes := ints(n)) or n.type.static_shape is None:
        return None
    return None if n.stateful else Const(np.reshape(sizes, n.type.static_shape), type=n.type)


@rewrite(op.Reshape)
def fold_reshape_target(n: op.Reshape) -> Node | None:
    """Give a Reshape a constant target in place of a computed one, if one size at most varies."""
    if n.shape is None or isinstance(n.shape, Const) or n.shape.content is None:
        return None
    target, shape = reshape_target(n), n.type.shape
    if target is None or shape is None:
        return None
    # A declared size may be a placeholder, so trust only sizes that follow from the operands.
    implied = n.x.type.element_count is not None and target.count(None) + target.count(-1) == 1
    known = shape if implied else [None if size == -1 else size for size in target]
    return reshape(n.x, known)


@rewrite(op.ZerosLike)
def fold_zeros_like(n: op.ZerosLike) -> Node | None:
    """Replace a small ZerosLike of a known shape by a constant."""
    shape = n.type.static_shape
    if shape is None or n.type.quantization or not 0 < n.type.byte_count() <= GROWTH_PER_FOLD:
        return None
    return Const(np.zeros(shape), type=n.type)


def _is_foldable(n: Node) -> bool:
    # Runtimes take a tensor without bytes for one that is computed.
    return (
        all(r.type.static_shape is not None and r.type.element_count for r in n.results)
        and can_evaluate(n)
        and not n.stateful
    )


def _growth(n: Node) -> int:
    """The bytes that folding adds. Each user of an operand is credited a share of its size."""
    freed = sum(x.data.size // len(x.uses) for x in n.operands if isinstance(x, Const))
    if n.results[0].type.dtype is DType.STRING:
        return 0 if isinstance(n, op.Slice | op.StridedSlice) else GROWTH_PER_FOLD + 1
    return sum(result.type.byte_count() for result in n.results) - freed


def _folded(n: Node) -> list[Const] | None:
    """The results of `n` as constants. Large ones are computed lazily, so weights stream."""
    if isinstance(n, op.View) and isinstance(n.x, Const):
        return [Const(n.x.data, type=n.type)]
    length = 1 + sum(x.data.steps for x in n.operands if isinstance(x, Const))
    large = sum(result.type.byte_count() for result in n.results) >= DEFERRED_FROM_BYTES
    sure = isinstance(n, _TOTAL)
    sure |= isinstance(n, _TOTAL_ON_FLOATS) and n.type.dtype is DType.FLOAT32
    deferred = large and length <= _LONGEST_LAZY_CHAIN
    if not (deferred and sure):
        arrays = _results(n, n.operands)
        if arrays is None or [a.shape for a in arrays] != [r.type.shape for r in n.results]:
            return None
        if not deferred:
            return [Const(a, type=r.type) for a, r in zip(arrays, n.results, strict=True)]
    return [
        Const.computed(result.type, partial(_result, n, n.operands, index), steps=length)
        for index, result in enumerate(n.results)
    ]


def _results(n: Node, operands: Sequence[Any]) -> tuple[Array, ...] | None:
    return evaluate(n, [x and x.array for x in operands])


def _result(n: Node, operands: Sequence[Node | None], index: int) -> Array:
    arrays = _results(n, operands)
    assert arrays is not None
    return arrays[index]
