"""Small models at the edges of what tflite-micro's kernels take, one operator in each."""

import numpy as np

from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Input, Padding, i32
from circleopt.nodes.base import unattached
from circleopt.types import DType
from tests.support import model, tensor
from tests.targets.samples import SCALE, samples

DTYPES = ("f32", "i8", "u8", "i16", "i32", "i64", "bool")
_QUANTIZED = ("i8", "u8", "i16")
_BINARY = (
    op.Add, op.Sub, op.Mul, op.Div, op.FloorDiv, op.FloorMod, op.Maximum, op.Minimum,
    op.SquaredDifference, op.Equal, op.Less, op.Greater, op.LogicalAnd, op.PRelu,
)  # fmt: skip
_UNARY = (op.Abs, op.Relu, op.Relu6, op.HardSwish, op.Exp, op.Neg, op.Elu, op.Rsqrt, op.Floor)


def micro_samples(dtype, ranks=range(9)):
    """(label, function that makes the module) for each sample."""
    kit = _Kit(dtype)
    for name in samples(dtype)[1]:
        yield name, lambda name=name: alone(samples(dtype)[1][name])
    for rank in ranks:
        for name, make in _at_rank(kit, rank).items():
            yield f"{name}, rank {rank}", lambda make=make: alone(make())
    for name, make in {**_layers(kit), **_others(kit)}.items():
        yield name, lambda make=make: alone(make())


def alone(node):
    inputs = [leaf for leaf in unattached([node]) if isinstance(leaf, Input)]
    return model(inputs, list(node.results), "tflite")


class _Kit:
    def __init__(self, dtype):
        self.dtype, self.quantized = dtype, dtype in _QUANTIZED
        self.count = 0

    def x(self, *shape, scale=SCALE, dtype=None):
        self.count += 1
        dtype = dtype or self.dtype
        scale = scale if dtype in _QUANTIZED else None
        return tensor(*shape, dtype=dtype, scale=scale, name=f"x{self.count}")

    def type(self, scale=SCALE, zero_point=0):
        return Type(self.dtype, None, Quantization(scale, zero_point) if self.quantized else None)

    def unit(self, low):
        if self.dtype == "i16":
            return self.type(2**-15)
        return self.type((1 - low) / 256, -low * 128 - 128 * (self.dtype == "i8"))

    def weights(self, *shape, axis=None, dtype=None, zero_point=0):
        dtype = dtype or ("i8" if self.dtype == "i16" else self.dtype)
        scales = [SCALE] * (1 if axis is None else shape[axis])
        quantization = Quantization(scales, zero_point, axis or 0) if dtype != "f32" else None
        values = np.random.default_rng(shape).integers(0, 4, shape)
        return Const(values, type=Type(dtype, None, quantization))

    def bias(self, count, dtype=None):
        dtype = dtype or {"i8": "i32", "u8": "i32", "i16": "i64"}.get(self.dtype, self.dtype)
        quantization = Quantization(SCALE**2) if self.quantized else None
        return Const(np.arange(count) * 99, type=Type(dtype, None, quantization))


