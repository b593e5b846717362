"""Weights that are quantized in blocks: DequantizeLinear's, and onnxruntime's MatMulNBits."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import axis_of
from circleopt.analysis.constants import stored_constant
from circleopt.builder import eager as b
from circleopt.builder.blockwise import BLOCK_MULTIPLE, blockwise_int4
from circleopt.builder.eager import F32, I32, make
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.indexing import from_front
from circleopt.formats.onnx.lowerings.products import linear, matmul
from circleopt.formats.onnx.lowerings.quantized import WIDENED, dequantize
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.refusals import NotKnown
from circleopt.formats.onnx.table import OWN_DOMAIN, Call, lowers_contrib
from circleopt.nodes import Const, Node
from circleopt.types import DType, Quantization, Type
from circleopt.types.dtype import Array

_NOTE = (
    "4-bit layers run on LiteRT's blockwise kernel, which has float16 scales and rounds its "
    "operand to 8 bits; each layer's answer moves by about 0.5%"
)
_NEAREST = (
    "LiteRT's blockwise kernel takes only 4-bit integers in blocks of 32, 64, ...; other weights "
    "are stored as int8 where its steps are at least four times finer, and otherwise as float16"
)
_FINER = 1 / 4  # such steps add 3% to the error that the weights have already
_SCALE_RANGE = 1e-4, 6e4  # of the largest scale, for float16 to hold them
_ONE_SCALE_SPREAD = 8


class Blocks(NamedTuple):
    """A matrix [rows, depth] whose real values are scales * (values - zeros)."""

    values: Array
    """int16 [rows, blocks, block size]; the last block is padded."""
    scales: Array
    zeros: Array
    """Both [rows, blocks]."""
    depth: int

    def real(self) -> Array:
        real: Array = (self.values - self.zeros[..., None]) * self.scales[..., None]
        return real.reshape(len(real), -1)[:, : self.depth]

    def as_int4(self) -> tuple[op.Encoded, Array] | None:
        """LiteRT's weights, and the offset [rows, blocks] that they lack.

        LiteRT has neither zero points nor negative scales, which onnxruntime uses for half of all
        blocks. The offset is 0 for each block that fits without.
        """
        largest, (low, high) = np.abs(self.scales).max(), _SCALE_RANGE
        if self.values.shape[2] % BLOCK_MULTIPLE or not low <= largest <= high:
            return None
        signs = np.sign(self.scales).astype(np.int16)
        values, zeros = self.values * signs[..., None], self.zeros * signs
        if (np.ptp(values, axis=2) > 15).any():
            return None
        shifts = np.round(zeros).clip(values.max(2) - 7, values.min(2) + 8).astype(np.int16)
        stored = (values - shifts[..., None]).reshape(len(values), -1)
        return blockwise_int4(stored, np.abs(self.scales)), (shifts - zeros) * np.abs(self.scales)


def _stored(n: Call, blocks: Blocks) -> tuple[op.Encoded, Array] | None:
    if (found := blocks.as_int4()) is None:
        return None
    weights, offsets = found
    digest = hashlib.sha256(bytes(weights.data or b"") + np.abs(blocks.scales).tobytes())
    digest.update(repr(blocks.values.shape).encode())
    first = n.scope.conversion.encoded.setdefault(digest.digest(), weights)
    return op.Encoded(data=first.data, type=first.type), offsets


def _int8(matrix: Array) -> Const:
    peaks = np.abs(matrix).max(1, keepdims=True)
    if peaks.max() <= _ONE_SCALE_SPREAD * np.median(peaks):
        peaks = peaks.max(keepdims=True)
    scales = np.where(peaks > 0, peaks / 127, 1)
    type = Type(DType.INT8, None, Quantization(scales.reshape(-1).tolist()))
    return Const(np.round(matrix / scales), type=type)


def _nearest(n: Call, matrix: Array, steps: Array | None = None) -> Node:
    """Weights that the blockwise kernel cannot take, in the fewest bits that keep their precision.

    `steps` lie between the values that the file could hold. Without them int8 is ruled out.
    """
    n.scope.conversion.notes.add(_NEAREST)
    if steps is not None and np.isfinite(matrix).all():
        stored = _int8(matrix)
        assert stored.type.quantization is not None
        if _rms(np.array(stored.type.quantization.scales)) <= _FINER * _rms(steps):
            return stored
    if _SCALE_RANGE[0] * 1e2 <= np.abs(matrix).max() <= _SCALE_RANGE[1]:
        return make(op.Dequantize(b.constant(matrix, DType.FLOAT16)))
    return b.constant(matrix, F32)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _product(n: Call, x: Node, blocks: Blocks, bias: Node | None) -> Node:
    """x times the transposed matrix. The offsets multiply the sums of x over each block."""
    if (found := _stored(n, blocks)) is None:
        return linear(x, _nearest(n, blocks.real(), blocks.scales), bias)
    if isinstance(depth := m.shape(x)[-1], int) and depth != blocks.depth:
        raise ShapeError(f"{x.type} cannot be multiplied by weights of depth {blocks.depth}")
    n.scope.conversion.notes.add(_NOTE)
    (weights, offsets), (_, count, size) = found, blocks.values.shape
    x = m.pad(x, {m.rank(x) - 1: (0, count * size - blocks.depth)})
    result = linear(x, weights, bias)
    if offsets.any():
        sums = reduced(op.Sum, m.reshape(x, [*m.sizes_of(x)[:-1], count, size]), [-1], keep=False)
        result = b.add(result, linear(sums, _int8(offsets)))
    return result


def _rows(n: Call, indices: Node, blocks: Blocks) -> Node:
    indices = from_front(indices, len(blocks.values))
    if (found := _stored(n, blocks)) is None:
        return m.gather(_nearest(n, blocks.real()), indices)
    (table, offsets), flat = found, m.flatten(b.cast(indices, I32))
    _, count, size = blocks.values.shape
    rows = make(op.EmbeddingLookup(flat, table, type=Type(F32)))
    if offsets.any():
        added = b.cast(m.gather(b.constant(offsets[..., None], DType.FLOAT16), flat), F32)
        rows = m.reshape(b.add(m.reshape(rows, [-1, count, size]), added), [-1, count * size])
    return m.reshape(m.sliced(rows, {1: slice(blocks.depth)}), [*m.sizes_of(indices), blocks.depth])


def _array(n: Call, name: str) -> Array | None:
    """The values of a constant operand, or None if it is left out."""
    if (x := n.operand(name)) is None:
        return None
    if (stored := _plain_constant(x)) is None:
        raise NotKnown(f"its {name!r} must be a constant; export the model with it as one")
    return stored.array


def _plain_constant(x: Node) -> Const | None:
    return stored if (stored := stored_constant(x)) and not stored.type.quantization else None


def _blocks(values: Array, scales: Array, zeros: Array | int, size: int) -> Blocks:
    rows, depth = values.shape
    padded = np.pad(values.astype(np.int16), [(0, 0), (0, -depth % size)], "edge")
    shape = rows, padded.shape[1] // size
    zeros = np.broadcast_to(np.asarray(zeros, np.float32), shape)
    return Blocks(
        padded.reshape(*shape, size), scales.astype(np.float32).reshape(shape), zeros, depth
    )


def _unpacked(packed: Array, bits: int, rows: int, count: int) -> Array:
    """onnxruntime packs each row into bytes of its own, lowest bits first."""
    fields = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(rows, -1)[:, :count]


@lowers_contrib(
    "MatMulNBits",
    "A B scales zero_points? g_idx? bias?",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
)
def matmul_n_bits(n: Call) -> Node:
    bits, rows, depth, size = n.choice("bits", 2, 4, 8), n["N"], n["K"], n["block_size"]
    packed, scales, zeros = (_array(n, name) for name in ("B", "scales", "zero_points"))
    if (
        packed is None
        or scales is None
        or not all(each and each > 0 for each in (rows, depth, size))
    ):
        raise ModelError("it needs weights, scales, and a positive K, N and block_size")
    groups = _array(n, "g_idx")
    if groups is not None and not np.array_equal(groups[:depth], np.arange(depth) // size):
        raise ModelError("its g_idx reorders the blocks; quantize without desc_act")
    count, points = -(-depth // size), 1 << bits - 1
    if zeros is not None:
        packs = zeros.dtype == np.uint8
        zeros = _unpacked(zeros, bits, rows, count) if packs else zeros.reshape(rows, count)
    values = _unpacked(packed, bits, rows, depth)
    blocks = _blocks(values, scales, points if zeros is None else zeros, size)
    return _product(n, n.x, blocks, n.operand("bias"))


# bitsandbytes' two codes, FP4 and NF4: what each 4-bit number stands for, in its block's peaks.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
_CODES = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


@lowers_contrib(
    "MatMulBnb4", "A B absmax", K=int, N=int, block_size=int, quant_type=int, transB=1,
    training_mode=0,
)  # fmt: skip
def matmul_bnb4(n: Call) -> Node:
    """The blocks run through the whole matrix, and the high bits of a byte come first."""
    n.choice("transB", 1)
    code, rows, depth, size = _CODES[n.choice("quant_type", 0, 1)], n["N"], n["K"], n["block_size"]
    packed, peaks = _array(n, "B"), _array(n, "absmax")
    if packed is None or peaks is None or min(rows or 0, depth or 0, size or 0) < 1:
        raise ModelError("it needs weights, peaks, and a positive K, N and block_size")
    values = code[np.stack([packed >> 4, packed & 15], -1).reshape(-1)[: rows * depth]]
    matrix = values * peaks.reshape(-1)[np.arange(rows * depth) // size]
    return linear(n.x, _nearest(n, matrix.reshape(rows, depth), peaks / 8))


@lowers_contrib(
    "GatherBlockQuantized",
    "data indices scales* zero_points?",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def gather_block_quantized(n: Call) -> Node:
    values, scales, zeros = (_array(n, name) for name in ("data", "scales", "zero_points"))
    assert values is not None and scales is not None
    if values.ndim != 2 or n["gather_axis"] % 2 or not n["quantize_axis"] % 2:
        raise ModelError("only the rows of a matrix with blocks along each row can be gathered")
    points: Array | int = 0 if zeros is None else zeros
    if n.x.type.dtype is DType.UINT8:
        bits, rows = n.choice("bits", 2, 4, 8), len(values)
        values = _unpacked(values, bits, rows, values.shape[1] * 8 // bits)
        points = 1 << bits - 1 if zeros is None else _unpacked(zeros, bits, rows, scales.shape[1])
    return _rows(n, n.y, _blocks(values, scales, points, n["block_size"]))


_FUSED = {"domain": OWN_DOMAIN, "axis": 1, "block_size": int, "transposed": 0}


@lowers_contrib("BlockMatMul", "x weights scale* zero? bias?", **_FUSED)
@lowers_contrib("BlockGather", "x weights scale* zero? bias?", **_FUSED)
def dequantized_in_blocks(n: Call) -> Node:
    """A DequantizeLinear with a block size, perhaps a Transpose, and the operator after them."""
    weights, zero, bias = n.y, n.operand("zero"), n.operand("bias")
    axis, gathers = axis_of(n["axis"], m.rank(weights)), n.op_type == "BlockGather"
    # The axis of the stored matrix along which the kernel reads a row.
    depth_axis = int(gathers != bool(n["transposed"]))
    constant = all(map(_plain_constant, filter(None, (weights, n.operand("scale"), zero))))
    if constant and m.rank(weights) == 2 and axis == depth_axis and weights.type.dtype.is_integer:
        values, scales, zeros = (
            array if array is None or axis else array.T
            for array in (_array(n, name) for name in ("weights", "scale", "zero"))
        )
        assert values is not None and scales is not None
        if weights.type.dtype.bits <= 8:
            blocks = _blocks(values, scales, 0 if zeros is None else zeros, n["block_size"])
            return _rows(n, n.x, blocks) if gathers else _product(n, n.x, blocks, bias)
    n.scope.conversion.notes.add(WIDENED)
    real = dequantize(weights, n.required("scale"), zero, axis, n["block_size"])
    real = m.transpose(real, range(m.rank(real))[::-1]) if n["transposed"] else real
    if gathers:
        return m.gather(real, from_front(n.x, m.sizes_of(real)[0]))
    return b.add(matmul(n.x, real), bias) if bias else matmul(n.x, real)
