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
from circleopt.types import DType
from circleopt.validate.faults import Gravity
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
    try:
        for fault in operator_faults(node):
            # Runtimes resize a function for its arguments, but a writer of text means its types.
            if fault.gravity is Gravity.FATAL or isinstance(node, op.StablehloComposite):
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
