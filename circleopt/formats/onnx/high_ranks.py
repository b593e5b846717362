"""Operators on more than six axes. XNNPACK accepts them, and then fails to load the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.axes import axis_field, named_axes
from circleopt.builder.eager import make, make_all
from circleopt.formats.onnx import moves as m
from circleopt.graph import Graph
from circleopt.nodes import Node

_MAX_RANK = 6
_ALONG_AXES = (op.Concatenation, op.Split, op.SplitV, op.Reduce)


def lower_high_ranks(graph: Graph) -> None:
    """Merge the axes that such an operator does not work along, between Reshapes."""
    for n in graph.operators():
        if isinstance(n, (*_ALONG_AXES, op.FullyConnected, op.Softmax)):
            data = n.xs if isinstance(n, op.Concatenation) else [n.x]
            if (data[0].type.rank or 0) > _MAX_RANK and (results := _flattened(n, data)):
                graph.replace(n, *results)


def _flattened(n: Any, data: Sequence[Node]) -> list[Node] | None:
    sizes, axes = m.sizes_of(data[0]), named_axes(n)
    if not isinstance(n, _ALONG_AXES):
        rows = make(n.with_fields(x=m.flatten(n.x, len(sizes) - 1)))
        return [m.reshape(rows, [*sizes[:-1], m.sizes_of(rows)[1]])]
    if not axes:
        return None
    if isinstance(n, op.Reduce):
        x = n.x
        for axis in reversed(axes):
            x = make(n.with_fields(x=m.flatten(x, axis, axis + 1), **axis_field(n, [1])))
            sizes[axis : axis + 1] = [1] * n.keep_dims
            x = m.reshape(x, sizes)
        return [x]
    (axis,) = axes
    flat = [m.flatten(x, axis, axis + 1) for x in data]
    operands = {"xs": flat} if isinstance(n, op.Concatenation) else {"x": flat[0]}
    parts = make_all(n.with_fields(**operands, **axis_field(n, [1])))
    return [m.reshape(x, [*sizes[:axis], m.sizes_of(x)[1], *sizes[axis + 1 :]]) for x in parts]
