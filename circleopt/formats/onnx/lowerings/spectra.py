"""Fourier transforms as products with a matrix, which every device can run."""

from __future__ import annotations

import numpy as np

from circleopt.analysis.axes import axis_of
from circleopt.builder import eager as b
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.convolutions import convolved
from circleopt.formats.onnx.lowerings.products import linear
from circleopt.formats.onnx.lowerings.windows import MAX_STEP, Window
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node
from circleopt.types.dtype import Array

MAX_LENGTH = 4096


def _matrix(length: int, inputs: int, outputs: int, parts: int) -> Array:
    """[outputs, 2, inputs, parts], where the parts of a number are real and imaginary."""
    if not 0 < length <= MAX_LENGTH or parts not in (1, 2):
        raise ModelError(f"it takes 1 to {MAX_LENGTH} numbers of 1 or 2 parts, not {length}")
    angles = np.outer(np.arange(outputs), np.arange(inputs)) % length * (2 * np.pi / length)
    cos, sin = np.cos(angles), np.sin(angles)
    if parts == 1:
        # The outermost bins are real, and a negative one has the phase +pi. Exported atan2 asks
        # for an imaginary part above zero for that, so it gets one far below any rounding.
        real = np.arange(outputs) * 2 % length == 0
        sin[real] = cos[real] * 2.0**-40
    return np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 3, 1)[..., :parts]


@lowers("DFT")
def dft(n: Call) -> Node:
    (axis,) = n.numbers("axis") or [-2]
    axis = axis_of(axis, m.rank(n.x))
    x = m.move_axis(n.x, axis, -2)
    count, parts = map(m.static, m.shape(x)[-2:])
    to_real = n["onesided"] and n["inverse"]
    (length,) = n.numbers("dft_length") or [2 * (count - 1) if to_real else count]
    bins = length // 2 + 1 if n["onesided"] else length
    count = min(count, bins if to_real else length)
    matrix = _matrix(length, count, length if to_real else bins, parts)
    if n["inverse"]:
        matrix = matrix * np.array([[[1, -1]], [[-1, 1]]])[..., :parts] / length
    if to_real:  # each bin but the outermost also stands for its mirror image
        matrix = matrix[:, :1] * np.where(np.arange(count) * 2 % length, 2, 1)[:, None]
    rows = m.flatten(m.sliced(x, {-2: slice(count)}), m.rank(x) - 2)
    result = linear(rows, b.constant(matrix.reshape(-1, count * parts), b.F32))
    return m.move_axis(m.reshape(result, [*m.sizes_of(x)[:-2], *matrix.shape[:2]]), -2, axis)


@lowers("STFT")
def stft(n: Call) -> Node:
    x, window = n.x if m.rank(n.x) == 3 else m.unsqueeze(n.x, [2]), n.operand("window")
    (step,) = n.numbers("frame_step") or []
    if not 0 < step <= MAX_STEP:
        raise ModelError(f"its frame_step must be from 1 to {MAX_STEP}")
    (length,) = n.numbers("frame_length") or [
        m.static(m.shape(window)[0] if window else m.shape(x)[1])
    ]
    bins, parts = length // 2 + 1 if n["onesided"] else length, m.static(m.shape(x)[2])
    matrix = _matrix(length, length, bins, parts).reshape(-1, length, parts)
    weights: Node = b.constant(matrix.transpose(0, 2, 1), b.F32)
    weights = b.mul(weights, window) if window else weights
    result = convolved(x, weights, None, [Window(length, step)], groups=1)
    return m.reshape(result, [*m.sizes_of(result)[:2], bins, 2])
