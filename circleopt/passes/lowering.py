"""What a graph needs before a file can hold it."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Act, Const, Node, Output, i32
from circleopt.passes.build import reshape
from circleopt.shape_infer import typed
from circleopt.types import DType, Quantization, Type

ACTIVATIONS: dict[Act, type[op.Unary]] = {
    Act.RELU: op.Relu, Act.RELU6: op.Relu6, Act.RELU_N1_TO_1: op.ReluN1To1, Act.TANH: op.Tanh,
}  # fmt: skip


def expanded(n: Node) -> Node | None:
    """A Circle-only operator in terms of TFLite's, where there are such terms."""
    if n.type.dtype is not DType.FLOAT32 or any(
        x and x.type.dtype is not DType.FLOAT32 for x in n.operands
    ):
        return None
    match n:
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


def with_zero_bias(n: Node) -> Node | None:
    """A convolution that was built without a bias, with one: several runtimes crash otherwise."""
    if not isinstance(n, op.Conv2D | op.DepthwiseConv2D) or n.bias or "version" in n.extras:
        return None
    channels = n.type.shape and n.type.shape[-1]
    if not isinstance(channels, int):
        return None
    bias = Type(n.x.type.dtype)
    if (x := n.x.type.quantization) and (filter := n.filter.type.quantization):
        dtype = DType.INT64 if n.x.type.dtype is DType.INT16 else DType.INT32
        bias = Type(dtype, None, Quantization([x.scales[0] * scale for scale in filter.scales]))
    return n.with_fields(bias=Const(np.zeros(channels), type=bias), type=n.type)


def crowded_outputs(graph: Graph) -> list[Output]:
    """The outputs whose value already goes by another public name; a tensor has only one."""
    names: dict[Node, str] = {node: node.name for node in graph.inputs}
    return [n for n in graph.outputs if n.name and names.setdefault(n.x, n.name) != n.name]


def separate_outputs(graph: Graph) -> None:
    copies: dict[tuple[Node, str], Node] = {}
    for output in crowded_outputs(graph):
        x = output.x
        if (x, output.name) not in copies:
            copy = copies[x, output.name] = typed(_copy(x, graph))
            graph.add(copy, position=output.position, stem=output.name)
        graph.set_operand(output, 0, copies[x, output.name])


def _copy(x: Node, graph: Graph) -> Node:
    """Another tensor with the value of `x`, that repeats nothing which a second run could merge."""
    if isinstance(x, Const):
        return x.with_fields(name=f"{x.name}'")
    if isinstance(x, op.Reshape):
        return op.Reshape(x.x, x.shape, new_shape=x.new_shape, type=x.type)
    view = reshape(x, x.type.shape)
    target = typed(view.shape if isinstance(view, op.Reshape) and view.shape else op.Shape(x))
    there = (node for node in graph.nodes if _gives(node) == _gives(target))
    return op.Reshape(x, next(there, target))


def _gives(node: Node) -> tuple[object, ...]:
    return type(node), node.type, node.operands, node.ints if isinstance(node, Const) else None
