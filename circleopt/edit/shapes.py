"""Setting the shapes of a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circleopt.edit.freezing import freeze
from circleopt.edit.guard import all_or_nothing, note_change
from circleopt.edit.ports import Directory, entry_graphs, unknown
from circleopt.edit.resizing import resize
from circleopt.errors import ShapeError, UsageError
from circleopt.graph import Graph
from circleopt.limits import MAX_RANK
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.types import Dim, Expr, Shape, Type, dim
from circleopt.types.tensor import shape_text

LARGEST_SIZE = (1 << 31) - 1


@all_or_nothing
def set_input_shapes(module: Module, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Give inputs these shapes: freeze their dynamic axes, and change the sizes of fixed ones.

    A size is a number, a name for a dynamic axis, or None or -1 for a dynamic axis without one.
    """
    inputs = Directory(module, "input", lambda graph: graph.inputs)
    wanted: dict[Graph, dict[Node, Shape]] = {}
    for name, sizes in shapes.items():
        if isinstance(sizes, str) or len(sizes) > MAX_RANK:
            raise UsageError(f"the shape of {name!r} must be a list of at most {MAX_RANK} sizes")
        shape = tuple(map(_size, sizes))
        for graph, (node, *_) in inputs.find(name):
            if node.type.rank not in (None, len(shape)):
                raise UsageError(
                    f"input {name!r} is {node.type}; {shape_text(shape)} is not its rank"
                )
            wanted.setdefault(graph, {})[node] = shape
    for graph, own in wanted.items():
        _set_shapes(module, graph, own, {})


@all_or_nothing
def set_dims(module: Module, sizes: Mapping[str, int]) -> None:
    """Freeze named axes of the inputs. Unless an axis has that name, "batch" is a leading `?`."""
    graphs = entry_graphs(module)
    inputs = [node for graph in graphs for node in graph.inputs]
    known = [name for n in inputs for size in n.type.shape or () for name in dim.symbols(size)]
    unnamed = [
        node for node in inputs if (node.type.shape or [1])[0] is None and "batch" not in known
    ]
    known += ["batch"] if unnamed else []
    values = {name: _size(size) for name, size in sizes.items()}
    for name in values:
        if not known:
            raise UsageError(f"no input has a named axis to be {name!r}; set the input's shape")
        if name not in known:
            raise unknown("axis of an input", name, dict.fromkeys(known))
    for graph in graphs:
        batched = [node for node in unnamed if node.graph is graph and "batch" in values]
        _set_shapes(module, graph, {n: _with_batch(n, values["batch"]) for n in batched}, values)


@all_or_nothing
def freeze_batch(module: Module, size: int = 1) -> None:
    """Freeze the first axis of each input in which it is dynamic."""
    for graph in entry_graphs(module):
        batched = [n for n in graph.inputs if n.type.shape and not isinstance(n.type.shape[0], int)]
        _set_shapes(module, graph, {node: _with_batch(node, _size(size)) for node in batched}, {})


def _with_batch(node: Node, batch: Dim) -> Shape:
    return (batch, *(node.type.shape or ())[1:])


def _size(size: int | str | None) -> Dim:
    (parsed,) = Type("f32", [size]).shape or ()
    if isinstance(parsed, int) and not (parsed == -1 or 1 <= parsed <= LARGEST_SIZE):
        raise UsageError(f"an axis cannot have size {parsed}: sizes are 1 to {LARGEST_SIZE}")
    return None if parsed == -1 else parsed


def _set_shapes(
    module: Module, graph: Graph, wanted: Mapping[Node, Shape], values: Mapping[str, Dim]
) -> None:
    """First fix what the model left open, which cannot change its meaning; then the rest."""
    values = {**values, **_implied_values(wanted)}
    frozen: dict[Node, Shape] = {}
    resized: dict[Node, Shape] = {}
    for node in graph.inputs:
        if node.type.shape is None and node not in wanted:
            continue
        declared = wanted[node] if node.type.shape is None else node.type.shape
        old = [dim.substitute(size, values) for size in declared]
        new = [
            was if size == same else size
            for size, same, was in zip(wanted.get(node, declared), declared, old, strict=True)
        ]
        for expression, was, size in zip(declared, old, new, strict=True):
            if isinstance(expression, Expr) and isinstance(was, int) and (was != size or was < 0):
                raise UsageError(f"{expression} in input {node.name!r} comes to {was}, not {size}")
        frozen[node] = tuple(a if isinstance(a, int) else b for a, b in zip(old, new, strict=True))
        if frozen[node] != tuple(new):
            resized[node] = tuple(new)
    try:
        if any(node.type.shape != shape for node, shape in frozen.items()):
            freeze(graph, frozen, values)
            note_change(module, graph)
        if resized:
            resize(graph, resized)
            freeze(graph, {}, {})
            note_change(module, graph, "the sizes of the inputs and outputs")
    except ShapeError as error:
        raise UsageError(f"the model cannot take these shapes: {error}") from None


def _implied_values(wanted: Mapping[Node, Shape]) -> dict[str, Dim]:
    """A named axis has one size, wherever it occurs."""
    values: dict[str, Dim] = {}
    for node, shape in wanted.items():
        for old, new in zip(node.type.shape or (), shape, strict=False):
            is_name = dim.symbols(old) == [str(old)]
            if is_name and new != old and values.setdefault(str(old), new) != new:
                raise UsageError(f"axis {old} cannot be both {values[str(old)]} and {new}")
    return values
