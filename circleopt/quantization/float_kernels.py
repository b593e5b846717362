"""Operators that keep float activations, on narrower weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from circleopt import nodes as op
from circleopt.analysis.windows import group_count
from circleopt.builder.movement import reshape
from circleopt.nodes import Const, Node, i32
from circleopt.passes.fuse.weights import with_weights
from circleopt.quantization.layers import (
    Layer,
    Lookup,
    is_float_constant,
    is_layer,
    is_lookup,
    largest,
    row_length,
    weights_of,
)
from circleopt.quantization.modes import Precision
from circleopt.quantization.rounding import BLOCK_SIZE
from circleopt.quantization.weights import Weights
from circleopt.types import DType, Type

_OTHER_LAYERS = (
    op.BatchMatMul, op.Conv3D, op.Conv3DTranspose, op.Rnn, op.Svdf, op.UnidirectionalSequenceLstm,
    op.UnidirectionalSequenceRnn,
)  # fmt: skip
_FEWEST_HALVES = 64  # fewer save less than a Dequantize takes
_HALF_RANGE = 1e-4, 65504
_BYTES_PER_SCALE = 12  # with its zero point


def weight_operands(n: Node) -> list[Const]:
    """The float weights of an operator that could be stored in fewer bytes."""
    if is_layer(n) or is_lookup(n):
        return [weights_of(n)]
    operands = n.operands if isinstance(n, _OTHER_LAYERS) else ()
    return [x for x in operands if is_float_constant(x) and len(x.shape) > 1]


def with_narrow_weights(
    n: Node, operands: Sequence[Node | None], precision: Precision, weights: Weights
) -> Iterator[Node]:
    """The forms that `n` has in this precision, on these operands; the best is first."""
    dtype = DType.INT4 if precision is Precision.DYNAMIC_INT4 else DType.INT8
    if precision is Precision.STORED_FP16:
        yield from _with_halves(n, operands, weights)
    elif precision is Precision.FLOAT or (dtype is DType.INT4 and not _takes_blocks(n)):
        return
    elif is_lookup(n) and (indices := operands[n.operand_names.index("indices")]):
        yield _looked_up(n, indices, table := weights.integers(n, dtype))
        if isinstance(table, Const):
            yield _gathered(n, indices, table)
    elif is_layer(n):
        stored = precision is Precision.STORED_INT8
        if row_length(n) > _BYTES_PER_SCALE if stored else _has_hybrid_kernel(n):
            narrow = weights.integers(n, dtype)
            new = with_weights(n.with_operands(operands), _widened(narrow) if stored else narrow)
            if isinstance(new, op.FullyConnected):
                new = new.with_fields(asymmetric_quantize_inputs=not stored)
            yield new.with_fields(bias=weights.corrected_bias(n, dtype) or new.bias, type=n.type)


def _takes_blocks(n: Node) -> bool:
    if not (is_lookup(n) or (is_layer(n) and isinstance(n, op.FullyConnected))):
        return False
    fits = weights_of(n).derived(largest) < _HALF_RANGE[1]  # the scales are float16
    return fits and row_length(n) % BLOCK_SIZE == 0


def _has_hybrid_kernel(n: Layer) -> bool:
    return isinstance(n, op.FullyConnected) or (isinstance(n, op.Conv2D) and group_count(n) == 1)


def _widened(stored: Node) -> Node:
    return op.Dequantize(stored, type=stored.type.with_dtype(DType.FLOAT32))


def _with_halves(n: Node, operands: Sequence[Node | None], weights: Weights) -> Iterator[Node]:
    least, most = _HALF_RANGE
    halves: dict[Node | None, Node] = {
        x: _widened(weights.halves(x))
        for x in weight_operands(n)
        if x.data.size >= 4 * _FEWEST_HALVES and least < x.derived(largest) <= most
    }
    narrow = [halves.get(old, new) for old, new in zip(n.operands, operands, strict=True)]
    if halves:
        yield n.with_operands(narrow, type=n.type)


def _looked_up(n: Lookup, indices: Node, table: Node) -> Node:
    """Only EMBEDDING_LOOKUP reads a table with a scale for each row. It takes an int32 vector."""
    count, width = indices.type.element_count, row_length(n)
    flat = indices
    if flat.type.dtype is not DType.INT32:
        flat = op.Cast(flat, type=flat.type.with_dtype(DType.INT32))
    if indices.type.rank == 1:
        return op.EmbeddingLookup(flat, table, type=n.type, name=n.name)
    flat = op.Reshape(flat, i32([-1]), type=Type(DType.INT32, [count]))
    rows = op.EmbeddingLookup(flat, table, type=Type(DType.FLOAT32, [count, width]))
    if shaped := reshape(rows, n.type.shape):
        return shaped.with_fields(name=n.name)
    sizes = op.Shape(indices, out_type=DType.INT32, type=Type(DType.INT32, [indices.type.rank]))
    shape = op.Concatenation([sizes, i32([width])], type=Type(DType.INT32, [n.type.rank]))
    return op.Reshape(rows, shape, type=n.type, name=n.name)


def _gathered(n: Lookup, indices: Node, table: Const) -> Node:
    """For a runtime without that lookup: pick plain integers, and the scale of each row."""
    assert table.type.quantization is not None
    scales = Const([[scale] for scale in table.type.quantization.scales])
    column = n.type.with_shape(n.type.shape and (*n.type.shape[:-1], 1))
    plain = Const(table.data, type=table.type.with_dtype(DType.INT8))
    rows = op.Cast(op.Gather(plain, indices, type=n.type.with_dtype(DType.INT8)), type=n.type)
    return op.Mul(rows, op.Gather(scales, indices, type=column), type=n.type, name=n.name)
