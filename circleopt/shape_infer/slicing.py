"""Rules for slices and gathers, and the one reading of StridedSlice's masks."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.analysis.constants import values
from circleopt.analysis.slices import strided_slice_steps
from circleopt.errors import ShapeError
from circleopt.shape_infer.rules import shape_rule, unknown_sizes
from circleopt.types import DType, Type, dim


@shape_rule(op.StridedSlice)
def strided_slice(n: op.StridedSlice) -> Type:
    steps = strided_slice_steps(n)
    if steps is None:
        same_rank = not (n.shrink_axis_mask or n.new_axis_mask)
        return unknown_sizes(n.x.type, n.x.type.rank if same_rank else None)
    return n.x.type.with_shape(1 if s is None else s.length for s in steps if not (s and s.dropped))


@shape_rule(op.Slice)
def slice_(n: op.Slice) -> Type:
    shape, begin, size = n.x.type.shape, values(n.begin), values(n.size)
    if shape is None or begin is None or size is None:
        return unknown_sizes(n.x.type, n.x.type.rank)
    if not len(shape) == len(begin) == len(size):
        raise ShapeError(f"begin {list(begin)} and size {list(size)} do not suit {n.x.type}")
    counts = []
    for whole, start, count in zip(shape, begin, size, strict=True):
        counts.append(dim.sub(whole, start) if count == -1 else count)
        spare = dim.sub(whole, dim.add(start, counts[-1]))
        if any(isinstance(number, int) and number < 0 for number in (start, counts[-1], spare)):
            raise ShapeError(f"begin {list(begin)} and size {list(size)} leave {n.x.type}")
    return n.x.type.with_shape(counts)


@shape_rule(op.Gather)
def gather(n: op.Gather) -> Type:
    shape, indices = n.x.type.shape, n.indices.type.shape
    if shape is None or indices is None:
        return n.x.type.with_shape(None)
    axis = axis_of(n.axis, len(shape))
    batch = n.batch_dims + len(indices) * (n.batch_dims < 0)
    if not 0 <= batch <= min(axis, len(indices)):
        raise ShapeError(
            f"batch_dims {n.batch_dims} does not suit axis {axis} and {n.indices.type}"
        )
    return n.x.type.with_shape((*shape[:axis], *indices[batch:], *shape[axis + 1 :]))


@shape_rule(op.GatherNd)
def gather_nd(n: op.GatherNd) -> Type:
    match n.x.type.shape, n.indices.type.shape:
        case [*shape], [*leading, int(depth)]:
            if depth > len(shape):
                raise ShapeError(f"{depth} indices cannot address {n.x.type}")
            return n.x.type.with_shape([*leading, *shape[depth:]])
    return n.x.type.with_shape(None)


@shape_rule(op.EmbeddingLookup)
def embedding_lookup(n: op.EmbeddingLookup) -> Type:
    table, indices = n.table.type, n.indices.type.shape
    result = table if n.type.dtype is DType.NONE else n.type  # a quantized table may give floats
    return result.with_shape(indices + table.shape[1:] if indices and table.shape else None)
