"""Measure quantized models: `python -m tools.quantization_benchmark PART...`.

`vision` needs Pillow, and the JPEG files of EliSchwartz/imagenet-sample-images. `minilm`,
`smollm2` and `speed` need tokenizers 0.21, and what tools/onnx_models.py does. `devices` needs the
vendors extra.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import circleopt
from circleopt.errors import CircleOptWarning
from circleopt.targets.target import rejections
from circleopt.verification.engines import Call, time_litert
from tests.runtimes import Refused, on_micro
from tests.support import random_inputs, to_bytes
from tools import onnx_models
from tools.benchmark import CIRCLEOPT, table
from tools.processes import measure
from tools.quantization_support import as_tflite, by_us, chosen
from tools.quantization_text import minilm, smollm2
from tools.quantization_vision import MORE_MODELS, vision
from tools.target_vela import ACCELERATORS, disagreements

TRANSFORMERS = ("bert", "llama", "swin", "vit")
MOBILENET = "support__mobilenet_v1_0.25_224_float.tflite"
TRAINED = (
    MOBILENET,
    "mlperf__pretrainedResnet.tflite",
    "yunet__model_float32.tflite",
    *MORE_MODELS,
)


def speed(options, scratch):
    """Time and size in dynamic-int8 over those of the optimized float model, with XNNPACK"""
    files = sorted(options.models.glob("zoo/*.circle"))
    files += [options.models / "wild" / name for name in TRAINED]
    imported = [name for name, model in onnx_models.MODELS.items() if not model.unquantized]

    def row(source):
        if model := onnx_models.MODELS.get(source):
            module, feed = as_tflite(model.path()), model.feed(*model.sizes[0])
            inputs = [feed[x.name] for x in module.main.inputs]
        else:
            inputs = random_inputs(module := as_tflite(source), dynamic_size=1)
        narrow = by_us(module, scratch / "narrow.tflite", "dynamic-int8", target=options.target)
        circleopt.optimize(module, target=options.target)
        circleopt.save(module, wide := scratch / "wide.tflite")
        jobs = [(str(path), Call(inputs)) for path in (narrow, wide)]
        ratio = np.median(np.divide(*time_litert(jobs, xnnpack=True, seconds=1)))
        size = narrow.stat().st_size / wide.stat().st_size
        return Path(source).stem, f"{ratio:.2f}", f"{size:.2f}"

    table(("Model", "Time", "Size"), map(row, chosen(options, [*files, *imported])))


def devices(options, scratch):
    """The zoo's CNNs in int8: the error on tflite-micro, and where Vela and check differ"""

    def row(source):
        module, stored = as_tflite(source), np.load(source.with_suffix(".npz"))
        x, expected = stored["in_0"], stored["out_0"]
        # These weights are random, so shuffled copies of the one stored input do as data.
        data = [x, *(np.random.default_rng(seed).permuted(x, axis=-1) for seed in range(7))]
        ours = partial(by_us, module, scratch / "ours.tflite", "int8", data=data)

        def on_firmware(file):
            try:
                actual = on_micro(file, [x]).outputs[0].reshape(expected.shape)
            except Refused:
                return "fails"
            return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.3f}"

        cells = [source.stem, on_firmware(to_bytes(module))]
        cells += [on_firmware(ours(target=each).read_bytes()) for each in (None, "tflite-micro")]
        for target in ACCELERATORS:
            narrow = circleopt.load(ours(target=target, io_type="int8"))
            differing = disagreements(narrow, target).total()
            cells.append(f"{differing}; {len(rejections(narrow, target))} on the CPU")
        return cells

    files = [p for p in sorted(options.models.glob("zoo/*.circle")) if p.stem not in TRANSFORMERS]
    headings = "Model", "Float", "int8", "int8 for tflite-micro", *ACCELERATORS
    table(headings, map(row, chosen(options, files)))


def memory(options, scratch):
    """Peak memory against the number of samples, and whether two processes write the same bytes"""
    (folder := scratch / "samples").mkdir()

    def row(count):
        for index in range(count):
            noise = np.random.default_rng(index).random((1, 224, 224, 3), np.float32)
            np.save(folder / f"{index:04}.npy", noise)
        source, results = (
            options.models / "wild" / MOBILENET,
            [scratch / "a.tflite", scratch / "b.tflite"],
        )
        costs = [
            measure(*CIRCLEOPT, source, each, "--quantize", "int8", "--data", folder)
            for each in results
        ]
        same = len({each.read_bytes() for each in results}) == 1
        return count, f"{costs[0].mebibytes:.0f}", "yes" if same else "no"

    table(("Samples", "Peak MiB", "Same bytes"), map(row, (8, 64, 256)))


PARTS = {part.__name__: part for part in (vision, minilm, smollm2, speed, devices, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--models", type=Path, default=Path("../shared/models"))
    parser.add_argument("--photographs", type=Path)
    parser.add_argument("--more", type=Path, nargs="+", default=[], help="models of pixels in 0..1")
    parser.add_argument("--peer", help="the Python of an environment with ai-edge-quantizer")
    parser.add_argument("--target", help="for speed")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of model or mode names")
    options = parser.parse_args()
    warnings.simplefilter("ignore", CircleOptWarning)
    for part in map(PARTS.get, options.parts):
        print(f"## {part.__doc__}\n")
        with tempfile.TemporaryDirectory() as scratch:
            part(options, Path(scratch))


if __name__ == "__main__":
    main()
