"""Moves that rearrange elements."""

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import inverse
from circleopt.nodes import Const, i32
from circleopt.shape_infer import typed
from circleopt.types import DType, dim
from tests.fuzzing.grower import fixed, move, need, shape_of

RANKED = range(1, 6)


@move(7, ranks=RANKED)
def transpose(g, x, shape):
    return op.Transpose(x, i32(g.perm(len(shape))), **g.rescaled(x, 0.03))


@move(14, ranks=range(2, 6))
def between_transposes(g, x, shape):
    perm = g.perm(len(shape))
    y = g.transposed(x, perm)
    for _ in range(g.pick([1, 1, 1, 2, 3])):
        y = g.step(y)
    rank = y.type.rank
    need(1 <= rank <= 5)
    return g.transposed(y, inverse(perm) if rank == len(perm) and g.chance(0.8) else g.perm(rank))


def reshaped(g, x, target):
    """A Reshape to `target`, spelled with numbers, a -1, or sizes measured at run time."""
    shape, open_axes = shape_of(x), [a for a, size in enumerate(target) if not fixed(size)]
    if len(open_axes) > 1 or (open_axes and g.chance(0.3)):
        return typed(op.Reshape(x, _measured(g, x, shape, target)))
    sizes = [size if fixed(size) else -1 for size in target]
    if sizes and not open_axes and g.chance(0.25):
        sizes[g.pick(range(len(sizes)))] = -1
    if sizes and g.chance(0.08):
        return typed(op.Reshape(x, new_shape=sizes))
    return typed(op.Reshape(x, i32(sizes), **g.rescaled(x, 0.02)))


def _measured(g, x, shape, target):
    measure, parts = op.Shape(x), []
    for size in target:
        if fixed(size) or size not in shape:
            parts.append(i32(size if fixed(size) else -1))
        elif g.chance(0.5):
            parts.append(op.Gather(measure, i32(shape.index(size))))
        else:
            at = shape.index(size)
            bounds = i32([at]), i32([at + 1]), i32([1])
            parts.append(op.StridedSlice(measure, *bounds, shrink_axis_mask=1))
    return op.Pack(parts)


