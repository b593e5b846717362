"""Take every model in a folder through the default pipeline, and check interface and answers.

    python -m tools.verify_models [FOLDER] [--only TEXT] [--o1] [--on RUNTIME]

A model with an .npz file beside it (inputs in_0.., outputs out_0..) must also give those outputs.
With `--on`, a model that runs on onert, tflite-micro or litert-gpu is compared there instead: it
must still run, with the same answers, in no larger an arena, and whole if it did.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import circleopt
from circleopt.driver.bisection import first_breaking_change
from circleopt.passes.circle2circle import O1
from circleopt.verification.comparison import compare
from circleopt.verification.reference import Reference
from circleopt.verification.staging import Entry, Model, Stage
from tests.fuzzing.feeds import DECLARED, Feed
from tests.fuzzing.promises import interface
from tests.fuzzing.runs import BUILTIN, GPU, MICRO, ONERT, Runnable
from tests.runtimes import agrees
from tests.support import random_inputs

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
RUNTIMES = {"onert": ONERT, "tflite-micro": MICRO, "litert-gpu": GPU}


def check_model(path, folder, stage, passes=None):
    """("same" | "unverified" | "FAILED", what there is to say)."""
    original = circleopt.load(path)
    circleopt.optimize(module := original.copy(), passes)
    out = Path(folder) / f"out.{module.format}"
    circleopt.save(module, out)
    saved = circleopt.load(out)
    before, after = interface(original), interface(saved)
    if changed := [part for part in before if before[part] != after[part]]:
        return "FAILED", f"changed: {', '.join(changed)}"
    if again := circleopt.optimize(saved, passes).passes:
        return "FAILED", f"a second run changed it: {again}"
    verdict = Reference(stage, path, fixed_sizes=passes is not None).check(out)
    if verdict.status == "unverified" and "cannot run A" in verdict.reason:
        return "unverified", verdict.reason
    if not verdict.ok:
        culprit = first_breaking_change(
            original, lambda m, ears: circleopt.optimize(m, passes, listeners=ears)
        )
        return "FAILED", f"{culprit}\n{verdict}"
    if fault := _fault_against_npz(_npz_beside(path), out, stage):
        return "FAILED", f"unlike its .npz: {fault}"
    share = max((c.error / c.tolerance for c in verdict.outputs if c.error), default=0)
    return "same", "; ".join([f"{share:.1%} of the tolerance", *verdict.warnings])


def check_on(runtime, path, passes=None):
    """("same" | "unchanged" | "never ran" | "was wrong" | "FAILED", what there is to say)."""
    original = circleopt.load(path)
    if runtime == GPU:
        circleopt.convert(original, "tflite")
    circleopt.optimize(module := original.copy(), passes)
    before, after = (Runnable(each, isolated=True) for each in (original, module))
    if before.content == after.content:
        return "unchanged", ""
    feed = Feed(DECLARED, _inputs(path, original))
    if (old := before.run(runtime, feed)).outputs is None:
        return "never ran", old.refusal[:100]
    if (new := after.run(runtime, feed)).outputs is None:
        return "FAILED", new.refusal
    # The GPU computes a quantized model in floats, and rounds between operators.
    coarse = runtime == GPU and any(node.type.quantization for node in original.main.nodes)
    tolerance = 2e-3 if runtime == GPU else 1e-4
    if not agrees(new.outputs, old.outputs, tolerance, coarse):
        right = before.run(BUILTIN, feed).outputs
        if not right or agrees(old.outputs, right, tolerance, coarse):
            return "FAILED", "other answers"
        return "was wrong", "now right" if agrees(new.outputs, right, tolerance) else "still wrong"
    if old.whole and not new.whole:
        return "FAILED", "it left operators to the CPU"
    note = f"an arena of {old.arena} bytes became {new.arena}" if old.arena else ""
    return "FAILED" if new.arena > old.arena else "same", note


def _npz_beside(path):
    return path.with_name(path.name.split(".")[0] + ".npz")


def _inputs(path, module):
    if not (npz := _npz_beside(path)).exists():
        return random_inputs(module, dynamic_size=1)
    with np.load(npz) as arrays:
        inputs = [arrays[f"in_{i}"] for i in range(len(module.main.inputs))]
    return [
        x.astype(port.type.dtype.numpy) for x, port in zip(inputs, module.main.inputs, strict=True)
    ]


def _fault_against_npz(npz, out, stage):
    if not npz.exists():
        return None
    arrays, model = np.load(npz), Model(out)
    entry = Entry.main(model.module)
    (outputs,) = stage.run(
        model, [entry.call([arrays[f"in_{i}"] for i in range(len(entry.inputs))])]
    )
    stage.discard(model)
    faults = (compare(arrays[f"out_{i}"], output).fault for i, output in enumerate(outputs))
    return next(filter(None, faults), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=MODELS)
    parser.add_argument("--only", default="", help="only the paths that contain this text")
    parser.add_argument("--o1", action="store_true", help="run circle2circle's O1 flags instead")
    parser.add_argument("--on", choices=RUNTIMES, help="compare on this runtime")
    arguments = parser.parse_args()
    paths = [p for p in sorted(arguments.folder.rglob("*")) if arguments.only in str(p)]
    suffixes = (".circle", ".tflite", *[".onnx"] * (not arguments.on))
    totals, passes = Counter(), O1 if arguments.o1 else None
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    with tempfile.TemporaryDirectory() as folder, Stage() as stage:
        for path in (p for p in paths if p.suffix in suffixes):
            try:
                if arguments.on:
                    status, note = check_on(RUNTIMES[arguments.on], path, passes)
                else:
                    status, note = check_model(path, folder, stage, passes)
            except circleopt.CircleOptError as error:
                status, note = "FAILED", str(error)
            totals[status] += 1
            print(f"{status:<10} {path.relative_to(arguments.folder)}: {note}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.items()) or "no models found")
    return int(totals["FAILED"] > 0 or not totals)


if __name__ == "__main__":
    sys.exit(main())
