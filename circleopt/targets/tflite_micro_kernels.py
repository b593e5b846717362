"""What each of tflite-micro's reference kernels takes from the arena, beside its tensors.

Sizes are those of its Python package: 64-bit pointers, built with compression.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.shapes import at_placeholders, placeholders, shape_of
from circleopt.nodes import Node
from circleopt.nodes.base import OPERATORS
from circleopt.targets.constraints import sizes
from circleopt.types import DType, dim

POINTER = 8
EVAL_TENSOR = 24

_INTEGERS = (DType.INT8, DType.INT16)
_ELEMENT_BYTES = {DType.INT4: 1, DType.RESOURCE: 4}

# The size and alignment of the parsed options.
_OPTIONS: dict[tuple[int, int], tuple[type[Node], ...]] = {
    (1, 1): (op.Reduce,),
    (2, 1): (op.Cumsum, op.Resize),
    (3, 1): (op.BatchMatMul,),
    (4, 4): (
        op.ArgMax, op.ArgMin, op.CallOnce, op.DepthToSpace, op.Div, op.L2Normalization,
        op.LeakyRelu, op.MirrorPad, op.Mul, op.Shape, op.Softmax, op.SpaceToDepth, op.Split,
        op.SplitV,
    ),
    (8, 4): (
        op.Add, op.Cast, op.Concatenation, op.Gather, op.If, op.Pack, op.Sub, op.Unpack, op.While,
    ),
    (12, 4): (op.Svdf,),
    (16, 4): (op.UnidirectionalSequenceLstm,),
    (16, 8): (op.VarHandle,),
    (20, 4): (op.TransposeConv,),
    (24, 4): (op.StridedSlice,),
    (28, 4): (op.Conv2D, op.DepthwiseConv2D),
    (32, 8): (op.FullyConnected,),
    (36, 4): (op.Reshape, op.Squeeze),
    (40, 4): (op.Pool,),
}  # fmt: skip

# What a kernel's Init allocates.
_STATE: dict[int, tuple[type[Node], ...]] = {
    4: (op.AssignVariable, op.L2Normalization, op.SpaceToBatchNd, op.VarHandle),
    8: (op.CallOnce, op.If, op.Relu6, op.While),
    16: (op.Logistic, op.Tanh),
    20: (op.HardSwish, op.MirrorPad),
    24: (op.LeakyRelu,),
    28: (op.Abs, op.Div, op.PRelu, op.Relu, op.Rsqrt),
    32: (op.AveragePool2D, op.BatchMatMul, op.Comparison, op.Dequantize, op.MaxPool2D, op.Quantize),
    36: (op.Mul, op.Svdf),
    44: (op.Reduce,),
    52: (op.Sub,),
    56: (op.Pad, op.PadV2),
    60: (op.Add,),
    72: (op.FullyConnected,),
    80: (op.Concatenation, op.Conv2D, op.DepthwiseConv2D, op.Softmax),
    84: (op.StridedSlice,),
    88: (op.TransposeConv,),
    112: (op.SquaredDifference,),
    256: (op.Elu,),
    688: (op.UnidirectionalSequenceLstm,),
}


class Needs(NamedTuple):
    """Buffers, in the order asked for. Scratch is needed only while the operator runs."""

    initial: Sequence[int] = ()
    prepared: Sequence[int] = ()
    scratch: Sequence[int] = ()


def _by_class(table: dict[Any, tuple[type[Node], ...]]) -> dict[type, Any]:
    return {
        cls: value
        for cls in OPERATORS.values()
        for value, classes in table.items()
        if issubclass(cls, classes)
    }


OPTIONS: dict[type, tuple[int, int]] = _by_class(_OPTIONS)
_STATES: dict[type, int] = _by_class(_STATE)


def stored_sizes(tensor: Node) -> tuple[int, ...]:
    """The shape in the file. The runtime knows no other, whatever the signature says."""
    shape = sizes(tensor)
    if None not in map(dim.declared, shape_of(tensor)):
        return shape
    if "stored_shape" in tensor.extras:
        stored: tuple[int, ...] = (tensor.extras["stored_shape"] or {}).get("shape") or ()
        if len(stored) == len(shape) and min(stored) >= 0:
            return stored
    given = placeholders(tensor.graph.inputs if tensor.graph else ())
    return at_placeholders(map(dim.as_declared, shape_of(tensor)), given)


def tensor_bytes(tensor: Node) -> int:
    dtype = tensor.type.dtype
    if dtype in _ELEMENT_BYTES or tensor.type.static_shape is None:
        return _elements(tensor) * _ELEMENT_BYTES.get(dtype, dtype.bits // 8)
    return tensor.type.byte_count()


def needs(n: Node) -> Needs:
    if isinstance(n, op.Custom):
        try:
            return _custom(n)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return Needs()  # the kernel will not get far with such options either
    state = _STATES.get(type(n))
    prepared, scratch = _prepared(n)
    compressed = [tensor_bytes(x) for x in n.operands if type(x) is op.Encoded]
    return Needs((state,) if state else (), prepared, (*scratch, *compressed))


def _elements(tensor: Node) -> int:
    return math.prod(stored_sizes(tensor))


def _size(tensor: Node | None, axis: int) -> int:
    shape = stored_sizes(tensor) if tensor else ()
    return shape[axis] if -len(shape) <= axis < len(shape) else 1


def _dims(tensor: Node) -> int:
    """A writable copy of a shape."""
    return 4 + 4 * (tensor.type.rank or 0)


def _unpacked(weights: Node) -> list[int]:
    return [_elements(weights)] if weights.type.dtype is DType.INT4 else []


def _prepared(n: Node) -> tuple[Sequence[int], Sequence[int]]:
    """The persistent and the scratch buffers that a kernel's Prepare asks for."""
    match n:
        case op.Conv2D() | op.DepthwiseConv2D():
            channels = _size(n.filter, 0 if isinstance(n, op.Conv2D) else 3)
            return [4 * channels] * 2, _unpacked(n.filter)
        case op.FullyConnected():
            scales = n.weights.type.quantization
            by_channel = scales and scales.per_axis and n.x.type.dtype is not DType.FLOAT32
            return [4 * _size(n.weights, 0)] * 2 if by_channel else [], _unpacked(n.weights)
        case op.TransposeConv():
            sums = [4 * tensor_bytes(n)] if n.x.type.dtype in _INTEGERS else []
            if n.bias and n.bias.type.dtype is DType.INT16:
                sums.insert(1, 8 * _elements(n.bias))
            return [4 * _size(n.filter, 0)] * 2, sums
        case op.BatchMatMul():
            kept = [28] if n.x.type.dtype in _INTEGERS else []
            for x in [n.x] * n.adj_x + [n.y] * (not n.adj_y):
                kept += [EVAL_TENSOR, _dims(x), tensor_bytes(x)]
            return [*kept, _dims(n)], []
        case op.Reduce():
            summed = isinstance(n, op.Mean | op.Sum) and n.x.type.dtype in _INTEGERS
            return [], [4 * _elements(n)] * summed + [_dims(n.x) - 4, 4 * _elements(n.axes)]
        case op.Gather() | op.GatherNd() | op.DepthToSpace() | op.SpaceToDepth() | op.L2Pool2D():
            return [_dims(n)], []
        case op.EmbeddingLookup():
            return [_dims(n), 16], []
        case op.MirrorPad():
            return [], [_dims(n.x) - 4] * 2
        case op.AddN():
            return [40] * (n.type.dtype is DType.INT8), [POINTER * len(n.xs)]
        case op.Cumsum() | op.LogSoftmax() if n.type.dtype is DType.INT8:
            return [36 if isinstance(n, op.Cumsum) else 40], []
        case op.Softmax() if n.x.type.dtype is DType.INT16:
            return [1026] * 2, []
        case op.SelectV2():
            return [1], []
        case op.Svdf():
            sums = [4 * _size(n.x, 0) * _size(n.feature_weights, 0)]
            return [], sums + [4 * _elements(n)] * (n.x.type.dtype is DType.INT8)
        case op.UnidirectionalSequenceLstm() if len(n.operands) > 19 and (cell := n.operands[19]):
            return [], [tensor_bytes(cell)] * 4
    return (), ()


