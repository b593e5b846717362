"""Preparing and calibrating a module once, so that any number of plans can be tried on it."""

from __future__ import annotations

from itertools import chain

from circleopt import nodes as op
from circleopt.analysis.activations import Range
from circleopt.analysis.constants import is_weight
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.equalization import equalize, groups_of
from circleopt.quantization.layers import is_float, is_layer
from circleopt.quantization.lowering import Lowering
from circleopt.quantization.masks import limit_masks, maskable
from circleopt.quantization.modes import Mode, Precision
from circleopt.quantization.plan import Plan, tied_tables, units_of
from circleopt.quantization.ranges import choose_ranges
from circleopt.quantization.statistics import Channels, Histogram, Observe, Patches
from circleopt.quantization.support import Support
from circleopt.quantization.weights import Weights
from circleopt.types import DType


class Quantizer:
    """It changes `module`, but only into another float form. `graphs` are those to quantize."""

    def __init__(
        self,
        module: Module,
        graphs: list[Graph],
        mode: Mode,
        support: Support,
        observe: Observe | None,
    ) -> None:
        self.module, self._graphs, self._mode, self._support = module, graphs, mode, support
        self._ranges: dict[DType, dict[Node, Range]] = {DType.INT8: {}, DType.INT16: {}}
        self._weights = Weights({})
        if observe and mode.needs_data:
            self._prepare(observe)
        if observe and mode.precision is not Precision.STORED_FP16:
            self._calibrate(observe)
        self.units = units_of(graphs, mode)
        self._tied = tied_tables(module)

    def lowering(self, plan: Plan | None = None, io_type: DType | None = None) -> Lowering:
        """Without a plan, everything has the mode's own precision."""
        if plan is None:
            plan = dict.fromkeys(chain(*self.units), self._mode.precision)
        # Four bits cost a language model far more in its last layer than in any other.
        spared = [n for n in self._tied if plan.get(n) is Precision.DYNAMIC_INT4]
        plan = {**plan, **dict.fromkeys(spared, Precision.DYNAMIC_INT8)}
        return Lowering(self.module, plan, self._support, self._weights, self._ranges, io_type)

    def _prepare(self, observe: Observe) -> None:
        groups = {graph: list(groups_of(graph)) for graph in self._graphs}
        channels = {x: Channels(x) for group in chain(*groups.values()) for x in group.tensors}
        scores = {x: Histogram(x) for graph in self._graphs for x in maskable(graph)}
        observe(self.module, [*channels.values(), *scores.values()])
        for graph in self._graphs:
            limit_masks(graph, scores)
            equalize(graph, groups[graph], channels)

    def _calibrate(self, observe: Observe) -> None:
        nodes = [n for graph in self._graphs for n in graph.ordered()]
        layers = [n for n in nodes if is_layer(n)]
        patches = {n: Patches(n) for n in layers if not isinstance(n, op.TransposeConv)}
        tensors = filter(_is_activation, nodes if self._mode.needs_data else ())
        histograms = {x: Histogram(x) for x in tensors}
        observe(self.module, [*patches.values(), *histograms.values()])
        self._weights = Weights({n: seen for n, seen in patches.items() if seen.is_usable})
        for dtype, ranges in self._ranges.items():
            for graph in self._graphs:
                ranges.update(choose_ranges(graph, histograms, dtype))


def _is_activation(n: Node) -> bool:
    computed = isinstance(n, op.Input | op.Out) or bool(n.code and not is_weight(n))
    return computed and is_float(n) and "is_variable" not in n.extras
