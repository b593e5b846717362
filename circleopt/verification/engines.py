"""What the child process does: load a file in a runtime and call it. It knows no graphs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from circleopt.errors import UsageError
from circleopt.types.dtype import Array

STAND_IN = 0.5
"""What random operators give on both sides when one is ONNX: no two runtimes draw alike."""

_MICRO_ARENA_BYTES = 256 << 20
_SHORTEST_SAMPLE = 1e-3  # seconds; the clock's own cost shows in less
_FEWEST_ROUNDS = 5


class Call(NamedTuple):
    """One run: of the main graph, by position, or of a signature, by these names."""

    inputs: Sequence[Array]
    signature: str | None = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


Invoker: TypeAlias = Callable[[Call], list[Array]]


class Runtime(NamedTuple):
    title: str
    package: str
    load: Callable[[str], Invoker]
    tolerance: float = 0
    """The error that its arithmetic adds, as a share of an output's largest magnitude."""

    @property
    def installed(self) -> bool:
        return find_spec(self.package.replace("-", "_")) is not None

    def require(self) -> None:
        if not self.installed:
            raise UsageError(
                f"running this model needs the {self.package} package, which is not installed; "
                "it comes with circleopt where it has a wheel for the machine and the Python "
                "version, and nothing but running a model needs it"
            )


def run(runtime: Runtime, path: str, calls: Sequence[Call]) -> list[list[Array]]:
    """The outputs of each call, made in a row on one interpreter, so that state carries over."""
    return list(map(runtime.load(path), calls))


def attempt(runtime: Runtime, path: str, calls: Sequence[Call]) -> list[list[Array] | str]:
    """As `run`, but a call that fails gives the runtime's message, and the rest go on."""
    invoke = runtime.load(path)
    answers: list[list[Array] | str] = []
    for call in calls:
        try:
            answers.append(invoke(call))
        except Exception as error:
            answers.append(" ".join(str(error).split()))
            invoke = runtime.load(path)  # a failure can leave tensors half resized
    return answers


def _load_litert(path: str, xnnpack: bool = False, **options: bool) -> Invoker:
    interpreter = _interpreter(path, xnnpack, **options)
    inputs = interpreter.get_input_details()
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def invoke(call: Call) -> list[Array]:
        if call.signature is not None:
            feed = dict(zip(call.input_names, call.inputs, strict=True))
            results = _run_signature(interpreter, call.signature, feed)
            return [np.asarray(results[name]) for name in call.output_names]
        _feed(interpreter, inputs, call.inputs)
        interpreter.invoke()
        try:
            return [np.asarray(interpreter.get_tensor(index)) for index in outputs]
        except ValueError:  # LiteRT refuses to hand over an empty tensor
            return [
                np.empty(port["shape"], port["dtype"])
                if 0 in port["shape"]
                else np.asarray(interpreter.get_tensor(port["index"]))
                for port in interpreter.get_output_details()
            ]

    return invoke


def _run_signature(interpreter: Any, key: str, feed: dict[str, Array]) -> dict[str, Array]:
    runner = interpreter.get_signature_runner(key)
    try:
        return dict(runner(**feed))
    except ValueError as error:
        if "Invalid tensor size" not in str(error):  # it ran, but an output is empty
            raise
    return {
        name: np.empty(port["shape"], port["dtype"])
        if 0 in port["shape"]
        else interpreter.get_tensor(port["index"], runner._subgraph_index)
        for name, port in runner.get_output_details().items()
    }


def _interpreter(path: str, xnnpack: bool, **options: bool) -> Any:
    import ml_dtypes  # noqa: F401 (LiteRT hands over bfloat16 only once numpy knows it)
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(path, experimental_op_resolver_type=kernels, num_threads=1, **options)


def _feed(interpreter: Any, ports: list[dict[str, Any]], arrays: Sequence[Array]) -> None:
    for port, array in zip(ports, arrays, strict=True):
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
            port["shape"] = array.shape
    interpreter.allocate_tensors()  # does nothing, and so keeps state, unless a size changed
    for port, array in zip(ports, arrays, strict=True):
        interpreter.set_tensor(port["index"], array)


def _load_onnx(path: str) -> Invoker:
    session = _onnx_session(path, os.stat(path).st_mtime_ns)
    names = [port.name for port in session.get_inputs()]

    def invoke(call: Call) -> list[Array]:
        if len(names) != len(call.inputs):
            raise ValueError(f"it takes {len(names)} inputs, and the other {len(call.inputs)}")
        arrays = (
            np.char.decode(x).astype(object) if x.dtype.kind == "S" else x for x in call.inputs
        )
        return [np.asarray(y) for y in session.run(None, dict(zip(names, arrays, strict=True)))]

    return invoke


