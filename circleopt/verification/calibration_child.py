"""What the child process does for calibration: it keeps one model loaded between calls."""

from __future__ import annotations

from functools import lru_cache

from circleopt.types.dtype import Array
from circleopt.verification import engines
from circleopt.verification.engines import Call, Invoker


def invoke(path: str, xnnpack: bool, call: Call) -> list[Array]:
    return _loaded(path, xnnpack)(call)


@lru_cache(maxsize=1)
def _loaded(path: str, xnnpack: bool) -> Invoker:
    return (engines.XNNPACK if xnnpack else engines.BUILTIN).load(path)
