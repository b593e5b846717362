"""The arena that a model takes on tflite-micro, as `inspect`, `check` and the summary give it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from circleopt.errors import Problem, printable
from circleopt.module import Module
from circleopt.rewriting.internal import without_internal
from circleopt.targets.target import Target, find_target
from circleopt.targets.tflite_micro_arena import aligned, arena

TARGET = "tflite-micro"


class ArenaUse(NamedTuple):
    """In bytes."""

    total: int
    planned: int
    """Tensors and scratch buffers."""
    scratch: int
    """Of `planned`, at the peak."""
    persistent: int
    required: int
    """The array that it takes to load the model too."""
    peak: Problem | None
    """The place of the operator during which most is in use."""

    @classmethod
    def of(cls, module: Module, target: Target | str | None = TARGET) -> ArenaUse | None:
        """None for a target that has no arena."""
        if target is None or find_target(target).name != TARGET:
            return None
        found = arena(without_internal(module))
        peak = found.peak.graph.problem(found.peak) if found.peak and found.peak.graph else None
        sizes = found.total, found.planned, found.scratch, found.persistent, found.required
        return cls(*sizes, peak)

    @property
    def loads_in_more(self) -> bool:
        return self.required > aligned(self.total)

    def lines(self) -> Iterator[str]:
        scratch = f" ({self.scratch:,} of them scratch)" if self.scratch else ""
        yield (
            f"arena: {self.total:,} bytes; {self.planned:,} planned{scratch} "
            f"and {self.persistent:,} persistent"
        )
        if self.loads_in_more:
            yield f"  loading takes more for a while: give it {self.required:,}"
        if self.peak:
            yield f"  the peak is at {printable(self.peak.place)}"

    def as_json(self) -> dict[str, Any]:
        fields = ("subgraph", "operator", "op", "name")
        peak = self.peak and {field: getattr(self.peak, field) for field in fields}
        return {**self._asdict(), "peak": peak}


def arena_json(use: ArenaUse | None) -> dict[str, Any]:
    return {} if use is None else {"arena_bytes": use.total, "arena": use.as_json()}
