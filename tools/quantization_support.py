"""What the parts of tools/quantization_benchmark.py share."""

import subprocess
from pathlib import Path

import numpy as np

import circleopt


def chosen(options, names):
    return [name for name in names if any(word in Path(name).name for word in options.only)]


def as_tflite(path):
    circleopt.convert(module := circleopt.load(path), "tflite")
    return module


def by_us(module, path, mode, **options):
    circleopt.quantize(module := module.copy(), mode, **options)
    circleopt.save(module, path)
    return path


def in_float(module, path):
    """As the peer needs it: with plain float32 weights, and a signature."""
    circleopt.optimize(module := module.copy(), ["fold_densify", "fold_dequantize"])
    if not module.signatures:
        graph = module.main
        ports = ({x.name: x for x in side} for side in (graph.inputs, graph.outputs))
        module.signatures = [circleopt.Signature("main", graph, *ports)]
    circleopt.save(module, path)
    return path


def by_peer(python, source, recipe, calibration=None):
    result = source.with_name("peer.tflite")
    command = [python, Path(__file__).with_name("quantization_peer.py"), source, result, recipe]
    if calibration:
        np.save(samples := source.with_name("samples.npy"), calibration)
        command.append(samples)
    subprocess.run(command, check=True, capture_output=True)
    return result
