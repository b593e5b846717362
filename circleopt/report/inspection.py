"""What a model takes, gives, holds and costs. Every count takes a dynamic axis as 1."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.types import Dim, DType, Expr, Type


def macs(node: Node) -> int:
    """The multiply-accumulates of a convolution, product or recurrent cell; 0 for the rest."""
    match node:
        case op.Conv2D():
            return _elements(node) * _product(_shape(node.filter)[1:])
        case op.DepthwiseConv2D():
            return _elements(node) * _product(_shape(node.filter)[1:3])
        case op.Conv3D():
            return _elements(node) * _product(_shape(node.filter)[:4])
        case op.TransposeConv() | op.Conv3DTranspose():
            return _rows(node.x) * _elements(node.filter)
        case op.FullyConnected():
            return _elements(node) * _product(_shape(node.weights)[-1:])
        case op.BatchMatMul():
            matrix = _shape(node.x)[-2:]
            return _elements(node) * _product(matrix[:1] if node.adj_x else matrix[1:])
        case op.Svdf() | op.Rnn() | op.UnidirectionalSequenceRnn() | op.Gru():
            return _cell_macs(node.x, node.operands[1:])
        case (
            op.UnidirectionalSequenceLstm() | op.Lstm() | op.BidirectionalSequenceLstm()
            | op.BidirectionalSequenceRnn()
        ) if node.operands and (x := node.operands[0]):  # fmt: skip
            return _cell_macs(x, node.operands[1:])
    return 0


def _cell_macs(x: Node, parameters: Iterable[Node | None]) -> int:
    """Each step of a recurrent cell multiplies by each of its matrices once."""
    matrices = [p for p in parameters if p and p.type.rank == 2 and _is_weight(p)]
    return _rows(x) * sum(map(_elements, matrices))


def _shape(node: Node) -> Sequence[Dim]:
    return node.type.shape or ()


def _product(sizes: Iterable[Dim]) -> int:
    return math.prod(size for size in sizes if isinstance(size, int))


def _elements(node: Node) -> int:
    return _product(_shape(node))


def _rows(node: Node) -> int:
    return _product(_shape(node)[:-1])


def _is_weight(node: Node) -> bool:
    """Runtimes unpack a stored weight once, so that result is no activation either."""
    while isinstance(node, op.Dequantize | op.Densify):
        node = node.x
    return isinstance(node, op.Const | op.Encoded)


def activation_memory(graph: Graph) -> list[int]:
    """For each operator in running order, the bytes of the tensors that are alive as it runs.

    No tensor shares memory with another, and the tensors of called subgraphs are left out.
    """
    steps = {node: step for step, node in enumerate(graph.operators())}
    changes = [0] * (len(steps) + 1)
    for node in graph.nodes:
        if isinstance(node, op.Multiple | op.Output) or _is_weight(node) or not steps:
            continue
        first = steps.get(node.op if isinstance(node, op.Out) else node, 0)
        last = max((steps.get(user, len(steps) - 1) for user, _ in node.uses), default=first)
        if "is_variable" in node.extras:
            first, last = 0, len(steps) - 1
        if node.uses or not isinstance(node, op.Scratch):
            changes[first] += node.type.byte_count()
            changes[last + 1] -= node.type.byte_count()
    return list(accumulate(changes[:-1]))


def schedule(graph: Graph) -> dict[Node, int]:
    """`activation_memory` by operator, with each callee's operators after its first call."""
    steps: dict[Node, int] = {}
    seen = {graph}
    stack = list(zip(graph.operators(), activation_memory(graph), strict=True))[::-1]
    while stack:
        node, alive = stack.pop()
        steps[node] = alive
        for callee in reversed(node.subgraphs):
            if callee not in seen:
                seen.add(callee)
                passed = {x for x in (*node.operands, *node.results) if x and not _is_weight(x)}
                outside = alive - sum(x.type.byte_count() for x in passed)
                inside = zip(callee.operators(), activation_memory(callee), strict=True)
                stack += [(inner, outside + size) for inner, size in inside][::-1]
    return steps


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

    def as_json(self) -> dict[str, Any]:
        return {key: _plain(value) for key, value in self._asdict().items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Port):
        return {key: _plain(item) for key, item in value.as_json().items()}
    if isinstance(value, Subgraph | EntryPoint):
        return {key: _plain(item) for key, item in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def inspect(module: Module) -> Inspection:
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