@lru_cache(maxsize=2)
def _onnx_session(path: str, _modified: int) -> Any:
    """A session is slow to make and has no state, so it is kept."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    from circleopt.verification.onnx_reference import adjust

    options = onnxruntime.SessionOptions()
    # The reference is the model as written, not what another optimizer makes of it.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    model = onnx.load(path, format="protobuf", load_external_data=False)
    folder = os.path.dirname(path)
    source = model.SerializeToString() if adjust(model, folder, STAND_IN) else path
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _load_micro(path: str) -> Invoker:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_file(path, arena_size=_MICRO_ARENA_BYTES)

    def invoke(call: Call) -> list[Array]:
        for index, array in enumerate(call.inputs):
            interpreter.set_input(array, index)
        interpreter.invoke()
        return [np.array(interpreter.get_output(i)) for i in range(len(call.output_names))]

    return invoke


def _load_onert(path: str) -> Invoker:
    # The package's Python wrapper loses the rank of an input that it resizes.
    from onert.native.libnnfw_api_pybind import infer, prepare_config

    session = infer.nnfw_session(path, "cpu")
    session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    prepare = cache(session.prepare)  # once, when the sizes are known

    def invoke(call: Call) -> list[Array]:
        arrays = [np.array(array, order="C") for array in call.inputs]
        for index, array in enumerate(arrays):
            info = session.input_tensorinfo(index)
            if tuple(info.dims[: info.rank]) != array.shape:
                info.rank, info.dims = array.ndim, list(array.shape)
                session.set_input_tensorinfo(index, info)
        prepare()
        for index, array in enumerate(arrays):
            session.set_input(index, array)
        session.run()
        return [np.array(session.get_output(i)) for i in range(session.output_size())]

    return invoke


def _load_gpu(path: str) -> Invoker:
    from ai_edge_litert import compiled_model as api

    options = api.Options(api.HardwareAccelerator.GPU | api.HardwareAccelerator.CPU)
    model = api.CompiledModel.from_file(path, environment=_gpu_environment(), options=options)
    sources, sinks = model.create_input_buffers(0), model.create_output_buffers(0)

    def invoke(call: Call) -> list[Array]:
        for buffer, array in zip(sources, call.inputs, strict=True):
            if (shape := tuple(buffer.get_tensor_details()["shape"])) != array.shape:
                raise ValueError(f"it is compiled for an input of shape {list(shape)}")
            buffer.write(array.reshape(-1))
        model.run_by_index(0, sources, sinks)
        outputs = []
        for buffer in sinks:
            details = buffer.get_tensor_details()
            values = buffer.read(int(np.prod(details["shape"])), np.dtype(details["dtype"]))
            outputs.append(values.reshape(details["shape"]).copy())
        return outputs

    return invoke


@cache
def _gpu_environment() -> Any:
    from ai_edge_litert import compiled_model as api

    folder = os.path.dirname(api.__file__)
    return api.Environment.create(options=api.EnvironmentOptions(runtime_path=folder))


BUILTIN = Runtime("LiteRT", "ai-edge-litert", _load_litert)
UNSHARED = BUILTIN._replace(load=partial(_load_litert, experimental_preserve_all_tensors=True))
"""The built-in kernels with memory of its own for each tensor, which a large model may not have."""
XNNPACK = Runtime("XNNPACK", "ai-edge-litert", partial(_load_litert, xnnpack=True))
ONNX = Runtime("onnxruntime", "onnxruntime", _load_onnx)
MICRO = Runtime("tflite-micro", "tflite-micro", _load_micro)
ONERT = Runtime("onert", "onert", _load_onert)
GPU = Runtime("the GPU accelerator", "ai-edge-litert", _load_gpu, tolerance=0.02)  # in float16

OF_TARGET = {"litert-cpu": XNNPACK, "litert-gpu": GPU, "onert": ONERT, "tflite-micro": MICRO}


def time_litert(
    jobs: Sequence[tuple[str, Call]], xnnpack: bool, seconds: float
) -> list[list[float]]:
    """For each model, the CPU seconds that one run took in each round."""
    runs = [_repeater(_interpreter(path, xnnpack), call) for path, call in jobs]
    for each in runs:
        each()  # packs weights and touches all memory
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
        _feed(interpreter, interpreter.get_input_details(), call.inputs)
        return interpreter.invoke  # type: ignore[no-any-return]
    runner = interpreter.get_signature_runner(call.signature)
    feed = dict(zip(call.input_names, call.inputs, strict=True))
    return lambda: runner(**feed)
