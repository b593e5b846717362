"""Operators on numpy arrays, computed as LiteRT's built-in kernels compute them."""

from circleopt.evaluate import arrays, elementwise, movement, neural  # noqa: F401
from circleopt.evaluate.engine import can_evaluate, evaluate

__all__ = ["can_evaluate", "evaluate"]
