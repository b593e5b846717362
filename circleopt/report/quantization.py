"""What quantizing a model cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from circleopt.verification.verdict import OutputError

Origin: TypeAlias = Literal["held-out", "calibration", "seeded"]


class LayerError(NamedTuple):
    name: str
    precision: str
    error: float
    """At the layer's result, so with all that earlier layers added."""


class QuantizationCost(NamedTuple):
    mode: str
    layers: dict[str, int]
    """How many operators with weights have each precision."""
    outputs: tuple[OutputError, ...] = ()
    samples: int = 0
    origin: Origin = "seeded"
    max_error: float | None = None
    unmeasured: str | None = None
    """Why there are no `outputs`."""
    by_layer: tuple[LayerError, ...] = ()
    """Measured only for a report."""

    @property
    def error(self) -> float | None:
        """That of the worst output."""
        return max((output.error for output in self.outputs), default=None)

    @property
    def headline(self) -> str:
        counts = ", ".join(f"{count:,} {precision}" for precision, count in self.layers.items())
        return f"{self.mode}; layers: {counts or 'none'}"

    @property
    def method(self) -> str:
        if self.unmeasured:
            return f"the error is not measured: {self.unmeasured}"
        method = f"measured on {self.samples:,} {self.origin} sample{'s' * (self.samples != 1)}"
        return method + "; give --data for real figures" * (self.origin == "seeded")

    def lines(self) -> Iterator[str]:
        yield f"quantized to {self.headline}"
        if self.outputs:
            yield f"{'error':>8}{'top-1':>8}  output"
        for output in self.outputs:
            agreement = "" if output.top1_agreement is None else f"{output.top1_agreement:.1%}"
            yield f"{output.error:8.4f}{agreement:>8}  {output.label}"
        yield self.method

    def as_json(self) -> dict[str, Any]:
        outputs = [{**each._asdict(), "error": _finite(each.error)} for each in self.outputs]
        facts = {**self._asdict(), "error": _finite(self.error), "outputs": outputs}
        del facts["by_layer"]
        return facts


def _finite(error: float | None) -> float | None:
    return error if error is not None and math.isfinite(error) else None
