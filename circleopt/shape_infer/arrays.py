"""Rules for operators that measure, build and search arrays, and for calls and state."""

from __future__ import annotations

import math
from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.analysis.constants import ints, values
from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.shape_infer.rules import (
    own_dtype,
    shape_of_rank,
    shape_rule,
    sizes_from,
    unknown_sizes,
)
from circleopt.types import Dim, DType, Type, dim


def _scalar(node: Node) -> Dim:
    known = values(node)
    return known[0] if known else None


def _size(node: Node) -> Dim:
    known = sizes_from(node)
    return known[0] if known else None


@shape_rule(op.Shape)
def shape(n: op.Shape) -> Type:
    dtype = n.out_type if n.out_type.is_integer else n.type.dtype
    return Type(dtype, [n.x.type.rank])


@shape_rule(op.Rank)
def rank(n: op.Rank) -> Type:
    return Type(DType.INT32, ())


@shape_rule(op.BroadcastArgs)
def broadcast_args(n: op.BroadcastArgs) -> Type:
    (a,), (b,) = shape_of_rank(n.x, 1), shape_of_rank(n.y, 1)
    return n.x.type.with_shape([max(a, b) if isinstance(a, int) and isinstance(b, int) else None])


@shape_rule(op.Fill)
def fill(n: op.Fill) -> Type:
    if n.value.type.rank:
        raise ShapeError(f"it fills with a scalar, not with {n.value.type}")
    return n.value.type.with_shape(sizes_from(n.shape))


@shape_rule(op.Range)
def range_(n: op.Range) -> Type:
    count: Dim = None
    match n.start, n.limit, n.delta:
        case _, _, Const(uniform=0):
            raise ShapeError("a range cannot have a step of 0")
        case Const() as start, Const() as limit, Const() as delta if start.type.dtype.is_float:
            if start.array.size == limit.array.size == delta.array.size == 1:
                steps = abs((limit.array - start.array) / delta.array).item()
                count = math.ceil(steps) if math.isfinite(steps) else None
        case start, limit, delta if step := (ints(delta) or [0])[0]:
            span = dim.sub(_scalar(limit), _scalar(start))
            count = dim.ceil_div(dim.mul(span, 1 if step > 0 else -1), abs(step))
            if isinstance(count, int) and count < 0:
                raise ShapeError(f"a step of {step} leads away from the range's limit")
    return n.start.type.with_shape([count])


@shape_rule(op.OneHot)
def one_hot(n: op.OneHot) -> Type:
    if n.indices.type.shape is None:
        return n.on_value.type.with_shape(None)
    sizes = list(n.indices.type.shape)
    sizes.insert(axis_of(n.axis, len(sizes) + 1), _size(n.depth))
    return n.on_value.type.with_shape(sizes)


@shape_rule(op.Where)
def where(n: op.Where) -> Type:
    return Type(DType.INT64, [None, n.condition.type.rank])


@shape_rule(op.ScatterNd)
def scatter_nd(n: op.ScatterNd) -> Type:
    return n.updates.type.with_shape(sizes_from(n.shape))


@shape_rule(op.SparseToDense)
def sparse_to_dense(n: op.SparseToDense) -> Type:
    return n.values.type.with_shape(sizes_from(n.shape))


@shape_rule(op.Densify, op.MatrixSetDiag)
def same(n: op.Densify | op.MatrixSetDiag) -> Type:
    return n.x.type


