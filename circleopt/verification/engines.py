"""What the child process does: drive LiteRT, or a runtime for ONNX. It knows no graphs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from circleopt.types.dtype import Array

_SHORTEST_SAMPLE = 1e-3  # seconds; the clock's own cost shows in less
_FEWEST_ROUNDS = 5


class Call(NamedTuple):
    """One run: of the main graph, by position, or of a signature, by these names."""

    inputs: Sequence[Array]
    signature: str | None = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def run_litert(path: str, calls: Sequence[Call], unshared: bool = False) -> list[list[Array]]:
    """The outputs of each call, made in a row on one interpreter, so that state carries over."""
    interpreter = _interpreter(path, xnnpack=False, experimental_preserve_all_tensors=unshared)
    return [_invoke(interpreter, call) for call in calls]


def run_onnx(path: str, calls: Sequence[Call]) -> list[list[Array]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    session: Any
    if find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # The reference is the model as written, not what another optimizer makes of it.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [port.name for port in session.get_inputs()]
    else:
        import onnx.reference

        model = onnx.load(path, format="protobuf")
        session = onnx.reference.ReferenceEvaluator(model)
        stored = {tensor.name for tensor in model.graph.initializer}
        names = [port.name for port in model.graph.input if port.name not in stored]
    if len(names) != len(calls[0].inputs):
        raise ValueError(f"it takes {len(names)} inputs, and the other {len(calls[0].inputs)}")
    feeds = [dict(zip(names, map(_as_text, call.inputs), strict=True)) for call in calls]
    return [[np.asarray(value) for value in session.run(None, feed)] for feed in feeds]


def time_litert(
    jobs: Sequence[tuple[str, Call]], xnnpack: bool, seconds: float
) -> list[list[float]]:
    """For each model, the CPU seconds that one run took in each round."""
    runs = []
    for path, call in jobs:
        interpreter = _interpreter(path, xnnpack)
        _invoke(interpreter, call)  # packs weights and touches all memory
        runs.append(_repeater(interpreter, call))
    fastest = min(_cpu_time(run, 1) for run in runs for _ in range(2))
    repeats = int(_SHORTEST_SAMPLE / max(fastest, 1e-6)) + 1
    samples: list[list[float]] = [[] for _ in runs]
    turns = list(zip(runs, samples, strict=True))
    end = time.thread_time() + seconds
    while time.thread_time() < end or len(samples[0]) < _FEWEST_ROUNDS:
        for run, times in turns:
            run()  # the other model has had the caches
            times.append(_cpu_time(run, repeats))
        turns.reverse()
    return samples


def _cpu_time(run: Callable[[], object], repeats: int) -> float:
    start = time.thread_time()
    for _ in range(repeats):
        run()
    return (time.thread_time() - start) / repeats


def _repeater(interpreter: Any, call: Call) -> Callable[[], object]:
    if call.signature is None:
        return interpreter.invoke  # type: ignore[no-any-return]
    runner = interpreter.get_signature_runner(call.signature)
    feed = dict(zip(call.input_names, call.inputs, strict=True))
    return lambda: runner(**feed)


def _interpreter(path: str, xnnpack: bool, **options: bool) -> Any:
    import ml_dtypes  # noqa: F401 (LiteRT hands over bfloat16 only once numpy knows it)
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(path, experimental_op_resolver_type=kernels, num_threads=1, **options)


def _invoke(interpreter: Any, call: Call) -> list[Array]:
    if call.signature is not None:
        feed = dict(zip(call.input_names, call.inputs, strict=True))
        results = interpreter.get_signature_runner(call.signature)(**feed)
        return [np.asarray(results[name]) for name in call.output_names]
    ports = list(zip(interpreter.get_input_details(), call.inputs, strict=True))
    for port, array in ports:
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()  # does nothing, and so keeps state, unless a size changed
    for port, array in ports:
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [
        # LiteRT refuses to hand over an empty tensor.
        np.empty(port["shape"], port["dtype"])
        if 0 in port["shape"]
        else np.asarray(interpreter.get_tensor(port["index"]))
        for port in interpreter.get_output_details()
    ]


def _as_text(array: Array) -> Array:
    return np.char.decode(array).astype(object) if array.dtype.kind == "S" else array
