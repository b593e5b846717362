"""Operators on integer activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.activations import Range
from circleopt.nodes import Const, Multiple, Node, Out
from circleopt.quantization.layers import Layer, is_float, is_layer, largest
from circleopt.quantization.ranges import LARGEST_VALUE
from circleopt.quantization.specification import (
    SAME_SCALE,
    activations_of,
    covering,
    fixed_result,
    to_stored,
)
from circleopt.quantization.weights import Weights
from circleopt.targets.litert_kernels import takes
from circleopt.types import DType, Quantization, Type

_LARGEST_MULTIPLIER = 128  # from a sum to its result; XNNPACK refuses 256


class IntegerKernels:
    """Makes them for one copy of a module, in which `copies` stand for the original's nodes."""

    def __init__(
        self,
        copies: Mapping[Node | None, Any],
        ranges: Mapping[DType, Mapping[Node, Range]],
        weights: Weights,
    ) -> None:
        self._copies, self._ranges, self._weights = copies, ranges, weights
        self._converted: dict[tuple[Node, Type], Node] = {}

    def source(self, x: Node) -> Node | None:
        """The integers that the copy of `x` is dequantized from."""
        copy = self._copies[x]
        if isinstance(copy, op.Dequantize) and (quantization := copy.x.type.quantization):
            return copy.x if quantization.per_tensor and copy.x.type.dtype.bits >= 8 else None
        return None

    def has_range(self, x: Node) -> bool:
        if isinstance(x, Const):
            return x.derived(largest) < LARGEST_VALUE
        return x in self._ranges[DType.INT8]

    def own_type(self, x: Node, dtype: DType) -> Type:
        if isinstance(x, Const):
            range = float(x.array.min(initial=0)), float(x.array.max(initial=0))
        else:
            range = self._ranges[DType.INT16 if dtype is DType.INT16 else DType.INT8][x]
        return x.type.with_dtype(dtype, covering(range, dtype))

    def tensor(self, x: Node, dtype: DType, quantization: Quantization | None = None) -> Node:
        """The copy of `x` as integers, with the parameters that it has unless others are given."""
        source = self.source(x)
        if source and quantization is None:
            quantization = _same_steps(source.type, dtype)
        type = x.type.with_dtype(dtype, quantization) if quantization else self.own_type(x, dtype)
        if isinstance(x, Const):
            return Const(to_stored(x.array, type), type=type, name=x.name)
        if source and (source.type.dtype, source.type.quantization) == (dtype, type.quantization):
            return source
        if source is None or {source.type.dtype, dtype} == {DType.UINT8, DType.INT16}:
            source = self._copies[x]
        return self._converted.setdefault((x, type), op.Quantize(source, type=type))

    def operator(self, n: Node, dtype: DType) -> Node | None:
        """`n` on integers, or None if there is no kernel for it or a tensor has no range."""
        floats = [x for x in (*n.operands, *n.results) if is_float(x)]
        kind = op.Mul if isinstance(n, op.Square) else type(n)
        if not takes(kind, Type(dtype, None, Quantization(1))):
            return None
        if not all(map(self.has_range, [n.x, n] if is_layer(n) else floats)):
            return None
        if is_layer(n):
            return self._layer(n, dtype)
        if isinstance(n, SAME_SCALE):
            return self._with_one_scale(n, dtype)
        return self._rescaling(n, dtype)

    def _layer(self, n: Layer, dtype: DType) -> Node:
        x = self.tensor(n.x, dtype)
        weights, bias = self._weights.for_integers(n, x.type)
        type = _no_finer_than(self.own_type(n, dtype), bias)
        fields: dict[Node | None, Node] = {n.x: x, n.operands[1]: weights}
        operands = [fields.get(each) or self._copies[each] for each in n.operands]
        return n.with_operands(operands, bias=bias, type=type)

    def _with_one_scale(self, n: Node, dtype: DType) -> Node:
        if [x for x in n.operands if is_float(x)] == activations_of(n)[:1]:
            quantization = self.tensor(activations_of(n)[0], dtype).type.quantization
        else:
            quantization = self.own_type(n.results[0], dtype).quantization
        operands = [
            self.tensor(x, dtype, quantization) if is_float(x) else self._copies[x]
            for x in n.operands
        ]
        match n, operands:
            case op.Minimum(), [x, Const(uniform=127)] if (
                dtype is DType.INT8 and x.type.shape == n.type.shape
            ):
                return x  # its integers end there
        if not isinstance(n, Multiple):
            return n.with_operands(operands, type=n.type.with_dtype(dtype, quantization))
        new = n.with_operands(operands)
        for index, result in enumerate(n.results):
            Out(new, index, type=result.type.with_dtype(dtype, quantization))
        return new

    def _rescaling(self, n: Node, dtype: DType) -> Node:
        operands = [self.tensor(x, dtype) if is_float(x) else self._copies[x] for x in n.operands]
        fixed = fixed_result(n, dtype)
        type = n.type.with_dtype(dtype, fixed) if fixed else self.own_type(n, dtype)
        match n:
            case op.Square():
                return op.Mul(operands[0], operands[0], type=type, name=n.name)
            case op.PRelu() if dtype is DType.INT16:
                return n.with_operands([operands[0], self.tensor(n.y, DType.INT8)], type=type)
            case op.Add() | op.Sub():
                type = _no_finer_than(type, *operands)
                operands = [
                    self._summand(x, new, type) for x, new in zip(n.operands, operands, strict=True)
                ]
                # The default asks for the int16 kernel whose scales are powers of two.
                general = {"pot_scale_int16": False} if dtype is DType.INT16 else {}
                return n.with_operands(operands, type=type, **general)
        return n.with_operands(operands, type=type)

    def _summand(self, x: Node | None, stored: Node, sum: Type) -> Node:
        """XNNPACK refuses a scale far below that of the sum, as an epsilon's own would be."""
        assert stored.type.quantization and sum.quantization
        scale = sum.quantization.scales[0] / _LARGEST_MULTIPLIER
        if not isinstance(x, Const) or stored.type.quantization.scales[0] >= scale:
            return stored
        return self.tensor(x, sum.dtype, Quantization(scale, stored.type.quantization.zero_points))


def _same_steps(type: Type, dtype: DType) -> Quantization | None:
    """Parameters for `dtype` that hold exactly the values of `type`."""
    assert type.quantization is not None
    if type.dtype is dtype:
        return type.quantization
    shift = {(DType.INT8, DType.UINT8): 128, (DType.UINT8, DType.INT8): -128}
    if (type.dtype, dtype) not in shift:
        return None
    (scale,), (zero,) = type.quantization.scales, type.quantization.zero_points or (0,)
    return Quantization(scale, zero + shift[type.dtype, dtype])


def _no_finer_than(type: Type, *summands: Node) -> Type:
    """A result that is nearly always zero would get a scale too small for the kernel."""
    assert type.quantization is not None
    scales = [max(x.type.quantization.scales) for x in summands if x.type.quantization]
    scale = max(type.quantization.scales[0], max(scales) / _LARGEST_MULTIPLIER)
    return type.with_dtype(type.dtype, Quantization(scale, type.quantization.zero_points))
