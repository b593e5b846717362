"""Running a model file on the real runtimes, in child processes that outlive many models.

A model is a file's path or its bytes. Inputs and outputs are arrays, in the main graph's order.
A runtime that refuses a model, crashes on it or hangs raises Refused.

The GPU accelerator needs a Vulkan driver, named by VK_DRIVER_FILES. A software one will do: see
docs/targets.md.
"""

import atexit
import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

HAS_ONERT = find_spec("onert") is not None
HAS_MICRO = find_spec("tflite_micro") is not None
HAS_GPU = bool(os.environ.get("VK_DRIVER_FILES"))

needs_onert = pytest.mark.skipif(not HAS_ONERT, reason="needs onert")
needs_micro = pytest.mark.skipif(not HAS_MICRO, reason="needs tflite-micro")
needs_vela = pytest.mark.skipif(not find_spec("ethosu"), reason="needs ethos-u-vela")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a Vulkan driver in VK_DRIVER_FILES")


class Refused(Exception):
    """`log` is all that the runtime printed."""

    def __init__(self, message, log):
        super().__init__(f"{message}\n{log[-2000:]}")
        self.log = log


class MicroRun(NamedTuple):
    outputs: list
    arena: int
    """The bytes that the recording allocator reports: `head` and the persistent tail."""
    head: int
    """The part that holds activations and scratch buffers."""


class GpuRun(NamedTuple):
    outputs: list
    whole: bool
    """Whether the accelerator took every operator."""
    log: str


def on_litert(model, inputs, xnnpack=False):
    return _cpu.call("litert", model, inputs, xnnpack)[0]


def on_onert(model, inputs):
    """Inputs of another shape than the file's resize it."""
    return _cpu.call("onert", model, inputs, 0)[0][0]


def seconds_on_onert(model, inputs, repeats=5):
    """The time of the quickest run. onert uses every core, so the machine must be idle."""
    return _cpu.call("onert", model, inputs, repeats)[0][1]


def on_micro(model, inputs, arena_bytes=256 << 20):
    outputs, log = _cpu.call("micro", model, inputs, arena_bytes)
    found = (re.search(rf"Arena allocation {part} (\d+)", log) for part in ("total", "head"))
    return MicroRun(outputs, *(int(each[1]) for each in found))


def on_gpu(model, inputs, half=False, fallback=True):
    """Computes in float32 unless `half`; without `fallback`, nothing may be left to the CPU."""
    (outputs, whole), log = _gpu.call("gpu", model, inputs, half, fallback, seconds=900)
    return GpuRun(outputs, whole, log)


def agrees(actual, expected, tolerance=1e-4, quantized=False):
    """Whether errors are within `tolerance` of the largest value. Shapes are not compared.

    Runtimes round quantized arithmetic differently, so there only nonsense is caught.
    """

    def close(got, want):
        got, want = (np.nan_to_num(x.astype(np.float64).ravel()) for x in (got, want))
        if got.size != want.size or not want.size:
            return got.size == want.size
        error, largest = np.abs(got - want), np.abs(want).max()
        if quantized:
            return error.mean() <= 0.05 * largest + 1
        return error.max() <= tolerance * largest

    with np.errstate(all="ignore"):
        return len(actual) == len(expected) and all(map(close, actual, expected))


class _Child:
    """Starts on first use, and again after a crash."""

    def __init__(self):
        self.process = None
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        atexit.register(self.stop)

    def call(self, adapter, model, *arguments, seconds=300):
        """What the adapter returns, and what the runtime printed."""
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        process = self.process = self.process or self.start()
        self.log.truncate(self.log.seek(0))
        timer = threading.Timer(seconds, self.kill)
        timer.start()
        try:
            pickle.dump((adapter, (content, *arguments)), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            failure = f"the runtime crashed or hung, and ended with status {process.returncode}"
        finally:
            timer.cancel()
        self.log.seek(0)
        log = self.log.read().decode(errors="replace")
        if failure:
            raise Refused(failure, log)
        return result, log

    def start(self):
        return subprocess.Popen(
            [sys.executable, "-m", "tests.adapters"],
            cwd=Path(__file__).resolve().parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            process_group=0,  # so that its forks end with it
        )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self):
        if self.process:
            self.kill()
            self.process.communicate()
            self.process = None


_cpu, _gpu = _Child(), _Child()
