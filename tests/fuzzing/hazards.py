"""Small graphs on which other optimizers have gone wrong. Each trap yields its cases."""

from typing import NamedTuple

import numpy as np

from circleopt import Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.nodes.base import unattached
from tests.support import tensor, weights

TRAPS = {}
RELU = {"fused_activation_function": Act.RELU}


class Case(NamedTuple):
    module: Module
    given: list | None
    gives: list | None


def trap(function):
    TRAPS[function.__name__] = function
    return function


def case(*outputs, given=None, gives=None, keep=()):
    """`given` and `gives` are the values of the one input and of the last output, flat."""
    inputs = [node for node in unattached([*keep, *outputs]) if isinstance(node, op.Input)]
    ports = [op.Output(x, name=f"out{index}") for index, x in enumerate(outputs)]
    return Case(Module(Graph(inputs, ports, keep=keep), format="tflite"), given, gives)


def f32(values, *shape):
    return Const(np.array(values, np.float32).reshape(shape or np.shape(values)))


def t(x, *perm):
    return op.Transpose(x, i32(perm))


def view(x, *shape):
    return op.Reshape(x, i32(shape))


def conv(x, filter=None, bias=None, **options):
    filter = filter or weights(3, 3, 3, 3)
    return op.Conv2D(x, filter, bias or weights(filter.shape[0]), **options)


def int8(scale, zero_point=0):
    return Type("i8", None, Quantization(scale, zero_point))


def image(name="x"):
    return tensor(1, 4, 5, 3, name=name)


def along_width(x, before, after):
    return op.Pad(x, i32([[0, 0], [0, 0], [before, after], [0, 0]]))


@trap
def shared_constant():
    filter, bias = weights(3, 3, 3, 3), weights(3)
    yield case(op.Mul(conv(image(), filter, bias), f32(2)), conv(image("y"), filter, bias))
    filter = weights(3, 3, 3, 3)
    twin = Const(filter.data, type=filter.type)  # only the buffer is shared
    yield case(op.Mul(conv(image(), filter), weights(3, seed=1)), conv(image("y"), twin))
    x, y = tensor(2, 3, 4), tensor(3, 4, 2, name="y")
    axes, perm, rows = i32([1]), i32([2, 0, 1]), i32([[0, 1], [2, 0], [0, 0]])
    moved = op.Mean(op.Pad(op.Transpose(x, perm), rows), axes, keep_dims=True)
    yield case(t(moved, 1, 2, 0), op.Mean(op.Pad(y, rows), axes), op.Transpose(y, perm))


@trap
def second_consumer():
    c = conv(image())
    yield case(op.Relu(c), op.Neg(c))
    c = conv(image())
    yield case(op.Add(op.Mul(c, weights(3)), c))
    scaled = op.Mul(conv(image()), weights(3))
    yield case(op.Mul(scaled, scaled))
    moved = t(tensor(2, 3, 4), 2, 0, 1)
    yield case(op.Mul(moved, moved))


@trap
def intermediate_is_an_output():
    c = conv(image())
    yield case(c, op.Relu(c))
    moved = t(tensor(2, 3, 4), 2, 0, 1)
    yield case(moved, t(op.Tanh(moved), 1, 2, 0))


@trap
def no_op_at_the_boundary():
    yield case(t(t(tensor(2, 3), 1, 0), 1, 0))
    x = tensor(2, 3)
    yield case(op.Tanh(x), op.Tanh(x))
    x = tensor(None, None)
    yield case(op.Add(x, f32(0)), op.Mul(x, f32(1)))


@trap
def perm_or_inverse():
    yield case(t(t(tensor(2, 3, 4), 1, 2, 0), 1, 2, 0))
    yield case(t(op.Relu(t(tensor(3, 3, 3), 1, 2, 0)), 0, 2, 1))


@trap
def equal_shape_in_another_order():
    yield case(view(t(tensor(2, 3), 1, 0), 2, 3), given=range(6), gives=[0, 3, 1, 4, 2, 5])
    columns = op.Unpack(tensor(2, 2), num=2, axis=1).results
    yield case(op.Concatenation(columns), given=[1, 2, 3, 4], gives=[1, 3, 2, 4])
    yield case(op.Pack(op.Unpack(tensor(2, 2), num=2, axis=1).results))
    x = tensor(1, 4, 4, 4)
    yield case(op.Add(t(conv(t(x, 0, 2, 3, 1), weights(4, 3, 3, 4)), 0, 3, 1, 2), x))


@trap
def identity_perm():
    yield case(op.BatchMatMul(t(tensor(3, 3), 0, 1), t(tensor(3, 3, name="y"), 0, 1)))
    yield case(op.BatchMatMul(t(tensor(3, 3, 3), 1, 0, 2), tensor(3, 3, 3, name="y")))


