"""Compare a target's verdicts with what its runtime does, on thousands of small graphs.

    python -m tools.target_probes onert|litert-gpu [--match REGEX] [--cache FILE] [--all]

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

import numpy as np

import circleopt
from circleopt.targets.target import rejections
from tests import runtimes
from tests.support import to_bytes
from tests.targets.probes import build, probes


def outcome(target, module, inputs):
    """ "right", "wrong" or "refused", with the runtime's words; None if LiteRT cannot tell."""
    tflite = module.copy()
    circleopt.convert(tflite, "tflite")
    try:
        expected = runtimes.on_litert(to_bytes(tflite), inputs)
    except runtimes.Refused:
        return None, ""
    try:
        if target == "onert":
            actual = runtimes.on_onert(to_bytes(module, "circle"), inputs)
        else:
            actual, whole, log = runtimes.on_gpu(to_bytes(tflite), inputs)
            if not whole:
                return "refused", _complaint(log)
    except runtimes.Refused as error:
        return "refused", _complaint(error.log) or str(error).splitlines()[0]
    if [y.size for y in actual] != [y.size for y in expected]:
        return "wrong", f"it gives shapes {[y.shape for y in actual]}"
    # Runtimes differ on what is outside an operator's domain.
    defined = [np.isfinite(y.ravel()) for y in expected]
    actual, expected = (
        [y.ravel()[mask] for y, mask in zip(side, defined, strict=True)] for side in (actual, expected)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=("onert", "litert-gpu"))
    parser.add_argument("--match", default="", metavar="REGEX")
    parser.add_argument("--cache", metavar="FILE")
    parser.add_argument("--all", action="store_true", help="print every probe")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    counts = Counter()
    with shelve.open(arguments.cache) if arguments.cache else shelve.Shelf({}) as cache:
        for probe in filter(re.compile(arguments.match).search, probes()):
            try:
                module, inputs = build(probe)
            except circleopt.CircleOptError:
                continue  # the tables cross every option, and some pairs contradict each other
            if probe not in cache:
                cache[probe] = outcome(arguments.target, module, inputs)
            result, words = cache[probe]
            if result is None:
                continue
            if arguments.target != "onert":
                circleopt.convert(module, "tflite")
            reasons = [r for problem in rejections(module, arguments.target) for r in problem.reasons]
            counts[result, "rejected" if reasons else "accepted"] += 1
            if arguments.all or (result == "right") == bool(reasons):
                print(f"{result}: {probe} // {words} // {'; '.join(reasons) or 'accepted'}")
    for (result, verdict), count in sorted(counts.items()):
        print(f"{count} {result} and {verdict}")
    return int(bool(counts["wrong", "accepted"] + counts["refused", "accepted"]))


if __name__ == "__main__":
    sys.exit(main())
