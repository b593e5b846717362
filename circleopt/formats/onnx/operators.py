"""Importing this fills the table of lowerings."""

from circleopt.formats.onnx.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    boxes,
    control,
    convolutions,
    indexing,
    movement,
    norms,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    sources,
    spectra,
)
