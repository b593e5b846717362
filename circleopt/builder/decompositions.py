"""Operators spelled out in simpler ones."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.builder.erf import erf
from circleopt.nodes import Act, Const, Node, i32
from circleopt.types import DType


def expanded(n: Node) -> Node | None:
    """A Circle-only or internal operator in terms of TFLite's, where there are such terms."""
    if n.type.dtype is not DType.FLOAT32 or any(
        x and x.type.dtype is not DType.FLOAT32 for x in n.operands
    ):
        return None
    match n:
        case op.Erf(x):
            return erf(x)
        case op.InstanceNorm(x, gamma, beta) if x.type.rank in (3, 4):
            return _instance_norm(n, x, gamma, beta)
        case op.RmsNorm(x, gamma):
            mean_square = op.Mean(op.Mul(x, x), i32([-1]), keep_dims=True)
            return _scaled(op.Mul(x, op.Rsqrt(op.Add(mean_square, Const(n.epsilon)))), gamma)
        case op.RoPE(x, sin, cos, mode=op.RoPEMode.GPT_NEOX):
            low, high = op.Split(i32(-1), x, num_splits=2).results
            turned = op.Concatenation([op.Neg(high), low], axis=-1)
            return op.Add(op.Mul(x, cos), op.Mul(turned, sin))
        case op.RoPE(x, sin, cos) if x.type.shape and isinstance(depth := x.type.shape[-1], int):
            partners = op.Gather(x, i32(i ^ 1 for i in range(depth)), axis=len(x.type.shape) - 1)
            signs = Const(np.resize(np.array([-1, 1], np.float32), depth))
            return op.Add(op.Mul(x, cos), op.Mul(op.Mul(partners, signs), sin))
    return None


def _scaled(x: Node, gamma: Node) -> Node:
    """A gamma is all ones once it has gone into the weights after the norm."""
    ones = isinstance(gamma, Const) and len(gamma.shape) <= 1 and gamma.uniform == 1
    return x if ones else op.Mul(x, gamma)


def _instance_norm(n: op.InstanceNorm, x: Node, gamma: Node, beta: Node) -> Node | None:
    if x.type.rank == 3:  # ONE's kernel takes [N, C, L] here
        gamma, beta = (op.Reshape(vector, i32([-1, 1])) for vector in (gamma, beta))
    space = i32([1, 2] if x.type.rank == 4 else [2])
    centred = op.Sub(x, op.Mean(x, space, keep_dims=True))
    variance = op.Mean(op.Mul(centred, centred), space, keep_dims=True)
    scale = _scaled(op.Rsqrt(op.Add(variance, Const(n.epsilon))), gamma)
    result = op.Add(op.Mul(centred, scale), beta)
    match n.fused_activation_function:
        case Act.NONE:
            return result
        case Act.TANH:
            return op.Tanh(result)
        case Act.SIGN_BIT:
            return None
    return result.with_fields(fused_activation_function=n.fused_activation_function)
