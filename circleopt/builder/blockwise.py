"""int4 weights with a scale for each block of a row, as LiteRT stores them."""

from __future__ import annotations

import numpy as np

from circleopt.nodes import Encoded
from circleopt.types import Blob, DType, Quantization, StoredTensor, Type
from circleopt.types.dtype import Array

BLOCK_MULTIPLE = 32
"""XNNPACK leaves other block sizes to a slow reference kernel."""


def blockwise_int4(values: Array, scales: Array) -> Encoded:
    """`values` is [rows, depth] from -8 to 7, and `scales` [rows, blocks], stored as float16.

    XNNPACK fails to load a scale that is not positive, so one that rounds to 0 is raised.
    """
    halves = np.maximum(scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal)
    stored = StoredTensor("", Type(DType.FLOAT16, scales.shape), Blob(halves.tobytes()), {})
    details = {
        "table": "BlockwiseQuantization",
        "scales": stored,
        "zero_points": None,
        "block_size": values.shape[1] // scales.shape[1],
    }
    type = Type(DType.INT4, values.shape, Quantization((), (), 0, details))
    return Encoded(data=Blob(DType.INT4.pack(values)), type=type)
