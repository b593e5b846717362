"""TensorFlow operators that old converters stored as custom ones, as the builtins they now are."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.analysis.windows import Window
from circleopt.builder.movement import transpose
from circleopt.errors import ShapeError
from circleopt.evaluate import evaluate
from circleopt.nodes import Const, Node, i32
from circleopt.passes.simplify.broadcasts import remove_explicit_broadcast
from circleopt.rewriting.passes import Replacement, Rewrite, rewrite
from circleopt.shape_infer import typed
from circleopt.types import DType, Type

_LARGEST_WINDOW = 1024

Resolver = Callable[..., Node | Sequence[Node] | None]


def _resolves(code: str, operand_count: int) -> Callable[[Resolver], Rewrite]:
    """Make a pass of a function that takes such an operator, its attributes and its operands."""

    def make(resolve: Resolver) -> Rewrite:
        def propose(n: op.Custom) -> Replacement:
            if n.custom_code != code or len(n.inputs) != operand_count or None in n.inputs:
                return None
            if (attributes := _attributes(n)) is None:
                return None
            try:
                return _checked(n, resolve(n, attributes, *n.inputs))
            except ShapeError:
                return None  # the name is all that it shares with TensorFlow's operator

        return rewrite(op.Custom)(propose).named(resolve.__name__, resolve.__doc__)

    return make


def _attributes(n: op.Custom) -> dict[str, Any] | None:
    from flatbuffers import flexbuffers

    try:
        found = flexbuffers.Loads(n.custom_options) if n.custom_options else {}
    except (struct.error, ValueError, LookupError, TypeError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _checked(n: op.Custom, new: Replacement) -> Replacement:
    if new is None:
        return None
    replacements = new.results if isinstance(new, Node) else new
    if len(replacements) != len(n.results):
        return None
    for replacement, result in zip(replacements, n.results, strict=True):
        if not typed(replacement).type.fits(result.type):
            return None
    return replacements


@_resolves("AddV2", 2)
def _add(n: op.Custom, _: Any, x: Node, y: Node) -> Replacement:
    if x.type.dtype is not y.type.dtype:
        return None
    add = typed(op.Add(x, y))
    return remove_explicit_broadcast.function(add) or add


@rewrite(op.Custom)
def resolve_customop_add(n: op.Custom) -> Replacement:
    """Turn the custom operator AddV2 into an Add, which needs no BroadcastTo before it."""
    readers = [user for result in n.results for user in result.users]
    if readers and all(isinstance(x, op.Custom) and x.custom_code == "AddV2" for x in readers):
        return _add.function(n) or resolve_former_customop.function(n)
    return _add.function(n)


@_resolves("AddV2", 2)
def fold_add_v2(n: op.Custom, _: Any, x: Node, y: Node) -> Node | None:
    """Replace the custom operator AddV2 on constants by its result."""
    if not (isinstance(x, Const) and isinstance(y, Const) and x.type.dtype is y.type.dtype):
        return None
    add = typed(op.Add(x, y))
    small = add.type.byte_count() <= x.data.size + y.data.size
    sums = evaluate(add, [x.array, y.array]) if small else None
    return Const(sums[0]) if sums else None


@_resolves("BroadcastTo", 2)
def resolve_former_customop(n: op.Custom, _: Any, x: Node, shape: Node) -> Node | None:
    """Turn the custom operator BroadcastTo into the builtin one."""
    return op.BroadcastTo(x, shape) if shape.type.dtype in (DType.INT32, DType.INT64) else None


@_resolves("BatchMatMulV2", 2)
def resolve_customop_batchmatmul(n: op.Custom, given: Any, x: Node, y: Node) -> Node | None:
    """Turn the custom operator BatchMatMulV2 into a BatchMatMul."""
    adjoints: Any = {key: bool(given.get(key)) for key in ("adj_x", "adj_y")}
    return op.BatchMatMul(x, y, **adjoints) if x.type.dtype is y.type.dtype else None


@_resolves("MatMul", 2)
def resolve_customop_matmul(n: op.Custom, given: Any, x: Node, y: Node) -> Node | None:
    """Turn the custom operator MatMul into a FullyConnected."""
    if x.type.rank != 2 or y.type.rank != 2 or x.type.dtype is not y.type.dtype:
        return None
    x = transpose(x, (1, 0)) if given.get("transpose_a") else x
    return op.FullyConnected(x, y if given.get("transpose_b") else transpose(y, (1, 0)))


@_resolves("SplitV", 3)
def resolve_customop_splitv(n: op.Custom, _: Any, x: Node, sizes: Node, axis: Node) -> Node | None:
    """Turn the custom operator SplitV into the builtin one."""
    counts, axes = ints(sizes), ints(axis)
    if not counts or not axes or max(map(abs, counts + axes)) >= 1 << 31:
        return None
    return op.SplitV(x, i32(counts), i32(axes[0]), num_splits=len(counts))


@_resolves("MaxPoolWithArgmax", 1)
def resolve_customop_max_pool_with_argmax(n: op.Custom, given: Any, x: Node) -> list[Node] | None:
    """Turn the custom operator MaxPoolWithArgmax into a MaxPool2D and an ArgMax."""
    padding = given.get("padding")
    match x.type.static_shape, given.get("ksize"), given.get("strides"), n.results:
        case [_, _, _, _], [1, int(h), int(w), 1], [1, int(down), int(across), 1], [_, indices] if (
            min(h, w, down, across) > 0
            and h * w <= _LARGEST_WINDOW
            and padding in ("SAME", "VALID")
            and x.type.dtype is DType.FLOAT32
        ):
            pool = op.MaxPool2D(
                x,
                padding=op.Padding[padding],
                filter_height=h,
                filter_width=w,
                stride_h=down,
                stride_w=across,
            )
            flat = _flat_argmax(typed(pool), bool(given.get("include_batch_in_index")))
            wide = indices.type.dtype is not DType.INT32
            return [pool, op.Cast(flat, type=Type(indices.type.dtype)) if wide else flat]
    return None


def _flat_argmax(pool: op.MaxPool2D, counts_batches: bool) -> Node:
    """For each window, the index of its first largest element in the flattened image."""
    shapes: Any = pool.x.type.shape, pool.type.shape
    (batch, height, width, depth), (_, rows, columns, _) = shapes
    down, across = pool.stride_h, pool.stride_w
    spans = (rows - 1) * down + 1, (columns - 1) * across + 1
    margins = [(0, 0)] * 4
    if pool.padding is op.Padding.SAME:
        margins[1] = Window(pool.filter_height, down).same_margins(height)
        margins[2] = Window(pool.filter_width, across).same_margins(width)
    padded, (top, _), (left, _) = pool.x, margins[1], margins[2]
    if np.any(margins):
        padded = op.PadV2(padded, i32(margins), Const(-np.inf))
    places = list(np.ndindex(pool.filter_height, pool.filter_width))
    taps = [
        op.StridedSlice(
            padded,
            i32([0, y, x, 0]),
            i32([batch, y + spans[0], x + spans[1], depth]),
            i32([1, down, across, 1]),
        )
        for y, x in places
    ]
    # Stacked along the first axis and flattened, so that the rank stays at four.
    stacked = op.Reshape(op.Concatenation(taps, axis=0), i32([len(places), -1]))
    winner = op.ArgMax(stacked, i32(0), output_type=DType.INT32)
    offset = op.Gather(i32((y * width + x) * depth for y, x in places), winner)
    b, y, x, c = np.ogrid[:batch, :rows, :columns, :depth]
    corners = ((b * height * counts_batches + y * down - top) * width + x * across - left) * depth
    in_image = op.Add(op.Reshape(offset, i32(shapes[1])), Const(corners.astype(np.int32)))
    return op.Add(in_image, Const(c.astype(np.int32)))
