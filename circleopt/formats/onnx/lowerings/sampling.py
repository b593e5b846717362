"""Reading a tensor between its elements: what Resize builds on, and GridSample."""

from __future__ import annotations

import itertools
from functools import reduce

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, cast, make, mul, sub
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node

REACHES = {"linear": 1, "cubic": 2}
"""How far an element's weight extends."""

_FARTHEST = 1 << 24


def real(size: m.Size) -> Node:
    return cast(m.scalar(size), F32)


def weight_at(distance: Node, mode: str, cubic_a: float = -0.75) -> Node:
    if mode == "linear":
        return b.maximum(sub(1, distance), 0)
    a, d = cubic_a, b.minimum(distance, 2)
    near, far = b.polynomial(d, a + 2, -a - 3, 0, 1), mul(b.polynomial(d, 1, -5, 8, -4), a)
    return b.select(b.less(d, 1), near, far)


def _taps(n: Call, coordinates: Node, size: m.Size) -> list[tuple[Node, Node | None]]:
    """Along one axis: the elements that are read for coordinates from -1 to 1, with weights."""
    corners = bool(n["align_corners"])
    half = mul(sub(real(size), corners), 0.5)
    places = add(mul(add(coordinates, 1), half), 0 if corners else -0.5)
    places = b.clip(places, -_FARTHEST, _FARTHEST)
    mode = n.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = n.choice("padding_mode", "zeros", "border", "reflection")
    extension = "edge" if padding != "reflection" else "reflect" if corners else "symmetric"
    base = b.rounded(places) if mode == "nearest" else b.floor(places)
    taps = []
    for offset in range(1 - REACHES.get(mode, 1), REACHES.get(mode, 0) + 1):
        near = add(base, offset)
        wanted = cast(near, I32)
        index = m.within(wanted, size, extension)
        weight = weight_at(b.absolute(sub(near, places)), mode) if mode in REACHES else None
        if padding == "zeros":
            weight = b.select(b.equal(index, wanted), weight or b.constant(1, F32), 0)
        taps.append((index, weight))
    return taps


@lowers("GridSample")
def grid_sample(n: Call) -> Node:
    x, grid = n.x, n.y
    if x.type.dtype is not F32 or not 3 <= m.rank(x) == m.rank(grid) <= 5:
        raise ModelError(f"only floats in 1 to 3 dimensions are sampled, not {x.type}")
    lengths = m.sizes_of(x)[2:]
    table = m.flatten(m.channels_last(x), 1, m.rank(x) - 1)
    points = m.flatten(grid, 1, m.rank(grid) - 1)
    axes = [  # a point lists its coordinates from the last axis to the first
        _taps(n, m.gather(points, op.i32(len(lengths) - 1 - axis), 2), length)
        for axis, length in enumerate(lengths)
    ]
    terms = []
    for taps in itertools.product(*axes):
        rows = [mul(at, m.product(lengths[axis + 1 :])) for axis, (at, _) in enumerate(taps)]
        term = make(op.Gather(table, reduce(add, rows), axis=1, batch_dims=1))
        weights = [weight for _, weight in taps if weight]
        terms.append(mul(term, m.unsqueeze(reduce(mul, weights), [2])) if weights else term)
    sizes = [*m.sizes_of(grid)[:-1], m.sizes_of(x)[1]]
    return m.channels_first(m.reshape(reduce(add, terms), sizes))
