"""Making nodes eagerly: typed at once, folded where constant, and of dtypes that kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.errors import ModelError
from circleopt.evaluate import evaluate
from circleopt.nodes import Const, Node
from circleopt.shape_infer import inferred_types
from circleopt.shape_infer.contents import content_of
from circleopt.shape_infer.engine import settle
from circleopt.targets.litert_kernels import data_operand, takes
from circleopt.types import Blob, DType, Type
from circleopt.types.limits import MAX_RANK, MAX_TENSOR_BYTES

Operand: TypeAlias = Node | float
"""A Python number stands for a scalar of the other operand's dtype."""

F32, I32, I64, BOOL = DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL
OTHER_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64)
"""Kernels are few for these, so they are computed in float32."""

MAX_SIZE = (1 << 31) - 1  # of one axis, which a flatbuffer stores as an int32
_FOLDS_UP_TO = 16 << 20  # bytes of operands; what is larger is left to the passes
_GROWS_UP_TO = 64 << 10
_SMALL = 1 << 24  # a number that may take part in the arithmetic of sizes
_MAX_SIZE_OPERATORS = 256  # a longer computation is not searched, and keeps its dtype

U64 = DType.UINT64
_WRAPPING = (op.Add, op.Sub, op.Mul, op.Sum, op.Concatenation, op.Gather, op.Split, op.SplitV)
_ORDERING = (op.Comparison, op.Maximum, op.Minimum, op.ReduceMax, op.ReduceMin, op.TopKV2)
_SHUFFLING = (op.Transpose, op.Slice, op.StridedSlice)
_WIDER = {
    **dict.fromkeys((BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), I32),
    **dict.fromkeys(OTHER_FLOATS, F32),
    DType.UINT32: I64,
}
CASTABLE = frozenset((*_WIDER, F32, I32, I64))

# The kernels of these give the largest float where ONNX has an infinity.
_UNCLAMPED: dict[type, Callable[..., Any]] = {
    op.Add: np.add, op.Sub: np.subtract, op.Mul: np.multiply, op.Div: np.divide,
}  # fmt: skip


class Weights(Blob):
    """Bytes that remember what was `derived` from them, so that it is stored once."""

    __slots__ = ("derivatives",)

    def __init__(self, data: bytes | memoryview) -> None:
        super().__init__(data)
        self.derivatives: dict[Hashable, Blob] = {}


def checked(type: Type) -> Type:
    """`type`, if a file can hold such a tensor."""
    if (type.rank or 0) > MAX_RANK:
        raise ModelError(f"rank {type.rank} is past the limit of {MAX_RANK}")
    sizes = [size for size in type.shape or () if isinstance(size, int)]
    if not all(0 <= size <= MAX_SIZE for size in sizes) or type.byte_count() > MAX_TENSOR_BYTES:
        raise ModelError(f"a tensor cannot have the size {type}")
    return type


def is_size(x: Node) -> bool:
    """Whether `x` is computed from shapes and small numbers alone, and so fits an int32."""
    found = [x]
    for node in found:
        if isinstance(node, op.Cast) and node.type.dtype is I64:
            node = node.x
        if node.type.dtype is not I32 or len(found) > _MAX_SIZE_OPERATORS:
            return False
        if not (isinstance(node, op.Shape) or (node.content and None not in node.content)):
            if not (operands := _size_operands(node.op if isinstance(node, op.Out) else node)):
                return False
            found += [each for each in operands if each not in found]
    return True


def _size_operands(node: Node) -> list[Node]:
    """The operands that must be sizes for the result to be one; none if it cannot be."""

    def small(x: Node) -> bool:
        return isinstance(x, Const) and x.ints is not None and all(abs(i) < _SMALL for i in x.ints)

    data = [x for x in node.operands if x and x.type.dtype is not BOOL]
    if not all(x.type.dtype.is_integer for x in data) or isinstance(node, op.Calling | op.Shape):
        return []
    grows = isinstance(node, op.Mul | op.Pow | op.Cumsum | op.Sum | op.ReduceProd)
    if grows and any(x.type.static_shape is None for x in data):
        return []  # over a range of positions, as in a hash, these may need all 64 bits
    return [x for x in data if not small(x)]


