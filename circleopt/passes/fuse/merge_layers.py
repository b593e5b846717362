"""Layers side by side or one after the other, made into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.weights import is_trained_layer, may_sit_at_offset
from circleopt.nodes import Act, Const, Node, i32
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import f32, read_once
from circleopt.passes.fuse.weights import (
    Layer,
    bias_of,
    cancels_exactly,
    float_weights,
    hides_offset,
    is_grouped,
    keeps_digits,
    stays_normal,
    weights_of,
    with_weights,
)
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass, rewrite
from circleopt.rewriting.replace import try_replace
from circleopt.shape_infer import typed
from circleopt.types.dtype import Array

_Dense = op.Conv2D | op.FullyConnected


def _kind(n: Node) -> object:
    """Equal for layers that differ in their output channels only; None for other nodes."""
    if not isinstance(n, _Dense) or (weights := float_weights(n)) is None or bias_of(n) is None:
        return None
    if is_grouped(n):
        return None
    return type(n), n.x, weights.shape[1:], tuple(n.options.values())


def _stacked(layers: Sequence[Any]) -> Layer:
    weights: list[Any] = [*map(weights_of, layers)]
    biases: list[Any] = [*map(bias_of, layers)]
    shape = sum(each.shape[0] for each in weights), *weights[0].shape[1:]
    joined = Const.computed(
        weights[0].type.with_shape(shape),
        lambda: np.concatenate([each.array for each in weights]),
        weights[0].name,
    )
    return with_weights(layers[0], joined, bias=f32(np.concatenate(biases)))


@rewrite(op.Concatenation, inexact=True)
def merge_concatenated_layers(n: op.Concatenation) -> Node | None:
    """Turn like layers on one operand, whose channels are joined, into one wider layer."""
    if n.axis not in (-1, (n.type.rank or 0) - 1) or n.fused_activation_function is not Act.NONE:
        return None
    if len({getattr(x, "x", x) for x in n.xs}) == len(n.xs):
        return None
    runs = [
        list(run) for _, run in groupby(n.xs, lambda x: (read_once(x) and _kind(x)) or object())
    ]
    if len(runs) == len(n.xs):
        return None
    parts = [_stacked(run) if len(run) > 1 else run[0] for run in runs]
    return n.with_fields(xs=parts) if len(parts) > 1 else parts[0]


@local_pass(op.Conv2D, op.FullyConnected, inexact=True)
def merge_sibling_layers(n: Node, context: Context) -> bool:
    """Turn like layers on one operand into one and a SplitV, for a device that pays per layer."""
    if (kind := _kind(n)) is None:
        return False
    assert isinstance(n, _Dense)
    layers = [user for user in n.x.users if _kind(user) == kind]
    if len(layers) < 2 or not n.type.rank:
        return False
    sizes = i32(shape_of(layer)[-1] for layer in layers)
    split = op.SplitV(_stacked(layers), sizes, i32(n.type.rank - 1), num_splits=len(layers))
    # The first replacement brings the merged layer in, so that must be the earliest.
    pairs = sorted(
        zip(layers, typed(split).results, strict=True), key=lambda pair: pair[0].position
    )
    if not try_replace(*pairs[0], context):
        return False
    for pair in pairs[1:]:
        try_replace(*pair, context)
    return True


@rewrite(op.Conv2D, op.FullyConnected, inexact=True)
def merge_stacked_layers(n: op.Conv2D | op.FullyConnected) -> Node | None:
    """Merge a 1x1 convolution or FullyConnected into the like layer before it, if it shrinks."""
    first = n.x
    if type(first) is not type(n) or activation_of(first) is not Act.NONE or not read_once(first):
        return None
    assert isinstance(first, op.Conv2D | op.FullyConnected)
    if isinstance(n, op.Conv2D) and (max(n.stride_h, n.stride_w) > 1 or is_grouped(n)):
        return None
    if n.type.rank != first.type.rank:
        return None
    inner, outer = float_weights(first), float_weights(n)
    if not inner or not outer or inner.shape[0] != math.prod(outer.shape[1:]) or is_grouped(first):
        return None
    shape = outer.shape[0], *inner.shape[1:]
    if math.prod(shape) > math.prod(inner.shape) + math.prod(outer.shape):
        return None
    if (before := bias_of(first)) is None or (after := bias_of(n)) is None:
        return None

    def mixed(values: Array) -> Array:
        return np.tensordot(outer.array.reshape(shape[0], -1), values, 1)

    # A few columns of the product are enough to see whether its terms cancel.
    rows, column = outer.array.reshape(shape[0], -1), inner.array.reshape(len(before), -1)[:, :8]
    limit = math.sqrt(len(before))  # random signs cancel this much
    if cancels_exactly(first) or not keeps_digits(
        np.abs(rows) @ np.abs(column) / limit, rows @ column
    ):
        return None
    if not keeps_digits(np.abs(rows) @ np.abs(before) / limit, np.abs(mixed(before) + after) + 1):
        return None
    offset = not is_trained_layer(first) and may_sit_at_offset(first.x)
    if offset and not hides_offset(np.abs(rows) @ np.abs(before), after):
        return None
    if not stays_normal(inner, np.abs(rows).max(keepdims=True)):
        return None
    weights = Const.computed(inner.type.with_shape(shape), lambda: mixed(inner.array), outer.name)
    return with_activation_of(n, with_weights(first, weights, bias=f32(mixed(before) + after)))
