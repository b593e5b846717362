"""Dropping from a model all that the runtime does not read."""

from __future__ import annotations

import hashlib

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Node
from circleopt.types import Blob, Quantization, Type

_NOTES = (
    "CONVERSION_METADATA", "debug_metadata", "min_runtime_version", "ONE_op_table",
    "ONE_source_table",
)  # fmt: skip
_FOR_LITERT = ("TFLITE_METADATA", "model_control_dependencies", "reduced_precision_support")
"""Metadata of any other name stays, since firmware may look for it."""

_UNREAD = (
    "debug_metadata_index", "has_rank", "max", "min", "quantization_table", "quantized_dimension",
    "zero_point",
)  # fmt: skip


def strip(module: Module, *, micro_only: bool = False) -> None:
    """Inputs, outputs and signatures keep their names. No operator changes.

    With `micro_only`, what only other runtimes and libraries read goes as well.
    """
    dropped = (*_NOTES, *_FOR_LITERT) if micro_only else _NOTES
    module.metadata = [entry for entry in module.metadata if entry.name not in dropped]
    module.description = None
    module.extras.pop("habits", None)
    module.extras.pop("metadata_buffer", None)
    if micro_only:
        module.archive = None
    blobs: dict[bytes, Blob] = {}
    for graph in module.graphs:
        graph.extras.pop("debug_metadata_index", None)
        if not graph.attributes:
            graph.name = ""
        if not any("tensor_slot" in node.extras for node in graph.nodes):  # metadata counts them
            drop_unread_tensors(graph)
        public = graph is module.main or any(each.graph is graph for each in module.signatures)
        for node in graph.ordered():
            extras = {key: value for key, value in node.extras.items() if key not in _UNREAD}
            if public and node.name and isinstance(node, op.Input | op.Output):
                graph.describe(node, extras=extras)
            else:
                graph.describe(node, name="", extras={**extras, "unnamed": True})
            if isinstance(node, Const) and "pinned_buffers" not in module.extras:
                _shrink_constant(graph, node, blobs, micro_only)


def drop_unread_tensors(graph: Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(node, op.Leaf) and not isinstance(node, op.Input) and not node.uses:
            graph.erase(node)


def _shrink_constant(graph: Graph, n: Const, blobs: dict[bytes, Blob], micro_only: bool) -> None:
    digest = hashlib.sha256(n.data.view()).digest()
    blob, type = blobs.setdefault(digest, n.data), n.type
    if micro_only and type.quantization and all(map(_is_convolution_bias, n.uses)):
        type = Type(type.dtype, type.shape)
    elif (scales := type.quantization) and scales.per_tensor and scales.axis:
        type = type.with_dtype(type.dtype, Quantization(scales.scales, scales.zero_points))
    if blob is not n.data or type is not n.type:
        shared = Const(blob, type=type, extras=n.extras)
        graph.replace_all_uses(n, shared)
        graph.erase(n)


def _is_convolution_bias(use: tuple[Node, int]) -> bool:
    """These kernels work the bias's scale out from those of the input and the weights."""
    user, index = use
    convolves = isinstance(user, op.Conv2D | op.DepthwiseConv2D)
    return convolves and index == 2 and user.type.dtype in ("i8", "i16")
