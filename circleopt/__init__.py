"""A graph-rewrite optimizer for Circle and TFLite models."""

from importlib import import_module
from typing import TYPE_CHECKING

from circleopt.version import __version__ as __version__

if TYPE_CHECKING:
    from circleopt import edit, nodes, passes, targets
    from circleopt.driver.check import check
    from circleopt.driver.optimize import optimize
    from circleopt.driver.quantize import quantize
    from circleopt.edit import rename_axis
    from circleopt.errors import CircleOptError, CircleOptWarning
    from circleopt.files import convert, load, save
    from circleopt.formats.text import parse, to_text
    from circleopt.graph import Graph
    from circleopt.module import Module, Signature
    from circleopt.passes.registry import list_passes
    from circleopt.report.diff import diff
    from circleopt.report.inspection import inspect
    from circleopt.rewriting.passes import rewrite
    from circleopt.rewriting.runner import PhaseListener, PhaseRunner, PhaseStrategy
    from circleopt.targets import Target
    from circleopt.types import DType, Quantization, Type
    from circleopt.validate.equality import assert_structural_equal, structural_equal
    from circleopt.verification.bench import bench
    from circleopt.verification.reference import verify
    from circleopt.verification.verdict import VerificationError

__all__ = [
    "CircleOptError", "CircleOptWarning", "DType", "Graph", "Module", "PhaseListener",
    "PhaseRunner", "PhaseStrategy", "Quantization", "Signature", "Target", "Type",
    "VerificationError", "assert_structural_equal", "bench", "check", "convert",
    "diff", "edit", "inspect", "list_passes", "load", "nodes", "optimize", "parse", "passes",
    "quantize", "rename_axis", "rewrite", "save", "structural_equal", "targets", "to_text",
    "verify",
]  # fmt: skip

# Names load on first use, so that `circleopt --help` does not wait for numpy.
_PUBLIC = {
    "edit": ("rename_axis",),
    "validate.equality": ("assert_structural_equal", "structural_equal"),
    "errors": ("CircleOptError", "CircleOptWarning"),
    "verification.verdict": ("VerificationError",),
    "files": ("convert", "load", "save"),
    "driver.check": ("check",),
    "formats.text": ("parse", "to_text"),
    "graph": ("Graph",),
    "module": ("Module", "Signature"),
    "passes.registry": ("list_passes",),
    "rewriting.runner": ("PhaseListener", "PhaseRunner", "PhaseStrategy"),
    "rewriting.passes": ("rewrite",),
    "driver.optimize": ("optimize",),
    "driver.quantize": ("quantize",),
    "report.diff": ("diff",),
    "report.inspection": ("inspect",),
    "verification.bench": ("bench",),
    "verification.reference": ("verify",),
    "targets": ("Target",),
    "types": ("DType", "Quantization", "Type"),
}
_HOMES = {name: home for home, names in _PUBLIC.items() for name in names}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("edit", "nodes", "passes", "targets"):
            return import_module(f"circleopt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'circleopt' has no attribute {name!r}")
        return getattr(import_module(f"circleopt.{_HOMES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
