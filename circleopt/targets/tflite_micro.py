"""LiteRT for Microcontrollers, after the resolver of its Python package and its kernels."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.errors import ShapeError
from circleopt.nodes import Node
from circleopt.shape_infer import inferred_types
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, one_of, sizes, within
from circleopt.targets.target import Constraint, Operators, Target
from circleopt.targets.tflite_micro_arena import arena_bytes
from circleopt.targets.tflite_micro_kernels import stored_sizes
from circleopt.types import DType
from circleopt.types.tensor import shape_text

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
    "f32 i8 i32 i64": (op.Greater, op.GreaterEqual, op.Less, op.LessEqual, op.ZerosLike),
    "f32 i8 i32 i64 bool": (op.Equal, op.NotEqual),
    "f32 i8 i16 i32": (
        op.Add, op.DynamicUpdateSlice, op.Mul, op.Pad, op.PadV2, op.Split, op.SplitV,
        op.SquaredDifference, op.Sub, op.Unpack,
    ),
    "f32 i8 i16 i32 bool": (op.Slice, op.StridedSlice),
    "f32 i8 i16 i32 i64": (op.Maximum, op.Minimum, op.Pack),
    "f32 i8 i16 i32 i64 bool": (op.Concatenation,),
    "f32 i8 u8 i16 i32 i64 bool": (op.ReverseV2,),
    "f32 i8 i16 i32 u32 bool": (op.Cast,),
    "f32 i8 u8 i16 i32": (op.Quantize,),
    "i8 u8 i16": (op.Dequantize,),
    "bool": (op.LogicalAnd, op.LogicalNot, op.LogicalOr, op.ReduceAll),
}  # fmt: skip

_BROADCASTING = (
    op.Comparison, op.FloorDiv, op.FloorMod, op.LogicalAnd, op.LogicalOr, op.Maximum, op.Minimum,
    op.SelectV2, op.SquaredDifference,
)  # fmt: skip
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


def _fixed_shapes(n: Node) -> str | None:
    """The runtime ignores shape signatures and infers nothing: it runs at the stored sizes."""
    known = True
    for tensor in (*n.operands, *n.results):
        if tensor is not None and tensor.type.dtype is not DType.RESOURCE:
            known = known and tensor.type.shape is not None and None not in tensor.type.shape
    for result in n.results:
        if 0 in (result.type.shape or ()) and result.type.shape != (0,):
            return "its result is empty, which the runtime takes for a dynamic shape"
    if known or n.subgraph_options or isinstance(n, op.Foreign):
        return None
    if any(result.type.shape is None for result in n.results):
        return "a tensor's rank is unknown; shapes must be fixed"
    stored = [stored_sizes(result) for result in n.results]
    if isinstance(n, op.Reshape):
        agree = math.prod(stored[0]) == math.prod(stored_sizes(n.x))
    else:
        agree = stored == _shapes_at_stored_sizes(n)
    if agree:
        return None
    return (
        f"its result is dynamic, and would be run as {shape_text(stored[0])}; "
        "shapes must be fixed (see --input-shape)"
    )


def _shapes_at_stored_sizes(n: Node) -> list[object] | None:
    fixed = [
        x if x is None or x.type.static_shape is not None
        else op.Input(type=x.type.with_shape(stored_sizes(x)))
        for x in n.operands
    ]  # fmt: skip
    try:
        types = inferred_types(n.with_operands(fixed))
    except ShapeError:
        return None
    return None if types is None else [each.shape for each in types]


def _broadcast_rank(n: Node) -> str | None:
    if c.highest_rank(n) < 8 or len({x.type.shape for x in c.tensors(n) if x.type.rank}) == 1:
        return None
    return at_most("rank, as it broadcasts,", c.highest_rank(n), 7)


def _prelu_rank(n: op.PRelu) -> str | None:
    return at_most("rank", c.highest_rank(n), 7 if n.type.dtype is DType.INT8 else 4)


def _copies_bytes(n: op.Concatenation) -> str | None:
    return c.same_quantization(n) if n.type.dtype is DType.INT8 else None


def _one_scale(n: op.AddN) -> str | None:
    same = len({x.type.quantization for x in n.xs}) <= 1
    return None if same else "its inputs are quantized differently; they must match"


def _few_coordinates(n: op.GatherNd) -> str | None:
    return at_most("number of coordinates", c.nhwc(n.indices)[3], 5)


def _adjacent_axes(n: op.ReverseV2) -> str | None:
    axes = sorted(axis % max(1, len(sizes(n.x))) for axis in ints(n.axis) or ())
    apart = axes and axes[-1] - axes[0] >= len(axes)
    return f"it reverses axes {axes}; they must be adjacent" if apart else None


def _bias_or_no_slot(n: op.DepthwiseConv2D) -> str | None:
    slot = n.bias is None and n.extras.get("operand_count") == 3
    return "its bias is stored as -1, on which the kernel crashes" if slot else None


def _int4_by_tensor(n: op.FullyConnected) -> str | None:
    scales = n.weights.type.quantization
    by_channel = n.weights.type.dtype is DType.INT4 and scales and scales.per_axis
    return "its int4 weights have a scale for each channel; one must do" if by_channel else None


def _wide_bias(n: op.TransposeConv) -> str | None:
    if n.bias is None or n.x.type.dtype is not DType.INT16:
        return None
    return within("bias type, for int16 input,", n.bias.type.dtype, c.dtype_list("i16 i64"))


def _softmax_types(n: op.Softmax) -> Reasons:
    x, quantization = n.x.type.dtype, n.type.quantization
    yield within("result type", n.type.dtype, [x, DType.INT16] if x is DType.INT8 else [x])
    if x is DType.INT16 and quantization and quantization.zero_points:
        yield within("result's zero point", quantization.zero_points[0], [0])


def _table(n: op.EmbeddingLookup) -> str | None:
    rank = len(sizes(n.table))
    return None if rank >= 2 else f"its table's rank is {rank}; it must be at least 2"


def _not_a_scalar(n: op.Fill) -> str | None:
    return "it fills a scalar, whose empty shape is no constant" if n.type.rank == 0 else None


_OPERATORS: Operators = {
    **{classes: [_takes(names)] for names, classes in _KERNELS.items()},
    (op.Reshape, op.Squeeze, op.BroadcastArgs): [],
    (op.If, op.While, op.CallOnce, op.VarHandle, op.ReadVariable, op.AssignVariable): [],
    (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected): [_weights],
    (op.Transpose, op.Pad, op.PadV2, op.Slice, op.BatchMatMul, op.BroadcastTo): [c.max_rank(5)],
    (op.Concatenation, op.ReverseV2, op.DynamicUpdateSlice): [c.max_rank(6)],
    (op.L2Normalization, op.StridedSlice): [c.max_rank(4)],
    (op.Add, op.Sub, op.Mul, op.Div, op.FullyConnected): [c.max_rank(7)],
    _BROADCASTING: [_broadcast_rank],
    (op.BatchToSpaceNd, op.SpaceToBatchNd): [c.min_rank(3), c.max_rank(4)],
    (op.AveragePool2D, op.MaxPool2D, op.ReduceMax, op.ReduceMin, op.Relu6): [c.same_quantization],
    (op.Gather, op.GatherNd): [c.dtype_of("indices", "i32")],
    (op.ArgMax, op.ArgMin): [c.dtype_of("result", "i32"), c.dtype_of("axis", "i32")],
    (op.Split, op.SplitV, op.ExpandDims): [c.constant("axis"), c.dtype_of("axis", "i32")],
    (op.Mean, op.Sum, op.ReduceMax, op.ReduceMin, op.ReduceAll): [c.dtype_of("axes", "i32")],
    (op.Pad, op.PadV2): [c.constant("paddings"), c.dtype_of("paddings", "i32")],
    (op.BroadcastTo, op.Fill): [c.constant("shape")],
    (op.ResizeBilinear, op.ResizeNearestNeighbor): [c.constant("size")],
    (op.Quantize, op.Dequantize): [c.per_tensor],
    op.Add: [_no_clamp_on_integers],
    op.AddN: [_one_scale],
    op.BatchMatMul: [_same_types],
    op.Cast: [c.dtype_of("result", "f32 i8 i16 i32 u32 bool")],
    op.Concatenation: [_few_inputs, c.activations(), _copies_bytes],
    op.DepthwiseConv2D: [c.stated_multiplier, _bias_or_no_slot],
    op.EmbeddingLookup: [c.dtype_of("table", "f32 i8"), _table],
    op.Fill: [c.dtype_of("value", "f32 i8 i32"), _not_a_scalar],
    op.FullyConnected: [_int4_by_tensor],
    op.GatherNd: [_few_coordinates],
    op.L2Normalization: [c.activations()],
    op.PRelu: [c.dtype_of("y", "f32 i8"), _prelu_rank],
    op.Quantize: [_requantizes],
    op.ReverseV2: [_adjacent_axes],
    op.Shape: [c.dtype_of("result", "i32")],
    op.Softmax: [_softmax_types],
    op.StridedSlice: [
        _every_axis,
        c.constant("begin", "end", "strides"),
        c.dtype_of("begin", "i32"),
        c.option("offset", False),
        *c.NO_IMPLIED_AXES,
    ],
    op.Transpose: [c.constant("perm"), c.dtype_of("perm", "i32"), _from_the_front],
    op.TransposeConv: [c.dtype_of("filter", "f32 i8"), _wide_bias],
    op.Custom: [c.custom(*_CUSTOM, *(f"Signal{name}" for name in _SIGNAL))],
}

_EVERYWHERE = [c.max_rank(8), _fixed_shapes, c.plain_weights, _no_strings, _inline_buffers]

TARGETS = [Target("tflite-micro", _OPERATORS, _EVERYWHERE, memory=arena_bytes)]
