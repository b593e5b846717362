"""How well a module suits a target: what is rejected, and what its regions hold."""

from __future__ import annotations

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, NamedTuple

from circleopt.analysis.work import macs
from circleopt.errors import Problem
from circleopt.module import Module
from circleopt.nodes import Node, Output
from circleopt.targets.target import Target, region_of, rejected


class Region(NamedTuple):
    name: str
    ops: int
    macs: int
    input_bytes: int
    output_bytes: int


class Fit(NamedTuple):
    """A dynamic axis counts as 1 in these figures."""

    name: str
    """The target's."""
    rejections: list[Problem]
    regions: list[Region]
    macs: int
    """Those of the whole model."""
    delegate: bool = False
    """Whether what it rejects still runs, on slower kernels."""
    spared_by_fixed_shapes: int = 0
    replaced: tuple[str, ...] = ()
    """The kinds of operator of which it rejects fewer than before, the most first."""

    @classmethod
    def of(cls, module: Module, target: Target, earlier: Iterable[Problem] = ()) -> Fit:
        problems = list(rejected(module, target).values())
        operators = {graph: graph.operators() for graph in module.graphs}
        work = {graph: sum(map(macs, operators[graph])) for graph in module.graphs}
        regions = [
            Region(
                function.name,
                len(operators[function]),
                work[function],
                sum(x.type.byte_count() for x in call.operands if x),
                sum(result.type.byte_count() for result in call.results),
            )
            for graph in module.graphs
            for call in operators[graph]
            if (function := region_of(call)) and function.attributes["compiler"] == target.name
        ]
        fewer = Counter(p.op or "" for p in earlier) - Counter(p.op or "" for p in problems)
        replaced = tuple(code for code, _ in fewer.most_common())
        total = sum(work.values())
        return cls(target.name, problems, regions, total, bool(target.fallback), replaced=replaced)

    @property
    def mac_share(self) -> float:
        """The part of the model's MACs that lies in the regions; 0 where it has none."""
        return sum(region.macs for region in self.regions) / (self.macs or 1)

    @property
    def crossing_bytes(self) -> int:
        return sum(region.input_bytes + region.output_bytes for region in self.regions)

    def as_json(self) -> dict[str, Any]:
        fields = ("subgraph", "operator", "op", "name", "reasons")
        return {
            "name": self.name,
            "rejections": [{key: getattr(p, key) for key in fields} for p in self.rejections],
            "spared_by_fixed_shapes": self.spared_by_fixed_shapes,
            "regions": [region._asdict() for region in self.regions],
            "macs": self.macs,
            "mac_share": self.mac_share,
            "crossing_bytes": self.crossing_bytes,
        }


def fixed_by(change: Callable[[Module], object], module: Module, target: Target) -> set[Problem]:
    """The rejections of a module that are gone from a copy of it after `change`."""
    trial = module.copy()
    before = rejected(trial, target)
    if not before:
        return set()
    _number_operators(trial)
    gone = {_slot(node): problem for node, problem in before.items()}
    change(trial)
    after = {(_slot(node), node.code) for node in rejected(trial, target)}
    kept = after & {(slot, problem.op) for slot, problem in gone.items()}
    slots, slots_by_code = list(gone), defaultdict(list)
    for slot, problem in list(gone.items()):
        if (slot, problem.op) in kept:
            del gone[slot]
        else:
            slots_by_code[problem.op].append(slot)
    for slot, code in sorted(after - kept):
        # An operator that took in those after it has the slot of the last of them.
        if earlier := bisect(slots_by_code[code], slot):
            gone.pop(slots_by_code[code].pop(earlier - 1), None)
            gone.pop(slot, None)
        elif earlier := bisect(slots, slot):
            gone.pop(slots[earlier - 1], None)
    return set(gone.values())


def _number_operators(module: Module) -> None:
    """New operators inherit the slot of the one that they replace, which lets us follow them."""
    slots = count()
    for graph in module.graphs:
        for node in graph.operators():
            readers = (user for result in node.results for user in result.users)
            slot = next(slots)
            for each in (node, *(user for user in readers if isinstance(user, Output))):
                graph.describe(each, extras={**each.extras, "operator_slot": slot})


def _slot(node: Node) -> int:
    """A node that replaced none, such as the copy for an output, goes by what reads it."""
    while "operator_slot" not in node.extras:
        if not (readers := [user for result in node.results for user in result.users]):
            return -1
        node = readers[0]
    return int(node.extras["operator_slot"])
