"""LiteRT for Microcontrollers, after the resolver of its Python package and its kernels."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.nodes import Node
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, one_of, sizes, within
from circleopt.targets.target import Constraint, Operators, Target
from circleopt.types import DType

# The types that each kernel takes as its first input.
_KERNELS: dict[str, tuple[type[Node], ...]] = {
    "f32": (
        op.Ceil, op.Cos, op.Exp, op.Floor, op.FloorDiv, op.FloorMod, op.L2Pool2D, op.Log, op.Round,
        op.Neg, op.Sin, op.Sqrt, op.Square,
    ),
    "f32 i8": (
        op.AddN, op.ArgMax, op.ArgMin, op.BatchToSpaceNd, op.Cumsum, op.DepthToSpace, op.Elu,
        op.Gather, op.GatherNd, op.HardSwish, op.L2Normalization, op.LogSoftmax, op.MirrorPad,
        op.ReduceMax, op.ReduceMin, op.ResizeBilinear, op.SpaceToBatchNd, op.SpaceToDepth,
        op.Svdf,
    ),
    "f32 i8 i16": (
        op.Abs, op.AveragePool2D, op.BatchMatMul, op.Conv2D, op.DepthwiseConv2D, op.ExpandDims,
        op.FullyConnected, op.LeakyRelu, op.Logistic, op.MaxPool2D, op.Mean, op.PRelu, op.Relu,
        op.Relu6, op.ResizeNearestNeighbor, op.Rsqrt, op.SelectV2, op.Softmax, op.Sum, op.Tanh,
        op.Transpose, op.TransposeConv, op.UnidirectionalSequenceLstm,
    ),
    "f32 i8 i32": (op.Div,),
    "f32 i8 i32 i64": (op.GreaterEqual, op.Less, op.LessEqual, op.ZerosLike),
    "f32 i8 i32 i64 bool": (op.Equal, op.NotEqual),
    "f32 i8 i16 i32": (
        op.Add, op.DynamicUpdateSlice, op.Mul, op.Pad, op.PadV2, op.Split, op.SplitV,
        op.SquaredDifference, op.Sub, op.Unpack,
    ),
    "f32 i8 i16 i32 bool": (op.Slice, op.StridedSlice),
    "f32 i8 i16 i32 i64": (op.Greater, op.Maximum, op.Minimum, op.Pack),
    "f32 i8 i16 i32 i64 bool": (op.Concatenation,),
    "f32 i8 u8 i16 i32 i64 bool": (op.ReverseV2,),
    "f32 i8 i16 i32 u32 bool": (op.Cast,),
    "f32 i8 u8 i16 i32": (op.Quantize,),
    "i8 u8 i16": (op.Dequantize,),
    "bool": (op.LogicalAnd, op.LogicalNot, op.LogicalOr, op.ReduceAll),
}  # fmt: skip

_WEIGHTS = {DType.FLOAT32: "f32", DType.INT8: "i8 i4", DType.INT16: "i8"}
_REQUANTIZES = {
    DType.FLOAT32: "i8 i16",
    DType.INT8: "i8 u8 i16 i32",
    DType.UINT8: "i8",
    DType.INT16: "i8 i16 i32",
    DType.INT32: "i8 i16",
}
_SIGNAL = (
    "Delay", "Energy", "FftAutoScale", "FilterBank", "FilterBankLog", "FilterBankSquareRoot",
    "FilterBankSpectralSubtraction", "Framer", "Irfft", "OverlapAdd", "PCAN", "Rfft", "Stacker",
    "Window",
)  # fmt: skip
_CUSTOM = ("CIRCULAR_BUFFER", "TFLM_DECODE", "TFLite_Detection_PostProcess")


def _takes(names: str) -> Constraint:
    allowed = c.dtype_list(names)

    def constraint(n: Node) -> str | None:
        x = getattr(n, "x", None) or c.data_inputs(n)[0]
        return within("input type", x.type.dtype, allowed)

    return constraint


def _weights(n: op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.FullyConnected) -> Reasons:
    x, weights = n.x.type.dtype, n.operands[1]
    if weights and x in _WEIGHTS:
        what = f"weight type, for {one_of([x])} input,"
        yield within(what, weights.type.dtype, c.dtype_list(_WEIGHTS[x]))


def _same_types(n: op.BatchMatMul) -> str | None:
    return within("second input's type", n.y.type.dtype, [n.x.type.dtype])


def _requantizes(n: op.Quantize) -> str | None:
    if (x := n.x.type.dtype) not in _REQUANTIZES:
        return None
    return within(f"result type, from {one_of([x])},", n.type.dtype, c.dtype_list(_REQUANTIZES[x]))


def _few_inputs(n: op.Concatenation) -> str | None:
    return at_most("number of inputs", len(n.xs), 10)


def _every_axis(n: op.StridedSlice) -> str | None:
    return within("number of strides", c.nhwc(n.strides)[3], [len(sizes(n.x))])


def _from_the_front(n: op.Transpose) -> str | None:
    perm = list(ints(n.perm) or ())
    return f"its perm is {perm}; no axis may be negative" if min(perm, default=0) < 0 else None


def _no_strings(n: Node) -> str | None:
    found = any(tensor.type.dtype is DType.STRING for tensor in c.tensors(n))
    return "it has string tensors, which the runtime cannot allocate" if found else None


def _no_clamp_on_integers(n: op.Add) -> str | None:
    if n.type.dtype is not DType.INT32:
        return None
    return within("fused activation, on int32,", n.fused_activation_function.name, ["NONE"])


def _inline_buffers(n: Node) -> str | None:
    if any(x.extras.get("offset") for x in c.tensors(n)):
        return "a constant of it lies outside the flatbuffer, where the runtime does not look"
    return None


_OPERATORS: Operators = {
    **{classes: [_takes(names)] for names, classes in _KERNELS.items()},
    (op.Reshape, op.Squeeze, op.Shape, op.BroadcastArgs, op.EmbeddingLookup): [],
    (op.If, op.While, op.CallOnce, op.VarHandle, op.ReadVariable, op.AssignVariable): [],
    (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected): [_weights],
    (op.Transpose, op.Pad, op.PadV2, op.Slice, op.BatchMatMul, op.BroadcastTo): [c.max_rank(5)],
    (op.Concatenation, op.ReverseV2, op.DynamicUpdateSlice): [c.max_rank(6)],
    (op.PRelu, op.L2Normalization, op.StridedSlice): [c.max_rank(4)],
    (op.BatchToSpaceNd, op.SpaceToBatchNd): [c.min_rank(3), c.max_rank(4)],
    (op.AveragePool2D, op.MaxPool2D, op.ReduceMax, op.ReduceMin, op.Relu6): [c.same_quantization],
    (op.Gather, op.GatherNd): [c.dtype_of("indices", "i32")],
    (op.ArgMax, op.ArgMin): [c.dtype_of("result", "i32"), c.dtype_of("axis", "i32")],
    (op.Split, op.SplitV, op.ExpandDims): [c.constant("axis")],
    (op.Pad, op.PadV2): [c.constant("paddings"), c.dtype_of("paddings", "i32")],
    (op.BroadcastTo, op.Fill): [c.constant("shape")],
    (op.ResizeBilinear, op.ResizeNearestNeighbor): [c.constant("size")],
    (op.Quantize, op.Dequantize): [c.per_tensor],
    op.Add: [_no_clamp_on_integers],
    op.BatchMatMul: [_same_types],
    op.Cast: [c.dtype_of("result", "f32 i8 i16 i32 u32")],
    op.Concatenation: [_few_inputs, c.activations(), c.same_quantization],
    op.DepthwiseConv2D: [c.stated_multiplier],
    op.L2Normalization: [c.activations()],
    op.PRelu: [c.dtype_of("y", "f32 i8")],
    op.Quantize: [_requantizes],
    op.StridedSlice: [_every_axis, c.constant("begin", "end", "strides"), *c.NO_IMPLIED_AXES],
    op.Transpose: [c.constant("perm"), c.dtype_of("perm", "i32"), _from_the_front],
    op.Custom: [c.custom(*_CUSTOM, *(f"Signal{name}" for name in _SIGNAL))],
}

_EVERYWHERE = [c.max_rank(7), c.static_past_batch, c.plain_weights, _no_strings, _inline_buffers]

TARGETS = [Target("tflite-micro", _OPERATORS, _EVERYWHERE)]
