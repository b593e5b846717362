"""The checks that stand between every rewrite and the graph.

A rewrite only proposes nodes. They are typed, vetted and put in here, or dropped without a trace.
"""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.analysis.quantization import reinterprets
from circleopt.errors import InternalError
from circleopt.nodes import Const, Multiple, Node, Output, Reshape
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.shape_infer import typed
from circleopt.types import DType

_PATTERN_REACH = 64  # nodes; no pattern looks further above its root


def try_replace(
    old: Node, new: Node | Sequence[Node], context: Context, *, legalizing: bool = False
) -> bool:
    """Put `new` in the place of `old`, one node for each result, unless that is unsafe.

    The legalizer has judged its own nodes, and some of them the target rejects.
    """
    graph = old.graph
    assert graph is not None
    replacements = (
        (new.results if isinstance(new, Multiple) else (new,))
        if isinstance(new, Node)
        else tuple(new)
    )
    if len(replacements) != len(old.results):
        raise InternalError(
            f"{len(replacements)} results cannot stand for the {len(old.results)} of {old}"
        )
    if replacements == old.results:
        return False
    for result, replacement in zip(old.results, replacements, strict=True):
        _inherit_type(result, replacement)
    for result, replacement in zip(old.results, replacements, strict=True):
        if not typed(replacement).type.fits(result.type):
            raise InternalError(f"{replacement} cannot stand for {result}")
        if replacement.type.quantization != result.type.quantization:
            return False
        if isinstance(old, Reshape) and _would_be_copied(result, replacement):
            return False
    added = list(unattached(replacements))
    if context.inexact and context.rounding.feeds_rounding(old):
        return False
    if not (
        all(context.runs(n, graph) for n in added) if legalizing else context.permits(old, added)
    ):
        return False
    kept = {*replacements, *(operand for node in added for operand in node.operands)}
    if any(node and "is_variable" in node.extras for node in kept):
        return False  # it would be read at another time, when it may hold something else
    if _passes_over_reinterpretation(old, kept):
        return False
    context.rounding.forget_if_shared(old, replacements)
    graph.replace(old, *replacements)
    return True


def _inherit_type(result: Node, replacement: Node) -> None:
    if replacement.graph is None and result.type.dtype is not DType.NONE:
        own = replacement.type
        dtype = result.type.dtype if own.dtype is DType.NONE else own.dtype
        shape = (
            result.type.shape
            if own.shape is None and not isinstance(replacement, Const)
            else own.shape
        )
        vars(replacement)["type"] = result.type.with_dtype(
            dtype, result.type.quantization
        ).with_shape(shape)


def _would_be_copied(result: Node, replacement: Node) -> bool:
    """Whether saving would bring a Reshape back, to give an output a tensor of its own."""
    names = {user.name for user in result.users if isinstance(user, Output)} - {""}
    if not names or replacement.graph is None or isinstance(replacement, Const):
        return False
    taken = {user.name for user in replacement.users if isinstance(user, Output)} - {""}
    return bool(
        (taken | ({replacement.name} if replacement in replacement.graph.inputs else set())) - names
    )


def _passes_over_reinterpretation(old: Node, kept: set[Node | None]) -> bool:
    """Whether the pattern looked through a Movement that changes the scale, and so the values."""
    reached, seen = [old], {old}
    for node in reached:
        if reinterprets(node):
            return True
        for operand in node.operands:
            if (
                operand
                and operand not in kept
                and operand not in seen
                and len(seen) < _PATTERN_REACH
            ):
                seen.add(operand)
                reached.append(operand)
    return False
