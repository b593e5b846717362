"""Transposes with only Reshapes between them, read as one Transpose of finer axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from circleopt.analysis.axes import inverse
from circleopt.analysis.quantization import reinterprets
from circleopt.builder.movement import reshape
from circleopt.nodes import Node, Reshape, Transpose, i32
from circleopt.passes.layout.network import transparent
from circleopt.rewriting.passes import rewrite
from circleopt.types import Dim, dim

_LONGEST_CHAIN = 8


class _Axis(NamedTuple):
    size: Dim
    stride: Dim


class Chain(NamedTuple):
    """`source`, reshaped to `shape` and transposed by `perm`, has the elements in their order."""

    source: Node
    shape: list[Dim]
    perm: list[int]


def _joined(axes: Iterable[_Axis]) -> list[_Axis]:
    """Neighbours that are neighbours in memory too are one axis."""
    joined: list[_Axis] = []
    for size, stride in axes:
        if joined and joined[-1].stride == dim.mul(size, stride):
            size = dim.mul(size, joined.pop().size)
        joined.append(_Axis(size, stride))
    return joined


def _grouped(axes: Sequence[_Axis], shape: Sequence[Dim]) -> list[list[_Axis]] | None:
    """The axes that make up each one of `shape`, if they can be cut so."""
    left, groups = list(reversed(axes)), []
    for wanted in shape:
        group = []
        while wanted != 1:
            size, stride = left.pop()
            if (rest := dim.exact_div(size, wanted)) not in (None, 1):
                left.append(_Axis(rest, stride))
                size, stride = wanted, dim.mul(stride, rest)
            if (wanted := dim.exact_div(wanted, size)) is None:
                return None
            group.append(_Axis(size, stride))
        groups.append(group)
    return groups


def _earlier(n: Transpose) -> Transpose | None:
    between = n.x
    if not isinstance(between, Reshape) or reinterprets(between) or len(between.uses) > 1:
        return None
    return between.x if isinstance(between.x, Transpose) and len(between.x.uses) == 1 else None


def _composed(swaps: Sequence[Transpose]) -> Chain | None:
    count = swaps[0].x.type.element_count
    if count in (None, 0, 1):
        return None
    axes = [_Axis(count, 1)]
    for swap in swaps:
        perm, shape = transparent(swap), swap.x.type.shape or ()
        if not perm or dim.mul(*shape) != count or not (groups := _grouped(axes, shape)):
            return None
        axes = _joined(axis for source in perm for axis in groups[source])
    # Each stride divides the larger ones, so the outermost axis is the one that most divide.
    divisors = [sum(dim.exact_div(a.stride, b.stride) is not None for b in axes) for a in axes]
    stored = sorted(range(len(axes)), key=lambda at: -divisors[at])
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


@rewrite(Reshape)
def remove_unnecessary_transpose(n: Reshape) -> Node | None:
    """Lower the rank of a Transpose between two Reshapes, by merging axes that move together."""
    match n.x:
        case Transpose(Reshape(x)) as swap if len(swap.uses) == 1 and (chain := _composed([swap])):
            if len(chain.perm) < 2:
                return n.with_fields(x=x)
            if len(chain.perm) != swap.type.rank and (merged := reshape(x, chain.shape)):
                return n.with_fields(x=Transpose(merged, i32(chain.perm)))
    return None
