"""NonMaxSuppression: LiteRT's kernel, once for each image and class."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I64, cast, make, make_all
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.control import repeat
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32

_MAX_UNROLLED = 1024
_FAR = 1 << 23


def _corners(boxes: Node, count: m.Size, centred: bool) -> Node:
    """Boxes as corners. The kernel repeats an empty box, so each becomes a distant unit square."""
    first, second = make_all(op.Split(i32(2), boxes, num_splits=2))
    if centred:
        first, second = b.sub(first, reach := b.mul(second, 0.5)), b.add(first, reach)
    area = reduced(op.ReduceProd, b.absolute(b.sub(second, first)), [2])
    away = b.sub(-_FAR, m.unsqueeze(cast(m.iota(count), F32), [1]))
    squares = b.add(away, b.constant([0, 0, 1, 1], F32))
    return b.select(b.greater(area, 0), m.concat([first, second], 2), squares)


@lowers("NonMaxSuppression")
def non_max_suppression(n: Call) -> Node:
    images, classes, count = m.sizes_of(n.y)
    (overlap,) = n.numbers("iou_threshold") or [0]
    if not 0 <= overlap < 1:
        raise ModelError("its iou_threshold must be from 0 to less than 1")
    boxes = _corners(n.x, count, n["center_point_box"])
    most = m.as_int32(m.reshape(n.operand("max_output_boxes_per_class") or i32(0), []))
    most = b.clip(most, 0, count)
    # The kernel suppresses at the threshold, where ONNX does only above it.
    threshold = b.constant(max(np.nextafter(np.float32(overlap), np.float32(1)), 1e-30), F32)
    # It also takes equal scores in any order, so it is given sorted boxes and their ranks.
    scores, order = make_all(op.TopKV2(n.y, m.scalar(count)))
    ranks = b.sub(cast(m.scalar(count), F32), cast(m.iota(count), F32))
    lowest = n.operand("score_threshold")
    passes = b.greater(scores, m.reshape(lowest, [])) if lowest else b.equal(scores, scores)
    ranks = m.flatten(b.select(passes, ranks, 0), 2)
    fixed = [boxes, m.flatten(order, 2), ranks, most, threshold, m.scalar(classes)]
    total = m.product([images, classes])
    if isinstance(total, int) and 0 < total <= _MAX_UNROLLED:
        return cast(m.concat([_selected(i32(row), fixed) for row in range(total)], 0), I64)

    def condition(state: list[Node], fixed: list[Node]) -> list[Node]:
        return [b.less(state[0], m.sizes_of(fixed[1])[0])]

    def body(state: list[Node], fixed: list[Node]) -> list[Node]:
        row, found = state
        return [b.add(row, 1), make(op.Concatenation([found, _selected(row, fixed)]))]

    return cast(
        repeat("suppression", [i32(0), m.zeros([0, 3], most)], fixed, condition, body)[1], I64
    )


def _selected(row: Node, operands: list[Node]) -> Node:
    """The (image, class, box) triples of one image and class."""
    boxes, order, ranks, most, threshold, classes = operands
    image, kind, numbers = (
        b.floor_div(row, classes),
        b.floor_mod(row, classes),
        m.gather(order, row),
    )
    candidates = m.gather(m.gather(boxes, image), numbers), m.gather(ranks, row)
    kept, length = make_all(
        op.NonMaxSuppressionV4(*candidates, most, threshold, b.constant(0.5, F32))
    )
    chosen = m.gather(numbers, make(op.Slice(kept, i32([0]), m.vector([length]))))
    return b.add(b.mul(m.unsqueeze(chosen, [1]), i32([0, 0, 1])), m.vector([image, kind, 0]))
