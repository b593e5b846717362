import numpy as np
import pytest

import circleopt
from circleopt import CircleOptError, DType, Quantization, Target, Type
from circleopt import nodes as op
from circleopt.nodes import Const, MirrorPadMode, Padding, i32
from circleopt.targets.target import BUILT_IN, find_target, rejections
from tests.passes.legalize.test_partition import assert_partitions, outline
from tests.support import model, tensor, weights
from tests.targets.samples import DTYPES, samples

ETHOS_N = ["ethos-n", "ethos-n-uint8"]
CLUMSY = Target("clumsy", {op.Node: [lambda n: n.filter]})


def concatenation(shapes, axis, dtype="u8"):
    xs = [
        tensor(*shape, dtype=dtype, name=f"x{index}", scale=0.5, zero_point=1)
        for index, shape in enumerate(shapes)
    ]
    return model(xs, op.Concatenation(xs, axis=axis, name="cat"))


@pytest.mark.parametrize("target", ETHOS_N)
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(1, 4), (1, 6)], 1),
        ([(1, 16, 4)] * 2, 1),
        ([(1, 25, 4, 16)] * 3, 3),
        ([(1, 25, 4, 16), (1, 25, 5, 16), (1, 25, 6, 16)], 2),
    ],
)
def test_concatenation_on_ethos_n(shapes, axis, target):
    module = concatenation(shapes, axis)
    assert rejections(module, target) == []
    assert_partitions(module, target)
    assert outline(module.main) == [["Concatenation"]]


@pytest.mark.parametrize("target", ETHOS_N)
@pytest.mark.parametrize(
    ("shape", "axis", "reason"),
    [
        ((1, 4, 4, 4, 4), 1, "its rank is 5; the limit is 4"),
        ((1, 4, 4, 4), 3, "along axis 3, a part has 4 channels; each needs a multiple of 16"),
        ((1, 4, 4, 4), -1, "along axis 3, a part has 4 channels; each needs a multiple of 16"),
        ((2, 4, 4, 4), 2, "its batch size is 2; it must be 1"),
        ((1, 4, 4, 4), 0, "it works along axis 0, the batch axis; only axes 1 to 3 are supported"),
    ],
)
def test_concatenation_on_ethos_n_NEG(shape, axis, reason, target):
    [problem] = rejections(concatenation([shape] * 2, axis), target)
    assert problem[:5] == ((reason, *problem.reasons[1:]), 0, 0, "CONCATENATION", "cat")


def test_int8_on_older_ethos_n_toolchains_NEG():
    module = concatenation([(1, 4, 4, 4)] * 2, 2, "i8")
    assert rejections(module, "ethos-n") == []
    [problem] = rejections(module, "ethos-n-uint8")
    assert problem.reasons == ("it has int8 tensors; they must be uint8",)


def test_all_reasons_are_given():
    [problem] = rejections(concatenation([(2, 4, 4, 4)] * 2, 3, "i8"), "ethos-n-uint8")
    assert len(problem.reasons) == 3


def q(*shape, dtype="i8", scale=0.5):
    return tensor(*shape, dtype=dtype, scale=scale)


def stored(*shape, value=1, dtype="i8"):
    return Const(np.full(shape, value), type=Type(dtype, None, Quantization(0.5)))


def scaled(scale, zero_point=0):
    return Type("i8", None, Quantization(scale, zero_point))


def conv(kernel=3, stride=1, depth=2, value=1, **options):
    filter, bias = stored(2, kernel, kernel, depth, value=value), stored(2, dtype="i32")
    return op.Conv2D(q(1, 16, 16, depth), filter, bias, stride_h=stride, stride_w=stride, **options)


def pool(cls, size, window, stride, padding=Padding.VALID):
    options = {"filter_height": window, "filter_width": window, "padding": padding}
    return cls(q(1, size, size, 2), stride_h=stride, stride_w=stride, **options)


def pad(cls, x, axis, amount, **options):
    return cls(x, i32([0, amount * (i == axis)] for i in range(4)), **options)


def custom(code):
    node = op.Custom([tensor(2)], custom_code=code)
    op.Out(node, 0, type=Type("f32", [2]))
    return node


def twice(cls, x):
    return cls(x, x)


