"""Sizes as values: what Shape gives, followed through the arithmetic that models do on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.constants import ints, values
from circleopt.analysis.slices import Run, strided_slice_steps
from circleopt.nodes import Act, Node
from circleopt.nodes.dispatch import Table
from circleopt.types import Dim, DType, Type, dim
from circleopt.types.limits import MAX_RANK

Content = Sequence[Dim] | None
_content: Table[Callable[[Any], Content]] = Table()


def content_of(node: Node, type: Type) -> tuple[Dim, ...] | None:
    if type.dtype not in (DType.INT32, DType.INT64) or type.quantization is not None:
        return None
    count, rule = type.element_count, _content.find(node.__class__)
    if rule is None or not isinstance(count, int) or count > 2 * MAX_RANK:
        return None
    content = rule(node)
    if content is None or len(content) != count or all(value is None for value in content):
        return None
    bound = 1 << type.dtype.bits - 1
    if any(isinstance(value, int) and not -bound <= value < bound for value in content):
        return None  # the kernel would wrap around
    return tuple(content)


def _vector(node: Node) -> Content:
    return values(node) if node.type.rank in (0, 1) and node.type.dtype.is_integer else None


@_content(op.Shape)
def _shape(n: op.Shape) -> Content:
    return n.x.type.shape


@_content(op.Rank)
def _rank(n: op.Rank) -> Content:
    return [n.x.type.rank]


@_content(op.View, op.Cast)
def _same(n: op.View | op.Cast) -> Content:
    return values(n.x) if n.x.type.dtype.is_integer else None


@_content(op.Pack, op.Concatenation)
def _joined(n: op.Pack | op.Concatenation) -> Content:
    parts = [values(x) for x in n.xs]
    leading = n.axis == 0 or (n.axis == -1 and n.xs[0].type.rank == isinstance(n, op.Concatenation))
    if None in parts or not leading:
        return None
    return [value for part in parts for value in part or ()]


@_content(op.Gather)
def _gather(n: op.Gather) -> Content:
    x, indices = _vector(n.x), ints(n.indices)
    if x is None or indices is None or not all(0 <= index < len(x) for index in indices):
        return None
    return [x[index] for index in indices]


@_content(op.Slice)
def _slice(n: op.Slice) -> Content:
    match _vector(n.x), ints(n.begin), ints(n.size):
        case [*x], [begin], [size]:
            return x[begin:] if size < 0 else x[begin : begin + size]
    return None


@_content(op.StridedSlice)
def _strided_slice(n: op.StridedSlice) -> Content:
    match _vector(n.x), strided_slice_steps(n):
        case [*x], [Run(start=int(start), length=int(count), stride=stride)]:
            return [x[start + i * stride] for i in range(count)]
    return None


@_content(op.Out)
def _part(n: op.Out) -> Content:
    if isinstance(n.op, op.Unpack | op.Split) and (x := _vector(n.op.x)):
        length = len(x) // len(n.op.results)
        return x[n.index * length : (n.index + 1) * length]
    return None


@_content(op.ReduceProd)
def _product(n: op.ReduceProd) -> Content:
    x = _vector(n.x)
    return [dim.mul(*x)] if x and ints(n.axes) else None


def _truncating_div(a: Dim, b: Dim) -> Dim:
    return dim.div(a, b) if _never_negative(a) and _never_negative(b) else dim.exact_div(a, b)


def _never_negative(size: Dim) -> bool:
    if size is None:
        return False
    return all(
        coefficient > 0
        and all(isinstance(atom, str) or all(map(_never_negative, atom)) for atom in monomial)
        for monomial, coefficient in dim.terms_of(size).items()
    )


_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    op.Add: dim.add,
    op.Sub: dim.sub,
    op.Mul: dim.mul,
    op.Div: _truncating_div,
    op.FloorDiv: dim.div,
    op.FloorMod: lambda a, b: dim.sub(a, dim.mul(dim.div(a, b), b)),
}


@_content(*_ARITHMETIC)
def _arithmetic(n: op.Binary) -> Content:
    x, y = _vector(n.x), _vector(n.y)
    if not x or not y or getattr(n, "fused_activation_function", Act.NONE) is not Act.NONE:
        return None
    apply = _ARITHMETIC[type(n)]
    return [apply(x[i % len(x)], y[i % len(y)]) for i in range(max(len(x), len(y)))]
