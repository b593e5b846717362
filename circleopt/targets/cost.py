"""What an operator costs: a price for the call, and for each MAC, byte and row."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import permutation
from circleopt.analysis.constants import is_weight
from circleopt.analysis.quantization import data_operands
from circleopt.analysis.windows import margins_of
from circleopt.analysis.work import macs
from circleopt.nodes import Node
from circleopt.types import Shape, dim

DYNAMIC_SIZE = 32  # what an axis of unknown size counts as, but for the batch


class Work(NamedTuple):
    """What a device does for one operator."""

    kernel: str
    macs: float = 0
    """Those that the kernel computes, which may be more than are needed."""
    bytes: float = 0
    rows: float = 0
    """How often its inner loop starts."""


class PriceList:
    """A cost function. `tools/fit_costs.py` measures the prices, in nanoseconds or cycles."""

    def __init__(self, name: str, work: Callable[[Any], Work]) -> None:
        self.path, self.work = Path(__file__).with_name("prices") / f"{name}.json", work

    @cached_property
    def prices(self) -> dict[str, list[float]]:
        """For each kernel, the price of a call, a MAC, a byte and a row."""
        return dict(json.loads(self.path.read_text()))

    def __call__(self, node: Node) -> float:
        kernel, macs, size, rows = self.work(node)
        # A variant such as "gemm/int8" that was not measured has the price of the plain kernel.
        call, mac, byte, row = self.prices.get(kernel) or self.prices[kernel.partition("/")[0]]
        return call + mac * macs + byte * size + row * rows


def generic_cost(node: Node) -> float:
    """For a device of which nothing is known: fewer operators, MACs and bytes are better."""
    return 1000 + (0 if isinstance(node, op.View) else macs(node) + bytes_moved(node))


def typical_sizes(tensor: Node) -> tuple[int, ...]:
    return _typical(tensor.type.shape or ())


@lru_cache(maxsize=1024)
def _typical(shape: Shape) -> tuple[int, ...]:
    sizes = enumerate(map(dim.declared, shape))
    return tuple((DYNAMIC_SIZE if axis else 1) if size is None else size for axis, size in sizes)


def elements(tensor: Node) -> int:
    return math.prod(typical_sizes(tensor))


def bytes_moved(node: Node) -> int:
    """What an operator writes and reads, weights aside. A slice reads only what it writes."""
    read = [x for x in node.operands if x and not is_weight(x)]
    tensors = (*node.results, *(node.results if isinstance(node, op.Movement) else read))
    return sum(elements(x) * x.type.dtype.bits for x in tensors) // 8


def pads_convolution(n: op.Pad | op.PadV2) -> bool:
    """Whether a compiler can give the Pad of an image to the one convolution that reads it."""
    margins, layers = margins_of(n.paddings) or [], (op.Conv2D, op.DepthwiseConv2D)
    spatial = isinstance(n, op.Pad) and len(margins) == 4 and not any(margins[0] + margins[3])
    return spatial and [isinstance(user, layers) for user, _ in n.uses] == [True]


def rows_copied(node: op.Movement) -> int:
    """How many runs of neighbouring elements an operator copies."""
    rows = 0
    for x in data_operands(node):
        for result in node.results:
            before, after = typical_sizes(x), typical_sizes(result)
            changed = [
                i for i in range(1, min(len(before), len(after)) + 1) if before[-i] != after[-i]
            ]
            kept = min(changed, default=len(after) + 1) - 1
            if isinstance(node, op.Transpose) and (perm := permutation(node)):
                kept = len(perm) - max((i + 1 for i, a in enumerate(perm) if i != a), default=0)
            elif not isinstance(node, op.Gather | op.DepthToSpace | op.SpaceToDepth):
                kept += 1  # part of the changed axis is one run too
            rows += math.prod(after[: max(len(after) - kept, 0)])
    return rows
