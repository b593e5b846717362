"""Resize: a kernel where it samples the very same places, and otherwise weighted Gathers."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, cast, div, make, mul, sub
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.sampling import REACHES, real, weight_at
from circleopt.formats.onnx.moves import Size
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Const, Node, i32
from circleopt.types.dtype import Array

_MAX_LENGTH = 1 << 20  # of an axis for which samples are worked out
_MAX_SAMPLES = 256  # for one element

# The ways in which the kernels place their samples, the one that most devices know first.
_GRIDS: dict[str, dict[str, Any]] = {
    "asymmetric": {},
    "half_pixel": {"half_pixel_centers": True},
    "align_corners": {"align_corners": True},
}
# Each as `sign * floor(sign * place + shift)`.
_ROUNDINGS = {
    "round_prefer_floor": (-1, 0.5), "round_prefer_ceil": (1, 0.5),
    "floor": (1, 0), "ceil": (-1, 0),
}  # fmt: skip


class Stretch(NamedTuple):
    """What becomes of one axis."""

    before: Size
    after: Size
    scale: float | None = None
    """None where it is just `after / before`."""
    region: tuple[float, float] = (0, 1)

    @property
    def sizes(self) -> tuple[int, int]:
        return m.static(m.known(self.before)), m.static(m.known(self.after))

    @property
    def changes(self) -> bool:
        same = self.before is self.after or m.known(self.before) == m.known(self.after) is not None
        return not same or self.scale not in (None, 1) or self.region != (0, 1)


class Sampling(NamedTuple):
    """How places between elements are found and read."""

    mode: str
    grid: str
    rounding: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool

    def fractions(self, stretch: Stretch) -> tuple[Node, Node]:
        """The places as numerators and their denominator, so that ties are exact."""
        count = stretch.after
        if any(isinstance(size, int) and not 0 < size <= _MAX_LENGTH for size in stretch[:2]):
            sizes = " to ".join(str(m.known(size)) for size in stretch[:2])
            raise ModelError(f"an axis cannot be resized from {sizes}")
        steps = b.constant(np.arange(count), F32) if isinstance(count, int) else real(m.iota(count))
        before, after = real(stretch.before), real(count)
        top, bottom = before, after
        if stretch.scale is not None:
            top, bottom = real(1), b.constant(stretch.scale, F32)
        gaps, centres = b.maximum(sub(after, 1), 1), mul(add(steps, 0.5), top)
        match self.grid:
            case "asymmetric":
                return mul(steps, top), bottom
            case "align_corners":
                return mul(steps, sub(before, 1)), gaps
            case "tf_crop_and_resize":
                start, end = stretch.region
                steps = mul(steps if stretch.sizes[1] > 1 else add(steps, 0.5), end - start)
                return mul(add(steps, mul(gaps, start)), sub(before, 1)), gaps
            case "tf_half_pixel_for_nn":
                return centres, bottom
            case "pytorch_half_pixel":
                return b.select(b.greater(after, 1), sub(centres, mul(bottom, 0.5)), 0), bottom
            case "half_pixel_symmetric":
                centres = add(centres, mul(sub(mul(before, bottom), mul(after, top)), 0.5))
        return sub(centres, mul(bottom, 0.5)), bottom

    def places(self, stretch: Stretch) -> Node:
        return div(*self.fractions(stretch))

    def samples(self, stretch: Stretch) -> list[tuple[Node, Node | None]]:
        """Vectors of indices, each with its weights."""

        def indices(near: Node) -> Node:
            return m.within(cast(near, I32), stretch.before, "edge")

        if self.mode == "nearest":
            (top, bottom), (sign, shift) = self.fractions(stretch), _ROUNDINGS[self.rounding]
            top = add(mul(top, sign), mul(bottom, shift)) if shift else mul(top, sign)
            return [(indices(mul(b.floor_div(top, bottom), sign)), None)]
        places, scale = self.places(stretch), 1.0
        if self.antialias:
            scale = min(stretch.scale or stretch.sizes[1] / stretch.sizes[0], 1)
        reach = math.ceil(REACHES[self.mode] / scale)
        if 2 * reach > _MAX_SAMPLES:
            raise ModelError(f"its antialiasing filter is {2 * reach} elements wide")
        near = add(b.floor(places), b.constant(np.arange(1 - reach, reach + 1)[:, None], F32))
        weights = weight_at(mul(b.absolute(sub(near, places)), scale), self.mode, self.cubic_a)
        found = indices(near)
        if self.exclude_outside:
            weights = b.select(b.equal(real(found), near), weights, 0)
        if self.exclude_outside or scale < 1:
            total = reduced(op.Sum, weights, [0])
            weights = div(weights, b.select(b.equal(total, 0), 1, total))
        return [(m.gather(found, i32(k)), m.gather(weights, i32(k))) for k in range(2 * reach)]

    def matches_kernel(self, grid: str, stretch: Stretch) -> bool:
        """Whether the kernel, with this grid, gives the same."""
        if not stretch.changes:
            return True
        if isinstance(stretch.before, int) and isinstance(stretch.after, int):
            return self._samples_as_kernel(grid, stretch)
        if stretch.scale is not None and "align_corners" not in (grid, self.grid):
            # Whole scales repeat one pattern, whatever the size.
            sizes = (1, 2, 7, 1021) if stretch.scale % 1 == 0 else ()
            trials = [Stretch(size, size * int(stretch.scale)) for size in sizes]
            if self.mode == "nearest" and grid != "half_pixel" and math.log2(stretch.scale) % 1:
                return False  # at some size, the kernel's float32 would round the wrong way
            return bool(trials) and all(self._samples_as_kernel(grid, trial) for trial in trials)
        own = self.grid.removesuffix("_symmetric")
        if own == "pytorch_half_pixel" and m.known(stretch.after) != 1:
            own = "half_pixel"
        if self.mode == "nearest":
            rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
            return own == grid and self.rounding == rounding
        return own == grid and self.mode == "linear" and not self.antialias

    def _samples_as_kernel(self, grid: str, stretch: Stretch) -> bool:
        before, after = stretch.sizes
        if self.mode == "nearest":
            ours = _array(self.samples(stretch)[0][0])
            corners = grid == "align_corners" and after > 1
            scale = np.float32(before - corners) / np.float32(after - corners)
            places = (np.arange(after, dtype=np.float32) + 0.5 * (grid == "half_pixel")) * scale
            found = np.floor(places + 0.5 * (grid == "align_corners")).clip(0, before - 1)
            return np.array_equal(found, ours)
        if self.mode != "linear" or (self.antialias and after < before) or stretch.region != (0, 1):
            return False
        theirs = _array(self._replace(grid=grid).places(Stretch(before, after))).clip(0, before - 1)
        ours = _array(self.places(stretch)).clip(0, before - 1)
        return np.allclose(ours + 1, theirs + 1, rtol=2**-22, atol=0)  # but for rounding


def _array(folded: Node) -> Array:
    assert isinstance(folded, Const)
    return folded.array


def _sampling(n: Call) -> Sampling:
    grids = (None, *_GRIDS, "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn")
    return Sampling(
        n.choice("mode", "nearest", "linear", "cubic"),
        n.choice("coordinate_transformation_mode", *grids, "tf_crop_and_resize") or "asymmetric",
        n.choice("nearest_mode", None, *_ROUNDINGS) or "floor",
        n["cubic_coeff_a"],
        bool(n["antialias"]),
        bool(n["exclude_outside"]),
    )


def _stretches(n: Call, crops: bool) -> list[Stretch]:
    sizes = m.sizes_of(n.x)
    axes = [axis_of(axis, len(sizes)) for axis in n["axes"] or range(len(sizes))]
    result = [Stretch(size, size) for size in sizes]
    if (wanted := n.operand("sizes")) and wanted.type.element_count != 0:
        for axis, size in zip(axes, m.elements(wanted), strict=True):
            result[axis] = Stretch(
                sizes[axis], sizes[axis] if m.measures(size, n.x, axis) else size
            )
        policy = n.choice("keep_aspect_ratio_policy", None, "stretch", "not_larger", "not_smaller")
        if policy not in (None, "stretch"):
            pairs = {axis: result[axis].sizes for axis in axes}
            scale = (min if policy == "not_larger" else max)(
                new / old for old, new in pairs.values()
            )
            for axis, (old, _) in pairs.items():
                result[axis] = Stretch(old, int(scale * old + 0.5), scale)
    else:
        for axis, scale in zip(axes, n.numbers("scales") or (), strict=True):
            undefined = n.version < 11 and n["mode"] == "nearest" and scale < 1
            if undefined or not 0 < scale <= _MAX_LENGTH:
                raise ModelError(f"a scale of {scale} is not supported")
            if scale != 1:
                result[axis] = Stretch(sizes[axis], _scaled(sizes[axis], scale), scale)
    if crops:
        region = n.numbers("roi") or []
        for axis, start, end in zip(axes, region[: len(axes)], region[len(axes) :], strict=True):
            result[axis] = result[axis]._replace(region=(start, end))
    return result


def _scaled(size: Size, scale: float) -> Size:
    """In whole numbers where that gives the same, since inference can follow those."""
    top, bottom = scale.as_integer_ratio()
    if isinstance(size, int):
        return int(np.float32(scale) * np.float32(size))
    if bottom <= 16:
        return mul(size, top) if bottom == 1 else b.floor_div(mul(size, top), bottom)
    return cast(mul(real(size), scale), I32)


@lowers("Resize", "Upsample")
def resize(n: Call) -> Node:
    sampling = _sampling(n)
    x, stretches = n.x, _stretches(n, sampling.grid == "tf_crop_and_resize")
    if sampling.mode != "nearest" and x.type.dtype is not F32:
        raise ModelError("interpolated integers cannot be rounded exactly as ONNX would")
    changing = [axis for axis, stretch in enumerate(stretches) if stretch.changes]
    if not changing:
        return x
    if x.type.dtype is F32 and (result := _by_kernel(x, stretches, changing, sampling)):
        return result
    for axis in changing:
        x = _by_samples(x, axis, stretches[axis], sampling)
    for axis in changing if sampling.grid == "tf_crop_and_resize" else ():
        last = stretches[axis].sizes[0] - 1
        places = _array(sampling.places(stretches[axis]))
        inside = (places >= 0) & (places <= last)
        if not inside.all():
            mask = m.along(b.constant(inside, b.BOOL), axis, m.rank(x))
            x = b.select(mask, x, n["extrapolation_value"])
    return x


def _by_kernel(
    x: Node, stretches: list[Stretch], changing: list[int], sampling: Sampling
) -> Node | None:
    rank = m.rank(x)
    if rank not in (3, 4) or 0 in changing or (1 in changing and rank - 1 in changing):
        return None
    channel_axis = rank - 1 if 1 in changing else 1
    space = [s for axis, s in enumerate(stretches) if axis not in (0, channel_axis)]
    grid = next(
        (grid for grid in _GRIDS if all(sampling.matches_kernel(grid, s) for s in space)), None
    )
    if grid is None:
        return None
    x = m.move_axis(x, channel_axis, -1)
    if sampling.grid == "pytorch_half_pixel":  # a single element is the first, not the middle one
        unknown = {
            i: s for i, s in enumerate(space, 1) if isinstance(s.after, Node) and not s.scale
        }
        stops = {
            i: b.select(b.equal(s.after, 1), 1, m.scalar(s.before)) for i, s in unknown.items()
        }
        x = m.sliced(x, {axis: slice(stop) for axis, stop in stops.items()})
    lifted = [1] * (4 - rank)
    cls = op.ResizeNearestNeighbor if sampling.mode == "nearest" else op.ResizeBilinear
    size = m.vector([*lifted, *(stretch.after for stretch in space)])
    result = make(cls(m.unsqueeze(x, lifted), size, **_GRIDS[grid]))
    return m.move_axis(m.squeeze(result, lifted), -1, channel_axis)


def _by_samples(x: Node, axis: int, stretch: Stretch, sampling: Sampling) -> Node:
    terms = []
    for indices, weights in sampling.samples(stretch):
        term = m.gather(x, indices, axis)
        uniform = weights.uniform if isinstance(weights, Const) else None
        if weights is None or uniform == 1:
            terms.append(term)
        elif uniform != 0:
            terms.append(mul(term, m.along(weights, axis, m.rank(x))))
    return reduce(add, terms or [mul(term, 0)])
