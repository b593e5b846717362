"""Stretching narrow channels over their tensor's range, so that one scale suits them all.

The layers that give a tensor multiply each channel by a factor, and those that read it divide.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.shapes import shape_of
from circleopt.graph import Graph
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.affine import Affine
from circleopt.passes.fuse.commute_affine import COMMUTING, commuted
from circleopt.passes.fuse.weights import along, can_copy, per_input, with_weights
from circleopt.quantization.layers import (
    Layer,
    as_matrix,
    is_layer,
    row_axis,
    row_count,
    weights_of,
)
from circleopt.quantization.specification import activations_of
from circleopt.quantization.statistics import Channels
from circleopt.types.dtype import Array

_FILL = 0.9  # an exponent: the narrower a channel was, the more room it keeps for new inputs
_LARGEST_FACTOR = 32.0
_WEIGHT_NOISE = 0.25  # what is left of it after rounding with compensation
_ROUNDS = 4


class Group(NamedTuple):
    """Tensors that have to share their factors, and the layers that read them."""

    tensors: list[Node]
    readers: list[Layer]


def groups_of(graph: Graph) -> Iterator[Group]:
    seen: set[Node] = set()
    for start in graph.operators():
        if is_layer(start) and start not in seen:
            channels = row_count(start)
            tensors, readers = group = Group([start], [])
            closed = channels > 1
            seen.add(start)
            for tensor in tensors:
                linked = [user for user in tensor.users if _keeps_channels(user, channels)]
                layers = [user for user in tensor.users if _absorbs(user, channels)]
                closed &= len(linked) + len(layers) == len(tensor.users)
                if _keeps_channels(tensor, channels):
                    linked += activations_of(tensor)
                else:
                    closed &= _stretches(tensor)
                readers += layers
                tensors += [each for each in dict.fromkeys(linked) if each not in seen]
                seen.update(linked)
            if closed and readers:
                yield group


def _stretches(n: Node) -> bool:
    """A RELU6 then clips a stretched channel early, but no earlier than its integers would."""
    clamps = (Act.NONE, Act.RELU, Act.RELU6)
    return is_layer(n) and activation_of(n) in clamps and can_copy(weights_of(n))


def _absorbs(n: Node, channels: int) -> TypeGuard[Layer]:
    if not is_layer(n) or not can_copy(weights_of(n)):
        return False
    return not isinstance(n, op.FullyConnected) or weights_of(n).shape[1] % channels == 0


def _keeps_channels(n: Node, channels: int) -> bool:
    """Whether factors on the channels of its operands come out as they went in."""
    if any(shape_of(x)[-1:] != (channels,) for x in (n, *activations_of(n))):
        return False
    if isinstance(n, op.Add | op.Sub):
        return len(activations_of(n)) == 2 and activation_of(n) in (Act.NONE, Act.RELU)
    if not isinstance(n, COMMUTING) or activations_of(n) != [vars(n)["x"]]:
        return False
    factors = Affine(np.arange(channels) + 1)
    after = commuted(n, factors, upward=False)
    return after is not None and np.array_equal(after.scale, factors.scale)


def equalize(graph: Graph, groups: list[Group], seen: Mapping[Node, Channels]) -> None:
    factors: dict[Node, Array] = {}
    for group in groups:
        if all(
            seen[tensor].rows and np.isfinite(seen[tensor].squares).all()
            for tensor in group.tensors
        ):
            factors.update(dict.fromkeys(group.tensors, _factors(group, seen)))
    layers = [n for n in graph.operators() if is_layer(n) and (n in factors or n.x in factors)]
    for n, before, after in [(n, factors.get(n.x), factors.get(n)) for n in layers]:
        graph.replace(n, _rescaled(n, before, after))


def _rescaled(n: Layer, before: Array | None, after: Array | None) -> Node:
    """The layer for an operand and a result that are stretched by these factors.

    The float passes' folds won't do: they decline uneven factors, and some that move a last bit.
    """
    weights, bias = weights_of(n), n.bias
    inward = None if before is None else per_input(n, (1 / before).astype(np.float32))
    outward = (
        None if after is None else along(after.astype(np.float32), row_axis(n), len(weights.shape))
    )
    factors = [each for each in (inward, outward) if each is not None]
    scaled = Const.computed(weights.type, lambda: math.prod(factors, start=weights.array))
    if isinstance(bias, Const) and after is not None:
        bias = Const((bias.array.reshape(-1) * after).astype(np.float32), name=bias.name)
    return with_weights(n, scaled.with_fields(name=weights.name), bias=bias, type=n.type)


def _factors(group: Group, seen: Mapping[Node, Channels]) -> Array:
    """Stretching a channel makes its own steps finer, and those of the weights on it coarser."""
    filled = np.max([_filled(seen[tensor]) for tensor in group.tensors], axis=0)
    largest = np.where(filled > 0, np.minimum(filled.clip(1e-9) ** -_FILL, _LARGEST_FACTOR), 1)
    factors: Array = largest
    for _ in range(_ROUNDS):
        activations, weights = np.sum(
            [_noise(n, seen[n.x], factors) for n in group.readers], axis=0
        )
        # This minimizes activations / factor**2 + weights * factor**2.
        factors = (((activations + 1e-30) / (weights + 1e-60)) ** 0.25).clip(1, largest)
    return factors


def _filled(seen: Channels) -> Array:
    """How much of the tensor's range each channel takes."""
    high, low = max(seen.high.max(), 1e-30), min(seen.low.min(), -1e-30)
    filled: Array = np.maximum(seen.high / high, seen.low / low)
    return filled


def _noise(n: Layer, x: Channels, factors: Array) -> tuple[Array, Array]:
    """What rounding each channel, and the weights on it, add to the variance of the result."""
    channels = len(factors)
    depth = 1 if isinstance(n, op.DepthwiseConv2D) else min(weights_of(n).shape[-1], channels)
    groups = channels // depth
    weights = as_matrix(n).reshape(groups, row_count(n) // groups, -1, depth)
    step = (x.high.max() - x.low.min()) / 255
    of_activations = step**2 * np.einsum("gotc,gotc->gc", weights, weights).reshape(-1)
    if depth == 1:  # each row has a scale of its own, which absorbs the factor
        return of_activations, np.zeros(channels)
    largest = np.abs(weights).max(axis=2) / factors.reshape(groups, 1, depth)
    steps = np.repeat(((largest.max(axis=2) / 127) ** 2).sum(axis=1), depth)
    return of_activations, _WEIGHT_NOISE * weights.shape[2] * steps * x.squares / x.rows
