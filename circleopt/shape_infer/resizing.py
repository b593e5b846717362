"""Types that hold at every size at which a graph runs, and not only at those that it declares.

Callers resize inputs that are declared static, and Where's declared shape is a placeholder. Each
such size becomes a `dim.resizable` symbol, unless some operator accepts no other number for it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes, named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import rank_of, shape_of
from circleopt.errors import ShapeError
from circleopt.graph import Graph, reachable_graphs
from circleopt.nodes import Node
from circleopt.nodes.dispatch import Table
from circleopt.shape_infer import inferred_types
from circleopt.shape_infer.contents import content_of
from circleopt.shape_infer.rules import has_rule
from circleopt.types import Dim, Expr, Type, dim

Equation: TypeAlias = tuple[Dim, Dim]

_equations: Table[Callable[[Any], Iterable[Equation]]] = Table()
"""Pairs of sizes that must be equal for an operator to run as it was meant to."""


def make_resizable(graph: Graph, inputs: bool) -> None:
    """Retype a graph. Without `inputs`, only sizes that depend on data become symbols."""
    numbers, known = count(), _Known()

    def loosened(declared: Type, inferred: Type) -> Type:
        """Inferred sizes, and new symbols for the numbers that only the declaration gives."""
        shape = declared.shape or ()
        if inferred.shape is not None and inferred.rank != declared.rank:
            return declared.with_shape(inferred.shape)
        sizes = list(inferred.shape or [None] * len(shape))
        for axis, size in enumerate(shape):
            if sizes[axis] is None:
                sizes[axis] = dim.resizable(next(numbers), size) if isinstance(size, int) else size
        return declared if declared.shape is None else declared.with_shape(sizes)

    for port in graph.inputs if inputs else ():
        graph.set_type(port, loosened(port.type, port.type.with_shape(None)))
    for node in graph.operators():
        for x in node.operands:
            if x is not None and known.sizes:
                known.apply(x)
        for result, inferred in zip(node.results, _inferred(node, inputs), strict=True):
            loses_rank = isinstance(node, op.Squeeze) or any(
                x and x.type.shape is None for x in node.operands
            )
            if inferred.shape is None and loses_rank and has_rule(type(node)):
                new = result.type.with_shape(None)
            else:
                new = loosened(result.type, inferred)
            graph.set_type(result, new, content_of(result, new))
        if (rule := _equations.find(type(node))) and any(map(_varies, node.operands)):
            known.learn(rule(node))
    for each in graph.nodes if known.sizes else ():
        known.apply(each)


def _varies(x: Node | None) -> bool:
    return x is not None and x.type.static_shape is None


def _inferred(node: Node, resized: bool) -> Sequence[Type]:
    try:
        types = inferred_types(node)
    except ShapeError as error:
        raise ShapeError.of(node.graph.problem(node, str(error))) from None
    if types is not None and not isinstance(node, op.Calling):
        return types
    match node:
        case op.Custom(custom_code="Erf" | "FlexErf", operands=[Node() as x]):
            return [result.type.with_shape(x.type.shape) for result in node.results]
    # Of a call or an operator without a rule, the declared sizes hold at best for declared ones.
    varies = (
        any(map(may_be_resized, node.operands))
        or (resized and isinstance(node, op.Custom | op.ReadVariable))
        or any(_has_stand_in(n) for g in reachable_graphs(node.subgraphs) for n in g.operators())
    )
    return [result.type.with_shape(None) if varies else result.type for result in node.results]


def may_be_resized(x: Node | None) -> bool:
    return x is not None and (x.type.is_resizable or x.type.shape is None)


def _has_stand_in(node: Node) -> bool:
    """Whether an operator declares a size that only its operands' values can tell."""
    try:
        types = () if isinstance(node, op.Calling) else inferred_types(node) or ()
    except ShapeError:
        return True
    pairs = zip(node.results, types, strict=False)
    return any(
        isinstance(declared, int) and size is None
        for result, type in pairs
        for declared, size in zip(shape_of(result), type.shape or repeat(None), strict=False)
    )