@trap
def axis_operands_follow():
    for operator in (
        lambda x: op.Pad(x, i32([[0, 1], [2, 0], [0, 3]])),
        lambda x: op.Slice(x, i32([1, 0, 2]), i32([2, -1, 1])),
        lambda x: op.StridedSlice(x, *map(i32, [(1, 1, 0), (3, 1, 3), (1, 1, 2)]), end_mask=2),
        lambda x: op.Split(i32(-1), x, num_splits=2).results[1],
        lambda x: op.Concatenation([x, op.Tanh(x)], axis=-2),
        lambda x: op.Tile(x, i32([1, 2, 3])),
    ):
        yield case(t(operator(t(tensor(4, 4, 4), 1, 2, 0)), 2, 0, 1))


@trap
def dropped_axes():
    yield case(op.Mean(t(tensor(2, 3, 4, 5), 0, 3, 1, 2), i32([2])))
    yield case(op.Mean(t(tensor(3, 3, 3, 3), 0, 3, 1, 2), i32([2])))
    yield case(op.ArgMax(t(tensor(3, 3, 3), 2, 0, 1), i32(1)))


@trap
def implicit_axis():
    for operator in (op.Softmax, op.L2Normalization):
        yield case(t(operator(t(tensor(3, 3), 1, 0)), 1, 0))
    x = tensor(2, 1)
    total = op.Sum(op.Square(x), i32([0, 1]), keep_dims=True)
    scaled = op.Mul(x, op.Rsqrt(op.Maximum(total, f32(1e-12))))
    yield case(scaled, given=[3, 4], gives=[0.6, 0.8])


@trap
def broadcast_grows_the_result():
    yield case(op.Tanh(op.Add(tensor(3), f32([0] * 6, 2, 3))))
    yield case(op.Add(op.FullyConnected(tensor(3, 4), weights(2, 4)), weights(1, 1, 2)))
    yield case(op.FullyConnected(op.Mul(tensor(4, 1), weights(8)), weights(2, 8)))


@trap
def right_length_on_the_wrong_axis():
    yield case(op.Add(op.FullyConnected(tensor(3, 3), weights(3, 3)), weights(3, 1)))
    nchw = t(conv(tensor(1, 4, 4, 4), weights(4, 1, 1, 4)), 0, 3, 1, 2)
    yield case(t(op.Mul(nchw, weights(4, seed=1)), 0, 2, 3, 1))


@trap
def unknown_is_not_one():
    yield case(t(tensor(None, None, 8), 1, 0, 2))
    yield case(op.Shape(tensor(None, None, 8)))
    x, y = tensor(None, 4), tensor(None, 4, name="y")
    yield case(op.Sub(op.Shape(x), op.Shape(y)))
    x = tensor(None, None)
    yield case(op.Tanh(op.Reshape(x, op.Shape(t(x, 1, 0)))))


@trap
def special_extents():
    yield case(view(view(tensor(2, 3, 4), 4, 3, 2), 4, 6, -1))
    yield case(op.Neg(view(op.Mul(view(tensor(), 1, 1), f32([2])))))
    yield case(op.Relu(t(tensor(5), 0)))
    x = tensor(2, 3)
    empty = op.Slice(x, i32([0, 0]), i32([0, 3]))
    yield case(op.Concatenation([empty, x]), t(op.Relu(t(empty, 1, 0)), 1, 0))


@trap
def slices():
    def sliced(x, begin, end, strides, **masks):
        return op.StridedSlice(x, i32(begin), i32(end), i32(strides), **masks)

    whole = {"begin_mask": 1, "end_mask": 1}
    yield case(sliced(tensor(3), [0], [0], [-1], **whole), given=[1, 2, 3], gives=[3, 2, 1])
    evens = sliced(tensor(8), [0], [0], [2], **whole)
    yield case(sliced(evens, [1], [3], [1]), given=range(8), gives=[2, 4])
    for mask in ("ellipsis_mask", "shrink_axis_mask", "new_axis_mask"):
        moved = t(tensor(3, 3, 3), 2, 0, 1)
        yield case(op.Tanh(sliced(moved, [0, 1], [1, 3], [1, 1], **{mask: 1})))


@trap
def activation_already_fused():
    def clamped():
        return op.FullyConnected(tensor(1, 2), f32([[1, 1]]), **RELU)

    yield case(op.Add(clamped(), f32([1])), given=[-1, -1], gives=[1])
    yield case(op.Mul(clamped(), f32([-1])), given=[-1, -1], gives=[0])
    yield case(op.Neg(op.Add(tensor(2), f32(0), **RELU)), given=[-1, 2], gives=[0, -2])


