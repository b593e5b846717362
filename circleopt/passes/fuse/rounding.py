"""Keeping rewrites that change a float's last bits away from the kernels that round it.

A layer with integer weights and a float operand quantizes that operand as it runs. A change in
the last bit can then move a value by a whole step, which is far more than we promise.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.passes.entry import Entry
from circleopt.passes.fuse.weights import LAYERS
from circleopt.phase import LocalPass
from circleopt.types import DType

_WEIGHTED = (
    *LAYERS,
    op.BatchMatMul,
    op.Svdf,
    op.Rnn,
    op.UnidirectionalSequenceRnn,
    op.UnidirectionalSequenceLstm,
)

_last_rounding: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()


def _rounds_its_operand(n: Node) -> bool:
    if not isinstance(n, _WEIGHTED) or n.x.type.dtype is not DType.FLOAT32:
        return False
    return any(x and x.type.quantization and x.type.dtype.is_integer for x in n.operands)


def _may_be_rounded(n: Node) -> bool:
    """Whether such a layer runs after `n`. What replaces a node takes over its position."""
    assert n.graph is not None
    if (last := _last_rounding.get(n.graph)) is None:
        positions = (each.position for each in n.graph.nodes if _rounds_its_operand(each))
        last = _last_rounding[n.graph] = max(positions, default=-1)
    return n.position < last


def inexact(general: LocalPass) -> Entry:
    """The default pipeline's entry for a pass that regroups float arithmetic."""

    def visit(n: Node) -> bool:
        return not _may_be_rounded(n) and general.visit(n)

    return Entry(LocalPass(general.name, general.roots, visit, general.__doc__))
