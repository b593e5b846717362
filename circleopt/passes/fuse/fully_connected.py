"""Matrix products in the form that runs best: FullyConnected, with no Reshape around it."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.axes import permutation
from circleopt.analysis.constants import is_weight, stored_constant
from circleopt.builder.movement import permuted_constant
from circleopt.nodes import Const, Node, i32
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import read_once
from circleopt.passes.fuse.weights import can_copy
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType, Type, dim


def _matrix(weights: Node) -> Node:
    """A `stored_constant` without its leading axes, all of size 1."""
    if isinstance(weights, op.Dequantize):
        inner = _matrix(weights.x)
        return weights.with_fields(x=inner, type=weights.type.with_shape(inner.type.shape))
    assert isinstance(weights, Const)
    dropped, quantization = len(weights.shape) - 2, weights.type.quantization
    moved = quantization and quantization.along(quantization.axis - dropped)
    return weights.with_fields(type=Type(weights.type.dtype, weights.shape[-2:], moved))


@rewrite(op.BatchMatMul, inexact=True)
def replace_batch_matmul_with_fc(n: op.BatchMatMul) -> Node | None:
    """Turn a float BatchMatMul by one constant matrix into a FullyConnected."""
    stored, rank = stored_constant(n.y), n.x.type.rank
    if not stored or n.adj_x or not rank or rank < len(stored.shape) or not all(stored.shape):
        return None
    if {n.x.type.dtype, n.y.type.dtype} != {DType.FLOAT32} or math.prod(stored.shape[:-2]) != 1:
        return None
    if stored.type.quantization and stored.type.quantization.details:
        return None
    if not n.adj_y and not can_copy(n.y):
        return None
    weights = _matrix(n.y) if n.adj_y else permuted_constant(_matrix(n.y), (1, 0))
    return op.FullyConnected(n.x, weights, keep_num_dims=rank != 2)


def _reads_rows(n: op.FullyConnected) -> bool:
    """Whether the kernel treats each row alone, so that their grouping does not matter."""
    return not n.weights_format and n.weights.type.static_shape is not None


@rewrite(op.FullyConnected, op.Reshape, op.Squeeze, op.ExpandDims)
def fuse_reshape_with_fully_connected(n: op.FullyConnected | op.View) -> Node | None:
    """Let a FullyConnected flatten its operand, or keep its leading axes, without a Reshape."""
    layer = n if isinstance(n, op.FullyConnected) else n.x
    if not isinstance(layer, op.FullyConnected) or not _reads_rows(layer):
        return None
    shape = n.type.shape
    if not shape or (layer is not n and not read_once(layer)):
        return None
    units, depth = layer.weights.type.static_shape or ()
    sources = [layer.x.x] if isinstance(layer.x, op.View) else []
    for x in sources + [layer.x] * (layer is not n):
        if shape[-1] != units or x.type.shape is None or not 0 < len(x.type.shape) <= 4:
            continue
        if x.type.shape == (*shape[:-1], depth) and shape.count(None) <= 1:
            return layer.with_fields(x=x, keep_num_dims=len(shape) != 2)
        # GPU delegates want the batch to stay the batch; XNNPACK rounds floats by the last axis.
        flattens = x.type.shape[0] == shape[0] and dim.mul(*x.type.shape[1:]) == depth
        rounds = x.type.dtype.is_float != layer.weights.type.dtype.is_float
        if len(shape) == 2 and flattens and not rounds:
            return layer.with_fields(x=x, keep_num_dims=False)
    return None


@rewrite(op.FullyConnected, inexact=True)
def replace_non_const_fc_with_batch_matmul(n: op.FullyConnected) -> Node | None:
    """Turn a float FullyConnected whose weights are computed into a BatchMatMul."""
    weights, adjoint = n.weights, True
    if isinstance(weights, op.Transpose) and permutation(weights) == (1, 0):
        weights, adjoint = weights.x, False
    if is_weight(weights) or n.weights_format:
        return None
    if {n.x.type.dtype, weights.type.dtype} != {DType.FLOAT32}:
        return None
    match n.x.type.shape, n.weights.type.shape:
        case [_, *_, last], [_, depth] if n.keep_num_dims or (n.x.type.rank == 2 and last == depth):
            x = n.x
        case _, [_, int(depth)] if not n.keep_num_dims:
            x = op.Reshape(n.x, i32([-1, depth]))
        case _:
            return None
    result: Node = op.BatchMatMul(x, weights, adj_y=adjoint)
    if n.bias and not (isinstance(n.bias, Const) and n.bias.uniform == 0):
        if n.bias.type.rank != 1:
            return None
        result = op.Add(result, n.bias)
    return with_activation_of(n, result)
