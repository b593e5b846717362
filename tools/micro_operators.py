"""Hold the tflite-micro target, and our figure for its arena, to the package on small models.

    python -m tools.micro_operators [DTYPE...]

A sample runs if the package gives LiteRT's answers. Those that LiteRT refuses are no valid
models, and are left out. Each disagreement is printed.
"""

import sys
import warnings
from collections import Counter

import numpy as np

import circleopt
from circleopt.targets.target import rejections
from circleopt.targets.tflite_micro_arena import arena_bytes
from circleopt.verification.child import RunError
from tests.runtimes import Refused, agrees, on_micro
from tests.support import random_inputs, run, to_bytes
from tests.targets.micro_samples import DTYPES, micro_samples


def outcome(module):
    rng = np.random.default_rng(0)
    inputs = [
        x if x.dtype == bool else rng.integers(1, 20, x.shape).astype(x.dtype)
        for x in random_inputs(module, 1)
    ]
    expected, accepted = run(module, inputs), not rejections(module, "tflite-micro")
    try:
        actual = on_micro(to_bytes(module), inputs, 1 << 20)
    except Refused:
        return "accepted, but fails" if accepted else "agrees"
    if actual[1] != arena_bytes(module):
        return "another arena"
    quantized = bool(module.main.outputs[0].type.quantization)
    if agrees(actual.outputs, expected, quantized=quantized):
        return "agrees" if accepted else "rejected, but runs"
    return "accepted, but differs" if accepted else "agrees"


def main(dtypes):
    warnings.simplefilter("ignore")
    counts = Counter()
    for dtype in dtypes:
        for label, make in micro_samples(dtype):
            try:
                found = outcome(make())
            except (circleopt.CircleOptError, RunError):
                continue
            counts[found] += 1
            if found != "agrees":
                print(f"{dtype} {label}: {found}", flush=True)
    print(", ".join(f"{count} {found}" for found, count in counts.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:] or DTYPES)
