"""Layers with constant weights, and how an affine function goes into those weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import float_constant, stored_constant
from circleopt.analysis.weights import may_sit_at_offset, takes_differences
from circleopt.analysis.windows import group_count
from circleopt.nodes import Const, Node, Padding
from circleopt.nodes.leaves import DEFERRED_FROM_BYTES
from circleopt.passes.fuse.affine import LARGEST_SHIFT, Affine, f32, values_of
from circleopt.types import DType, Quantization
from circleopt.types.blob import release_mapped_pages
from circleopt.types.dtype import Array

Layer: TypeAlias = op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.Conv3D | op.FullyConnected
LAYERS = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.Conv3D, op.FullyConnected)

_COPY_BUDGET = 1 << 16  # what the copies of one shared constant may take together
_FREE_COPY_BYTES = 1 << 12  # and what they may take of even the smallest model
_MOST_UNEVEN = 8  # the largest scale of an input channel, over the median
_TRANSFORMER_WIDTH, _WIDEST_SPREAD = 256, 2.5
_LARGEST_INPUT_SHIFT = 4  # a larger one removes a mean, which the sums would have to cancel
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_MOST_CANCELLATION = 32
_MOST_OFFSET = 400  # times the rounding error of a float32 stays well within the tolerance
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def weights_of(n: Layer) -> Node:
    return n.weights if isinstance(n, op.FullyConnected) else n.filter


def with_weights(n: Layer, weights: Node, **changes: object) -> Layer:
    field = "weights" if isinstance(n, op.FullyConnected) else "filter"
    return n.with_fields(**{field: weights}, **changes)


def output_axis(n: Layer) -> int:
    """The axis of the weights along which the result's channels lie."""
    return 3 if isinstance(n, op.DepthwiseConv2D) else 4 if isinstance(n, op.Conv3D) else 0


def is_plain(n: Layer) -> bool:
    """Whether it gives floats, from weights of a known shape in their usual order."""
    shape = weights_of(n).type.static_shape
    shuffled = isinstance(n, op.FullyConnected) and (n.weights_format or n.quant_spec)
    return n.type.dtype is DType.FLOAT32 and bool(shape and all(shape)) and not shuffled


def is_grouped(n: Layer) -> bool:
    """Whether it may be a Conv2D whose outputs see only some of the channels."""
    return isinstance(n, op.Conv2D) and group_count(n) != 1


def bias_of(n: Layer) -> Array | None:
    """One number per channel, or None for a bias that is not known."""
    channels = (weights_of(n).type.static_shape or ())[output_axis(n)]
    if n.bias is None:
        return np.zeros(channels)
    values = values_of(n.bias) if n.bias.type.element_count == channels else None
    return None if values is None else np.broadcast_to(values.reshape(-1), channels)


def can_copy(weights: Node) -> bool:
    """Whether a changed copy of these weights leaves the file about as large as it is."""
    if (stored := stored_constant(weights)) is None:
        return False
    # The signatures of a language model, for one, read the same bytes from graphs of their own.
    graph = stored.graph
    graphs = (graph.module.graphs if graph.module else [graph]) if graph else []
    holders = {stored, *(n for each in graphs for n in each.constants.get(stored.data, ()))}
    readers = sum(len(n.uses) for n in holders) + (weights is not stored) * (len(weights.uses) - 1)
    if (copies := (readers - 1) * stored.data.size) <= _FREE_COPY_BYTES or copies > _COPY_BUDGET:
        return copies <= _FREE_COPY_BYTES
    return 8 * copies <= sum(blob.size for each in graphs for blob in each.constants)


def cancels_exactly(n: Layer) -> bool:
    stored = float_constant(weights_of(n))
    return stored is not None and takes_differences(n, stored, output_axis(n))


def keeps_digits(terms: Array, total: Array) -> bool:
    """Whether merged weights lose little by cancellation. `terms` adds up their parts' sizes."""
    return bool(terms.max() <= _MOST_CANCELLATION * np.abs(total).max())


