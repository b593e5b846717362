"""Sequences and optionals within a graph, where their lengths are known beforehand."""

from __future__ import annotations

from circleopt.builder import eager as b
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.movement import split_into
from circleopt.formats.onnx.table import Call, Tensors, Value, lowers
from circleopt.nodes import Node

MAX_LENGTH = 4096
NOTHING = Tensors(())
"""The empty optional."""


def _items(n: Call) -> list[Node]:
    if not isinstance(sequence := n.values[0], Tensors):
        raise ModelError("its first input is not a sequence")
    return list(sequence.items)


def _position(n: Call, default: int) -> int:
    (position,) = n.numbers("position") or [default]
    return int(position)


@lowers("SequenceConstruct", "SequenceEmpty", any_type=True)
def construct(n: Call) -> Tensors:
    return Tensors(tuple(n.inputs))


@lowers("SplitToSequence", any_type=True)
def split(n: Call) -> Tensors:
    axis, lengths = n.axis(), n.operand("split")
    if lengths and m.rank(lengths):
        return Tensors(tuple(split_into(n.x, m.elements(lengths), axis)))
    whole, (each,) = m.static(m.shape(n.x)[axis]), n.numbers("split") or [1]
    if not 0 < whole <= each * MAX_LENGTH:
        raise ModelError(f"size {whole} cannot be split into parts of {each}")
    parts = split_into(n.x, [min(each, whole - start) for start in range(0, whole, each)], axis)
    return Tensors(tuple(x if lengths or n["keepdims"] else m.squeeze(x, [axis]) for x in parts))


@lowers("SequenceAt", any_type=True)
def at(n: Call) -> Node:
    return _items(n)[_position(n, 0)]


@lowers("SequenceInsert", any_type=True)
def insert(n: Call) -> Tensors:
    items = _items(n)
    items.insert(_position(n, len(items)), n.y)
    return Tensors(tuple(items))


@lowers("SequenceErase", any_type=True)
def erase(n: Call) -> Tensors:
    items = _items(n)
    del items[_position(n, -1)]
    return Tensors(tuple(items))


@lowers("SequenceLength", any_type=True)
def length(n: Call) -> Node:
    return b.constant(len(_items(n)), b.I64)


@lowers("ConcatFromSequence", any_type=True)
def concat(n: Call) -> Node:
    axis = n["axis"]
    return m.concat([m.unsqueeze(x, [axis]) if n["new_axis"] else x for x in _items(n)], axis)


@lowers("Optional", "OptionalGetElement", any_type=True)
def optional(n: Call) -> Value:
    """An optional that has an element is just that element."""
    value = next(iter(n.values), None) or NOTHING
    if value is NOTHING and n.op_type != "Optional":
        raise ShapeError("its optional is empty")
    return value


@lowers("OptionalHasElement", any_type=True)
def has_element(n: Call) -> Node:
    return b.constant((next(iter(n.values), None) or NOTHING) is not NOTHING, b.BOOL)
