"""The nodes and variables of the function or branch that is being parsed."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeAlias

from circleopt.nodes import Const, Input, Node

Label: TypeAlias = str | tuple[str]
"""What follows `%` or `@`. A numeric label, such as `%7`, names no tensor and is a 1-tuple."""


class Scope:
    """A branch captures its parent's values as inputs, each made on first use."""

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
            # Constants are copied, since inference and kernels need axes and sizes to be constant.
            self.captured[outer] = (
                Const(outer.data, name=outer.name, type=outer.type)
                if isinstance(outer, Const)
                else Input(name=outer.name, type=outer.type)
            )
        return self.captured[outer]

    def visible(self) -> list[str]:
        return [*map(text_of, self.values), *(self.parent.visible() if self.parent else ())]

    def tensor_name(self, label: Label) -> str:
        """The variable's name, with `~2`, `~3` and so on appended each time it is rebound."""
        name = name_in(label)
        self._bindings[name] += 1
        return name and (name if self._bindings[name] == 1 else f"{name}~{self._bindings[name]}")


def name_in(label: Label) -> str:
    return label if isinstance(label, str) else ""


def text_of(label: Label) -> str:
    return label if isinstance(label, str) else label[0]
