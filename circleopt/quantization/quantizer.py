"""Preparing and calibrating a module once, so that any number of plans can be tried on it."""

from __future__ import annotations

from itertools import chain

from circleopt import nodes as op
from circleopt.analysis.activations import Range
from circleopt.analysis.constants import is_weight
from circleopt.errors import warn
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.equalization import Equalization
from circleopt.quantization.layers import is_float, is_layer
from circleopt.quantization.lowering import Lowering
from circleopt.quantization.masks import limit_masks, maskable
from circleopt.quantization.modes import Mode, Precision
from circleopt.quantization.norms import normalize_in_steps, variances
from circleopt.quantization.plan import Plan, plain_plan, tied_tables, units_of
from circleopt.quantization.ranges import choose_ranges
from circleopt.quantization.statistics import Histogram, Observe, Patches
from circleopt.quantization.support import Support
from circleopt.quantization.weights import Weights
from circleopt.types import DType
from circleopt.types.dtype import Array


class Quantizer:
    """It changes `module`, but only into another float form. `graphs` are those to quantize.

    `mixed` says that many layers will be wider than the mode, and the form should suit those.
    """

    def __init__(
        self,
        module: Module,
        graphs: list[Graph],
        mode: Mode,
        support: Support,
        observe: Observe | None,
        mixed: bool = False,
    ) -> None:
        self.module, self._graphs, self._mode, self._support = module, graphs, mode, support
        self._ranges: dict[DType, dict[Node, Range]] = {DType.INT8: {}, DType.INT16: {}}
        self.all_int8 = mode.precision is Precision.INT8 and not mixed
        self._weights = Weights({})
        self._floors: dict[Node, Array] = {}
        self._masks: dict[Node, float] = {}
        if observe and mode.needs_data:
            self._prepare(observe)
        if observe and mode.precision is not Precision.STORED_FP16:
            self._calibrate(observe)
        self.units = units_of(graphs, mode)
        self._tied = tied_tables(module)
        self.plain_plan = plain_plan(self.units, mode)

    def lowering(self, plan: Plan, io_type: DType | None = None) -> Lowering:
        # Four bits cost a language model far more in its last layer than in any other.
        spared = [n for n in self._tied if plan.get(n) is Precision.DYNAMIC_INT4]
        plan = {**plan, **dict.fromkeys(spared, Precision.DYNAMIC_INT8)}
        return Lowering(self.module, plan, self._support, self._weights, self._ranges, io_type)

    def _prepare(self, observe: Observe) -> None:
        graphs, precisions, all_int8 = self._graphs, self._support.precisions(), self.all_int8
        # Sixteen bits are enough for the narrowest channel as it is.
        equalized = [Equalization(g, all_int8) for g in graphs if Precision.INT8 in precisions]
        in_steps = graphs if Precision.INT16 in precisions and not all_int8 else []
        watched = chain(*map(maskable, graphs), *map(variances, in_steps))
        histograms = {x: Histogram(x) for x in watched}
        channels = [seen for each in equalized for seen in each.seen.values()]
        observe(self.module, [*channels, *histograms.values()])
        for graph in graphs:
            self._masks.update(limit_masks(graph, histograms))
        for each in equalized:
            self._floors.update(each.apply())
        for graph in in_steps:
            normalize_in_steps(graph, histograms)

    def _calibrate(self, observe: Observe) -> None:
        nodes = [n for graph in self._graphs for n in graph.ordered()]
        layers = [n for n in nodes if is_layer(n)]
        patches = {n: Patches(n) for n in layers if not isinstance(n, op.TransposeConv)}
        tensors = filter(_is_activation, nodes if self._mode.needs_data else ())
        histograms = {x: Histogram(x, self._floors.get(x)) for x in tensors}
        observe(self.module, [*patches.values(), *histograms.values()])
        for x in self._masks.keys() & histograms:
            histograms[x].expect_mask(self._masks[x])
        for x in (x for graph in self.module.entry_graphs() for x in graph.inputs):
            if x.users and x in histograms and histograms[x].low == histograms[x].high == 0:
                warn(f"input {x.name!r} is 0 in every sample, so other values may be clipped")
        self._weights = Weights({n: seen for n, seen in patches.items() if seen.is_usable})
        for dtype, ranges in self._ranges.items():
            for graph in self._graphs:
                ranges.update(choose_ranges(graph, histograms, dtype))


def _is_activation(n: Node) -> bool:
    computed = isinstance(n, op.Input | op.Out) or bool(n.code and not is_weight(n))
    return computed and is_float(n) and "is_variable" not in n.extras