def _at_rank(k, rank):
    shape = [2, 3, 2, 2, 3, 2, 2, 2][:rank]
    other = [1 if axis % 2 else size for axis, size in enumerate(shape)]
    zeros, ones, last = [0] * rank, [1] * rank, rank - 1
    pads = np.ones((rank, 2), np.int32)

    def x():
        return k.x(*shape)

    made = {
        "Reshape": lambda: op.Reshape(x(), i32(shape[::-1])),
        "Reshape -1": lambda: op.Reshape(x(), i32([-1])),
        "ExpandDims": lambda: op.ExpandDims(x(), i32(-1)),
        "Squeeze": lambda: op.Squeeze(k.x(1, *shape), squeeze_dims=[0]),
        "Shape": lambda: op.Shape(x(), out_type=DType.INT32),
        "Pack": lambda: op.Pack([x(), x()], axis=-1),
        "AddN": lambda: op.AddN([x(), x()]),
        "Cast": lambda: op.Cast(x(), type=Type("f32")),
        "Fill": lambda: op.Fill(i32(shape), k.x()),
        "Logistic": lambda: op.Logistic(x(), type=k.unit(0)),
        "Tanh": lambda: op.Tanh(x(), type=k.unit(-1)),
        "LeakyRelu": lambda: op.LeakyRelu(x(), alpha=0.5),
        "Quantize": lambda: op.Quantize(x(), type=Type("i8", None, Quantization(0.25))),
        "Dequantize": lambda: op.Dequantize(x()),
        "SelectV2": lambda: op.SelectV2(k.x(*shape, dtype="bool"), x(), x()),
        "SelectV2 broadcast": lambda: op.SelectV2(k.x(*other, dtype="bool"), x(), k.x()),
        **{cls.__name__: lambda cls=cls: cls(x()) for cls in _UNARY},
        **{cls.__name__: lambda cls=cls: cls(x(), x()) for cls in _BINARY},
        **{f"{c.__name__} broadcast": lambda c=c: c(x(), k.x(*other)) for c in _BINARY},
        **{f"{c.__name__} scalar": lambda c=c: c(x(), k.x()) for c in _BINARY},
        **{f"{c.__name__} grows": lambda c=c: c(k.x(*other[1:]), x()) for c in _BINARY},
    }
    if not rank:
        return made
    for cls in (op.Mean, op.Sum, op.ReduceMax, op.ReduceMin, op.ReduceAll):
        made[cls.__name__] = lambda cls=cls: cls(x(), i32([-1]), keep_dims=True)
        made[f"{cls.__name__} of all"] = lambda cls=cls: cls(x(), i32(range(rank)))
    return made | {
        "Transpose": lambda: op.Transpose(x(), i32(range(rank)[::-1])),
        "Slice": lambda: op.Slice(x(), i32(ones), i32(ones)),
        "Slice -1": lambda: op.Slice(x(), i32(ones), i32([-1] * rank)),
        "StridedSlice": lambda: op.StridedSlice(x(), i32(zeros), i32(shape), i32([2] * rank)),
        "StridedSlice short": lambda: op.StridedSlice(x(), i32([1]), i32([2]), i32([1])),
        "StridedSlice shrink": lambda: op.StridedSlice(
            x(), i32(ones), i32(shape), i32(ones), shrink_axis_mask=1
        ),
        "StridedSlice back": lambda: op.StridedSlice(
            x(), i32([-1] * rank), i32(zeros), i32([-1] * rank), end_mask=1
        ),
        "Pad": lambda: op.Pad(x(), Const(pads)),
        "PadV2": lambda: op.PadV2(x(), Const(pads), Const(np.ones(()), type=k.type())),
        "MirrorPad": lambda: op.MirrorPad(x(), Const(pads)),
        "BroadcastTo": lambda: op.BroadcastTo(k.x(*other), i32(shape)),
        "Concatenation": lambda: op.Concatenation([x(), x()], axis=-1),
        "Unpack": lambda: op.Unpack(x(), num=shape[-1], axis=-1),
        "Split": lambda: op.Split(i32(0), x(), num_splits=2),
        "SplitV -1": lambda: op.SplitV(x(), i32([1, -1]), i32(-1), num_splits=2),
        "ReverseV2": lambda: op.ReverseV2(x(), i32([last])),
        "Gather": lambda: op.Gather(x(), i32([1, 0, 1]), axis=-1),
        "Gather scalar": lambda: op.Gather(x(), i32(1), axis=0),
        "GatherNd": lambda: op.GatherNd(x(), i32([[1], [0]])),
        "GatherNd whole": lambda: op.GatherNd(x(), i32([ones, zeros])),
        "EmbeddingLookup": lambda: op.EmbeddingLookup(i32([1, 0, 1]), x()),
        "DynamicUpdateSlice": lambda: op.DynamicUpdateSlice(x(), k.x(*other), i32(zeros)),
        "ArgMax": lambda: op.ArgMax(x(), i32(-1), output_type=DType.INT32),
        "Cumsum": lambda: op.Cumsum(x(), i32(-1), exclusive=True, reverse=True),
        "Softmax": lambda: op.Softmax(x(), beta=1.0, type=k.unit(0)),
        "LogSoftmax": lambda: op.LogSoftmax(x(), type=k.type(16 / 256, 127)),
        "L2Normalization": lambda: op.L2Normalization(x(), type=k.unit(-1)),
        "BatchMatMul": lambda: op.BatchMatMul(x(), k.x(shape[-1], 3)),
        "BatchMatMul adjoint": lambda: op.BatchMatMul(x(), x(), adj_x=True),
        "BatchMatMul adjoint y": lambda: op.BatchMatMul(x(), x(), adj_y=True),
        "FullyConnected": lambda: op.FullyConnected(x(), k.weights(3, shape[-1]), type=k.type()),
        "FullyConnected keeps": lambda: op.FullyConnected(
            x(), k.weights(3, shape[-1]), k.bias(3), keep_num_dims=True, type=k.type()
        ),
    }


