"""The element types that LiteRT's built-in kernels take, as found by running LiteRT 2.4."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.nodes.dispatch import Table
from circleopt.types import DType, Type

_ANY = "f32 f16 bf16 f64 bool i8 u8 i16 u16 i32 u32 i64 u64"
_ALL_QUANTIZED = "i8 u8 i16"

# Operators, their unquantized types and their quantized types. A class without a row has its
# family's.
_ROWS: tuple[tuple[tuple[type[Node], ...], str, str], ...] = (
    ((Node,), "f32", ""),
    ((op.View, op.Shape, op.Rank, op.Calling), " ".join(DType), " ".join(DType)),
    # Movement
    ((op.Transpose, op.Slice, op.StridedSlice, op.BroadcastTo, op.Tile), _ANY, _ALL_QUANTIZED),
    ((op.Select, op.SelectV2, op.Fill, op.MirrorPad, op.EmbeddingLookup), _ANY, _ALL_QUANTIZED),
    ((op.SpaceToBatchNd, op.BatchToSpaceNd, op.DynamicUpdateSlice), _ANY, _ALL_QUANTIZED),
    ((op.Gather, op.GatherNd, op.ReverseV2), "f32 f16 bf16 bool i8 u8 i16 i32 i64", _ALL_QUANTIZED),
    ((op.Pad, op.PadV2), "f32 f16 bf16 bool i8 u8 i16 i32 i64", _ALL_QUANTIZED),
    ((op.Concatenation,), "f32 f16 bf16 bool i8 u8 i16 i32 u32 i64", _ALL_QUANTIZED),
    ((op.Pack,), "f32 i8 u8 i16 i32 u32 i64", _ALL_QUANTIZED),
    ((op.Unpack,), "f32 f16 bf16 bool i8 u8 i16 i32", _ALL_QUANTIZED),
    ((op.Split, op.SplitV, op.TopKV2, op.Unique), "f32 i8 u8 i16 i32 i64", _ALL_QUANTIZED),
    ((op.DepthToSpace, op.SpaceToDepth), "f32 i8 u8 i32 i64", "i8 u8"),
    ((op.ReverseSequence,), "f32 u8 i16 i32 i64", "u8 i16"),
    ((op.ScatterNd,), "f32 bool i8 u8 i32 i64", ""),
    ((op.Where,), "f32 bool i8 u8 i32 u32 i64", ""),
    ((op.Range, op.ZerosLike, op.Cumsum), "f32 i32 i64", ""),
    # Layers
    ((op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected), "f32", _ALL_QUANTIZED),
    ((op.BatchMatMul,), "f32", "i8 i16"),
    ((op.AveragePool2D, op.MaxPool2D), "f32 i8 u8 i16", _ALL_QUANTIZED),
    ((op.ResizeBilinear,), "f32", _ALL_QUANTIZED),
    ((op.ResizeNearestNeighbor,), "f32 f16 bf16 bool i8 u8 i16 u16 i32 u32", _ALL_QUANTIZED),
    ((op.Mean, op.Sum), "f32 i32 i64", _ALL_QUANTIZED),
    ((op.ReduceMax, op.ReduceMin), "f32 i8 u8 i16 i32 i64", _ALL_QUANTIZED),
    ((op.ReduceProd,), "f32 i8 u8 i16 i32 i64", "i8 i16"),
    ((op.ArgMax, op.ArgMin), "f32 bool i8 u8 i32", "i8 u8"),
    # Activations and other functions of one operand
    ((op.Relu, op.Relu6, op.LeakyRelu, op.PRelu), "f32", _ALL_QUANTIZED),
    ((op.HardSwish, op.Relu0To1, op.ReluN1To1, op.LogSoftmax, op.L2Normalization), "f32", "i8 u8"),
    ((op.Gelu, op.Softmax, op.Quantize), "f32 f16", _ALL_QUANTIZED),
    ((op.Logistic, op.Tanh), "f32 f16 bf16", _ALL_QUANTIZED),
    ((op.Elu,), "f32", "i8"),
    ((op.Exp, op.Log, op.Sqrt, op.Rsqrt), "f32", "i8 i16"),
    ((op.Sin, op.Cos), "f32 f16", ""),
    ((op.Floor, op.Round), "f32 f16 bf16", ""),
    ((op.Abs,), "f32 i16 i32", "i8 i16"),
    ((op.Neg,), "f32 f16 bf16 i8 i16 i32 i64", ""),
    ((op.Sign,), "f32 f64 i32", ""),
    ((op.Bitcast,), _ANY, ""),
    ((op.Cast,), _ANY.removesuffix(" u64"), ""),
    ((op.Dequantize,), "f16", _ALL_QUANTIZED + " i4"),
    # Arithmetic, comparisons and logic
    ((op.Add,), "f32 f16 i16 i32 i64", _ALL_QUANTIZED),
    ((op.Sub,), "f32 i32 i64", _ALL_QUANTIZED),
    ((op.Mul,), "f32 f16 i16 i32 u32 i64", _ALL_QUANTIZED),
    ((op.Div,), "f32 i32", _ALL_QUANTIZED),
    ((op.Maximum, op.Minimum), "f32 f16 bf16 i8 u8 i16 i32 i64", _ALL_QUANTIZED),
    ((op.SquaredDifference,), "f32 i32", "i8"),
    ((op.FloorDiv,), "f32 i8 i16 i32", ""),
    ((op.FloorMod,), "f32 i8 i16 i32 i64", ""),
    ((op.Pow, op.AddN, op.UnsortedSegment), "f32 i32", ""),
    ((op.Atan2,), "f32 f16 bf16 f64", ""),
    ((op.Equal,), "f32 f16 bool i16 i32 i64", _ALL_QUANTIZED),
    ((op.NotEqual,), "f32 f16 bool i32 i64", _ALL_QUANTIZED),
    ((op.Greater, op.Less), "f32 f16 bf16 i16 i32 i64", _ALL_QUANTIZED),
    ((op.GreaterEqual, op.LessEqual), "f32 f16 i16 i32 i64", _ALL_QUANTIZED),
    ((op.BitwiseXor, op.RightShift), "i8 u8 i16 u16 i32 u32", ""),
    ((op.LogicalAnd, op.LogicalOr, op.LogicalNot, op.ReduceAny, op.ReduceAll), "bool", ""),
)

_DTYPES: Table[tuple[frozenset[str], frozenset[str]]] = Table()
_DTYPES.entries.update(
    (cls, (frozenset(plain.split()), frozenset(quantized.split())))
    for classes, plain, quantized in _ROWS
    for cls in classes
)


def takes(cls: type[Node], type: Type) -> bool:
    """Whether the operator's kernel works on a `data_operand` of this type."""
    plain, quantized = _DTYPES.find(cls) or ((), ())
    return type.dtype in (quantized if type.quantization else plain)


def data_operand(node: Node) -> Node | None:
    """The operand whose type picks the kernel."""
    for name in ("x", "xs", "table", "value", "updates", "limit", "condition"):
        if name in node.operand_names:
            found: Node = getattr(node, name)[0] if name == "xs" else getattr(node, name)
            return found
    return None
