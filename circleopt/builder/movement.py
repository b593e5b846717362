"""Reshapes, Transposes and slices."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.analysis.axes import identity, moves_data
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import has_one_scale
from circleopt.analysis.slices import Section, freezes_shape
from circleopt.nodes import Const, Dequantize, Node, Reshape, Transpose, i32
from circleopt.shape_infer import typed
from circleopt.types import Dim, Type, dim


def reshape_sizes(shape: Sequence[Dim] | None) -> list[int] | None:
    """A constant target that gives `shape`, if there is one: -1 can stand for one size only."""
    if shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return None if sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes) else sizes


def reshape(x: Node, shape: Sequence[Dim] | None) -> Node | None:
    """`x` under this shape; a constant is simply stored that way.

    None where no constant can say the shape, or a quantized axis would be lost.
    """
    typed(x)
    if shape is not None and None not in shape and x.type.shape == tuple(shape):
        return x
    sizes, stored = reshape_sizes(shape), stored_constant(x)
    if sizes is None or not has_one_scale(stored or x):
        return None
    if stored and -1 not in sizes:
        stored = stored.with_fields(type=stored.type.with_shape(sizes))
        return stored if isinstance(x, Const) else typed(x.with_fields(x=stored))
    return Reshape(x, i32(sizes), type=x.type.with_shape(shape))


def permuted_constant(node: Node, perm: Sequence[int]) -> Node:
    """A `stored_constant` in the order `perm`, widened to that rank as broadcasting would."""
    if isinstance(node, Dequantize):
        inner = permuted_constant(node.x, perm)
        return node.with_fields(x=inner, type=node.type.with_shape(inner.type.shape))
    assert isinstance(node, Const)
    added = len(perm) - len(node.shape)
    shape, quantization = (1,) * added + node.shape, node.type.quantization
    wide = Type(
        node.type.dtype, shape, quantization and quantization.along(quantization.axis + added)
    )
    if not moves_data(shape, perm):
        return node.with_fields(type=wide.permuted(perm))
    return Const.computed(
        wide.permuted(perm), lambda: node.array.reshape(shape).transpose(perm), node.name
    )


def transpose(x: Node, perm: Sequence[int]) -> Node:
    """`x` in another axis order; a constant is simply stored that way."""
    if tuple(perm) == identity(len(perm)):
        return x
    if stored_constant(x):
        return permuted_constant(x, perm)
    return Transpose(x, i32(perm))


def sliced(section: Section, shape: Sequence[Dim] | None = None) -> Node | None:
    """The operators that give a section, under `shape` if that is not the section's own."""
    if not section.is_constant():
        return None
    part = copy_of(section) if section.cut_axes else section.source
    return reshape(part, section.shape if shape is None else shape)


def copy_of(section: Section) -> Node:
    """A Slice where one will do, and otherwise a StridedSlice."""
    x, spans = section
    type, begin = x.type.with_shape(section.shape), i32(span.start for span in spans)
    plain = all(span.stride == 1 for span in spans) and len(spans) <= 4  # onert's limit for Slice
    if plain and not freezes_shape(type):
        sizes = i32(size if isinstance(size, int) else -1 for size in section.shape)
        return op.Slice(x, begin, sizes, type=type)
    # A stop just past the last element sliced is never out of range, but can be before the first.
    stops = [dim.sub(span.stop, span.stride - (1 if span.stride > 0 else -1)) for span in spans]
    ends = [stop if isinstance(stop, int) and stop >= 0 else None for stop in stops]
    end_mask = sum((end is None) << axis for axis, end in enumerate(ends))
    end, strides = i32(end or 0 for end in ends), i32(span.stride for span in spans)
    return op.StridedSlice(x, begin, end, strides, end_mask=end_mask, type=type)
