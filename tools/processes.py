"""The wall time and peak memory of whole processes."""

import os
import statistics
import subprocess
import sys
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_METER = """
import os, sys, time
start = time.perf_counter()
silent = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=silent)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def measure(*command):
    """Raises CalledProcessError if the command fails."""
    # Installed programs have their bytecode cached.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    meter = [sys.executable, "-S", "-c", _METER, *map(str, command)]
    result = subprocess.run(meter, env=environment, capture_output=True, text=True, check=True)
    seconds, peak = map(float, result.stdout.split())
    return Cost(seconds, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def interleaved(commands, rounds):
    """The median cost of each command, run in turns so that all meet the same machine."""
    runs = [[measure(*command) for command in commands] for _ in range(rounds)]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True)
    ]
