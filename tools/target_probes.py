"""Compare a target's verdicts with what its runtime does, on thousands of small graphs.

    python -m tools.target_probes onert|litert-gpu [--match REGEX] [--cache FILE] [--all]
    python -m tools.target_probes onert|litert-gpu [MODEL...] [--random COUNT] [--legalize]

Each probe of tests/targets/probes.py that LiteRT's own kernels run is given to the runtime, which
has to take it whole and give their answers. The probes on which we disagree are printed. With
--cache, the runtime's outcomes are kept, so that a changed description is checked in seconds.
"""

import argparse
import re
import shelve
import sys
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np

import circleopt
from circleopt.errors import InternalError
from circleopt.targets.target import rejections
from tests import runtimes
from tests.fuzzing.graphs import random_module
from tests.support import random_inputs, to_bytes
from tests.targets.probes import build, probes
from tools.target_runs import inputs_for


def reasons_against(module, target):
    if target != "onert":
        circleopt.convert(module := module.copy(), "tflite")
    return [reason for problem in rejections(module, target) for reason in problem.reasons]


def outcome(target, module, inputs, original=None):
    """One of "right", "wrong" and "refused", with the runtime's words; None if LiteRT fails."""
    if not module.main.operators():  # there is nothing for a runtime to take
        return None, ""
    tflite = module.copy()
    try:
        circleopt.convert(tflite, "tflite")
        expected = runtimes.on_litert(to_bytes(original or tflite, "tflite"), inputs)
    except (runtimes.Refused, circleopt.CircleOptError):
        return None, ""
    try:
        if target == "onert":
            actual = runtimes.on_onert(to_bytes(module, "circle"), inputs)
        else:
            actual = runtimes.on_gpu(to_bytes(tflite), inputs, fallback=False).outputs
    except runtimes.Refused as error:
        return "refused", _complaint(error.log) or str(error).splitlines()[0]
    if [y.size for y in actual] != [y.size for y in expected]:
        return "wrong", f"it gives shapes {[y.shape for y in actual]}"
    # Runtimes differ on what is outside an operator's domain.
    defined = [np.isfinite(y.ravel()) for y in expected]
    actual, expected = (
        [y.ravel()[mask] for y, mask in zip(side, defined, strict=True)]
        for side in (actual, expected)
    )
    if any(node.type.quantization for node in module.main.nodes):
        steps = 1.5 if expected[0].dtype.kind in "iu" else 0
        tolerance = 0.03 + steps / max(1, np.abs(expected[0].astype(float)).max())
        return "right" if runtimes.agrees(actual, expected, tolerance) else "wrong", ""
    return "right" if runtimes.agrees(actual, expected, 1e-3) else "wrong", ""


def _complaint(log):
    lines = log.splitlines()
    found = (line for line in lines if re.match(r"[A-Z_0-9]{3,}: |Error|E\d{4}", line))
    return next((line[:200] for line in found if not re.match("INFO|WARN|.*Following", line)), "")


def cases(arguments):
    """Each case's name, module and inputs."""
    for path in arguments.models:
        yield path.name, (module := circleopt.load(path)), inputs_for(path, module)
    for seed in range(arguments.random):
        module = random_module(Random(seed), most_steps=3)
        if all(node.type.static_shape is not None for node in module.main.inputs):
            yield f"seed {seed}", module, random_inputs(module)
    for probe in () if arguments.models or arguments.random else probes():
        # The tables cross every option, and some pairs contradict each other.
        with suppress(circleopt.CircleOptError):
            if re.search(arguments.match, probe):
                yield probe, *build(probe)


def legalized(arguments):
    """Give `--target` a few cases of each kind of rejection, and run what it makes of them."""
    target, seen, counts = arguments.target, Counter(), Counter()
    for probe, module, inputs in cases(arguments):
        if target != "onert":
            circleopt.convert(module, "tflite")
        problems = rejections(module, target)
        seen[kind := re.sub(r"\d+", "", str([(p.op, p.reasons) for p in problems]))] += 1
        if not problems or seen[kind] not in (1, 5, 25):
            continue
        circleopt.convert(original := module.copy(), "tflite")
        try:
            left = circleopt.optimize(module, target=target).target.rejections
            result, words = ("left", left[0]) if left else outcome(target, module, inputs, original)
        except InternalError as error:
            result, words = "wrong", error
        except circleopt.CircleOptError:
            continue
        counts[result] += 1
        if result in ("wrong", "refused") or (arguments.all and result == "left"):
            print(f"{result}: {probe} // {words}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.items() if result))
    return int(bool(counts["wrong"] + counts["refused"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=("onert", "litert-gpu"))
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--random", type=int, default=0, metavar="COUNT")
    parser.add_argument("--match", default="", metavar="REGEX")
    parser.add_argument("--cache", metavar="FILE")
    parser.add_argument("--legalize", action="store_true", help="check what --target makes")
    parser.add_argument("--all", action="store_true", help="print every probe")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    if arguments.legalize:
        return legalized(arguments)
    counts = Counter()
    with shelve.open(arguments.cache) if arguments.cache else shelve.Shelf({}) as cache:
        for probe, module, inputs in cases(arguments):
            if probe not in cache:
                cache[probe] = outcome(arguments.target, module, inputs)
            result, words = cache[probe]
            if result is None:
                continue
            reasons = reasons_against(module, arguments.target)
            counts[result, "rejected" if reasons else "accepted"] += 1
            if arguments.all or (result == "right") == bool(reasons):
                print(f"{result}: {probe} // {words} // {'; '.join(reasons) or 'accepted'}")
                if probe.startswith("seed") and not reasons:
                    print(circleopt.to_text(module, elide=True))
    for (result, verdict), count in sorted(counts.items()):
        print(f"{count} {result} and {verdict}")
    return int(bool(counts["wrong", "accepted"] + counts["refused", "accepted"]))


if __name__ == "__main__":
    sys.exit(main())
