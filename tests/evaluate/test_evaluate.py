"""Each numpy kernel against LiteRT's."""

import numpy as np
import pytest

from circleopt import DType, Quantization, Type
from circleopt import nodes as op
from circleopt.evaluate import evaluate
from circleopt.evaluate.engine import kernel
from circleopt.nodes import Act, Const, Input, Padding, i32
from circleopt.nodes.base import OPERATORS
from circleopt.shape_infer import typed
from tests.support import assert_same_values, model, run, weights

rng = np.random.default_rng(0)


def floats(*shape):
    return Const(3 * rng.standard_normal(shape).astype(np.float32))


def halves():
    return Const(np.arange(-7, 7.5, 0.5, dtype=np.float32))


def positive():
    return Const(np.abs(floats(9).array) + 0.1)


def bools(*shape):
    return Const(rng.random(shape) < 0.5)


def i64(values):
    return Const(np.array(values, np.int64))


def stored(*shape, dtype="i8", scale=0.5, zero_point=-5, axis=0):
    type = Type(dtype, None, Quantization(scale, zero_point, axis))
    return Const(rng.integers(-8, 8, shape), type=type)


def divisions():
    return i32([-7, 7, -7, 7, 6]), i32([2, -2, -2, 2, 3])


ANY_SIGN = "Abs Ceil Cos Elu Exp Floor Gelu HardSwish Logistic Neg Relu Relu0To1 Relu6 ReluN1To1"
ANY_SIGN += " Round Sign Sin Square Tanh ZerosLike"
BINARY = "Add Sub Mul Div Maximum Minimum SquaredDifference FloorDiv FloorMod"
COMPARISONS = "Equal NotEqual Greater GreaterEqual Less LessEqual"
REDUCTIONS = "Sum Mean ReduceMax ReduceMin ReduceProd"
POOL = {"filter_height": 3, "filter_width": 2, "stride_h": 2}

