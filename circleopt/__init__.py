"""A graph-rewrite optimizer for Circle and TFLite models."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from circleopt import edit as edit
    from circleopt import nodes as nodes
    from circleopt import passes as passes
    from circleopt import targets as targets
    from circleopt.driver.check import check as check
    from circleopt.driver.optimize import optimize as optimize
    from circleopt.edit import rename_axis as rename_axis
    from circleopt.errors import CircleOptError as CircleOptError
    from circleopt.errors import CircleOptWarning as CircleOptWarning
    from circleopt.files import convert as convert
    from circleopt.files import load as load
    from circleopt.files import save as save
    from circleopt.formats.text import parse as parse
    from circleopt.formats.text import to_text as to_text
    from circleopt.graph import Graph as Graph
    from circleopt.module import Module as Module
    from circleopt.module import Signature as Signature
    from circleopt.passes.registry import list_passes as list_passes
    from circleopt.report.diff import diff as diff
    from circleopt.report.inspection import inspect as inspect
    from circleopt.rewriting.passes import rewrite as rewrite
    from circleopt.rewriting.runner import PhaseListener as PhaseListener
    from circleopt.rewriting.runner import PhaseRunner as PhaseRunner
    from circleopt.rewriting.runner import PhaseStrategy as PhaseStrategy
    from circleopt.targets import Target as Target
    from circleopt.types import DType as DType
    from circleopt.types import Quantization as Quantization
    from circleopt.types import Type as Type
    from circleopt.validate.equality import assert_structural_equal as assert_structural_equal
    from circleopt.validate.equality import structural_equal as structural_equal
    from circleopt.verification.bench import bench as bench
    from circleopt.verification.reference import verify as verify
    from circleopt.verification.verdict import VerificationError as VerificationError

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
    "report.diff": ("diff",),
    "report.inspection": ("inspect",),
    "verification.bench": ("bench",),
    "verification.reference": ("verify",),
    "targets": ("Target",),
    "types": ("DType", "Quantization", "Type"),
}
_HOMES = {name: home for home, names in _PUBLIC.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name in ("edit", "nodes", "passes", "targets"):
            return import_module(f"circleopt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'circleopt' has no attribute {name!r}")
        return getattr(import_module(f"circleopt.{_HOMES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