_SIGNAL_STATE = {"Energy": 8, "FilterBankLog": 8, "PCAN": 4, "Window": 8}
_RING = 40  # a circular buffer, before its samples, which it holds twice


def _custom(n: op.Custom) -> Needs:
    name = n.custom_code.removeprefix("Signal")
    if name in _SIGNAL_STATE:
        return Needs([_SIGNAL_STATE[name]])
    x = n.operands[0]
    if x is None:
        return Needs()
    rows = _elements(x) // _size(x, -1)
    match name:
        case "CIRCULAR_BUFFER":
            return Needs([8])
        case "TFLM_DECODE":  # no decoder's state is larger than this
            return Needs([], [POINTER * len(n.results), *[128] * len(n.results)])
        case "TFLite_Detection_PostProcess":
            boxes, most = _size(x, 1), _option(n, "max_detections")
            classes, scores = _option(n, "num_classes"), _size(n.operands[1], 2)
            words = [4, scores, 1, 1, most, most, 1, most, max(classes, most), min(boxes, most)]
            return Needs([112], [], [boxes, *(4 * boxes * count for count in words)])
        case "Rfft" | "Irfft":
            length, width = _option(n, "fft_length"), x.type.dtype.bits // 8
            twiddles = 288 + 2 * width * (length // 2 + length // 2 * 3 // 2)
            if name == "Irfft":
                return Needs([32, twiddles])
            return Needs([48, twiddles], [], [length * width])
        case "FilterBank":
            return Needs([64, 8 * (_option(n, "num_channels") + 1)])
        case "FilterBankSpectralSubtraction":
            return Needs([56, 4 * _option(n, "num_channels")])
        case "Delay":
            ring = _RING + 4 * (_size(x, -1) + _option(n, "delay_length"))
            return Needs([32], [POINTER * rows] * 2 + [ring] * rows)
        case "Framer":
            step = _option(n, "frame_step")
            ring = _RING + 4 * -(-_option(n, "frame_size") // step) * step
            return Needs([40], [POINTER * rows] * 2 + [ring] * rows)
        case "OverlapAdd":
            rows //= _size(x, -2)
            return Needs([32], [POINTER * rows] + [_size(x, -1) * x.type.dtype.bits // 8] * rows)
        case "Stacker":
            frames = _option(n, "stacker_left_context") + _option(n, "stacker_right_context") + 1
            return Needs([56, _RING + 4 * frames * _option(n, "num_channels")])
    return Needs()


def _option(n: op.Custom, name: str) -> int:
    from flatbuffers import flexbuffers

    return max(0, int(flexbuffers.GetRoot(n.custom_options or b"").AsMap[name].AsInt))
