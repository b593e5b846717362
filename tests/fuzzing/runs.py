"""One model file on one real runtime."""

import re
import subprocess
import sys
from functools import cached_property
from typing import NamedTuple

from tests import runtimes
from tests.runtimes import Refused
from tests.support import ROOT, to_bytes

BUILTIN, XNNPACK, MICRO, ONERT, GPU = "LiteRT", "XNNPACK", "tflite-micro", "onert", "the GPU"
ON_CPU = (BUILTIN, XNNPACK, *[MICRO] * runtimes.HAS_MICRO, *[ONERT] * runtimes.HAS_ONERT)

_ARENA = 64 << 20


class Run(NamedTuple):
    outputs: list | None = None
    refusal: str = ""
    arena: int = 0
    whole: bool = True
    """Whether an accelerator took every operator."""


class _Worker(runtimes._Child):
    def start(self):
        command = [sys.executable, "-m", "tests.fuzzing.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        return subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes)


_worker = _Worker()


class Runnable:
    """A module, and its runs so far. Unless `isolated`, a run shares its process with others."""

    def __init__(self, module, content=None, isolated=False):
        self.module, self.content, self.isolated = module, content or to_bytes(module), isolated
        self.runs = {}

    @cached_property
    def tflite(self):
        return self.content if self.module.format == "tflite" else to_bytes(self.module, "tflite")

    def run(self, runtime, feed):
        if (key := (runtime, feed.name)) not in self.runs:
            try:
                self.runs[key] = self._run(runtime, feed.inputs)
            except Refused as error:
                self.runs[key] = Run(refusal=" ".join(str(error).split())[:300])
        return self.runs[key]

    def _run(self, runtime, inputs):
        call = (runtimes._cpu if self.isolated else _worker).call
        if runtime == GPU:
            outputs, whole, _ = runtimes.on_gpu(self.tflite, inputs)
            return Run(outputs, whole=whole)
        if runtime == MICRO:
            outputs, log = call("micro", self.content, inputs, _ARENA)
            return Run(outputs, arena=int(re.search(r"Arena allocation total (\d+)", log)[1]))
        if runtime == ONERT:
            return Run(call("onert", self.content, inputs, 0)[0][0])
        return Run(call("litert", self.tflite, inputs, runtime == XNNPACK)[0])
