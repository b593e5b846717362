"""Layers on one operand whose results are added up, as RepVGG and MobileOne are trained."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.windows import margins_of, windows_of
from circleopt.nodes import Act, Const, Node, Padding
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import Affine, affine_of, f32, read_once
from circleopt.passes.fuse.weights import (
    Layer,
    bias_of,
    cancels_exactly,
    float_weights,
    followed_by,
    keeps_digits,
    with_weights,
)
from circleopt.rewriting.passes import rewrite
from circleopt.types.dtype import Array

_Layer: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.FullyConnected


class _Branch(NamedTuple):
    """A layer, seen from its operand before any Pad. A FullyConnected has no window."""

    layer: _Layer
    image: Node
    strides: tuple[int, ...]
    offsets: tuple[range, ...]
    """The rows and the columns of the image that the first window reads."""
    filter: Const
    bias: Array


def _branch(n: Node) -> _Branch | None:
    if not isinstance(n, _Layer) or activation_of(n) is not Act.NONE or not read_once(n):
        return None
    if not (filter := float_weights(n)) or (bias := bias_of(n)) is None:
        return None
    if cancels_exactly(n):
        return None
    if isinstance(n, op.FullyConnected):
        return _Branch(n, n.x, (), (), filter, bias)
    if not (windows := windows_of(n)) or not (shape := n.x.type.shape):
        return None
    image, starts = n.x, [0, 0]
    if isinstance(image, op.Pad):
        match margins_of(image.paddings):
            case [(0, 0), (top, _), (left, _), (0, 0)]:
                image, starts = image.x, [-top, -left]
    for axis, (window, size) in enumerate(zip(windows, shape[1:3], strict=True)):
        if n.padding is Padding.SAME:
            if not isinstance(size, int) and window.stride > 1 and window.extent > 1:
                return None
            starts[axis] -= window.same_margin(size if isinstance(size, int) else 1)
    rows = range(starts[0], starts[0] + windows[0].extent, n.dilation_h_factor)
    columns = range(starts[1], starts[1] + windows[1].extent, n.dilation_w_factor)
    return _Branch(n, image, (n.stride_h, n.stride_w), (rows, columns), filter, bias)


def _places(offsets: tuple[range, ...], larger: _Branch) -> tuple[Array, ...] | None:
    """The index of these taps in the larger's filter, if it has them all."""
    pairs = list(zip(offsets, larger.offsets, strict=True))
    if not all(offset in own for wanted, own in pairs for offset in wanted):
        return None
    return np.ix_(*([own.index(offset) for offset in wanted] for wanted, own in pairs))


def _added(
    filter: Const, index: tuple[slice | Array, ...], terms: Callable[[], Array]
) -> Const | None:
    def total() -> Array:
        values = filter.array.copy()
        values[index] += terms()
        return values

    if not keeps_digits(np.abs(filter.array), total()):
        return None
    return Const.computed(filter.type, total, filter.name)


def _with_layer(larger: _Branch, smaller: _Branch, sign: int) -> Layer | None:
    alike = (
        type(larger.layer) is type(smaller.layer)
        and larger.filter.shape[-1] == smaller.filter.shape[-1]
    )
    if not alike or smaller.image is not larger.image or smaller.strides != larger.strides:
        return None
    if (places := _places(smaller.offsets, larger)) is None:
        return None
    filter = _added(larger.filter, (slice(None), *places), lambda: sign * smaller.filter.array)
    if filter is None:
        return None
    return with_weights(larger.layer, filter, bias=f32(larger.bias + sign * smaller.bias))


def _with_shortcut(larger: _Branch, shortcut: Node, sign: int) -> Layer | None:
    """The shortcut is the image itself, or the image through a batch norm."""
    f: Affine | None = Affine(sign)
    while shortcut is not larger.image:
        step = activation_of(shortcut) is Act.NONE and read_once(shortcut) and affine_of(shortcut)
        if not step or not f:
            return None
        shortcut, f = step[0], step[1].then(f)
    places = larger.strides == (1, 1) and _places((range(1), range(1)), larger)
    if not f or f.rank > 1 or not places:
        return None
    if larger.image.type.shape != larger.layer.type.shape:
        return None
    scale, channels = f.scale, np.arange(larger.bias.size)
    if isinstance(larger.layer, op.DepthwiseConv2D):
        diagonal = np.zeros_like(channels), *places, channels
    else:
        diagonal = channels, *places, channels % larger.filter.shape[3]
    filter = _added(larger.filter, diagonal, lambda: scale)
    return (
        followed_by(larger.layer.with_fields(filter=filter), Affine(shift=f.shift))
        if filter
        else None
    )


@rewrite(op.Add, op.Sub, inexact=True)
def merge_added_layers(n: op.Add | op.Sub) -> Node | None:
    """Add a like or smaller layer, or a shortcut, into the weights of the layer beside it."""
    sign = 1 if isinstance(n, op.Add) else -1
    for x, other in ((n.x, n.y), (n.y, n.x)):
        if (larger := _branch(x)) is None:
            continue
        if x.type.shape != other.type.shape or None in (x.type.shape or ())[1:]:
            return None
        smaller = _branch(other)
        merged = _with_layer(larger, smaller, sign) if smaller else None
        if merged := merged or _with_shortcut(larger, other, sign):
            subtracted = sign < 0 and x is n.y
            return with_activation_of(n, followed_by(merged, Affine(-1)) if subtracted else merged)
    return None


merge_added_branches = merge_added_layers.part(
    "merge_added_branches",
    "Add a smaller convolution or a shortcut into the filter of the convolution beside it.",
    when=lambda n: not isinstance(n.x, op.FullyConnected),
)