def hides_offset(terms: Array, bias: Array) -> bool:
    """Whether a bias dwarfs the error of folding an offset in, where the operand sits at that.

    The sums then cancel `terms`, and the bias is all that is left of the result.
    """
    return bool(terms.max() <= _MOST_OFFSET * np.abs(bias).max())


def scaled_weights(n: Layer, factor: Array) -> Node | None:
    """The weights times a `factor` of their rank, in as few bytes, if that loses nothing."""
    weights = weights_of(n)
    stored = stored_constant(weights)
    if stored is None or not can_copy(weights):
        return None
    factor = factor.astype(np.float32)
    if (np.abs(np.frexp(factor)[0]) != 0.5).any() and cancels_exactly(n):
        return None
    result: Const | None = None
    if stored.type.dtype is DType.FLOAT32 or (
        stored.type.dtype is DType.FLOAT16 and _halves_stay_exact(stored, factor)
    ):
        if stored.type.dtype is DType.FLOAT32 and not stays_normal(stored, factor):
            return None
        result = Const.computed(stored.type, lambda: _flushed(stored.array * factor), stored.name)
    elif (scales := _scaled_quantization(stored.type.quantization, factor)) is not None:
        result = stored.with_fields(type=stored.type.with_dtype(stored.type.dtype, scales))
    return result if result is None or stored is weights else weights.with_fields(x=result)


def stays_normal(stored: Const, factor: Array) -> bool:
    """Whether the weights that matter stay far from overflow and from the subnormal floats."""
    sizes = np.abs(factor[factor != 0])
    if not sizes.size or (stored.data.size >= DEFERRED_FROM_BYTES and sizes.min() > 1e-6):
        return True  # large weights are read only if in doubt
    largest = float(np.abs(stored.array).max())
    return (
        not largest or 1e-30 < largest * float(sizes.min()) <= largest * float(sizes.max()) < 1e30
    )


def _flushed(weights: Array) -> Array:
    """Many processors are slow on subnormal numbers, and others read them as zero."""
    weights[np.abs(weights) < _SMALLEST_NORMAL] = 0
    return weights


def _halves_stay_exact(stored: Const, factor: Array) -> bool:
    if (np.abs(np.frexp(factor)[0]) != 0.5).any():  # no power of two
        return False
    product = stored.array * factor
    with np.errstate(over="ignore"):
        error = np.abs(product.astype(np.float16) - product).max()
    return bool(error <= 1e-6 * np.abs(product).max())


def _scaled_quantization(old: Quantization | None, factor: Array) -> Quantization | None:
    if old is None or old.details is not None or (factor <= 0).any():
        return None
    if factor.size > 1 and not (old.per_axis and factor.size == factor.shape[old.axis]):
        return None
    return Quantization(
        (np.array(old.scales) * factor.reshape(-1)).tolist(), old.zero_points, old.axis
    )


def along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if each == axis else 1 for each in range(rank)])


def followed_by(n: Layer, f: Affine) -> Layer | None:
    """The layer with `f` applied before its activation; `f` must fit the result's shape."""
    if f.rank > 1 or f.shift_is_epsilon or not is_plain(n) or (bias := bias_of(n)) is None:
        return None
    # A sum is rounded to the size of its bias, which shows once a shift cancels that.
    largest = max(np.abs(bias * f.scale).max(), np.abs(f.shift).max())
    if largest > (LARGEST_SHIFT if f.shifts else _LARGEST_FLOAT):
        return None
    weights: Node | None = weights_of(n)
    if weights and f.scales:
        weights = scaled_weights(n, along(f.scale, output_axis(n), weights.type.rank or 0))
    if weights is None:
        return None
    return with_weights(
        n, weights, bias=n.bias if not (f.shifts or bias.any()) else f32(bias * f.scale + f.shift)
    )


