"""The operators that a precision is chosen for. Those that only pick follow their neighbours."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.float_kernels import weight_operands
from circleopt.quantization.layers import is_float, is_layer, is_lookup, row_length, weights_of
from circleopt.quantization.modes import Mode, Precision
from circleopt.quantization.specification import PICKING, RESCALING, SAME_SCALE, activations_of
from circleopt.types import Blob

Plan: TypeAlias = Mapping[Node, Precision]
"""An operator that is not in it stays in float."""

Unit: TypeAlias = list[Node]
"""Operators that have one precision: a layer, what follows it, and all that shares its weights."""

_SPARED = 0.18  # of the weights; that makes the file up to 14% larger


def units_of(graphs: list[Graph], mode: Mode) -> list[Unit]:
    units: list[Unit] = []
    holders: dict[Blob, Unit] = {}
    for graph in graphs:
        unit: Unit | None = None
        counted = _counted(graph)
        for n in graph.operators():
            if n in counted:
                continue
            if weights := weight_operands(n):
                unit = holders.setdefault(weights[0].data, [])
            elif not (mode.needs_data and _computes(n)):
                continue
            unit = [] if unit is None else unit
            if not unit:
                units.append(unit)
            unit.append(n)
    return units


def plain_plan(units: list[Unit], mode: Mode) -> Plan:
    """The plan where there is no budget.

    A layer adds about as much error however large it is, so among four-bit layers the smallest
    are worth eight. Those of one size are treated alike.
    """
    plan = dict.fromkeys(chain(*units), mode.precision)
    if mode.precision is Precision.DYNAMIC_INT4:
        sizes = sorted(map(size_of, units))
        total = list(accumulate(sizes))
        too_large = sizes[bisect_right(total, _SPARED * total[-1])] if sizes else 0
        small = [unit for unit in units if size_of(unit) < too_large]
        plan.update(dict.fromkeys(chain(*small), Precision.DYNAMIC_INT8))
    return plan


def size_of(unit: Unit) -> int:
    """The bytes of its float weights."""
    return sum(blob.size for blob in {x.data for n in unit for x in weight_operands(n)})


def _computes(n: Node) -> bool:
    if isinstance(n, PICKING) or not isinstance(n, RESCALING + SAME_SCALE):
        return False
    return is_float(n) and all(x and x.type.quantization is None for x in n.operands)


def _counted(graph: Graph) -> set[Node]:
    """The floats that are made from integers alone, such as sizes, positions and masks."""
    found: set[Node] = set()
    for n in graph.ordered():
        made_of_counts = activations_of(n) and found.issuperset(activations_of(n))
        # Positions times a column of frequencies are angles, though that looks like a layer.
        learned = weight_operands(n) and not (is_layer(n) and row_length(n) == 1)
        if (isinstance(n, op.Cast) and not n.x.type.dtype.is_float) or (
            made_of_counts and not learned
        ):
            found.add(n)
    return found


def tied_tables(module: Module) -> set[Node]:
    """The readers of each table that a language model both embeds with and predicts with."""
    nodes = [n for graph in module.graphs for n in graph.nodes]
    lookups, layers = list(filter(is_lookup, nodes)), list(filter(is_layer, nodes))
    tied = {weights_of(n).data for n in lookups} & {weights_of(n).data for n in layers}
    return {n for n in (*lookups, *layers) if weights_of(n).data in tied}
