"""What tests share: building graphs, running them on LiteRT, and checking a pass by value."""

import atexit
import contextlib
import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Quantization, Type
from circleopt.cli import main
from circleopt.files import serialize
from circleopt.nodes import Const, Input
from circleopt.verification.child import Child
from tests.litert import run_all_on_litert, run_on_litert

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "examples" / "tiny.ctxt"
MODELS = ROOT.parent / "shared" / "models"

_cleanup = contextlib.ExitStack()
atexit.register(_cleanup.close)
child = _cleanup.enter_context(Child())


def shared_models(*patterns):
    """pytest parameters for the matching files of ../shared/models, or one that skips."""
    paths = sorted(path for pattern in patterns for path in MODELS.glob(pattern))
    missing = pytest.mark.skip(reason="needs the models in ../shared/models")
    return [pytest.param(path, id=path.name) for path in paths] or [
        pytest.param(None, marks=missing)
    ]


def tensor(*shape, dtype="f32", name="x", scale=None, zero_point=0):
    quantization = None if scale is None else Quantization(scale, zero_point)
    return Input(name=name, type=Type(dtype, shape, quantization))


def weights(*shape, seed=0):
    return Const(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32))


def model(inputs, outputs, format="circle"):
    """A typed module; a single input or output needs no list."""
    inputs, outputs = (
        side if isinstance(side, list | tuple) else [side] for side in (inputs, outputs)
    )
    module = Module(Graph(inputs, outputs), format=format)
    circleopt.passes.infer_shapes.run(module.main)
    return module


def to_bytes(module, format=None):
    return b"".join(serialize(module, format or module.format))


def op_counts(module):
    """How often each class of operator occurs, by its name."""
    return dict(Counter(type(n).__name__ for graph in module.graphs for n in graph.operators()))


def random_inputs(module, dynamic_size=3, seed=0):
    rng = np.random.default_rng(seed)
    arrays = []
    for node in module.main.inputs:
        shape = [size if isinstance(size, int) else dynamic_size for size in node.type.shape]
        dtype = node.type.dtype
        if dtype.is_float:
            values = 3 * rng.standard_normal(shape)
        elif node.type.quantization:
            values = rng.integers(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max + 1, shape)
        else:
            values = rng.integers(0, 2, shape)
        arrays.append(np.asarray(values).astype(dtype.numpy))
    return arrays


def run(module, inputs, xnnpack=False):
    """The outputs of a module, or of a TFLite file's bytes."""
    content = module if isinstance(module, bytes) else to_bytes(module, "tflite")
    return child.call(run_on_litert, content, inputs, xnnpack)


def run_all(jobs):
    """The outputs for each (TFLite bytes, inputs, xnnpack), in one call to the child."""
    return child.call(run_all_on_litert, jobs)


def assert_same_values(actual, expected):
    """What the default pipeline promises: floats within 1e-4 of the largest, the rest identical."""
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for got, want in zip(actual, expected, strict=True):
        if want.dtype.kind == "f":
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * largest)
        else:
            np.testing.assert_array_equal(got, want)


def assert_rewrites(module, passes, inputs=None, **expected_ops):
    """The passes (None: the default pipeline) leave these operators, and the answers as they were.

    Also checks that the interface stays, and that a second run changes nothing.
    """
    passes = passes if passes is None or isinstance(passes, list) else [passes]
    dynamic = any(node.type.static_shape is None for node in module.main.inputs)
    feeds = [inputs] if inputs else [random_inputs(module, size) for size in (3, 5)[: 1 + dynamic]]
    expected = [run(module, feed) for feed in feeds]
    ports = [(node.name, node.type) for node in module.main.inputs + module.main.outputs]
    assert circleopt.optimize(module, passes).changed, "nothing was rewritten"
    if expected_ops:
        assert op_counts(module) == expected_ops
    assert [(node.name, node.type) for node in module.main.inputs + module.main.outputs] == ports
    for feed, values in zip(feeds, expected, strict=True):
        assert_same_values(run(module, feed), values)
    assert not circleopt.optimize(module, passes).changed, "a second run changed it again"
    return module


def assert_declines(module, passes):
    """The passes leave no trace in the module."""
    before = to_bytes(module)
    summary = circleopt.optimize(
        module, passes if passes is None or isinstance(passes, list) else [passes]
    )
    assert summary.passes == {}
    assert to_bytes(module) == before


def cli(*arguments):
    """Run the command line in this process; returns (status, stdout, stderr)."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()