def make(node: Node) -> Node:
    return make_all(node)[0]


def make_all(node: Node) -> list[Node]:
    """The results of a new node whose operands are made, or nodes that give the same values."""
    for result, inferred in zip(node.results, inferred_types(node) or (), strict=True):
        type = checked(settle(result.type, inferred))
        vars(result).update(type=type, content=content_of(result, type))
    if folded := _folded(node):
        return folded
    sizes = _size_operands(node)
    on_sizes = bool(sizes) and all(map(is_size, sizes))
    if on_sizes and isinstance(node, _SHUFFLING) and (gathered := _gathered(node)):
        return [gathered]
    data, cls = data_operand(node), node.__class__
    if data is not None and not data.type.quantization:
        dtype = data.type.dtype
        if on_sizes and dtype is I64 and takes(cls, Type(I32)) and cls is not op.Cast:
            return _computed_as(node, dtype, I32)
        if dtype is U64 and isinstance(node, _WRAPPING + _ORDERING):
            return _computed_signed(node)
        if not takes(cls, data.type):
            if not takes(cls, Type(_WIDER.get(dtype, dtype))):
                raise ModelError(f"LiteRT has no {node.code} for {dtype.name.lower()}")
            return _computed_as(node, dtype, _WIDER[dtype])
    return list(node.results)


def _gathered(node: op.Transpose | op.Slice | op.StridedSlice) -> Node | None:
    """Inference follows sizes only through vectors, but PyTorch reorders pads as a matrix."""
    x, shape = node.x, node.x.type.static_shape or ()
    arrays = [each.array for each in node.operands[1:] if isinstance(each, Const)]
    if not x.content or len(shape) < 2 or len(arrays) + 1 < len(node.operands):
        return None
    numbers = np.arange(math.prod(shape), dtype=x.type.dtype.numpy).reshape(shape)
    (places,) = evaluate(node, [numbers, *arrays]) or [None]
    flat = make(op.Reshape(x, op.i32([-1])))
    return None if places is None else make(op.Gather(flat, constant(places, I32)))


def _computed_as(node: Node, dtype: DType, other: DType) -> list[Node]:
    operands = [cast(x, other) if x and x.type.dtype is dtype else x for x in node.operands]
    results = make_all(node.from_operands(operands, **node.options))
    return [cast(new, old.type.dtype) for old, new in zip(node.results, results, strict=True)]


def _computed_signed(node: Node) -> list[Node]:
    """uint64 on the kernels for int64. Flipping the top bit makes the two orders agree."""

    def flipped(x: Node) -> Node:
        return add(x, -1 << 63) if isinstance(node, _ORDERING) else x

    operands = [flipped(bitcast(x, I64)) if x and x.type.dtype is U64 else x for x in node.operands]
    results = make_all(node.from_operands(operands, **node.options))
    pairs = zip(node.results, results, strict=True)
    return [bitcast(flipped(new), U64) if old.type.dtype is U64 else new for old, new in pairs]


def _folded(node: Node) -> list[Node]:
    types = [result.type for result in node.results]
    if len(types) == 1 and types[0].static_shape is not None and not node.has_effects:
        known = () if 0 in types[0].static_shape else ints(node.results[0])
        if known is not None:
            return [
                Const(np.reshape(np.array(known, np.int64), types[0].static_shape), type=types[0])
            ]
    constants = [x for x in node.operands if isinstance(x, Const)]
    if len(constants) + node.operands.count(None) < len(node.operands):
        return []
    size = sum(x.data.size for x in constants)
    if (
        isinstance(node, op.Dequantize | op.Calling)
        or size > _FOLDS_UP_TO
        or any(type.static_shape is None for type in types)
        or sum(type.byte_count() for type in types) > max(size, _GROWS_UP_TO)
    ):
        return []
    operands = [x.array if isinstance(x, Const) else None for x in node.operands]
    if types[0].dtype is F32 and (exact := _UNCLAMPED.get(node.__class__)):
        with np.errstate(all="ignore"):
            return [constant(exact(*operands), F32)]
    arrays = evaluate(node, operands)
    return [Const(array, type=type) for array, type in zip(arrays or (), types, strict=False)]