def stepping(axis):
    strides = i32(1 + (i == axis) for i in range(4))
    return op.StridedSlice(q(1, 4, 4, 4), i32([0] * 4), i32([1, 4, 4, 4]), strides)


# A way to build an operator, a value at the limit, one past it, and part of the reason.
LIMITS = {
    "ethos-n": [
        (conv, 9, 4, "kernel height is 4; it must be 1, 2, 3, 5, 7 or 9"),
        (lambda v: conv(stride=v), 2, 3, "stride is 3x3"),
        (lambda v: conv(v, stride=2), 7, 9, "with a 9x9 kernel, is 2x2; it must be 1x1"),
        (lambda v: conv(dilation_h_factor=v), 1, 2, "dilation is 2x1"),
        (lambda v: conv(type=scaled(v)), 2**-17, 2**-18, "is 65536; the limit is 65536"),
        (lambda v: op.DepthwiseConv2D(q(1, 4, 4, 2), stored(1, 3, 3, v)), 2, 4, "multiplier is 2"),
        (lambda v: op.FullyConnected(q(v, 4), stored(3, 4)), 1, 2, "input rows is 2"),
        (lambda v: pool(op.AveragePool2D, v, v, 1), 7, 6, "averages 6x6"),
        (lambda v: pool(op.MaxPool2D, v, 2, 2), 8, 9, "9x9; with a 2x2 window"),
        (lambda v: pool(op.MaxPool2D, v, 3, 2), 9, 8, "must be odd"),
        (lambda v: pool(op.MaxPool2D, v, 3, 2), 417, 419, "419; the limit is 417"),
        (lambda v: pool(op.MaxPool2D, 20, v, 1, Padding.SAME), 17, 18, "18; the limit is 17"),
        (lambda v: op.Mean(q(1, v, v, 2), i32([1, 2])), 8, 9, "9x9; it must be 7x7 or 8x8"),
        (lambda v: op.Add(q(1, 2, 2, 2), stored(1, 2, v, 2)), 2, 1, "they must be equal"),
        (lambda v: op.Mul(q(1, 2, 2, 2), stored(v, 2)), 1, 2, "one value per channel"),
        (lambda v: pad(op.Pad, q(1, 2, 2, 2), 1, v), 7, 8, "padding is 8; the limit is 7"),
        (lambda v: pad(op.Pad, q(1, 2, 2, 2), v, 1), 2, 3, "pads axis 3"),
        (lambda v: op.Quantize(q(1, 2), type=scaled(v)), 2**-8, 2**-9, "below 1/128"),
        (lambda v: op.LeakyRelu(q(1, 2), alpha=v), 0.5, 1.5, "alpha is 1.5"),
        (lambda v: op.Logistic(q(1, 2), type=scaled(1 / 256, v)), -128, 0, "zero point is 0"),
        (lambda v: op.ResizeBilinear(q(1, 4, 4, 2), i32([v, 8])), 7, 9, "9; it must be 8 or 7"),
        (lambda v: op.Split(i32(3), q(1, 2, 2, v), num_splits=2), 32, 16, "8 channels"),
        (lambda v: op.Transpose(q(1, 1, 2, 2), i32([v, 1 - v, 3, 2])), 0, 1, "moves axis 0"),
        (lambda v: op.Relu(q(1, v, 2)), 3, None, "axis 1 is dynamic"),
    ],
    "ethos-u55": [
        (lambda v: conv(stride=v), 3, 4, "stride is 4x4; above 3 it needs VALID"),
        (lambda v: conv(16, depth=257, value=v), 126, 127, "8355584; the limit is 8323072"),
        (lambda v: pool(op.AveragePool2D, 16, v, 1, Padding.SAME), 8, 9, "9; the limit is 8"),
        (lambda v: pool(op.MaxPool2D, 300, v, 1), 256, 257, "257; the limit is 256"),
        (lambda v: op.Mean(q(1, 8, v, 3), i32([3])), 1, 3, "reduces the last axis of 8x3x3"),
        (lambda v: op.ArgMax(q(1, v), i32(1), output_type=DType.INT32), 127, 128, "is 128"),
        (lambda v: twice(op.BatchMatMul, q(1, 4, 4, dtype=v)), "i8", "i16", "is int16"),
        (lambda v: op.ResizeBilinear(q(1, 2, 2, 2), i32([v, v])), 16, 6, "scale factor is 3"),
        (lambda v: op.Maximum(q(4), stored(4), type=scaled(v)), 0.5, 0.25, "they must match"),
        (lambda v: op.Relu(q(4, scale=v)), 0.5, None, "without a quantization scale"),
        (lambda v: op.Transpose(q(2, v, 256, 2), i32([3, 2, 1, 0])), 256, 257, "is 65792"),
        (lambda v: op.Add(q(*v), stored()), [1], [], "run-time tensor of rank 0"),
        (stepping, 2, 3, "stride along axis 3 is 2"),
    ],
    "ethos-u85": [
        (lambda v: op.Gather(q(4, 4), i32([1]), axis=v), 0, 1, "has to equal batch_dims"),
        (lambda v: op.ResizeBilinear(q(1, 2, 2, 2), i32([v, v])), 32, 6, "a whole power of two"),
        (lambda v: op.Relu(tensor(4, dtype="i16", scale=0.5, zero_point=v)), 0, 3, "point is 3"),
        (lambda v: op.Gelu(q(4, dtype=v)), "i8", "i16", "is int16; it must be int8 or uint8"),
    ],
    "litert-gpu": [
        (lambda v: op.Abs(tensor(*[2] * v)), 4, 5, "rank is 5; the limit is 4"),
        (lambda v: op.Exp(tensor(2, dtype=v)), "f32", "i32", "int32 tensors"),
        (lambda v: op.Add(tensor(v, 2, 2), weights(v, 2, 2)), 1, 2, "line up only at rank 4"),
        (lambda v: op.Softmax(tensor(2, 2), beta=v), 1.0, 2.0, "beta is 2.0; it must be 1"),
        (lambda v: op.Gather(tensor(4, 2), i32(v)), [1], [[1]], "rank is 2; it must be 1"),
        (lambda v: op.Cast(tensor(2), type=Type(v)), "i32", "i64", "int64 tensors"),
        (lambda v: op.FullyConnected(tensor(8 // v, v), weights(3, 8)), 8, 4, "last axis is 4"),
        (lambda v: twice(v, tensor(2)), op.Mul, op.Sub, "reads one tensor twice"),
        (lambda v: op.PRelu(tensor(1, 2, 2, 3), weights(v)), 3, 1, "slope has shape [1]"),
        (
            lambda v: pad(op.MirrorPad, tensor(1, 4, 4, 2), 1, 1, mode=v),
            *(MirrorPadMode.REFLECT, MirrorPadMode.SYMMETRIC, "SYMMETRIC; it must be REFLECT"),
        ),
        (lambda v: op.LeakyRelu(tensor(2), alpha=v), 0.5, 2.0, "alpha is 2; it must be from 0"),
        (lambda v: op.Pow(tensor(2), Const(v)), 3.0, 4.0, "exponent is a whole number"),
        (lambda v: op.ArgMax(tensor(2, v), i32(1), output_type=DType.INT32), 8, 6, "6 channels"),
    ],
    "one": [
        (lambda v: op.FullyConnected(tensor(8 // v, v), weights(3, 8)), 8, 4, "last axis is 4"),
        (lambda v: op.FullyConnected(tensor(v, 2, 4), weights(3, 8)), None, 1, "it must be 8"),
        (lambda v: v(tensor(2, dtype="bool"), i32([0])), op.ReduceAny, op.ReduceAll, "REDUCE_ALL"),
    ],
    "onert": [
        (lambda v: op.Mean(tensor(1, 2, 3, 4), i32(v)), [1, 2], [2, 3], "it needs keep_dims"),
        (lambda v: op.Slice(tensor(2, dtype=v), i32([0]), i32([1])), "f32", "i32", "int32 tensors"),
        (lambda v: op.FullyConnected(tensor(*v), weights(3, 8)), [1, 8], [8], "input rank is 1"),
        (lambda v: op.Maximum(tensor(v, 2, 2, 2, 2), weights(2)), 1, 2, "rank is 5"),
    ],
    "tflite-micro": [
        (lambda v: op.Concatenation([tensor(2)] * v), 10, 11, "inputs is 11; the limit is 10"),
        (lambda v: op.Transpose(tensor(*[2] * v), i32(range(v))), 5, 6, "6; the limit is 5"),
        (lambda v: op.Gather(tensor(4), Const(np.zeros(1, v))), "int32", "int64", "is int64"),
        (lambda v: op.FullyConnected(tensor(1, 2), stored(2, 2, dtype=v)), "f32", "i8", "is int8"),
        (custom, "SignalRfft", "Mine", "'Mine'"),
        (lambda v: op.Transpose(tensor(2, 3), i32([v, 0])), 1, -1, "no axis may be negative"),
        (lambda v: op.Reshape(tensor(2, dtype=v), i32([2, 1])), "i32", "string", "string tensors"),
        (lambda v: op.ReduceMax(q(4), i32([0]), type=scaled(v)), 0.5, 0.25, "they must match"),
        (lambda v: op.Concatenation([tensor(v)] * 2), 2, None, "its result is dynamic"),
    ],
}


def reasons(node, target):
    inputs = [n for n in op.base.unattached([node]) if isinstance(n, op.Input)]
    return [
        r for problem in rejections(model(inputs, node.results), target) for r in problem.reasons
    ]


@pytest.mark.parametrize(
    ("target", "build", "allowed", "refused", "words"),
    [pytest.param(t, *case, id=f"{t}: {case[3]}") for t in LIMITS for case in LIMITS[t]],
)
def test_limit_holds_and_is_named_NEG(target, build, allowed, refused, words):
    assert reasons(build(allowed), target) == []
    assert words in "\n".join(reasons(build(refused), target))


@pytest.mark.parametrize("name", BUILT_IN)
def test_constraints_cope_with_every_type_and_with_unknown_shapes(name):
    target = find_target(name)
    for dtype in DTYPES:
        x, nodes = samples(dtype)
        graph = model(x, [result for node in nodes.values() for result in node.results]).main
        known = [target.reasons(node) for node in nodes.values()]
        for node in graph.nodes:
            if not isinstance(node, Const):
                graph.set_type(node, node.type.with_shape(None))
        unknown = [target.reasons(node) for node in nodes.values()]
        assert any(known) and any(unknown)


def test_a_target_of_ones_own():
    def small(n):
        if n.filter.type.shape[1] > 3:
            yield f"its kernel is {n.filter.type.shape[1]} high"

    def integers(n):
        return None if n.type.quantization else "it is not quantized"

    mine = Target("mine", {op.Conv2D: [small], (op.Pool, op.Relu): []}, [integers])
    assert reasons(op.Relu(conv(3)), mine) == reasons(pool(op.MaxPool2D, 4, 2, 2), mine) == []
    assert reasons(conv(5), mine) == ["its kernel is 5 high"]
    assert reasons(op.Abs(tensor(2)), mine) == [
        "the target has no ABS operator",
        "it is not quantized",
    ]


def test_a_target_built_on_another():
    base = find_target("ethos-u55")
    strict = Target("strict", base.operators, [*base.constraints, lambda n: "never"])
    assert reasons(conv(stride=4), strict) == [*reasons(conv(stride=4), base), "never"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: find_target("litert_gpu"), "did you mean 'litert-gpu'"),
        (lambda: Target("", {}), "needs a name"),
        (lambda: Target("t", {"CONV_2D": []}), "no node class"),
        (lambda: Target("t", {op.Relu: print}), "a list of functions"),
        (lambda: reasons(conv(), Target("t", {op.Node: [lambda n: True]})), "a reason or None"),
        (lambda: Target("t", [op.Relu]), "needs a dict"),
        (lambda: circleopt.optimize(concatenation([(2,)] * 2, 0), target=CLUMSY), "AttributeError"),
        (lambda: circleopt.optimize(concatenation([(2,)], 0), partition=True), "needs a target"),
    ],
)
def test_mistakes_are_named_NEG(mistake, words):
    with pytest.raises(CircleOptError, match=words):
        mistake()


def test_the_gpu_judges_an_operand_of_higher_rank_than_a_stale_result():
    x = tensor(1, 2, 2, 2, 2)
    add = op.Add(x, weights(1, 2, 2, 2, 2), type=Type(DType.FLOAT32, [2, 8]))
    assert any("rank" in reason for reason in find_target("litert-gpu").reasons(add))