CASES = [
    *(getattr(op, name)(halves()) for name in ANY_SIGN.split()),
    *(cls(positive()) for cls in (op.Log, op.Sqrt, op.Rsqrt)),
    *(getattr(op, name)(floats(2, 1, 3), floats(4, 3)) for name in BINARY.split()),
    *(getattr(op, name)(i32([1, 2, 3]), i32(2)) for name in COMPARISONS.split()),
    *(cls(*divisions()) for cls in (op.Div, op.FloorDiv, op.FloorMod, op.BitwiseXor)),
    *(getattr(op, name)(floats(2, 3, 4), i32([-1, 0, 2])) for name in REDUCTIONS.split()),
    *(cls(bools(3, 2), i32([1]), keep_dims=True) for cls in (op.ReduceAll, op.ReduceAny)),
    *(cls(bools(8), bools(8)) for cls in (op.LogicalAnd, op.LogicalOr)),
    *(cls(i32([[1, 3, 3, 0, 0]]), i32(-1)) for cls in (op.ArgMax, op.ArgMin)),
    *(cls(floats(2, 5)) for cls in (op.LogSoftmax, op.L2Normalization, op.MatrixDiag, op.Shape)),
    *(cls(floats(1, 6, 5, 2), **POOL) for cls in (op.MaxPool2D, op.AveragePool2D)),
    *(op.MirrorPad(floats(3, 4), i32([[2, 0], [1, 3]]), mode=mode) for mode in op.MirrorPadMode),
    op.Gelu(halves(), approximate=True),
    op.LeakyRelu(halves(), alpha=2.0),
    op.PRelu(floats(2, 3), floats(3)),
    op.LogicalNot(bools(4)),
    op.Bucketize(halves(), boundaries=[-1.0, 0.5, 3.0]),
    op.FakeQuant(floats(20), min=-2.2, max=4.0, num_bits=4),
    op.Add(halves(), Const(1.0), fused_activation_function=Act.RELU6),
    op.Mul(halves(), Const(0.5), fused_activation_function=Act.RELU_N1_TO_1),
    op.Mul(Const([3e38, -3e38]), Const(2.0)),
    op.Add(i64([2**53, 5]), i64([1, -7])),
    op.Atan2(floats(6), floats(6)),
    op.Pow(positive(), floats(9)),
    op.Pow(i32([2, -3]), i32([5, 3])),
    op.RightShift(i32([-9, 9, 9]), i32([1, 40, -1])),
    op.AddN([floats(3), floats(3), floats(3)]),
    op.Select(bools(3), floats(3, 3), floats(3, 3)),
    op.SelectV2(bools(3), floats(3, 3), floats(1)),
    op.Cast(halves(), type=Type("i32")),
    op.Cast(halves(), type=Type("bool")),
    op.Cast(i32([300, -1]), type=Type("u8")),
    op.Cast(floats(4), type=Type("f16")),
    op.Quantize(Const(np.r_[halves().array * 0.9, 1e3, -1e3]), type=stored().type.with_shape(None)),
    op.Dequantize(stored(5)),
    op.Dequantize(stored(2, 3, 2, scale=[0.1, 0.2, 0.3], zero_point=0, axis=1)),
    op.Dequantize(stored(6, dtype="i4", zero_point=0)),
    op.Dequantize(Const(floats(4).array.astype(np.float16))),
    op.Reshape(floats(2, 3), i32([3, -1])),
    op.Squeeze(floats(1, 3, 1), squeeze_dims=[-1]),
    op.ExpandDims(floats(3), i32(-1)),
    op.Transpose(floats(2, 3, 4), i32([1, 2, 0])),
    op.BroadcastTo(floats(3, 1), i32([2, 3, 2])),
    op.Tile(floats(2, 3), i32([2, 2])),
    op.ReverseV2(floats(2, 3), i32([-1])),
    op.Slice(floats(4, 5), i32([1, 2]), i32([2, -1])),
    op.StridedSlice(floats(4, 5), i32([-1, 1]), i32([0, 9]), i32([-1, 2]), end_mask=1),
    op.StridedSlice(floats(4, 5), i32([-2]), i32([0]), i32([1]), shrink_axis_mask=1),
    op.Gather(floats(2, 4, 3), i32([[3, 0]]), axis=-2),
    op.Gather(floats(2, 3, 4), i32([[3, 0], [1, 1]]), axis=2, batch_dims=1),
    op.GatherNd(floats(2, 4, 3), i32([[1, 3], [0, 2]])),
    op.EmbeddingLookup(i32([2, 0]), floats(3, 2)),
    op.Pad(stored(2, 2), i32([[1, 0], [0, 2]])),
    op.PadV2(floats(2, 2), i32([[1, 0], [0, 2]]), Const(7.0)),
    op.DepthToSpace(floats(1, 2, 3, 8), block_size=2),
    op.SpaceToDepth(floats(1, 4, 6, 3), block_size=2),
    op.SpaceToBatchNd(floats(2, 3, 5, 2), i32([2, 3]), i32([[1, 0], [0, 1]])),
    op.BatchToSpaceNd(floats(12, 2, 2, 2), i32([2, 3]), i32([[1, 0], [0, 1]])),
    op.DynamicUpdateSlice(floats(4, 3), floats(2, 2), i32([3, -1])),
    op.Concatenation([floats(2, 1), floats(2, 3)], axis=-1),
    op.Pack([floats(2), floats(2), floats(2)], axis=-1),
    op.Unpack(floats(2, 3), num=3, axis=1),
    op.Split(i32(-1), floats(2, 4), num_splits=2),
    op.SplitV(floats(2, 6), i32([1, -1, 2]), i32(1), num_splits=3),
    op.Rank(floats(2, 3)),
    op.BroadcastArgs(i32([2, 1]), i32([4, 1, 3])),
    op.Fill(i32([2, 3]), Const(1.5)),
    op.Range(Const(0.5), Const(3.0), Const(0.7)),
    op.Range(i32(9), i32(0), i32(-4)),
    op.OneHot(i32([[0, 2, 5]]), i32(3), Const(2.0), Const(-1.0), axis=1),
    op.Where(bools(3, 4)),
    op.ScatterNd(i32([[2], [0], [2]]), floats(3, 2), i32([4, 2])),
    op.SparseToDense(i32([[0, 1], [2, 0]]), i32([3, 2]), floats(2), Const(9.0)),
    op.TopKV2(Const([[1.0, 5.0, 5.0, 2.0]]), i32(3)),
    op.Cumsum(floats(3, 4), i32(-1), exclusive=True, reverse=True),
    op.Mean(i32([[-3, 0], [3, 2]]), i32([1])),
    op.Softmax(floats(2, 5), beta=0.5),
    op.RmsNorm(floats(2, 5), floats(5), epsilon=0.1),
    op.Conv2D(floats(2, 5, 6, 4), weights(6, 3, 2, 2), floats(6), stride_w=2),
    op.Conv2D(floats(1, 7, 6, 2), weights(3, 2, 2, 2), floats(3), dilation_h_factor=3),
    op.DepthwiseConv2D(
        floats(1, 5, 6, 2),
        weights(1, 3, 2, 4),
        floats(4),
        depth_multiplier=2,
        stride_h=2,
        padding=Padding.VALID,
        fused_activation_function=Act.RELU,
    ),
    op.FullyConnected(floats(2, 2, 3), weights(4, 6), floats(4)),
    op.FullyConnected(floats(2, 2, 3), weights(4, 3), keep_num_dims=True),
    op.BatchMatMul(floats(2, 1, 3, 4), floats(5, 2, 3), adj_x=True, adj_y=True),
]

