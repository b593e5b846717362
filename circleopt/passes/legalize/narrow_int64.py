"""Computing in int32 what a graph computes in int64, where every value is known to fit."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.quantization import data_operands
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.rewriting.replace import try_replace
from circleopt.shape_infer import typed
from circleopt.targets.target import Target
from circleopt.types import DType, Type

Range = tuple[int, int]

_INT32: Range = (-(1 << 31), (1 << 31) - 1)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    op.Add: operator.add, op.Sub: operator.sub, op.Mul: operator.mul, op.Maximum: max,
    op.Minimum: min,
}  # fmt: skip
# These read int64 operands without their result's type depending on it.
_READERS = (
    op.Cast, op.Comparison, op.Movement, op.Reduce, op.OneHot, op.Fill, op.ArgMax, op.ArgMin,
)  # fmt: skip


class _Narrowed(NamedTuple):
    node: Node
    """Gives the same values as int32."""
    range: Range
    spares: int
    """How many rejected operators in a row it does without."""


def narrow_int64(graph: Graph, target: Target, context: Context) -> bool:
    """Build an int32 twin of each int64 tensor, and use it where that ends a rejection."""
    narrowed: dict[Node | None, _Narrowed] = {}
    changed = False

    def suits(new: Node) -> bool:
        added = [n for n in unattached([typed(new)]) if n.code]
        return all(context.runs(n, graph) and not target.faults(n) for n in added)

    for node in graph.ordered():
        wide = node.type.dtype is DType.INT64 and not node.type.quantization
        read = [narrowed[x] for x in node.operands if x in narrowed]
        if node.graph is None or not (wide or read) or (node.code and node.stateful):
            continue
        spares = bool(node.code and target.faults(node)) + max([0, *(t.spares for t in read)])
        if (
            wide
            and (span := _range(node, narrowed))
            and _INT32[0] <= span[0] <= span[1] <= _INT32[1]
        ):
            if suits(twin := _narrowed(node, narrowed)):
                narrowed[node] = _Narrowed(twin, span, spares)
        elif spares and read and _reads_either(node, narrowed):
            new = node.with_operands(
                [narrowed[x].node if x in narrowed else x for x in node.operands]
            )
            changed |= suits(new) and try_replace(node, new, context, legalizing=True)
    # What is still read as int64, by the caller for one, is widened again at the end.
    for original, (narrow, _, spares) in reversed(narrowed.items()):
        if original and original.graph and spares:
            widened = op.Cast(narrow, type=original.type)
            if suits(widened) or spares > 1:
                changed |= try_replace(original, widened, context, legalizing=True)
    return changed | _narrow_indices(graph, target, context)


def _narrow_indices(graph: Graph, target: Target, context: Context) -> bool:
    """Any valid index fits. If the target cannot cast an input, its host does that in its place."""
    changed = False
    casts: dict[Node, Node] = {}
    for node in graph.operators():
        if not isinstance(node, op.Gather | op.GatherNd) or node.indices.type.dtype != DType.INT64:
            continue
        cast = casts.setdefault(node.indices, typed(op.Cast(node.indices, type=Type(DType.INT32))))
        new = typed(node.with_fields(indices=cast))
        milder = target.faults(new).keys() < target.faults(node).keys()
        if milder and (isinstance(node.indices, op.Input) or not target.faults(cast)):
            changed |= try_replace(node, new, context, legalizing=True)
    return changed


def _reads_either(node: Node, narrowed: dict[Node | None, _Narrowed]) -> bool:
    if isinstance(node, op.Comparison):
        return node.x in narrowed and node.y in narrowed
    data = node.value if isinstance(node, op.Fill) else getattr(node, "x", None)
    narrows_data = data in narrowed or isinstance(node, op.Concatenation | op.Pack | op.OneHot)
    return isinstance(node, _READERS) and (isinstance(node, op.Cast) or not narrows_data)


def _range(n: Node, narrowed: dict[Node | None, _Narrowed]) -> Range | None:
    def hull(*nodes: Node) -> Range | None:
        if not all(x in narrowed for x in nodes):
            return None
        return min(narrowed[x].range[0] for x in nodes), max(narrowed[x].range[1] for x in nodes)

    match n:
        case Const() if n.array.size:
            return int(n.array.min()), int(n.array.max())
        case op.ArgMax(x) | op.ArgMin(x) | op.Shape(x):
            sizes = x.type.static_shape
            return 0, _INT32[1] if sizes is None else max(sizes, default=0)
        case op.Cast(x) if x.type.dtype is DType.BOOL:
            return 0, 1
        case op.Cast(x) if x.type.dtype in (DType.INT8, DType.UINT8, DType.INT16, DType.INT32):
            limits = np.iinfo(x.type.dtype.numpy)
            return int(limits.min), int(limits.max)
        case op.Cast(x) | op.ReduceMax(x) | op.ReduceMin(x) if 0 not in (x.type.shape or ()):
            return hull(x)
        case op.Select(_, x, y) | op.SelectV2(_, x, y):
            return hull(x, y)
        case op.Binary(x, y) if type(n) in _ARITHMETIC and hull(x, y):
            if activation_of(n) is op.Act.NONE:
                ends = [
                    _ARITHMETIC[type(n)](a, b) for a in narrowed[x].range for b in narrowed[y].range
                ]
                return min(ends), max(ends)
        case op.FloorDiv(x, y) | op.FloorMod(x, y) if hull(x, y) and narrowed[y].range[0] > 0:
            low, high = narrowed[x].range
            modulo = isinstance(n, op.FloorMod)
            return (0, narrowed[y].range[1]) if modulo else (min(low, 0), max(high, 0))
        case op.Sum(x) | op.Cumsum(x) if x in narrowed:
            low, high = narrowed[x].range
            if isinstance(count := x.type.element_count, int):
                return min(low, 0) * count, max(high, 0) * count
        case op.Selects() | op.Concatenation() | op.Pack():
            return hull(*data_operands(n))
    return None


def _narrowed(n: Node, narrowed: dict[Node | None, _Narrowed]) -> Node:
    narrow = Type(DType.INT32, n.type.shape)
    operands = [narrowed[x].node if x in narrowed else x for x in n.operands]
    match n, operands:
        case Const(), _:
            return Const.computed(narrow, lambda: n.array, n.name)
        case op.Cast(), [Node() as x]:
            return x if x.type.dtype is DType.INT32 else op.Cast(x, type=narrow)
        case op.ArgMax() | op.ArgMin(), _:
            return n.with_operands(operands, type=narrow, output_type=DType.INT32)
        case op.Shape(), _:
            return n.with_operands(operands, type=narrow, out_type=DType.INT32)
    return n.with_operands(operands, type=narrow)
