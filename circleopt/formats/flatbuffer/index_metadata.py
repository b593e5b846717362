"""Metadata that refers to operators or tensors by their index in the file."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from circleopt.errors import warn
from circleopt.module import Metadata
from circleopt.types import Blob

INDEXES_TENSORS = frozenset(("OfflineMemoryAllocation", "COMPRESSION_METADATA"))
INDEXES_OPERATORS = INDEXES_TENSORS | {
    "ONE_op_table",
    "ONE_execution_plan_table",
    "CIRCLE_TRAINING",
    "model_control_dependencies",
}


class Renumbering(NamedTuple):
    """For one subgraph, the index that each operator had when loaded; None for a new one."""

    sources: list[int | None]
    untouched: bool


def updated(metadata: Sequence[Metadata], graphs: Sequence[Renumbering]) -> Iterator[Metadata]:
    for entry in metadata:
        if entry.name not in INDEXES_OPERATORS or all(graph.untouched for graph in graphs):
            yield entry
            continue
        try:
            yield Metadata(entry.name, Blob(_REMAP[entry.name](bytes(entry.data), graphs)))
        except (LookupError, StopIteration, struct.error):
            warn(f"metadata {entry.name!r} describes the graph as it was; dropped")


def _op_table(data: bytes, graphs: Sequence[Renumbering]) -> bytes:
    """A count, then for each operator of the first subgraph: index, count, source ids."""
    words = iter(struct.unpack(f"<{len(data) // 4}I", data))
    origins: dict[int | None, list[int]] = {}
    for _ in range(next(words)):
        index, count = next(words), next(words)
        origins[index] = [next(words) for _ in range(count)]
    rows = [
        [index, len(origins[source]), *origins[source]]
        for index, source in enumerate(graphs[0].sources)
        if source in origins
    ]
    flat = [len(rows), *(word for row in rows for word in row)]
    return struct.pack(f"<{len(flat)}I", *flat)


def _control_dependencies(data: bytes, graphs: Sequence[Renumbering]) -> bytes:
    """Varints: 1, the subgraph count, then for each an edge count and zigzag index pairs."""
    numbers = _varints(data)
    if (next(numbers), next(numbers)) != (1, len(graphs)):
        raise LookupError
    result = [1, len(graphs)]
    for graph in graphs:
        edges = [[next(numbers) // 2, next(numbers) // 2] for _ in range(next(numbers))]
        place = {source: index for index, source in enumerate(graph.sources)}
        kept = [
            (place[a], place[b])
            for a, b in edges
            if place.get(a, len(place) << 20) < place.get(b, -1)
        ]
        result += [len(kept), *(2 * index for edge in kept for index in edge)]
    encoded = bytearray()
    for number in result:
        *low, high = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
        encoded += bytes([*(part | 0x80 for part in low), high])
    return bytes(encoded)


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift = min(shift + 7, 64)
        if byte < 0x80:
            yield number
            number = shift = 0


_REMAP: dict[str, Callable[[bytes, Sequence[Renumbering]], bytes]] = {
    "ONE_op_table": _op_table,
    "model_control_dependencies": _control_dependencies,
}