class _Known:
    """The resizable sizes that have turned out to be numbers."""

    def __init__(self) -> None:
        self.sizes: dict[Dim, Dim] = {}
        self.symbols: dict[str, Dim] = {}

    def learn(self, equations: Iterable[Equation]) -> None:
        for pair in equations:
            a, b = map(self._resolved, pair)
            size, number = (a, b) if isinstance(b, int) else (b, a)
            if isinstance(size, Expr) and isinstance(number, int) and size.declared == number:
                self.sizes[size] = number
                # H + 2 = 10 fixes H. H / 2 = 4 rounds down, and A + B = 4 fixes neither.
                if all(len(monomial) < 2 for monomial in size.terms) and dim.symbols(size)[1:]:
                    continue
                atoms = {atom for monomial in size.terms for atom in monomial}
                rounded = {s for a in atoms if not isinstance(a, str) for s in dim.symbols(a[0])}
                for name in (a for a in atoms - rounded if isinstance(a, str)):
                    self.symbols[name] = dim.symbol(name).declared

    def apply(self, node: Node) -> None:
        if _varies(node) and node.type.shape and not isinstance(node, op.Output):
            content = node.content and tuple(map(self._resolved, node.content))
            node.graph.set_type(
                node, node.type.with_shape(map(self._resolved, node.type.shape)), content
            )
        elif node.content:
            node.graph.set_type(node, node.type, tuple(map(self._resolved, node.content)))

    def _resolved(self, size: Dim) -> Dim:
        if not isinstance(size, Expr) or size in self.sizes:
            return self.sizes.get(size, size)
        if not self.symbols.keys().isdisjoint(dim.symbols(size)):
            size = dim.substitute(size, self.symbols)
        return self.sizes.get(size, size)


def _with_result(n: Node, xs: Iterable[Node], but: Container[int] = ()) -> Iterator[Equation]:
    """Each axis of these operands against the result's, counted from the back."""
    for x in xs:
        pairs = zip(shape_of(x)[::-1], shape_of(n)[::-1], strict=False)
        yield from (pair for back, pair in enumerate(pairs, 1) if rank_of(n) - back not in but)


def _unless_broadcast(equations: Iterable[Equation]) -> Iterator[Equation]:
    """A size of 1 goes with any other."""
    return (pair for pair in equations if 1 not in pair)


@_equations(op.Elementwise)
def _broadcast(n: Node) -> Iterable[Equation]:
    return _unless_broadcast(_with_result(n, filter(None, n.operands)))


@_equations(op.BroadcastTo)
def _broadcast_to(n: op.BroadcastTo) -> Iterable[Equation]:
    return _unless_broadcast(_with_result(n, [n.x]))


@_equations(op.Concatenation)
def _concatenation(n: op.Concatenation) -> Iterable[Equation]:
    return _with_result(n, n.xs, but=named_axes(n) or ())


@_equations(op.Reshape)
def _reshape(n: op.Reshape) -> Iterator[Equation]:
    """If the product is fixed, so is each size in it."""
    view: Node = n
    while n.type.static_shape is not None and isinstance(view, op.View):
        view = view.x
        yield from ((size, dim.declared(size)) for size in shape_of(view))


@_equations(op.Squeeze, op.Unpack, op.SplitV)
def _one_axis(n: op.Squeeze | op.Unpack | op.SplitV) -> Iterator[Equation]:
    if isinstance(n, op.Squeeze):
        yield from ((shape_of(n.x)[axis], 1) for axis in (n.x.type.shape and n.squeeze_dims) or ())
    elif (axis := named_axis(n)) is not None:
        lengths = [1] * n.num if isinstance(n, op.Unpack) else ints(n.sizes) or [-1]
        yield shape_of(n.x)[axis], None if -1 in lengths else sum(lengths)


@_equations(op.Conv2D, op.DepthwiseConv2D, op.Conv3D, op.TransposeConv, op.FullyConnected)
@_equations(op.InstanceNorm, op.RmsNorm)
def _channels(n: Any) -> Iterator[Equation]:
    """Weights are made for a number of channels, and a TransposeConv for its result's size."""
    made_for_all = isinstance(n, op.TransposeConv) and n.type.static_shape is not None
    made_for_last = not isinstance(n, op.FullyConnected) or (
        n.x.type.declared_sizes()[-1:] == shape_of(n.weights)[-1:]
    )
    sizes = shape_of(n.x) if made_for_all else shape_of(n.x)[-1:] if made_for_last else ()
    yield from ((size, dim.declared(size)) for size in sizes)


@_equations(op.BatchMatMul)
def _product(n: op.BatchMatMul) -> Iterator[Equation]:
    if n.type.shape is not None:
        yield shape_of(n.x)[-1 - n.adj_x], shape_of(n.y)[-2 + n.adj_y]
        matrix = rank_of(n) - 2, rank_of(n) - 1
        yield from _unless_broadcast(_with_result(n, (n.x, n.y), but=matrix))
