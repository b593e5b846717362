"""ONE's compiler: what luci imports and finds valid, as circle2circle runs it.

luci infers each shape anew, by rules that are narrower than LiteRT's, and refuses a model whose
stored shapes differ. This is from its source alone.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.targets import constraints as c
from circleopt.targets.target import Operators, Target

_IMPORTED = (
    op.Abs, op.Add, op.AddN, op.ArgMax, op.ArgMin, op.BatchMatMul, op.BatchToSpaceNd,
    op.BcqFullyConnected, op.BcqGather, op.BidirectionalSequenceLstm, op.BroadcastTo, op.Cast,
    op.Ceil, op.Comparison, op.Concatenation, op.Conv2D, op.Cos, op.Cumsum, op.Custom, op.Densify,
    op.DepthToSpace, op.DepthwiseConv2D, op.Dequantize, op.Div, op.Elu, op.Exp, op.FakeQuant,
    op.Fill, op.Floor, op.FloorDiv, op.FloorMod, op.FullyConnected, op.Gather, op.GatherNd, op.Gelu,
    op.Gru, op.HardSwish, op.If, op.InstanceNorm, op.LeakyRelu, op.LocalResponseNormalization,
    op.Log, op.LogicalAnd, op.LogicalNot, op.LogicalOr, op.Logistic, op.MatrixDiag,
    op.MatrixSetDiag, op.Maximum, op.Mean, op.Minimum, op.Mul, op.Neg, op.NonMaxSuppressionV4,
    op.NonMaxSuppressionV5, op.OneHot, op.Pack, op.Padded, op.Pool, op.Pow, op.PRelu, op.Quantize,
    op.Range, op.Rank, op.ReduceAny, op.ReduceMax, op.ReduceMin, op.ReduceProd, op.Relu,
    op.Relu0To1, op.Relu6, op.ReluN1To1, op.Resize, op.ReverseSequence, op.ReverseV2, op.RoPE,
    op.Round, op.Rowwise, op.Rsqrt, op.ScatterNd, op.SegmentSum, op.Select, op.SelectV2, op.Shape,
    op.Sign, op.Sin, op.Slice, op.SpaceToBatchNd, op.SpaceToDepth, op.SparseToDense, op.Split,
    op.SplitV, op.Sqrt, op.Square, op.SquaredDifference, op.StridedSlice, op.Sub, op.Sum, op.Svdf,
    op.Tanh, op.Tile, op.TopKV2, op.Transpose, op.TransposeConv, op.UnidirectionalSequenceLstm,
    op.Unique, op.Unpack, op.View, op.Where, op.While, op.ZerosLike,
)  # fmt: skip


def _whole_rows(n: op.FullyConnected) -> str | None:
    """luci takes every axis but the last for the batch, and cannot check a dynamic one."""
    if any(size is None for size in (n.x.type.shape or ())[:-1]):
        return None
    return c.whole_rows(n)


def _biased(n: op.Conv2D | op.DepthwiseConv2D) -> str | None:
    return "it has no bias; luci needs one" if n.bias is None else None


_OPERATORS: Operators = {
    _IMPORTED: [],
    (op.Conv2D, op.DepthwiseConv2D): [_biased],
    (op.MirrorPad, op.OneHot, op.Resize, op.ScatterNd, op.Slice, op.Tile, op.Transpose): [
        c.constant(*op.SETTING_OPERANDS)
    ],
    op.DepthwiseConv2D: [c.stated_multiplier],
    op.FullyConnected: [_whole_rows],
    op.TransposeConv: [c.activations()],  # ONE's back ends want it apart
    op.Tile: [c.dtype_of("multiples", "i32")],
    op.Transpose: [c.unsigned_perm],
}

TARGETS = [Target("one", _OPERATORS)]
