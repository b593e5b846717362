"""Convert trained ONNX models, and compare their answers and speed with onnxruntime's.

    python -m tools.onnx_benchmark [--target NAME] [--fixed] [--verify] [MODEL ...]

Both run on one thread, in turns, and the figure is the ratio of their lowest CPU times, with
the inputs in place. With --fixed the model is converted for the timed size alone.
tools/onnx_models.py lists the models.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections import Counter

import numpy as np

import circleopt
from circleopt.errors import CircleOptWarning
from circleopt.files import convert
from tools.onnx_models import CACHE, MODELS

SECONDS, LEAST_TURNS = 3, 3


def on_onnxruntime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


class OnLiteRT:
    def __init__(self, path):
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(str(path), num_threads=1)
        self.interpreter.allocate_tensors()
        self.inputs = {d["name"]: d["index"] for d in self.interpreter.get_input_details()}
        self.outputs = [d["index"] for d in self.interpreter.get_output_details()]
        self.shapes = None

    def __call__(self, feed):
        interpreter, shapes = self.interpreter, [array.shape for array in feed.values()]
        if shapes != self.shapes:
            self.shapes = shapes
            for name, array in feed.items():
                interpreter.resize_tensor_input(self.inputs[name], array.shape)
            interpreter.allocate_tensors()
        for name, array in feed.items():
            interpreter.set_tensor(self.inputs[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self.outputs]

    def partitions(self):
        return Counter(d["op_name"] for d in self.interpreter._get_ops_details())["DELEGATE"]


def error(actual, expected):
    if [a.shape for a in actual] != [e.shape for e in expected]:
        return np.inf
    pairs = ((np.float64(a), np.float64(e)) for a, e in zip(actual, expected, strict=True))
    return max(np.linalg.norm(a - e) / max(np.linalg.norm(e), 1e-3) for a, e in pairs)


def lowest_times(runners):
    times = [[] for _ in runners]
    while len(times[0]) < LEAST_TURNS or sum(map(sum, times)) < SECONDS:
        for run, taken in zip(runners, times, strict=True):
            start = time.process_time()
            run()
            taken.append(time.process_time() - start)
    return [min(taken) for taken in times]


def measure(name, options):
    """A row of the table, the ratio of the times, and whether the answers match."""
    model, out = MODELS[name], CACHE / f"{name}{'.fixed' * options.fixed}.tflite"
    source, feeds = model.path(), [model.feed(*sizes) for sizes in model.sizes[: 2 - options.fixed]]
    shapes = {key: array.shape for key, array in feeds[0].items()} if options.fixed else None
    module = circleopt.load(source, input_shapes=shapes)
    convert(module, "tflite")
    circleopt.optimize(module, target=options.target)
    circleopt.save(module, out)
    theirs, ours = on_onnxruntime(source), OnLiteRT(out)
    exact = on_onnxruntime(model.unquantized()) if model.unquantized else None
    worst = floor = 0
    for feed in reversed(feeds):
        actual, reference = model.judged(ours(feed)), model.judged(theirs(feed))
        expected = model.judged(exact(feed)) if exact else reference
        worst = max(worst, error(actual, expected))
        floor = max(floor, error(reference, expected)) if exact else 1
    reference, own = lowest_times([lambda: theirs(feeds[0]), ours.interpreter.invoke])
    size = sum(file.stat().st_size for file in source.parent.glob(f"{source.name}*"))
    cells = [name, f"{size / 1e6:.1f}", f"{out.stat().st_size / 1e6:.1f}"]
    cells += [sum(len(graph.operators()) for graph in module.graphs), ours.partitions()]
    cells += [
        f"{worst:.2g} ({floor:.2g})" if exact else f"{worst:.0e}",
        f"{reference * 1e3:.3g}",
        f"{own / reference:.2f}",
    ]
    matches = worst <= model.tolerance * floor
    if options.verify:
        verdict = circleopt.verify(source, out)
        cells.append(verdict.status)
        if not verdict.ok:
            print(verdict, file=sys.stderr)
        matches &= verdict.ok
    return cells, own / reference, matches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--target")
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--verify", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", CircleOptWarning)
    CACHE.mkdir(parents=True, exist_ok=True)
    heading = ["Model", "ONNX MB", "TFLite MB", "Operators", "Partitions", "Error"]
    heading += ["onnxruntime ms", "Time", *["Verify"] * options.verify]
    print(f"| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
    ratios, wrong = [], []
    for name in options.models or MODELS:
        cells, ratio, matches = measure(name, options)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        ratios.append(ratio)
        wrong += [name] * (not matches)
    print(f"\nGeometric mean of the times: {statistics.geometric_mean(ratios):.2f}")
    return f"These do not match: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
