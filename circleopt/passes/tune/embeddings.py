"""Embedding tables."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.shapes import known_shape
from circleopt.builder.movement import reshape
from circleopt.builder.sizes import dynamic_reshape
from circleopt.nodes import Const
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass
from circleopt.shape_infer import typed
from circleopt.types import DType, dim

_LEAST_ELEMENTS = 4096  # a smaller table is not worth quantizing


@local_pass(op.Gather)
def use_embedding_lookup(n: op.Gather, context: Context) -> bool:
    """Read a float table by EmbeddingLookup, which quantizers can shrink. Default for ONNX only."""
    graph, table, shape = n.graph, n.x, known_shape(n)
    if graph is None or n.batch_dims or not shape:
        return False
    if not isinstance(table, Const) or table.type.dtype is not DType.FLOAT32 or n.axis % 2:
        return False
    if len(table.shape) != 2 or table.shape[0] * table.shape[1] < _LEAST_ELEMENTS:
        return False
    indices = n.indices
    if indices.type.dtype is not DType.INT32 or not (
        flat := reshape(indices, [dim.mul(*shape[:-1])])
    ):
        return False
    lookup = typed(op.EmbeddingLookup(flat, table))
    if (rows := dynamic_reshape(lookup, shape, indices)) is None:
        return False
    # An accelerator that leaves the Gather to the host loses nothing by the Reshapes.
    judged = [lookup] if context.target.faults(n) else unattached([typed(rows)])
    if not context.permits(n, judged):
        return False
    graph.replace(n, typed(rows))
    return True
