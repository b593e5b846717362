"""LiteRT as apps run it: the XNNPACK delegate, after its xnnpack_delegate.cc.

What the delegate rejects runs on a built-in kernel, and splits the graph into partitions.
"""

from __future__ import annotations

import math
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.constants import ints, is_weight
from circleopt.analysis.shapes import rank_of, shape_of
from circleopt.analysis.work import macs
from circleopt.nodes import Node
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, within
from circleopt.targets.cost import (
    PriceList,
    Work,
    bytes_moved,
    elements,
    pads_convolution,
    rows_copied,
    typical_sizes,
)
from circleopt.targets.target import Operators, Target
from circleopt.types import DType

_FUNCTIONS = (
    op.Cos, op.Elu, op.Exp, op.Gelu, op.Log, op.Logistic, op.Rsqrt, op.Sin, op.Sqrt, op.Tanh,
)  # fmt: skip
_FLOAT_ONLY = (
    op.Abs, op.AveragePool2D, op.Ceil, op.Cos, op.Div, op.Exp, op.Floor, op.Gelu, op.HardSwish,
    op.Log, op.Maximum, op.Minimum, op.Neg, op.PRelu, op.Relu, op.Relu6, op.ReluN1To1, op.Round,
    op.Rsqrt, op.Sin, op.Softmax, op.Sqrt, op.Square, op.SquaredDifference,
)  # fmt: skip
_ALSO_8_BITS = (
    op.Add, op.BatchMatMul, op.Concatenation, op.Conv2D, op.DepthToSpace, op.DepthwiseConv2D,
    op.Elu, op.FullyConnected, op.LeakyRelu, op.Logistic, op.MaxPool2D, op.Mean,
    op.Mul, op.Pad, op.Quantize, op.ReduceMax, op.ReduceMin, op.Reshape, op.ResizeBilinear,
    op.Slice, op.SpaceToDepth, op.Split, op.StridedSlice, op.Sub, op.Sum, op.Tanh, op.Transpose,
    op.TransposeConv,
)  # fmt: skip
_LAYERS = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected)
# The delegate takes these at rank 7 too, and then the whole model fails to load.
_TAKEN_AT_ANY_RANK = (
    op.Concatenation, op.FullyConnected, op.Mean, op.ReduceMax, op.Softmax, op.Split,
)  # fmt: skip
_CUSTOM = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")

# A kernel computes this many output channels at a time, needed or not: NEON, AVX2 and AVX-512.
_LANES = (8, 16, 32)
_INT8_DEPTH = 8  # and an integer kernel reads this many input channels at a time
_DEPTHWISE_TAPS = (9, 25)  # past the last, each channel is a convolution of its own


def _float_or_8_bits(n: Node) -> str | None:
    data = [x for x in c.feature_maps(n) if x.type.dtype is not DType.RESOURCE]
    if any(x.type.dtype in ("i8", "u8") and not x.type.quantization for x in data):
        return "it has 8-bit tensors without a quantization scale"
    return c.wrong_dtypes(data, (DType.FLOAT32, DType.FLOAT16, DType.INT8, DType.UINT8))


def _not_empty(n: Node) -> str | None:
    return "a tensor is empty" if any(0 in shape_of(x) for x in c.feature_maps(n)) else None


def _fixed_settings(n: Node) -> Reasons:
    for name in n.operand_names:
        setting = name in op.SETTING_OPERANDS and getattr(n, name)
        if setting and not c.is_constant(setting):
            yield f"its {name} operand is computed at run time; it must be a constant"


def _is_static(x: Node) -> bool:
    """The delegate unpacks sparse, float16 and int8 constants as it loads."""
    return is_weight(x) and not (
        isinstance(x, op.Dequantize) and x.x.type.dtype not in ("f16", "i8")
    )


def _weights(n: op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.FullyConnected) -> Reasons:
    x, weights = n.x.type, n.operands[1]
    assert weights is not None
    may_vary = isinstance(n, op.FullyConnected) and weights.type.dtype is DType.FLOAT32
    if not may_vary and not all(_is_static(each) for each in (weights, n.bias) if each):
        yield "its weights or bias are computed at run time; they must be constants"
    if isinstance(n, op.Conv2D | op.DepthwiseConv2D) and n.bias is None:
        yield "it has no bias"
    yield within("result type", n.type.dtype, [x.dtype])
    narrow = "i8" if isinstance(n, op.Conv2D | op.TransposeConv) else "i8 i4 i2"
    hybrid = x.dtype.is_float and not isinstance(n, op.DepthwiseConv2D)
    integers = c.dtype_list(narrow) if hybrid or x.dtype is DType.INT8 else []
    yield within("weight type", weights.type.dtype, [x.dtype, *integers])
    quantization = weights.type.quantization
    if x.dtype is DType.INT8 and quantization and any(quantization.zero_points):
        yield "its int8 weights have a zero point; it must be 0"


