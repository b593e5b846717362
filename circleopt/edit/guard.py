"""What every edit shares: it changes all or nothing, and it keeps the module's metadata true."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from circleopt.errors import CircleOptWarning, UsageError, warn
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.shape_infer import infer_untyped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def all_or_nothing(
    edit: Callable[Concatenate[Module, Arguments], Result],
) -> Callable[Concatenate[Module, Arguments], Result]:
    """Try an edit on a copy first, so that a failure leaves the module and its nodes untouched."""

    def perform(module: Module, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        module.gather_graphs()
        for graph in reversed(module.graphs):
            infer_untyped(graph)
        entries = module.entry_graphs()
        result = edit(module, *args, **kwargs)
        module.gather_graphs()
        module.keep_only(entries)
        return result

    @wraps(edit)
    def guarded(module: Module, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with warnings.catch_warnings(action="ignore", category=CircleOptWarning):
            try:
                perform(module.copy(), *args, **kwargs)
            except RecursionError:
                raise UsageError("the model's calls are nested too deeply to edit") from None
        return perform(module, *args, **kwargs)

    return guarded


def note_change(module: Module, graph: Graph, outdated: str | None = None) -> None:
    """Update metadata after an edit. `outdated` names what TFLITE_METADATA now gets wrong."""
    names = {entry.name for entry in module.metadata}
    if "COMPRESSION_METADATA" in names:
        raise UsageError("the model's constants are compressed; edit it before compressing")
    graph.extras.pop("slots", None)  # this drops any memory plan, which was for the old sizes
    if outdated and "TFLITE_METADATA" in names and graph is module.main:
        warn(f"TFLITE_METADATA is kept, but no longer true of {outdated}; write it anew")
