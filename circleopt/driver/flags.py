"""Carrying out those of circle2circle's flags that are no passes."""

from __future__ import annotations

import struct
from collections.abc import Collection

from circleopt.errors import UsageError
from circleopt.module import Metadata, Module
from circleopt.types import Blob


def edit_interface(module: Module, flags: Collection[str]) -> None:
    from circleopt import edit

    if "change_outputs" in flags:
        raise UsageError("change_outputs needs tensor names: give --change_outputs A,B")
    if "dynamic_batch_to_single_batch" in flags:
        edit.freeze_batch(module)
    inputs, outputs = (f"nchw_to_nhwc_{side}_shape" in flags for side in ("input", "output"))
    if inputs or outputs:
        edit.set_io_layout(module, "nhwc", inputs=inputs, outputs=outputs)


def add_profile_data(module: Module) -> None:
    """Make each operator of the main graph its own source in ONE's tables, unless it has them.

    The writer keeps the operator table true through every rewrite.
    """
    tables = ("ONE_source_table", "ONE_op_table")
    if {entry.name for entry in module.metadata}.issuperset(tables):
        return
    graph = module.main
    operators = graph.operators()
    count = struct.pack("<I", len(operators))
    sources, origins = [count], [count]
    for index, node in enumerate(operators):
        name = next((x.name for x in node.results if x.name), node.code).encode(errors="replace")
        sources.append(struct.pack("<II", index, len(name) + 1) + name + b"\0")
        origins.append(struct.pack("<III", index, 1, index))
        graph.describe(node, extras={**node.extras, "operator_slot": index})
    module.metadata = [entry for entry in module.metadata if entry.name not in tables]
    for table, rows in zip(tables, (sources, origins), strict=True):
        module.metadata.append(Metadata(table, Blob(b"".join(rows))))
