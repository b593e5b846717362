"""The child process of tests/runtimes.py. It shares no code with the product, which it judges."""

import functools
import importlib
import os
import pickle
import sys
import tempfile
from time import perf_counter

import numpy as np


def litert(content, inputs, xnnpack):
    from tests.litert import run_on_litert

    return run_on_litert(content, inputs, xnnpack)


def onert(content, inputs, repeats):
    """The outputs, and the seconds of the quickest of `repeats` more runs."""
    from onert.native.libnnfw_api_pybind import infer, prepare_config

    suffix = ".circle" if content[4:8] == b"CIR0" else ".tflite"
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(content)
        file.flush()
        session = infer.nnfw_session(file.name, "cpu")
    # The package's own wrapper spoils the rank of an input that it resizes.
    inputs = [np.array(array, order="C") for array in inputs]
    for index, array in enumerate(inputs):
        info = session.input_tensorinfo(index)
        if tuple(info.dims[: info.rank]) != array.shape:
            info.rank, info.dims = array.ndim, list(array.shape)
            session.set_input_tensorinfo(index, info)
    session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()
    for index, array in enumerate(inputs):
        session.set_input(index, array)
    times = []
    for _ in range(1 + repeats):
        start = perf_counter()
        session.run()
        times.append(perf_counter() - start)
    return [np.array(session.get_output(i)) for i in range(session.output_size())], min(times)


def micro(content, inputs, arena_bytes):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    interpreter.print_allocations()
    count = _schema().Model.GetRootAs(content).Subgraphs(0).OutputsLength()
    return [np.array(interpreter.get_output(index)) for index in range(count)]


def gpu(content, inputs, half, fallback):
    from ai_edge_litert import compiled_model as api

    def compiled(hardware):
        options = api.Options(hardware, gpu_options=api.GpuOptions(enforce_f32=not half))
        return api.CompiledModel.from_buffer(content, environment=_gpu(), options=options)

    # is_fully_accelerated() cannot tell, since it counts XNNPACK as an accelerator.
    try:
        model, whole = compiled(api.HardwareAccelerator.GPU), True
    except RuntimeError:
        if not fallback:
            raise
        model, whole = compiled(api.HardwareAccelerator.GPU | api.HardwareAccelerator.CPU), False
    with model:
        signature, fed, read = _ports(content)
        sources = model.create_input_buffers(signature)
        sinks = model.create_output_buffers(signature)
        for buffer, position in zip(sources, fed, strict=True):
            buffer.write(inputs[position].reshape(-1))
        model.run_by_index(signature, sources, sinks)
        outputs = []
        for buffer in (sinks[index] for index in read):
            details = buffer.get_tensor_details()
            shape, dtype = details["shape"], np.dtype(details["dtype"])
            outputs.append(buffer.read(int(np.prod(shape)), dtype).reshape(shape).copy())
        for buffer in (*sources, *sinks):
            buffer.destroy()
        return outputs, whole


@functools.cache
def _gpu():
    from ai_edge_litert import compiled_model as api

    folder = os.path.dirname(api.__file__)
    return api.Environment.create(options=api.EnvironmentOptions(runtime_path=folder))


def _schema():
    return importlib.import_module("ai_edge_litert.schema_py_generated")


def _ports(content):
    """The main graph's signature, which input each of its inputs is, and where each output is."""
    model = _schema().Model.GetRootAs(content)
    main = model.Subgraphs(0)
    inputs = [main.Inputs(i) for i in range(main.InputsLength())]
    outputs = [main.Outputs(i) for i in range(main.OutputsLength())]
    for index in range(model.SignatureDefsLength()):
        if (signature := model.SignatureDefs(index)).SubgraphIndex() == 0:
            fed = [signature.Inputs(i).TensorIndex() for i in range(signature.InputsLength())]
            read = [signature.Outputs(i).TensorIndex() for i in range(signature.OutputsLength())]
            return index, [inputs.index(t) for t in fed], [read.index(t) for t in outputs]
    return 0, range(len(inputs)), range(len(outputs))


_PRELOADED = {
    "litert": ["tests.litert", "ai_edge_litert.interpreter"],
    "onert": ["onert"],
    "micro": ["tflite_micro.python.tflite_micro.runtime", "ai_edge_litert.schema_py_generated"],
}


def _answer(answers, name, arguments):
    try:
        answer = None, globals()[name](*arguments)
    except Exception as error:
        answer = str(error) or type(error).__name__, None
    pickle.dump(answer, answers)
    answers.flush()


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print, and must not do so into the answers
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        if name == "gpu":  # its device is dear to open, and does not survive a fork
            _answer(answers, name, arguments)
            continue
        for module in _PRELOADED[name]:
            importlib.import_module(module)
        # A fork for each model, so that one which spoils the heap cannot harm the next.
        if (pid := os.fork()) == 0:
            _answer(answers, name, arguments)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            pickle.dump((f"the runtime crashed with status {status}", None), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
