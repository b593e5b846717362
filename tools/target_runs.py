"""Run models on a target's real runtime, before and after `--target`.

    python -m tools.target_runs {onert,tflite-micro,litert-gpu} MODEL...

A model runs if it loads and gives the outputs of the .npz file beside it, or else LiteRT's for
the original. On the GPU it must also run whole. The table has our verdict on each file too, and
for onert the speedup: the ratio of the least times, in turns. onert uses every core, so the
machine must be idle.
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import circleopt
from circleopt.targets.target import rejections
from circleopt.verification.child import RunError
from tests.runtimes import Refused, agrees, on_gpu, on_micro, on_onert, seconds_on_onert
from tests.support import random_inputs, run, to_bytes

RUNTIMES = {
    "onert": on_onert,
    "tflite-micro": lambda model, inputs: on_micro(model, inputs).outputs,
    "litert-gpu": lambda model, inputs: on_gpu(model, inputs, fallback=False).outputs,
}
TOLERANCE = 1e-3  # of the largest value; these runtimes approximate more than LiteRT does
TURNS = 5


def stored_arrays(path, prefix):
    """Those of the .npz file beside a model that are named in_0, in_1 and so on, or the like."""
    if not (file := path.with_suffix(".npz")).exists():
        return None
    stored = np.load(file)
    return [stored[f"{prefix}_{i}"] for i in range(sum(n.startswith(prefix) for n in stored))]


def inputs_for(path, module):
    return stored_arrays(path, "in") or random_inputs(module, dynamic_size=1)


def outcome(target, module, inputs, expected):
    try:
        actual = RUNTIMES[target](to_bytes(module), inputs)
    except Refused:
        return "fails"
    quantized = any(node.type.quantization for node in module.main.nodes)
    return "runs" if not expected or agrees(actual, expected, TOLERANCE, quantized) else "is wrong"


def speedup_on_onert(modules, inputs):
    files = [to_bytes(module) for module in modules]
    turns = [[seconds_on_onert(file, inputs, repeats=10) for file in files] for _ in range(TURNS)]
    before, after = np.min(turns, axis=0)
    return before / after


def main(target, paths):
    counts, speedups = Counter(), []
    print("| Model | Before | Rejected | After | Rejected | Size | Speedup |\n" + "|---" * 7 + "|")
    for path in paths:
        before = circleopt.load(path)
        if target != "onert":
            circleopt.convert(before, "tflite")
        if any(node.type.shape is None for node in before.main.inputs):
            continue
        inputs = inputs_for(path, before)
        try:
            expected = stored_arrays(path, "out") or run(before, inputs)
        except RunError:
            expected = None
        circleopt.optimize(after := before.copy(), target=target)
        cells = []
        for when, module in (("before", before), ("after", after)):
            result, rejected = outcome(target, module, inputs, expected), rejections(module, target)
            counts[when] += result == "runs"
            counts["mistaken"] += (result == "runs") == bool(rejected)
            cells += [result, len(rejected)]
        cells += [f"{len(to_bytes(after)) / len(to_bytes(before)):.2f}", ""]
        if target == "onert" and "fails" not in cells:
            speedups.append(speedup_on_onert([before, after], inputs))
            cells[-1] = f"{speedups[-1]:.2f}"
        print(f"| {path.name} | {' | '.join(map(str, cells))} |", flush=True)
    print(f"\n{counts['before']} of {len(paths)} run before and {counts['after']} after.")
    print(f"Our verdict is wrong on {counts['mistaken']} files.")
    if speedups:
        print(f"The speedup is {geometric_mean(speedups):.2f}, and at least {min(speedups):.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=RUNTIMES)
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", circleopt.errors.CircleOptWarning)
    main(arguments.target, arguments.models)
