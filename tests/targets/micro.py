"""Running a model on tflite-micro, and judging its answers."""

import os
import re
import tempfile

import numpy as np


def run_on_micro(content, inputs, output_count, arena_bytes=256 << 20):
    """Call this in the child process."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(content, arena_size=arena_bytes)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(output_count)]


def arena_on_micro(content, arena_bytes=256 << 20):
    """The total that the package reports. Call this in the child process."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(content, arena_size=arena_bytes)
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(stderr, 2)
        os.close(stderr)
        log.seek(0)
        return int(re.search(rb"Arena allocation total (\d+)", log.read())[1])


def agrees(module, actual, expected):
    """Micro rounds quantized arithmetic unlike LiteRT, so there only nonsense is caught."""
    quantized = any(node.type.quantization for node in module.main.nodes)

    def close(got, want):
        got, want = (np.nan_to_num(x.astype(np.float64).ravel()) for x in (got, want))
        if got.size != want.size or not want.size:
            return got.size == want.size
        error, largest = np.abs(got - want), np.abs(want).max()
        return error.mean() <= 0.05 * largest + 1 if quantized else error.max() <= 1e-4 * largest

    return all(map(close, actual, expected))
