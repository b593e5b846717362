"""Edits at a model's boundary: the names, layout and quantization of its inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from circleopt import nodes as op
from circleopt.edit.guard import all_or_nothing, note_change
from circleopt.edit.layout_evidence import LayoutEvidence
from circleopt.edit.ports import (
    NameIndex,
    free_names,
    set_ports,
    shape_extras,
    stand_ins,
    tensor_of,
)
from circleopt.errors import UsageError, warn
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Input, Node, Output, i32
from circleopt.shape_infer import typed
from circleopt.types import Type

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@all_or_nothing
def rename(module: Module, names: Mapping[str, str]) -> None:
    """Rename inputs and outputs, all at once, as tensors and in signatures."""
    ports = NameIndex(module, "input or output", lambda graph: graph.inputs + graph.outputs)
    renamed: dict[Node, str] = {}
    for old, new in names.items():
        if not isinstance(new, str) or not new:
            raise UsageError(f"{new!r} is no name for {old!r}")
        for _, nodes in ports.find(old):
            for node in nodes:
                if renamed.setdefault(node, new) != new:
                    raise UsageError(f"{old!r} cannot be both {renamed[node]!r} and {new!r}")
    for graph in dict.fromkeys(node.graph for node in renamed if node.graph):
        own = {node: name for node, name in renamed.items() if node.graph is graph}
        free_names(graph, set(own.values()))
        for node, name in own.items():
            if isinstance(node, Output) and node.x.name == node.name and node.x.code:
                graph.describe(node.x, name=name)
            graph.describe(node, name=name)
        tensors = {(port.name, tensor_of(port)) for port in graph.inputs + graph.outputs}
        _refuse_clashes([name for name, _ in tensors], own)
    module.signatures = [
        s._replace(inputs=_renamed(s.inputs, renamed), outputs=_renamed(s.outputs, renamed))
        for s in module.signatures
    ]


def _renamed(ports: Mapping[str, Any], renamed: Mapping[Node, str]) -> dict[str, Any]:
    pairs = dict.fromkeys((renamed.get(node, name), node) for name, node in ports.items())
    _refuse_clashes([name for name, _ in pairs], renamed)
    return dict(iter(pairs))


def _refuse_clashes(names: list[str], renamed: Mapping[Node, str]) -> None:
    counts = Counter(names)
    for name in renamed.values():
        if counts[name] > 1:
            raise UsageError(f"two inputs or outputs would be named {name!r}")


@all_or_nothing
def set_io_layout(
    module: Module, layout: Literal["nhwc"] = "nhwc", *, inputs: bool = True, outputs: bool = True
) -> None:
    """Make the inputs and outputs of rank 4 channel-last, unless the model shows that they are."""
    if layout != "nhwc":
        raise UsageError(f"there is no layout {layout!r}; there is 'nhwc'")
    changed = False
    for graph in module.entry_graphs():
        ports = (*(graph.inputs if inputs else ()), *(graph.outputs if outputs else ()))
        chosen = _channel_first(graph, ports)
        if not chosen:
            continue
        free_names(graph, {node.name for node in chosen})
        replacements = {node: _channel_last(graph, node) for node in chosen}
        _replace_ports(module, graph, replacements, "the layout of the inputs and outputs")
        changed = True
    if not changed:
        sides = " or ".join(["input"] * inputs + ["output"] * outputs)
        warn(f"the layout stays: the model has no channel-first {sides} of rank 4")


def _channel_first(graph: Graph, ports: Sequence[Node]) -> list[Node]:
    """The NCHW ports among these. One whose layout is unclear is assumed to match the others."""
    evidence = LayoutEvidence(graph)
    images = [node for node in (*graph.inputs, *graph.outputs) if _type_of(node).rank == 4]
    last = {node: evidence.is_channel_last(node) for node in images}
    assumed = set(last.values()) - {None} == {True}
    if unclear := [repr(node.name) for node in ports if node in last and last[node] is None]:
        layout = "NHWC, as the other inputs and outputs are" if assumed else "NCHW"
        warn(f"no operator shows the layout of {', '.join(unclear)}; taken to be {layout}")
    return [n for n in ports if n in last and not (assumed if last[n] is None else last[n])]


def _type_of(port: Node) -> Type:
    return port.x.type if isinstance(port, Output) and port.type.shape is None else port.type


def _channel_last(graph: Graph, port: Node) -> Node:
    type = _type_of(port).permuted(TO_NHWC)
    numbers = [stand_ins(port)[axis] for axis in TO_NHWC] if port.type.shape else None
    fields: dict[str, Any] = {"name": port.name, "type": type}
    fields["extras"] = shape_extras(port, type, numbers)
    if isinstance(port, Output):
        moved = typed(op.Transpose(port.x, i32(TO_NHWC), name=port.name))
        return Output(moved, **fields)
    replacement = Input(**fields)
    if port.uses:
        graph.add(replacement, position=port.position)
        restored = typed(op.Transpose(replacement, i32(TO_NCHW), name=f"{port.name}/nchw"))
        graph.add(restored, position=min(user.position for user in port.users) - 1)
        graph.replace_all_uses(port, restored)
    return replacement


@all_or_nothing
def strip_io_quantization(module: Module) -> dict[str, Type]:
    """Drop each Quantize and Dequantize at an input or output.

    Returns the new type of each input and output that changed, with its scale and zero point.
    """
    changed: dict[str, Type] = {}
    for graph in module.entry_graphs():
        replacements: dict[Node, Node] = {}
        for port in graph.inputs:
            users = port.users
            if not any(map(_converts, users)):
                continue
            if all(_converts(user) and user.type == users[0].type for user in users):
                replacements[port] = replacement = Input(
                    name=port.name, **_converted(port, users[0])
                )
                for user in users:
                    graph.replace_all_uses(user, replacement)
                    graph.erase(user)
            else:
                warn(f"input {port.name!r} stays {port.type.dtype}: it is read in several forms")
        for output in graph.outputs:
            if _converts(output.x):
                source = output.x.operands[0]
                assert source is not None
                replacements[output] = Output(
                    source, name=output.name, **_converted(output, source)
                )
        if replacements:
            _replace_ports(module, graph, replacements, "the types of the inputs and outputs")
        changed.update(
            (replacement.name, replacement.type) for replacement in replacements.values()
        )
    if not changed:
        warn("nothing to strip: no input or output is only quantized or dequantized")
    return changed


def _converts(node: Node) -> bool:
    return (
        isinstance(node, op.Quantize | op.Dequantize)
        and not isinstance(node.x, op.Const | op.Encoded)
        and bool(node.type.quantization or node.x.type.quantization)
    )


def _converted(port: Node, inner: Node) -> dict[str, Any]:
    type = inner.type.with_shape(_type_of(port).shape)
    return {"type": type, "extras": {k: v for k, v in port.extras.items() if k == "stored_shape"}}


def _replace_ports(
    module: Module, graph: Graph, replacements: Mapping[Node, Any], outdated: str
) -> None:
    inputs = [replacements.get(node, node) for node in graph.inputs]
    outputs = [replacements.get(node, node) for node in graph.outputs]
    set_ports(module, graph, inputs, outputs, replacements)
    note_change(module, graph, outdated)
