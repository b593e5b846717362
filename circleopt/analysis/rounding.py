"""Which floats reach a step, where a change in their last bit moves an answer by much more.

floor(82 * (1 / 41)) is 1. A layer with integer weights and a float operand has steps too: it
quantizes that operand as it runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property

from circleopt import nodes as op
from circleopt.analysis.weights import follows_trained_layer, is_trained_layer
from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.types import DType

_HYBRID = (
    op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected, op.BatchMatMul, op.Effect,
    op.Lstm, op.BidirectionalSequenceLstm, op.BidirectionalSequenceRnn,
)  # fmt: skip
_STAIRCASES = (
    op.Rounds, op.Bitcast, op.Range, op.StablehloFloor, op.StablehloRemainder, op.StablehloConvert,
)  # fmt: skip
_THRESHOLDS = (op.Decides, op.StablehloCompare, op.StablehloSort)


class Step(IntEnum):
    NONE = 0
    THRESHOLD = 1
    """A comparison. Only values that were meant to tie land on it."""
    STAIRCASE = 2
    """A rounding. Among many values, some always lie at the edge of a step."""


def step_of(n: Node) -> Step:
    """What an operator does to the last bits of its float operands."""
    module = n.graph.module if n.graph else None
    halves = isinstance(n, op.Cast) and n.type.dtype.is_float
    if module and module.imported and (halves or isinstance(n, (op.Quantize, *_HYBRID))):
        return Step.NONE  # these never saw the very floats that ONNX's runtime rounds
    if isinstance(n, op.Cast):
        step = {DType.BOOL: Step.THRESHOLD, DType.FLOAT32: Step.NONE, DType.FLOAT64: Step.NONE}
        found = step.get(n.type.dtype, Step.STAIRCASE)
    elif isinstance(n, _STAIRCASES + _THRESHOLDS):
        found = Step.STAIRCASE if isinstance(n, _STAIRCASES) else Step.THRESHOLD
    elif isinstance(n, _HYBRID) and any(x and x.type.quantization for x in n.operands):
        found = Step.STAIRCASE
    else:
        return Step.NONE
    return found if any(x and x.type.dtype.is_float for x in n.operands) else Step.NONE


class Rounding:
    """The analysis for one run. It follows values through calls, loops and variables."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs = graphs
        self._reached: dict[tuple[Node, Step], Node | None] = {}

    @cached_property
    def _has_steps(self) -> bool:
        return any(step_of(n) for graph in self._graphs for n in graph.nodes if n.code)

    def feeds_rounding(self, n: Node) -> bool:
        """Whether the last bits of `n` may decide something."""
        if not self._has_steps or not any(x.type.dtype.is_float for x in n.results):
            return False
        if self._step_after(n, Step.STAIRCASE):
            return True
        return bool(self._step_after(n, Step.THRESHOLD)) and not follows_trained_layer(n)

    def forget_if_shared(self, old: Node, replacements: Iterable[Node]) -> None:
        """A value that takes over the readers of `old` reaches their steps from now on."""
        shared = self._reached and any(x.graph and x not in old.operands for x in replacements)
        if shared and any(self._step_after(old, step) for step in (Step.THRESHOLD, Step.STAIRCASE)):
            self._reached.clear()

    def _step_after(self, start: Node, step: Step) -> Node | None:
        """An operator with such a step that the value reaches."""
        came_from: dict[Node, Node | None] = {start: None}
        stack = [start]
        while stack:
            node = stack.pop()
            found = self._reached.get((node, step), node)
            if found is None:
                continue
            if found is node or found.graph is None:
                found = next((n for n in node.users if step_of(n) is step), None)
            if found:
                at: Node | None = node
                while at:
                    self._reached[at, step], at = found, came_from[at]
                return found
            for later in self._successors(node):
                carries = later.type.dtype.is_float or later.type.dtype is DType.NONE
                untied = step is Step.THRESHOLD and is_trained_layer(later)
                if carries and not untied and later not in came_from:
                    came_from[later] = node
                    stack.append(later)
        self._reached.update(dict.fromkeys((node, step) for node in came_from))
        return None

    def _successors(self, node: Node) -> Iterator[Node]:
        for user, index in node.uses:
            yield user
            for callee in user.subgraphs:
                position = index - isinstance(user, op.If)
                yield from callee.inputs[position : position + 1]
        if isinstance(node, op.AssignVariable):
            yield from (n for n in self._nodes() if isinstance(n, op.ReadVariable))
        elif isinstance(node, op.Output):
            for call in (n for n in self._nodes() if node.graph in n.subgraphs):
                yield call
                loops = isinstance(call, op.While)
                yield from (x for callee in call.subgraphs if loops for x in callee.inputs)

    def _nodes(self) -> Iterator[Node]:
        """The operators through which a value can reach another graph."""
        if len(self._graphs) > 1 or self._graphs[0].has_effects:
            yield from (n for graph in self._graphs for n in graph.nodes if n.code)
