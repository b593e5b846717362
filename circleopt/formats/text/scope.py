"""The nodes of a function or branch as it is read, and what its names stand for."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeAlias

from circleopt.nodes import Const, Input, Node

Label: TypeAlias = str | tuple[str]
"""What follows a `%` or `@`: a name, or in a tuple the digits of one that names nothing."""


class Scope:
    """A branch reads its parent's values through inputs of its own, made as it needs them."""

    def __init__(self, name: str, parent: Scope | None = None) -> None:
        self.name, self.parent = name, parent
        self.nodes: list[Node] = []
        self.values: dict[Label, Any] = {}
        self.labels: dict[Node, Label] = {}
        """The variable to which each node was first bound."""
        self.captured: dict[Node, Node] = {}
        self._bindings: Counter[str] = Counter()

    def find(self, label: Label) -> Any:
        if label in self.values or self.parent is None:
            return self.values.get(label)
        outer = self.parent.find(label)
        return outer and self.capture(outer)

    def capture(self, outer: Any) -> Any:
        if isinstance(outer, tuple):
            return tuple(map(self.capture, outer))
        if outer not in self.captured:
            # A copy, not an input: inference and kernels want axes and sizes to be constant.
            self.captured[outer] = (
                Const(outer.data, name=outer.name, type=outer.type)
                if isinstance(outer, Const)
                else Input(name=outer.name, type=outer.type)
            )
        return self.captured[outer]

    def visible(self) -> list[str]:
        return [*map(spelled, self.values), *(self.parent.visible() if self.parent else ())]

    def tensor_name(self, label: Label) -> str:
        """A variable names its tensor; one that is bound again names it apart."""
        name = name_in(label)
        self._bindings[name] += 1
        return name and (name if self._bindings[name] == 1 else f"{name}~{self._bindings[name]}")


def name_in(label: Label) -> str:
    return label if isinstance(label, str) else ""


def spelled(label: Label) -> str:
    return label if isinstance(label, str) else label[0]
