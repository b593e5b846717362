"""Numbers as operands of integer kernels."""

from __future__ import annotations

import numpy as np

from circleopt.nodes import Const
from circleopt.types import DType, Quantization, Type


def int8_scalar(value: float) -> Const:
    """Exact for any number but 0, since it has a scale of its own."""
    type = Type(DType.INT8, (), Quantization(abs(value) / 127))
    return Const(np.int8(127 * np.sign(value)), type=type)
