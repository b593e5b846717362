"""Storing a constant in full, where the target cannot unpack it but runs all that reads it.

The default pipeline leaves these operators, because the file grows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.passes.simplify.folding import fold_densify, fold_dequantize
from circleopt.rewriting.context import Context
from circleopt.rewriting.replace import try_replace
from circleopt.targets.target import Target

_LARGEST_BROADCAST = 16 << 20  # bytes


def unpack_constants(graph: Graph, target: Target, context: Context) -> bool:
    def pays(node: Node) -> bool:
        readers = (user for user in node.users if user.code)
        return all(
            pays(n) if isinstance(n, op.Dequantize) else not target.faults(n) for n in readers
        )

    changed = False
    for node in graph.operators():
        packed = isinstance(node, op.Dequantize | op.Densify | op.BroadcastTo)
        if packed and target.faults(node) and pays(node) and (full := _in_full(node)):
            changed |= try_replace(node, full, context, legalizing=True)
    return changed


def _in_full(n: Node) -> Node | Sequence[Node] | None:
    match n:
        case op.Dequantize(Const()):
            return fold_dequantize.function(n)
        case op.Densify():
            return fold_densify.function(n)
        case op.BroadcastTo(Const() as x) if shape := n.type.static_shape:
            if n.type.byte_count() <= _LARGEST_BROADCAST:
                return Const.computed(n.type, lambda: np.broadcast_to(x.array, shape))
    return None
