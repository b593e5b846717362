"""Which rows of its operands an operator needs to give some rows of its result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axis
from circleopt.analysis.quantization import has_one_scale
from circleopt.analysis.windows import Window, margins_of, windows_of
from circleopt.nodes import Node, Padding
from circleopt.passes.memory.order import arena_share
from circleopt.passes.memory.splits import JOINED_DTYPES, extent
from circleopt.targets.tflite_micro_arena import ALIGNMENT
from circleopt.targets.tflite_micro_kernels import stored_sizes, tensor_bytes
from circleopt.types.dtype import Array

Sliding: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.Pool


class Rows(NamedTuple):
    """Where each of several bands starts and stops."""

    start: Array
    stop: Array

    def hull(self, other: Rows) -> Rows:
        return Rows(np.minimum(self.start, other.start), np.maximum(self.stop, other.stop))

    def differs(self, other: Rows) -> Array:
        return (self.start != other.start) | (self.stop != other.stop)  # type: ignore[no-any-return]

    @property
    def size(self) -> Array:
        return self.stop - self.start


class Cut(NamedTuple):
    """How one operator gives some rows."""

    reads: Rows
    gives: Rows
    """More than were asked for where SAME padding spoils rows at a band's edge."""
    padded: Rows | None = None
    """`reads` with the rows of padding that a Pad has to add."""


def band_axis(n: Node) -> int | None:
    """Rows, or the columns of an image that is one row high, as a signal's is."""
    shape = n.type.shape
    if shape is None or len(shape) != 4 or not all(isinstance(size, int) for size in shape[1:]):
        return None
    return 1 if shape[1] != 1 else 2


def row_operands(n: Node, axis: int) -> list[Node] | None:
    """If some rows of the result depend on some rows of a few operands only: those."""
    if not _is_image(n) or n.stateful:
        return None
    operands: list[Node]
    match n:
        case op.Conv2D() | op.DepthwiseConv2D() | op.FullyConnected():
            fixed = n.operands[1] is not n.x and n.operands[1].type.static_shape  # type: ignore[union-attr]
            rowwise = not isinstance(n, op.FullyConnected) or n.keep_num_dims
            operands = [n.x] if fixed and rowwise else []
        case op.AveragePool2D() | op.MaxPool2D() | op.Unary() | op.Rowwise():
            operands = [n.x]
        case op.DepthToSpace() | op.SpaceToDepth():
            operands = [n.x]
        case op.Pad() | op.PadV2():
            operands = [n.x] if margins_of(n.paddings) else []
        case op.ResizeNearestNeighbor():
            whole = _is_image(n.x) and not extent(n, axis) % extent(n.x, axis)
            power = whole and (extent(n, axis) // extent(n.x, axis)).bit_count() == 1
            operands = [n.x] if power and not n.align_corners else []
        case op.Concatenation():
            operands = list(n.xs) if named_axis(n) != axis else []
        case op.Binary():
            if n.x.type.shape is None or n.y.type.shape is None:
                return None
            operands = [x for x in (n.x, n.y) if (1, 1, 1, 1, *(x.type.shape or ()))[axis - 4] != 1]
        case _:
            return None
    return list(dict.fromkeys(operands)) if operands and all(map(_is_image, operands)) else None


def _is_image(tensor: Node) -> bool:
    """Of a type that Slice and Concatenation take, and with a batch that files store rightly."""
    if (
        band_axis(tensor) is None
        or tensor.type.dtype not in JOINED_DTYPES
        or not has_one_scale(tensor)
    ):
        return False
    sizes = stored_sizes(tensor)
    return min(sizes) > 0 and (isinstance((tensor.type.shape or ())[0], int) or sizes[0] == 1)


def cut(n: Node, axis: int, wanted: Rows, pads_depthwise: bool) -> Cut:
    """A SAME convolution becomes a Pad and a VALID one, or stays SAME and gives rows to crop."""
    if isinstance(n, op.Pad | op.PadV2):
        before = (margins_of(n.paddings) or [])[axis][0]
        padded = Rows(wanted.start - before, wanted.stop - before)
        return Cut(_within(padded, extent(n.x, axis)), wanted, padded)
    if isinstance(n, op.SpaceToDepth):
        return Cut(Rows(wanted.start * n.block_size, wanted.stop * n.block_size), wanted)
    if isinstance(n, op.ResizeNearestNeighbor | op.DepthToSpace):
        factor = extent(n, axis) // extent(n.x, axis)
        reads = Rows(wanted.start // factor, -(-wanted.stop // factor))
        return Cut(reads, Rows(reads.start * factor, reads.stop * factor))
    if not isinstance(n, Sliding):
        return Cut(wanted, wanted)
    size, (span, stride) = extent(n.x, axis), _windows(n)[axis - 1]
    before = own_margins(n)[axis][0]
    padded = Rows(wanted.start * stride - before, (wanted.stop - 1) * stride - before + span)
    reads = _within(padded, size)
    if not any(map(any, own_margins(n))):
        return Cut(reads, wanted)
    if isinstance(n, op.Conv2D) or (pads_depthwise and isinstance(n, op.DepthwiseConv2D)):
        return Cut(reads, wanted, padded)
    # SAME pads a band as it does the whole if both start and stop alike between strides.
    reads = Rows(reads.start - reads.start % stride, reads.stop + (size - reads.stop) % stride)
    return Cut(reads, Rows(reads.start // stride, -(-reads.stop // stride)))


def _within(rows: Rows, size: int) -> Rows:
    return Rows(np.maximum(rows.start, 0), np.minimum(rows.stop, size))


def _windows(n: Any) -> list[Window]:
    return windows_of(n) or []


def own_margins(n: Sliding) -> list[tuple[int, int]]:
    """What its own padding adds, on all four axes."""
    if n.padding is Padding.VALID:
        return [(0, 0)] * 4
    sides = [window.same_margins(extent(n.x, axis)) for axis, window in enumerate(_windows(n), 1)]
    return [(0, 0), *sides, (0, 0)]


def row_bytes(tensor: Node, axis: int) -> int:
    return tensor_bytes(tensor) // extent(tensor, axis)


def is_free(tensor: Node, axis: int, start: Any) -> Any:
    """Whether the offline plan can leave the rows from `start` on in place, inside the whole."""
    leading = math.prod(stored_sizes(tensor)[:axis]) == 1 and arena_share(tensor) > 0
    return leading & (start * row_bytes(tensor, axis) % ALIGNMENT == 0)
