"""x * scale + shift, for constants: reading it off a graph, composing it and writing it back."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from circleopt import nodes as op
from circleopt.analysis.constants import float_constant
from circleopt.analysis.shapes import broadcasts_to
from circleopt.nodes import Const, Node
from circleopt.types import DType, Shape
from circleopt.types.dtype import Array

AFFINE = (op.Mul, op.Add, op.Sub, op.Div, op.Neg)

MOST_ELEMENTS = 1 << 18
# Past these magnitudes, a product of constants may leave float32 where the model's own did not.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-15, 1e15
# A smaller shift is an epsilon and a larger one cancels a mean. Moving either loses precision.
_SMALLEST_SHIFT, LARGEST_SHIFT = 1e-3, 64.0


def read_once(n: Node) -> bool:
    return len(n.uses) == 1


def values_of(n: Node | None) -> Array | None:
    """The `compact` values of a `float_constant` that is finite, and neither empty nor large."""
    stored = float_constant(n)
    return stored.derived(_compact_values) if stored else None


def _compact_values(n: Const) -> Array | None:
    usable = 0 < math.prod(n.shape) <= MOST_ELEMENTS and np.isfinite(n.array).all()
    return compact(n.array) if usable else None


def compact(values: ArrayLike) -> Array:
    """The smallest float64 array that broadcasts to `values`."""
    array = np.asarray(values, np.float64)
    if array.ndim == 0 or (array.ndim == 1 and array[0] != array[-1]):
        return array
    for axis, size in enumerate(array.shape):
        if size > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    leading = next((axis for axis, size in enumerate(array.shape) if size > 1), array.ndim)
    return array.reshape(array.shape[leading:])


def f32(values: ArrayLike) -> Const:
    return Const(np.asarray(values, np.float32))


class Affine:
    """The function x * scale + shift. Both are `compact`, and broadcast as operands do."""

    __slots__ = ("scale", "scales", "shift", "shifts")

    def __init__(self, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> None:
        self.scale, self.shift = compact(scale), compact(shift)
        self.scales = self.scale.ndim > 0 or float(self.scale) != 1
        self.shifts = self.shift.ndim > 0 or float(self.shift) != 0

    @property
    def rank(self) -> int:
        return max(self.scale.ndim, self.shift.ndim)

    @property
    def keeps_sign(self) -> bool:
        """Whether it commutes with a ReLU."""
        return not self.shifts and bool((self.scale > 0).all())

    @property
    def negates(self) -> bool:
        return self.scale.ndim == 0 and float(self.scale) == -1

    @property
    def cost(self) -> int:
        """How many operators `of` makes."""
        return 1 if self.negates else self.scales + self.shifts

    @property
    def is_well_scaled(self) -> bool:
        sizes = np.abs(self.scale)
        return bool(sizes.max() <= _LARGEST_SCALE and not 0 < sizes.max() < _SMALLEST_SCALE)

    @property
    def shift_is_epsilon(self) -> bool:
        return self.shift.ndim == 0 and 0 < abs(float(self.shift)) < _SMALLEST_SHIFT

    @property
    def shift_can_move(self) -> bool:
        """Whether the shift may be added at another point of a sum."""
        return not self.shift_is_epsilon and bool(np.abs(self.shift).max() <= LARGEST_SHIFT)

    def fits(self, shape: Shape | None) -> bool:
        return broadcasts_to(self.scale.shape, shape) and broadcasts_to(self.shift.shape, shape)

    def mapped(self, change: Callable[[Array], Array | None]) -> Affine | None:
        """With `change` applied to scale and shift, except where they are one number."""
        scale, shift = (change(part) if part.ndim else part for part in (self.scale, self.shift))
        return None if scale is None or shift is None else Affine(scale, shift)

    def then(self, later: Affine) -> Affine | None:
        """Both in one, unless that takes larger constants or loses precision."""
        parts = self.scale, self.shift, later.scale, later.shift
        if np.broadcast(*parts).size > max(part.size for part in parts):
            return None
        commuted = Affine(self.scale * later.scale, self.shift * later.scale)
        if not commuted.is_well_scaled or not commuted.shift_can_move:
            return None
        if commuted.shifts and later.shifts:
            swamped = np.abs(later.shift).max() < 0.01 * np.abs(commuted.shift).max()
            if swamped or not later.shift_can_move:
                return None
        return Affine(commuted.scale, commuted.shift + later.shift)

    def of(self, x: Node) -> Node:
        if self.negates and self.shifts:
            return op.Sub(f32(self.shift), x)
        scaled = op.Mul(x, f32(self.scale)) if self.scales else x
        return op.Add(scaled, f32(self.shift)) if self.shifts else scaled


def affine_operand(n: Node) -> Node | None:
    """What a float Add, Sub, Mul, Div or Neg works on, if its other operand is a constant."""
    if not isinstance(n, AFFINE) or n.type.dtype is not DType.FLOAT32:
        return None
    if isinstance(n, op.Neg):
        return n.x
    for x, constant in ((n.x, n.y), (n.y, n.x))[: 1 if isinstance(n, op.Div) else 2]:
        if (stored := float_constant(constant)) and broadcasts_to(stored.shape, x.type.shape):
            return None if float_constant(x) else x
    return None


def affine_of(n: Node) -> tuple[Node, Affine] | None:
    """The `affine_operand`, and what `n` does to it before any fused activation."""
    if (x := affine_operand(n)) is None:
        return None
    if not isinstance(n, op.Binary):
        return x, Affine(-1.0)
    if (values := values_of(n.y if x is n.x else n.x)) is None:
        return None
    match n:
        case op.Add():
            return x, Affine(shift=values)
        case op.Sub():
            return x, Affine(shift=-values) if x is n.x else Affine(-1.0, values)
        case op.Div() if not values.all():
            return None
    found = Affine(1 / values if isinstance(n, op.Div) else values)
    return (x, found) if found.is_well_scaled else None
