"""The runtimes that a run has to suit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from circleopt import nodes as op
from circleopt.module import Format, Module
from circleopt.nodes import Node
from circleopt.targets.litert_cpu import LITERT_CPU
from circleopt.targets.target import Target, find_target

# Who reads each format, its owner first. The others are held if they run the whole input.
_READERS = {
    "tflite": ("litert-cpu", "litert-gpu", "tflite-micro", "one", "onert"),
    "circle": ("one", "onert", "tflite-micro"),
}
_NPUS = ("ethos-u55", "ethos-u85", "ethos-n", "ethos-n-uint8")
_ACCELERATORS = ("litert-gpu", *_NPUS)  # the host runs what these reject
_LAYERS = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected, op.BatchMatMul)

_LARGEST_MICRO_WEIGHTS, _LARGEST_MICRO_ARENA = 16 << 20, 32 << 20


class Combined(Target):
    """A target that runs only what all of its members do. Its cost is that of the `lead`.

    A member with a fallback forbids only what that does; what the member itself rejects is slow.
    """

    def __init__(
        self,
        members: Sequence[Target],
        lead: Target,
        whole: Iterable[Target] = (),
        tolerated: Mapping[Target, set[object]] | None = None,
    ) -> None:
        super().__init__(lead.name, {}, cost=lead.cost, resizes=lead.resizes)
        self.members, self.lead = tuple(dict.fromkeys(members)), lead
        self.unresizable = tuple(cls for each in members for cls in each.unresizable)
        self.whole = tuple(whole)
        """The members that run all of the input. The others are accelerators, or the lead."""
        self.tolerated = tolerated or {each: set() for each in self.whole}
        """For each member to be watched, the kinds of fault that the input has."""
        self.firmware = next((each for each in self.whole if each.memory), None)
        """A member that links only the kernels which a model needs, and plans its memory."""
        self._strict = [each.fallback or each for each in self.members]

    def faults(self, node: Node) -> dict[object, list[str]]:
        return {(m, key): why for m in self._strict for key, why in m.faults(node).items()}

    def leaves_delegate(self, node: Node) -> bool:
        """Whether the lead hands an operator to its fallback."""
        fallback = self.lead.fallback
        return bool(fallback and self.lead.faults(node) and not fallback.faults(node))


def format_owner(format: Format) -> Target:
    return find_target(_READERS[format][0])


def plain_target(format: Format) -> Combined:
    """For passes that the user names: only the file's format limits them."""
    return Combined([format_owner(format)], Target("cpu", {}, cost=LITERT_CPU.cost))


def wanted_target(module: Module, wanted: Target) -> Combined:
    whole = [wanted] if not wanted.fallback and wanted.accepts(module) else []
    return Combined([wanted, format_owner(module.format)], wanted, whole)


def default_target(module: Module) -> Combined:
    """Every built-in runtime that runs all of a module, and each accelerator that runs a layer."""
    owner, *others = (find_target(n) for n in _READERS[module.format])
    if module.imported:
        others = others[:1]
    elif any(n.type.quantization for graph in module.graphs for n in graph.nodes):
        others += map(find_target, _NPUS)
    risks = {each: _risks(module, each) for each in others}
    whole = [each for each in others if risks[each] is not None and _fits(module, each)]
    operators = [n for graph in module.graphs for n in graph.nodes if n.code]
    layers = [n for n in operators if isinstance(n, _LAYERS)] or operators
    accelerators = (each for each in others if each.name in _ACCELERATORS and each not in whole)
    partly = [each for each in accelerators if not all(map(each.faults, layers))]
    tolerated = {each: risks[each] or set() for each in whole}
    if not module.imported:  # no accelerator has run a literal lowering, so it sets no standard
        tolerated |= {each: {*each.fault_kinds(module)} for each in partly}
    return Combined([owner, *whole, *partly], LITERT_CPU, whole, tolerated)


def _risks(module: Module, target: Target) -> set[object] | None:
    """The faults of a module that only some builds of a runtime have; None if it has others."""
    found = set()
    for kind in target.fault_kinds(module):
        if not hasattr(kind, "sometimes"):
            return None
        found.add(kind)
    return found


def _fits(module: Module, target: Target) -> bool:
    """Whether any microcontroller could hold the module, if the target is one."""
    if target.memory is None:
        return True
    weights = sum(blob.size for blob in {b for graph in module.graphs for b in graph.constants})
    return weights <= _LARGEST_MICRO_WEIGHTS and target.memory(module) <= _LARGEST_MICRO_ARENA
