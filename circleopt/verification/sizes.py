"""Sizes to try for inputs. No file says which are valid, so these are guesses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from circleopt import nodes as op
from circleopt.errors import ShapeError, printable
from circleopt.graph import Graph
from circleopt.nodes import Input
from circleopt.shape_infer import infer
from circleopt.types import Dim, Type, dim

Shapes = list[tuple[int, ...]]

_UNEQUAL = (3, 5, 7, 4, 6, 9)
# Strides and windows rule out the smaller ones; speech models want frames or whole seconds.
_ROUND = (2, 8, 32, 64, 48, 128, 224, 256, 512, 576, 1024, 3000, 16000)
_MOST_ELEMENTS = 1 << 24


class Axis(NamedTuple):
    position: int
    last: bool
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
                    stand_in = max(stored[position], 1) if known else 1
                    self.axes.setdefault(name, Axis(position, position == len(shape) - 1, stand_in))
            self._shapes.append(list(shape))

    def shapes(self, sizes: Mapping[str, int]) -> Shapes | None:
        """The inputs' shapes at these sizes, if they can have them."""
        shapes = [tuple(dim.substitute(size, sizes) for size in s) for s in self._shapes]
        valid = all(isinstance(size, int) and size >= 0 for shape in shapes for size in shape)
        small = valid and all(math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)  # type: ignore[arg-type]
        return shapes if small or (valid and sizes == self.stored) else None  # type: ignore[return-value]

    @property
    def stored(self) -> dict[str, int]:
        return {name: axis.stored for name, axis in self.axes.items()}

    def guesses(self) -> Iterator[dict[str, int]]:
        """Sizes by axis: the stored ones, then the most telling, then the most likely to run."""
        axes, stored = self.axes, self.stored
        yield stored
        unequal = {name: _UNEQUAL[index % len(_UNEQUAL)] for index, name in enumerate(axes)}
        yield unequal
        yield {name: _UNEQUAL[axis.position % len(_UNEQUAL)] for name, axis in axes.items()}
        batches = {name: axis.stored for name, axis in axes.items() if axis.position == 0}
        if 3 <= len(inner := [name for name in axes if name not in batches]) <= 4:
            for total in inner:  # a decoder's mask is as long as its cache and its new tokens
                yield unequal | {total: sum(unequal[name] for name in inner if name != total)}
        yield {name: 2 * size for name, size in stored.items()}
        lengths = [name for name, axis in axes.items() if axis.last and axis.position]
        for size in _ROUND:
            yield dict.fromkeys(axes, size) | batches
            yield stored | dict.fromkeys(lengths, size)
        for size in _ROUND:
            yield dict.fromkeys(axes, size)

    def near(self, sizes: dict[str, int], names: Sequence[str]) -> Iterator[dict[str, int]]:
        """Sizes that differ from valid ones in these axes: together, then one by one."""
        alike = [[name for name in names if sizes[name] == size] for size in {*sizes.values()}]
        for group in (names, *alike, *([name] for name in names[:4])):
            yield sizes | {name: 2 * sizes[name] for name in group}


def other_batches(inputs: Sequence[Input], shapes: Shapes) -> Iterator[Shapes]:
    """The shapes with one more in a static batch, as callers resize them."""
    ports = list(zip(inputs, shapes, strict=True))
    batched = [n for n, shape in ports if len(shape) > 1 and _is_static(n, 0)]
    if batched:
        batch = batched[0].type.shape[0]  # type: ignore[index]
        alike = [node for node, shape in ports if shape[:1] == (batch,) and _is_static(node, 0)]
        for group in (alike, [node for node in alike if node in batched], batched[:1]):
            yield [(s[0] + 1, *s[1:]) if node in group else s for node, s in ports]


def other_extents(inputs: Sequence[Input], shapes: Shapes, odd: bool) -> Iterator[Shapes]:
    """The shapes with a longer sequence or a larger image: by one, or by a round amount."""
    ports = list(zip(inputs, shapes, strict=True))
    first, shape = max(ports, key=lambda port: len(port[1]))
    rank = len(shape)
    choices = [range(1, rank - 1), range(2, rank), range(max(rank - 1, 0), rank)]
    for axes in choices:
        old = {shape[axis] for axis in axes}
        if not old or old == {1} or not all(_is_static(first, axis) for axis in axes):
            continue
        new = {size: size + (1 if odd else 32 if size % 32 == 0 else size) for size in old} | {1: 1}
        yield [
            tuple(
                new.get(size, size) if (axis in axes if len(s) == rank else axis > 0) else size
                for axis, size in enumerate(s)
            )
            for _, s in ports
        ]


def _is_static(node: Input, axis: int) -> bool:
    return bool(node.type.shape) and isinstance(node.type.shape[axis], int)  # type: ignore[index]


def keeps_meaning(graph: Graph, resized: Graph, batch: bool) -> bool:
    """A larger image can also run by accident: as groups of channels, or as a larger batch."""
    channels = [
        [(n.x.type.shape or ())[-1:] for n in each.operators() if isinstance(n, op.Conv2D)]
        for each in (graph, resized)
    ]
    if channels[0] != channels[1]:
        return False
    return batch or all(
        (new.x.type.shape or ())[:1] == (1,)
        for old, new in zip(graph.outputs, resized.outputs, strict=True)
        if (old.x.type.shape or ())[:1] == (1,)
    )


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
