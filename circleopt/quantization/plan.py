"""The operators that a precision is chosen for. Those that only pick follow their neighbours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.float_kernels import weight_operands
from circleopt.quantization.layers import is_float, is_layer, is_lookup, weights_of
from circleopt.quantization.modes import Mode, Precision
from circleopt.quantization.specification import PICKING, RESCALING, SAME_SCALE, activations_of
from circleopt.types import Blob

Plan: TypeAlias = Mapping[Node, Precision]
"""An operator that is not in it stays in float."""

Unit: TypeAlias = list[Node]
"""Operators that have one precision: a layer, what follows it, and all that shares its weights."""


def units_of(graphs: list[Graph], mode: Mode) -> list[Unit]:
    units: list[Unit] = []
    holders: dict[Blob, Unit] = {}
    for graph in graphs:
        unit: Unit | None = None
        counted = _counted(graph)
        for n in graph.operators():
            if weights := weight_operands(n):
                unit = holders.setdefault(weights[0].data, [])
            elif not (mode.needs_data and _computes(n)) or n in counted:
                continue
            unit = [] if unit is None else unit
            if not unit:
                units.append(unit)
            unit.append(n)
    return units


def _computes(n: Node) -> bool:
    if isinstance(n, PICKING) or not isinstance(n, RESCALING + SAME_SCALE):
        return False
    return is_float(n) and all(x and x.type.quantization is None for x in n.operands)


def _counted(graph: Graph) -> set[Node]:
    """The floats that are made from integers alone, such as sizes, positions and masks."""
    found: set[Node] = set()
    for n in graph.ordered():
        made_of_counts = activations_of(n) and found.issuperset(activations_of(n))
        if (isinstance(n, op.Cast) and not n.x.type.dtype.is_float) or (
            made_of_counts and not weight_operands(n)
        ):
            found.add(n)
    return found


def tied_tables(module: Module) -> set[Node]:
    """The readers of each table that a language model both embeds with and predicts with."""
    nodes = [n for graph in module.graphs for n in graph.nodes]
    lookups, layers = list(filter(is_lookup, nodes)), list(filter(is_layer, nodes))
    tied = {weights_of(n).data for n in lookups} & {weights_of(n).data for n in layers}
    return {n for n in (*lookups, *layers) if weights_of(n).data in tied}
