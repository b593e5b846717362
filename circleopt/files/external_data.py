"""The files beside an ONNX model that hold its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from onnx import GraphProto, NodeProto, TensorProto

from circleopt.files.paths import Path
from circleopt.formats.onnx.model import parse
from circleopt.types.blob import map_file


def data_files(path: Path) -> set[str]:
    """Those that exist; one that is missing is reported when its tensor is read."""
    model, folder = parse(map_file(path)), os.path.dirname(os.path.abspath(path))
    tensors = [*_in_graph(model.graph), *(t for f in model.functions for t in _in_nodes(f.node))]
    locations = {
        str(entry.value)
        for tensor in tensors
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    paths = (os.path.join(folder, location) for location in locations)
    return {os.path.realpath(each) for each in paths if os.path.isfile(each)}


def _in_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _in_graph(attribute.g)
