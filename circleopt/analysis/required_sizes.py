"""Dynamic axes that only look free: the channels of an image, or a length with a table to add."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.types import Dim, dim

_SIZES = range(1 << 20)


def required_sizes(graph: Graph) -> dict[str, int]:
    """The sizes that weights seem to dictate for named axes.

    Axes that are only fixed together, as height and width are by a number of patches, get one size.
    """
    found: dict[str, int] = {}
    for node in graph.operators():
        for size, wanted in _meeting_sizes(node):
            size = dim.substitute(size, found)
            if isinstance(wanted, int) and dim.symbols(size) and (value := _solved(size, wanted)):
                found |= dict.fromkeys(dim.symbols(size), value)
    return found


def _solved(size: Dim, wanted: int) -> int | None:
    """The roundest value of its axes at which a size is `wanted`. Sizes grow with their axes."""

    def at(value: int) -> int:
        result = dim.substitute(size, dict.fromkeys(dim.symbols(size), value))
        return result if isinstance(result, int) else 0

    values = range(bisect_left(_SIZES, wanted, key=at), bisect_right(_SIZES, wanted, key=at))
    return max(values, key=lambda value: value & -value, default=None)


def _meeting_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of an operand's size and the size of a weight that it must equal."""
    match node:
        case (
            op.Conv2D(x, weight)
            | op.DepthwiseConv2D(x, weight, depth_multiplier=1)
            | op.TransposeConv(x=x, filter=weight)
            | op.FullyConnected(x, weight)
        ) if not isinstance(node, op.FullyConnected) or node.keep_num_dims or x.type.rank == 2:
            yield from zip((x.type.shape or ())[-1:], (weight.type.shape or ())[-1:], strict=False)
        case op.BatchMatMul(x, weight, adj_x=False, adj_y=False):
            yield from zip((x.type.shape or ())[-1:], (weight.type.shape or ())[-2:], strict=False)
        case op.Binary(x, y):
            for pair in zip((x.type.shape or ())[::-1], (y.type.shape or ())[::-1], strict=False):
                yield from () if 1 in pair else (pair, pair[::-1])
