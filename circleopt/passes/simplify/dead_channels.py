"""Removing the channels of 8-bit layers that are constant, or that nothing reads."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.analysis import channel_ranges as ranges
from circleopt.analysis.channel_ranges import Bounds, is_8_bit, offset_weights
from circleopt.analysis.quantization import stored_zero
from circleopt.builder.channels import (
    Layer,
    channel_count,
    channel_operands,
    is_layer,
    makes_channels,
    weights_of,
    with_channels,
)
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass
from circleopt.types import DType, Quantization, Type
from circleopt.types.dtype import Array

LANES = 8
"""Channels go in multiples of this. LiteRT picks its fast kernels, and with them its way of
rounding, by what is left over."""

MICRO_LANES = 4
"""What a Cortex-M loads at once."""


@dataclass(eq=False)
class _Stream:
    """Tensors that share their channels: from the layers that make them to those that mix them."""

    tensors: list[Node]
    readers: list[Layer] = field(default_factory=list)
    live: Array | None = None
    kept: Array | None = None


@graph_pass
def remove_dead_channels(graph: Graph, context: Context) -> bool:
    """Remove 8-bit channels that are constant for every input, or that no weight reads."""
    if not any(_is_8_bit_layer(node) for node in graph.nodes):
        return False
    operators = graph.operators()
    lanes = MICRO_LANES if context.target.name == "tflite-micro" else LANES
    streams = _streams(operators)
    stream_of = {tensor: stream for stream in streams for tensor in stream.tensors}
    bounds = _bounds(operators, stream_of)
    for stream in reversed(streams):
        _choose_channels(stream, stream_of, bounds, lanes)
    remade: dict[Node, Node] = {}
    for node in operators if any(stream.kept is not None for stream in streams) else ():
        new = node
        if _mixes_channels(node) and (read := stream_of.get(node.x)) and read.kept is not None:
            new = _reading(node, read, bounds, remade[node.x])
        if (made := stream_of.get(node)) and made.kept is not None:
            new = with_channels(new, made.kept, remade)
        if new is not node:
            remade[node] = new
    if not all(context.permits(old, [new]) for old, new in remade.items()):
        return False
    for old, new in remade.items():
        graph.replace(old, new)
    return bool(remade)


def _is_8_bit_layer(n: Node) -> TypeGuard[Layer]:
    if not isinstance(n, Layer) or not is_8_bit(n) or not is_8_bit(n.x) or not is_layer(n):
        return False
    weights = weights_of(n).type
    if weights.dtype is not n.type.dtype or not weights.quantization:
        return False
    one_zero = len(set(weights.quantization.zero_points)) == 1
    return one_zero and (n.bias is None or n.bias.type.dtype is DType.INT32)


def _mixes_channels(n: Node) -> TypeGuard[op.Conv2D | op.FullyConnected]:
    if isinstance(n, op.DepthwiseConv2D) or not _is_8_bit_layer(n):
        return False
    return channel_count(n.x) == weights_of(n).shape[-1]


def _streams(operators: list[Node]) -> list[_Stream]:
    """Those whose every tensor can lose channels, in the order in which they start."""
    sources = {n: [] if makes_channels(n) else channel_operands(n) for n in operators}
    streams: list[_Stream] = []
    seen: set[Node] = set()
    for start in operators:
        if start in seen or not makes_channels(start):
            continue
        stream, closed = _Stream([start]), True
        seen.add(start)
        for tensor in stream.tensors:
            linked = list(sources.get(tensor) or ())
            closed &= sources.get(tensor) is not None and is_8_bit(tensor)
            closed &= not isinstance(tensor, Layer) or _is_8_bit_layer(tensor)
            for user in tensor.users:
                if _mixes_channels(user):
                    stream.readers.append(user)
                elif tensor in (sources.get(user) or ()):
                    linked.append(user)
                else:
                    closed = False
            stream.tensors += [each for each in dict.fromkeys(linked) if each not in seen]
            seen.update(linked)
        if closed and stream.readers and not any(t.stateful for t in stream.tensors):
            streams.append(stream)
    return streams


def _bounds(operators: list[Node], wanted: Container[Node]) -> dict[Node, Bounds]:
    """Of the `wanted` tensors. Any other may have every value of its type."""
    known: dict[Node, Bounds] = {}
    for n in (each for each in operators if each in wanted):
        if _is_8_bit_layer(n):
            aligned = _mixes_channels(n) or channel_operands(n)
            x = known.get(n.x) if aligned else None
            known[n] = ranges.layer_bounds(n, weights_of(n), x or ranges.any_value(n.x))
        elif channel_operands(n) and (found := ranges.carried_bounds(n, known)):
            known[n] = found
    return known


def _constants(reader: Layer, bounds: dict[Node, Bounds]) -> tuple[Array, Array]:
    """Which channels add the same to each of a layer's sums, and their values less zero."""
    shape = weights_of(reader).shape[-1:]
    x = bounds.get(reader.x) or ranges.any_value(reader.x)
    low, high = (np.broadcast_to(side, shape) for side in x)
    values = (low - stored_zero(reader.x)).astype(np.int64)
    return (low == high) & ((values == 0) | (not ranges.reads_padding(reader))), values


def _choose_channels(
    stream: _Stream, stream_of: dict[Node, _Stream], bounds: dict[Node, Bounds], lanes: int
) -> None:
    live = np.zeros(channel_count(stream.tensors[0]) or 0, bool)
    for reader in stream.readers:
        weights, made = weights_of(reader), stream_of.get(reader)
        rows = weights.array if made is None or made.live is None else weights.array[made.live]
        read = (rows != stored_zero(weights)).reshape(-1, len(live)).any(0)
        live |= read & ~_constants(reader, bounds)[0]
    spare = (len(live) - max(int(live.sum()), lanes)) // lanes * lanes
    if spare > 0 and all(_folded_bias(r, ~live, bounds) is not None for r in stream.readers):
        stream.live = live
        stream.kept = np.delete(np.arange(len(live)), np.flatnonzero(~live)[-spare:])


def _folded_bias(reader: Layer, dead: Array, bounds: dict[Node, Bounds]) -> Array | None:
    """The bias with what the dead channels add; None if that is more than a bias can hold."""
    constant, values = _constants(reader, bounds)
    folded = dead & constant
    taps = offset_weights(weights_of(reader))[..., folded].astype(np.int64)
    bias: Array = (taps * values[folded]).reshape(len(taps), -1).sum(1)
    if isinstance(reader.bias, Const):
        bias += reader.bias.array
    return bias if np.abs(bias).max() <= ranges.ACCUMULATOR_LIMIT else None


def _reading(reader: Layer, stream: _Stream, bounds: dict[Node, Bounds], x: Node) -> Node:
    """The layer on the channels that stay. The dead ones among those get no weight."""
    assert stream.live is not None and stream.kept is not None
    weights, bias = weights_of(reader), reader.bias
    taps = np.where(stream.live, weights.array, stored_zero(weights))[..., stream.kept]
    sums = _folded_bias(reader, ~stream.live, bounds)
    assert sums is not None and weights.type.quantization and x.type.quantization
    if bias is not None:
        bias = bias.with_fields(data=sums)
    elif sums.any():
        scales = np.array(weights.type.quantization.scales) * x.type.quantization.scales[0]
        bias = Const(sums, type=Type(DType.INT32, None, Quantization(scales.tolist())))
    narrower = Const(taps, name=weights.name, type=weights.type)
    return reader.with_operands([x, narrower, bias], type=reader.type)