def regrouped(g, shape):
    """The same elements in other axes: some merged, some split, ones put in and left out."""
    sizes = []
    for size in shape:
        factors = [f for f in (2, 3, 4) if fixed(size) and size % f == 0 and size > f]
        if sizes and g.chance(0.3):
            sizes[-1] = dim.mul(sizes[-1], size)
        elif factors and g.chance(0.35):
            factor = g.pick(factors)
            sizes += g.shuffled([factor, size // factor])
        elif size != 1 or g.chance(0.6):
            sizes.append(size)
        if g.chance(0.1):
            sizes.append(1)
    return sizes


@move(8)
def reshape(g, x, shape):
    target = g.shuffled(shape) if g.chance(0.15) else regrouped(g, shape)
    need(len(target) <= 5)
    return reshaped(g, x, target)


@move(5)
def between_reshapes(g, x, shape):
    y = g.step(reshape(g, x, shape))
    return reshaped(g, y, shape if y.type.element_count == x.type.element_count else [-1])


@move(4, ranks=range(2, 6))
def transposes_across_reshapes(g, x, shape):
    for _ in range(g.between(1, 2)):
        x = g.transposed(x, g.perm(len(shape)))
        x = reshape(g, x, shape_of(x))
        need(shape := shape_of(x))
    return g.transposed(x, g.perm(len(shape)))


@move(3, ranks=range(5))
def unit_axes(g, x, shape):
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    if ones and g.chance(0.6):
        axes = [g.spelled(axis, len(shape)) for axis in g.some(ones)]
        return op.Squeeze(x, squeeze_dims=axes or None)
    axis = g.spelled(g.between(0, len(shape)), len(shape) + 1)
    return op.Pack([x], axis=axis) if g.chance(0.3) else op.ExpandDims(x, i32(axis))


def _span(g, size):
    begin = g.between(0, size - 1) if fixed(size) else 0
    return begin, g.between(begin + 1, size) if fixed(size) else None


@move(4, ranks=RANKED)
def slice_(g, x, shape):
    spans = [_span(g, size) if g.chance(0.4) else (0, None) for size in shape]
    sizes = [
        (size - begin if fixed(size) and g.chance(0.7) else -1) if end is None else end - begin
        for (begin, end), size in zip(spans, shape, strict=True)
    ]
    dtype = np.int64 if g.chance(0.1) else np.int32
    return op.Slice(x, Const(np.array([b for b, _ in spans], dtype)), Const(np.array(sizes, dtype)))


@move(5, ranks=RANKED)
def strided_slice(g, x, shape):
    rows, masks = [], dict.fromkeys(["begin", "end", "ellipsis", "new_axis", "shrink_axis"], 0)

    def add(row, *flags):
        for flag in flags:
            masks[flag] |= 1 << len(rows)
        rows.append(row)

    sizes = list(shape)
    if g.chance(0.08) and len(sizes) > 1:
        add((0, 0, 1), "ellipsis")
        del sizes[: g.between(1, len(sizes) - 1)]  # LiteRT misreads one that covers no axis
    elif len(shape) < 5 and g.chance(0.08):
        add((0, 0, 1), "new_axis")
    for size in sizes:
        begin, end = _span(g, size)
        style = g.pick(["all", "all", "all", "span", "span", "step", "reverse", "one"])
        if style == "one":
            at = g.spelled(begin, size) if fixed(size) else 0
            add((at, at + 1, 1), "shrink_axis")
        elif style == "reverse":
            add((0, 0, g.pick([-1, -1, -2])), "begin", "end")
        elif style == "all" or end is None:
            stride = 2 if style == "step" else 1
            if g.chance(0.5):
                add((g.between(0, 1), g.between(0, 1), stride), "begin", "end")
            else:
                add((0, size if fixed(size) and g.chance(0.7) else 2**31 - 1, stride))
        else:
            stop = end + g.pick([0, 0, 3]) if end == size else g.spelled(end, size)
            add((g.spelled(begin, size), stop, 1 if style == "span" else g.between(2, 3)))
    options = {f"{name}_mask": mask for name, mask in masks.items()}
    return op.StridedSlice(x, *map(i32, zip(*rows, strict=True)), **options)


@move(4, "float quantized int", RANKED)
def pad(g, x, shape):
    rows = [[g.between(0, 2), g.between(0, 2)] if g.chance(0.4) else [0, 0] for _ in shape]
    return padded(g, x, rows)


def padded(g, x, rows):
    paddings = Const(np.array(rows, np.int64 if g.chance(0.1) else np.int32))
    if g.chance(0.12):
        pairs = zip(rows, shape_of(x), strict=True)
        need(all(not any(row) or (fixed(size) and max(row) < size) for row, size in pairs))
        return op.MirrorPad(x, paddings, mode=g.pick(op.MirrorPadMode))
    if g.chance(0.2):
        return op.PadV2(x, paddings, g.constant(x.type, g.pick([[], [1]])))
    return op.Pad(x, paddings)


def _resized(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]


@move(5, ranks=RANKED)
def concatenation(g, x, shape):
    axis, parts = g.pick(range(len(shape))), [x]
    for _ in range(g.pick([0, 1, 1, 1, 2])):
        other = _resized(shape, axis, g.between(1, 3) if g.chance(0.5) else shape[axis])
        constant = fixed(*other) and g.chance(0.25)
        parts.append(g.constant(x.type, other) if constant else g.partner(x, other))
    return op.Concatenation(g.shuffled(parts), axis=g.spelled(axis, len(shape)))


@move(5, "float quantized int", RANKED)
def take_apart(g, x, shape):
    """Split, Unpack or slices; then one part, or the parts joined again."""
    axis = g.pick(axis for axis, size in enumerate(shape) if fixed(size) and size <= 8)
    size, spelled = shape[axis], g.spelled(axis, len(shape))
    cuts = [0, *g.some(range(1, size), 0.4), size]
    lengths = np.diff(cuts).tolist()
    style = g.pick(["split", "split_v", "unpack", "slices"])
    if style == "split":
        count = g.pick(n for n in range(1, 5) if size % n == 0)
        parts = op.Split(i32(spelled), x, num_splits=count).results
    elif style == "split_v":
        lengths[g.pick(range(len(lengths)))] = g.pick([-1, None, None])
        given = [n or cuts[i + 1] - cuts[i] for i, n in enumerate(lengths)]
        parts = op.SplitV(x, i32(given), i32(spelled), num_splits=len(given)).results
    elif style == "unpack":
        need(x.type.dtype is not DType.INT64)
        parts = op.Unpack(x, num=size, axis=spelled).results
    else:
        begins = [i32(_resized([0] * len(shape), axis, cut)) for cut in cuts]
        counts = [i32(_resized([-1] * len(shape), axis, length)) for length in lengths]
        parts = [op.Slice(x, *bounds) for bounds in zip(begins, counts, strict=False)]
    parts = list(map(typed, parts))
    if g.chance(0.3):
        return g.pick(parts)
    parts = [g.step(part) if g.chance(0.2) else part for part in parts]
    parts = g.shuffled(parts) if g.chance(0.25) else parts[g.chance(0.15) :]
    need(len({(part.type.dtype, part.type.quantization) for part in parts}) == 1)
    join = op.Pack if style == "unpack" and g.chance(0.8) else op.Concatenation
    need(join is op.Pack or parts[0].type.rank)
    return join(parts, axis=g.near(axis, 0, -1))


@move(1, "float quantized int", range(5))
def pack(g, x, shape):
    parts = [x, *(g.partner(x) for _ in range(g.between(1, 2)))]
    return op.Pack(parts, axis=g.spelled(g.between(0, len(shape)), len(shape) + 1))


@move(3, ranks=RANKED)
def gather(g, x, shape):
    axis = g.pick(axis for axis, size in enumerate(shape) if fixed(size))
    size = shape[axis]
    indices = g.pick(
        [
            np.arange(*_span(g, size)),
            np.arange(size)[:: g.pick([1, 2, -1])],
            np.array(g.shuffled(range(size))),
            g.numbers.integers(0, size, g.pick([(), (1,), (3,), (2, 2), (1, 2)])),
        ]
    )
    indices = np.asarray(indices, np.int64 if g.chance(0.3) else np.int32)
    need(len(shape) + indices.ndim <= 6)
    if axis == 0 and g.chance(0.4):
        depth = g.between(1, min(len(shape), 2))
        need(fixed(*shape[:depth]))
        columns = [indices, indices * g.between(0, 1) % shape[depth - 1]][:depth]
        return op.GatherNd(x, Const(np.stack(columns, -1)))
    return op.Gather(x, Const(indices), axis=g.spelled(axis, len(shape)))


@move(3, ranks=range(5))
def repeat(g, x, shape):
    """Tile or BroadcastTo, often for an operator that would broadcast anyway."""
    if shape and g.chance(0.4) and x.type.dtype is not DType.INT16:
        y = typed(op.Tile(x, i32(g.pick([1, 1, 2, 3]) for _ in shape)))
    else:
        need(fixed(*shape))
        wide = [g.between(1, 3) if size == 1 else size for size in [1] * g.between(0, 1) + [*shape]]
        need(wide)
        y = typed(op.BroadcastTo(x, i32(wide)))
    if y.type.dtype is DType.BOOL or g.chance(0.4):
        return y
    return g.either_way(g.pick([op.Add, op.Mul, op.Maximum]), y, g.operand(y))


@move(1, "float int", RANKED)
def reverse(g, x, shape):
    return op.ReverseV2(x, i32([g.spelled(g.pick(range(len(shape))), len(shape))]))


@move(1, "float int", [4])
def blocks(g, x, shape):
    need(fixed(*shape[1:]))
    first, second = g.shuffled([op.DepthToSpace, op.SpaceToDepth])
    y = first(x, block_size=2)
    return second(y, block_size=2) if g.chance(0.3) else y
