"""Making nodes: typed at once, folded where constant, and of dtypes that kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, TypeAlias
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.errors import ModelError
from circleopt.evaluate import evaluate
from circleopt.formats.onnx.tensors import checked
from circleopt.nodes import Const, Node
from circleopt.shape_infer import inferred_types
from circleopt.shape_infer.contents import content_of
from circleopt.shape_infer.engine import settle
from circleopt.types import DType, Type

Operand: TypeAlias = Node | float
"""A Python number stands for a scalar of the other operand's dtype."""

F32, I32, I64, BOOL = DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL
OTHER_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64)
"""Kernels are few for these, so they are computed in float32."""

_FOLDS_UP_TO = 16 << 20  # bytes of operands; what is larger is left to the passes
_GROWS_UP_TO = 64 << 10
_SMALL = 1 << 24  # a number that may take part in the arithmetic of sizes

_SHUFFLING = (op.Transpose, op.Slice, op.StridedSlice)
_WIDER = {
    **dict.fromkeys((BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), I32),
    **dict.fromkeys(OTHER_FLOATS, F32),
    DType.UINT32: I64,
}
CASTABLE = frozenset((*_WIDER, F32, I32, I64))

# The unquantized dtypes that LiteRT's kernels take beside float32. The nearest class counts.
_TAKEN: dict[type, frozenset[DType]] = {
    cls: frozenset(map(DType, f"f32 {dtypes}".split()))
    for classes, dtypes in (
        ((Node,), ""),
        ((op.View, op.Shape, op.Cast, op.Calling, op.Quantize, op.Dequantize), " ".join(DType)),
        ((op.Movement, op.TopKV2), "i8 u8 i32 i64"),
        ((op.Transpose, op.Concatenation, op.Gather, op.GatherNd, op.Slice), "bool i8 u8 i32 i64"),
        ((op.StridedSlice, op.BroadcastTo, op.SelectV2), "bool i8 u8 i32 i64"),
        ((op.Fill, op.Equal, op.NotEqual, op.Where, op.Tile), "bool i32 i64"),
        ((op.Add, op.Sub, op.Mul, op.Maximum, op.Minimum, op.Neg, op.FloorMod), "i32 i64"),
        ((op.Comparison, op.Reduce, op.Range, op.Cumsum, op.ScatterNd), "i32 i64"),
        ((op.ReverseSequence, op.DynamicUpdateSlice), "i32 i64"),
        ((op.Div, op.FloorDiv, op.Pow, op.Abs, op.ArgMax, op.ArgMin, op.Unpack), "i32"),
        ((op.UnsortedSegment, op.BitwiseXor, op.RightShift), "i32"),
        ((op.LogicalAnd, op.LogicalOr, op.LogicalNot, op.ReduceAny, op.ReduceAll), "bool"),
    )
    for cls in classes
}

# The kernels of these give the largest float where ONNX has an infinity.
_UNCLAMPED: dict[type, Callable[..., Any]] = {
    op.Add: np.add, op.Sub: np.subtract, op.Mul: np.multiply, op.Div: np.divide,
}  # fmt: skip

_sizes: WeakSet[Node] = WeakSet()
_nominal: WeakSet[Node] = WeakSet()
_derived: WeakValueDictionary[Hashable, Const] = WeakValueDictionary()


def is_size(x: Node) -> bool:
    """Whether `x` is worked out from shapes and small numbers alone, and so fits an int32."""
    return x in _sizes or (isinstance(x, op.Cast) and x.type.dtype is I64 and x.x in _sizes)


def make(node: Node) -> Node:
    return make_all(node)[0]


def make_all(node: Node) -> list[Node]:
    """The results of a new node whose operands are made, or nodes that give the same values."""
    for result, inferred in zip(node.results, inferred_types(node) or (), strict=True):
        type = checked(settle(result.type, inferred))
        vars(result).update(type=type, content=content_of(result, type))
    if folded := _folded(node):
        return folded
    data = _data(node)
    on_sizes = _on_sizes(node)
    if on_sizes and isinstance(node, _SHUFFLING) and (gathered := _gathered(node)):
        return [gathered]
    if data is not None and not data.type.quantization:
        dtype = data.type.dtype
        taken = next(_TAKEN[cls] for cls in node.__class__.__mro__ if cls in _TAKEN)
        if on_sizes and dtype is I64 and I32 in taken and not isinstance(node, op.Cast):
            return _computed_as(node, dtype, I32)
        if dtype not in taken:
            if _WIDER.get(dtype) not in taken:
                raise ModelError(f"LiteRT has no {node.code} for {dtype.name.lower()}")
            return _computed_as(node, dtype, _WIDER[dtype])
    if on_sizes or isinstance(node, op.Shape):
        _sizes.update(r for r in node.results if r.type.dtype is I32)
    return list(node.results)


def _data(node: Node) -> Node | None:
    """The operand whose dtype picks the kernel."""
    for name in ("x", "xs", "value", "updates", "limit", "condition"):
        if name in node.operand_names:
            found: Node = getattr(node, name)[0] if name == "xs" else getattr(node, name)
            return found
    return None


def _on_sizes(node: Node) -> bool:
    def small(x: Node) -> bool:
        return isinstance(x, Const) and x.ints is not None and all(abs(i) < _SMALL for i in x.ints)

    data = [x for x in node.operands if x and x.type.dtype is not BOOL]
    if isinstance(node, op.Calling | op.Shape) or not any(map(is_size, data)):
        return False
    grows = isinstance(node, op.Mul | op.Pow | op.Cumsum | op.Sum | op.ReduceProd)
    if grows and any(x.type.static_shape is None for x in data):
        return False  # over a range of positions, as in a hash, these may need all 64 bits
    return all(is_size(x) or small(x) for x in data)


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
    """A constant that is worked out from `x` when it is read. Weights that layers share stay so."""
    first = _derived.setdefault((x.data, x.type, type, how), fresh := Const.computed(type, compute))
    return fresh if first is fresh else Const(first.data, type=type)


def cast(x: Node, dtype: DType) -> Node:
    """The stored values of `x` as another dtype."""
    before = x.type.dtype
    if before is dtype:
        return x
    if isinstance(x, op.Cast) and x.x.type.dtype is dtype and not x.x.type.quantization:
        lossless = before is _WIDER.get(dtype) or (dtype, before) == (I32, I64)
        if lossless or x in _nominal:
            return x.x
    if isinstance(x, Const) and dtype in CASTABLE:
        if (before, dtype) == (DType.FLOAT16, F32) and x.data.size > _GROWS_UP_TO // 16:
            return make(op.Dequantize(x))
        return derived(x, Type(dtype, x.shape), "cast", lambda: _converted(x, dtype))
    if not CASTABLE.issuperset((before, dtype)):
        raise ModelError(f"LiteRT cannot cast {before.name.lower()} to {dtype.name.lower()}")
    return make(op.Cast(x, in_data_type=before, out_data_type=dtype, type=Type(dtype)))


def _converted(x: Const, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return x.array.astype(dtype.numpy)


def nominally(x: Node, dtype: DType) -> Node:
    """A float32 result as one of the OTHER_FLOATS; a cast back to float32 does not round it."""
    result = cast(x, dtype)
    if isinstance(result, op.Cast) and result is not x:
        _nominal.add(result)
    return result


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
