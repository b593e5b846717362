"""The forms that an operator can take, and which of them each mode uses."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from circleopt.errors import UsageError, suggestion
from circleopt.types import DType


class Precision(StrEnum):
    INT8 = "int8"
    INT16 = "int16x8"
    DYNAMIC_INT4 = "dynamic int4"
    """Weights in blocks of four bits; the kernel quantizes its float operand as it runs."""
    DYNAMIC_INT8 = "dynamic int8"
    STORED_INT8 = "int8 weights"
    """Weights behind a Dequantize, which runs once; the kernel is the float one."""
    STORED_FP16 = "fp16 weights"
    FLOAT = "float"

    @property
    def activations(self) -> DType:
        return {Precision.INT8: DType.INT8, Precision.INT16: DType.INT16}.get(self, DType.FLOAT32)

    def and_wider(self) -> list[Precision]:
        wider = list(Precision)[list(Precision).index(self) + 1 :]
        return [self, *(each for each in wider if each is not Precision.DYNAMIC_INT4)]


class Mode(NamedTuple):
    name: str
    precision: Precision
    tolerance: float
    """The error that `--verify` allows when there is no budget."""

    @property
    def needs_data(self) -> bool:
        return self.precision.activations.is_integer


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp16", Precision.STORED_FP16, 0.02),
        Mode("dynamic-int8", Precision.DYNAMIC_INT8, 0.2),
        Mode("weights-int4", Precision.DYNAMIC_INT4, 0.4),
        Mode("int8", Precision.INT8, 0.2),
        Mode("int16x8", Precision.INT16, 0.1),
    )
}


def find_mode(name: str) -> Mode:
    if not isinstance(name, str) or name not in MODES:
        hint = suggestion(str(name), MODES) or "."
        raise UsageError(f"there is no mode {name!r}{hint} There are: {', '.join(MODES)}")
    return MODES[name]
