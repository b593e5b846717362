"""The options of `circleopt IN OUT` that change a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from circleopt.module import Module


class Edits(NamedTuple):
    """What was asked for. Every name and shape is meant as it is in the model that was read."""

    input_shapes: Mapping[str, str]
    dims: Mapping[str, str]
    axis_names: Mapping[str, str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    names: Mapping[str, str]
    io_layout: str | None
    strip_io_quantization: bool
    # These four are circle2circle's.
    change_outputs: str | None
    dynamic_batch_to_single_batch: bool
    nchw_to_nhwc_input_shape: bool
    nchw_to_nhwc_output_shape: bool


def _pairs(_: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, _equals, value = text.rpartition("=")
        if not key:
            raise click.BadParameter(f"{text!r} is not of the form {option.metavar}")
        if pairs.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given both {pairs[key]!r} and {value!r}")
    return pairs


def _mapping(flag: str, name: str, metavar: str, help: str) -> Any:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=_pairs, help=help)


def _tensors(flag: str, name: str, help: str) -> Any:
    return click.option(flag, name, metavar="NAME", multiple=True, help=help)


_OPTIONS = (
    _mapping("--input-shape", "input_shapes", "NAME=1,3,224,224", "Set an input's shape."),
    _mapping("--dim", "dims", "AXIS=4", "Freeze a named axis."),
    _mapping("--rename-axis", "axis_names", "OLD=NEW", "Rename an axis, or an expression of axes."),
    _tensors("--input", "inputs", "Cut the model, making this tensor an input."),
    _tensors("--output", "outputs", "Cut the model, making this tensor an output."),
    _mapping("--rename", "names", "OLD=NEW", "Rename an input or output."),
    click.option(
        "--io-layout",
        type=click.Choice(["nhwc"], case_sensitive=False),
        help="Make inputs and outputs of rank 4 channel-last.",
    ),
    click.option(
        "--strip-io-quantization",
        is_flag=True,
        help="Drop Quantize and Dequantize at the inputs and outputs.",
    ),
    click.option("--change_outputs", metavar="NAME,NAME", hidden=True),
    click.option("--dynamic_batch_to_single_batch", is_flag=True, hidden=True),
    click.option("--nchw_to_nhwc_input_shape", is_flag=True, hidden=True),
    click.option("--nchw_to_nhwc_output_shape", is_flag=True, hidden=True),
)


def edit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which gets them as one argument, `edits`."""

    @wraps(command)
    def with_edits(**arguments: Any) -> Any:
        edits = Edits(**{field: arguments.pop(field) for field in Edits._fields})
        return command(**arguments, edits=edits)

    for option in reversed(_OPTIONS):
        with_edits = option(with_edits)
    return with_edits


def apply_edits(module: Module, edits: Edits) -> list[str]:
    """Edit `module`. Returns lines to show: the types that its caller now has to use."""
    if not any(edits):
        return []
    from circleopt import edit
    from circleopt.errors import printable

    outputs = [*edits.outputs, *filter(None, (edits.change_outputs or "").split(","))]
    if edits.inputs or outputs:
        edit.cut(module, inputs=edits.inputs, outputs=outputs)
    if edits.dims:
        edit.set_dims(module, {axis: _number(size) for axis, size in edits.dims.items()})
    if edits.input_shapes:
        shapes = {name: _sizes(text) for name, text in edits.input_shapes.items()}
        edit.set_input_shapes(module, shapes)
    if edits.dynamic_batch_to_single_batch:
        edit.freeze_batch(module)
    if edits.axis_names:
        edit.rename_axis(module, {k.strip(): v.strip() for k, v in edits.axis_names.items()})
    stripped = edit.strip_io_quantization(module) if edits.strip_io_quantization else {}
    sides = {
        "inputs": bool(edits.io_layout) or edits.nchw_to_nhwc_input_shape,
        "outputs": bool(edits.io_layout) or edits.nchw_to_nhwc_output_shape,
    }
    if any(sides.values()):
        edit.set_io_layout(module, "nhwc", **sides)
    changed = [
        ("input" if port in graph.inputs else "output", port)
        for graph in module.graphs
        for port in graph.inputs + graph.outputs
        if port.name in stripped and port.type.dtype is stripped[port.name].dtype
    ]
    if edits.names:
        edit.rename(module, edits.names)
    return [f"{side} {printable(port.name)} is now {port.type}" for side, port in changed]


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a whole number", param_hint="'--dim'") from None


def _sizes(text: str) -> list[str]:
    """The sizes in `1,3,224,224`, also as `inspect` prints them; a scalar has none."""
    listed = text.strip().removeprefix("[").removesuffix("]")
    return listed.split(",") if listed else []
