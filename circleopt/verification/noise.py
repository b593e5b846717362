"""Telling a fault from the rounding errors that a model magnifies.

Model B rounds otherwise than A. That is as if A were given inputs that are off in their last
bits, so how far A's answers move for such inputs is what B cannot be blamed for.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt.types.dtype import Array
from circleopt.verification.comparison import distances

NUDGE = 2e-6  # some twenty roundings of a float32, and a fiftieth of the tolerance
PROBES = 8
MARGIN = 4  # a few probes do not find the furthest that a value can stray
HALVINGS = 3

NO_EVIDENCE = "on these inputs A magnifies rounding errors past the tolerance; try other data"


def warning(count: int) -> str:
    calls = "1 call was" if count == 1 else f"{count} calls were"
    return f"{calls} set aside: on those inputs A magnifies rounding errors past the tolerance"


def is_rounded(array: Array) -> bool:
    """Whole numbers are exact, and as masks or positions they must stay so."""
    return array.dtype.kind in "fc" and not np.array_equal(array, array.round(), equal_nan=True)


def nudged(inputs: Sequence[Array], random: np.random.Generator) -> list[Array]:
    return [_scaled(x, 1 + random.uniform(-NUDGE, NUDGE, x.shape)) for x in inputs]


def halved(inputs: Sequence[Array]) -> list[Array]:
    return [_scaled(x, 0.5) for x in inputs]


def _scaled(array: Array, factor: Array | float) -> Array:
    return np.asarray(array * factor, array.dtype) if is_rounded(array) else array


def explains(expected: Array, actual: Array, probes: Sequence[Array], tolerance: float) -> bool:
    """Whether each of B's values is within the tolerance, or about as far off as a probe of A."""
    alike = [probe for probe in probes if probe.shape == expected.shape]
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return any((probe.dtype, probe.shape) == (actual.dtype, actual.shape) for probe in probes)
    strays = np.max([distances(expected, probe) for probe in (expected, *alike)], axis=0)
    errors = distances(expected, actual)
    return bool(((errors <= tolerance) | (errors <= MARGIN * strays)).all())
