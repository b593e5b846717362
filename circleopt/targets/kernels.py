"""What runtimes' kernels really do, where that is less than the schema allows.

No rewrite may create a node that `runs` turns down, so a model runs wherever it ran before.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from circleopt import nodes as op
from circleopt.analysis.activations import CLAMPS, HONOUR_ACTIVATIONS
from circleopt.analysis.quantization import reinterprets
from circleopt.graph import Graph
from circleopt.nodes import Act, Node
from circleopt.types import DType

# The highest rank that LiteRT and LiteRT for Microcontrollers both get right.
_HIGHEST_RANK = {
    op.Transpose: 5, op.Padded: 5, op.BatchMatMul: 5, op.Slice: 5, op.StridedSlice: 4,
    op.Concatenation: 6, op.Reduce: 6, op.PRelu: 4, op.Binary: 5, op.SelectV2: 5, op.Select: 5,
    op.View: 8, op.BroadcastTo: 8,
}  # fmt: skip

_QUANTIZED = "i8 u8 i16 "
_PLAIN = _QUANTIZED + "i32 i64 "
# The element types beside float32 that each kernel takes as data.
_DTYPES: dict[type, frozenset[DType]] = {
    cls: frozenset(map(DType, dtypes.split()))
    for classes, dtypes in (
        ((op.Transpose, op.Concatenation, op.Gather, op.StridedSlice, op.Slice), _PLAIN + "bool"),
        ((op.GatherNd, op.BroadcastTo, op.SelectV2, op.ReverseV2), _PLAIN + "bool"),
        ((op.Pad, op.PadV2, op.MirrorPad, op.Pack, op.Split, op.SplitV), _PLAIN),
        ((op.Add, op.Sub, op.Mul, op.Maximum, op.Minimum), _PLAIN),
        ((op.Mean, op.Sum, op.ReduceMax, op.ReduceMin), _PLAIN),
        ((op.Unpack,), _QUANTIZED + "i32 bool"),
        ((op.Tile,), "i8 u8 i32 i64 bool"),
        ((op.DepthToSpace, op.SpaceToDepth, op.Comparison), "i8 u8 i32 i64"),
        ((op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected), _QUANTIZED),
        ((op.AveragePool2D, op.MaxPool2D, op.Resize, op.Softmax, op.Quantize), _QUANTIZED),
        ((op.Relu, op.Relu6, op.LeakyRelu, op.Logistic, op.Tanh), _QUANTIZED),
        ((op.HardSwish, op.PRelu, op.Gelu, op.ReluN1To1, op.Relu0To1), "i8 u8"),
        ((op.BatchMatMul, op.Rsqrt), "i8 i16"),
        ((op.Dequantize,), _QUANTIZED + "f16 i4"),
        ((op.Cast,), _PLAIN + "bool"),
        ((op.Div, op.FloorDiv, op.FloorMod, op.Abs, op.SquaredDifference, op.Pow), "i32"),
        ((op.Neg, op.Range, op.Cumsum, op.ReduceProd, op.Fill, op.ZerosLike), "i32 i64"),
        ((op.ArgMax, op.ArgMin), "i8 u8 i32 bool"),
        ((op.LogicalAnd, op.LogicalOr, op.LogicalNot, op.ReduceAny, op.ReduceAll), "bool"),
    )
    for cls in classes
}

_precedents: WeakKeyDictionary[Graph, dict[tuple[type, DType | None], int]] = WeakKeyDictionary()


def is_circle(graph: Graph | None) -> bool:
    """Whether the graph is bound for ONE's runtimes."""
    return not (graph and graph.module) or graph.module.format == "circle"


def runs(node: Node, graph: Graph) -> bool:
    """Whether a typed node is sure to work wherever `graph` does."""
    if not node.code:
        return (node.type.rank or 0) <= 4 or _has_precedent(graph, Node, None, node.type.rank or 0)
    if node.circle_only and not is_circle(graph):
        return False
    activation = getattr(node, "fused_activation_function", Act.NONE)
    dtype, rank = _subject(node)
    if activation is not Act.NONE and not (
        activation in CLAMPS
        and isinstance(node, HONOUR_ACTIVATIONS)
        and (dtype is DType.FLOAT32 or node.type.quantization)  # Micro ignores it on integers
    ):
        return False
    if rank > 4 and not _has_precedent(graph, Node, None, rank):
        return False
    if reinterprets(node):
        return False
    families = type(node).__mro__
    rank_limit = next((_HIGHEST_RANK[cls] for cls in families if cls in _HIGHEST_RANK), rank)
    takes_dtype = (
        dtype is DType.FLOAT32
        or isinstance(node, op.View | op.Shape)
        or any(dtype in _DTYPES.get(cls, ()) for cls in families)
    )
    return (takes_dtype and rank <= rank_limit) or _has_precedent(graph, type(node), dtype, rank)


def _subject(node: Node) -> tuple[DType, int]:
    """The element type that a kernel is chosen by, and the highest rank that it meets."""
    data, result = getattr(node, "x", None), node.results[0] if node.results else node
    data = data or result
    return data.type.dtype, max(data.type.rank or 0, result.type.rank or 0)


def _has_precedent(graph: Graph, cls: type, dtype: DType | None, rank: int) -> bool:
    """Whether the graph came with such an operator, or for Node any tensor, of such a rank."""
    if graph not in _precedents:
        highest = _precedents[graph] = {(Node, None): 0}
        for node in graph.nodes:
            highest[Node, None] = max(highest[Node, None], node.type.rank or 0)
            if node.code:
                its_dtype, its_rank = _subject(node)
                key = type(node), its_dtype
                highest[key] = max(highest.get(key, 0), its_rank)
    return rank <= _precedents[graph].get((cls, dtype), -1)
