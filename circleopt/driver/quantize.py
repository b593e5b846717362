"""`quantize`: optimize in float, quantize, optimize again, and say what it cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from circleopt.driver.memory import target_for
from circleopt.driver.optimize import optimize
from circleopt.driver.quantizing import Job, Request
from circleopt.driver.stages import reason_to_leave
from circleopt.errors import UsageError
from circleopt.files import Path, blaming, require_writable, write_atomically
from circleopt.module import Module
from circleopt.passes.circle2circle import EDITS
from circleopt.passes.pipeline import TUNE
from circleopt.passes.simplify.folding import fold_densify, fold_dequantize
from circleopt.report.quantization import QuantizationCost
from circleopt.report.summary import Figures, Requirements, Summary
from circleopt.rewriting.runner import Pass, PhaseListener
from circleopt.targets.target import Target
from circleopt.types import DType
from circleopt.verification.calibration_data import Dataset
from circleopt.verification.staging import Stage
from circleopt.verification.verdict import OutputCheck, Verdict, VerificationError

_WIDEN_HALVES = fold_dequantize.part(
    "fold_dequantize", "Store float16 weights as float32.", when=lambda n: n.x.type.dtype == "f16"
)


def quantize(
    module: Module,
    mode: str,
    *,
    data: Dataset | None = None,
    max_error: float | None = None,
    io_type: DType | str | None = None,
    passes: Iterable[str | Pass] | None = None,
    skip: Iterable[str] = (),
    target: Target | str | None = None,
    partition: bool = False,
    arena: str | int | None = None,
    strip: bool = False,
    signatures: Mapping[str, Mapping[str, int]] | None = None,
    verify: bool | Path = False,
    report: Path | None = None,
    listeners: Iterable[PhaseListener] = (),
    progress: Callable[[str], object] | None = None,
) -> Summary:
    """Change `module` into an optimized and quantized one.

    `mode` is fp16, dynamic-int8, weights-int4, int8 or int16x8; the last two need `data`. With
    `max_error`, sensitive layers get wider types until no output's relative error is more.
    `io_type` quantizes the inputs and outputs too. `progress` hears what is being done.

    The other arguments are as for `optimize`. `verify` also holds the result to `max_error`, or
    to the mode's tolerance. After a VerificationError, `module` is still in float.
    """
    request = Request.of(mode, max_error, io_type, target_for(arena, target))
    samples = request.samples(data, module) if signatures is None else None
    if reason := reason_to_leave(module):
        raise UsageError(f"the model cannot be quantized: {reason}")
    if report is not None:
        require_writable(report)
    passes, skip, listeners = None if passes is None else list(passes), list(skip), list(listeners)
    if edits := EDITS.keys() & set(passes or ()):
        raise UsageError(f"{min(edits)} changes the interface; run it before quantizing")
    optimized = partial(optimize, passes=passes, target=request.target, progress=progress)
    before, stored = Figures.of(module, request.target), Requirements.of(module)
    watchers = list(listeners)
    if report is not None:
        from circleopt.report import html

        watchers.append(history := html.History(module))

    if request.mode.name != "fp16":
        optimize(module, [_WIDEN_HALVES, fold_densify], listeners=watchers)
    # What suits a CPU's float kernels says nothing about integer ones.
    waiting = [each.name for each in TUNE] if request.mode.needs_data else []
    in_float = optimized(
        module,
        skip=skip + waiting,
        signatures=signatures,
        verify=verify,
        data=samples.first_arrays() if verify and samples else None,
        listeners=watchers,
    )
    if signatures is not None:  # the data is for the inputs that they have brought
        samples = request.samples(data, module)
    with Stage() as stage:
        job = Job(stage, module, request, samples, progress or (lambda activity: None))
        result, cost = job.run(by_layer=report is not None)
        finished = optimized(
            result, skip=skip, partition=partition, arena=arena, strip=strip, listeners=listeners
        )
        cost = job.measured(result, cost)
    limit = max_error if max_error is not None or not verify else request.mode.tolerance
    verdict = None if limit is None else _judged(cost, limit)
    if verdict is not None and not verdict.ok:
        raise VerificationError(f"{verdict}\n{request.advice(cost)}", verdict)

    vars(module).update(vars(result))
    module.gather_graphs()
    changes = Counter(in_float.passes) + Counter(finished.passes)
    changes["quantize"] = sum(cost.layers.values()) - cost.layers.get("float", 0)
    summary = finished._replace(
        before=before,
        passes=dict(+changes),
        verdict=verdict if verify else None,
        new=Requirements.of(module).beyond(stored),
        quantization=cost,
    )
    if report is not None:
        with blaming(report):
            write_atomically(report, [html.render(history, summary).encode()])
    return summary


def _judged(cost: QuantizationCost, limit: float) -> Verdict:
    if cost.unmeasured:
        return Verdict("unverified", cost.unmeasured)
    checks = tuple(
        OutputCheck(signature, position, name, error, limit, "too large" if error > limit else None)
        for signature, position, name, error, _ in cost.outputs
    )
    if any(check.fault for check in checks):
        return Verdict("different", f"by more than {limit:g}", checks, cost.samples)
    return Verdict("same", f"to within {limit:g}", checks, cost.samples)
