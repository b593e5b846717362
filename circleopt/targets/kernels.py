"""What runtimes' kernels really do, where that is less than the schema allows.

No rewrite may create a node that these kernels do not run, whatever the target.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.activations import CLAMPS, activation_of
from circleopt.analysis.quantization import reinterprets
from circleopt.graph import Graph
from circleopt.nodes import Act, Node
from circleopt.targets.litert_kernels import data_operand, takes
from circleopt.types import DType, Type

# The highest rank that LiteRT and LiteRT for Microcontrollers both get right.
_HIGHEST_RANK = {
    op.Transpose: 5, op.Padded: 5, op.BatchMatMul: 5, op.Slice: 5, op.StridedSlice: 4,
    op.Concatenation: 6, op.Reduce: 6, op.PRelu: 4, op.Binary: 5, op.SelectV2: 5, op.Select: 5,
    op.View: 8, op.BroadcastTo: 8,
}  # fmt: skip


def _subject(node: Node) -> tuple[DType, int]:
    """The element type that a kernel is chosen by, and the highest rank that it meets."""
    result = node.results[0] if node.results else node
    data = data_operand(node) or result
    return data.type.dtype, max(data.type.rank or 0, result.type.rank or 0)


def _passes_for_dense(node: Node) -> bool:
    """Eigen's convolution, in onert and in LiteRT with threads, gives only the first pixel where a
    filter is as large as its input and no padding comes before it."""
    if not isinstance(node, op.Conv2D) or node.padding is not op.Padding.SAME:
        return False
    image, taps, result = (x.type.declared_sizes()[1:3] for x in (node.x, node.filter, node))
    return image == taps and max(taps, default=0) == 2 and result != (1, 1)


class Kernels:
    """The operators that are sure to work wherever one graph does."""

    def __init__(self, graph: Graph) -> None:
        self._highest_rank = max(4, *(node.type.rank or 0 for node in graph.nodes), 0)
        self._precedents: dict[tuple[type, DType], int] = {}
        """The highest rank at which the graph came with each operator and element type."""
        for node in graph.nodes:
            if node.code:
                dtype, rank = _subject(node)
                key = type(node), dtype
                self._precedents[key] = max(self._precedents.get(key, 0), rank)

    def run(self, node: Node) -> bool:
        if not node.code:
            return (node.type.rank or 0) <= self._highest_rank
        activation, (dtype, rank) = activation_of(node), _subject(node)
        if activation is not Act.NONE and not (
            activation in CLAMPS
            and isinstance(node, op.FusesActivation)
            and (dtype is DType.FLOAT32 or node.type.quantization)  # Micro ignores it on integers
        ):
            return False
        if rank > self._highest_rank or reinterprets(node) or _passes_for_dense(node):
            return False
        families = type(node).__mro__
        rank_limit = next((_HIGHEST_RANK[cls] for cls in families if cls in _HIGHEST_RANK), rank)
        stored = (data_operand(node) or node.results[0]).type
        stored = Type(dtype) if isinstance(node, op.Cast) else stored  # it ignores any scale
        known = rank <= self._precedents.get((type(node), dtype), -1)
        return known or (rank <= rank_limit and takes(type(node), stored))
