"""Replacing what a file's format or its runtimes cannot hold."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from circleopt import nodes as op
from circleopt.builder.decompositions import expanded
from circleopt.graph import Graph
from circleopt.module import Format, Module
from circleopt.nodes import Const, Node
from circleopt.shape_infer import typed
from circleopt.targets.versions import required_version
from circleopt.types import DType, Quantization, Type


def with_zero_bias(n: Node) -> Node | None:
    """Give a new convolution without a bias one of zeros: several runtimes crash without it."""
    if not isinstance(n, op.Conv2D | op.DepthwiseConv2D) or n.bias or "version" in n.extras:
        return None
    channels = n.type.shape and n.type.shape[-1]
    if not isinstance(channels, int):
        return None
    bias = Type(n.x.type.dtype)
    if (x := n.x.type.quantization) and (filter := n.filter.type.quantization):
        dtype = DType.INT64 if n.x.type.dtype is DType.INT16 else DType.INT32
        bias = Type(dtype, None, Quantization([x.scales[0] * scale for scale in filter.scales]))
    return n.with_fields(bias=Const(np.zeros(channels), type=bias), type=n.type)


def convert(module: Module, format: Format) -> None:
    """Make a module one of this format, so that passes see the operators that will be saved."""
    for graph in module.graphs:
        for node, lowered in lowerings(graph, format):
            graph.replace(node, typed(lowered))
        for node in graph.nodes if format != module.format else ():
            # Circle's runtimes cannot read buffers by offset; LiteRT checks versions.
            extras = {key: value for key, value in node.extras.items() if key != "offset"}
            if "version" in extras and format == "tflite":
                extras["version"] = max(extras["version"], required_version(node))
            graph.describe(node, extras=extras)
    if format != module.format:
        module.extras.pop("version", None)
        module.format = format


def lowerings(graph: Graph, format: Format) -> Iterator[tuple[Node, Node]]:
    for node in list(graph.nodes):
        foreign = node.circle_only and format != "circle"
        if lowered := expanded(node) if foreign else with_zero_bias(node):
            yield node, lowered
