"""Activations. Those that are missing here, such as Mish, expand through their ONNX functions."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import numpy as np

from circleopt import nodes as op
from circleopt.formats.onnx import build as b
from circleopt.formats.onnx.build import F32, add, div, make, mul, number, select
from circleopt.formats.onnx.moves import rank, reshape
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node

_erf_arguments: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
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
    """Through Relu6, which fuses into the operator before."""
    return mul(make(op.Relu6(add(mul(n.x, 6 * n["alpha"]), 6 * n["beta"]))), 1 / 6)


@lowers("Softplus")
def softplus(n: Call) -> Node:
    return add(make(op.Relu(n.x)), b.log(add(b.exp(b.neg(b.absolute(n.x))), 1)))


@lowers("Gelu")
def gelu(n: Call) -> Node:
    return make(op.Gelu(n.x, approximate=n.choice("approximate", "none", "tanh") == "tanh"))


@lowers("Erf")
def erf(n: Call) -> Node:
    """The only kernel with an erf in it is GELU's; near zero, where that cancels, a series."""
    x = b.cast(n.x, F32)
    scaled = mul(b.clip(x, -6, 6), math.sqrt(2))
    far = div(add(make(op.Gelu(scaled)), make(op.Gelu(b.neg(scaled)))), scaled)
    square = mul(x, x)
    series = b.polynomial(square, -1 / 42, 1 / 10, -1 / 3, 1)
    result = select(b.less(square, 0.04), mul(mul(x, 2 / math.sqrt(math.pi)), series), far)
    _erf_arguments[result] = x
    return b.cast(result, n.x.type.dtype)


def gelu_in(left: Node, right: Node) -> Node | None:
    """The product as a Gelu, if it completes x * (1 + erf(x / √2)) / 2, as before opset 20."""
    (x, factor), (gate, gate_factor) = _scaled(left), _scaled(right)
    if isinstance(x, op.Gelu) and right.type.rank == 0 and number(right) == 1 / factor:
        return x
    if not isinstance(gate, op.Add):
        return None
    error, one = (gate.x, gate.y) if gate.x in _erf_arguments else (gate.y, gate.x)
    if error not in _erf_arguments or number(one) != 1 or one.type.rank:
        return None
    argument, scale = _scaled(_erf_arguments[error])
    if not math.isclose(scale, math.sqrt(0.5), rel_tol=1e-6) or argument not in (x, left):
        return None
    return mul(make(op.Gelu(argument)), 2 * gate_factor * (1 if argument is left else factor))


def _scaled(x: Node) -> tuple[Node, float]:
    """`x` as another value times a number."""
    if isinstance(x, op.Mul | op.Div):
        if x.y.type.rank == 0 and (factor := number(x.y)):
            return x.x, factor if isinstance(x, op.Mul) else 1 / factor
        if isinstance(x, op.Mul) and x.x.type.rank == 0 and (factor := number(x.x)):
            return x.y, factor
    return x, 1
