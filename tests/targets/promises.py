"""What `--target` and `--partition` promise, as checks on any module."""

import circleopt
from circleopt import validate
from circleopt.nodes import Cast, Shape, View
from circleopt.report.fit import fixed_by
from circleopt.targets.target import find_target, rejected
from tests.fuzzing.promises import Breach, interface
from tests.runtimes import HAS_MICRO, Refused, agrees, on_micro
from tests.support import to_bytes


def breach(subject, name):
    """The first promise that a target breaks on a `Subject`, or None."""
    try:
        found = next(_faults(subject, find_target(name)), None)
    except Exception as error:
        found = "no crash", f"{type(error).__name__}: {error}"
    return found and Breach(name, *found)


def _faults(subject, target):
    module = subject.module.copy()
    before, kinds = rejected(module, target), _kinds_of_fault(module, target)
    left = circleopt.optimize(module, target=target).target.rejections
    saved = circleopt.load(to_bytes(module))
    yield from _faults_of_result(subject, saved, target=target)
    if len(on_disk := rejected(saved, target)) != len(left):
        yield "a true summary", f"it lists {left}, but the file has {[*on_disk.values()]}"
    # A Reshape or Cast at the end of a lowered chain stays on the host in the chain's place.
    new = [
        v
        for k, v in _kinds_of_fault(saved, target, spare=(View, Shape, Cast)).items()
        if k not in kinds
    ]
    if new or (left and not before):
        yield "no new fault", new[0] if new else str(left[0])
    fixed = fixed_by(lambda m: circleopt.optimize(m, target=target), subject.module, target)
    if (len(fixed) == len(before)) != (not left):
        yield "a true forecast", f"it fixes {len(fixed)} of {len(before)}, and leaves {left}"
    if target.name == "tflite-micro" and not left and subject.runs and HAS_MICRO:
        yield from _faults_on_micro(subject, saved)

    module = subject.module.copy()
    if (
        not target.memory
        and circleopt.optimize(module, target=target, partition=True).target.regions
    ):
        saved = circleopt.load(to_bytes(module))
        yield from _faults_of_result(subject, saved, target=target, partition=True)
        circleopt.assert_structural_equal(circleopt.parse(circleopt.to_text(saved)), saved)
        later = saved.copy()
        circleopt.optimize(later)
        if not all(map(circleopt.structural_equal, _regions(later), _regions(saved))):
            yield "regions left alone", "a default run changed one"


def _kinds_of_fault(module, target, spare=()):
    nodes = [node for node in rejected(module, target) if not isinstance(node, spare)]
    found = (each for node in nodes for each in target.faults(node).items())
    return {kind: reasons[0] for kind, reasons in found}


def _regions(module):
    return [graph for graph in module.graphs if graph.protected]


def _faults_of_result(subject, saved, **options):
    where = " after partitioning" * ("partition" in options)
    if interface(saved) != interface(subject.module):
        yield "the same interface", where
    if (problems := validate.problems(saved)) and not validate.problems(subject.module):
        yield "a well-formed model", f"{problems[0]}{where}"
    verdict = subject.reference.check(saved) if subject.runs else None
    if verdict and not verdict.ok and (verdict.reason or subject.well_conditioned()):
        yield "the same answers", f"{verdict}{where}"
    if again := circleopt.optimize(saved.copy(), **options).passes:
        yield "a fixpoint", f"a second run changed it{where}: {again}"


def _faults_on_micro(subject, module):
    """Micro cannot resize an input, so only models of fixed shapes can be compared."""
    _, inputs, expected = subject.reference.sessions[0][0]
    if any(node.type.static_shape is None for node in module.main.inputs):
        return
    circleopt.convert(module := module.copy(), "tflite")
    try:
        actual = on_micro(to_bytes(module), inputs).outputs
    except Refused as error:
        yield "running on the device", str(error)
        return
    quantized = any(node.type.quantization for node in module.main.nodes)
    if not agrees(actual, expected, quantized=quantized) and subject.well_conditioned():
        yield "the same answers on the device", ""
