"""Where each operator takes the axes of its operands."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from enum import Enum
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, named_axis, permutation
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import rank_of
from circleopt.analysis.slices import strided_slice_steps
from circleopt.nodes import Node
from circleopt.nodes.dispatch import Table


class End(Enum):
    MIXED = "the operator works across the axis, at any size"
    FIXED = "the operator is made for this size"


MIXED, FIXED = End.MIXED, End.FIXED

Route: TypeAlias = Sequence[int | End]
"""For each axis of an operand, the result's axis if the operator treats each slice alone."""

routes: Table[Callable[[Any], Sequence[Route | None]]] = Table()
"""A Route for each operand in file order. One that is None or left out is FIXED throughout."""


def _in_place(x: Node, mixed: Container[int]) -> Route:
    return [MIXED if axis in mixed else axis for axis in range(rank_of(x))]


def _without(x: Node, gone: Sequence[int]) -> Route:
    return [MIXED if a in gone else a - sum(g < a for g in gone) for a in range(rank_of(x))]


def _around(x: Node, added: int) -> Route:
    return [axis + (axis >= added) for axis in range(rank_of(x))]


@routes(op.Elementwise, op.StablehloElementwise, op.Select)
def _elementwise(n: Node) -> list[Route | None]:
    if isinstance(n, op.Select):
        return [range(rank_of(x)) for x in (n.condition, n.x, n.y)]
    return [range(rank_of(n) - rank_of(x), rank_of(n)) if x else None for x in n.operands]


@routes(op.BroadcastTo)
def _broadcast_to(n: op.BroadcastTo) -> list[Route | None]:
    return _elementwise(n)[:1]


@routes(op.Transpose)
def _transpose(n: op.Transpose) -> list[Route]:
    perm = permutation(n) or ()
    return [[perm.index(axis) for axis in range(len(perm))]] if perm else []


@routes(op.ExpandDims, op.Pack, op.OneHot)
def _adding_an_axis(n: Any) -> list[Route]:
    axis, xs = named_axis(n), n.xs if n.variadic else n.operands[:1]
    return [] if axis is None else [_around(x, axis) for x in xs]


@routes(op.Concatenation)
def _concatenation(n: op.Concatenation) -> list[Route]:
    return [_in_place(x, (len(n.xs) > 1 and named_axes(n)) or ()) for x in n.xs]


@routes(op.Split, op.SplitV, op.Cumsum, op.ReverseV2, op.Unpack, op.Reduce, op.ArgMax, op.ArgMin)
def _along_axes(n: Any) -> list[Route | None]:
    if (axes := named_axes(n)) is None:
        return []
    route = (_in_place if rank_of(n.results[0]) == rank_of(n.x) else _without)(n.x, axes)
    return [None, route] if isinstance(n, op.Split) else [route]


@routes(op.Padded, op.Tile, op.Slice)
def _resized_axes(n: op.Padded | op.Tile | op.Slice) -> list[Route]:
    pairs = enumerate(zip(n.x.type.shape or (), n.type.shape or (), strict=False))
    return [_in_place(n.x, [axis for axis, (before, after) in pairs if before != after])]


@routes(op.StridedSlice)
def _strided_slice(n: op.StridedSlice) -> list[Route]:
    if (steps := strided_slice_steps(n)) is None:
        return []
    route: list[int | End] = []
    axis = 0
    for step in steps:
        if step is not None:
            whole = step == (0, (n.x.type.shape or ())[len(route)], 1, False)
            route.append(axis if whole else MIXED)
        axis += step is None or not step.dropped
    return [route]


@routes(op.Gather)
def _gather(n: op.Gather) -> list[Route]:
    axis = n.axis % max(rank_of(n.x), 1)
    shared = n.batch_dims + rank_of(n.indices) * (n.batch_dims < 0)
    added = rank_of(n.indices) - shared
    only_ends = set(ints(n.indices) or [1]) == {0}
    after = range(axis + added, rank_of(n))
    return [
        [*range(axis), MIXED if only_ends else FIXED, *after],
        [*range(shared), *range(axis, axis + added)],
    ]


@routes(op.GatherNd)
def _gather_nd(n: op.GatherNd) -> list[Route]:
    leading = rank_of(n.indices) - 1
    passed = range(leading, rank_of(n))
    return [[*[FIXED] * (rank_of(n.x) - len(passed)), *passed], [*range(leading), FIXED]]


@routes(op.EmbeddingLookup)
def _embedding_lookup(n: op.EmbeddingLookup) -> list[Route]:
    return [range(rank_of(n.indices))]


@routes(op.Softmax, op.LogSoftmax, op.L2Normalization, op.TopKV2)
def _rowwise(n: op.Rowwise) -> list[Route]:
    return [_in_place(n.x, [rank_of(n.x) - 1])]


@routes(op.RmsNorm, op.LocalResponseNormalization, op.Rfft2d, op.FullyConnected)
def _made_for_rows(n: op.Rowwise) -> list[Route]:
    ends = [FIXED] * (2 if isinstance(n, op.Rfft2d) else 1)
    return [[*range(rank_of(n.x) - len(ends)), *ends]]


@routes(op.Conv2D, op.DepthwiseConv2D, op.Conv3D, op.DepthToSpace, op.SpaceToDepth)
def _convolution(n: op.Conv2D) -> list[Route]:
    return [[0, *[MIXED] * (rank_of(n.x) - 2), FIXED]]


@routes(op.TransposeConv, op.Conv3DTranspose)
def _transpose_conv(n: op.Conv2D) -> list[Route | None]:
    return [None, None, *_convolution(n)]


@routes(op.InstanceNorm)
def _instance_norm(n: op.Conv2D) -> list[Route]:
    return _convolution(n) if rank_of(n.x) == 4 else [[0, FIXED, MIXED]]


@routes(op.Pool, op.Resize)
def _per_channel(n: op.Pool | op.Resize) -> list[Route]:
    return [[0, MIXED, MIXED, 3]]


@routes(op.RoPE)
def _rope(n: op.RoPE) -> list[Route]:
    return [[0, *[FIXED] * (rank_of(n.x) - 1)]]


@routes(op.BatchMatMul)
def _batch_matmul(n: op.BatchMatMul) -> list[Route]:
    rank = rank_of(n)
    rows: Route = [rank - 2, MIXED]
    columns: Route = [MIXED, rank - 1]
    return [
        [*range(rank - rank_of(x), rank - 2), *(matrix[::-1] if adjoint else matrix)]
        for x, matrix, adjoint in ((n.x, rows, n.adj_x), (n.y, columns, n.adj_y))
    ]


@routes(op.UnidirectionalSequenceLstm, op.UnidirectionalSequenceRnn)
def _recurrent(n: op.UnidirectionalSequenceLstm | op.UnidirectionalSequenceRnn) -> list[Route]:
    """The state has a row for each sample, so only the time axis is free."""
    return [[MIXED, FIXED, FIXED] if n.time_major else [FIXED, MIXED, FIXED]]
