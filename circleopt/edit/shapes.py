"""Setting the shapes of a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circleopt.edit.freezing import freeze
from circleopt.edit.guard import all_or_nothing, note_change
from circleopt.edit.ports import NameIndex, stand_ins, unknown
from circleopt.edit.resizing import resize
from circleopt.errors import ShapeError, UsageError
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.types import Dim, Expr, Shape, Type, dim
from circleopt.types.limits import MAX_RANK
from circleopt.types.tensor import shape_text

LARGEST_SIZE = (1 << 31) - 1


@all_or_nothing
def set_input_shapes(module: Module, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Give inputs these shapes: freeze their dynamic axes, and change the sizes of fixed ones.

    A size is a number, a name for a dynamic axis, or None or -1 for a dynamic axis without one.
    """
    inputs = NameIndex(module, "input", lambda graph: graph.inputs)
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
    graphs = module.entry_graphs()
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
    for graph in module.entry_graphs():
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
    """Freeze the dynamic axes first, which keeps the model's meaning; then resize static ones."""
    module.fixed_sizes = True
    values = {**values, **_implied_values(wanted)}
    ports: list[Node] = [
        node for node in graph.inputs if node in wanted or node.type.shape is not None
    ]
    new = {node: _resolved(node, wanted.get(node), values) for node in ports}
    if all(node.type.shape == shape for node, shape in new.items()):
        return
    frozen = {node: _filled(node.type.shape or shape, shape) for node, shape in new.items()}
    try:
        if not _takes(graph, frozen, values):
            # Some converters declare a dynamic batch, but their constants fit only the stored size.
            stored = {
                n: (*stand_ins(n)[:1], *s[1:]) if n.type.shape else s for n, s in frozen.items()
            }
            if _takes(graph, stored, {}):
                frozen, values = stored, {}
        freeze(graph, frozen, values)
        if resized := {node: shape for node, shape in new.items() if shape != frozen[node]}:
            resize(graph, resized)
            freeze(graph, {}, {})
    except ShapeError as error:
        raise UsageError(f"the model cannot take these shapes: {error}") from None
    note_change(module, graph, "the sizes of the inputs and outputs" if resized else None)


def _resolved(node: Node, wanted: Shape | None, values: Mapping[str, Dim]) -> Shape:
    """An input's new shape, given the one asked for, if any, and the sizes of named axes."""
    if (declared := node.type.shape) is None:
        return wanted or ()
    shape = []
    for old, asked in zip(declared, wanted or declared, strict=True):
        implied = dim.substitute(old, values)
        shape.append(implied if asked == old else asked)
        if isinstance(old, Expr) and isinstance(implied, int) and not 0 <= implied == shape[-1]:
            raise UsageError(f"{old} in input {node.name!r} comes to {implied}, not {asked}")
    return tuple(shape)


def _filled(declared: Shape, sizes: Sequence[Dim]) -> Shape:
    return tuple(a if isinstance(a, int) else b for a, b in zip(declared, sizes, strict=True))


def _takes(graph: Graph, shapes: Mapping[Node, Shape], values: Mapping[str, Dim]) -> bool:
    if all(node.type.shape == shape for node, shape in shapes.items()):
        return True
    twin = graph.copy()
    pairs = zip(graph.inputs, twin.inputs, strict=True)
    try:
        freeze(twin, {new: shapes[old] for old, new in pairs if old in shapes}, values)
    except ShapeError:
        return False
    return True


def _implied_values(wanted: Mapping[Node, Shape]) -> dict[str, Dim]:
    """A named axis has one size, wherever it occurs."""
    values: dict[str, Dim] = {}
    for node, shape in wanted.items():
        for old, new in zip(node.type.shape or (), shape, strict=False):
            is_name = dim.symbols(old) == [str(old)]
            if is_name and new != old and values.setdefault(str(old), new) != new:
                raise UsageError(f"axis {old} cannot be both {values[str(old)]} and {new}")
    return values
