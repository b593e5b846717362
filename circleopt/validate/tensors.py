"""Faults of one tensor: its type, its quantization and its stored content."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

from circleopt.errors import ModelError
from circleopt.nodes import Const, Encoded, Leaf, Node, Variable
from circleopt.types import DType, Quantization, Shape, Type
from circleopt.types.limits import MAX_RANK, MAX_TENSOR_BYTES
from circleopt.validate.faults import Fault, fatal, odd, wrong


def tensor_faults(node: Node) -> Iterator[Fault]:
    type = node.type
    if type.shape and (fault := _shape_fault(type.dtype, type.shape)):
        yield fault
    if type.quantization:
        yield from _quantization_faults(type, type.quantization)
    if isinstance(node, Leaf) and type.dtype is DType.NONE:
        yield fatal("it has no type")
    if isinstance(node, Const):
        yield from _constant_faults(node)
    elif isinstance(node, Encoded):
        yield from _encoding_faults(node)
    elif "data" in node.extras:
        role = "a variable" if isinstance(node, Variable) else "given at run time"
        yield odd(f"its tensor is {role}, but has stored content too")


@lru_cache(maxsize=4096)
def _shape_fault(dtype: DType, shape: Shape) -> Fault | None:
    type = Type(dtype, shape)
    if len(shape) > MAX_RANK:
        return fatal(f"rank {len(shape)} is past the limit of {MAX_RANK}")
    if any(isinstance(size, int) and size < 0 for size in shape):
        return fatal(f"{type} has a negative size")
    # Even without elements, sizes that multiply past the limit overflow array strides.
    count = math.prod(size for size in shape if isinstance(size, int) and size)
    if count * (dtype.bits or 8) > 8 * MAX_TENSOR_BYTES:
        return fatal(f"{type} is past the limit of {MAX_TENSOR_BYTES} bytes")
    return None


def _quantization_faults(type: Type, quantization: Quantization) -> Iterator[Fault]:
    scales, points, axis = quantization.scales, quantization.zero_points, quantization.axis
    if not scales:
        return
    if len(points) != len(scales):
        reason = f"its quantization has {len(scales)} scales and {len(points)} zero points"
        # A calibrated float tensor may have only scales or only zero points; no kernel reads them.
        yield fatal(reason) if type.dtype.is_integer else wrong("zero points", reason)
    if not math.isfinite(sum(scales)) or min(scales) < 0:
        unfit = next(scale for scale in scales if not 0 <= scale < math.inf)
        yield wrong("scale", f"its quantization has the scale {unfit}")
    elif min(scales) == 0 and type.dtype.is_integer:
        yield odd("its quantization has the scale 0")
    if points and type.dtype.is_integer:
        low = 0 if type.dtype.startswith("u") else -(1 << type.dtype.bits - 1)
        for point in {min(points), max(points)}:
            if not low <= point < low + (1 << type.dtype.bits):
                yield wrong("zero point", f"zero point {point} is out of range for {type.dtype}")
    if not (shape := type.shape):
        if shape is not None and len(scales) > 1:
            yield fatal(f"a scalar cannot have {len(scales)} quantization scales")
    elif not 0 <= axis < len(shape):
        reason = f"quantized dimension {axis} is out of range for rank {len(shape)}"
        # Old converters gave a depthwise bias the axis of its filter.
        yield odd(reason) if len(scales) == 1 or shape == (len(scales),) else fatal(reason)
    elif len(scales) > 1 and isinstance(shape[axis], int) and shape[axis] != len(scales):
        yield fatal(
            f"it has {len(scales)} quantization scales for the {shape[axis]} of axis {axis}"
        )


def _constant_faults(node: Const) -> Iterator[Fault]:
    if node.type.dtype is DType.STRING:
        try:
            node.type.dtype.unpack(node.data.view(), math.prod(node.shape))
        except ModelError as error:
            yield fatal(str(error))
    elif node.data.size > (needed := node.type.byte_count()):
        reason = f"its buffer has {node.data.size} bytes, and {node.type} needs {needed}"
        padded = node.data.size <= -(-needed // 16) * 16
        yield odd(reason) if padded else wrong("buffer size", reason)


def _encoding_faults(node: Encoded) -> Iterator[Fault]:
    quantization, count = node.type.quantization, None
    if "sparsity" in node.extras:
        if (count := _sparse_count(node.extras["sparsity"], node.type)) is None:
            yield fatal(f"its sparsity does not describe {node.type}")
    elif quantization and quantization.details and not node.extras.get("compression_type"):
        count = math.prod(node.type.static_shape or ())
    if count and node.data and node.data.size < (needed := -(-count * node.type.dtype.bits // 8)):
        reason = f"its buffer is too short: it needs {needed} bytes, and has {node.data.size}"
        yield wrong("buffer size", reason)


def _sparse_count(sparsity: Mapping[str, Any], type: Type) -> int | None:
    """How many values a sparse tensor stores; None if its description contradicts itself."""
    order, blocked = sparsity.get("traversal_order", ()), sparsity.get("block_map", ())
    levels, sizes = sparsity.get("dim_metadata", ()), list(type.static_shape or ())
    if not sorted(order) == list(range(len(levels))) == list(range(len(sizes) + len(blocked))):
        return None
    rank = len(sizes)
    for block_axis, axis in enumerate(blocked, rank):
        block = levels[order.index(block_axis)].get("dense_size", 0)
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            return None
        sizes[axis] //= block
        sizes.append(block)
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if not level.get("format"):
            if level.get("dense_size", 0) != sizes[axis]:
                return None
            count *= sizes[axis]
            continue
        segments = level.get("array_segments", {}).get("values", ())
        indices = level.get("array_indices", {}).get("values", ())
        if (
            len(segments) != count + 1
            or (segments[0], segments[-1]) != (0, len(indices))
            or any(a > b for a, b in pairwise(segments))
            or (indices and not 0 <= min(indices) <= max(indices) < sizes[axis])
        ):
            return None
        count = len(indices)
    return count
