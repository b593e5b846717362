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
from circleopt.targets.target import rejections
from circleopt.verification.child import RunError
from tests.runtimes import Refused, agrees, on_micro
from tests.support import random_inputs, run, to_bytes


def outcome(module: circleopt.Module, inputs: list, expected: list | None) -> str:
    try:
        actual = on_micro(to_bytes(module), inputs).outputs
    except Refused:
        return "fails"
    quantized = any(node.type.quantization for node in module.main.nodes)
    return "runs" if not expected or agrees(actual, expected, quantized=quantized) else "is wrong"


def inputs_for(path: Path, module: circleopt.Module) -> list:
    """Those in the .npz file beside the model, as in_0 and so on, or else random ones."""
    if not path.with_suffix(".npz").exists():
        return random_inputs(module, dynamic_size=1)
    stored = np.load(path.with_suffix(".npz"))
    return [stored[f"in_{index}"] for index in range(len(module.main.inputs))]


def main(paths: list[Path]) -> None:
    running, mistaken = [0, 0], 0
    for path in paths:
        module = circleopt.load(path)
        circleopt.convert(module, "tflite")
        if any(node.type.shape is None for node in module.main.inputs):
            print(f"{path.name}: an input's rank is unknown")
            continue
        inputs = inputs_for(path, module)
        try:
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
