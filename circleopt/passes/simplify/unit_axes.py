"""Keeping an axis of size 1 between the operators that need it, as 1-D convolutions do.

With several dynamic sizes the axis comes and goes by ExpandDims and Squeeze, which no constant
Reshape can stand for, and which delegates leave to the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.axes import axis_field, named_axes, named_axis, permutation
from circleopt.analysis.constants import ints, stored_constant
from circleopt.analysis.quantization import has_one_scale
from circleopt.builder.movement import reshape
from circleopt.graph import Graph
from circleopt.nodes import Node, i32
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass
from circleopt.rewriting.replace import try_replace
from circleopt.shape_infer import typed

_AXIS, _RANK = 1, 3  # [batch, length, channels] is kept as an image of one row


def _is_squeeze(n: Node | None) -> bool:
    """Whether it only drops the axis, from a tensor that is known to have it at size 1."""
    if not isinstance(n, op.Squeeze) or not (shape := n.x.type.shape) or len(shape) != _RANK + 1:
        return False
    return shape[_AXIS] == 1 and list(n.squeeze_dims or ()) == [_AXIS]


def _is_expansion(n: Node) -> bool:
    return isinstance(n, op.ExpandDims) and n.x.type.rank == _RANK and named_axis(n) == _AXIS


def _inserted(values: Sequence[Any], value: Any) -> Node:
    return i32([*values[:_AXIS], value, *values[_AXIS:]])


def _mask_with_axis(mask: int) -> int:
    return mask % (1 << _AXIS) | 1 << _AXIS | mask >> _AXIS << _AXIS + 1


def _fields(n: Node) -> dict[str, Any] | None:
    """What else changes if the operator's data gets the axis; None if it cannot."""
    if n.stateful or any(x.type.rank != _RANK or not has_one_scale(x) for x in n.results):
        return None
    axes = [axis + (axis >= _AXIS) for axis in named_axes(n) or ()]
    match n:
        case op.PRelu() | op.AddN():
            return None
        case op.Elementwise() | op.Softmax() | op.FullyConnected(keep_num_dims=True):
            return {}
        case op.Reduce(keep_dims=True) | op.Concatenation() | op.Split() | op.SplitV() if axes:
            return axis_field(n, axes)
        case op.ReverseV2() | op.Gather(batch_dims=0) if len(axes) == 1 and n.x.type.rank == _RANK:
            return axis_field(n, axes)
        case op.Padded() if margins := ints(n.paddings):
            return {"paddings": _inserted([margins[i : i + 2] for i in (0, 2, 4)], (0, 0))}
        case op.Slice() if (begin := ints(n.begin)) and (size := ints(n.size)):
            return {"begin": _inserted(begin, 0), "size": _inserted(size, 1)}
        case op.StridedSlice(ellipsis_mask=0, new_axis_mask=0, shrink_axis_mask=0):
            begin, end, strides = (ints(x) or () for x in (n.begin, n.end, n.strides))
            if len(begin) == len(end) == len(strides) == _RANK:
                return {
                    "begin": _inserted(begin, 0),
                    "end": _inserted(end, 0),
                    "strides": _inserted(strides, 1),
                    "begin_mask": _mask_with_axis(n.begin_mask),
                    "end_mask": _mask_with_axis(n.end_mask),
                }
        case op.Transpose() if perm := permutation(n):
            return {"perm": _inserted([axis + (axis >= _AXIS) for axis in perm], _AXIS)}
    return None


def _data(n: Node) -> list[Node]:
    """The operands that need the axis. Those of a lower rank broadcast as before."""
    if isinstance(n, op.Elementwise | op.Concatenation):
        return [x for x in n.operands if x and x.type.rank == _RANK]
    return [vars(n)["x"]]


def _producers(n: Node) -> list[Node]:
    return [x.op if isinstance(x, op.Out) else x for x in _data(n)]


def _readers(n: Node) -> list[Node]:
    return [user for x in n.results for user in x.users]


def _reached(
    starts: Iterable[Node], step: Callable[[Node], Iterable[Node]], within: Callable[[Node], bool]
) -> set[Node]:
    found, stack = set[Node](), list(starts)
    while stack:
        for n in step(stack.pop()):
            if n not in found and within(n):
                found.add(n)
                stack.append(n)
    return found


def _saving(region: set[Node]) -> int:
    """How many Squeezes and ExpandDims go, less those that come. A View needs no Squeeze."""
    saved = 0
    for x in {x for n in region for x in _data(n)}:
        if _is_squeeze(x):
            saved += all(user in region or _takes_any_shape(user, x) for user in x.users)
        elif (x.op if isinstance(x, op.Out) else x) not in region and not stored_constant(x):
            saved -= not any(map(_is_expansion, x.users))
    for x in (x for n in region for x in n.results):
        saved += sum(map(_is_expansion, x.users))
        saved -= not all(user in region or _takes_any_shape(user, x) for user in x.users)
    return saved


def _takes_any_shape(user: Node, x: Node) -> bool:
    return _is_expansion(user) or (isinstance(user, op.Reshape) and user.x is x)


def _with_axis(x: Node) -> Node:
    if _is_squeeze(x):
        return vars(x)["x"]  # type: ignore[no-any-return]
    shape = x.type.shape or ()
    wide = (*shape[:_AXIS], 1, *shape[_AXIS:])
    existing = next(filter(_is_expansion, x.users), None)
    return existing or reshape(x, wide) or op.ExpandDims(x, i32(_AXIS))


def _lift(n: Node, context: Context) -> bool:
    data = {x: _with_axis(x) for x in _data(n)}
    operands = [x and data.get(x, x) for x in n.operands]
    wide = n.with_operands(operands, **_fields(n) or {})
    results = [typed(op.Squeeze(x, squeeze_dims=[_AXIS])) for x in wide.results]
    # try_replace would count these Squeezes against the step, but the next steps remove them.
    if n.graph is None or not context.permits(n, unattached(results)):
        return False
    n.graph.replace(n, *results)
    return True


@graph_pass
def keep_unit_axes(graph: Graph, context: Context) -> bool:
    """Leave 1-D signals at rank 4 between convolutions, where that saves Squeezes."""
    squeezes = [n for n in graph.nodes if _is_squeeze(n)]
    after = _reached(squeezes, _readers, lambda n: bool(n.code) and _fields(n) is not None)
    expansions = [n for n in graph.nodes if _is_expansion(n)] if after else []
    between = _reached(expansions, _producers, after.__contains__)
    changed = False
    for first in graph.operators() if between else ():
        if first in between:
            region = {first} | _reached(
                [first], lambda n: [*_producers(n), *_readers(n)], between.__contains__
            )
            between -= region
            if _saving(region) > 0:
                changed |= sum(_lift(n, context) for n in graph.operators() if n in region) > 0
    for squeeze in [n for n in graph.nodes if _is_squeeze(n)]:
        wide = vars(squeeze)["x"]
        for user in squeeze.users:
            if _is_expansion(user):
                changed |= try_replace(user, wide, context)
            elif _takes_any_shape(user, squeeze):
                changed |= try_replace(user, user.with_fields(x=wide), context)
    return changed
