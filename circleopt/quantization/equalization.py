"""Stretching narrow channels over their tensor's range, so that one scale suits them all.

The layers that give a tensor multiply each channel by a factor, and those that read it divide.
"""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.graph import Graph
from circleopt.nodes import Act, Const, Node
from circleopt.passes.fuse.weights import along, per_input, with_weights
from circleopt.quantization.channels import FIXED, Labels
from circleopt.quantization.gates import floor_of, gated_tensor, unstretch
from circleopt.quantization.layers import (
    Layer,
    as_matrix,
    is_layer,
    row_axis,
    row_count,
    weights_of,
)
from circleopt.quantization.statistics import Channels
from circleopt.types.dtype import Array

_FILL = 0.8  # an exponent: the narrower a channel was, the more room it keeps for new inputs
_LARGEST_FACTOR = 32.0
_SHORT_SIDE = 0.3  # of a range's longer side; the shorter may grow to this
_WEIGHT_NOISE = 0.25  # what is left of it after rounding with compensation
_ROUNDS = 4
_WORTH_A_GATE = 2.0  # times less noise


class Equalization:
    """Of one graph. Show `seen` the calibration samples, and then `apply` it."""

    def __init__(self, graph: Graph, all_int8: bool) -> None:
        self._graph, self._labels = graph, Labels(graph, all_int8)
        self._readers = list(filter(self._labels.absorbs, graph.operators()))
        gates = {gated_tensor(n): n for n in graph.operators()}
        self._gates = {x: gates[x] for x in self._labels.of if x in gates}
        self.seen = {
            x: Channels(x, floor_of(gates[x]) if x in gates else -math.inf) for x in self._labels.of
        }

    def apply(self) -> dict[Node, Array]:
        """Returns, for each stretched tensor that a gate reads, the floor of each channel."""
        chosen = self._factors()
        factors = {
            x: each for x, at in self._labels.of.items() if ((each := chosen[at]) != 1).any()
        }
        graph, floors = self._graph, {}
        layers = [n for n in graph.operators() if is_layer(n) and (n in factors or n.x in factors)]
        for n, before, after in [(n, factors.get(n.x), factors.get(n)) for n in layers]:
            graph.replace(n, new := _rescaled(n, before, after))
            if after is not None and (gate := self._gates.get(n)):
                floors[new] = floor_of(gate) * after
        for x, gate in self._gates.items():
            if x in factors:
                unstretch(graph, gate, factors[x])
        return floors

    def _factors(self) -> Array:
        """Stretching a channel makes its steps finer, and those of the weights on it coarser."""
        labels, largest = self._labels.of, self._largest_factors()
        readers = [n for n in self._readers if self.seen[n.x].is_usable]
        factors = largest
        for _ in range(_ROUNDS):
            activations, weights = noise = np.zeros((2, len(factors)))
            for n in readers:
                at = labels[n.x]
                np.add.at(noise.T, at, np.transpose(_noise(n, self.seen[n.x], factors[at])))
            # This minimizes activations / factor**2 + weights * factor**2.
            factors = (((activations + 1e-30) / (weights + 1e-60)) ** 0.25).clip(1, largest)
        for at in (labels[x] for x in self._gates):
            if activations[at].sum() <= _WORTH_A_GATE * (activations[at] / factors[at] ** 2).sum():
                factors[at] = 1
        return factors

    def _largest_factors(self) -> Array:
        """As far as each channel can be stretched within the ranges of all its tensors."""
        labels = self._labels.of
        own = {x: _filled(seen) for x, seen in self.seen.items()}
        joined, filled = np.zeros((2, self._labels.count))
        for x in labels:
            if isinstance(x, op.Concatenation):
                np.maximum.at(joined, labels[x], own[x])
        for x, at in labels.items():
            # A part of a concatenation may grow as a whole, to the range that it will share.
            grows = at.all() and joined[at].all() and activation_of(x) is not Act.RELU6
            share = joined[at].max() if grows and self.seen[x].is_usable else 1
            np.maximum.at(filled, at, own[x] * share)
        filled[FIXED] = 1
        return np.where(filled > 0, np.minimum(filled.clip(1e-9) ** -_FILL, _LARGEST_FACTOR), 1)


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


def _filled(seen: Channels) -> Array:
    """How much of the tensor's range each channel takes."""
    if not seen.is_usable:
        return np.ones(1)
    high, low = max(seen.high.max(), 1e-30), min(seen.low.min(), -1e-30)
    if activation_of(seen.tensor) is not Act.RELU6:
        high, low = max(high, -low * _SHORT_SIDE), min(low, -high * _SHORT_SIDE)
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
