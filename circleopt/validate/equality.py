"""Whether two models are the same computation, whatever their tensors and graphs are called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np

from circleopt.errors import CircleOptError, ShapeError, UsageError, printable
from circleopt.graph import Graph, reachable_graphs
from circleopt.module import Module
from circleopt.nodes import Const, Input, Node, Out, Output
from circleopt.shape_infer import infer_untyped
from circleopt.types import Blob, DType, Quantization, StoredTensor, Type

_MEANINGFUL_EXTRAS = (
    "is_variable", "sparsity", "compression_type", "external", "data", "variant_tensors",
    "intermediates", "custom_options", "bytecode",
)  # fmt: skip


class NotEqualError(CircleOptError, AssertionError):
    """Two models differ. Test runners show it as a failed assertion."""


def structural_equal(a: Module | Graph, b: Module | Graph) -> bool:
    """Whether both have the same operators, wiring, options, types, constants and attributes.

    The names of tensors and graphs do not count, nor does the order of independent operators,
    nor what a file holds beside its graphs. Axis names do, being part of a type.
    """
    return _first_difference(a, b) is None


def assert_structural_equal(a: Module | Graph, b: Module | Graph) -> None:
    """Raise an AssertionError that shows the first difference, unless `structural_equal`."""
    if difference := _first_difference(a, b):
        raise NotEqualError(difference)


def _first_difference(a: Module | Graph, b: Module | Graph) -> str | None:
    left, right = _graphs(a), _graphs(b)
    pairs = [(left[0], right[0])]
    seen = set(pairs)
    spare = _uncalled(left), _uncalled(right)
    if len(spare[0]) != len(spare[1]):
        return f"they have {len(left)} and {len(right)} graphs"
    pairs += zip(*spare, strict=True)
    for graph, other in pairs:
        partners: dict[Node, Node] = {}
        if difference := _graph_difference(graph, other, partners):
            return f"in graph {graph.name!r}, {difference}"
        for node, partner in partners.items():
            for callees in zip(node.subgraphs, partner.subgraphs, strict=True):
                if callees not in seen:
                    seen.add(callees)
                    pairs.append(callees)
    return None


def _graphs(subject: Module | Graph) -> list[Graph]:
    if not isinstance(subject, Module | Graph):
        raise UsageError(f"only modules and graphs can be compared, not {type(subject).__name__}")
    graphs = reachable_graphs(subject.graphs if isinstance(subject, Module) else [subject])
    for graph in reversed(graphs):
        with suppress(ShapeError):
            infer_untyped(graph)
    return graphs


def _uncalled(graphs: list[Graph]) -> list[Graph]:
    called = {callee for graph in graphs for callee in graph.callees}
    return [graph for graph in graphs[1:] if graph not in called]


def _roots(graph: Graph) -> dict[str, list[Node]]:
    order = graph.ordered()
    inner = [node for node in order if not isinstance(node, Input | Output | Out)]
    stateful = {node: None for node in inner if node.code and node.stateful}
    return {
        "inputs": list(graph.inputs),
        "outputs": list(graph.outputs),
        "stateful operators": list(stateful),
        "unused nodes": [
            node
            for node in inner
            if node not in stateful and not any(result.uses for result in node.results)
        ],
    }


def _graph_difference(a: Graph, b: Graph, partners: dict[Node, Node]) -> str | None:
    """Walks both from their roots. A difference spreads to its users: report the earliest."""
    if not same_value(a.attributes, b.attributes):
        return f"the attributes differ: {a.attributes} and {b.attributes}"
    stack: list[tuple[Node, Node]] = []
    for (what, left), right in zip(_roots(a).items(), _roots(b).values(), strict=True):
        if len(left) != len(right):
            return f"the number of {what} differs: {len(left)} and {len(right)}"
        stack += zip(left, right, strict=True)
    stack.reverse()
    taken: set[Node] = set()
    seen: set[tuple[Node, Node]] = set()
    found: list[tuple[Node, Node, str]] = []
    while stack:
        node, other = pair = stack.pop()
        if pair in seen:
            continue
        seen.add(pair)
        if not isinstance(node, Const):  # one constant may stand for several equal ones
            if node in partners or other in taken:
                found.append((node, other, "different values are read"))
                continue
            partners[node] = other
            taken.add(other)
        if difference := next(differences(node, other), None):
            found.append((node, other, difference))
        if type(node) is type(other):
            operands = zip(node.operands, other.operands, strict=False)
            stack += [(x, y) for x, y in operands if x and y]
    if not found:
        return None
    places = {node: place for place, node in enumerate(a.ordered())}
    node, other, difference = min(found, key=lambda each: places[each[0]])
    return f"{difference}\n  a: {_describe(node)}\n  b: {_describe(other)}"


def differences(a: Node, b: Node) -> Iterator[str]:
    """How two nodes differ in themselves, leaving aside what they read and call."""
    if type(a) is not type(b):
        yield f"{type(a).__name__} and {type(b).__name__} differ"
        return
    if [x is None for x in a.operands] != [x is None for x in b.operands]:
        yield "the number of operands differs"
    left, right = a.stored_options(), b.stored_options()
    for key, value in left.items():
        if key != "data" and not same_value(value, right[key]):
            yield f"{key} differs: {_shown(value)} and {_shown(right[key])}"
    for x, y in zip_longest(_types(a), _types(b)):
        if not same_value(x, y):
            yield f"the types differ: {x} and {y}"
    if not same_value(left.get("data"), right.get("data")):
        yield f"the values differ{_first_element(a, b)}"
    for x, y in zip(a.results, b.results, strict=False):
        for key in _MEANINGFUL_EXTRAS:
            if not same_value({**a.extras, **x.extras}.get(key), {**b.extras, **y.extras}.get(key)):
                yield f"{key} differs"


def _types(node: Node) -> list[Type]:
    if isinstance(node, Output) and node.type.dtype is DType.NONE:
        return [node.x.type]
    return [result.type for result in node.results]


def same_value(a: Any, b: Any) -> bool:
    """Equality to the bit. Graphs count as equal here; the caller compares them."""
    match a, b:
        case Graph(), Graph():
            return True
        case Blob(), Blob():
            return bool(a.same_bytes(b))
        case Type(), Type():
            same = (a.dtype, a.shape) == (b.dtype, b.shape)
            return same and same_value(a.quantization, b.quantization)
        case Quantization(), Quantization():
            return a == b or all(
                same_value(getattr(a, key), getattr(b, key)) for key in Quantization.__slots__
            )
        case StoredTensor(), StoredTensor():
            return same_value((a.type, a.data), (b.type, b.data))
        case Mapping(), Mapping():
            return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
        case tuple() | list(), tuple() | list():
            return len(a) == len(b) and all(map(same_value, a, b))
        case float(), float():
            return bool(a.hex() == b.hex())
    return bool(a == b)


def _first_element(a: Node, b: Node) -> str:
    if not (isinstance(a, Const) and isinstance(b, Const) and a.type == b.type):
        return ""
    x, y = a.array, b.array
    unequal = (x != y) & ((x == x) | (y == y))
    if not unequal.any():
        return ""
    index = np.unravel_index(np.argmax(unequal), x.shape)
    return f" at {[int(i) for i in index]}: {x[index]!s:.40} and {y[index]!s:.40}"


def _shown(value: Any) -> str:
    return str(getattr(value, "name", None) or repr(value))[:80]


def _describe(node: Node) -> str:
    op = node.op if isinstance(node, Out) else node
    place = node.graph.problem(node).place if node.graph else ""
    operands = ", ".join(repr(x) for x in op.operands[:8])
    results = ", ".join(map(str, _types(node)[:8]))
    return printable(
        f"{type(op).__name__}({operands}) -> {results}" + (f"  at {place}" * bool(place))
    )
