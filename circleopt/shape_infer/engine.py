"""Applying the rules to nodes."""

from __future__ import annotations

from typing import TypeVar

from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.nodes import Calling, Multiple, Node, Out
from circleopt.nodes.base import unattached
from circleopt.shape_infer.contents import content_of
from circleopt.shape_infer.rules import shape_rule
from circleopt.types import Dim, DType, Type, dim
from circleopt.types.limits import MAX_RANK

AnyNode = TypeVar("AnyNode", bound=Node)


def inferred_types(node: Node) -> tuple[Type, ...] | None:
    """What the rule makes of each of a node's results; None where there is no rule."""
    rule = shape_rule.find(type(node))
    if rule is None:
        return None
    found = rule(node)
    types = (found,) if isinstance(found, Type) else tuple(found)
    if len(types) != len(node.results):
        raise ShapeError(f"it has {len(node.results)} outputs, and gives {len(types)}")
    for result in types:
        if result.shape is not None and len(result.shape) > MAX_RANK:
            raise ShapeError(f"rank {len(result.shape)} is past the limit of {MAX_RANK}")
        if any(isinstance(size, int) and not 0 <= size < 1 << 63 for size in result.shape or ()):
            raise ShapeError(f"it would give {result}, and no axis can have such a size")
    return types


def settle(declared: Type, inferred: Type) -> Type:
    """The inferred shape, filled in from the declared; the declared dtype and quantization.

    Runtimes recompute shapes, so where the two disagree it is the declaration that is stale.
    """
    if declared.dtype is DType.NONE:
        return inferred
    if inferred.shape is None or inferred.shape == declared.shape:
        return declared
    if declared.shape is None or len(declared.shape) != len(inferred.shape):
        return declared.with_shape(inferred.shape)
    pairs = zip(declared.shape, inferred.shape, strict=True)
    return declared.with_shape([old if _tells_less(new, old) else new for old, new in pairs])


def _tells_less(inferred: Dim, known: Dim) -> bool:
    """A later operator may have shown that a resizable size can only be this number."""
    return inferred is None or (isinstance(known, int) and dim.declared(inferred) == known)


def infer(node: Node) -> bool:
    """Bring the type of a node in a graph up to date; returns whether that changed it."""
    graph = node.graph
    assert graph is not None
    try:
        types = inferred_types(node)
    except ShapeError as error:
        raise ShapeError.of(graph.problem(node, str(error))) from None
    changed = False
    for result, inferred in zip(node.results, types or (), strict=False):
        if isinstance(node, Calling) and result.type.is_resizable:
            continue  # what the callee declares is a stand-in
        settled = settle(result.type, inferred)
        changed |= graph.set_type(result, settled, content_of(result, settled))
    return changed


def infer_untyped(graph: Graph) -> None:
    """Type the nodes that were built without a type or shape, and leave the others as declared."""
    if any(map(_awaits_type, graph.nodes)):
        for node in graph.ordered():
            if _awaits_type(node):
                infer(node.op if isinstance(node, Out) else node)


def _awaits_type(node: Node) -> bool:
    if node.type.shape is not None or isinstance(node, Multiple):
        return False
    op = node.op if isinstance(node, Out) else node
    return bool(op.code) and (node.type.dtype is DType.NONE or "version" not in op.extras)


def typed(root: AnyNode) -> AnyNode:
    """`root`, with it and all it needs typed, for nodes that no graph holds yet."""
    for node in unattached([root]):
        for result, inferred in zip(node.results, inferred_types(node) or (), strict=False):
            # A copy's old dtype is only a hint: its operands may have changed theirs.
            stale = inferred.dtype not in (result.type.dtype, DType.NONE)
            settled = inferred if stale else settle(result.type, inferred)
            vars(result).update(type=settled, content=content_of(result, settled))
    return root
