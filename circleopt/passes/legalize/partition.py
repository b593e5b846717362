"""Outlining what a target runs into functions of their own.

Time on the host and time on the device alternate. Each operator gets the earliest turn, of its
own side, at which its operands are ready, and one turn of the device is one region. So no path
leaves a region and comes back to it, and no two regions could be one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from circleopt import nodes as op
from circleopt.builder.calls import moved_copy
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Input, Node, Out
from circleopt.shape_infer import infer_untyped
from circleopt.targets.target import Target

_OF_THE_TENSOR = ("stored_shape", "min", "max", "unnamed")


def outline_regions(module: Module, target: Target) -> int:
    """Outline each largest acyclic region of supported operators; returns how many there were."""
    module.gather_graphs()
    names = {graph.name for graph in module.graphs}
    fresh = (name for i in count() if (name := f"{target.name}_{i}") not in names)
    outlined = 0
    for graph in _host_graphs(module):
        infer_untyped(graph)
        on_host: set[Node] = set()
        regions, constants = _regions(graph, target, on_host)
        while leaving := {n for region in regions for n in _leaving_sizes(region, constants)}:
            on_host |= leaving
            regions, constants = _regions(graph, target, on_host)
        for region in regions:
            _outline(graph, region, constants, next(fresh), target.name)
        outlined += len(regions)
    module.gather_graphs()
    return outlined


def _host_graphs(module: Module) -> list[Graph]:
    """The entry points and their control flow. Any other callee is part of one operator."""
    found = [graph for graph in module.entry_graphs() if not graph.protected]
    seen = set(found)
    for graph in found:
        for node in graph.nodes:
            for callee in (
                node.subgraphs if isinstance(node, op.If | op.While | op.CallOnce) else ()
            ):
                if callee not in seen and not callee.protected:
                    seen.add(callee)
                    found.append(callee)
    return found


def _sources(node: Node) -> Iterator[Node]:
    return (x.op if isinstance(x, Out) else x for x in node.operands if x is not None)


def _regions(
    graph: Graph, target: Target, on_host: set[Node]
) -> tuple[list[list[Node]], set[Node]]:
    """The regions in running order, and the nodes of which each region takes a copy.

    Those are the constants, and supported operators on them such as a weight's Dequantize.
    """
    constants: set[Node] = set()
    turns: dict[Node, int] = {}  # odd on the device
    state_turn = 0
    for node in graph.ordered():
        if isinstance(node, Const | op.Encoded) and "is_variable" not in node.extras:
            constants.add(node)
        elif node.code:
            # State and control flow stay with the host, which keeps them in order.
            stateful = node.stateful
            supported = not (stateful or node.subgraph_options or target.faults(node))
            supported = supported and node not in on_host
            if supported and constants.issuperset(_sources(node)):
                constants.add(node)
                continue
            ready = max([state_turn * stateful, *(turns.get(x, 0) for x in _sources(node))])
            turns[node] = ready + (ready % 2 != supported)
            state_turn = turns[node] if stateful else state_turn
    _delay_side_branches(turns)
    regions = defaultdict(list)
    for node, turn in turns.items():
        if turn % 2:
            regions[turn].append(node)
    return [regions[turn] for turn in sorted(regions)], constants


def _leaving_sizes(region: list[Node], constants: set[Node]) -> Iterator[Node]:
    """The Shapes and Ranks behind each size that leaves a region.

    LiteRT computes sizes while it allocates, and crashes on a function that returns one.
    """
    inside = set(region)
    origins: dict[Node, set[Node]] = {}
    for node in region:
        computed = [x for x in _sources(node) if x not in constants]
        if isinstance(node, op.Shape | op.Rank):
            origins[node] = {node}
        elif all(x in origins for x in computed):
            origins[node] = {origin for x in computed for origin in origins[x]}
        if not all(inside.issuperset(result.users) for result in node.results):
            yield from origins.get(node, ())


def _delay_side_branches(turns: dict[Node, int]) -> None:
    """Move each connected piece of a region to the region that first needs it, if that is later.

    Its results then need not leave the device.
    """
    seen: set[Node] = set()
    for start in sorted(turns, key=turns.__getitem__, reverse=True):
        turn = turns[start]
        if start in seen or turn % 2 == 0:
            continue
        seen.add(start)
        piece, needed_at = [start], set()
        for node in piece:
            readers = [user for result in node.results for user in result.users if user in turns]
            needed_at |= {turns[reader] for reader in readers} - {turn}
            for other in (*readers, *_sources(node)):
                if turns.get(other) == turn and other not in seen:
                    seen.add(other)
                    piece.append(other)
        if needed_at and (first := min(needed_at)) % 2:
            turns.update(dict.fromkeys(piece, first))


def _outline(
    graph: Graph, region: list[Node], constants: set[Node], name: str, compiler: str
) -> None:
    from flatbuffers import flexbuffers

    copies: dict[Node | None, Any] = {None: None}
    arguments: dict[Node, Input] = {}
    members = _with_constants(region, constants)
    for node in members:
        for x in node.operands:
            if x is not None and x not in copies:
                copies[x] = arguments[x] = Input(**_as_tensor(x))
        for each in dict.fromkeys((node, *node.results)):
            copies[each] = moved_copy(each, copies)
    inside = set(region)
    leaving = [r for node in region for r in node.results if not inside.issuperset(r.users)]
    if not leaving:  # dead code
        return
    function = Graph(
        arguments.values(),
        [copies[result] for result in leaving],
        name=name,
        attributes={"compiler": compiler},
        keep=[copies[node] for node in members],
    )
    call = op.StablehloComposite(
        list(arguments),
        composite_name=f"circleopt.{compiler}",
        decomposition_subgraph=function,
        composite_attributes=bytes(flexbuffers.Dumps({"compiler": compiler})),
    )
    for index, result in enumerate(leaving):
        Out(call, index, **_as_tensor(result))
    graph.add(call, position=region[-1].position)
    for result, out in zip(leaving, call.results, strict=True):
        for user, index in list(result.uses):
            if user not in inside:
                graph.set_operand(user, index, out)
    graph.erase_dead(region)


def _with_constants(region: Iterable[Node], constants: set[Node]) -> list[Node]:
    """The region's operators, each after the constants that it needs."""
    order: dict[Node, None] = {}
    stack = list(region)[::-1]
    while stack:
        waiting = [x for x in _sources(stack[-1]) if x in constants and x not in order]
        stack += waiting
        if not waiting:
            order[stack.pop()] = None
    return list(order)


def _as_tensor(node: Node) -> dict[str, Any]:
    """The fields that make another node stand for the same tensor."""
    extras = {key: value for key, value in node.extras.items() if key in _OF_THE_TENSOR}
    return {"name": node.name, "type": node.type, "extras": extras}
