"""The options of `circleopt IN OUT` that change a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from circleopt.module import Module

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Edits(NamedTuple):
    """What was asked for. Every name and shape is meant as it is in the model that was read."""

    input_shapes: Mapping[str, Sequence[int | str | None]]
    dims: Mapping[str, int]
    axis_names: Mapping[str, str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    names: Mapping[str, str]
    io_layout: str | None
    strip_io_quantization: bool
    change_outputs: str | None  # circle2circle's way to write --output


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a whole number") from None


def _sizes(text: str) -> list[int | str | None]:
    """The sizes in `1,3,224,224`, also as `inspect` prints them; a scalar has none."""
    listed = text.strip().removeprefix("[").removesuffix("]")
    words = [word.strip() for word in listed.split(",")] if listed else []
    return [None if w in ("?", "-1") else _number(w) if w.isdigit() else w for w in words]


def _mapping(
    flag: str, name: str, metavar: str, help: str, read: Callable[[str], Any] = str
) -> _Decorator:
    def pairs(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
        found: dict[str, str] = {}
        for key, equals, value in (text.rpartition("=") for text in texts):
            if not key:
                raise click.BadParameter(f"{equals + value!r} is not of the form {metavar}")
            if found.setdefault(key, value) != value:
                raise click.BadParameter(f"{key!r} is given both {found[key]!r} and {value!r}")
        return {key: read(value) for key, value in found.items()}

    return click.option(flag, name, metavar=metavar, multiple=True, callback=pairs, help=help)


def _tensors(flag: str, name: str, help: str) -> Any:
    return click.option(flag, name, metavar="NAME", multiple=True, help=help)


def dim_option(help: str) -> _Decorator:
    return _mapping("--dim", "dims", "AXIS=4", help, _number)


_OPTIONS = (
    _mapping("--input-shape", "input_shapes", "NAME=1,3,224,224", "Set an input's shape.", _sizes),
    dim_option("Freeze a named axis."),
    _mapping(
        "--rename-axis",
        "axis_names",
        "OLD=NEW",
        "Rename an axis, or an expression of axes.",
        str.strip,
    ),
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


def load_for(edits: Edits, source: str, drop_unknown_fields: bool) -> tuple[Module, Edits]:
    """A model, and the edits that are still to be made: ONNX needs its sizes while it is read."""
    from circleopt import files

    if not ((edits.dims or edits.input_shapes) and files.is_onnx(source)):
        return files.load(source, drop_unknown_fields=drop_unknown_fields), edits
    shapes = edits.input_shapes.items()
    early = {name: shape for name, shape in shapes if name not in edits.inputs}
    late = {name: shape for name, shape in shapes if name in edits.inputs}
    module = files.load(source, dims=edits.dims, input_shapes=early)
    return module, edits._replace(dims={}, input_shapes=late)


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
        edit.set_dims(module, edits.dims)
    if edits.input_shapes:
        edit.set_input_shapes(module, edits.input_shapes)
    if edits.axis_names:
        edit.rename_axis(module, edits.axis_names)
    stripped = edit.strip_io_quantization(module) if edits.strip_io_quantization else {}
    if edits.io_layout:
        edit.set_io_layout(module, "nhwc")
    changed = [
        ("input" if port in graph.inputs else "output", port)
        for graph in module.graphs
        for port in graph.inputs + graph.outputs
        if port.name in stripped and port.type.dtype is stripped[port.name].dtype
    ]
    if edits.names:
        edit.rename(module, edits.names)
    return [f"{side} {printable(port.name)} is now {port.type}" for side, port in changed]
