"""Take every model in a folder through the default pipeline, and check interface and answers.

    python -m tools.verify_models [FOLDER] [--only TEXT] [--o1]

A model with an .npz file beside it (inputs in_0.., outputs out_0..) must also give those outputs.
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
from tests.fuzzing.promises import interface

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"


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
    verdict = Reference(stage, path).check(out)
    if verdict.status == "unverified" and "cannot run A" in verdict.reason:
        return "unverified", verdict.reason
    if not verdict.ok:
        culprit = first_breaking_change(
            original, lambda m, ears: circleopt.optimize(m, passes, listeners=ears)
        )
        return "FAILED", f"{culprit}\n{verdict}"
    if fault := _fault_against_npz(path.with_name(path.name.split(".")[0] + ".npz"), out, stage):
        return "FAILED", f"unlike its .npz: {fault}"
    share = max((c.error / c.tolerance for c in verdict.outputs if c.error), default=0)
    return "same", "; ".join([f"{share:.1%} of the tolerance", *verdict.warnings])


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
    arguments = parser.parse_args()
    paths = [p for p in sorted(arguments.folder.rglob("*")) if arguments.only in str(p)]
    totals = Counter()
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    with tempfile.TemporaryDirectory() as folder, Stage() as stage:
        for path in (p for p in paths if p.suffix in (".circle", ".tflite", ".onnx")):
            try:
                status, note = check_model(path, folder, stage, O1 if arguments.o1 else None)
            except circleopt.CircleOptError as error:
                status, note = "FAILED", str(error)
            totals[status] += 1
            print(f"{status:<10} {path.relative_to(arguments.folder)}: {note}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.items()) or "no models found")
    return int(totals["FAILED"] > 0 or not totals)


if __name__ == "__main__":
    sys.exit(main())
