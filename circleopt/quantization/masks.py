"""Attention masks hold -inf or -3e38, which no scale covers. A modest number does as well."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.quantization.layers import is_float, largest
from circleopt.quantization.statistics import Histogram
from circleopt.shape_infer import typed

_MASKED = -5e3  # BERT's -10000 is the mildest in use
_MARGIN = 16.0  # below the lowest score
_MASKING = (op.Add, op.Select, op.SelectV2, op.View)


def maskable(graph: Graph) -> list[Node]:
    """The tensors through which a mask may reach a Softmax."""
    found = [n.x for n in graph.operators() if isinstance(n, op.Softmax) and is_float(n.x)]
    for tensor in found:
        if _only_masks(tensor):
            found += [x for x in tensor.operands if is_float(x) and not isinstance(x, Const)]
    return list(dict.fromkeys(found))


def _only_masks(tensor: Node) -> bool:
    return isinstance(tensor, _MASKING) and len(tensor.uses) == 1


def limit_masks(graph: Graph, seen: Mapping[Node, Histogram]) -> dict[Node, float]:
    """Returns how low each tensor with a mask in it can get, even if no sample was padded."""

    def is_masked(x: Node) -> bool:
        return _holds_mask(x) or (x in seen and seen[x].low < _MASKED)

    softmaxes = [n for n in graph.operators() if isinstance(n, op.Softmax) and n.beta == 1]
    spans = {n: _span_of_scores(seen[n.x]) for n in softmaxes if n.x in seen and is_masked(n.x)}
    # Without a gap below the scores, the low values are scores too.
    spans = {n: span for n, span in spans.items() if span < -_MASKED / 4}
    floor = np.float32(-max(spans.values(), default=0) - _MARGIN)
    readers: list[Node] = list(spans)
    limited: dict[Node, Node] = {}
    for reader in readers:
        for index, x in enumerate(reader.operands):
            if not is_float(x) or not is_masked(x):
                continue
            if _only_masks(x):
                readers.append(x)
                continue
            if x not in limited:
                limited[x] = _at_least(x, floor)
            graph.set_operand(reader, index, limited[x])
    graph.erase_dead()
    return dict.fromkeys([*readers, *limited.values()], float(floor))


def _holds_mask(x: Node | None, reach: int = 6) -> bool:
    if not is_float(x):
        return False
    if isinstance(x, Const):
        return bool(x.array.min(initial=0) < _MASKED)
    if isinstance(x, op.Mul):
        return any(isinstance(y, Const) and y.derived(largest) > -_MASKED for y in x.operands)
    passes = reach and isinstance(x, (*_MASKING, op.Movement))
    return bool(passes) and any(_holds_mask(each, reach - 1) for each in x.operands)


def _span_of_scores(seen: Histogram) -> float:
    values, _ = seen.bins()
    scores = values[values > _MASKED]
    return float(scores.max(initial=0) - scores.min(initial=0))


def _at_least(x: Node, floor: np.float32) -> Node:
    if isinstance(x, Const):
        return Const.computed(x.type, lambda: np.maximum(x.array, floor), x.name)
    return typed(op.Maximum(x, Const(floor)))