WITHOUT_KERNEL = """
    BCQ_FULLY_CONNECTED BCQ_GATHER BITCAST COMPLEX_ABS CONV_3D CONV_3D_TRANSPOSE DENSIFY DILATE
    IMAG INSTANCE_NORM L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION MATRIX_SET_DIAG
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 REAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_SEQUENCE RFFT2D ROPE SEGMENT_SUM TRANSPOSE_CONV UNIQUE UNSORTED_SEGMENT_MAX
    UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM IF WHILE
"""


def evaluated(node):
    return evaluate(typed(node), [x and x.array for x in node.operands])


@pytest.mark.parametrize("node", CASES, ids=lambda node: type(node).__name__)
def test_kernel_agrees_with_litert(node):
    found = evaluated(node)
    assert_same_values(found, run(model([], list(node.results)), []))


def test_every_kernel_is_tested_and_the_gaps_are_known():
    with_kernel = {cls for cls in OPERATORS.values() if kernel.find(cls)}
    assert with_kernel == {type(node) for node in CASES}
    gaps = {
        code
        for code, cls in OPERATORS.items()
        if cls not in with_kernel and not cls.has_effects and not code.startswith("STABLEHLO")
    }
    assert gaps == set(WITHOUT_KERNEL.split())


def test_operands_need_not_be_constant_nodes():
    x, sizes = Input(type=Type("f32", [None])), Input(type=Type(DType.INT32, [2]))
    arrays = [np.arange(6, dtype=np.float32), np.array([-1, 2], np.int32)]
    (result,) = evaluate(typed(op.Reshape(x, sizes)), arrays)
    assert result.tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    "node",
    [
        op.Div(i32([1]), i32([0])),
        op.Pow(i32([2]), i32([-1])),
        op.Gather(floats(3), i32([-1])),
        op.GatherNd(floats(3), i32([[3]])),
        op.Cast(Const([1e10]), type=Type("i32")),
        op.Cast(Const([np.nan]), type=Type("i32")),
        op.Add(floats(2), floats(2), fused_activation_function=Act.TANH),
        op.Add(stored(2), stored(2)),
        op.FullyConnected(floats(1, 2), stored(3, 2)),
        op.Transpose(floats(2, 3), i64([1, 0])),
        op.Reshape(stored(2, 2), i32([4]), type=stored(scale=0.1).type.with_shape(None)),
        op.Reshape(stored(2, 2, scale=[0.1, 0.2]), i32([4])),
        op.MirrorPad(floats(2), i32([[2, 0]])),
        op.ScatterNd(i32([[5]]), floats(1), i32([2])),
        op.RandomUniform(i32([2])),
    ],
    ids=lambda node: type(node).__name__,
)
def test_no_certain_answer_NEG(node):
    assert evaluated(node) is None
