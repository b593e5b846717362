"""Symbols, for the length of a run, for the sizes that may be others when the model runs.

Two unknown sizes may differ, so nothing can be concluded from them. Once each has a symbol,
inference can tell where it reappears, and a rewrite that holds for the symbol holds at any size.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from circleopt.graph import Graph
from circleopt.nodes import Output
from circleopt.passes.legalize.outputs import aliased_outputs, separate_outputs
from circleopt.shape_infer import infer_untyped
from circleopt.shape_infer.resizing import make_resizable
from circleopt.types import Dim, dim
from circleopt.types.limits import MAX_TENSOR_BYTES

_PREFIX = "?"  # no name of a user's can start so


@contextmanager
def resizable_axes(graph: Graph, inputs: bool) -> Iterator[None]:
    """See `make_resizable`. Afterwards the graph has the declared sizes again."""
    declared = {node: node.type for node in graph.nodes}
    aliased = set(aliased_outputs(graph))
    try:
        make_resizable(graph, inputs)
        yield
        # Saving would copy these with a Reshape to the declared sizes.
        if any(port.x.type.is_resizable for port in set(aliased_outputs(graph)) - aliased):
            separate_outputs(graph)
    finally:
        for node in graph.nodes:
            if node.type.static_shape is None:
                lost = node.type.shape is None and declared.get(node)
                graph.set_type(node, lost or node.type.as_declared())
        infer_untyped(graph)


@contextmanager
def unknown_axes_named(graph: Graph) -> Iterator[None]:
    stand_ins: dict[str, int] = {}
    for node in graph.inputs:
        stored = node.extras.get("stored_shape", {}).get("shape") or ()
        shape = list(node.type.shape or ())
        for axis, size in enumerate(shape):
            if size is None:
                name = f"{_PREFIX}{len(stand_ins)}"
                stand_ins[name] = stored[axis] if axis < len(stored) else 1
                shape[axis] = dim.symbol(name)
        if shape:
            graph.set_type(node, node.type.with_shape(shape))
    try:
        yield
    finally:
        if stand_ins:
            _forget(graph, stand_ins)


def _forget(graph: Graph, stand_ins: dict[str, int]) -> None:
    def public(size: Dim) -> Dim:
        return None if stand_ins.keys() & dim.symbols(size) else size

    for node in (*graph.outputs, *(n for n in graph.nodes if not isinstance(n, Output))):
        shape, source = node.type.shape, node.x if isinstance(node, Output) else node
        if shape and "stored_shape" not in node.extras and source.type.rank == len(shape):
            # Some runtimes trust the stand-in sizes that a file stores for dynamic axes.
            sizes = [dim.substitute(size, stand_ins) for size in source.type.shape or ()]
            signature = tuple(size if isinstance(size, int) else -1 for size in shape)
            stored = tuple(size if isinstance(size, int) and size > 0 else 1 for size in sizes)
            tells = any(size != 1 for size, free in zip(stored, signature, strict=True) if free < 0)
            if tells and node.type.with_shape(stored).byte_count() <= MAX_TENSOR_BYTES:
                stored_shape = {"shape": stored, "shape_signature": signature}
                graph.describe(node, extras={**node.extras, "stored_shape": stored_shape})
        graph.set_type(node, node.type.with_shape(shape and map(public, shape)))
