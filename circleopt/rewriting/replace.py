"""The checks that stand between every rewrite and the graph.

A rewrite only proposes nodes. They are typed, vetted and put in here, or dropped without a trace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from circleopt.analysis.quantization import reinterprets
from circleopt.errors import InternalError
from circleopt.nodes import Const, Multiple, Node, Output, Reshape
from circleopt.nodes.base import unattached
from circleopt.shape_infer import typed
from circleopt.targets.kernels import runs
from circleopt.types import DType

Restriction: TypeAlias = Callable[[Node, Node], bool]
"""Given the node to be replaced and one new operator, whether that operator may be made."""

_restriction: ContextVar[Restriction | None] = ContextVar("restriction", default=None)
_PATTERN_REACH = 64  # nodes; no pattern looks further above its root


@contextmanager
def restricted(restriction: Restriction) -> Iterator[None]:
    """Within this block, decline every rewrite that makes an operator which is turned down."""
    token = _restriction.set(restriction)
    try:
        yield
    finally:
        _restriction.reset(token)


def permitted(old: Node, new: Node) -> bool:
    """Whether the restriction in force, if any, lets `new` be made for `old`."""
    restriction = _restriction.get()
    return restriction is None or not new.code or restriction(old, new)


def try_replace(old: Node, new: Node | Sequence[Node]) -> bool:
    """Put `new` in the place of `old`, one node for each result, unless that is unsafe."""
    graph = old.graph
    assert graph is not None
    heirs = (
        (new.results if isinstance(new, Multiple) else (new,))
        if isinstance(new, Node)
        else tuple(new)
    )
    if len(heirs) != len(old.results):
        raise InternalError(
            f"{len(heirs)} results cannot stand for the {len(old.results)} of {old}"
        )
    if heirs == old.results:
        return False
    for result, heir in zip(old.results, heirs, strict=True):
        _inherit_type(result, heir)
    for result, heir in zip(old.results, heirs, strict=True):
        if not typed(heir).type.fits(result.type):
            raise InternalError(f"{heir} cannot stand for {result}")
        if heir.type.quantization != result.type.quantization:
            return False
        if isinstance(old, Reshape) and _would_be_copied(result, heir):
            return False
    added = list(unattached(heirs))
    if not all(runs(node, graph) and permitted(old, node) for node in added):
        return False
    kept = {*heirs, *(operand for node in added for operand in node.operands)}
    if any(node and "is_variable" in node.extras for node in kept):
        return False  # it would be read at another time, when it may hold something else
    if _passes_over_reinterpretation(old, kept):
        return False
    graph.replace(old, *heirs)
    return True


def _inherit_type(result: Node, heir: Node) -> None:
    if heir.graph is None and result.type.dtype is not DType.NONE:
        own = heir.type
        dtype = result.type.dtype if own.dtype is DType.NONE else own.dtype
        shape = (
            result.type.shape if own.shape is None and not isinstance(heir, Const) else own.shape
        )
        vars(heir)["type"] = result.type.with_dtype(dtype, result.type.quantization).with_shape(
            shape
        )


def _would_be_copied(result: Node, heir: Node) -> bool:
    """Whether saving would bring a Reshape back, to give an output a tensor of its own."""
    names = {user.name for user in result.users if isinstance(user, Output)} - {""}
    if not names or heir.graph is None or isinstance(heir, Const):
        return False
    taken = {user.name for user in heir.users if isinstance(user, Output)} - {""}
    return bool((taken | ({heir.name} if heir in heir.graph.inputs else set())) - names)


def _passes_over_reinterpretation(old: Node, kept: set[Node | None]) -> bool:
    """Patterns take a Movement to keep real values; see that none they looked through doesn't."""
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
