"""The arena that tflite-micro takes."""

import os
import re
import tempfile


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