@trap
def bias_scales_too():
    dense = op.FullyConnected(tensor(1, 1), f32([[3]]), f32([1]))
    yield case(op.Mul(dense, f32([2])), given=[1], gives=[8])
    for layer, filter in ((op.Conv2D, (3, 3, 3, 3)), (op.DepthwiseConv2D, (1, 3, 3, 3))):
        yield case(op.Mul(layer(image(), weights(*filter), weights(3)), weights(3, seed=1)))


@trap
def operand_side():
    yield case(op.Tanh(op.Sub(f32(0), tensor(3))))
    yield case(op.Neg(op.Div(f32(1), tensor(2))), given=[2, 4], gives=[-0.5, -0.25])
    yield case(op.Sub(weights(3, seed=1), conv(image())))
    yield case(op.Div(weights(3, seed=1), op.Add(conv(image(), **RELU), f32(1))))


@trap
def side_conditions():
    x = tensor(2)
    yield case(op.Maximum(x, op.Mul(x, f32(2))), given=[-1, 1], gives=[-1, 2])
    yield case(op.Relu(op.LeakyRelu(tensor(2), alpha=-1.0)), given=[-1, 1], gives=[1, 1])


@trap
def pad_into_pool():
    window = {"filter_height": 1, "filter_width": 3, "padding": Padding.VALID}
    for pool, gives in ((op.MaxPool2D, [0, 0]), (op.AveragePool2D, [-3, -3])):
        padded = along_width(tensor(1, 1, 2, 1), 1, 1)
        yield case(pool(padded, **window), given=[-3, -6], gives=gives)


@trap
def pad_into_conv():
    def summing(x, **options):
        return conv(x, f32([1, 1, 1], 1, 1, 3, 1), f32([0]), **options)

    padded = along_width(tensor(1, 1, 4, 1), 1, 1)
    yield case(summing(padded, stride_w=2, padding=Padding.VALID), given=[1, 2, 3, 4], gives=[3, 9])
    yield case(summing(op.Add(tensor(1, 1, 3, 1), f32([1]))), given=[0, 0, 0], gives=[2, 3, 2])
    yield case(summing(along_width(tensor(1, 1, None, 1), 0, 1), stride_w=2, padding=Padding.VALID))


@trap
def absent_or_run_time_operands():
    yield case(op.Add(op.FullyConnected(tensor(2, 3), weights(4, 3)), weights(4)))
    yield case(op.Maximum(conv(image()), f32(0.5)))
    fed = op.Conv2D(image(), tensor(3, 1, 1, 3, name="filter"), tensor(3, name="bias"))
    yield case(op.Add(op.Mul(fed, weights(3)), weights(3, seed=1)))
    perm = tensor(3, dtype="i32", name="perm")
    yield case(t(op.Relu(op.Transpose(tensor(2, 2, 2), perm)), 1, 2, 0))
    double = op.Cast(t(tensor(2, 3), 1, 0), type=Type("f64"))
    yield case(op.Sign(double), op.Cast(double, type=Type("f32")))


@trap
def lossy_round_trips():
    truncated = op.Cast(op.Cast(tensor(2), type=Type("i32")), type=Type("bool"))
    yield case(truncated, given=[0.5, 2], gives=[False, True])
    yield case(
        op.Dequantize(op.Quantize(tensor(2), type=int8(0.5))), given=[0.3, 100], gives=[0.5, 63.5]
    )
    coarse = op.Quantize(tensor(8, dtype="i8", scale=0.1), type=int8(0.7))
    yield case(op.Quantize(coarse, type=int8(0.1)))


@trap
def fold_as_the_kernel_computes():
    for operator, gives in ((op.Div, [-3]), (op.FloorDiv, [-4])):
        quotient = operator(i32([-7]), i32([2]))
        yield case(op.Add(tensor(1, dtype="i32"), quotient), given=[0], gives=gives)
    odd = op.Add(Const(np.array([2**53])), Const(np.array([1])))
    yield case(op.Add(tensor(1, dtype="i64"), odd), given=[0], gives=[2**53 + 1])


@trap
def small_is_not_zero():
    logarithm = op.Log(op.Add(op.Sub(f32(1), tensor(1)), f32(1e-9)))
    yield case(logarithm, given=[1], gives=[np.log(1e-9)])


@trap
def quantization_travels():
    yield case(t(tensor(1, 6, 1, dtype="i8", scale=0.5, zero_point=3), 1, 2, 0))
    type = Type("i8", None, Quantization([0.1, 0.2, 0.4], axis=1))
    stored = op.Dequantize(Const(np.arange(27).reshape(3, 3, 3), type=type))
    yield case(op.Add(tensor(3, 3, 3), t(stored, 1, 2, 0)))


