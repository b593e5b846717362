"""Fixing sizes that a model left open, and carrying them to its outputs and callees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from circleopt import nodes as op
from circleopt.edit.ports import shape_extras, stand_ins
from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.nodes import Input, Node
from circleopt.passes.registry import find_pass
from circleopt.passes.symbolic_axes import unknown_axes_named
from circleopt.rewriting.runner import PhaseRunner
from circleopt.shape_infer import infer
from circleopt.shape_infer.arrays import suits
from circleopt.shape_infer.engine import settle
from circleopt.types import Dim, DType, Shape, Type, dim
from circleopt.types.limits import MAX_TENSOR_BYTES

_Specialized = dict[tuple[Graph, tuple[Type, ...]], Graph]


def freeze(
    graph: Graph,
    shapes: Mapping[Node, Shape | None],
    values: Mapping[str, Dim],
    specialized: _Specialized | None = None,
) -> None:
    """Give inputs `shapes` that their types allow, and named axes `values`."""
    specialized = {} if specialized is None else specialized
    for node in graph.nodes:
        if node.type.static_shape is None and not isinstance(node, op.Multiple):
            shape = node.type.shape and tuple(dim.substitute(s, values) for s in node.type.shape)
            type = node.type.with_shape(shapes.get(node, shape))
            numbers = stand_ins(node) if isinstance(node, Input) else None
            graph.describe(node, extras=shape_extras(node, type, numbers))
            graph.set_type(node, type)
    with unknown_axes_named(graph):
        for node in graph.ordered():
            if isinstance(node, op.If | op.While | op.StablehloComposite):
                infer(with_callees(node, _specialized_callees(node, specialized)))
            elif node.code:
                infer(node)
        if any(map(_has_unknown_size, graph.nodes)):
            # Inference follows integer arithmetic on sizes; anything else has to be computed.
            passes = ("infer_shapes", "fold_shape", "fold_constants")
            PhaseRunner(graph).run(map(find_pass, passes))
        for output in graph.outputs:
            if output.type.dtype is not DType.NONE:
                graph.set_type(output, settle(output.type, output.x.type))
    for node in graph.nodes:
        if isinstance(node, op.TransposeConv | op.Conv3DTranspose):
            batches = {(x.type.shape or [None])[0] for x in (node.x, node)}
            if sum(isinstance(size, int) for size in batches) > 1:
                raise ShapeError.of(graph.problem(node, "it is made for another batch size"))
        too_long = any(isinstance(size, int) and size >> 31 for size in node.type.shape or ())
        if too_long or node.type.byte_count() > MAX_TENSOR_BYTES:
            raise ShapeError.of(graph.problem(node, f"{node.type} is more than a file can hold"))


def _has_unknown_size(node: Node) -> bool:
    computed = bool(node.operands) and not isinstance(node, op.Multiple | op.Output)
    return computed and (node.type.shape is None or None in node.type.shape)


def with_callees(call: Node, callees: Sequence[Graph]) -> Node:
    """Replace `call` by a call of these graphs."""
    graph = call.graph
    assert graph is not None
    new = call.with_fields(**dict(zip(call.subgraph_options, callees, strict=True)))
    if new is not call:
        for old, result in zip(call.results, new.results, strict=True):
            vars(result)["type"] = old.type
        if new.results:
            graph.replace(call, *new.results)
        else:
            graph.add(new, position=call.position)
            graph.erase(call)
    return new


def _specialized_callees(
    call: op.If | op.While | op.StablehloComposite, specialized: _Specialized
) -> list[Graph]:
    passed = [x.type for x in call.inputs]
    if isinstance(call, op.While):
        # Fix only the sizes that the loop's body returns unchanged.
        while True:
            body = _specialized(call.body_subgraph, passed, specialized)
            lasting = list(map(Type.common, passed, body.type.outputs))
            if lasting == passed:
                break
            passed = lasting
    return [_specialized(callee, passed, specialized) for callee in call.subgraphs]


def _specialized(callee: Graph, passed: Sequence[Type], specialized: _Specialized) -> Graph:
    """A copy of `callee` with the static sizes of its arguments, or else `callee` itself."""
    if callee.protected or len(passed) != len(callee.inputs) or not suits(callee, passed):
        return callee
    types = tuple(
        settle(declared, t.without_names())
        for declared, t in zip(callee.type.inputs, passed, strict=True)
    )
    if types != callee.type.inputs and (callee, types) not in specialized:
        specialized[callee, types] = callee
        twin = callee.copy()
        with suppress(ShapeError):  # a branch that these sizes never take
            pairs = zip(twin.inputs, types, strict=True)
            freeze(twin, {node: type.shape for node, type in pairs}, {}, specialized)
            specialized[callee, types] = twin
    return specialized.get((callee, types), callee)
