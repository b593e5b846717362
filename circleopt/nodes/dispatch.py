"""Tables that say what to do with an operator, keyed by its class or its family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")
Function = TypeVar("Function")


class Table(Generic[Entry]):
    """`@table(Relu, Tanh)` enters a function; a class without an entry gets its family's."""

    def __init__(self) -> None:
        self.entries: dict[Any, Entry] = {}
        self._found: dict[type, Entry | None] = {}

    def __call__(self, *classes: type) -> Callable[[Function], Function]:
        def enter(function: Function) -> Function:
            self.entries.update(dict.fromkeys(classes, function))  # type: ignore[arg-type]
            self._found.clear()
            return function

        return enter

    def find(self, cls: type) -> Entry | None:
        if cls not in self._found:
            family = (self.entries[base] for base in cls.__mro__ if base in self.entries)
            self._found[cls] = next(family, None)
        return self._found[cls]