@trap
def operators_that_rescale():
    x = op.Relu(tensor(1, dtype="i8", scale=0.1))
    yield case(op.Relu(x, type=int8(0.2)), given=[10], gives=[5])
    moved = t(tensor(1, 2, dtype="i8", scale=0.1, zero_point=-5), 1, 0)
    padded = op.Pad(op.Pad(moved, i32([[1, 0], [0, 0]])), i32([[0, 1], [0, 0]]))
    yield case(padded, given=[1, 2], gives=[-5, 1, 2, -5])


@trap
def equal_bytes_in_different_tensors():
    x = tensor(2, 2)
    yield case(op.Add(x, f32([1, 2], 1, 2)), op.Add(x, f32([1, 2], 2, 1)))
    x = tensor(2)
    yield case(*(op.Add(x, op.Dequantize(Const([1, 2], type=int8(scale)))) for scale in (1, 2)))
    x = tensor(4)
    yield case(*(op.Dequantize(op.Quantize(x, type=int8(scale))) for scale in (0.1, 0.5)))
    x = tensor(4)
    yield case(op.Add(op.LeakyRelu(x, alpha=0.1), op.LeakyRelu(x, alpha=0.5)))
    x, n = tensor(1), tensor(1, dtype="i32", name="n")
    yield case(op.Maximum(x, f32([0])), op.Maximum(n, i32([0])))


@trap
def legal_in_the_schema_only():
    yield case(op.Tanh(op.Add(tensor(1), f32([1]))), given=[2], gives=[np.tanh(3)])
    yield case(op.Relu(op.Concatenation([tensor(2), tensor(3, name="y")])))
    yield case(op.Maximum(op.Add(tensor(4, dtype="i32"), i32([-3])), i32(0)))
    ignored = op.Add(tensor(1), f32([0]), fused_activation_function=Act.TANH)
    yield case(op.Neg(ignored), given=[3], gives=[-3])


@trap
def state():
    x, handle = tensor(2), op.VarHandle(container="", shared_name="v")
    before, after = (op.ReadVariable(handle, type=x.type) for _ in range(2))
    stores = op.AssignVariable(handle, x), op.AssignVariable(handle, op.Tanh(x))
    yield case(op.Sub(before, after), keep=[stores[0], before, stores[1], after])
    shape = i32([4])
    first, second = (op.RandomUniform(shape) for _ in range(2))
    yield case(op.Add(tensor(4), op.Sub(first, second)))
    memory = op.Variable(type=Type("f32", [1, 3]))
    cell = op.Rnn(tensor(1, 2), weights(3, 2), weights(3, 3), weights(3), memory)
    yield case(op.Mul(cell, f32(2)))


@trap
def control_flow():
    def branch(name, body):
        used, unused = tensor(2, 3, name="used"), tensor(2, name="unused")
        return Graph([used, unused], [body(t(t(used, 1, 0), 1, 0))], name=name)

    for flag in (tensor(1, dtype="bool", name="flag"), Const(np.array([False]))):
        branches = {"then_subgraph": branch("a", op.Tanh), "else_subgraph": branch("b", op.Neg)}
        yield case(*op.If(flag, [tensor(2, 3), tensor(2, name="y")], **branches).results)
    turn, value, seen = tensor(dtype="i32"), tensor(3, 3, name="v"), tensor(dtype="i32")
    body = Graph([turn, value], [op.Add(turn, i32(1)), t(op.Mul(value, f32(1)), 1, 0)], name="body")
    cond = Graph([seen, tensor(3, 3, name="v")], [op.Less(seen, i32(3))], name="cond")
    yield case(op.While([i32(0), tensor(3, 3)], cond_subgraph=cond, body_subgraph=body).results[1])


@trap
def stale_shapes():
    clamped = op.Relu(t(tensor(1, 2, 3, 4), 0, 3, 1, 2))
    yield case(view(clamped, 1, 2, 3, 4), op.Shape(clamped))


@trap
def rules_meet():
    yield case(op.Relu(t(tensor(2, 3, 4), 2, 0, 1)))
    scaled = op.Mul(op.Add(view(view(conv(image()), 20, 3), 1, 4, 5, 3), f32(0)), weights(3))
    yield case(op.Relu(op.Relu6(t(t(scaled, 0, 3, 1, 2), 0, 2, 3, 1))))


@trap
def growth():
    huge = op.Tile(f32([[2]]), i32([1024, 1024]))
    yield case(op.Sum(op.BatchMatMul(tensor(1, 1024), huge), i32([1])))
    for small in (weights(64, 64).array.astype(np.float16), 9 * weights(64, 64).array):
        stored = Const(small) if small.dtype == np.float16 else Const(small, type=int8(0.1))
        dense = op.FullyConnected(tensor(1, 64), t(op.Dequantize(stored), 1, 0))
        yield case(op.Mul(dense, weights(64)))