def takes_shift(n: Layer) -> bool:
    """Whether every window lies inside the operand; padding would not be shifted with it."""
    if isinstance(n, op.FullyConnected):
        return True
    shape = n.filter.type.shape or ()
    window = shape[:3] if isinstance(n, op.Conv3D) else shape[1:3]
    inside = n.padding is Padding.VALID or all(size == 1 for size in window)
    return inside and not isinstance(n, op.TransposeConv)


def preceded_by(n: Layer, x: Node, f: Affine) -> Layer | None:
    """A layer on `x` that computes what `n` computes on `f(x)`."""
    weights: Node | None = weights_of(n)
    # A kernel with integer weights rounds its operand, so it must be given the same one.
    if not weights or weights.type.dtype is not DType.FLOAT32 or not is_plain(n):
        return None
    if (spread := f.mapped(lambda part: per_input(n, part))) is None:
        return None
    shape, bias = weights.type.static_shape or (), n.bias
    if f.shifts:
        stored, before = float_constant(weights), bias_of(n)
        if not stored or before is None or not takes_shift(n) or not f.shift_can_move:
            return None
        if np.abs(f.shift).max() > _LARGEST_INPUT_SHIFT:
            return None
        axes = list(range(len(shape)))
        shift = np.broadcast_to(spread.shift, shape)
        added = np.einsum(stored.array, axes, shift, axes, [output_axis(n)])
        release_mapped_pages()
        if not np.abs(added).max() <= LARGEST_SHIFT:
            return None
        if may_sit_at_offset(x):
            terms = np.einsum(np.abs(stored.array), axes, np.abs(shift), axes, [output_axis(n)])
            if not hides_offset(terms, before):
                return None
        bias = f32(before + added)
    if f.scales:
        if _harms_quantization(n, np.abs(f.scale)):
            return None
        weights = scaled_weights(n, np.array(spread.scale, ndmin=len(shape)))
    return with_weights(n, weights, x=x, bias=bias) if weights else None


def _harms_quantization(n: Layer, gains: Array) -> bool:
    """A quantizer has one scale for a row of weights, which a few large gains would use up.

    In a transformer, small gains matter too: they tame channels with huge values. And ahead of so
    wide a layer, the Mul costs next to nothing.
    """
    if isinstance(n, op.FullyConnected) and gains.size >= _TRANSFORMER_WIDTH:
        return bool(gains.max() > _WIDEST_SPREAD * gains.min())
    return gains.max() > _MOST_UNEVEN * np.median(gains) and not isinstance(n, op.DepthwiseConv2D)


def per_input(n: Layer, values: Array) -> Array | None:
    """Numbers for the operand's channels, laid out to broadcast against the weights."""
    shape = weights_of(n).type.static_shape or ()
    if values.ndim != 1:
        return None
    match n:
        case op.Conv3D():
            return values[:, None]
        case op.DepthwiseConv2D():
            return np.repeat(values, shape[3] // values.size)
        case op.Conv2D() if values.size > shape[3]:
            groups = values.reshape(-1, 1, 1, shape[3])
            return np.repeat(groups, shape[0] // len(groups), axis=0)
    return None if shape[-1] % values.size else np.tile(values, shape[-1] // values.size)


def movable_shape(n: Layer) -> tuple[int, ...] | None:
    """The shape of the layer's weights, if they are floats that may be `rearranged`."""
    stored = float_constant(weights_of(n))
    return stored.shape if stored and is_plain(n) and can_copy(weights_of(n)) else None


def rearranged(n: Layer, shape: Sequence[int], move: Callable[[Array], Array]) -> Node:
    """Weights that hold some of the layer's, as `move` picks them, in the same element type."""
    weights = weights_of(n)
    stored = float_constant(weights)
    assert stored is not None
    moved = Const.computed(stored.type.with_shape(shape), lambda: move(stored.array), stored.name)
    return moved if stored is weights else op.Dequantize(moved)


def float_weights(n: Layer) -> Const | None:
    """The layer's weights, if they are a float32 constant that a rewrite may compute with."""
    weights = weights_of(n)
    return weights if isinstance(weights, Const) and movable_shape(n) else None
