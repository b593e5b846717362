"""Keeping rewrites that change a float's last bits away from the operators that round it.

A layer with integer weights and a float operand quantizes that operand as it runs, and
floor(82 * (1 / 41)) is 1. Either way the last bit moves a value by a whole step.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.passes.fuse.weights import LAYERS
from circleopt.rewriting.runner import LocalPass
from circleopt.types import DType

_WEIGHTED = (
    *LAYERS,
    op.BatchMatMul,
    op.Svdf,
    op.Rnn,
    op.UnidirectionalSequenceRnn,
    op.UnidirectionalSequenceLstm,
)

_STEPPING = (op.Floor, op.Ceil, op.Round, op.Sign, op.Comparison, op.FloorMod, op.FloorDiv)
_KEEPING_TIES = (op.Elementwise, op.Movement, op.Out, op.Select, op.Reduce)
_REACH = 24  # operators

_last_positions: WeakKeyDictionary[Graph, tuple[int, int]] = WeakKeyDictionary()


def _rounds_its_operand(n: Node) -> bool:
    if not isinstance(n, _WEIGHTED) or n.x.type.dtype is not DType.FLOAT32:
        return False
    return any(x and x.type.quantization and x.type.dtype.is_integer for x in n.operands)


def _steps(n: Node) -> bool:
    """Whether the result jumps where a float operand passes a certain value."""
    if isinstance(n, op.Cast):
        return n.x.type.dtype.is_float and not n.type.dtype.is_float
    return isinstance(n, _STEPPING) and n.x.type.dtype.is_float


def _meets_a_step(n: Node) -> bool:
    if any(isinstance(x, LAYERS) for x in (n, *n.operands)):
        return False  # sums of weights do not land on a step, as whole numbers do
    reached = [n]
    for node in reached:
        for user, _ in node.uses:
            if _steps(user):
                return True
            if isinstance(user, _KEEPING_TIES) and len(reached) < _REACH and user not in reached:
                reached.append(user)
    return False


def is_rounded(n: Node) -> bool:
    """Whether the last bits of `n` may decide something."""
    graph = n.graph
    assert graph is not None
    # What replaces a node takes over its position, so these hold for the whole run.
    if (last := _last_positions.get(graph)) is None:
        last = _last_positions[graph] = (
            max((x.position for x in graph.nodes if _rounds_its_operand(x)), default=-1),
            max((x.position for x in graph.nodes if _steps(x)), default=-1),
        )
    return n.position < last[0] or (n.position < last[1] and _meets_a_step(n))


def inexact(general: LocalPass) -> LocalPass:
    """A pass that regroups float arithmetic, kept to where that is safe."""

    def visit(n: Node) -> bool:
        return not (n.type.dtype.is_float and is_rounded(n)) and general.visit(n)

    return LocalPass(general.name, general.roots, visit, general.__doc__)
