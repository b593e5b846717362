"""Activations. Those that are missing here, such as Mish, expand through their ONNX functions."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, add, make, mul, number, select
from circleopt.formats.onnx.moves import rank, reshape
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node

_LARGEST = float(np.finfo(np.float32).max)
_CLAMPS = {(0, None): op.Relu, (0, 6): op.Relu6, (-1, 1): op.ReluN1To1}
_NATIVE = {"HardSwish": op.HardSwish, "Sigmoid": op.Logistic, "Tanh": op.Tanh}


@lowers(*_NATIVE)
def native(n: Call) -> Node:
    return make(_NATIVE[n.op_type](n.x))


@lowers("Relu")
def relu(n: Call) -> Node:
    return make(op.Relu(n.x)) if n.x.type.dtype is F32 else b.maximum(n.x, 0)


@lowers("Clip")
def clip(n: Call) -> Node:
    def bound(name: str, side: int) -> Node | None:
        given = n.operand(name)
        if given is None or (number(given) or 0) * side >= _LARGEST:
            return None
        return reshape(b.cast(given, n.x.type.dtype), [])

    x, low, high = n.x, bound("min", -1), bound("max", 1)
    fixed = high is None or number(high) is not None
    if x.type.dtype is F32 and fixed and (clamp := _CLAMPS.get((number(low), number(high)))):
        return make(clamp(x))
    x = x if low is None else b.maximum(x, low)
    return x if high is None else b.minimum(x, high)


@lowers("LeakyRelu")
def leaky_relu(n: Call) -> Node:
    return make(op.LeakyRelu(n.x, alpha=n["alpha"]))


@lowers("PRelu")
def prelu(n: Call) -> Node:
    if n.x.type.dtype is F32 and 0 < rank(n.x) <= 4:
        return make(op.PRelu(n.x, n.y))
    return select(b.less(n.x, 0), mul(n.x, n.y), n.x)


@lowers("Elu", "Selu")
def elu(n: Call) -> Node:
    result = make(op.Elu(n.x))
    if n["alpha"] != 1:
        result = make(op.LeakyRelu(result, alpha=n["alpha"]))
    return result if n["gamma"] is None else mul(result, n["gamma"])


@lowers("HardSigmoid")
def hard_sigmoid(n: Call) -> Node:
    return clipped_line(n.x, n["alpha"], n["beta"])


def clipped_line(x: Node, slope: float, offset: float) -> Node:
    """slope * x + offset, within 0 and 1. It uses Relu6, which fuses into the operator before."""
    return mul(make(op.Relu6(add(mul(x, 6 * slope), 6 * offset))), 1 / 6)


@lowers("Softplus")
def softplus(n: Call) -> Node:
    return add(make(op.Relu(n.x)), b.log(add(b.exp(b.neg(b.absolute(n.x))), 1)))


@lowers("Gelu")
def gelu(n: Call) -> Node:
    return make(op.Gelu(n.x, approximate=n.choice("approximate", "none", "tanh") == "tanh"))