def _product(n: op.BatchMatMul) -> Reasons:
    yield within("second input's type", n.y.type.dtype, c.dtype_list("f32 i8"))
    quantization = n.y.type.quantization
    if n.x.type.quantization and quantization and any(quantization.zero_points):
        yield "its second input has a zero point; it must be 0"


def _unpacks(n: op.Dequantize | op.Densify) -> str | None:
    return None if _is_static(n) else within("input type", n.x.type.dtype, c.dtype_list("i8 u8"))


def _requantizes(n: op.Quantize) -> str | None:
    return (
        None if n.x.type.dtype.is_float else within("result type", n.type.dtype, [n.x.type.dtype])
    )


def _scale_ratio(n: op.Add | op.Sub | op.Mul) -> Reasons:
    x, y, result = map(c.scale, (n.x, n.y, n))
    if x and y and result:
        ratios, least = ([x * y], 2**-16) if isinstance(n, op.Mul) else ([x, y], 2**-10)
        if not all(least <= ratio / result < 256 for ratio in ratios):
            yield "the scales of its inputs and its result are too far apart"


def _overlapping(n: op.Pool) -> str | None:
    if n.stride_h > n.filter_height or n.stride_w > n.filter_width:
        return "its stride is longer than its window"
    return None


def _unit_strides(n: op.StridedSlice) -> Reasons:
    yield from (within("stride", stride, [1]) for stride in ints(n.strides) or ())
    yield within("number of strides", c.nhwc(n.strides)[3], [rank_of(n.x)])


def _joins_few(n: op.Concatenation) -> str | None:
    return within("number of inputs", len(n.xs), range(2, 6))


def _splits_few(n: op.Split) -> str | None:
    return within("number of parts", n.num_splits, range(2, 5))


def _leaks(n: op.LeakyRelu) -> str | None:
    return None if n.alpha else "its alpha is 0"


def _constant_slope(n: op.PRelu) -> str | None:
    return None if _is_static(n.y) else "its slope is computed at run time; it must be a constant"


_OPERATORS: Operators = {
    _FLOAT_ONLY: [c.dtypes("f32 f16")],
    _ALSO_8_BITS: [_float_or_8_bits, c.per_tensor],
    (op.VarHandle, op.ReadVariable, op.AssignVariable): [_float_or_8_bits],
    _LAYERS: [_weights],
    (op.Dequantize, op.Densify): [_unpacks],
    (op.Add, op.Sub, op.Mul): [_scale_ratio],
    (op.AveragePool2D, op.MaxPool2D): [_overlapping],
    (op.Reshape, op.Concatenation): [c.same_quantization],
    op.BatchMatMul: [_product],
    op.Concatenation: [_joins_few],
    op.FullyConnected: [c.option("weights_format", 0)],
    op.LeakyRelu: [_leaks],
    op.Pad: [c.dtype_of("paddings", "i32")],
    op.PRelu: [_constant_slope],
    op.Quantize: [_requantizes],
    op.Softmax: [c.option("beta", 1)],
    op.Split: [_splits_few],
    op.StridedSlice: [_unit_strides, c.option("shrink_axis_mask", 0), *c.NO_IMPLIED_AXES],
    op.Custom: [c.custom(*_CUSTOM)],
}


