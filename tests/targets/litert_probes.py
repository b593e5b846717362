"""A small use of each of LiteRT's kernels, to find out by running it which types it takes.

`python -m tests.targets.litert_probes` prints what this LiteRT takes.
"""

import contextlib
from collections import defaultdict
from functools import cache

import numpy as np

from circleopt import nodes as op
from circleopt.errors import CircleOptError
from circleopt.nodes import Const, Padding, i32
from circleopt.nodes.base import OPERATORS
from circleopt.types import DType, Quantization, Type
from tests.support import model, run, to_bytes

PLAIN = "f32 f16 bf16 f64 bool i8 u8 i16 u16 i32 u32 i64 u64"
QUANTIZED = "i8 u8 i16"
STEP = 1 / 4
_FIXED_RANGES = {  # these kernels dictate their result's scale
    op.Logistic: (0, 1), op.Softmax: (0, 1), op.Tanh: (-1, 1), op.L2Normalization: (-1, 1),
}  # fmt: skip
_STRIDES = {"stride_h": 1, "stride_w": 1, "padding": Padding.VALID}
_IMAGE = 1, 2, 2, 4


def _of_family(family):
    return [cls for cls in OPERATORS.values() if issubclass(cls, family)]


def _calls(t, w, bias):
    """Operands and options by class. `t` makes an input, `w` weights, and `bias` a bias."""
    mask = Const(np.array([True, False, True]))
    return {
        op.Unary: lambda: [t(2, 3)],
        op.Binary: lambda: [t(2, 3), t(3)],
        op.Atan2: lambda: [t(3), t(3)],
        op.AddN: lambda: [[t(3), t(3)]],
        op.LeakyRelu: lambda: [t(2, 3), {"alpha": 2.0}],
        op.Cast: lambda: [t(2, 3), {"type": Type("f32")}],
        op.Quantize: lambda: [t(3), {"type": Type("i8", None, Quantization(STEP))}],
        op.Select: lambda: [mask, t(3), t(3)],
        op.SelectV2: lambda: [mask, t(2, 3), t(3)],
        op.Rowwise: lambda: [t(2, 3)],
        op.Reduce: lambda: [t(3, 2), i32([1])],
        op.ArgMax: lambda: [t(2, 3), i32(1), {"output_type": DType.INT32}],
        op.ArgMin: lambda: [t(2, 3), i32(1), {"output_type": DType.INT32}],
        op.Cumsum: lambda: [t(2, 3), i32(1)],
        op.Conv2D: lambda: [t(1, 2, 2, 2), w(2, 1, 1, 2), bias(2), _STRIDES],
        op.DepthwiseConv2D: lambda: [t(*_IMAGE), w(1, 1, 1, 4), bias(4), _STRIDES],
        op.TransposeConv: lambda: [i32([1, 2, 2, 2]), w(2, 1, 1, 2), t(1, 2, 2, 2), _STRIDES],
        op.FullyConnected: lambda: [t(3, 2), w(3, 2), bias(3)],
        op.BatchMatMul: lambda: [t(3, 2), t(2, 3)],
        op.Pool: lambda: [t(*_IMAGE), {"filter_height": 2, "filter_width": 2, **_STRIDES}],
        op.Resize: lambda: [t(*_IMAGE), i32([4, 4])],
        op.Reshape: lambda: [t(2, 3), i32([6])],
        op.Transpose: lambda: [t(2, 3), i32([1, 0])],
        op.BroadcastTo: lambda: [t(3), i32([2, 3])],
        op.Tile: lambda: [t(3), i32([2])],
        op.ReverseV2: lambda: [t(3), i32([0])],
        op.ReverseSequence: lambda: [t(2, 3), i32([2, 3]), {"seq_dim": 1}],
        op.Slice: lambda: [t(3), i32([1]), i32([2])],
        op.StridedSlice: lambda: [t(3), i32([0]), i32([3]), i32([2])],
        op.Gather: lambda: [t(3), i32([2, 0])],
        op.GatherNd: lambda: [t(3), i32([[2], [0]])],
        op.EmbeddingLookup: lambda: [i32([1, 0]), t(2, 3)],
        op.Padded: lambda: [t(3), i32([[1, 1]])],
        op.DepthToSpace: lambda: [t(*_IMAGE), {"block_size": 2}],
        op.SpaceToDepth: lambda: [t(*_IMAGE), {"block_size": 2}],
        op.SpaceToBatchNd: lambda: [t(*_IMAGE), i32([2, 2]), i32([[0, 0], [0, 0]])],
        op.BatchToSpaceNd: lambda: [t(4, 1, 1, 2), i32([2, 2]), i32([[0, 0], [0, 0]])],
        op.DynamicUpdateSlice: lambda: [t(3), t(2), i32([1])],
        op.Concatenation: lambda: [[t(3), t(2)]],
        op.Pack: lambda: [[t(3), t(3)]],
        op.Unpack: lambda: [t(2, 3), {"num": 2}],
        op.Split: lambda: [i32(0), t(4), {"num_splits": 2}],
        op.SplitV: lambda: [t(3), i32([1, 2]), i32(0), {"num_splits": 2}],
        op.Fill: lambda: [i32([2]), t()],
        op.Range: lambda: [w(), t(), w()],
        op.Where: lambda: [t(2, 3)],
        op.ScatterNd: lambda: [i32([[2], [0]]), t(2), i32([3])],
        op.UnsortedSegment: lambda: [t(3), i32([0, 1, 0]), i32(2)],
        op.TopKV2: lambda: [t(3), i32(2)],
        op.Unique: lambda: [t(6), {"idx_out_type": DType.INT32}],
    }


