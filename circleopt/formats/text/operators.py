"""What the text form knows of operators: their names, their options' kinds, and their typing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from circleopt import nodes as op
from circleopt.errors import CircleOptError, ShapeError
from circleopt.nodes import Node
from circleopt.nodes.base import OPERATORS
from circleopt.shape_infer import inferred_types
from circleopt.shape_infer.contents import content_of
from circleopt.types import DType, Type

_CLASSES: tuple[type[Node], ...] = (
    *OPERATORS.values(),
    op.Opaque,
    op.Encoded,
    op.Scratch,
    op.Variable,
)


def name_of(cls: type[Node]) -> str:
    """The snake_case of the class: conv2d, batch_mat_mul, conv3d_transpose."""
    return _snake_case(cls.__name__, cls.code.lower())


@cache
def _snake_case(title: str, code: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[0-9D])(?=[A-Z][a-z])", "_", title).lower()
    return code if name.replace("_", "") == code else name  # prelu, not p_relu


NAMES = {name_of(cls): cls for cls in _CLASSES}
_SPELLINGS = {
    spelling.replace("_", "").lower(): cls
    for cls in _CLASSES
    for spelling in (cls.__name__, cls.code or cls.__name__)
}


def find(name: str) -> type[Node] | None:
    """Neither letter case nor underscores matter, so the schema's names work as well."""
    return NAMES.get(name) or _SPELLINGS.get(name.replace("_", "").lower())


def kind_of(cls: type[Node], field: str) -> str:
    """How the class declares an operand or option, such as `Sequence[int] | None`."""
    declarations = (vars(base).get("__annotations__", {}) for base in cls.__mro__)
    return str(next(fields[field] for fields in declarations if field in fields))


def settle(node: Node, shaped: Sequence[bool]) -> None:
    """Check what a node's results declare, and fill in the rest. Raises ShapeError.

    `shaped` tells for each result whether its shape is declared. A declaration stands as it is,
    even where inference knows more, so that a printed model comes back the same.
    """
    _check_dtypes(node)
    try:
        types = inferred_types(node) or [result.type for result in node.results]
        for result, inferred, has_shape in zip(node.results, types, shaped, strict=True):
            declared = result.type
            if not declared.fits(inferred):
                raise ShapeError(f"it gives {inferred}, but is declared as {declared}")
            if declared.dtype is DType.NONE:
                declared = inferred
            elif not has_shape:
                quantization = declared.quantization or inferred.quantization
                declared = inferred.with_dtype(declared.dtype, quantization)
            if declared.dtype is DType.NONE:
                raise ShapeError("its type cannot be inferred; declare it, as in `%y: f32[2] =`")
            vars(result).update(type=declared, content=content_of(result, declared))
    except ShapeError:
        raise
    except (CircleOptError, ArithmeticError, LookupError, ValueError) as error:
        raise ShapeError(f"its operands do not suit it ({error})") from None


def _check_dtypes(node: Node) -> None:
    """Shape rules go by the first operand, and take the others' dtypes on trust."""
    match node:
        case op.Binary() | op.AddN() | op.Concatenation() | op.Pack():
            _alike([x.type for x in node.operands if x])
        case op.Select() | op.SelectV2():
            _alike([node.x.type, node.y.type])
        case op.Calling():
            for callee in node.subgraphs:
                for given, taken in zip(getattr(node, "inputs", ()), callee.inputs, strict=False):
                    _alike([given.type, taken.type])
    if isinstance(node, op.If):
        branches = (graph.type.outputs for graph in node.subgraphs)
        for results in zip(*branches, strict=False):
            _alike(results)
        if node.condition.type.dtype is not DType.BOOL or (
            isinstance(count := node.condition.type.element_count, int) and count != 1
        ):
            raise ShapeError(f"the condition must be one bool, not {node.condition.type}")


def _alike(types: Sequence[Type]) -> None:
    for other in types[1:]:
        if other.dtype is not types[0].dtype:
            raise ShapeError(f"{types[0]} and {other} differ in dtype")
