"""Reading a tensor between its elements: what Resize builds on, and GridSample."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, cast, make, mul, sub
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node

REACHES = {"linear": 1, "cubic": 2}
"""How far an element's weight extends."""

Taps: TypeAlias = list[tuple[Node, Node | None]]

_FARTHEST = 1 << 24


def real(size: m.Size) -> Node:
    return cast(m.scalar(size), F32)


def weight_at(distance: Node, mode: str, cubic_a: float = -0.75) -> Node:
    if mode == "linear":
        return b.maximum(sub(1, distance), 0)
    a, d = cubic_a, b.minimum(distance, 2)
    near, far = b.polynomial(d, a + 2, -a - 3, 0, 1), mul(b.polynomial(d, 1, -5, 8, -4), a)
    return b.select(b.less(d, 1), near, far)


def taps_at(places: Node, size: m.Size, mode: str, extension: str) -> Taps:
    """Along one axis: the elements that are read for these places, each with its weight.

    `extension` is "zeros", or a mode of `moves.within`.
    """
    places = b.clip(places, -_FARTHEST, _FARTHEST)
    base = b.rounded(places) if mode == "nearest" else b.floor(places)
    taps = []
    for offset in range(1 - REACHES.get(mode, 1), REACHES.get(mode, 0) + 1):
        near = add(base, offset)
        wanted = cast(near, I32)
        index = m.within(wanted, size, "edge" if extension == "zeros" else extension)
        weight = weight_at(b.absolute(sub(near, places)), mode) if mode in REACHES else None
        if extension == "zeros":
            weight = b.select(b.equal(index, wanted), weight or b.constant(1, F32), 0)
        taps.append((index, weight))
    return taps


def interpolated(table: Node, axes: Sequence[Taps], lengths: Sequence[m.Size]) -> Node:
    """[batch, points, channels], from flattened images [batch, pixels, channels]."""
    terms = []
    for taps in itertools.product(*axes):
        rows = [mul(at, m.product(lengths[axis + 1 :])) for axis, (at, _) in enumerate(taps)]
        term = make(op.Gather(table, reduce(add, rows), axis=1, batch_dims=1))
        weights = [weight for _, weight in taps if weight]
        terms.append(mul(term, m.unsqueeze(reduce(mul, weights), [2])) if weights else term)
    return reduce(add, terms)


@lowers("GridSample")
def grid_sample(n: Call) -> Node:
    x, grid = n.x, n.y
    if x.type.dtype is not F32 or not 3 <= m.rank(x) == m.rank(grid) <= 5:
        raise ModelError(f"only floats in 1 to 3 dimensions are sampled, not {x.type}")
    mode = n.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix("bi")
    corners = bool(n["align_corners"])
    mirror = "reflect" if corners else "symmetric"
    extensions = {"zeros": "zeros", "border": "edge", "reflection": mirror}
    extension = extensions[n.choice("padding_mode", *extensions)]
    lengths, points = m.sizes_of(x)[2:], m.flatten(grid, 1, m.rank(grid) - 1)
    axes = []
    for axis, length in enumerate(lengths):
        # A point lists its coordinates, each from -1 to 1, from the last axis to the first.
        coordinates = m.gather(points, op.i32(len(lengths) - 1 - axis), 2)
        half = mul(sub(real(length), corners), 0.5)
        places = add(mul(add(coordinates, 1), half), 0 if corners else -0.5)
        axes.append(taps_at(places, length, mode, extension))
    result = interpolated(m.flatten(m.channels_last(x), 1, m.rank(x) - 1), axes, lengths)
    return m.channels_first(m.reshape(result, [*m.sizes_of(grid)[:-1], m.sizes_of(x)[1]]))
