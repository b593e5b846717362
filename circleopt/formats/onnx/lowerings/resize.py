"""Resize: a kernel where it samples the very same places, and otherwise weighted Gathers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.errors import ModelError
from circleopt.formats.onnx import build as b
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.build import F32, make
from circleopt.formats.onnx.moves import Size
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32
from circleopt.shape_infer.rules import axis_of
from circleopt.types.dtype import Array

_MAX_LENGTH = 1 << 20  # of an axis for which samples are worked out
_MAX_SAMPLES = 256  # for one element

# The ways in which the kernels place their samples, the one that most devices know first.
_GRIDS: dict[str, dict[str, Any]] = {
    "asymmetric": {},
    "half_pixel": {"half_pixel_centers": True},
    "align_corners": {"align_corners": True},
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Stretch(NamedTuple):
    """What becomes of one axis."""

    before: Size
    after: Size
    scale: float | None = None
    """None where it is just `after / before`."""
    region: tuple[float, float] = (0, 1)

    @property
    def is_static(self) -> bool:
        return isinstance(self.before, int) and isinstance(self.after, int)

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

    def places(self, stretch: Stretch) -> Array:
        before, after = m.static(m.known(stretch.before)), m.static(m.known(stretch.after))
        if not 0 < min(before, after) <= max(before, after) <= _MAX_LENGTH:
            raise ModelError(f"an axis cannot be resized from {before} to {after}")
        steps = np.arange(after, dtype=np.float64)
        top, bottom = (before, after) if stretch.scale is None else (1, stretch.scale)
        match self.grid:
            case "asymmetric":
                return steps * top / bottom
            case "align_corners":
                return steps * (before - 1) / max(after - 1, 1)
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) * top / bottom
            case "tf_crop_and_resize":
                start, end = stretch.region
                fractions = steps / (after - 1) if after > 1 else steps + 0.5
                return (start + fractions * (end - start)) * (before - 1)
            case "pytorch_half_pixel" if after == 1:
                return steps
        centred = self.grid == "half_pixel_symmetric"
        return (steps + 0.5) * top / bottom - 0.5 + centred * (before - after * top / bottom) / 2

    def samples(self, stretch: Stretch) -> tuple[Array, Array]:
        """The indices and the weights, each [samples, after]."""
        places, before = self.places(stretch), m.static(m.known(stretch.before))
        if self.mode == "nearest":
            indices = _ROUNDINGS[self.rounding](places)[None]
            return indices.clip(0, before - 1).astype(np.int32), np.ones(indices.shape)
        scale = min(stretch.scale or len(places) / before, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / scale)
        if 2 * reach > _MAX_SAMPLES:
            raise ModelError(f"its antialiasing filter is {2 * reach} elements wide")
        indices = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        d, a = np.abs(indices - places) * scale, self.cubic_a
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < before)
        total = weights.sum(0)
        return indices.clip(0, before - 1).astype(np.int32), weights / np.where(total, total, 1)

    def is_kernels(self, grid: str, stretch: Stretch) -> bool:
        """Whether the kernel, with this grid, gives the same."""
        if not stretch.changes:
            return True
        if stretch.is_static:
            return self._samples_as_kernel(grid, stretch)
        if stretch.scale is not None:  # whole scales repeat one pattern, whatever the size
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
        before, after = m.static(m.known(stretch.before)), m.static(m.known(stretch.after))
        if self.mode == "nearest":
            corners = grid == "align_corners" and after > 1
            scale = np.float32(before - corners) / np.float32(after - corners)
            places = (np.arange(after, dtype=np.float32) + 0.5 * (grid == "half_pixel")) * scale
            found = np.floor(places + 0.5 * (grid == "align_corners")).clip(0, before - 1)
            return np.array_equal(found, self.samples(stretch)[0][0])
        if self.mode != "linear" or (self.antialias and after < before) or stretch.region != (0, 1):
            return False
        theirs = self._replace(grid=grid).places(Stretch(before, after)).clip(0, before - 1)
        return np.allclose(self.places(stretch).clip(0, before - 1), theirs, rtol=1e-7, atol=1e-7)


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
            pairs = {i: [m.static(m.known(size)) for size in result[i][:2]] for i in axes}
            scale = (min if policy == "not_larger" else max)(
                new / old for old, new in pairs.values()
            )
            for axis, (old, _) in pairs.items():
                result[axis] = Stretch(old, int(scale * old + 0.5), scale)
    else:
        for axis, scale in zip(axes, n.numbers("scales") or (), strict=True):
            if not 0 < scale <= _MAX_LENGTH or (
                n.version < 11 and n["mode"] == "nearest" and scale < 1
            ):
                raise ModelError(f"a scale of {scale} is not supported")
            if scale % 1:
                old = m.static(m.known(sizes[axis]))
                result[axis] = Stretch(old, int(np.float32(scale) * np.float32(old)), scale)
            elif scale != 1:
                result[axis] = Stretch(sizes[axis], m.product([sizes[axis], int(scale)]), scale)
    if crops:
        region = n.numbers("roi") or []
        for axis, start, end in zip(axes, region[: len(axes)], region[len(axes) :], strict=True):
            result[axis] = result[axis]._replace(region=(start, end))
    return result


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
        places = sampling.places(stretches[axis])
        inside = (places >= 0) & (places <= m.static(m.shape(n.x)[axis]) - 1)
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
    grid = next((grid for grid in _GRIDS if all(sampling.is_kernels(grid, s) for s in space)), None)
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
    for indices, weights in zip(*sampling.samples(stretch), strict=True):
        if weights.any():
            term = m.gather(x, i32(indices), axis)
            factors = m.along(b.constant(weights, F32), axis, m.rank(x))
            terms.append(term if (weights == 1).all() else b.mul(term, factors))
    return reduce(b.add, terms) if terms else x
