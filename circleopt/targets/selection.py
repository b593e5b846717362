"""The runtimes that a run has to suit."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt import nodes as op
from circleopt.module import Format
from circleopt.nodes import Node
from circleopt.targets import constraints as c
from circleopt.targets.target import Target


def _in_tflite(n: Node) -> str | None:
    return f"only Circle has {n.code}" if n.circle_only else None


_READERS = {
    "tflite": Target("litert", {Node: [_in_tflite]}),
    "circle": Target("one", {Node: [], op.TransposeConv: [c.activations()]}),
}


class Combined(Target):
    """A target that runs only what all of its members do."""

    def __init__(self, members: Sequence[Target]) -> None:
        super().__init__(" and ".join(member.name for member in members), {})
        self.members = tuple(members)

    def faults(self, node: Node) -> dict[object, list[str]]:
        return {(m, key): why for m in self.members for key, why in m.faults(node).items()}


def select_target(format: Format, wanted: Target | None = None) -> Combined:
    """The runtime that defines the file's format, and the one that the user wants."""
    return Combined([_READERS[format], *filter(None, [wanted])])
