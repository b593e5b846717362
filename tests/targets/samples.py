"""One small use of each operator, at any element type, for comparing a target with its vendor."""

import numpy as np

from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Const, Padding, i32
from tests.support import tensor

DTYPES = ("f32", "i8", "u8", "i16", "i32", "i64", "bool")
SCALE = 1 / 16

_UNARY = (
    "Abs Ceil Cos Elu Exp Floor Gelu HardSwish Log LogicalNot Neg Relu Relu0To1 Relu6 ReluN1To1 "
    "Round Rsqrt Sign Sin Sqrt Square ZerosLike"
)
_BINARY = (
    "Add Sub Mul Div FloorDiv FloorMod Maximum Minimum Pow SquaredDifference Equal NotEqual Less "
    "LessEqual Greater GreaterEqual LogicalAnd LogicalOr PRelu BatchMatMul"
)
_REDUCTIONS = "Mean Sum ReduceMax ReduceMin ReduceProd ReduceAll ReduceAny"


def samples(dtype):
    """The input, and operators on it by name. Integers of 8 and 16 bits are quantized."""
    quantized = dtype in ("i8", "u8", "i16")
    x = tensor(1, 4, 4, 4, dtype=dtype, scale=SCALE if quantized else None)

    def constant(*shape, dtype="i8" if dtype == "i16" else dtype, scale=SCALE):
        return Const(
            np.ones(shape), type=Type(dtype, None, Quantization(scale) if quantized else None)
        )

    def unit(low):
        """The type that kernels demand for a result between `low` and 1."""
        if not quantized:
            return x.type
        steps = 256 // (1 - low)
        point = -low * 128 - 128 * (dtype == "i8")
        exact = Quantization(2**-15) if dtype == "i16" else Quantization(1 / steps, point)
        return Type(dtype, None, exact)

    sums = {"i8": "i32", "u8": "i32", "i16": "i64"}.get(dtype, dtype)
    bias = constant(4, dtype=sums, scale=SCALE**2)
    same = {"type": x.type.with_shape(None)}
    window = {"filter_height": 2, "filter_width": 2, "padding": Padding.VALID}
    rows, pads = i32([1, 2]), i32([[0, 0], [1, 1], [1, 1], [0, 0]])
    made = [
        *(getattr(op, name)(x) for name in _UNARY.split()),
        *(getattr(op, name)(x, x) for name in _BINARY.split()),
        *(getattr(op, name)(x, rows) for name in _REDUCTIONS.split()),
        op.LeakyRelu(x, alpha=0.1),
        op.Logistic(x, type=unit(0)),
        op.Tanh(x, type=unit(-1)),
        op.Softmax(x, beta=1.0, type=unit(0)),
        op.L2Normalization(x, type=unit(-1)),
        op.AddN([x, x]),
        op.ArgMax(x, i32(3), output_type=Type("i32").dtype),
        op.ArgMin(x, i32(3), output_type=Type("i32").dtype),
        op.Cumsum(x, i32(3)),
        op.Cast(x, type=Type("f32")),
        op.Conv2D(x, constant(4, 3, 3, 4), bias, **same),
        op.DepthwiseConv2D(x, constant(1, 3, 3, 4), bias, **same),
        op.TransposeConv(
            i32([1, 8, 8, 4]), constant(4, 2, 2, 4), x, bias, stride_h=2, stride_w=2, **same
        ),
        op.FullyConnected(x, constant(4, 64), bias, **same),
        op.AveragePool2D(x, **window),
        op.MaxPool2D(x, **window),
        op.ResizeBilinear(x, i32([8, 8])),
        op.ResizeNearestNeighbor(x, i32([8, 8])),
        op.Reshape(x, i32([1, 64])),
        op.Squeeze(x, squeeze_dims=[0]),
        op.ExpandDims(x, i32(0)),
        op.Transpose(x, i32([0, 3, 1, 2])),
        op.BroadcastTo(x, i32([2, 4, 4, 4])),
        op.Tile(x, i32([1, 2, 1, 1])),
        op.ReverseV2(x, i32([1])),
        op.Slice(x, i32([0, 1, 0, 0]), i32([1, 2, 4, 4])),
        op.StridedSlice(x, i32([0, 0, 0, 0]), i32([1, 4, 4, 4]), i32([1, 2, 2, 1])),
        op.Gather(x, rows, axis=1),
        op.GatherNd(x, i32([[0, 1]])),
        op.Pad(x, pads),
        op.MirrorPad(x, pads),
        op.DepthToSpace(x, block_size=2),
        op.SpaceToDepth(x, block_size=2),
        op.SpaceToBatchNd(x, i32([2, 2]), i32([[0, 0], [0, 0]])),
        op.Concatenation([x, x], axis=1),
        op.Pack([x, x], axis=1),
        op.Unpack(x, num=4, axis=1),
        op.Split(i32(1), x, num_splits=2),
        op.SplitV(x, i32([1, 3]), i32(1), num_splits=2),
        op.SelectV2(Const(np.ones((1, 4, 4, 4), bool)), x, x),
    ]
    if quantized:
        made += [op.Dequantize(x), op.Quantize(x, type=Type(dtype, None, Quantization(0.25)))]
    return x, {type(node).__name__: node for node in made}
