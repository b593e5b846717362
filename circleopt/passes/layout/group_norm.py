"""Group normalization, which converters spell on a flattened image and so tie to channel-first."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.builder.movement import reshape
from circleopt.nodes import Const, Node, i32
from circleopt.passes.fuse.affine import f32
from circleopt.passes.fuse.formulas import number
from circleopt.rewriting.passes import rewrite
from circleopt.shape_infer import typed
from circleopt.types import DType, dim

_STEPS = (op.Add, op.Sub, op.Mul, op.Div, op.SquaredDifference, op.Square, op.Sqrt, op.Rsqrt)
_MOST_STEPS = 16
_MOST_CHANNELS = 1 << 14
_FEWEST_PIXELS = 16  # a smaller image has few bytes to transpose, and this adds operators


def _region(end: op.Reshape) -> tuple[op.Reshape, list[Node]] | None:
    """The Reshape from which `end` is computed, and the arithmetic that only `end` needs."""
    reached: list[Node] = [end.x]
    for n in reached:
        if isinstance(n, (*_STEPS, op.Mean)) and len(reached) <= _MOST_STEPS:
            operands = dict.fromkeys([n.x] if isinstance(n, op.Mean) else n.operands)
            reached += [x for x in operands if x and x not in reached and number(x) is None]
        elif not isinstance(n, op.Reshape):
            return None
    starts = [n for n in reached if isinstance(n, op.Reshape)]
    if len(starts) != 1 or any(user not in (end, *reached) for n in reached for user in n.users):
        return None
    return starts[0], [n for n in reached if n is not starts[0]]


def _group_size(mean: op.Mean, flat: Node, whole: Node) -> int | None:
    """How many channels lie in each of the rows that `mean` averages."""
    shape, image = flat.type.shape or (), whole.type.shape or ()
    axes = named_axes(mean) if isinstance(mean.axes, Const) and mean.keep_dims else None
    if not axes or mean.x.type.shape != shape or None in (*shape, *image):
        return None
    if any(size != 1 and axis not in axes for axis, size in enumerate(shape) if axis > min(axes)):
        return None
    _, channels, height, width = image
    size = dim.exact_div(dim.mul(*shape[min(axes) :]), dim.mul(height, width))
    if not isinstance(size, int) or not isinstance(channels, int) or channels > _MOST_CHANNELS:
        return None
    return size if size and channels % size == 0 else None


def _group_mean(x: Node, size: int) -> Node | None:
    """For each channel, the mean of its group."""
    match typed(x).type.shape:
        case [batch, int(channels), _, _] if channels % size == 0:
            pass
        case _:
            return None
    if size == channels:
        return op.Mean(x, i32([1, 2, 3]), keep_dims=True)
    means = typed(op.Mean(x, i32([2, 3]), keep_dims=True))
    if size == 1:
        return means
    if (rows := reshape(means, [batch, channels // size, size])) is None:
        return None
    spread = op.Gather(op.Mean(rows, i32([2])), i32(c // size for c in range(channels)), axis=1)
    return reshape(typed(spread), [batch, channels, 1, 1])


@rewrite(op.Reshape, inexact=True)
def unflatten_group_norm(n: op.Reshape) -> Node | None:
    """Normalize groups of channels on the image as it is, which then may be channel-last."""
    if n.type.rank != 4 or n.type.dtype is not DType.FLOAT32 or not isinstance(n.x, _STEPS):
        return None
    if (found := _region(n)) is None:
        return None
    flat, steps = found
    pixels = dim.mul(*(n.type.shape or ())[2:])
    image: Node | None = flat.x
    if flat.x.type != n.type:  # the Reshape that made the image may have merged with this one
        image = reshape(flat.x, n.type.shape) if isinstance(flat.x, op.Transpose) else None
    if image is None or (isinstance(pixels, int) and pixels < _FEWEST_PIXELS):
        return None
    sizes = {_group_size(step, flat, n) for step in steps if isinstance(step, op.Mean)}
    if len(sizes) != 1 or (size := sizes.pop()) is None or n.x.type.shape != flat.type.shape:
        return None
    moved: dict[Node, Node | None] = {flat: image}

    def on_image(step: Node) -> Node | None:
        if (value := number(step)) is not None:
            return moved.setdefault(step, f32(value))
        if step not in moved:
            if isinstance(step, op.Mean):
                x = on_image(step.x)
                moved[step] = x and _group_mean(x, size)
            else:
                operands = {name: on_image(getattr(step, name)) for name in step.operand_names}
                moved[step] = step.with_fields(**operands) if all(operands.values()) else None
        return moved[step]

    result = on_image(n.x)
    return result if result and typed(result).type.shape == n.type.shape else None
