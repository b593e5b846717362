"""Changing what a model takes and gives. An edit that fails leaves the module as it was."""

from circleopt.edit.axis_names import rename_axis
from circleopt.edit.boundary import rename, set_io_layout, strip_io_quantization
from circleopt.edit.cutting import cut
from circleopt.edit.shapes import freeze_batch, set_dims, set_input_shapes

__all__ = [
    "cut",
    "freeze_batch",
    "rename",
    "rename_axis",
    "set_dims",
    "set_input_shapes",
    "set_io_layout",
    "strip_io_quantization",
]
