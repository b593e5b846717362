"""Sizes to try for dynamic axes. No file says which are valid, so these are guesses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from circleopt.errors import ShapeError, printable
from circleopt.graph import Graph
from circleopt.nodes import Input
from circleopt.shape_infer import infer
from circleopt.types import Dim, Type, dim

Shapes = list[tuple[int, ...]]

_UNEQUAL = (3, 5, 7, 4, 6, 9)
_ROUND = (2, 8, 32, 64, 224, 256, 512, 16000)  # strides and windows rule out the smaller ones
_MOST_ELEMENTS = 1 << 24


class Axis(NamedTuple):
    position: int
    stored: int
    """The stand-in size in the file, which is what a caller gets who does not resize."""


class FreeAxes:
    """The dynamic axes of some inputs, by name. Each unnamed one is an axis of its own."""

    def __init__(self, inputs: Sequence[Input], types: Sequence[Type]) -> None:
        self.axes: dict[str, Axis] = {}
        self._shapes: list[list[Dim]] = []
        for index, (node, type) in enumerate(zip(inputs, types, strict=True)):
            stored = node.extras.get("stored_shape", {}).get("shape") or ()
            shape = [
                dim.symbol(f"{position} of {printable(node.name) or 'input'} (input {index})")
                if size is None
                else size
                for position, size in enumerate(type.shape or ())
            ]
            for position, size in enumerate(shape):
                for name in dim.symbols(size):
                    known = position < len(stored) and size == dim.symbol(name)
                    self.axes.setdefault(
                        name, Axis(position, max(stored[position], 1) if known else 1)
                    )
            self._shapes.append(list(shape))

    def guesses(self) -> Iterator[tuple[dict[str, int], Shapes]]:
        """Sizes by axis and the shapes they give: the stored ones, then the most telling."""
        seen: list[dict[str, int]] = []
        for sizes in self._assignments():
            shapes = [tuple(dim.substitute(size, sizes) for size in s) for s in self._shapes]
            counts = [dim.mul(*shape) for shape in shapes]
            small = all(isinstance(count, int) and count <= _MOST_ELEMENTS for count in counts)
            valid = all(isinstance(size, int) and size >= 0 for shape in shapes for size in shape)
            if sizes not in seen and valid and (small or not seen):
                seen.append(sizes)
                yield sizes, shapes  # type: ignore[misc]

    def _assignments(self) -> Iterator[dict[str, int]]:
        axes = self.axes
        stored = {name: axis.stored for name, axis in axes.items()}
        yield stored
        inner = [
            {name: _UNEQUAL[index % len(_UNEQUAL)] for index, name in enumerate(axes)},
            {name: _UNEQUAL[axis.position % len(_UNEQUAL)] for name, axis in axes.items()},
            {name: 2 * axis.stored for name, axis in axes.items()},
            *(dict.fromkeys(axes, size) for size in _ROUND),
            stored,
        ]
        yield from inner[:2]
        batches = [name for name, axis in axes.items() if axis.position == 0]
        for sizes in inner:
            for factor in (2, 1):
                yield {**sizes, **{name: factor * stored[name] for name in batches}}
        yield from inner


def with_shapes(graph: Graph, shapes: dict[Input, tuple[int, ...]]) -> Graph | None:
    """The graph typed for these inputs, or None if they contradict it or empty a tensor."""
    if all(node.type.shape == shape for node, shape in shapes.items()):
        return graph
    twin = graph.with_fields(name=f"{graph.name}, sized")
    for node, copy in zip(graph.inputs, twin.inputs, strict=True):
        twin.set_type(copy, node.type.with_shape(shapes.get(node, node.type.shape)))
    empty = sum(node.type.element_count == 0 for node in twin.nodes)
    try:
        for operator in twin.operators():
            infer(operator)
    except ShapeError:
        return None
    return twin if sum(node.type.element_count == 0 for node in twin.nodes) <= empty else None
