"""Operators in the text form: their names, the kinds of their options, and their result types."""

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
from circleopt.types import DType
from circleopt.validate.faults import Severity
from circleopt.validate.operands import operator_faults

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
_ALIASES = {
    alias.replace("_", "").lower(): cls
    for cls in _CLASSES
    for alias in (cls.__name__, cls.code or cls.__name__)
}


def find(name: str) -> type[Node] | None:
    """Neither letter case nor underscores matter, so the schema's names work as well."""
    return NAMES.get(name) or _ALIASES.get(name.replace("_", "").lower())


def kind_of(cls: type[Node], field: str) -> str:
    """How the class declares an operand or option, such as `Sequence[int] | None`."""
    declarations = (vars(base).get("__annotations__", {}) for base in cls.__mro__)
    return str(next(fields[field] for fields in declarations if field in fields))


def infer_results(node: Node, shaped: Sequence[bool]) -> None:
    """Check a node's declared result types, and infer the undeclared ones. Raises ShapeError.

    `shaped` tells for each result whether its shape is declared. A declared type is kept even
    where inference knows more, so that a printed model round-trips.
    """
    try:
        for fault in operator_faults(node):
            # Runtimes resize a callee to fit its arguments, but in text a mismatch is a mistake.
            if fault.severity is Severity.FATAL or isinstance(node, op.StablehloComposite):
                raise ShapeError(fault.reason)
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