def _padded(count: int) -> float:
    return sum(-(-count // lanes) * lanes for lanes in _LANES) / len(_LANES)


def _layer_work(n: Any) -> Work:
    if isinstance(n, op.BatchMatMul | op.FullyConnected):
        *rows, outputs = typical_sizes(n) or (1,)
        matrix = n.y if isinstance(n, op.BatchMatMul) else n.weights
        depth = math.prod(typical_sizes(matrix)[-2:]) // max(outputs, 1)
        kernel = "gemm" if is_weight(matrix) else "matmul"
        return Work(
            kernel, math.prod(rows) * _padded(outputs) * depth, bytes_moved(n), outputs * depth
        )
    _, height, width, depth = c.nhwc(n.filter)
    *image, outputs = (1, 1, 1, 1, *typical_sizes(n))[-4:]
    taps, pixels, channels = height * width, math.prod(image), c.nhwc(n.x)[3]
    if isinstance(n, op.TransposeConv):
        starts = elements(n.x) // max(depth, 1) * taps
        return Work("deconv", starts * depth * _padded(outputs), bytes_moved(n), starts)
    depth = 1 if isinstance(n, op.DepthwiseConv2D) else depth
    groups = max(channels // max(depth, 1), 1)
    if depth == 1 and outputs == channels and taps <= _DEPTHWISE_TAPS[-1]:
        tile = next(tile for tile in _DEPTHWISE_TAPS if tile >= taps)
        work = pixels * tile * _padded(outputs)
        return Work(f"depthwise {tile}", work, bytes_moved(n), image[1])
    depth += 0 if n.filter.type.dtype.is_float else -depth % _INT8_DEPTH
    work = pixels * groups * taps * depth * _padded(-(-outputs // groups))
    return Work(
        "conv" if groups == 1 else "grouped conv", work, bytes_moved(n), pixels * groups * taps
    )


def _delegated_work(n: Node) -> Work:
    match n:
        case _ if isinstance(n, (*_LAYERS, op.BatchMatMul)):
            return _layer_work(n)
        case op.View():
            return Work("view")
        case op.Pad():
            pixels = math.prod(typical_sizes(n)[:-1])
            return Work("view") if pads_convolution(n) else Work("pad", 0, bytes_moved(n), pixels)
        case op.Movement():
            joins = isinstance(n, op.Concatenation | op.Split)
            kernel = "transpose" if isinstance(n, op.Transpose) else "join" if joins else "copy"
            return Work(kernel, 0, bytes_moved(n), rows_copied(n))
        case op.Pool():
            return Work("pool", elements(n) * n.filter_height * n.filter_width, bytes_moved(n))
    rows = math.prod(typical_sizes(getattr(n, "x", n))[:-1])
    if isinstance(n, op.Reduce | op.Softmax):
        return Work("reduce" if isinstance(n, op.Reduce) else "softmax", 0, bytes_moved(n), rows)
    if isinstance(n, (*_FUNCTIONS, op.Resize)):
        return Work("function", 0, bytes_moved(n))
    broadcasts = any(x and elements(x) not in (1, elements(n)) for x in n.operands)
    return Work("arithmetic", 0, bytes_moved(n), rows * broadcasts)


def _builtin_work(n: Node) -> Work:
    """These prices include leaving the delegate and coming back."""
    if isinstance(n, op.View | op.Shape):
        return Work("builtin view")
    if isinstance(n, op.Gather | op.Concatenation | op.Pack | op.Unpack | op.Split | op.SplitV):
        return Work("builtin copy", 0, bytes_moved(n), rows_copied(n))
    if n.results and (count := macs(n)):
        # `macs` takes a dynamic axis for 1, and every other price takes it at a typical size.
        sized = n.x if isinstance(n, op.TransposeConv | op.Conv3DTranspose) else n.results[0]
        repeats = elements(sized) // max(math.prod(sized.type.declared_sizes()), 1)
        return Work("builtin layer", count * repeats, bytes_moved(n))
    rows = math.prod(typical_sizes(n.results[0])[:-1]) if n.results else 0
    return Work(f"builtin/{n.code.lower()}", 0, bytes_moved(n), rows)


def work(n: Node) -> Work:
    if _is_static(n):
        return Work("view")
    if LITERT_CPU.faults(n):
        return _builtin_work(n)
    found = _delegated_work(n)
    quantized = found.macs and any(x and x.type.quantization for x in n.operands[1:2])
    return found._replace(kernel=f"{found.kernel}/int8") if quantized else found


def _in_tflite(n: Node) -> str | None:
    return f"only Circle has {n.code}" if n.circle_only else None


LITERT_CPU = Target(
    "litert-cpu",
    _OPERATORS,
    [c.max_rank(6), _not_empty, _fixed_settings, c.clamps_only],
    cost=PriceList("litert-cpu", work),
    resizes=True,
    fallback=Target("litert", {Node: [_in_tflite], _TAKEN_AT_ANY_RANK: [c.max_rank(6)]}),
)
TARGETS = [LITERT_CPU]
