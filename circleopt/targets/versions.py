"""The lowest operator version that covers what a node does, after LiteRT's op_version.cc."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.shapes import rank_of
from circleopt.analysis.windows import group_count
from circleopt.nodes import Act, Node
from circleopt.types import DType

# The version that brought each element type of an operator's data operand.
_BY_DTYPE: dict[str, dict[str, int]] = {
    "ABS": {"i8": 2, "u8": 2, "i16": 3, "i32": 5},
    "ADD": {"i8": 2, "i64": 4, "f16": 6},
    "ARG_MAX ARG_MIN": {"i8": 2, "bool": 3},
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL GREATER_EQUAL LESS LOGISTIC TANH MEAN MIRROR_PAD "
    "REDUCE_MAX REDUCE_MIN RELU6 RSQRT TOPK_V2": {"i8": 2, "i16": 3},
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {
        "i8": 2,
        "i16": 4,
    },
    "BROADCAST_TO": {"i8": 3, "i16": 3, "f8": 4},
    "CONCATENATION": {"i8": 2, "i16": 3, "u32": 4, "i4": 5, "f16": 6, "f8": 7},
    "CONV_2D DEPTHWISE_CONV_2D SVDF": {"i8": 3},
    "COS SIN": {"f16": 2},
    "DEPTH_TO_SPACE SPACE_TO_DEPTH GREATER LESS_EQUAL L2_NORMALIZATION LOG_SOFTMAX SUM "
    "SQUARED_DIFFERENCE": {"i8": 2},
    "DEQUANTIZE": {"i8": 2, "i16": 3, "f16": 3, "i4": 6, "i2": 7, "u4": 8, "f8": 9},
    "DYNAMIC_UPDATE_SLICE": {"f16": 3, "i16": 4, "i4": 5, "bf16": 6},
    "EQUAL": {"i8": 2, "string": 3, "i16": 5},
    "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": {"i8": 2, "i16": 2},
    "FILL": {"bool": 2, "string": 2, "i8": 3, "i16": 3, "f16": 4, "f8": 5},
    "FLOOR_DIV": {"f32": 2, "i8": 3, "i16": 3},
    "FULLY_CONNECTED": {"i8": 4},
    "GATHER": {"i8": 2, "bool": 3, "i16": 4, "i4": 7, "f8": 8},
    "GATHER_ND": {"string": 2, "i16": 3, "bool": 5, "f8": 6},
    "GELU": {"i8": 2, "u8": 2, "f16": 3},
    "LEAKY_RELU": {"i16": 2},
    "MUL": {"i8": 2, "i16": 4, "i64": 5, "c64": 6, "u32": 7, "f16": 8},
    "NOT_EQUAL": {"i8": 2, "string": 3, "i16": 4},
    "PACK": {"i8": 2, "i16": 3, "u32": 4, "f8": 5},
    "PAD PADV2": {"i8": 2, "i16": 3, "bool": 5, "f8": 6},
    "RANGE": {"i64": 2},
    "RELU": {"i8": 2, "u8": 2, "i16": 3},
    "REVERSE_V2": {"bool": 2, "i8": 3, "f8": 4},
    "SIGN": {"i32": 2},
    "SLICE": {"i8": 2, "string": 3, "i16": 4, "u32": 6, "i4": 7, "f16": 8},
    "SOFTMAX": {"i8": 2, "i16": 3, "f16": 4},
    "SPARSE_TO_DENSE": {"i64": 2, "i8": 3, "u8": 3},
    "SPLIT": {"i8": 2, "i32": 3, "i16": 4, "f8": 5},
    "SPLIT_V": {"i8": 2, "f8": 3},
    "SQUEEZE": {"string": 2},
    "STRIDED_SLICE": {"i8": 2, "bool": 3, "string": 5, "u32": 7},
    "SUB": {"i8": 2, "i64": 4},
    "TILE": {"string": 2, "i8": 3},
    "TRANSPOSE": {"i8": 2, "bool": 3, "i16": 5, "i4": 7, "bf16": 8, "f16": 9},
    "UNPACK": {"i8": 2, "u8": 2, "bool": 3, "i16": 4, "f16": 5, "bf16": 5, "f8": 6},
}
_BY_DTYPE = {code: versions for codes, versions in _BY_DTYPE.items() for code in codes.split()}
_CAST = {
    "u32": 2, "i8": 3, "u16": 4, "f16": 5, "f64": 5, "i4": 6, "bf16": 7, "i2": 8, "u4": 8, "f8": 9,
}  # fmt: skip


def _dtype(node: Node) -> str:
    return "f8" if node.type.dtype.startswith("f8") else node.type.dtype.value


def _per_axis(node: Node) -> bool:
    return node.type.quantization is not None and node.type.quantization.per_axis


def _hybrid(x: Node, weights: Node) -> bool:
    return (_dtype(x), _dtype(weights)) == ("f32", "i8")


def _broadcasts_above_rank_4(n: op.Binary) -> bool:
    return n.x.type.shape != n.y.type.shape and rank_of(n) > 4


def _unquantized_int16(n: Node) -> bool:
    return _dtype(n) == "i16" and n.type.quantization is None


def _sets_bias_type(n: Any) -> bool:
    return _dtype(n) == "i16" and n.quantized_bias_type is not DType.FLOAT32


# The version that brought each other feature, and whether a node uses it.
_BY_FEATURE: dict[type[Node], Callable[[Any], dict[int, object]]] = {
    op.Abs: lambda n: {4: _unquantized_int16(n)},
    op.Add: lambda n: {3: _dtype(n) == "i16" and not n.pot_scale_int16, 5: _unquantized_int16(n)},
    op.BatchMatMul: lambda n: {4: _hybrid(n.x, n.y) and n.asymmetric_quantize_inputs},
    op.BatchToSpaceNd: lambda n: {3: rank_of(n) != 4},
    op.BroadcastTo: lambda n: {2: True},
    op.Cast: lambda n: {_CAST.get(_dtype(side), 1): True for side in (n, n.x)},
    op.Conv2D: lambda n: {
        2: _hybrid(n.x, n.filter),
        4: _dtype(n.filter) == "i16",
        5: _hybrid(n.x, n.filter) and _per_axis(n.filter),
        6: (group_count(n) or 1) > 1,
        7: _dtype(n.filter) == "i4",
        8: _sets_bias_type(n),
    },
    op.DepthwiseConv2D: lambda n: {
        2: (n.dilation_h_factor, n.dilation_w_factor) != (1, 1),
        4: _hybrid(n.x, n.filter),
        5: _dtype(n.filter) == "i16",
        6: _hybrid(n.x, n.filter) and _per_axis(n.filter),
        7: _dtype(n.filter) == "i4",
    },
    op.Dequantize: lambda n: {5: _per_axis(n.x)},
    op.Div: lambda n: {2: _broadcasts_above_rank_4(n)},
    op.DynamicUpdateSlice: lambda n: {2: _dtype(n.start) == "i64"},
    op.EmbeddingLookup: lambda n: {
        4: _dtype(n.table) == "i4" or _per_axis(n.table),
        5: _dtype(n.table) == "i2",
    },
    op.FakeQuant: lambda n: {2: n.narrow_range},
    op.FullyConnected: lambda n: {
        2: n.weights_format == 1,
        3: _hybrid(n.x, n.weights),
        5: n.keep_num_dims,
        6: n.extras.get("operand_count") == 2,
        7: _dtype(n.weights) == "i16",
        8: "sparsity" in n.weights.extras,
        9: _hybrid(n.x, n.weights) and n.asymmetric_quantize_inputs,
        10: (_dtype(n.x), _dtype(n.weights)) == ("i8", "i4"),
        11: _sets_bias_type(n),
        12: _hybrid(n.x, n.weights) and _per_axis(n.weights),
        13: (_dtype(n.x), _dtype(n.weights)) == ("i16", "i4"),
        14: _dtype(n.weights) == "i2",
    },
    op.Gather: lambda n: {5: n.batch_dims, 6: _dtype(n.indices) == "i16"},
    op.GatherNd: lambda n: {4: _dtype(n.indices) == "i16"},
    op.Maximum: lambda n: {3: _broadcasts_above_rank_4(n)},
    op.Minimum: lambda n: {3: _broadcasts_above_rank_4(n)},
    op.Mul: lambda n: {3: _multiplier(n) >= 1, 7: _unquantized_int16(n)},
    op.Pad: lambda n: {4: rank_of(n) > 4},
    op.PadV2: lambda n: {4: rank_of(n) > 4},
    op.Quantize: lambda n: {
        2: _dtype(n) == "i16",
        3: _per_axis(n),
        4: "i4" in (_dtype(n), _dtype(n.x)),
        5: "u4" in (_dtype(n), _dtype(n.x)),
    },
    op.ResizeBilinear: lambda n: {3: n.half_pixel_centers},
    op.ResizeNearestNeighbor: lambda n: {3: n.half_pixel_centers or n.align_corners},
    op.Select: lambda n: {3: rank_of(n) == 5},
    op.Slice: lambda n: {5: rank_of(n) > 4},
    op.SpaceToBatchNd: lambda n: {3: rank_of(n) != 4},
    op.StridedSlice: lambda n: {
        4: rank_of(n.x) > 4,
        6: n.ellipsis_mask or n.new_axis_mask,
        8: n.offset,
    },
    op.Sub: lambda n: {
        3: _broadcasts_above_rank_4(n),
        5: _dtype(n) == "i16" and not n.pot_scale_int16,
    },
    op.Transpose: lambda n: {4: rank_of(n) > 4, 6: rank_of(n) > 5, 8: rank_of(n) > 6},
    op.TransposeConv: lambda n: {
        2: _dtype(n.filter) == "i8",
        3: n.bias is not None,
        4: n.fused_activation_function is not Act.NONE,
        5: _sets_bias_type(n),
    },
    op.Where: lambda n: {2: _dtype(n.condition) != "bool"},
}


def _multiplier(n: op.Mul) -> float:
    x, y, out = (side.type.quantization for side in (n.x, n.y, n))
    if x and y and out and x.scales and y.scales and out.scales and out.scales[0]:
        return x.scales[0] * y.scales[0] / out.scales[0]
    return 0


def required_version(node: Node) -> int:
    version = 1
    if by_dtype := _BY_DTYPE.get(node.code):
        version = by_dtype.get(_dtype(getattr(node, "x", node)), 1)
    if features := _BY_FEATURE.get(type(node)):
        version = max([version, *(since for since, used in features(node).items() if used)])
    return version
