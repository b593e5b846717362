"""What each operator does along each axis, which says how its axes may merge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import axis_field, named_axes, named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import data_operands, rounds_as_image_mean
from circleopt.analysis.shapes import rank_of, shape_of
from circleopt.analysis.slices import Section, Span, section_of
from circleopt.builder.movement import reshape, sliced
from circleopt.nodes import Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.shape_infer import typed
from circleopt.types import Dim, dim

PORTABLE_RANK = 4


class Inexpressible(Exception):
    """No constant can say a shape, or a quantized axis would be lost."""


def required(built: Node | None) -> Node:
    if built is None:
        raise Inexpressible
    return built


def view(x: Node, shape: Sequence[Dim] | None) -> Node:
    """`x` under another shape, reading past the Reshapes that made it."""
    typed(x)
    while x.type.shape != tuple(shape or ()) and isinstance(x, op.View):
        if x.x.type.quantization != x.type.quantization:
            break
        x = x.x
    return required(reshape(x, shape))


class Axis(NamedTuple):
    sizes: tuple[Dim, ...]
    """The size in each operand."""
    action: Any = None
    """What the operator does along it; None where it treats every index alike."""


class Form(NamedTuple):
    """An operator, freed from its rank."""

    operands: Sequence[Node]
    actions: dict[int, Any]
    build: Callable[[list[Node], list[Any]], Node]
    """Makes it anew from reshaped operands and the action on each of their axes."""
    join: Callable[[Any, Any, Dim], Any] = lambda outer, inner, inner_size: None
    """One action for two axes, or None where there is none."""
    separable: bool = False
    """Whether it may act on one axis after another."""

    def axes(self) -> list[Axis]:
        shapes = [x.type.shape or () for x in self.operands]
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return [Axis(sizes, self.actions.get(axis)) for axis, sizes in enumerate(columns)]

    def made(self, axes: Sequence[Axis]) -> Node:
        # An operand that is read twice stays one tensor.
        views = {x: view(x, [a.sizes[i] for a in axes]) for i, x in enumerate(self.operands)}
        return typed(self.build([views[x] for x in self.operands], [a.action for a in axes]))

    def merged(self, rank: int) -> list[Axis]:
        """The axes, merged from the front until there are `rank` or no more will merge."""
        axes = [a for a in self.axes() if a.action is not None or set(a.sizes) != {1}]
        index = 0
        while len(axes) > rank and index + 1 < len(axes):
            if joined := self._joined(axes[index], axes[index + 1]):
                axes[index : index + 2] = [joined]
                index = max(index - 1, 0)
            else:
                index += 1
        return axes

    def _joined(self, outer: Axis, inner: Axis) -> Axis | None:
        action = None
        if outer.action is None and inner.action is None:
            if [size == 1 for size in outer.sizes] != [size == 1 for size in inner.sizes]:
                return None
            # A dynamic axis may turn out to be 1, and so broadcast.
            if any(len(set(axis.sizes) - {1}) > 1 for axis in (outer, inner)):
                return None
            if len(self.operands) > 1 and None in (*outer.sizes, *inner.sizes):
                return None
        elif (action := self.join(outer.action, inner.action, inner.sizes[0])) is None:
            return None
        return Axis(tuple(map(dim.mul, outer.sizes, inner.sizes)), action)

    def padded(self, axes: list[Axis]) -> list[Axis]:
        return [Axis((1,) * len(self.operands))] * (PORTABLE_RANK - len(axes)) + axes


form_of: Table[Callable[[Any], Form | None]] = Table()


def _where(actions: list[Any]) -> list[int]:
    return [axis for axis, action in enumerate(actions) if action is not None]


def _alike(outer: Any, inner: Any, inner_size: Dim) -> Any:
    return outer if outer == inner else None


def _scaled(outer: Any, inner: Any, inner_size: Dim) -> Any:
    """For an action that is a list of lengths, and takes whole rows along."""
    if inner is None and isinstance(inner_size, int):
        return tuple(length * inner_size for length in outer)
    return None


@form_of(op.Elementwise)
def _elementwise(n: Node) -> Form:
    return Form([x for x in n.operands if x], {}, lambda xs, _: n.with_operands(xs))


@form_of(op.Softmax, op.LogSoftmax, op.L2Normalization)
def _rowwise(n: op.Rowwise) -> Form:
    return Form([n.x], {rank_of(n.x) - 1: "row"}, lambda xs, _: n.with_fields(x=xs[0]))


@form_of(op.FullyConnected)
def _dense(n: op.FullyConnected) -> Form | None:
    if not shape_of(n.x) or shape_of(n.x)[-1:] != shape_of(n.weights)[-1:]:
        return None
    return Form([n.x], {rank_of(n.x) - 1: "row"}, lambda xs, _: n.with_fields(x=xs[0]))


@form_of(op.BatchMatMul)
def _product(n: op.BatchMatMul) -> Form:
    rank = max(rank_of(n.x), rank_of(n.y))
    actions = {rank - 2: "rows", rank - 1: "columns"}
    return Form([n.x, n.y], actions, lambda xs, _: n.with_operands(xs))


@form_of(op.Reduce)
def _reduction(n: op.Reduce) -> Form | None:
    axes = named_axes(n)
    if not axes or rounds_as_image_mean(n, axes):
        return None
    rounds = n.type.quantization is not None and isinstance(n, op.Mean)  # unlike, with keep_dims

    def build(xs: list[Node], actions: list[Any]) -> Node:
        return n.with_fields(x=xs[0], axes=i32(_where(actions)), keep_dims=not rounds)

    exact = n.type.dtype.is_float or not (n.type.quantization or isinstance(n, op.Mean))
    return Form([n.x], dict.fromkeys(axes, "reduce"), build, _alike, exact)


@form_of(op.ArgMax, op.ArgMin, op.Cumsum, op.ReverseV2, op.Concatenation)
def _along_one_axis(n: Node) -> Form | None:
    def build(xs: list[Node], actions: list[Any]) -> Node:
        operands = [*xs, *n.operands[len(xs) :]]
        return n.with_operands(operands, **axis_field(n, _where(actions)))

    if (axis := named_axis(n)) is None:
        return None
    joins = isinstance(n, op.Concatenation)
    form = Form(data_operands(n), {axis: ()}, build)
    return form._replace(join=_from_outer) if joins else form


def _from_outer(outer: Any, inner: Any, inner_size: Dim) -> Any:
    return outer if inner is None else None


@form_of(op.Split, op.SplitV)
def _split(n: op.Split | op.SplitV) -> Form | None:
    def build(xs: list[Node], actions: list[Any]) -> Node:
        [axis] = _where(actions)
        if isinstance(n, op.Split):
            return n.with_fields(x=xs[0], axis=i32(axis))
        return n.with_fields(x=xs[0], axis=i32(axis), sizes=i32(actions[axis]))

    if not (axes := named_axes(n)):
        return None
    lengths = tuple((part.type.shape or ())[axes[0]] for part in n.results)
    fixed = all(isinstance(length, int) for length in lengths)
    return Form([n.x], {axes[0]: lengths}, build, _scaled) if fixed else None


@form_of(op.Padded)
def _pad(n: op.Padded) -> Form | None:
    def build(xs: list[Node], actions: list[Any]) -> Node:
        return n.with_fields(x=xs[0], paddings=i32(action or (0, 0) for action in actions))

    def join(outer: Any, inner: Any, inner_size: Dim) -> Any:
        return None if isinstance(n, op.MirrorPad) else _scaled(outer, inner, inner_size)

    if (amounts := ints(n.paddings)) is None:
        return None
    rows = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    return Form([n.x], {axis: row for axis, row in rows if any(row)}, build, join, True)


@form_of(op.Tile)
def _tile(n: op.Tile) -> Form | None:
    def build(xs: list[Node], actions: list[Any]) -> Node:
        return n.with_fields(x=xs[0], multiples=i32(1 if a is None else a for a in actions))

    if (multiples := ints(n.multiples)) is None:
        return None
    actions = {axis: times for axis, times in enumerate(multiples) if times != 1}
    return Form([n.x], actions, build, _from_outer, True)


@form_of(op.Gather)
def _gather(n: op.Gather) -> Form | None:
    def build(xs: list[Node], actions: list[Any]) -> Node:
        flat = view(n.indices, [n.indices.type.element_count])
        return n.with_fields(x=xs[0], indices=flat, axis=_where(actions)[0])

    return None if n.batch_dims else Form([n.x], {n.axis % max(1, rank_of(n.x)): "pick"}, build)


@form_of(op.Slice, op.StridedSlice)
def _slice(n: op.Slice | op.StridedSlice) -> Form | None:
    def join(outer: Span | None, inner: Span | None, size: Dim) -> Span | None:
        if outer is None or not isinstance(size, int):
            return None
        if outer.length == 1:
            return (inner or Span(0, size)).within(Span(outer.start * size, size))
        whole_rows = inner is None and outer.stride == 1
        return Span(outer.start * size, dim.mul(outer.length, size)) if whole_rows else None

    def build(xs: list[Node], actions: list[Any]) -> Node:
        spans = zip(actions, Section.whole(xs[0]).spans, strict=True)
        return required(sliced(Section(xs[0], tuple(cut or whole for cut, whole in spans))))

    if (section := section_of(n)) is None:
        return None
    return Form([n.x], {axis: section.spans[axis] for axis in section.cut_axes}, build, join, True)
