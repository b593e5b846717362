"""A graph-rewrite optimizer for Circle and TFLite models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from circleopt.errors import CircleOptError, CircleOptWarning
    from circleopt.files import load, save
    from circleopt.graph import Graph
    from circleopt.module import Module, Signature
    from circleopt.phase import PhaseListener, PhaseRunner, PhaseStrategy, rewrite
    from circleopt.pipeline import optimize
    from circleopt.types import DType, Quantization, Type

__version__ = "0.1.0"

# Names load on first use, so that `circleopt --help` does not wait for numpy.
_HOMES = {
    "CircleOptError": "errors",
    "CircleOptWarning": "errors",
    "DType": "types",
    "Graph": "graph",
    "Module": "module",
    "PhaseListener": "phase",
    "PhaseRunner": "phase",
    "PhaseStrategy": "phase",
    "Quantization": "types",
    "Signature": "module",
    "Type": "types",
    "load": "files",
    "optimize": "pipeline",
    "rewrite": "phase",
    "save": "files",
}

__all__ = [
    "CircleOptError",
    "CircleOptWarning",
    "DType",
    "Graph",
    "Module",
    "PhaseListener",
    "PhaseRunner",
    "PhaseStrategy",
    "Quantization",
    "Signature",
    "Type",
    "load",
    "optimize",
    "rewrite",
    "save",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("nodes", "passes"):
            return import_module(f"circleopt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'circleopt' has no attribute {name!r}")
        return getattr(import_module(f"circleopt.{_HOMES[name]}"), name)
