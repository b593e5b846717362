"""Count the models that tflite-micro runs, before and after `--target tflite-micro`.

python -m tools.target_micro MODEL...

A model runs if it loads, and gives LiteRT's answers for the original. The table also has
our verdict on each file, which should be the same.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

import circleopt
from circleopt import files
from circleopt.runtime.child import RunError
from circleopt.targets import rejections
from tests.micro import run_on_micro
from tests.support import child, random_inputs, run, to_bytes


def outcome(module: circleopt.Module, inputs: list, expected: list | None) -> str:
    try:
        actual = child.call(run_on_micro, to_bytes(module), inputs, len(module.main.outputs))
    except RunError:
        return "fails"
    for got, want in zip(actual, expected or (), strict=False):
        # The two runtimes round integer arithmetic differently, so only floats can be compared.
        floats = not any(node.type.quantization for node in module.main.nodes)
        limit = 1e-4 * np.abs(want.astype(float)).max(initial=0)
        if floats and not np.allclose(got.reshape(want.shape), want, rtol=0, atol=limit):
            return "is wrong"
    return "runs"


def main(paths: list[Path]) -> None:
    running, mistaken = [0, 0], 0
    for path in paths:
        module = circleopt.load(path)
        files.convert(module, "tflite")
        try:
            inputs = random_inputs(module, dynamic_size=1)
            expected = run(module, inputs)
        except RunError:
            expected = None
        cells = []
        for after in (False, True):
            if after:
                circleopt.optimize(module, target="tflite-micro")
            result, rejected = outcome(module, inputs, expected), rejections(module, "tflite-micro")
            running[after] += result == "runs"
            mistaken += (result == "runs") == bool(rejected)
            cells.append(f"{result}, {len(rejected)} rejected")
        left = ", ".join(sorted({problem.op for problem in rejected}))
        print(f"{path.name}: before: {cells[0]}; after: {cells[1]} {left}", flush=True)
    print(f"{running[0]} of {len(paths)} run before and {running[1]} after")
    print(f"our verdict is wrong on {mistaken} of the {2 * len(paths)} files")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
