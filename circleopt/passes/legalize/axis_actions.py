"""What each operator does along each axis, which says how its axes may merge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.axes import axis_field, named_axes, named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.quantization import data_operands, rounds_as_image_mean
from circleopt.analysis.strided_slice import Run, strided_slice_steps
from circleopt.builder.movement import reshape, reshape_sizes
from circleopt.nodes import Node, i32
from circleopt.nodes.dispatch import Table
from circleopt.shape_infer import typed
from circleopt.types import Dim, dim

PORTABLE_RANK = 4


class Inexpressible(Exception):
    """No constant can say a shape, or a quantized axis would be lost."""


def view(x: Node, shape: Sequence[Dim] | None) -> Node:
    """`x` under another shape, reading past the Reshapes that made it."""
    typed(x)
    while x.type.shape != tuple(shape or ()) and isinstance(x, op.View):
        if x.x.type.quantization != x.type.quantization:
            break
        x = x.x
    if (reshaped := reshape(x, shape)) is None:
        raise Inexpressible
    return reshaped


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
    return Form([n.x], {_rank(n.x) - 1: "row"}, lambda xs, _: n.with_fields(x=xs[0]))


@form_of(op.FullyConnected)
def _dense(n: op.FullyConnected) -> Form | None:
    if (
        not (n.x.type.shape and n.weights.type.shape)
        or n.x.type.shape[-1] != n.weights.type.shape[-1]
    ):
        return None
    return Form([n.x], {_rank(n.x) - 1: "row"}, lambda xs, _: n.with_fields(x=xs[0]))


@form_of(op.BatchMatMul)
def _product(n: op.BatchMatMul) -> Form:
    rank = max(_rank(n.x), _rank(n.y))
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

    return None if n.batch_dims else Form([n.x], {n.axis % max(1, _rank(n.x)): "pick"}, build)


def taken(n: op.Slice | op.StridedSlice) -> dict[int, range] | None:
    """The indices that a slice takes, along each axis of which it does not take all."""
    shape = n.x.type.shape or ()
    if isinstance(n, op.StridedSlice):
        runs = [run for run in strided_slice_steps(n) or () if run]
    else:
        bounds = zip(ints(n.begin) or (), ints(n.size) or (), shape, strict=False)
        runs = [Run(a, dim.sub(whole, a) if count < 0 else count, 1) for a, count, whole in bounds]
    ranges = {}
    for axis, (run, whole) in enumerate(zip(runs, shape, strict=False)):
        match run, whole:
            case Run(0, length, 1), _ if length == whole and whole is not None:
                pass
            case Run(int(start), int(length), stride), int() if length:
                ranges[axis] = range(start, start + length * stride, stride)
            case _:
                return None
    return ranges if len(runs) == len(shape) else None


def sliced(x: Node, ranges: list[range | None]) -> Node:
    """A Slice where that can say it, or else a StridedSlice."""
    begin = i32(0 if r is None else r.start for r in ranges)
    if all(r is None or r.step == 1 or len(r) == 1 for r in ranges):
        whole = reshape_sizes(x.type.shape) or [-1] * len(ranges)
        sizes = (size if r is None else len(r) for r, size in zip(ranges, whole, strict=True))
        return op.Slice(x, begin, i32(sizes))
    ends = [-1 if r is None else r[-1] + (1 if r.step > 0 else -1) for r in ranges]
    return op.StridedSlice(
        x,
        begin,
        i32(max(end, 0) for end in ends),
        i32(1 if r is None else r.step for r in ranges),
        end_mask=sum(1 << axis for axis, end in enumerate(ends) if end < 0),
    )


@form_of(op.Slice, op.StridedSlice)
def _slice(n: op.Slice | op.StridedSlice) -> Form | None:
    def join(outer: range | None, inner: range | None, size: Dim) -> range | None:
        if outer is None or not isinstance(size, int):
            return None
        first = outer.start * size
        if len(outer) == 1:
            inner = inner or range(size)
            return range(first + inner.start, first + inner.stop, inner.step)
        return range(first, outer.stop * size) if inner is None and outer.step == 1 else None

    ranges = taken(n)
    if ranges is None:
        return None
    return Form([n.x], ranges, lambda xs, actions: sliced(xs[0], actions), join, True)


def _rank(x: Node) -> int:
    return x.type.rank or 0
