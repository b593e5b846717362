"""Our one metadata entry, which holds graph attributes and axis names as JSON.

    {"version": 1, "subgraphs": [{"attributes": {...}, "axes": [[index, name, sizes], ...]}]}

Another tool may renumber the tensors and keep the entry, so axis names only count for a
tensor whose index, name and fixed sizes all still agree.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from circleopt.errors import ModelError, UsageError, printable, warn
from circleopt.module import Metadata
from circleopt.types import Blob, Expr, Shape, Type

NAME = "circleopt"
VERSION = 1


class SubgraphInfo(NamedTuple):
    """What the entry says of one subgraph."""

    attributes: dict[str, Any]
    axes: dict[tuple[int, str], Shape]

    def with_axis_names(self, index: int, name: str, type: Type) -> Type:
        named = self.axes.get((index, name))
        if named and type.shape == tuple(d if isinstance(d, int) else None for d in named):
            return type.with_shape(named)
        return type

    def add(self, index: int, name: str, type: Type) -> None:
        if type.shape and any(isinstance(size, Expr) for size in type.shape):
            self.axes[index, name] = type.shape


def read(metadata: Sequence[Metadata], graph_count: int) -> list[SubgraphInfo]:
    blank = [SubgraphInfo({}, {}) for _ in range(graph_count)]
    blob = next((entry.data for entry in metadata if entry.name == NAME), None)
    if blob is None:
        return blank
    try:
        entry = json.loads(bytes(blob))
        if entry["version"] != VERSION:
            found = entry["version"]
            raise ModelError(f"its {NAME!r} metadata has version {found!r}; upgrade circleopt")
        infos = [
            SubgraphInfo(
                dict(graph["attributes"]),
                {(i, name): Type("f32", sizes).shape or () for i, name, sizes in graph["axes"]},
            )
            for graph in entry["subgraphs"]
        ]
    except (ValueError, TypeError, KeyError, RecursionError, UsageError) as error:
        warn(f"the {NAME!r} metadata is corrupt ({printable(str(error))}); dropped")
        return blank
    if len(infos) != graph_count:
        warn(f"the {NAME!r} metadata describes other subgraphs than the model has; dropped")
        return blank
    return infos


def write(infos: Sequence[SubgraphInfo]) -> list[Metadata]:
    if not any(info.attributes or info.axes for info in infos):
        return []
    subgraphs = [
        {
            "attributes": info.attributes,
            "axes": [
                [index, name, [str(d) if isinstance(d, Expr) else d for d in shape]]
                for (index, name), shape in info.axes.items()
            ],
        }
        for info in infos
    ]
    try:
        text = json.dumps({"version": VERSION, "subgraphs": subgraphs}, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"a graph's attributes must be JSON values: {error}") from None
    return [Metadata(NAME, Blob(text.encode()))]
