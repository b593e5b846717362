"""The lowerings, a file for each family of operators."""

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
