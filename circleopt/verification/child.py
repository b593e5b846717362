"""A Python process that calls functions for us, so that a crash or a hang in one is an error."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from circleopt.errors import CircleOptError, printable

Result = TypeVar("Result")


class RunError(CircleOptError):
    """A runtime refused a model, crashed on it or ran out of time."""

    def __init__(self, message: str, *, timed_out: bool = False, crashed: bool = False) -> None:
        super().__init__(message)
        self.timed_out, self.crashed = timed_out, crashed


class Child:
    """Starts on first use, and again after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def call(
        self, function: Callable[..., Result], *arguments: Any, seconds: float = 120
    ) -> Result:
        """Call a module-level function there."""
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        self._log.truncate(self._log.seek(0))
        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            late = time.monotonic() >= deadline
            cause = (
                f"took over {round(seconds, 1):g} s" if late else f"crashed with status {status}"
            )
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            self._stop()
            message = ": ".join([f"the runtime {cause}", *last_line])
            raise RunError(printable(message), timed_out=late, crashed=not late) from None
        finally:
            timer.cancel()
        if failure:
            raise RunError(printable(" ".join(failure.split())))
        return result  # type: ignore[no-any-return]

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print, and must not do so into the answers
    requests = os.fdopen(0, "rb")
    answer: tuple[str | None, Any]
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = str(error) or type(error).__name__, None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
