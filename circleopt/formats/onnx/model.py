"""From the bytes of an ONNX model to a Module."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, defs

from circleopt.analysis.constants import stored_constant
from circleopt.errors import ModelError, warn
from circleopt.formats.onnx.conversion import Conversion
from circleopt.formats.onnx.high_ranks import lower_high_ranks
from circleopt.formats.onnx.interface import inputs_of, output_of
from circleopt.formats.onnx.order import all_nodes
from circleopt.formats.onnx.refusals import Abandoned, Failure, refusal
from circleopt.formats.onnx.scope import MAX_DEPTH, OLDEST_OPSET, Scope, opsets_of
from circleopt.formats.onnx.stored_sizes import store_workable_sizes
from circleopt.formats.onnx.table import definition
from circleopt.graph import Graph
from circleopt.module import Module, Signature
from circleopt.nodes import FullyConnected, Gather, Input, Multiple, Node, Output

MAX_INLINED_NODES = 1_000_000


def parse(data: memoryview) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ModelError("the ONNX model is truncated or corrupt") from None
    if not model.graph.output:
        raise ModelError("the ONNX model has no graph with outputs; it may be truncated")
    if not model.opset_import:
        raise ModelError("the ONNX model names no opset; it may be truncated")
    opset, newest = opsets_of(model).get("", OLDEST_OPSET), defs.onnx_opset_version()
    if opset < OLDEST_OPSET and not all(_is_current(n, opset) for n in all_nodes(model.graph.node)):
        raise ModelError(f"ONNX opset {opset} is too old; {OLDEST_OPSET} is the first supported")
    if opset > newest:
        raise ModelError(f"ONNX opset {opset} is past {newest}; upgrade the onnx package")
    return model


def _is_current(node: NodeProto, opset: int) -> bool:
    """Whether the first supported opset still defines the operator as this older one does."""
    found = definition(node.op_type, OLDEST_OPSET, "")
    return found is not None and found.version <= opset


def convert(
    model: ModelProto,
    folder: str | None,
    dims: Mapping[str, int],
    input_shapes: Mapping[str, Sequence[int | str | None]],
) -> Module:
    conversion = Conversion(model, folder)
    _inlined_size(model.graph.node, conversion, {}, 0)
    failures, outputs = conversion.failures, []
    inputs = inputs_of(model.graph, dims, input_shapes, failures)
    with suppress(Abandoned):
        values = Scope(conversion, opsets_of(model), ChainMap()).graph(model.graph, inputs)
        for declared, x in zip(model.graph.output, values, strict=True):
            try:
                outputs.append(output_of(declared, x, frozen=bool(dims or input_shapes)))
            except ModelError as error:
                failures.append(Failure("", error, declared.name))
    if failures:
        raise refusal(failures)
    for note in sorted(conversion.notes):
        warn(note)
    graph = Graph(inputs.values(), outputs)
    store_workable_sizes(graph)
    signature = Signature("serving_default", graph, inputs, {n.name: n for n in outputs})
    module = Module(graph, signatures=[signature])
    for each in module.graphs:
        _tie_tables(each)
        _name_tensors(each, conversion.names)
        lower_high_ranks(each)
    return module


def _inlined_size(
    nodes: Iterable[NodeProto],
    conversion: Conversion,
    sizes: dict[tuple[str, ...], int],
    depth: int,
) -> int:
    """Refuse functions that never end, or that multiply a small file into an endless graph."""
    if depth > MAX_DEPTH:
        raise ModelError(f"its functions call themselves, or nest more than {MAX_DEPTH} deep")
    total = 0
    for node in all_nodes(nodes):
        key = node.domain, node.op_type, node.overload
        if key in conversion.functions and key not in sizes:
            sizes[key] = _inlined_size(conversion.functions[key].node, conversion, sizes, depth + 1)
        total += 1 + sizes.get(key, 0)
    if total > MAX_INLINED_NODES:
        raise ModelError(f"with its functions inlined it has over {MAX_INLINED_NODES} nodes")
    return total


def _tie_tables(graph: Graph) -> None:
    """Exporters store a tied output layer apart, transposed. Here it equals its table again."""
    gathered = (stored_constant(n.x) for n in graph.nodes if isinstance(n, Gather))
    tables = list(dict.fromkeys(filter(None, gathered)))
    for layer in [n for n in graph.nodes if isinstance(n, FullyConnected)] if tables else ():
        if (weights := stored_constant(layer.weights)) and weights not in tables:
            alike = (table for table in tables if table.type == weights.type)
            if same := next(
                (table for table in alike if table.data.same_bytes(weights.data)), None
            ):
                graph.replace(weights, same)


def _name_tensors(graph: Graph, names: Mapping[Node, str]) -> None:
    """A tensor keeps its ONNX name; one that a lowering made is named after what it leads to."""
    public = {output.x: output.name for output in reversed(graph.outputs)}
    taken = {node.name for node in (*graph.inputs, *graph.outputs)}
    stems: dict[Node, str] = {}
    repeats: Counter[str] = Counter()
    for node in reversed(graph.nodes):
        if isinstance(node, Input | Output):
            continue
        own = public.get(node) or names.get(node) or node.name
        stems[node] = own or next((stems[user] for user in node.users if user in stems), "")
        name = wanted = own or f"{stems[node]}/{type(node).__name__}"
        while name in taken and node not in public:
            repeats[wanted] += 1
            name = f"{wanted}~{repeats[wanted]}"
        if not isinstance(node, Multiple):
            taken.add(name)
            graph.describe(node, name=name)