@shape_rule(op.Bitcast)
def bitcast(n: op.Bitcast) -> Type:
    sizes, before, after = n.x.type.shape, n.x.type.dtype.bits, n.type.dtype.bits
    if not (before and after):
        raise ShapeError("a Bitcast needs a declared numeric type")
    if sizes is not None and before != after:
        sizes = (*sizes, before // after) if before > after else sizes[:-1]
    return n.type.with_shape(sizes)


@shape_rule(op.Dilate)
def dilate(n: op.Dilate) -> Type:
    sizes, steps = n.x.type.shape, values(n.dilations)
    if sizes is None or steps is None or len(steps) != len(sizes):
        return unknown_sizes(n.x.type, n.x.type.rank)
    pairs = zip(sizes, steps, strict=True)
    return n.x.type.with_shape(dim.add(dim.mul(dim.sub(size, 1), step), 1) for size, step in pairs)


@shape_rule(op.MatrixDiag)
def matrix_diag(n: op.MatrixDiag) -> Type:
    sizes = n.x.type.shape
    return n.x.type.with_shape(sizes and (*sizes, sizes[-1]))


@shape_rule(op.Rfft2d)
def rfft2d(n: op.Rfft2d) -> Type:
    match n.x.type.shape, sizes_from(n.fft_length):
        case [*leading, _, _], [height, width]:
            return Type(DType.COMPLEX64, [*leading, height, dim.add(dim.div(width, 2), 1)])
    return unknown_sizes(Type(DType.COMPLEX64), n.x.type.rank)


@shape_rule(op.SegmentSum)
def segment_sum(n: op.SegmentSum) -> Type:
    ids, sizes = ints(n.segment_ids), n.x.type.shape
    return n.x.type.with_shape(sizes and (max(0, *ids) + 1 if ids else None, *sizes[1:]))


@shape_rule(op.UnsortedSegment)
def unsorted_segment(n: op.UnsortedSegment) -> Type:
    sizes, covered = n.x.type.shape, n.segment_ids.type.rank
    if sizes is None or covered is None:
        return n.x.type.with_shape(None)
    return n.x.type.with_shape((_size(n.num_segments), *sizes[covered:]))


@shape_rule(op.TopKV2)
def top_k(n: op.TopKV2) -> list[Type]:
    sizes = n.x.type.shape and (*n.x.type.shape[:-1], _size(n.k))
    return [
        n.x.type.with_shape(sizes),
        *(own_dtype(out, DType.INT32, sizes) for out in n.results[1:2]),
    ]


@shape_rule(op.Unique)
def unique(n: op.Unique) -> list[Type]:
    return [n.x.type.with_shape([None]), Type(n.idx_out_type, n.x.type.shape)]


@shape_rule(op.NonMaxSuppressionV4, op.NonMaxSuppressionV5)
def non_max_suppression(n: op.NonMaxSuppressionV4 | op.NonMaxSuppressionV5) -> list[Type]:
    count = _size(n.max_output_size)
    scores = [Type(DType.FLOAT32, [count])] * isinstance(n, op.NonMaxSuppressionV5)
    return [Type(DType.INT32, [count]), *scores, Type(DType.INT32, ())]


@shape_rule(op.RandomStandardNormal, op.RandomUniform)
def random(n: op.RandomStandardNormal | op.RandomUniform) -> Type:
    return own_dtype(n, DType.FLOAT32, sizes_from(n.shape))


@shape_rule(op.Multinomial)
def multinomial(n: op.Multinomial) -> Type:
    return own_dtype(n, DType.INT64, [shape_of_rank(n.logits, 2)[0], _size(n.num_samples)])


@shape_rule(op.VarHandle, op.Hashtable)
def handle(n: op.VarHandle | op.Hashtable) -> Type:
    if n.type.dtype is not DType.NONE:
        return n.type  # converters differ, and kernels do not mind
    return Type(DType.RESOURCE, [1] * isinstance(n, op.Hashtable))


@shape_rule(op.HashtableFind)
def hashtable_find(n: op.HashtableFind) -> Type:
    return n.default_value.type.with_shape(n.keys.type.shape)


@shape_rule(op.HashtableSize)
def hashtable_size(n: op.HashtableSize) -> Type:
    return Type(DType.INT64, [1])


@shape_rule(op.Statement, op.CallOnce)
def nothing(n: Node) -> list[Type]:
    return []


def _returned(graph: Graph, arguments: Sequence[Node]) -> list[Type]:
    """What a call gives. Runtimes resize a callee to its arguments, whatever it declares."""
    if len(arguments) != len(graph.inputs):
        raise ShapeError(
            f"it passes {len(arguments)} inputs to {graph.name!r}, which takes {len(graph.inputs)}"
        )
    if not suits(graph, [argument.type for argument in arguments]):
        return [result.with_shape(None) for result in graph.type.outputs]
    return [result.without_names() for result in graph.type.outputs]


def suits(graph: Graph, arguments: Sequence[Type]) -> bool:
    """Whether all that a graph declares of its inputs is certain to hold of these arguments."""
    meanings: dict[Dim, Dim] = {}
    for node, given in zip(graph.inputs, arguments, strict=False):
        if node.type.shape is None:
            continue
        if given.shape is None or given.rank != node.type.rank:
            return False
        for declared, size in zip(node.type.shape, given.shape, strict=True):
            if isinstance(declared, int) and size != declared:
                return False
            if isinstance(declared, dim.Expr) and meanings.setdefault(declared, size) != size:
                return False
    return True


@shape_rule(op.If)
def if_(n: op.If) -> list[Type]:
    then, otherwise = _returned(n.then_subgraph, n.inputs), _returned(n.else_subgraph, n.inputs)
    if len(then) != len(otherwise):
        raise ShapeError(f"its branches give {len(then)} and {len(otherwise)} outputs")
    return list(map(Type.common, then, otherwise))


@shape_rule(op.While)
def while_(n: op.While) -> list[Type]:
    _returned(n.cond_subgraph, n.inputs)
    after = _returned(n.body_subgraph, n.inputs)
    if len(after) != len(n.inputs):
        raise ShapeError(f"its body takes {len(n.inputs)} values and gives {len(after)}")
    return [x.type.common(result) for x, result in zip(n.inputs, after, strict=True)]


@shape_rule(op.StablehloComposite)
def composite(n: op.StablehloComposite) -> list[Type]:
    return _returned(n.decomposition_subgraph, n.inputs)
