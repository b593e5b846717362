"""Measuring and rearranging tensors, whether their sizes are known now or only at run time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise, zip_longest
from typing import TypeAlias

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of, inverse, moves_data
from circleopt.analysis.constants import stored_constant, values
from circleopt.builder import movement
from circleopt.builder.eager import (
    I32,
    I64,
    MAX_SIZE,
    Weights,
    add,
    cast,
    clip,
    constant,
    derived,
    equal,
    floor_mod,
    make,
    maximum,
    minimum,
    mul,
    number,
    select,
    sub,
)
from circleopt.errors import ModelError, ShapeError, printable
from circleopt.formats.onnx.refusals import NotKnown
from circleopt.formats.onnx.signs import is_non_negative
from circleopt.formats.onnx.unknown_sizes import is_made_up
from circleopt.nodes import Const, Node, i32
from circleopt.types import Dim, Shape, Type, dim

Size: TypeAlias = int | Node
"""A number, or an int32 scalar."""

_FREEZE = "fix the model's dynamic axes with --dim AXIS=SIZE or --input-shape"


def shape(x: Node) -> Shape:
    if x.type.shape is None:
        raise NotKnown(f"the rank of an operand is not known; {_FREEZE}")
    return x.type.shape


def rank(x: Node) -> int:
    return len(shape(x))


def static(size: Dim) -> int:
    """`size` as a number. Raises, with the option that fixes it, if it is dynamic."""
    if isinstance(size, int):
        return size
    if (names := dim.symbols(size)) and not is_made_up(size):
        options = " ".join(f"--dim {name}=SIZE" for name in names)
        raise ModelError(printable(f"it needs a fixed size where there is {size}; give {options}"))
    raise NotKnown(f"it needs a size that is known only at run time; {_FREEZE}")


def known(size: Size) -> Dim:
    return size if isinstance(size, int) else (values(size) or [None])[0]


def scalar(size: Size) -> Node:
    return i32(size) if isinstance(size, int) else size


def elements(vector: Node) -> list[Size]:
    """The elements of an integer vector whose length is known."""
    if isinstance(vector, Const):
        return [int(value) for value in vector.array.reshape(-1)]
    vector = reshape(cast(vector, I32), [-1])
    if (content := values(vector)) is None:
        raise NotKnown(f"the length of a list of sizes is not known, or too great; {_FREEZE}")
    return [v if isinstance(v, int) else _element(vector, i) for i, v in enumerate(content)]


def _element(x: Node, index: int) -> Node:
    """An element of a vector, read from its source if the vector only collects it."""
    while True:
        match x:
            case op.Pack(parts) if x.type.rank == 1:
                x, index = parts[index], 0
            case op.Concatenation(parts) if x.type.rank == 1 and x.type.static_shape:
                for x in parts:
                    if index < (length := static(shape(x)[0])):
                        break
                    index -= length
            case op.View(source) if source.type.rank in (0, 1) or isinstance(
                source, op.View | op.Gather
            ):
                x = source
            case op.Slice(source, Const(ints=[start])) if source.type.static_shape:
                x, index = source, index + start
            case op.Gather(source, Const(ints=[*places])) if source.type.rank == 1:
                x, index = source, places[index]
            case _:
                return x if x.type.rank == 0 else gather(reshape(x, [-1]), i32(index))


def measures(size: Size, x: Node, axis: int) -> bool:
    """Whether `size` is the size of this axis, read off `x` itself."""
    match size:
        case op.Gather(op.Shape(measured), index):
            return measured is x and number(index) == axis
    return False


def vector(sizes: Iterable[Size]) -> Node:
    sizes = list(sizes)
    if all(isinstance(size, int) for size in sizes):
        return i32(sizes)
    match sizes[0]:
        case op.Gather(whole) if whole.type.shape == (len(sizes),) and all(
            isinstance(size, op.Gather) and size.x is whole and number(size.indices) == i
            for i, size in enumerate(sizes)
        ):
            return whole
    return make(op.Pack([scalar(size) for size in sizes]))


def sizes_of(x: Node) -> list[Size]:
    if (fixed := x.type.static_shape) is not None:
        return list(fixed)
    measured: dict[Node, Node] = {}
    sizes: list[Size] = []
    for axis, size in enumerate(shape(x)):
        if not isinstance(size, int):
            source, axis = _first_with(size, x, axis)
            measured[source] = measured.get(source) or make(op.Shape(source))
        sizes.append(size if isinstance(size, int) else gather(measured[source], i32(axis)))
    return sizes


def _first_with(size: Dim, x: Node, axis: int) -> tuple[Node, int]:
    """The earliest tensor and axis of this size, so that reading it waits for no later operator."""
    while size is not None:
        operands = (x.op if isinstance(x, op.Out) else x).operands
        earlier = next((y for y in operands if y and size in (y.type.shape or ())), None)
        if earlier is None:
            break
        x, axis = earlier, shape(earlier).index(size)
    return x, axis


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    varying = [size for size in sizes if isinstance(size, Node)]
    return mul(reduce(mul, varying), fixed) if varying and fixed else fixed


def reshape(x: Node, sizes: Iterable[Size]) -> Node:
    """One size may be -1."""
    target = vector(sizes)
    if x.type.rank == 1 and values(target) == (-1,):
        return x
    source = x.x if isinstance(x, op.View) else x
    if (stored := stored_constant(x)) and isinstance(target, Const):
        wanted = make(op.Reshape(op.Input(type=x.type), target)).type.static_shape
        if wanted is not None and (type := _reshaped_type(stored, wanted)):
            return _stored_as(x, stored.with_fields(type=type))
    result = make(op.Reshape(source, target))
    after = shape(result)
    if after == x.type.shape and None not in after:
        return x
    fixed = movement.reshape(source, after)
    if fixed is source or not isinstance(fixed, op.Reshape):
        return fixed or result
    return make(fixed) if values(fixed.shape or x) != values(target) else result


def _stored_as(x: Node, stored: Const) -> Node:
    """`stored`, behind a Dequantize if `x` is one."""
    return make(op.Dequantize(stored)) if isinstance(x, op.Dequantize) else stored


def _reshaped_type(stored: Const, after: tuple[int, ...]) -> Type | None:
    """None if the new shape splits or merges the quantized axis."""
    quantization = stored.type.quantization
    if not (quantization and quantization.per_axis):
        return stored.type.with_shape(after)
    leading = math.prod(stored.shape[: quantization.axis])
    for axis, size in enumerate(after):
        if size == len(quantization.scales) and math.prod(after[:axis]) == leading:
            return Type(stored.type.dtype, after, quantization.along(axis))
    return None


def flatten(x: Node, *cuts: int) -> Node:
    """`x` with the axes before, between and after the cuts merged."""
    sizes, bounds = sizes_of(x), [0, *cuts, rank(x)]
    return reshape(x, [product(sizes[a:b]) for a, b in pairwise(bounds)])


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    places = sorted(axis_of(axis, rank(x) + len(axes)) for axis in axes)
    if movement.reshape_sizes(shape(x)) is None:
        return reduce(lambda x, axis: make(op.ExpandDims(x, i32(axis))), places, x)
    sizes = sizes_of(x)
    for axis in places:
        sizes.insert(axis, 1)
    return reshape(x, sizes)


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    places = sorted({axis_of(axis, rank(x)) for axis in axes})
    if places and (
        movement.reshape_sizes(shape(x)) is None or any(shape(x)[axis] != 1 for axis in places)
    ):
        return make(op.Squeeze(x, squeeze_dims=places))
    return reshape(x, [size for axis, size in enumerate(sizes_of(x)) if axis not in places])


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return unsqueeze(x, range(1, rank - axis_of(axis, rank)))


def transpose(x: Node, perm: Iterable[int]) -> Node:
    order = [axis_of(axis, rank(x)) for axis in perm]
    if sorted(order) != list(range(rank(x))):
        raise ShapeError(f"perm {order} does not reorder {rank(x)} axes")
    if (stored := stored_constant(x)) and moves_data(stored.shape, order):
        type, back = stored.type.permuted(order), inverse(order)
        moved = derived(stored, type, tuple(order), lambda: stored.array.transpose(order))
        if isinstance(moved.data, Weights):  # transposed back, it is the very same bytes again
            moved.data.derivatives[type, stored.type, back] = stored.data
        return _stored_as(x, moved)
    result = movement.transpose(x, order)
    return result if result is x or stored else make(result)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(rank(x)))
    order.insert(axis_of(destination, rank(x)), order.pop(axis_of(source, rank(x))))
    return transpose(x, order)


def channels_last(x: Node) -> Node:
    return move_axis(x, 1, -1)


def channels_first(x: Node) -> Node:
    return move_axis(x, -1, 1)


def gather(x: Node, indices: Node, axis: int = 0) -> Node:
    return make(op.Gather(x, indices, axis=axis))


def concat(parts: Sequence[Node], axis: int) -> Node:
    filled = [x for x in parts if shape(x)[axis_of(axis, rank(x))] != 0] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    return make(op.Concatenation(filled, axis=axis_of(axis, rank(filled[0]))))


def sliced(x: Node, cuts: Mapping[int, slice]) -> Node:
    """As Python slices, by axis. A start or stop may be a Size."""
    cuts, lengths = {axis_of(axis, rank(x)): cut for axis, cut in cuts.items()}, {}
    for axis, cut in cuts.items():
        cuts[axis], lengths[axis] = _within(cut, shape(x)[axis], shape(x))
    begin, count, plain = [0] * rank(x), [s if isinstance(s, int) else -1 for s in shape(x)], True
    for axis, cut in list(cuts.items()):
        size, bounds = shape(x)[axis], (cut.start, cut.stop)
        if isinstance(size, int) and not any(isinstance(bound, Node) for bound in bounds):
            taken = range(size)[cut]
            begin[axis], count[axis] = taken.start if taken else 0, len(taken)
            plain &= taken.step == 1 or len(taken) < 2
        elif (
            cut.step in (None, 1)
            and not cut.start
            and (cut.stop is None or (size is not None and known(cut.stop) == size))
        ):
            del cuts[axis]
        else:
            plain = False
    if plain:
        whole = all(count[axis] == shape(x)[axis] for axis in cuts)
        return x if whole else make(op.Slice(x, i32(begin), i32(count)))
    every = [cuts.get(axis, slice(None)) for axis in range(rank(x))]
    sizes = [lengths.get(axis) if axis in cuts else size for axis, size in enumerate(shape(x))]
    if isinstance(x, op.StridedSlice) and all(
        x.begin_mask & x.end_mask & 1 << axis and (values(x.strides) or ())[axis] == 1
        for axis in cuts
    ):  # exporters slice one axis at a time
        earlier = zip(*map(elements, (x.begin, x.end, x.strides)), strict=True)
        for axis, (start, stop, step) in enumerate(earlier):
            if axis not in cuts:
                first, last = x.begin_mask >> axis & 1, x.end_mask >> axis & 1
                every[axis] = slice(None if first else start, None if last else stop, step)
        x = x.x
    return make(
        op.StridedSlice(
            x,
            vector(cut.start or 0 for cut in every),
            vector(cut.stop or 0 for cut in every),
            i32(cut.step or 1 for cut in every),
            begin_mask=sum((cut.start is None) << i for i, cut in enumerate(every)),
            end_mask=sum((cut.stop is None) << i for i, cut in enumerate(every)),
            type=x.type.with_shape(sizes),
        )
    )


def _within(cut: slice, size: Dim, sizes: Shape) -> tuple[slice, Dim]:
    """A cut whose computed bounds provably lie inside the axis, and its length if so.

    A bound at a fixed distance from the end becomes a negative number, which delegates take.
    """
    bounds = [cut.start or 0, cut.stop]
    start, stop = known(bounds[0]), size if cut.stop is None else known(cut.stop)
    gaps = start, dim.sub(stop, start), dim.sub(size, stop)
    if cut.step not in (None, 1) or not all(is_non_negative(gap, sizes) for gap in gaps):
        return cut, None
    for index, place in enumerate((start, stop)):
        if isinstance(bounds[index], Node) and isinstance(back := dim.sub(place, size), int):
            bounds[index] = back or (None if index else bounds[index])
    return slice(*bounds), gaps[1]


def pad(x: Node, margins: Mapping[int, tuple[Size, Size]], value: Node | None = None) -> Node:
    """`x` with a margin before and after, by axis. A negative number crops."""
    rows = [margins.get(axis, (0, 0)) for axis in range(rank(x))]
    crops = [[min(m, 0) if isinstance(m, int) else 0 for m in row] for row in rows]
    if any(isinstance(m, Node) or m > 0 for row in rows for m in row):
        table = paddings([[max(m, 0) if isinstance(m, int) else m for m in row] for row in rows])
        if value is None or number(value) == 0:
            x = make(op.Pad(x, table))
        else:
            x = make(op.PadV2(x, table, reshape(value, [])))
    return sliced(x, {i: slice(-a, b or None) for i, (a, b) in enumerate(crops) if a or b})


def paddings(rows: Sequence[Sequence[Size]]) -> Node:
    return reshape(vector(margin for row in rows for margin in row), [len(rows), 2])


def iota(stop: Size, start: Size = 0) -> Node:
    return make(op.Range(scalar(start), scalar(stop), i32(1)))


def within(places: Node, size: Size, extension: str) -> Node:
    """Where the elements at `places` come from, on an axis that is extended as np.pad would."""
    last = sub(size, 1)
    if extension == "edge":
        return clip(places, 0, last)
    if extension == "wrap":
        return floor_mod(places, size)
    repeats_edge = int(extension == "symmetric")
    period = maximum(mul(add(last, repeats_edge), 2), 1)
    places = floor_mod(places, period)
    return minimum(places, sub(sub(period, repeats_edge), places))


def full(sizes: Iterable[Size], value: Node) -> Node:
    return make(op.Fill(vector(sizes), reshape(value, [])))


def zeros(sizes: Iterable[Size], like: Node) -> Node:
    return full(sizes, constant(0, like.type.dtype))


def broadcast_to(x: Node, sizes: Sequence[Size]) -> Node:
    wanted = tuple(map(known, sizes))
    if None not in wanted and len(sizes) >= rank(x):
        added = len(sizes) - rank(x)
        if wanted == (1,) * added + shape(x):
            return unsqueeze(x, range(added))
    return make(op.BroadcastTo(x, vector(sizes)))


def broadcast_sizes(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    def wider(a: Size, b: Size) -> Size:
        if known(b) == 1 or (isinstance(a, int) and a != 1 and isinstance(b, Node)):
            return a
        if isinstance(a, int) or isinstance(b, int) or known(a) == known(b) is not None:
            return b
        return select(equal(b, 1), a, b)

    return [wider(a, b) for a, b in zip_longest(first[::-1], second[::-1], fillvalue=1)][::-1]


def as_int32(x: Node) -> Node:
    """Positions as kernels want them. Those past the range, such as "the end", are clamped."""
    if x.type.dtype is I64 and not (isinstance(x, op.Cast) and x.x.type.dtype is I32):
        x = clip(x, -MAX_SIZE, MAX_SIZE)
    return cast(x, I32)
