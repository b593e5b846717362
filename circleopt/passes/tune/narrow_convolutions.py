"""Convolutions with too few channels to fill a vector, as wider ones that give the same sums."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.quantization import reinterprets, stored_zero
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.slices import Section, Span
from circleopt.analysis.windows import margins_of, windows_of
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Act, Const, Node, Padding, i32
from circleopt.passes.fuse.affine import f32
from circleopt.passes.fuse.weights import can_copy, is_grouped, movable_shape, rearranged
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types import Quantization, Type, dim
from circleopt.types.dtype import Array

_FACTORS = (1, 2, 3, 4, 6, 8, 16)
_FULL_VECTOR = 32  # channels


class _Rows(NamedTuple):
    """A convolution along its rows, as a VALID one on an image with margins."""

    image: Node
    margins: list[tuple[int, int]]
    width: int
    """The image's, without the margins."""


def _rows_of(n: op.Conv2D) -> _Rows | None:
    image, margins = n.x, [(0, 0)] * 4
    if isinstance(image, op.Pad) and len(image.uses) == 1 and not reinterprets(image):
        own = margins_of(image.paddings)
        if own and not any(own[0] + own[3]):
            image, margins = image.x, own
    windows, shape = windows_of(n), n.x.type.shape
    if (
        is_grouped(n)
        or not windows
        or not shape
        or not isinstance(width := shape_of(image)[2], int)
    ):
        return None
    for axis, window in enumerate(windows, 1) if n.padding is Padding.SAME else ():
        size = shape[axis] if isinstance(shape[axis], int) else 1 if window.stride == 1 else None
        if not isinstance(size, int):
            return None
        before, after = window.same_margins(size)
        margins[axis] = margins[axis][0] + before, margins[axis][1] + after
    return _Rows(image, margins, width)


def _padded(x: Node, rows: tuple[int, int], columns: tuple[int, int]) -> Node:
    return op.Pad(x, i32([(0, 0), rows, columns, (0, 0)])) if any(rows + columns) else x


def _cheapest(forms: Iterable[Node | None], context: Context) -> Node | None:
    return min(filter(None, forms), key=context.cost_of, default=None)


@rewrite(op.Conv2D, inexact=True, only_if_cheaper=True)
def split_narrow_convolution(n: op.Conv2D, context: Context) -> Node | None:
    """Deal a narrow convolution's filter columns out to more channels, then add those up."""
    outputs, _, width, _ = movable_shape(n) or (_FULL_VECTOR, 0, 0, 0)
    if outputs >= _FULL_VECTOR // 2 or not (rows := _rows_of(n)):
        return None
    counts = (count for count in range(2, _FULL_VECTOR + 1) if width % count == 0)
    return _cheapest((_dealt_out(n, rows, count) for count in counts), context)


def _dealt_out(n: op.Conv2D, rows: _Rows, count: int) -> Node | None:
    """Each part of the filter gives a term of the sum, `lag` pixels after the part before it."""
    outputs, height, width, inputs = n.filter.type.declared_sizes()
    taps = width // count
    lag, between_pixels = divmod(taps * n.dilation_w_factor, n.stride_w)
    if between_pixels:
        return None

    def parts(weights: Array) -> Array:
        return weights.reshape(outputs, height, count, taps, inputs).transpose(2, 0, 1, 3, 4)

    partial = typed(
        n.with_fields(
            x=_padded(rows.image, rows.margins[1], rows.margins[2]),
            filter=rearranged(n, (count * outputs, height, taps, inputs), parts),
            bias=f32(np.zeros(count * outputs)),
            padding=Padding.VALID,
            fused_activation_function=Act.NONE,
        )
    )
    *leading, columns, _ = shape_of(partial)
    spread = reshape(partial, [*leading, dim.mul(columns, count), outputs])
    # Laid out along the row, the next term of a sum is `lag` pixels and one part further.
    return spread and op.DepthwiseConv2D(
        spread,
        f32(np.ones((1, 1, count, outputs))),
        n.bias,
        padding=Padding.VALID,
        stride_w=count,
        dilation_w_factor=count * lag + 1,
        fused_activation_function=n.fused_activation_function,
    )


@rewrite(op.Conv2D, inexact=True, only_if_cheaper=True)
def fold_columns_into_channels(n: op.Conv2D, context: Context) -> Node | None:
    """Let a convolution with few channels take several neighbouring pixels for one."""
    filter, bias = n.filter, n.bias
    if not isinstance(filter, Const) or not isinstance(bias, Const) or not can_copy(filter):
        return None
    outputs, _, _, inputs = filter.shape
    if min(outputs, 2 * inputs) >= _FULL_VECTOR // 2 or n.dilation_w_factor != 1:
        return None
    # An integer layer's sums stay exact. One that rounds its float operand is left alone.
    if n.x.type.dtype is not filter.type.dtype or not (rows := _rows_of(n)):
        return None
    return _cheapest((_folded(n, filter, bias, rows, count) for count in _FACTORS), context)


def _folded(n: op.Conv2D, filter: Const, bias: Const, rows: _Rows, count: int) -> Node | None:
    """Each pixel of the new layer gives `count` results, of `count` strides of the image."""
    (outputs, height, width, inputs), span = filter.shape, count * n.stride_w
    *leading, results, _ = shape_of(n)
    if span == 1 or rows.width % span or not isinstance(results, int):
        return None
    # The zeros that fill up the filter would turn an infinity next to a window into NaN.
    if n.type.dtype.is_float and (count > 1 or width % span or rows.margins[2][0] % span):
        return None
    left, lead = -(-rows.margins[2][0] // span), -rows.margins[2][0] % span
    taps, blocks = -(-(lead + width + span - n.stride_w) // span), -(-results // count)
    right = blocks + taps - 1 - left - rows.width // span
    x = reshape(rows.image, [*shape_of(rows.image)[:2], rows.width // span, span * inputs])
    if x is None or right < 0:
        return None
    shape = count * outputs, height, taps, span * inputs

    def shifted() -> Array:
        wide = np.full(
            (count, outputs, height, taps * span, inputs), stored_zero(filter), filter.array.dtype
        )
        for index in range(count):
            wide[index, :, :, lead + index * n.stride_w :][:, :, :width] = filter.array
        return wide

    layer = n.with_fields(
        x=_padded(x, rows.margins[1], (left, right)),
        filter=Const.computed(_repeated(filter.type, shape, count), shifted, filter.name),
        bias=Const(np.tile(bias.array, count), type=_repeated(bias.type, None, count)),
        padding=Padding.VALID,
        stride_w=1,
    )
    if not (image := reshape(layer, [*leading, blocks * count, outputs])):
        return None
    return sliced(Section.whole(image).with_span(2, Span(0, results)))


def _repeated(type: Type, shape: Sequence[int] | None, count: int) -> Type:
    """The type of weights whose output channels come `count` times."""
    found = type.quantization
    if found and not found.per_tensor:
        found = Quantization(found.scales * count, found.zero_points * count, 0)
    return Type(type.dtype, shape, found)