def _layers(k):
    same = {"type": k.type(0.25)}

    def x():
        return k.x(1, 5, 6, 4)

    def conv(filter=None, bias=None, **options):
        filter = filter or k.weights(6, 3, 3, 4, axis=0)
        return op.Conv2D(x(), filter, bias or k.bias(6), **{**same, **options})

    def depthwise(count=8, stated=2, **options):
        filter = k.weights(1, 3, 3, count, axis=3, **options)
        return op.DepthwiseConv2D(x(), filter, k.bias(count), depth_multiplier=stated, **same)

    def dense(weights=None, bias=None, **options):
        return op.FullyConnected(k.x(2, 4), weights or k.weights(6, 4), bias, **same, **options)

    def upsample(bias=None, filter=None, **options):
        filter = filter or k.weights(6, 3, 3, 4, axis=0)
        strides = {"stride_h": 2, "stride_w": 2}
        return op.TransposeConv(
            i32([1, 10, 12, 6]), filter, x(), bias, **strides, **same, **options
        )

    def unbiased(n, count):
        return n.with_fields(bias=None, type=n.type).with_fields(
            extras={"version": 3, "operand_count": count}
        )

    window = {"filter_height": 2, "filter_width": 3, "padding": Padding.SAME}
    made = {
        "Conv2D grouped": lambda: conv(k.weights(6, 3, 3, 2, axis=0)),
        "Conv2D dilated": lambda: conv(dilation_h_factor=2, stride_w=2),
        "Conv2D int4": lambda: conv(k.weights(6, 3, 3, 4, axis=0, dtype="i4")),
        "Conv2D int8 weights": lambda: conv(k.weights(6, 3, 3, 4, axis=0, dtype="i8")),
        "Conv2D int32 bias": lambda: conv(bias=k.bias(6, "i32")),
        "Conv2D fed filter": lambda: conv(k.x(6, 3, 3, 4)),
        "Conv2D two operands": lambda: unbiased(conv(), 2),
        "Conv2D bias -1": lambda: unbiased(conv(), 3),
        "DepthwiseConv2D twice": depthwise,
        "DepthwiseConv2D multiplier 0": lambda: depthwise(4, 0),
        "DepthwiseConv2D multiplier too low": lambda: depthwise(8, 1),
        "DepthwiseConv2D int4": lambda: depthwise(dtype="i4"),
        "DepthwiseConv2D two operands": lambda: unbiased(depthwise(), 2),
        "DepthwiseConv2D bias -1": lambda: unbiased(depthwise(), 3),
        "FullyConnected per channel": lambda: dense(k.weights(6, 4, axis=0), k.bias(6)),
        "FullyConnected int4": lambda: dense(k.weights(6, 4, dtype="i4")),
        "FullyConnected int4 per channel": lambda: dense(k.weights(6, 4, axis=0, dtype="i4")),
        "FullyConnected int32 bias": lambda: dense(bias=k.bias(6, "i32")),
        "FullyConnected offset weights": lambda: dense(k.weights(6, 4, zero_point=1)),
        "FullyConnected fed weights": lambda: dense(k.x(6, 4)),
        "FullyConnected flattens": lambda: dense(k.weights(6, 8)),
        "FullyConnected splits rows": lambda: dense(k.weights(6, 2)),
        "TransposeConv no bias": upsample,
        "TransposeConv int32 bias": lambda: upsample(k.bias(6, "i32")),
        "TransposeConv int4": lambda: upsample(filter=k.weights(6, 3, 3, 4, dtype="i4")),
        "L2Pool2D": lambda: op.L2Pool2D(x(), **window),
        "AveragePool2D rescales": lambda: op.AveragePool2D(x(), **window, **same),
        "MaxPool2D rescales": lambda: op.MaxPool2D(x(), **window, **same),
    }
    for act in (Act.RELU6, Act.RELU_N1_TO_1, Act.TANH):
        fused = {"fused_activation_function": act}
        made |= {
            f"Conv2D {act.name}": lambda fused=fused: conv(**fused),
            f"FullyConnected {act.name}": lambda fused=fused: dense(**fused),
            f"TransposeConv {act.name}": lambda fused=fused: upsample(**fused),
            f"MaxPool2D {act.name}": lambda fused=fused: op.MaxPool2D(x(), **window, **fused),
        }
        for cls in (op.Add, op.Sub, op.Mul, op.Div):
            made[f"{cls.__name__} {act.name}"] = lambda cls=cls, fused=fused: cls(x(), x(), **fused)
    return made


