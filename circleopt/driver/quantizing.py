"""The stage that quantizes: it gives `quantization/` its statistics and its errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from circleopt.driver.stages import _safe_graphs
from circleopt.errors import UsageError, warn
from circleopt.module import Module
from circleopt.quantization.budget import within_budget
from circleopt.quantization.lowering import Lowering
from circleopt.quantization.modes import Mode, Precision, find_mode
from circleopt.quantization.plan import Plan
from circleopt.quantization.quantizer import Quantizer
from circleopt.quantization.statistics import Observer
from circleopt.quantization.support import Support, require_kernels
from circleopt.report.quantization import LayerError, Origin, QuantizationCost
from circleopt.targets.target import Target, find_target
from circleopt.targets.tflite_micro_arena import OFFLINE_PLAN
from circleopt.types import DType
from circleopt.verification import engines
from circleopt.verification.calibration import observe
from circleopt.verification.calibration_data import Dataset, Sample, Samples, seeded_samples
from circleopt.verification.calibration_errors import Reference, inner_errors
from circleopt.verification.child import RunError
from circleopt.verification.staging import Stage

IO_TYPES = {"int8": DType.INT8, "uint8": DType.UINT8, "int16": DType.INT16, "float32": None}

_RANKING_SAMPLES = 8
_FAR_OFF = 2  # times the budget; most layers will then be raised
_STANDARD_ERRORS = 1  # a plan that only just fits these samples would miss on others


class Request(NamedTuple):
    mode: Mode
    max_error: float | None
    io_type: DType | None
    target: Target | None

    @classmethod
    def of(
        cls,
        name: str,
        max_error: float | None,
        io_type: DType | str | None,
        target: Target | str | None,
    ) -> Request:
        mode = find_mode(name)
        io_name = io_type.name.lower() if isinstance(io_type, DType) else io_type or "float32"
        if io_name not in IO_TYPES:
            raise UsageError(
                f"the interface cannot be {io_name!r}; it can be {', '.join(IO_TYPES)}"
            )
        if IO_TYPES[io_name] and not mode.needs_data:
            raise UsageError(
                f"{name} keeps activations in float; {io_name} inputs need int8 or int16x8"
            )
        if max_error is not None and not 0 < max_error < float("inf"):
            raise UsageError(
                f"the largest error must be a number above 0, such as 0.03, not {max_error}"
            )
        wanted = None if target is None else find_target(target)
        if wanted:
            require_kernels(wanted, mode)
        return cls(mode, max_error, IO_TYPES[io_name], wanted)

    def samples(self, data: Dataset | None, module: Module) -> Samples | None:
        """The data, once it is known to be enough."""
        samples = None if data is None else Samples(data, module)
        needs = "real inputs: give --data an .npz file, or a folder of .npy or .npz samples"
        if samples is None and self.mode.needs_data:
            raise UsageError(f"{self.mode.name} is calibrated on {needs}")
        if samples is None and self.max_error is not None:
            raise UsageError(f"an error budget is judged on {needs}")
        if samples and self.max_error is not None and not samples.holds_out:
            raise UsageError("an error budget needs two samples or more, so that one is held out")
        return samples

    def advice(self, cost: QuantizationCost) -> str:
        if self.max_error is None:
            return "give --max-error, with --data, to set a budget and have it met"
        return (
            f"no model meets the budget of {self.max_error:g}; the widest reaches {cost.error:.3g}"
        )


class Job:
    """Quantizes a copy of an optimized float module."""

    def __init__(
        self,
        stage: Stage,
        module: Module,
        request: Request,
        samples: Samples | None,
        progress: Callable[[str], object],
    ) -> None:
        self._stage, self._module, self._request = stage, module, request
        self._samples, self._progress = samples, progress
        self._seeded = cache(lambda: seeded_samples(stage, module))
        self._support = Support(module, request.mode, request.target, bool(request.max_error))

    def run(self, by_layer: bool) -> tuple[Module, QuantizationCost]:
        mode, max_error, io_type, _ = self._request
        quantizer = self._quantizer()
        plan = quantizer.plain_plan
        if max_error and quantizer.units:
            quantizer, plan = self._search(quantizer, max_error)
        self._progress("quantizing")
        lowering = quantizer.lowering(plan, io_type)
        result = lowering.copy()
        counts = Counter(lowering.layers.values())
        if not counts.keys() - {Precision.FLOAT} and max_error is None:
            warn(f"the model has no float weights that {mode.name} could narrow on its runtimes")
        cost = QuantizationCost(mode.name, {str(p): counts[p] for p in Precision if counts[p]})
        layers = tuple(self._by_layer(lowering, result)) if by_layer else ()
        return result, cost._replace(max_error=max_error, by_layer=layers)

    def measured(self, result: Module, cost: QuantizationCost) -> QuantizationCost:
        """`cost`, with the errors of the finished module. It must run if the float one does."""
        self._progress("measuring the error")
        if not engines.XNNPACK.installed:
            return cost._replace(unmeasured="LiteRT is not installed")
        try:
            reference = Reference(self._stage, self._module, self._judged_on)
        except RunError as error:
            return cost._replace(unmeasured=f"the float model does not run: {error}")
        with reference:
            outputs = tuple(reference.errors(result))
        samples = self._samples
        origin: Origin = (
            "seeded" if not samples else "held-out" if samples.holds_out else "calibration"
        )
        return cost._replace(outputs=outputs, samples=reference.count, origin=origin)

    def _quantizer(self, mixed: bool = False) -> Quantizer:
        work = self._module.copy()
        work.metadata = [each for each in work.metadata if each.name != OFFLINE_PLAN]  # for floats
        observe = self._observe if self._samples else None
        graphs = list(_safe_graphs(work))
        return Quantizer(work, graphs, self._request.mode, self._support, observe, mixed)

    def _judged_on(self) -> Iterable[Sample]:
        return self._samples.held_out() if self._samples else self._seeded()

    def _observe(self, module: Module, observers: Sequence[Observer]) -> None:
        try:
            observe(self._stage, module, observers, self._calibration())
        except RunError as error:
            raise RunError(f"calibration cannot run the model on LiteRT: {error}") from None

    def _calibration(self) -> Iterator[Sample]:
        assert self._samples is not None
        count = self._samples.calibration_count
        for number, sample in enumerate(self._samples.calibration(), 1):
            self._progress(f"calibrating on sample {number:,} of {count:,}")
            yield sample

    def _search(self, quantizer: Quantizer, budget: float) -> tuple[Quantizer, Plan]:
        errors: dict[object, float] = {}
        samples = self._samples
        assert samples is not None
        reference = partial(Reference, self._stage, self._module)
        few = partial(samples.first_of_each, _RANKING_SAMPLES)
        with reference(samples.held_out) as judge, reference(few) as guide:

            def error(plan: Plan) -> float:
                if (key := frozenset(plan.items())) not in errors:
                    self._progress(f"trying plan {len(errors) + 1} against the budget")
                    result = quantizer.lowering(plan, self._request.io_type).copy()
                    errors[key] = judge.worst_error(result, _STANDARD_ERRORS)
                return errors[key]

            def rough_error(plan: Plan) -> float:
                self._progress("finding the most sensitive layers")
                return guide.worst_error(quantizer.lowering(plan).copy())

            # The form that is best for int8 has more operators, and is not quite exact in float.
            missed = error(quantizer.plain_plan) / budget if quantizer.all_int8 else 0
            if missed > _FAR_OFF or (
                missed > 1 and judge.worst_error(quantizer.module) > budget / 4
            ):
                quantizer = self._quantizer(mixed=True)
                errors.clear()
            precisions = self._support.precisions()
            return quantizer, within_budget(quantizer.units, precisions, budget, error, rough_error)

    def _by_layer(self, lowering: Lowering, result: Module) -> Iterator[LayerError]:
        twins = {n: lowering.stored(n) for n in lowering.layers}
        try:
            first = [next(iter(self._judged_on()))]
            errors = inner_errors(self._stage, lowering.module, result, twins, first)
        except RunError:
            return  # `measured` says why
        for n, error in errors.items():
            yield LayerError(n.name or n.code, lowering.layers[n], error)
