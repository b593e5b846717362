"""Small graphs that many passes need to make. Nothing here touches a graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from circleopt.nodes import Const, Dequantize, Node, Reshape, Transpose, i32
from circleopt.types import Dim, Type

Perm = tuple[int, ...]


@cache
def identity(rank: int) -> Perm:
    return tuple(range(rank))


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def compose(first: Sequence[int], then: Sequence[int]) -> Perm:
    """The perm of a Transpose by `first` followed by one by `then`."""
    return tuple([first[axis] for axis in then])


def moves_data(shape: Sequence[Dim], perm: Sequence[int]) -> bool:
    """Whether a Transpose of this shape does more than a Reshape could."""
    wide = [axis for axis in perm if shape[axis] != 1]
    return wide != sorted(wide)


def reshape_sizes(shape: Sequence[Dim] | None) -> list[int] | None:
    """A constant target that gives `shape`, if there is one: -1 can stand for one size only."""
    if shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return None if sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes) else sizes


def reshape(x: Node, shape: Sequence[Dim] | None) -> Reshape | None:
    """A Reshape of `x` to `shape`, or None where no constant can say that shape."""
    sizes = reshape_sizes(shape)
    return None if sizes is None else Reshape(x, i32(sizes), type=x.type.with_shape(shape))


def stored_constant(node: Node) -> Const | None:
    """The constant that `node` is, or that it dequantizes."""
    source = node.x if isinstance(node, Dequantize) else node
    return source if isinstance(source, Const) else None


def permuted_constant(node: Node, perm: Sequence[int]) -> Node:
    """A `stored_constant` in the order `perm`, widened to that rank as broadcasting would."""
    if isinstance(node, Dequantize):
        inner = permuted_constant(node.x, perm)
        return node.with_fields(x=inner, type=node.type.with_shape(inner.type.shape))
    assert isinstance(node, Const)
    added = len(perm) - len(node.shape)
    shape, quantization = (1,) * added + node.shape, node.type.quantization
    wide = Type(
        node.type.dtype, shape, quantization and quantization.along(quantization.axis + added)
    )
    if not moves_data(shape, perm):
        return node.with_fields(type=wide.permuted(perm))
    return Const.computed(
        wide.permuted(perm), lambda: node.array.reshape(shape).transpose(perm), node.name
    )


def transpose(x: Node, perm: Sequence[int]) -> Node:
    """`x` in another axis order; a constant is simply stored that way."""
    if tuple(perm) == identity(len(perm)):
        return x
    if stored_constant(x):
        return permuted_constant(x, perm)
    return Transpose(x, i32(perm))