_UNPROBED = (op.FakeQuant, op.Bucketize, op.ComplexAbs, op.Imag, op.Real, op.RmsNorm)
_ON_BOOLS = (op.LogicalAnd, op.LogicalOr, op.LogicalNot, op.ReduceAny, op.ReduceAll)
_ON_INTEGERS = (op.BitwiseXor, op.RightShift)
_FAMILIES = _calls(None, None, None)
PROBED = [c for c in _of_family(tuple(_FAMILIES)) if not issubclass(c, _UNPROBED)]


def type_of(name, quantized, low=-24, high=40):
    dtype = DType(name)
    if not quantized:
        return Type(dtype)
    if dtype is DType.INT16:
        return Type(dtype, None, Quantization(high / 32768))
    scale = (high - low) / 256
    return Type(dtype, None, Quantization(scale, int(np.iinfo(dtype.numpy).min - low / scale)))


def _stored(values, type):
    if found := type.quantization:
        values = np.round(values / found.scales[0]) + found.zero_points[0]
    return np.asarray(values).astype(type.dtype.numpy)


def _results(cls, type, largest):
    """The real values that it gives for the numbers from 1 to `largest`."""
    inputs, arrays = [], []

    def t(*shape):
        values = np.arange(int(np.prod(shape))) + 2 * len(inputs) + 2
        inputs.append(op.Input(name=f"x{len(inputs)}", type=type.with_shape(shape)))
        arrays.append(_stored(values.reshape(shape) % largest + 1, type))
        return inputs[-1]

    def w(*shape):
        signed = type.quantization and type.dtype is not DType.UINT8
        own = Type("i8", None, Quantization(STEP)) if signed else type
        return Const(_stored(np.ones(shape), own), type=own)

    def bias(count):
        if not type.quantization:
            return w(count)
        scale = type.quantization.scales[0] * STEP
        dtype = "i64" if type.dtype is DType.INT16 else "i32"
        return Const(np.full(count, round(1 / scale)), type=Type(dtype, None, Quantization(scale)))

    calls = _calls(t, w, bias)
    operands = next(calls[base] for base in cls.__mro__ if base in calls)()
    options = dict(operands.pop()) if isinstance(operands[-1], dict) else {}
    if type.quantization and cls in _FIXED_RANGES:
        options["type"] = type_of(type.dtype, True, *_FIXED_RANGES[cls])
    elif type.quantization and cls is op.LogSoftmax:
        options["type"] = type_of(type.dtype, True, -16 + 1 / 16, 1 / 16)
    module = model(inputs, list(cls(*operands, **options).results))
    content = to_bytes(module, "tflite")
    for output, array in zip(module.main.outputs, run(content, arrays), strict=True):
        found = output.x.type.quantization
        array = array.astype(np.float64)
        yield (array - found.zero_points[0]) * found.scales[0] if found else array


@cache
def _reference(cls, largest):
    main = "bool" if cls in _ON_BOOLS else "i32" if cls in _ON_INTEGERS else "f32"
    return list(_results(op.Cast if cls is op.Dequantize else cls, Type(main), largest))


def works(cls, type):
    """Whether the kernel takes this type and answers as it does for its main one."""
    largest = 1 if type.dtype is DType.BOOL else 3
    if cls is op.Dequantize and type.dtype.is_integer and not type.quantization:
        return False  # it has no scale
    if cls is op.Cast and type.quantization:
        return False  # it ignores the scale
    with contextlib.suppress(CircleOptError):
        actual = list(_results(cls, type, largest))
        truncates = cls in (op.Div, op.Mean, op.AveragePool2D) and type.dtype.is_integer
        tolerance = 1.5 * STEP if type.quantization else 0.99 if truncates else 0.05
        for got, want in zip(actual, _reference(cls, largest), strict=True):
            if type.dtype.name.startswith("U") and not type.quantization:
                got, want = got[want >= 0], want[want >= 0]
            if got.shape != want.shape or not np.allclose(got, want, 0.01, tolerance):
                return False
        return True
    return False


if __name__ == "__main__":
    rows = defaultdict(list)
    for cls in PROBED:
        row = [
            " ".join(name for name in names.split() if works(cls, type_of(name, quantized)))
            for names, quantized in ((PLAIN, False), (QUANTIZED, True))
        ]
        rows[tuple(row)].append(cls.__name__)
    for row, names in sorted(rows.items()):
        print(row, *names)