def _others(k):
    def x():
        return k.x(1, 4, 4, 4)

    def longs(values):
        return Const(np.array(values, np.int64))

    def computed(values):
        return op.Maximum(i32(values), i32(values))

    whole, zeros, pads = [1, 4, 4, 4], [0] * 4, [[0, 0], [1, 1], [1, 1], [0, 0]]
    made = {
        "Reshape by option": lambda: op.Reshape(x(), new_shape=[4, -1]),
        "Reshape computed": lambda: op.Reshape(x(), computed([4, 16]), type=k.x(4, 16).type),
        "Squeeze all": lambda: op.Squeeze(x()),
        "Split into one": lambda: op.Split(i32(1), x(), num_splits=1),
        "SplitV into one": lambda: op.SplitV(x(), i32([4]), i32(1), num_splits=1),
        "SplitV int64": lambda: op.SplitV(x(), longs([1, 3]), i32(1), num_splits=2),
        "Unpack into one": lambda: op.Unpack(x(), num=1, axis=0),
        "Pack of one": lambda: op.Pack([x()], axis=0),
        "Pack of 12": lambda: op.Pack([x()] * 12, axis=0),
        "AddN of 12": lambda: op.AddN([x()] * 12),
        "Concatenation of one": lambda: op.Concatenation([x()], axis=1),
        "Concatenation of 11": lambda: op.Concatenation([x()] * 11, axis=1),
        "Concatenation rescales": lambda: op.Concatenation(
            [x(), k.x(1, 4, 4, 4, scale=0.25)], axis=1, type=k.type()
        ),
        "AddN rescales": lambda: op.AddN([x(), k.x(1, 4, 4, 4, scale=0.25)], type=k.type()),
        "Slice int64": lambda: op.Slice(x(), longs(zeros), longs([1, 2, 2, 2])),
        "Slice computed": lambda: op.Slice(x(), computed(zeros), i32(whole), type=x().type),
        "StridedSlice int64": lambda: op.StridedSlice(
            x(), longs(zeros), longs([1, 2, 2, 2]), longs([1] * 4)
        ),
        "StridedSlice offset": lambda: op.StridedSlice(
            x(), i32([0, 1, 1, 1]), i32([1, 2, 2, 2]), i32([1] * 4), offset=True
        ),
        "StridedSlice new axis": lambda: op.StridedSlice(
            x(), i32(zeros), i32(whole), i32([1] * 4), new_axis_mask=2
        ),
        "StridedSlice ellipsis": lambda: op.StridedSlice(
            x(), i32(zeros), i32([1, 4, 2, 2]), i32([1] * 4), ellipsis_mask=2
        ),
        "Pad int64": lambda: op.Pad(x(), longs(pads)),
        "MirrorPad int64": lambda: op.MirrorPad(x(), longs(pads)),
        "Transpose negative": lambda: op.Transpose(x(), i32([0, -1, 1, 2])),
        "BroadcastTo int64": lambda: op.BroadcastTo(x(), longs([2, 4, 4, 4])),
        "BroadcastArgs": lambda: op.BroadcastArgs(i32([1, 3]), i32([2, 1])),
        "ExpandDims int64": lambda: op.ExpandDims(x(), longs(1)),
        "Shape int64": lambda: op.Shape(x(), out_type=DType.INT64),
        "ArgMax int64": lambda: op.ArgMax(x(), i32(1), output_type=DType.INT64),
        "ArgMin int64 axis": lambda: op.ArgMin(x(), longs(1), output_type=DType.INT32),
        "Gather int64": lambda: op.Gather(x(), longs([1]), axis=1),
        "Gather batched": lambda: op.Gather(k.x(2, 4), i32([[1], [0]]), axis=1, batch_dims=1),
        "ReverseV2 two axes": lambda: op.ReverseV2(x(), i32([1, 2])),
        "ReverseV2 apart": lambda: op.ReverseV2(x(), i32([1, 3])),
        "ReverseV2 negative": lambda: op.ReverseV2(x(), i32([-1])),
        "Mean scalar axis": lambda: op.Mean(x(), i32(1)),
        "Mean of the image": lambda: op.Mean(x(), i32([2, 1]), keep_dims=True),
        "Mean int64": lambda: op.Mean(x(), longs([1])),
        "Softmax to int16": lambda: op.Softmax(
            x(), beta=1.0, type=Type("i16", None, Quantization(2**-16, -32768))
        ),
        "SpaceToBatchNd padded": lambda: op.SpaceToBatchNd(x(), i32([2, 2]), i32(pads[1:3])),
        "SpaceToBatchNd rank 3": lambda: op.SpaceToBatchNd(k.x(1, 4, 2), i32([2]), i32(pads[1:2])),
        "BatchToSpaceNd": lambda: op.BatchToSpaceNd(k.x(4, 3, 3, 2), i32([2, 2]), i32(pads[1:3])),
        "Add of a dynamic axis": lambda: op.Add(k.x(1, None, 3), k.x(3)),
        "Pad of a dynamic axis": lambda: op.Pad(k.x(None, None, 3, 2), i32(pads)),
        "Concatenation of dynamic axes": lambda: op.Concatenation([k.x(None, 2), k.x(None, 2)]),
        "Reshape of a dynamic axis": lambda: op.Reshape(k.x(None, 6), i32([-1, 2])),
        "Add of nothing": lambda: op.Add(k.x(0, 3), k.x(3)),
    }
    for cls in (op.ResizeBilinear, op.ResizeNearestNeighbor):
        for option in ("align_corners", "half_pixel_centers"):
            made[f"{cls.__name__} {option}"] = lambda cls=cls, option=option: cls(
                x(), i32([7, 5]), **{option: True}
            )
    for cls in (op.Relu, op.Relu6, op.Abs, op.HardSwish, op.Elu):
        made[f"{cls.__name__} rescales"] = lambda cls=cls: cls(x(), type=k.type(0.25))
    for cls in (op.Mean, op.Sum, op.ReduceMax):
        made[f"{cls.__name__} rescales"] = lambda cls=cls: cls(x(), i32([1]), type=k.type(0.25))
    for dtype in (*DTYPES, "u32", "f16"):
        quantized = Type(dtype, None, Quantization(0.25))
        made[f"Cast to {dtype}"] = lambda dtype=dtype: op.Cast(x(), type=Type(dtype))
        made[f"Quantize to {dtype}"] = lambda type=quantized: op.Quantize(x(), type=type)
    return made
