"""What `--target` and `--partition` promise, as checks on any module."""

import circleopt
from circleopt.driver.promises import operator_kinds
from circleopt.nodes import Cast, Shape, View
from circleopt.report.fit import fixed_by
from circleopt.targets.target import BUILT_IN, find_target, rejected
from tests.fuzzing.feeds import DECLARED, DYNAMIC, NOT_FINITE
from tests.fuzzing.promises import Breach, insisting_on_fixpoints
from tests.fuzzing.runs import BUILTIN, GPU, MICRO, ONERT, XNNPACK

_DEVICES = {"litert-cpu": XNNPACK, "litert-gpu": GPU, "onert": ONERT, "tflite-micro": MICRO}
# These are the default's. With a target, they may be the price of running at all.
_NOT_PROMISED = (
    "no new kind of operator for nothing",
    "no larger arena",
    "the same bits ahead of a rounding step",
)


def first_breach(subject, selection):
    """The first promise that a target, a pass or DEFAULT breaks on a `Subject`, or None."""
    if selection in BUILT_IN:
        return breach(subject, selection)
    return next(subject.breaches([selection]), None)


def breach(subject, name):
    """The first promise that a target breaks on a `Subject`, or None."""
    try:
        with insisting_on_fixpoints():
            found = next(_faults(subject, find_target(name)), None)
    except Exception as error:
        found = "no crash", f"{type(error).__name__}: {error}"
    return found and Breach(name, *found)


def _faults(subject, target):
    module = subject.module.copy()
    strict = target.fallback or target  # what is left to a fallback may give way to cheaper
    before, kinds = rejected(module, target), _kinds_of_fault(module, strict)
    summary = circleopt.optimize(module, target=target)
    result, left = subject.saved(module), summary.target.rejections
    resizes = target.resizes and not summary.new.fixed_sizes
    yield from _faults_of_result(subject, result, bool(before), resizes, target=target)
    if len(on_disk := rejected(result.module, target)) != len(left):
        yield "a true summary", f"it lists {left}, but the file has {[*on_disk.values()]}"
    # A Reshape or Cast at the end of a lowered chain stays on the host in the chain's place.
    after = _kinds_of_fault(result.module, strict, spare=(View, Shape, Cast))
    new = [why for k, why in after.items() if k not in kinds and not hasattr(k, "sometimes")]
    if new or (left and not before and strict is target):
        yield "no new fault", new[0] if new else str(left[0])
    if not left and (device := _DEVICES.get(target.name)) in subject.runtimes:
        yield from _faults_on_device(subject, result, device)
    if not subject.thorough:
        return
    fixed = fixed_by(lambda m: circleopt.optimize(m, target=target), subject.module, target)
    if (before or strict is target) and (len(fixed) == len(before)) != (not left):
        yield "a true forecast", f"it fixes {len(fixed)} of {len(before)}, and leaves {left}"
    if not target.memory:
        yield from _faults_of_partition(subject, target)


def _faults_of_partition(subject, target):
    module = subject.module.copy()
    if circleopt.optimize(module, target=target, partition=True).target.regions:
        saved = (result := subject.saved(module)).module
        for promise, detail in _faults_of_result(subject, result, target=target, partition=True):
            yield promise, f"after partitioning: {detail}"
        circleopt.assert_structural_equal(circleopt.parse(circleopt.to_text(saved)), saved)
        circleopt.optimize(later := saved.copy())
        if not all(map(circleopt.structural_equal, _regions(later), _regions(saved))):
            yield "regions left alone", "a default run changed one"


def _kinds_of_fault(module, target, spare=()):
    nodes = [node for node in rejected(module, target) if not isinstance(node, spare)]
    found = (each for node in nodes for each in target.faults(node).items())
    return {kind: reasons[0] for kind, reasons in found}


def _regions(module):
    return [graph for graph in module.graphs if graph.protected]


def _faults_of_result(subject, result, legalized=True, resizes=False, **options):
    target, saved = options["target"], result.module
    yield from subject.faults_of_form(saved)
    device = None if "partition" in options else _DEVICES.get(target.name)
    runtimes = [each for each in subject.runtimes if each in (BUILTIN, XNNPACK, device)]
    for promise, detail in subject.faults_of_value(result, runtimes, resizes):
        concerns_it = device == XNNPACK or not detail.startswith(XNNPACK)
        spreads_nan = NOT_FINITE in detail and _lost_transpose_conv(subject.module, saved)
        if concerns_it and not (legalized and (promise in _NOT_PROMISED or spreads_nan)):
            yield promise, detail
    if subject.thorough and (again := circleopt.optimize(saved.copy(), **options).passes):
        yield "a fixpoint", f"a second run changed it: {again}"


def _lost_transpose_conv(before, after):
    """Its equivalent has zeros in its filter, which carry a NaN one pixel further."""
    return "TRANSPOSE_CONV" in operator_kinds(before) - operator_kinds(after)


def _faults_on_device(subject, result, device):
    """What a target accepts must run on it."""
    static = all(x.type.static_shape is not None for x in subject.module.main.inputs)
    wanted = DYNAMIC if device in (XNNPACK, ONERT) and not static else DECLARED
    for feed in (feed for feed in subject.witness.feeds if feed.name == wanted):
        run = result.run(device, feed)
        if "Cannot convert string to NNFW_TYPE" in run.refusal:
            continue  # onert's Python binding, not onert
        if device == XNNPACK and not subject.witness.is_right(device, feed):
            continue  # it takes what it likes, whatever the target says
        if run.outputs is None or not run.whole:
            yield "running on the device", run.refusal or "it left operators to the CPU"
        elif fault := subject.witness.difference(run.outputs, device, feed):
            yield "the same answers on the device", fault
