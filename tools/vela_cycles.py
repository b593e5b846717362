"""Vela's estimate of each operator's cycles, for tools/fit_costs.py."""

import csv
import re
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

import circleopt
from circleopt import Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Const, Input, i32
from circleopt.shape_infer import typed
from tools.target_vela import ACCELERATORS

IMAGES = [(1, 6, 6, 96), (1, 12, 12, 24), (1, 24, 24, 64), (1, 48, 48, 8), (1, 189, 4, 16)]
INT8 = Type("i8", None, Quantization(0.1))
UNIT = Type("i8", None, Quantization(1 / 256, -128))


def _probes(x):
    def weights(*shape):
        return Const(np.random.default_rng(0).normal(0, 30, shape).clip(-127, 127), type=INT8)

    def bias(count):
        return Const(np.ones(count), type=Type("i32", None, Quantization(0.01)))

    _, height, width, depth = x().type.shape
    for outputs, taps in product((12, 64), (1, 3)):
        yield op.Conv2D(x(), weights(outputs, taps, taps, depth), bias(outputs), type=INT8)
    for taps in (3, 5):
        yield op.DepthwiseConv2D(x(), weights(1, taps, taps, depth), bias(depth), type=INT8)
        yield op.MaxPool2D(x(), filter_height=taps, filter_width=taps)
    yield op.BatchMatMul(x(), x(), adj_y=True, type=INT8)
    yield op.Softmax(x(), type=UNIT)
    yield op.Mean(x(), i32([1, 2]), keep_dims=True, type=INT8)
    yield op.Add(x(), x(), type=INT8)
    yield op.Logistic(x(), type=UNIT)
    yield from (op.Transpose(x(), i32(p)) for p in ([0, 2, 1, 3], [0, 3, 1, 2], [0, 1, 3, 2]))
    for shape in ([height * width, 2, -1], [2, -1, height * width], [height, -1, 2 * width]):
        yield op.Transpose(op.Reshape(x(), i32([1, *shape])), i32([0, 1, 3, 2]))
    for count in (2, 4):
        size = i32([-1, -1, -1, depth // 4])
        parts = [op.Slice(x(), i32([0, 0, 0, 1]), size) for _ in range(count)]
        yield op.Concatenation(parts, axis=3)
    yield op.Pad(x(), i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    yield op.Reshape(x(), i32([1, width * height, 1, depth]))


def vela_cycles(target):
    """Each probe stands between two Abs, so that its tensors lie where a network's would."""
    for shape in IMAGES:
        inputs = []

        def x(shape=shape, inputs=inputs):
            inputs.append(Input(name=f"in{len(inputs)}", type=INT8.with_shape(shape)))
            return typed(op.Abs(inputs[-1], name=f"before{len(inputs)}", type=INT8))

        probes = [typed(n.with_fields(name=f"probe{i}")) for i, n in enumerate(_probes(x))]
        outputs = [typed(op.Abs(n, name=f"after{i}", type=n.type)) for i, n in enumerate(probes)]
        cycles = _cycles_by_name(Module(Graph(inputs[1:], outputs), format="tflite"), target.name)
        for node in probes:
            # One that is chained to its neighbour tells nothing about its own price.
            free = target.cost.work(node).kernel == "addressing"
            if not target.faults(node) and (cycles[node.name] or free):
                yield node, max(cycles[node.name], 1)


def _cycles_by_name(module, target):
    with tempfile.TemporaryDirectory() as folder:
        circleopt.save(module, source := Path(folder, "model.tflite"))
        options = ["--accelerator-config", ACCELERATORS[target], "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", *options, "--verbose-performance", source]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        with next(Path(folder).glob("*per-layer.csv")).open() as table:
            rows = list(csv.DictReader(table))
    cycles, waiting = Counter(), 0
    for row in rows:
        # An operator that takes several steps may name only its last, or run inside the Abs.
        name = re.match(r"probe\d+", row["Name"])
        if name or row["Original Operator"] != "Abs":
            waiting += float(row["Op Cycles"])
        if name:
            cycles[name[0]] += waiting
            waiting = 0
    return cycles
