"""Several fixed-shape forms of a model as the signatures of one file, sharing their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circleopt.edit.freezing import freeze
from circleopt.edit.guard import all_or_nothing, note_change
from circleopt.edit.ports import unknown
from circleopt.edit.shapes import LARGEST_SIZE
from circleopt.errors import ShapeError, UsageError
from circleopt.graph import Graph
from circleopt.module import Module, Signature
from circleopt.nodes import Node
from circleopt.types import Shape, dim

Forms = Mapping[str, Mapping[str, int]]
"""For each signature, the sizes of named axes."""


def parse_signatures(texts: Sequence[str]) -> Forms:
    """Each is NAME:AXIS=SIZE,... as the command line has it."""
    if len(forms := dict(map(_parsed, texts))) < len(texts):
        raise UsageError("two signatures have the same name")
    return forms


def _parsed(text: str) -> tuple[str, dict[str, int]]:
    name, colon, rest = text.partition(":")
    pairs = [[word.strip() for word in item.rpartition("=")[::2]] for item in rest.split(",")]
    if not (name.strip() and colon and all(axis and size.isdecimal() for axis, size in pairs)):
        raise UsageError(f"the signature {text!r} is not of the form NAME:AXIS=SIZE,...")
    if len(sizes := {axis: int(size) for axis, size in pairs}) < len(pairs):
        raise UsageError(f"the signature {text!r} gives an axis twice")
    return name.strip(), sizes


def check_signatures(module: Module, forms: Forms) -> None:
    if len(module.entry_graphs()) > 1 or len(module.signatures) > 1:
        raise UsageError("the model has several signatures already")
    if not forms:
        raise UsageError("give at least one signature")
    axes = _axes(module.main)
    for name, sizes in forms.items():
        if not name or not isinstance(name, str):
            raise UsageError(f"{name!r} cannot be the name of a signature")
        for axis, size in sizes.items():
            if axis not in axes:
                raise unknown("axis of an input", axis, axes)
            if not isinstance(size, int) or not 0 <= size <= LARGEST_SIZE:
                raise UsageError(f"signature {name!r}: axis {axis} cannot have size {size!r}")


@all_or_nothing
def set_signatures(module: Module, forms: Forms) -> None:
    """Replace the model's graph by a copy for each signature, with named axes frozen.

    "batch" is a leading `?` unless an axis has that name. A size may be 0, as that of an empty
    cache. Axes that a signature leaves out stay dynamic.
    """
    check_signatures(module, forms)
    original = module.main
    inputs, outputs = {x.name: x for x in original.inputs}, {x.name: x for x in original.outputs}
    if module.signatures:
        _, _, inputs, outputs = module.signatures[0]
    graphs = [original, *(original.copy() for _ in list(forms)[1:])]
    module.signatures = []
    for graph, (name, sizes) in zip(graphs, forms.items(), strict=True):
        graph.name = name
        module.signatures.append(
            Signature(
                name,
                graph,
                {key: graph.inputs[original.inputs.index(x)] for key, x in inputs.items()},
                {key: graph.outputs[original.outputs.index(x)] for key, x in outputs.items()},
            )
        )
        module.gather_graphs()
        try:
            freeze(graph, _batches(graph, sizes), sizes)
        except ShapeError as error:
            raise UsageError(
                f"signature {name!r}: the model cannot take these sizes: {error}"
            ) from None
    module.gather_graphs()
    module.keep_only(graphs)
    module.fixed_sizes = True
    note_change(module, original, "the signatures")


def _axes(graph: Graph) -> dict[str, None]:
    shapes = [x.type.shape or () for x in graph.inputs]
    names = [name for shape in shapes for size in shape for name in dim.symbols(size)]
    return dict.fromkeys(names + ["batch" for shape in shapes if shape[:1] == (None,)])


def _batches(graph: Graph, sizes: Mapping[str, int]) -> dict[Node, Shape | None]:
    shapes = {x: x.type.shape or () for x in graph.inputs}
    if "batch" not in sizes or any(
        "batch" in dim.symbols(s) for each in shapes.values() for s in each
    ):
        return {}
    return {
        x: (sizes["batch"], *(dim.substitute(size, sizes) for size in shape[1:]))
        for x, shape in shapes.items()
        if shape[:1] == (None,)
    }
