"""The one table of the axis orders that each operator can compute in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.axes import (
    Perm,
    axis_field,
    axis_groups,
    identity,
    inverse,
    named_axes,
    named_axis,
)
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import reinterprets, rounds_as_image_mean
from circleopt.analysis.shapes import rank_of, reshape_target, shape_of
from circleopt.builder.movement import permuted_constant, reshape, reshape_sizes
from circleopt.nodes import Const, Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.passes.layout.orders import LayoutRule, Move, one_each
from circleopt.targets.cost import elements
from circleopt.types import DType

_rule: Table[Callable[[Any], LayoutRule | None]] = Table()


def layout_rule(node: Node) -> LayoutRule | None:
    """None for a node that has to stay as written."""
    describe = _rule.find(type(node))
    if describe is None or node.stateful or reinterprets(node) or stored_constant(node):
        return None
    for tensor in (*node.operands, *node.results):
        if tensor is not None and tensor.type.shape is None:
            return None
        quantization = tensor and tensor.type.quantization
        if quantization and not quantization.per_tensor and not isinstance(tensor, Const):
            return None
    return describe(node) if node.results else None


def _same_axes(x: Node, rebuild: Callable[[Move], Node], **more: Any) -> LayoutRule:
    runs = one_each(rank_of(x))
    return LayoutRule({0: runs}, runs, rebuild, **more)


def _dropping(x: Node, axes: Iterable[int], rebuild: Callable[[Move], Node]) -> LayoutRule:
    return LayoutRule({0: one_each(rank_of(x))}, one_each(rank_of(x), frozenset(axes)), rebuild)


def _gathers(*rows: Node) -> Callable[[Perm], float]:
    """Per-axis operands that are not constant have to be reordered at run time."""
    count = sum(not isinstance(each, Const) for each in rows)
    return lambda order: count * (order != identity(len(order)))


# Elementwise operators


@_rule(op.Elementwise, op.Select)
def elementwise(n: Node) -> LayoutRule | None:
    data = {index: x for index, x in enumerate(n.operands) if x is not None}
    if isinstance(n, op.Select) and any(rank_of(x) != rank_of(n) for x in data.values()):
        return None
    return _broadcasting(n, data, Move.remade)


@_rule(op.BroadcastTo)
def broadcast_to(n: op.BroadcastTo) -> LayoutRule | None:
    if not isinstance(n.shape, Const):
        return None
    return _broadcasting(n, {0: n.x}, lambda move: move.remade(shape=move.rows("shape")))


def _broadcasting(n: Node, data: dict[int, Node], finish: Callable[[Move], Node]) -> LayoutRule:
    rank = rank_of(n)
    runs = {i: one_each(rank, frozenset(range(rank - rank_of(x)))) for i, x in data.items()}
    narrow = {i: x for i, x in data.items() if rank_of(x) < rank and set(shape_of(x)) - {1}}
    if not narrow:
        return LayoutRule(runs, one_each(rank), finish)

    def reshaped(order: Perm) -> list[Node]:
        """The run-time operands of lower rank whose axes are no longer the last ones."""
        return [x for x in narrow.values() if not stored_constant(x) and _strays(x, order)]

    def rebuild(move: Move) -> Node:
        operands = [
            _widened(x, move.order) if index in narrow else x
            for index, x in enumerate(move.operands)
        ]
        return finish(move._replace(operands=operands))

    def offers(order: Perm) -> list[Perm]:
        return [order] if all(reshape_sizes(shape_of(x)) for x in reshaped(order)) else []

    return LayoutRule(runs, one_each(rank), rebuild, offers, lambda order: len(reshaped(order)))


def _strays(x: Node, order: Perm) -> bool:
    missing = len(order) - rank_of(x)
    return any(axis >= missing for axis in order[:missing])


def _widened(x: Node, order: Perm) -> Node:
    """`x`, whose own axes are in order already, with axes of size 1 for those that it lacks."""
    if not _strays(x, order):
        return x
    missing = len(order) - rank_of(x)
    own = iter(range(missing, len(order)))
    spread = [axis if axis < missing else next(own) for axis in order]
    if stored_constant(x):
        return permuted_constant(x, spread)
    wide = reshape(x, [1 if axis < missing else shape_of(x)[axis - missing] for axis in spread])
    assert wide is not None
    return wide


# Operators that name axes


@_rule(op.Concatenation, op.Split, op.SplitV, op.Cumsum, op.ReverseV2)
@_rule(op.Pack, op.ExpandDims, op.Unpack, op.ArgMax, op.ArgMin)
def along_one_axis(n: Any) -> LayoutRule | None:
    """The operator may also add that axis, or drop it."""
    if (axis := named_axis(n)) is None:
        return None
    data = range(len(n.xs)) if n.variadic else [n.operand_names.index("x")]
    before, after = rank_of(n.operands[data[0]]), rank_of(n.results[0])
    rank = max(before, after)
    operand, result = (one_each(rank, frozenset([axis] * (r < rank))) for r in (before, after))

    def rebuild(move: Move) -> Node:
        return move.remade(**axis_field(n, [move.axis(axis)]))

    return LayoutRule(dict.fromkeys(data, operand), result, rebuild)


@_rule(op.Padded, op.Slice, op.Tile)
def per_axis(n: op.Padded | op.Slice | op.Tile) -> LayoutRule | None:
    names = [name for name in n.operand_names if name not in ("x", "value")]
    rows = [getattr(n, name) for name in names]
    if any(shape_of(each)[:1] != (rank_of(n.x),) for each in rows):
        return None

    def rebuild(move: Move) -> Node:
        return move.remade(**{name: move.rows(name) for name in names})

    return _same_axes(n.x, rebuild, extra_ops=_gathers(*rows))


@_rule(op.StridedSlice)
def strided_slice(n: op.StridedSlice) -> LayoutRule | None:
    rank, rows = rank_of(n.x), (n.begin, n.end, n.strides)
    if n.ellipsis_mask or n.new_axis_mask or any(shape_of(each) != (rank,) for each in rows):
        return None

    def rebuild(move: Move) -> Node:
        masks = {
            name: sum((getattr(n, name) >> axis & 1) << to for to, axis in enumerate(move.order))
            for name in ("begin_mask", "end_mask", "shrink_axis_mask")
        }
        return move.remade(**masks, **{key: move.rows(key) for key in ("begin", "end", "strides")})

    dropped = [axis for axis in range(rank) if n.shrink_axis_mask >> axis & 1]
    return _dropping(n.x, dropped, rebuild)._replace(extra_ops=_gathers(*rows))


@_rule(op.Gather)
def gather(n: op.Gather) -> LayoutRule | None:
    if n.batch_dims or stored_constant(n.x):  # a table is best read by its rows
        return None
    rank, count = rank_of(n.x), rank_of(n.indices)
    axis = n.axis % rank
    result = (
        *((before,) for before in range(axis)),
        tuple(range(axis, axis + count)),
        *((after + count - 1,) for after in range(axis + 1, rank)),
    )
    return LayoutRule({0: one_each(rank)}, result, lambda move: move.remade(axis=move.axis(axis)))


@_rule(op.Squeeze)
def squeeze(n: op.Squeeze) -> LayoutRule | None:
    shape = shape_of(n.x)
    axes = {axis % len(shape) for axis in n.squeeze_dims or ()}
    axes = axes or {axis for axis, size in enumerate(shape) if size == 1}
    if len(axes) != len(shape) - rank_of(n):
        return None
    return _dropping(n.x, axes, lambda m: m.remade(squeeze_dims=sorted(map(m.axis, axes))))


@_rule(op.Reduce)
def reduction(n: op.Reduce) -> LayoutRule | None:
    if not (axes := named_axes(n)) or rounds_as_image_mean(n, axes):
        return None

    def rebuild(move: Move) -> Node:
        moved = sorted(map(move.axis, axes))
        if not rounds_as_image_mean(n, moved):
            return move.remade(axes=i32(moved))
        shape = n.type.permuted(move.order).shape or ()
        flat = move.remade(axes=i32(moved), keep_dims=False, type=n.type.with_shape(shape[::3]))
        kept = reshape(flat, shape)
        assert kept is not None
        return kept

    def offers(order: Perm) -> list[Perm]:
        reshaped = rounds_as_image_mean(n, [order.index(axis) for axis in axes])
        return [] if reshaped and not reshape_sizes(n.type.shape) else [order]

    return _dropping(n.x, () if n.keep_dims else axes, rebuild)._replace(offers=offers)


@_rule(op.Shape)
def shape(n: op.Shape) -> LayoutRule:
    def rebuild(move: Move) -> Node:
        sizes = op.Shape(move.operands[0], out_type=n.out_type, type=n.type)
        return op.Gather(sizes, i32(inverse(move.order)), name=n.name)

    return _dropping(n.x, range(rank_of(n.x)), rebuild)._replace(extra_ops=_gathers(n))


# Operators that need their last axes where they are


@_rule(op.Rowwise, op.FullyConnected)
def rowwise(n: op.Rowwise | op.FullyConnected) -> LayoutRule | None:
    match n:
        case op.FullyConnected() if not n.keep_num_dims or shape_of(n)[:-1] != shape_of(n.x)[:-1]:
            return None
        case op.RmsNorm() if rank_of(n.gamma) > 1:
            return None
    last = (rank_of(n.x) - 1,)
    return _same_axes(n.x, Move.remade, offers=lambda order: [order] * (order[-1:] == last))


@_rule(op.BatchMatMul)
def batch_matmul(n: op.BatchMatMul) -> LayoutRule | None:
    """Besides any order of the batch axes, an adjoint flag or a swap of the operands is free."""
    rank = rank_of(n)
    if n.adj_x or {rank_of(n.x), rank_of(n.y)} != {rank} or n.type.dtype is not DType.FLOAT32:
        return None
    if any(stored_constant(x) or x.type.dtype is not DType.FLOAT32 for x in (n.x, n.y)):
        return None
    rows = rank - 2
    depth, columns = (rank, rank - 1) if n.adj_y else (rank - 1, rank)
    x, y, result = (one_each(rank + 1, frozenset([absent])) for absent in (columns, rows, depth))

    swaps = elements(n.x) <= elements(n.y)  # kernels repack the right operand on every call

    def offers(order: Perm) -> list[Perm]:
        # With the depth first it would need adj_x, for which kernels transpose after all.
        pairs = [(rows, columns), (columns, rows)][: 1 + swaps] * (min(order[rows:]) >= rows)
        return [(*order[:rows], a, *rest) for a, b in pairs for rest in ((b, depth), (depth, b))]

    def rebuild(move: Move) -> Node:
        left, right = move.operands if move.order[rows] == rows else move.operands[::-1]
        return move.remade(x=left, y=right, adj_y=move.order[-1] == depth)

    # Kernels want the depth last in both operands, and otherwise transpose the right one.
    return LayoutRule({0: x, 1: y}, result, rebuild, offers, lambda order: order[-1] != depth)


# Reshape


@_rule(op.Reshape)
def regrouping(n: op.Reshape) -> LayoutRule | None:
    before, after, target = shape_of(n.x), shape_of(n), reshape_target(n)
    if 0 in before or target is None or len(target) != len(after):
        return None
    sizes = reshape_sizes(after)
    if sizes is None and (n.shape is None or shape_of(n.shape) != (len(after),)):
        return None

    def rebuild(move: Move) -> Node:
        if move.result_order == identity(len(after)):
            return move.remade()
        if sizes is None:
            return move.remade(shape=move.rows("shape", move.result_order), new_shape=None)
        return move.remade(shape=i32(sizes[axis] for axis in move.result_order), new_shape=None)

    groups = axis_groups(before, after)
    operand, result = (tuple(group[side] for group in groups) for side in (0, 1))
    return LayoutRule({0: operand}, result, rebuild, loose=True)