def constant(values: Any, dtype: DType) -> Const:
    return Const(np.array(values, dtype.numpy), type=Type(dtype))


def derived(x: Const, type: Type, how: Hashable, compute: Callable[[], Any]) -> Const:
    """A constant that is computed from `x` when read. Weights that layers share stay shared."""
    known = x.data.derivatives if isinstance(x.data, Weights) else {}
    if (key := (x.type, type, how)) not in known:
        data = Const.computed(type, compute).data
        known[key] = (
            Weights.deferred(data.size, data.view) if data.is_deferred else Weights(data.view())
        )
    return Const(known[key], type=type)


def cast(x: Node, dtype: DType) -> Node:
    """The stored values of `x` as another dtype."""
    before = x.type.dtype
    if before is dtype:
        return x
    lossless = before is _WIDER.get(dtype) or (dtype, before) == (I32, I64)
    if lossless and isinstance(x, op.Cast) and x.x.type == Type(dtype, x.type.shape):
        return x.x
    if isinstance(x, Const) and dtype in CASTABLE:
        if (before, dtype) == (DType.FLOAT16, F32) and x.data.size > _GROWS_UP_TO // 16:
            return make(op.Dequantize(x))
        return derived(x, Type(dtype, x.shape), "cast", lambda: _converted(x, dtype))
    if not CASTABLE.issuperset((before, dtype)):
        raise ModelError(f"LiteRT cannot cast {before.name.lower()} to {dtype.name.lower()}")
    return make(op.Cast(x, in_data_type=before, out_data_type=dtype, type=Type(dtype)))


def bitcast(x: Node, dtype: DType) -> Node:
    """The same bytes as another dtype. A narrower one adds a last axis; a wider one drops it."""
    return x if x.type.dtype is dtype else make(op.Bitcast(x, type=Type(dtype)))


def _converted(x: Const, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return x.array.astype(dtype.numpy)


def _paired(x: Operand, y: Operand) -> tuple[Node, Node]:
    dtype = next((side.type.dtype for side in (x, y) if isinstance(side, Node)), I32)
    return (
        x if isinstance(x, Node) else constant(x, dtype),
        y if isinstance(y, Node) else constant(y, dtype),
    )


def binary(cls: type[op.Binary], neutral: int | None = None) -> Callable[[Operand, Operand], Node]:
    def apply(x: Operand, y: Operand) -> Node:
        left, right = _paired(x, y)
        scalar = isinstance(right, Const) and not right.shape
        if scalar and neutral is not None and number(right) == neutral:
            return left
        return make(cls(left, right))

    return apply


def unary(cls: type[op.Unary]) -> Callable[[Node], Node]:
    return lambda x: make(cls(x))


def number(x: Node | None) -> Any:
    """The value of a constant with one element, or None."""
    return x.uniform if isinstance(x, Const) and x.type.element_count == 1 else None


def select(condition: Node, x: Operand, y: Operand) -> Node:
    return make(op.SelectV2(condition, *_paired(x, y)))


add, sub, mul, div = binary(op.Add, 0), binary(op.Sub, 0), binary(op.Mul, 1), binary(op.Div, 1)
floor_div, floor_mod = binary(op.FloorDiv), binary(op.FloorMod)
maximum, minimum = binary(op.Maximum), binary(op.Minimum)
equal, less, greater = binary(op.Equal), binary(op.Less), binary(op.Greater)
at_least, both, either = binary(op.GreaterEqual), binary(op.LogicalAnd), binary(op.LogicalOr)
neg, exp, log, sqrt, rsqrt = map(unary, (op.Neg, op.Exp, op.Log, op.Sqrt, op.Rsqrt))
tanh, sigmoid, floor, ceil, rounded = map(
    unary, (op.Tanh, op.Logistic, op.Floor, op.Ceil, op.Round)
)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


def polynomial(x: Node, highest: float, *coefficients: float) -> Node:
    result = add(mul(x, highest), coefficients[0])
    return reduce(lambda result, c: add(mul(result, x), c), coefficients[1:], result)


def absolute(x: Node) -> Node:
    if x.type.dtype.name.startswith("U"):
        return x
    return maximum(x, neg(x)) if x.type.dtype is I64 else make(op.Abs(x))
