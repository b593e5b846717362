"""Dtype and shape inference: one rule per operator or family.

Unknown is an answer; a contradiction is a ShapeError.
"""

from circleopt.shape_infer import arrays, elementwise, movement, neural, slicing  # noqa: F401
from circleopt.shape_infer.engine import infer, infer_untyped, inferred_types, typed
from circleopt.shape_infer.rules import has_rule

__all__ = ["has_rule", "infer", "infer_untyped", "inferred_types", "typed"]
