"""The checks that stand between every rewrite and the graph.

A rewrite only proposes nodes. They are typed, vetted and put in here, or dropped without a trace.
"""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.analysis.footprint import growth
from circleopt.analysis.quantization import reinterprets
from circleopt.analysis.slices import freezes_shape
from circleopt.builder.movement import reshape_sizes
from circleopt.errors import InternalError
from circleopt.nodes import (
    BatchMatMul,
    Binary,
    Concatenation,
    Const,
    Input,
    Multiple,
    Node,
    Out,
    Output,
    Padded,
    Reshape,
    Slice,
    SplitV,
    i32,
)
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.shape_infer import typed
from circleopt.types import DType

_PATTERN_REACH = 64  # nodes; no pattern looks further above its root
_JOINING = (Binary, BatchMatMul, Concatenation)


def try_replace(
    old: Node, new: Node | Sequence[Node], context: Context, *, legalizing: bool = False
) -> bool:
    """Put `new` in the place of `old`, one node for each result, unless that is unsafe.

    With `legalizing`, the caller has judged its own nodes, some of which the target may reject.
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
    added = list(unattached(replacements))
    if context.inexact and context.rounding.feeds_rounding(old):
        return False
    kept = {*replacements, *(operand for node in added for operand in node.operands)}
    if any(node and "is_variable" in node.extras for node in kept):
        return False  # it would be read at another time, when it may hold something else
    if _skips_a_barrier(old, kept):
        return False
    gone, made = _dying_with(old, kept), [node for node in added if node.code]
    unresizable = () if legalizing else context.target.unresizable
    if _stop_resizing(made, unresizable) and not _stop_resizing(gone, unresizable):
        return False
    copies = sum(map(_operators_to_copy, old.results, replacements))
    if copies and isinstance(old, Reshape):
        return False
    if copies >= len(gone) > 0 and not legalizing and not _is_free_copy(old, copies, context):
        return False
    if legalizing:
        accepted = all(context.runs(node, graph) for node in added)
    else:
        accepted = context.permits(old, added) and context.is_worthwhile(gone, made)
        accepted = accepted and suits_users(old, replacements, context)
    more = growth(gone, added, kept)
    if not accepted or not (legalizing or context.affords(more, gone, made)):
        return False
    context.rounding.forget_if_shared(old, replacements)
    undo = graph.checkpoint() if context.fits_memory and context.only_if_cheaper else None
    graph.replace(old, *replacements)
    if undo and context.fits_memory and not context.fits_memory():
        undo()
        return False
    context.spare_bytes -= 0 if legalizing else more
    kinds = context.saving_kinds if len(made) < len(gone) else context.other_kinds
    kinds.update(node.code for node in made)
    return True


def _stop_resizing(nodes: Sequence[Node], unresizable: tuple[type[Node], ...]) -> bool:
    return any(
        freezes_shape(n.type) if isinstance(n, Slice) else n.type.is_resizable
        for n in nodes
        if isinstance(n, (Slice, *unresizable))
    )


def _dying_with(old: Node, kept: set[Node | None]) -> list[Node]:
    """The operators that nothing needs once `old` is replaced."""
    found = list(dict.fromkeys((old, *old.results)))
    dead = set(found)
    for node in found:
        for x in node.operands:
            if x is None or x in dead or x in kept or not x.operands:
                continue
            if all(user in dead or (isinstance(user, Out) and not user.uses) for user, _ in x.uses):
                dead.add(x)
                found.append(x)
    return [node for node in found if node.code]


def suits_users(old: Node, replacements: Sequence[Node], context: Context) -> bool:
    """A device may reject an operator for what it reads, such as the same tensor twice."""
    faults = context.target.faults
    for result, new in zip(old.results, replacements, strict=True):
        if isinstance(new, Const) or (new.graph is None and not isinstance(new, Out | Padded)):
            continue
        for user in result.users:
            if isinstance(user, Output):
                if _wrongs_readers(new, user, old, context):
                    return False
            elif user.code and (isinstance(user, _JOINING) or isinstance(new, Padded)):
                changed = user.with_operands(
                    [new if x is result else x for x in user.operands], type=user.type
                )
                if faults(changed).keys() - faults(user).keys():
                    return False
    return True


def _wrongs_readers(new: Node, output: Output, old: Node, context: Context) -> bool:
    """Whether a device would reject an operator that reads `new`, once that is an output."""
    readers = [user for user in new.users if user.code and user is not old]
    before = sum(len(context.target.faults(reader)) for reader in readers)
    uses = new.uses
    vars(new)["uses"] = {use: None for use in (*uses, (output, 0)) if use[0] is not old}
    after = sum(len(context.target.faults(reader)) for reader in readers)
    vars(new)["uses"] = uses
    return after > before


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


def _operators_to_copy(result: Node, replacement: Node) -> int:
    """What saving would add to give an output a tensor of its own: a Reshape, and a Shape."""
    names = {user.name for user in result.users if isinstance(user, Output)} - {""}
    if not names or replacement.graph is None or isinstance(replacement, Const):
        return 0
    taken = {user.name for user in replacement.users if isinstance(user, Output)} - {""}
    taken |= {replacement.name} if replacement in replacement.graph.inputs else set()
    dynamic = sum(not isinstance(size, int) for size in replacement.type.shape or ())
    return 1 + (dynamic > 1) if taken - names else 0


def _is_free_copy(old: Node, copies: int, context: Context) -> bool:
    """One Reshape is faster than what it stands for, unless it must be linked or legalized."""
    sizes = reshape_sizes(old.type.shape)
    if copies > 1 or context.target.firmware or sizes is None:
        return False
    return not context.target.faults(typed(Reshape(Input(type=old.type), i32(sizes))))


def _skips_a_barrier(old: Node, kept: set[Node | None]) -> bool:
    """Whether the pattern looked through a size check, or a Movement that changes the scale."""
    reached, seen = [old], {old}
    for node in reached:
        if reinterprets(node) or (isinstance(node, SplitV) and node.checks_size):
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
