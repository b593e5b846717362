"""Reordering a tensor's channels for free, by reordering the weights around it.

Channels are the last axis. Operators that treat each channel alone hand an order on; convolutions
and products take any order in, and give any out, if their weights are reordered to match.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, named_axis, permutation
from circleopt.analysis.constants import ints, stored_constant
from circleopt.nodes import Const, Node, Out
from circleopt.types import Dim, Quantization

_REACH = 512  # tensors


class Weight(NamedTuple):
    """An operand that has an entry for each channel along `axis`."""

    node: Node
    operand: int
    axis: int


def channels(x: Node) -> Dim:
    return x.type.shape[-1] if x.type.shape else None


def weights_after(tensor: Node, ignoring: Collection[Node] = ()) -> list[Weight] | None:
    """What has to follow if `tensor` comes with its channels in another order.

    None if something cannot. The readers in `ignoring` are the caller's business.
    """
    return _weights(tensor, lambda node: node is tensor or node in ignoring)


def weights_before(tensor: Node, reader: Node) -> list[Weight] | None:
    """What has to change for `reader` to get the channels of `tensor` in another order."""
    return _weights(tensor, lambda node: node is reader)


def weights_reading(product: op.FullyConnected) -> list[Weight] | None:
    """What has to follow if the rows that a FullyConnected reads come in another order."""
    weight = Weight(product, 1, -1)
    plain = not product.weights_format.value and _is_plain(weight, channels(product.weights))
    return [weight] if plain else None


def reorder(weights: Iterable[Weight], order: Sequence[int]) -> None:
    """Let channel `i` be what channel `order[i]` was."""
    for node, index, axis in weights:
        operand = node.operands[index]
        assert node.graph is not None and operand is not None
        reordered = _taken(operand, list(order), axis)
        node.graph.add(reordered, position=node.position, stem=operand.name or "weights")
        node.graph.set_operand(node, index, reordered)
        node.graph.erase_dead([operand])


def _taken(x: Node, order: list[int], axis: int) -> Node:
    if isinstance(x, op.Dequantize):
        return x.with_fields(x=_taken(x.x, order, axis), type=x.type)
    assert isinstance(x, Const)
    type, old = x.type, x.type.quantization
    along = old and (len(x.shape) == 1 or old.axis == axis % len(x.shape))
    if old and along and len(old.scales) == len(order):
        scales, zero_points = [old.scales[i] for i in order], [old.zero_points[i] for i in order]
        type = type.with_dtype(type.dtype, Quantization(scales, zero_points, old.axis))
    return Const.computed(type, lambda: x.array.take(order, axis), x.name)


def _weights(start: Node, exempt: Callable[[Node], bool]) -> list[Weight] | None:
    """Spread from `start` over all the tensors that must share its order."""
    count = channels(start)
    tensors, seen = [start], {start}
    weights: dict[Weight, None] = {}
    for tensor in tensors:
        quantization = tensor.type.quantization
        if len(tensors) > _REACH or (quantization and not quantization.per_tensor):
            return None
        # Each side is an operator, and the operand that `tensor` is there; None for its result.
        sides: list[tuple[Node, int | None]] = [(tensor, None), *tensor.uses]
        for node, index in sides:
            if tensor is start and exempt(node):
                continue
            node = node.op if isinstance(node, Out) else node
            tied = None if node.stateful or exempt(node) else _tied(node, index, count)
            if tied is None:
                return None
            for each in tied:
                if isinstance(each, Weight):
                    weights[each] = None
                elif each not in seen:
                    seen.add(each)
                    tensors.append(each)
    return list(weights) if all(_is_plain(weight, count) for weight in weights) else None


def _is_plain(weight: Weight, count: Dim) -> bool:
    operand = weight.node.operands[weight.operand]
    stored = stored_constant(operand) if operand else None
    if not stored or not stored.shape or stored.shape[weight.axis] != count:
        return False
    quantization = stored.type.quantization
    return not quantization or (
        quantization.details is None and len(quantization.zero_points) == len(quantization.scales)
    )


def _tied(n: Node, index: int | None, count: Dim) -> list[Node | Weight] | None:
    """The tensors and weights of `n` whose channels go with those of one operand, or the result."""
    match n:
        case op.FullyConnected() if n.weights_format.value:
            return None
        case op.Conv2D() | op.TransposeConv() | op.FullyConnected():
            if index is not None:
                return [Weight(n, 1, -1)] if n.operand_names[index] == "x" else None
            filter = n.weights if isinstance(n, op.FullyConnected) else n.filter
            if isinstance(n, op.Conv2D) and channels(n.x) != channels(filter):
                return None  # in groups
            return [Weight(n, 1, 0), *[Weight(n, len(n.operands) - 1, 0)] * (n.bias is not None)]
        case op.Shape() if index == 0:
            return []
        case op.Reduce() if n.x.type.rank and named_axes(n) == [n.x.type.rank - 1]:
            # Float sums only round differently.
            return [] if index == 0 else None
    data = _channelwise(n)
    if data is None or (index is not None and index not in data):
        return None
    if any(channels(result) != count for result in n.results):
        return None
    tied: list[Node | Weight] = [*n.results]
    for each in data:
        x = n.operands[each]
        if x is None or (isinstance(n, op.Elementwise) and x.type.shape == ()):
            continue
        if channels(x) == count:
            tied.append(Weight(n, each, -1) if stored_constant(x) else x)
        elif channels(x) != 1 or not isinstance(n, op.Elementwise):
            return None
    return tied


def _channelwise(n: Node) -> Sequence[int] | None:
    """The operands with channels, if `n` computes the same whatever their order."""
    last = (n.type.rank or 0) - 1
    match n:
        case op.Elementwise() | op.DepthwiseConv2D() | op.InstanceNorm() if not (
            isinstance(n, op.InstanceNorm) and last != 3
        ):
            return range(len(n.operands))
        case op.RmsNorm():
            return [0, 1]
        case op.Concatenation() if last > 0 and named_axis(n) != last:
            return range(len(n.xs))
        case op.Pool() | op.Resize() | op.View():
            return [0]
        case op.Rowwise() if n.type.dtype.is_float:
            return [0]
        case op.Padded() if (ints(n.paddings) or ())[-2:] == (0, 0):
            return [0]
        case op.Transpose() if (permutation(n) or ())[-1:] == (last,):
            return [0]
        case op.Reduce() if (axes := named_axes(n)) and axes[-1] + 1 != n.x.type.rank:
            return [0]
    return None
