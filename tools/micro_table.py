"""Measure `--arena min` and `--strip` on the tflite-micro package, as a Markdown table.

    python -m tools.micro_table MODEL...

Outputs are compared with the model's own, on three random inputs. Where the edits change the
interface, the reference is the model with only those edits.
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import circleopt
from tests.runtimes import on_micro
from tests.support import cli, random_inputs

TARGET = ("--target", "tflite-micro")
EDITS = ("--strip-io-quantization", "--io-layout", "nhwc")
LARGE = 80_000


def optimized(path, out, *options):
    status, printed, errors = cli(path, out, "--json", *options)
    assert not status, errors
    return out.read_bytes(), json.loads(printed)


def same_outputs(reference, result):
    feeds = [random_inputs(circleopt.load(reference), 1, seed) for seed in range(3)]
    pairs = ((on_micro(reference, x).outputs, on_micro(result, x).outputs) for x in feeds)
    return all(all(map(np.array_equal, *pair)) for pair in pairs)


def arena_of(content):
    return on_micro(content, random_inputs(circleopt.load(content), 1))[1]


def main(paths, out):
    print("| Model | Arena | `--arena min` | MACs | Seconds | Flash | `--strip` | Identical |")
    print("|---|---:|---:|---:|---:|---:|---:|---|")
    ratios = []
    for path in paths:
        original = path.read_bytes()
        edited, _ = optimized(path, out, "-O0", *EDITS)
        stripped, _ = optimized(path, out, *TARGET, "--strip")
        start = time.process_time()
        fitted, summary = optimized(path, out, *TARGET, "--arena", "min", *EDITS)
        seconds = time.process_time() - start
        before, after = arena_of(original), arena_of(fitted)
        assert (summary["before"]["arena_bytes"], summary["after"]["arena_bytes"]) == (
            before,
            after,
        )
        more = summary["fitted"]["extra_macs"] / max(1, summary["fitted"]["macs"])
        same = same_outputs(edited, fitted) and same_outputs(original, stripped)
        ratios += [after / before] * (before > LARGE)
        print(
            f"| {path.stem} | {before:,} | {after:,} | {more:+.1%} | {seconds:.1f} "
            f"| {len(original):,} | {len(stripped):,} | {'yes' if same else 'NO'} |",
            flush=True,
        )
    if ratios:
        mean = math.prod(ratios) ** (1 / len(ratios))
        print(f"\nThe {len(ratios)} arenas over 80 kB become {mean:.2f} of what they were.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main([Path(argument) for argument in sys.argv[1:]], Path(folder) / "out.tflite")
