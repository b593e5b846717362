"""Normalizations, and Softmax with its kin."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, make, mul, sub
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.pools import window_sums
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.windows import Window
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Const, Node, i32


def standardized(x: Node, axes: Sequence[int], epsilon: float) -> list[Node]:
    """The result, the mean, and the inverse of the standard deviation."""
    mean = reduced(op.Mean, x, axes)
    centred = sub(x, mean)
    inverse = b.rsqrt(add(reduced(op.Mean, mul(centred, centred), axes), epsilon))
    return [mul(centred, inverse), mean, inverse]


def _per_channel(x: Node, scale: Node, shift: Node) -> Node:
    return add(mul(x, m.along(scale, 1, m.rank(x))), m.along(shift, 1, m.rank(x)))


@lowers("BatchNormalization")
def batch_norm(n: Call) -> Node:
    if n["training_mode"] or any(n.wanted[1:]):
        raise ModelError("it is in training mode; export the model for inference")
    n.choice("spatial", None, 1)
    x, scale, shift, mean, variance = n.inputs
    factor = b.div(scale, b.sqrt(add(variance, n["epsilon"])))
    shift = sub(shift, mul(mean, factor))
    return _per_channel(x, factor, shift) if m.rank(x) > 1 else add(mul(x, factor), shift)


@lowers("InstanceNormalization")
def instance_norm(n: Call) -> Node:
    x, scale, shift = n.inputs
    if m.rank(x) == 4 and isinstance(scale, Const) and isinstance(shift, Const):
        result = op.InstanceNorm(m.channels_last(x), scale, shift, epsilon=n["epsilon"])
        return m.channels_first(make(result))
    return _per_channel(standardized(x, range(2, m.rank(x)), n["epsilon"])[0], scale, shift)


@lowers("GroupNormalization")
def group_norm(n: Call) -> Node:
    x, scale, shift = n.inputs
    batch, channels, *space = sizes = m.sizes_of(x)
    groups = n["num_groups"]
    grouped = m.reshape(x, [batch, groups, m.static(m.known(channels)) // groups, m.product(space)])
    result = standardized(grouped, [2, 3], n["epsilon"])[0]
    if n.version < 21:  # a scale for each group
        return m.reshape(_per_channel(result, scale, shift), sizes)
    return _per_channel(m.reshape(result, sizes), scale, shift)


@lowers("LayerNormalization")
def layer_norm(n: Call) -> list[Node]:
    result, *statistics = standardized(n.x, range(n.axis(), m.rank(n.x)), n["epsilon"])
    result, shift = mul(result, n.y), n.operand("B")
    return [add(result, shift) if shift else result, *statistics]


@lowers("RMSNormalization")
def rms_norm(n: Call) -> Node:
    return mul(root_mean_normalized(n.x, range(n.axis(), m.rank(n.x)), n["epsilon"]), n.y)


def root_mean_normalized(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    return mul(x, b.rsqrt(add(reduced(op.Mean, mul(x, x), axes), epsilon)))


@lowers("LpNormalization")
def lp_norm(n: Call) -> Node:
    if n.choice("p", 1, 2) == 1:
        norm = reduced(op.Sum, b.absolute(n.x), [n.axis()])
    else:
        norm = b.sqrt(reduced(op.Sum, mul(n.x, n.x), [n.axis()]))
    return b.div(n.x, b.select(b.equal(norm, 0), 1, norm))


@lowers("LRN")
def local_response_norm(n: Call) -> Node:
    x, size = n.x, n["size"]
    if size < 1:
        raise ModelError(f"its size cannot be {size}")
    alpha = n["alpha"] / size
    if m.rank(x) == 4 and size % 2:
        options = {"radius": size // 2, "bias": n["bias"], "alpha": alpha, "beta": n["beta"]}
        return m.channels_first(make(op.LocalResponseNormalization(m.channels_last(x), **options)))
    squares = m.pad(mul(x, x), {1: ((size - 1) // 2, size // 2)})
    total = window_sums(squares, [Window(size)], add)
    return b.div(x, b.binary(op.Pow)(add(mul(total, alpha), n["bias"]), n["beta"]))


def _hardmax(x: Node) -> Node:
    first = make(op.ArgMax(x, i32(m.rank(x) - 1), output_type=I32))
    return b.cast(b.equal(m.unsqueeze(first, [-1]), m.iota(m.sizes_of(x)[-1])), F32)


@lowers("Softmax", "LogSoftmax", "Hardmax")
def softmax(n: Call) -> Node:
    def rowwise(x: Node) -> Node:
        if n.op_type == "Hardmax":
            return _hardmax(x)
        return make(op.Softmax(x) if n.op_type == "Softmax" else op.LogSoftmax(x))

    axis = n.axis()
    if n.version < 13 and axis < m.rank(n.x) - 1:  # then over all the axes from `axis` on
        return m.reshape(rowwise(m.flatten(n.x, axis)), m.sizes_of(n.x))
    return m.move_axis(rowwise(m.move_axis(n.x, axis, -1)), -1, axis)
