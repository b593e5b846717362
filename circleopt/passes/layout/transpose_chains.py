"""Transposes with only Reshapes between them, read as one Transpose of finer axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from circleopt.analysis.axes import inverse
from circleopt.analysis.quantization import reinterprets
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, Reshape, Transpose, i32
from circleopt.passes.layout.network import transparent
from circleopt.rewriting.runner import rewrite

_LONGEST_CHAIN = 8


class _Axis(NamedTuple):
    size: int
    stride: int


class Chain(NamedTuple):
    """`source`, reshaped to `shape` and transposed by `perm`, has the elements in their order."""

    source: Node
    shape: list[int]
    perm: list[int]


def _joined(axes: Iterable[_Axis]) -> list[_Axis]:
    """Neighbours that are neighbours in memory too are one axis."""
    joined: list[_Axis] = []
    for size, stride in axes:
        if joined and joined[-1].stride == size * stride:
            size *= joined.pop().size
        joined.append(_Axis(size, stride))
    return joined


def _grouped(axes: Sequence[_Axis], shape: Sequence[int]) -> list[list[_Axis]] | None:
    """The axes that make up each one of `shape`, if they can be cut so."""
    left, groups = list(reversed(axes)), []
    for wanted in shape:
        group = []
        while wanted > 1:
            size, stride = left.pop()
            taken = min(size, wanted)
            if size % taken or wanted % taken:
                return None
            if taken < size:
                left.append(_Axis(size // taken, stride))
            group.append(_Axis(taken, stride * size // taken))
            wanted //= taken
        groups.append(group)
    return groups


def _earlier(n: Transpose) -> Transpose | None:
    between = n.x
    if not isinstance(between, Reshape) or reinterprets(between) or len(between.uses) > 1:
        return None
    return between.x if isinstance(between.x, Transpose) and len(between.x.uses) == 1 else None


def _composed(swaps: Sequence[Transpose]) -> Chain | None:
    count = prod(swaps[0].x.type.static_shape or [0])
    if count < 2:
        return None
    axes = [_Axis(count, 1)]
    for swap in swaps:
        perm, shape = transparent(swap), swap.x.type.static_shape
        if not perm or not shape or prod(shape) != count or not (groups := _grouped(axes, shape)):
            return None
        axes = _joined(axis for source in perm for axis in groups[source])
    stored = sorted(range(len(axes)), key=lambda at: -axes[at].stride)
    return Chain(swaps[0].x, [axes[at].size for at in stored], list(inverse(stored)))


def chains_to(n: Transpose) -> list[Chain]:
    """Each run of two or more Transposes that ends in `n`, the longest first."""
    swaps = [n]
    while len(swaps) < _LONGEST_CHAIN and (earlier := _earlier(swaps[0])):
        swaps.insert(0, earlier)
    return [chain for start in range(len(swaps) - 1) if (chain := _composed(swaps[start:]))]


@rewrite(Transpose)
def merge_transposes_across_reshape(n: Transpose) -> Node | None:
    """Make one Transpose of several that have only Reshapes between them."""
    for source, shape, perm in chains_to(n):
        if len(perm) < 2:
            return reshape(source, n.type.shape)
        if split := reshape(source, shape):
            return reshape(Transpose(split, i32(perm)), n.type.shape)
    return None
