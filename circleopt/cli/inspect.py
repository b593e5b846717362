"""`circleopt inspect MODEL`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from circleopt.report.inspection import Inspection

Rows = Sequence[Sequence[str]]
WIDEST_COLUMN = 48  # one long name should not push every row to the right


@click.command("inspect")
@click.argument("model", type=click.Path(readable=False))
@click.option("--target", metavar="T", help="With tflite-micro, also show the arena that it takes.")
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON.")
def command(model: str, target: str | None, as_json: bool) -> None:
    """Show a model's interface, operators, weights and costs."""
    from circleopt import files
    from circleopt.report.inspection import inspect

    found = inspect(files.load(model), target=target)
    if as_json:
        click.echo(json.dumps(found.as_json(), indent=2))
    else:
        click.echo("\n\n".join(_table(title, rows) for title, rows in _sections(found) if rows))


def _sections(found: Inspection) -> Iterator[tuple[str, Rows]]:
    from circleopt.report.inspection import byte_text, count_text

    kinds = ", ".join(f"{dtype} {byte_text(size)}" for dtype, size in found.weights.items())
    model = {
        "format": found.format,
        "description": found.description,
        "operators": str(found.op_count),
        "weights": byte_text(found.weight_bytes) + (f" ({kinds})" if kinds else ""),
        "MACs": count_text(found.macs),
        "peak activation memory": byte_text(found.peak_activation_bytes),
        "dynamic tensors": found.dynamic_tensors
        and f"{found.dynamic_tensors} (MACs and memory take each dynamic axis as 1)",
        "appended ZIP": found.archive_bytes and byte_text(found.archive_bytes),
    }
    yield "Model", [(label, str(value)) for label, value in model.items() if value]
    if arena := found.arena:
        figures = {
            "total": arena.total,
            "tensors and scratch": arena.planned,
            "scratch at the peak": arena.scratch,
            "persistent": arena.persistent,
            "needed to load": arena.required if arena.loads_in_more else 0,
        }
        sizes = [(label, f"{size:,} bytes") for label, size in figures.items() if size]
        yield "Arena", [*sizes, ("peak", arena.peak.place)] if arena.peak else sizes
    yield "Inputs", [(name, str(type)) for name, type in found.inputs]
    yield "Outputs", [(name, str(type)) for name, type in found.outputs]
    for key, index, inputs, outputs in found.signatures:
        graph = found.subgraphs[index]
        types = {name: str(type) for name, type in graph.inputs + graph.outputs}
        rows = [
            (side, name, tensor, types[tensor])
            for side, ports in (("in", inputs), ("out", outputs))
            for name, tensor in ports.items()
        ]
        yield f'Signature "{key}" (subgraph {index})', rows or [("no inputs or outputs",)]
    yield "Operators", [(name, str(count)) for name, count in found.ops.items()]
    subgraphs = [
        (
            str(index),
            graph.name,
            f"{graph.op_count} ops",
            f"{count_text(graph.macs)} MACs",
            f"{byte_text(graph.peak_activation_bytes)} peak",
        )
        for index, graph in enumerate(found.subgraphs)
    ]
    yield "Subgraphs", subgraphs if len(subgraphs) > 1 else []
    yield "Metadata", [(name, byte_text(size)) for name, size in found.metadata.items()]


def _table(title: str, rows: Rows) -> str:
    from circleopt.errors import printable

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([click.style(printable(title), bold=True), *lines])
