"""Arm Ethos-U55 and Ethos-U85, after the report of supported operators of Vela 5.2.0."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.slices import strided_slice_steps
from circleopt.nodes import Node, Padding
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, by, nhwc, pair, sizes, within
from circleopt.targets.cost import PriceList
from circleopt.targets.ethos_u_cost import work
from circleopt.targets.target import Constraint, Operators, Target
from circleopt.types import DType

_LONGEST_AXIS = 1 << 16
_WEIGHT_SUM = 127 << 16
_MEAN_ELEMENTS = {DType.INT8: 1 << 24, DType.UINT8: 1 << 23, DType.INT16: 1 << 16}
_CONVOLUTIONS = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv)


def _weights(bias_bits: int, sum_for_int16: int) -> Constraint:
    def constraint(n: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected) -> Reasons:
        weights, bias = n.operands[1], n.bias
        assert weights is not None
        yield within("weight type", weights.type.dtype, c.dtype_list("i8 u8"))
        if isinstance(bias, op.Const) and bias.type.dtype is DType.INT64:
            largest = int(np.abs(bias.array).max(initial=0))
            yield at_most("largest bias", largest, (1 << bias_bits) - 1)
        quantization, shape = weights.type.quantization, sizes(weights)
        if not (isinstance(weights, op.Const) and quantization and quantization.scales and shape):
            return
        axis = len(shape) - 1 if isinstance(n, op.DepthwiseConv2D) else 0
        limit = sum_for_int16 if n.x.type.dtype is DType.INT16 else _WEIGHT_SUM
        if math.prod(shape) * 255 > limit * shape[axis]:  # few are long enough to be worth reading
            steps = np.abs(weights.array.astype(np.int32) - quantization.zero_points[0])
            sums = np.moveaxis(steps, axis, 0).reshape(shape[axis], -1).sum(axis=1)
            yield at_most("sum of absolute weights for one channel", int(sums.max()), limit)

    return constraint


def _long_stride(n: op.Conv2D | op.Pool) -> str | None:
    stride = pair(n, "stride_{}")
    if max(stride) <= 3 or (n.padding is Padding.VALID and pair(n, "dilation_{}_factor") == (1, 1)):
        return None
    return f"its stride is {by(stride)}; above 3 it needs VALID padding and no dilation"


def _short_stride(n: op.DepthwiseConv2D) -> str | None:
    return at_most("stride", max(pair(n, "stride_{}")), 3)


def _window(n: op.Pool) -> Reasons:
    if isinstance(n, op.AveragePool2D) and n.padding is Padding.SAME:
        yield at_most("window size with SAME padding", max(n.filter_height, n.filter_width), 8)
    else:
        yield at_most("window height", n.filter_height, 256)
        yield at_most("window area", n.filter_height * n.filter_width, _LONGEST_AXIS)


def _transposed_size(n: op.TransposeConv) -> str | None:
    sides = zip(nhwc(n.x)[1:3], nhwc(n.filter)[1:3], pair(n, "stride_{}"), strict=True)
    valid = n.padding is Padding.VALID
    wanted = [size * stride + valid * max(kernel - stride, 0) for size, kernel, stride in sides]
    return within("output size", by(nhwc(n)[1:3]), [by(wanted)])


def _transposed_stride(n: op.TransposeConv) -> str | None:
    flat = [size == kernel == 1 for size, kernel in zip(nhwc(n.x), nhwc(n.filter), strict=True)]
    allowed = ["1x1", "2x2", *["1x2"] * flat[1], *["2x1"] * flat[2]]
    return within("stride", by(pair(n, "stride_{}")), allowed)


def _product(n: op.BatchMatMul | op.FullyConnected) -> Reasons:
    if isinstance(n, op.BatchMatMul) or not c.is_constant(n.weights):
        depth = nhwc(n.x)[2 if isinstance(n, op.BatchMatMul) and n.adj_x else 3]
        yield within("input type, without constant weights,", n.x.type.dtype, [DType.INT8])
        yield at_most("output depth", nhwc(n)[3], _LONGEST_AXIS)
        yield at_most("summed axis", depth, _LONGEST_AXIS)


def _mean(n: op.Mean) -> Reasons:
    shape, axes = sizes(n.x), named_axes(n) or []
    reduced = [shape[axis] for axis in axes]
    yield within("batch size", math.prod(shape[:-3]), [1])
    yield at_most("longest reduced axis", max(reduced, default=1), 4096)
    if limit := _MEAN_ELEMENTS.get(n.x.type.dtype):
        yield at_most("number of elements in one mean", math.prod(reduced), limit)
    if len(shape) - 1 in axes and 1 not in nhwc(n.x)[1:]:
        yield f"it reduces the last axis of {by(shape[-3:])}; that needs one of these to be 1"


def _softmax(n: op.Softmax) -> str | None:
    return at_most("height times width", math.prod(nhwc(n.x)[1:3]), _LONGEST_AXIS)


def _arg_max(n: op.ArgMax) -> Reasons:
    for axis in named_axes(n) or ():
        yield within("axis", axis, [len(sizes(n.x)) - 1])
    yield at_most("input depth", nhwc(n.x)[3], 127)


def _strides(n: op.StridedSlice) -> Reasons:
    runs = [run for run in strided_slice_steps(n) or () if run]
    for axis, run in enumerate(runs):
        if run.stride < 0:
            yield f"its stride along axis {axis} is {run.stride}; it must be positive"
        elif run.stride > 1 and len(runs) - axis not in (2, 3):
            yield f"its stride along axis {axis} is {run.stride}; only height and width can skip"
    if 0 in sizes(n):
        yield "its result is empty"


def _factors(n: op.ResizeBilinear | op.ResizeNearestNeighbor) -> list[float]:
    """The scale factors of the axes that do not have size 1 both before and after."""
    old, new, ends = nhwc(n.x)[1:3], nhwc(n)[1:3], int(n.align_corners)
    if old in ((1, 1), new):
        return []
    sides = [(a, b) for a, b in zip(old, new, strict=True) if (a, b) != (1, 1)]
    return [(b - ends) / max(a - ends, 1) for a, b in sides]


def _resize_u55(n: op.ResizeBilinear | op.ResizeNearestNeighbor) -> Reasons:
    factors = [f"{factor:g}" for factor in _factors(n)]
    if len(set(factors)) > 1:
        yield f"it scales by {by(factors)}; both axes need the same factor"
    halves = isinstance(n, op.ResizeBilinear) and n.half_pixel_centers
    yield from (within("scale factor", f, ["2"] if halves else ["2", "4", "8"]) for f in factors)


def _resize_u85(n: op.ResizeBilinear | op.ResizeNearestNeighbor) -> Reasons:
    for factor in _factors(n):
        yield at_most("scale factor", math.ceil(factor), 2048 if n.align_corners else 1024)
        if isinstance(n, op.ResizeBilinear) and (factor < 1 or math.frexp(factor)[0] != 0.5):
            yield f"its scale factor is {factor:g}; it must be a whole power of two"


def _transpose_u55(n: op.Transpose) -> Reasons:
    shape = sizes(n.x)
    perm = [axis % len(shape) for axis in ints(n.perm) or ()] if shape else []
    if perm == sorted(perm):
        return
    if n.x.type.dtype is DType.INT32:
        wide = [*range(4 - len(perm)), *(axis + max(0, 4 - len(perm)) for axis in perm)]
        yield within("perm, on int32,", wide, [[0, 2, 1, 3], [0, 1, 3, 2]])
        batch, height, width, depth = nhwc(n.x)
        if wide == [0, 2, 1, 3]:
            yield within("batch size, on int32,", batch, [1])
            yield at_most("depth, on int32,", depth, _LONGEST_AXIS // 4)
        yield at_most("longest axis", max(batch * height, width, depth), _LONGEST_AXIS)
    elif math.prod(shape[:-3]) == 1:
        yield at_most("longest axis", max(shape), _LONGEST_AXIS)
    else:
        product = math.prod(sorted(shape)[2:])
        yield at_most("product of all axes but the two shortest", product, _LONGEST_AXIS)


def _plain_lstm(n: op.UnidirectionalSequenceLstm) -> Reasons:
    def has(*indices: int) -> bool:
        return any(n.operands[index] for index in indices if index < len(n.operands))

    variants = {
        "a coupled input gate": not has(1),
        "peepholes": has(9, 10, 11),
        "a projection": has(16, 17),
        "layer normalization": has(20, 21, 22, 23),
    }
    for name in filter(variants.get, variants):
        yield f"it has {name}; only a plain LSTM is supported"


def _gather(n: op.Gather) -> str | None:
    return within("axis, which has to equal batch_dims,", named_axis(n), [n.batch_dims])


def _scatter(n: op.ScatterNd) -> Reasons:
    yield within("index depth", nhwc(n.indices)[3], [1])
    if isinstance(n.indices, op.Const) and np.unique(n.indices.array).size < n.indices.array.size:
        yield "an index occurs twice; they must be distinct"


def _zero_points(centred: str, spare_results: bool = False) -> Constraint:
    """The `centred` types need a zero point of 0; in results that are spared, a small one."""
    types = c.dtype_list(centred)

    def constraint(n: Node) -> Reasons:
        if isinstance(n, op.AveragePool2D | op.Resize | op.Div | op.UnidirectionalSequenceLstm):
            return
        for tensor in c.feature_maps(n):
            dtype, quantization = tensor.type.dtype, tensor.type.quantization
            for point in quantization.zero_points[:1] if quantization and dtype in types else ():
                if tensor not in n.results or not spare_results:
                    yield within(f"{c.one_of([dtype])} zero point", point, [0])
                elif not -128 <= point < 128:
                    yield f"its output zero point is {point}; it must fit in 8 bits"

    return constraint


def _no_scalars(n: Node) -> str | None:
    """Vela takes an empty shape for a missing one."""
    computed = [x for x in c.feature_maps(n) if not c.is_constant(x)]
    if any(x.type.rank == 0 and x.type.dtype is not DType.RESOURCE for x in computed):
        return "it has a run-time tensor of rank 0; only constants may be scalars"
    return None


def _types_u85(n: Node) -> str | None:
    found = [x for x in c.feature_maps(n) if x.type.dtype is not DType.RESOURCE]
    return c.wrong_dtypes(found, c.dtype_list("i8 u8 i16 i32 i64 bool"))


_PADS = (op.Pad, op.PadV2)
_CLAMPS = (op.Relu, op.Relu6, op.Relu0To1, op.ReluN1To1)
# Both devices run these, given scales; Ethos-U55 only on 8 and 16 bits.
_NARROW = (
    *_CONVOLUTIONS, *_CLAMPS, op.Abs, op.AveragePool2D, op.Concatenation, op.Elu, op.Exp, op.Gelu,
    op.HardSwish, op.LeakyRelu, op.Log, op.Logistic, op.Maximum, op.MaxPool2D, op.Mean, op.Minimum,
    op.Pack, op.PRelu, op.ReduceMax, op.ReduceMin, op.Resize, op.Rsqrt, op.Slice,
    op.Softmax, op.Split, op.SplitV, op.SquaredDifference, op.StridedSlice, op.Tanh, op.Tile,
    op.UnidirectionalSequenceLstm, op.Unpack,
)  # fmt: skip
_WIDE = (
    op.Add, op.BatchMatMul, op.FullyConnected, op.Mul, op.Neg, op.Reshape, op.Squeeze, op.Sub,
    op.Sum,
)  # fmt: skip
_UNSCALED = (op.ExpandDims, op.MirrorPad, op.Transpose)

_BOTH: Operators = {
    (*_NARROW, *_WIDE): [c.quantized],
    (*_CONVOLUTIONS, op.FullyConnected): [
        c.constant("bias", "filter"), c.dtype_of("bias", "i32 i64"),
    ],
    (op.AveragePool2D, op.MaxPool2D): [_window],
    (op.Maximum, op.Minimum): [c.same_quantization],
    (op.Log, op.Rsqrt): [c.dtype_of("x", "i8 i16")],
    op.Elu: [c.dtype_of("x", "i8")],
    op.Gelu: [c.dtype_of("x", "i8 u8")],
    op.Mean: [_mean, c.dtype_of("x", "i8 u8 i16")],
    op.Softmax: [_softmax],
    op.StridedSlice: [_strides],
    op.UnidirectionalSequenceLstm: [_plain_lstm],
}  # fmt: skip
_EVERYWHERE = [
    _no_scalars,
    c.static_past_batch,
    c.per_tensor,
    c.plain_weights,
    c.constant("axes", "axis", "begin", "end", "paddings", "perm", "size", "sizes", "strides"),
]
_WEIGHTED = (op.FullyConnected, *_CONVOLUTIONS)

_U55: Operators = {
    **_BOTH,
    (*_NARROW, *_PADS, op.Quantize): [c.dtypes("i8 u8 i16")],
    (*_WIDE, *_UNSCALED): [c.dtypes("i8 u8 i16 i32")],
    _WEIGHTED: [_weights(40, _WEIGHT_SUM)],
    (op.Conv2D, op.AveragePool2D, op.MaxPool2D): [_long_stride],
    (op.BatchMatMul, op.FullyConnected): [_product],
    op.ArgMax: [c.dtype_of("x", "i8 u8 i16 i32"), _arg_max],
    op.DepthwiseConv2D: [_short_stride],
    op.Resize: [_resize_u55],
    op.Transpose: [c.max_rank(8), _transpose_u55],
    op.TransposeConv: [_transposed_size, _transposed_stride],
}
_U85: Operators = {
    **_BOTH,
    (*_UNSCALED, *_PADS, op.Quantize, op.ArgMax, op.Select, op.SelectV2): [],
    (op.ReduceAll, op.ReduceAny, op.VarHandle, op.ReadVariable, op.AssignVariable): [],
    (op.Cast, op.Div, op.Comparison, op.LogicalAnd, op.LogicalNot, op.LogicalOr): [c.quantized],
    op.ReverseV2: [c.quantized],  # listed for Ethos-U55 too, but there no axis is supported
    _WEIGHTED: [_weights(48, 127 << 24)],
    op.Gather: [_gather],
    op.Resize: [_resize_u85, c.one_alignment],
    op.ScatterNd: [c.constant("indices", "shape"), _scatter],
    op.Transpose: [c.max_rank(8)],
    op.TransposeConv: [_transposed_size],
}

TARGETS = [
    Target(name, operators, [*constraints, *_EVERYWHERE], cost=PriceList(name, work))
    for name, operators, constraints in (
        ("ethos-u55", _U55, [_zero_points("i32")]),
        ("ethos-u85", _U85, [_types_u85, _zero_points("i16 i32 i64", True)]),
    )
]
