"""What a model takes, gives, holds and costs. Every count takes a dynamic axis as 1."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.analysis.memory import activation_memory, schedule
from circleopt.analysis.work import macs
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.report.arena import ArenaUse, arena_json
from circleopt.targets.target import Target
from circleopt.types import DType, Expr, Type


def op_name(node: Node) -> str:
    """An operator's name in the schema, with what tells custom ones apart."""
    match node:
        case op.Custom():
            return f"CUSTOM:{node.custom_code}"
        case op.Opaque():
            return f"UNKNOWN:{node.builtin_code}"
    return node.code


def op_histogram(graphs: Iterable[Graph]) -> dict[str, int]:
    """How often each operator occurs, the most frequent first."""
    counts = Counter(op_name(node) for graph in graphs for node in graph.nodes if node.code)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


class Port(NamedTuple):
    name: str
    type: Type

    def as_json(self) -> dict[str, Any]:
        shape, quantization = self.type.shape, self.type.quantization
        return {
            "name": self.name,
            "dtype": self.type.dtype.value,
            "shape": shape and [str(size) if isinstance(size, Expr) else size for size in shape],
            "quantization": quantization
            and {
                # JSON has no word for a scale that is not finite.
                "scales": [s if math.isfinite(s) else None for s in quantization.scales],
                "zero_points": list(quantization.zero_points),
                "axis": quantization.axis,
            },
        }


class Subgraph(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: list[Port]
    op_count: int
    macs: int
    peak_activation_bytes: int

    @classmethod
    def of(cls, graph: Graph) -> Subgraph:
        return cls(
            graph.name,
            [Port(node.name, node.type) for node in graph.inputs],
            [Port(n.name, type) for n, type in zip(graph.outputs, graph.type.outputs, strict=True)],
            sum(1 for node in graph.nodes if node.code),
            sum(map(macs, graph.nodes)),
            max(activation_memory(graph), default=0),
        )


class EntryPoint(NamedTuple):
    """A signature. Its inputs and outputs map its own names to those of the tensors."""

    key: str
    subgraph: int
    inputs: dict[str, str]
    outputs: dict[str, str]


class Inspection(NamedTuple):
    format: str
    description: str | None
    inputs: list[Port]
    outputs: list[Port]
    signatures: list[EntryPoint]
    ops: dict[str, int]
    op_count: int
    weights: dict[str, int]
    """The bytes stored for each element type; a shared buffer counts once."""
    weight_bytes: int
    macs: int
    """With each subgraph run once."""
    peak_activation_bytes: int
    """Of the entry point that needs most."""
    dynamic_tensors: int
    subgraphs: list[Subgraph]
    metadata: dict[str, int]
    """The bytes of each entry."""
    archive_bytes: int
    arena: ArenaUse | None = None
    """Given tflite-micro as the target."""

    def as_json(self) -> dict[str, Any]:
        plain = {key: _plain(value) for key, value in self._asdict().items() if key != "arena"}
        return {**plain, **arena_json(self.arena)}


def _plain(value: Any) -> Any:
    if isinstance(value, Port):
        return {key: _plain(item) for key, item in value.as_json().items()}
    if isinstance(value, Subgraph | EntryPoint):
        return {key: _plain(item) for key, item in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def inspect(module: Module, *, target: Target | str | None = None) -> Inspection:
    """The interface, operators, weights and costs of a model."""
    module.gather_graphs()
    entries = {module.main, *(signature.graph for signature in module.signatures)}
    subgraphs = [Subgraph.of(graph) for graph in module.graphs]
    nodes = [node for graph in module.graphs for node in graph.nodes]
    stored = {n.data: n.type.dtype for n in nodes if isinstance(n, op.Const | op.Encoded)}
    weights: Counter[str] = Counter()
    for blob, dtype in stored.items():
        weights[dtype.value] += blob.size if blob else 0
    tensors = [n for n in nodes if n.type.dtype is not DType.NONE and not isinstance(n, op.Output)]
    return Inspection(
        format=module.format,
        description=module.description,
        inputs=subgraphs[0].inputs,
        outputs=subgraphs[0].outputs,
        signatures=[
            EntryPoint(
                key,
                module.graphs.index(graph),
                {name: node.name for name, node in inputs.items()},
                {name: node.name for name, node in outputs.items()},
            )
            for key, graph, inputs, outputs in module.signatures
        ],
        ops=op_histogram(module.graphs),
        op_count=sum(graph.op_count for graph in subgraphs),
        weights=dict(weights.most_common()),
        weight_bytes=weights.total(),
        macs=sum(graph.macs for graph in subgraphs),
        peak_activation_bytes=max((n for g in entries for n in schedule(g).values()), default=0),
        dynamic_tensors=sum(node.type.static_shape is None for node in tensors),
        subgraphs=subgraphs,
        metadata={entry.name: entry.data.size for entry in module.metadata},
        archive_bytes=module.archive.size if module.archive else 0,
        arena=ArenaUse.of(module, target),
    )


def byte_text(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def count_text(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G", "T"))


def _scaled(count: int, units: Sequence[str]) -> str:
    """Three significant digits, and the unit for their power of a thousand."""
    rounded = round(count, 3 - len(str(count)))
    power = min((len(str(rounded)) - 1) // 3, len(units) - 1)
    return f"{rounded / 1000**power:.3g} {units[power]}".rstrip()
