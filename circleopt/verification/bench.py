"""Latency on LiteRT, of one model or of two side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from circleopt.errors import UsageError, suggestion
from circleopt.verification.child import RunError
from circleopt.verification.engines import Call, time_litert
from circleopt.verification.samples import Data, read_arrays, samples_for
from circleopt.verification.staging import Entry, Model, Source, Stage
from circleopt.verification.trials import make_trials

KERNELS = {"builtin": "built-in kernels", "xnnpack": "XNNPACK"}
_LOADS = 3  # an interpreter's place in memory changes its time by a few percent


class Spread(NamedTuple):
    """The median of some samples, and the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Spread:
        return cls(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())


class Timing(NamedTuple):
    """Milliseconds for one run; `speedup` is A's time over B's, round by round."""

    a_ms: Spread
    b_ms: Spread | None
    speedup: Spread | None
    rounds: int


class Benchmark(NamedTuple):
    """A timing is None where the delegate refused a model; `refusal` then says why."""

    builtin: Timing
    xnnpack: Timing | None
    refusal: str | None = None

    def as_json(self) -> dict[str, Any]:
        def fields(timing: Timing) -> dict[str, Any]:
            items = timing._asdict().items()
            return {key: v._asdict() if isinstance(v, Spread) else v for key, v in items}

        return {
            "builtin": fields(self.builtin),
            "xnnpack": self.xnnpack and fields(self.xnnpack),
            "refusal": self.refusal,
        }

    def __str__(self) -> str:
        lines = []
        for title, timing in zip(KERNELS.values(), self[:2], strict=True):
            if timing is None:
                result = f"did not run: {self.refusal}"
            elif timing.b_ms and timing.speedup:
                times = f"A {timing.a_ms.median:.4g} ms  B {timing.b_ms.median:.4g} ms"
                result = "{}  speedup {:.3f}x ({:.3f} to {:.3f})".format(times, *timing.speedup)
            else:
                result = "{:.4g} ms ({:.4g} to {:.4g})".format(*timing.a_ms)
            lines.append(f"{title:<16}  {result}")
        return "\n".join(lines)


def bench(
    a: Source,
    b: Source | None = None,
    *,
    data: Data | None = None,
    signature: str | None = None,
    seconds: float = 1.0,
) -> Benchmark:
    """Time models in turns on one thread, for about `seconds` with each set of kernels.

    The clock is the thread's CPU time, so other work on the machine hardly shows.
    """
    models = {name: Model(source) for name, source in (("A", a), ("B", b)) if source is not None}
    with Stage() as stage:
        jobs = []
        for name, model in models.items():
            try:
                jobs.append((stage.path(model), _call(stage, model, data, signature)))
            except RunError as error:
                raise RunError(f"LiteRT cannot run {name}: {error}") from None

        def measure(xnnpack: bool) -> Timing:
            arguments = time_litert, jobs, xnnpack, seconds / _LOADS
            loads = [
                stage.call([path for path, _ in jobs], *arguments, extra_seconds=10 * seconds)
                for _ in range(_LOADS)
            ]
            first, *second = 1000 * np.concatenate(loads, axis=1)
            if not second:
                return Timing(Spread.of(first), None, None, len(first))
            ratios = first / second[0]
            return Timing(Spread.of(first), Spread.of(second[0]), Spread.of(ratios), len(first))

        builtin = measure(xnnpack=False)
        try:
            return Benchmark(builtin, measure(xnnpack=True))
        except RunError as error:
            return Benchmark(builtin, None, str(error))


def _call(stage: Stage, model: Model, data: Data | None, signature: str | None) -> Call:
    if model.module is None:
        raise UsageError("LiteRT does not run ONNX files; convert it first")
    signatures = {each.key: each for each in model.module.signatures}
    if signature is not None and signature not in signatures:
        raise UsageError(f"there is no signature {signature!r}{suggestion(signature, signatures)}")
    entry = Entry.main(model.module) if signature is None else Entry.of(signatures[signature])
    if data is None:
        types = [node.type for _, node in entry.inputs]
        return entry.call(next(make_trials(stage, model, entry, types)).inputs[0])
    if not (samples := samples_for(entry, read_arrays(data))):
        raise UsageError(f"the data names none of the inputs {[name for name, _ in entry.inputs]}")
    return entry.call(samples[0])
