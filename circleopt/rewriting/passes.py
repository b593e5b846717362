"""The three ways to make a pass of a function. Its name and docstring become the pass's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from circleopt.errors import UsageError
from circleopt.nodes import Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.replace import try_replace
from circleopt.rewriting.runner import BuiltPass

Replacement: TypeAlias = Node | Sequence[Node] | None


class Rewrite(BuiltPass):
    """A pass made of a function that proposes a node's replacement."""

    function: Callable[..., Replacement]

    def apply(self, subject: Node, context: Context) -> bool:
        new = self.call(subject, context)
        return new is not None and try_replace(subject, new, context)

    def part(
        self, name: str, doc: str, *roots: type[Node], when: Callable[[Any], object] | None = None
    ) -> Rewrite:
        """This rewrite under another name, for only these classes and nodes that suit `when`."""

        def propose(node: Node, context: Context) -> Any:
            return self.call(node, context) if when is None or when(node) else None

        return rewrite(*roots or self.roots, inexact=self.inexact)(propose).named(name, doc)

    def named(self, name: str, doc: str | None) -> Rewrite:
        self.name, self.__doc__ = name, doc
        return self


def rewrite(
    *roots: type[Node], inexact: bool = False, only_if_cheaper: bool = False
) -> Callable[[Callable[..., Replacement]], Rewrite]:
    """Make a pass of a function that takes a node of these classes and returns its replacement.

    The function returns None to decline, and one node per result for an operator with several.
    It never rewires, names or types anything.
    """
    if not roots or not all(isinstance(root, type) and issubclass(root, Node) for root in roots):
        raise UsageError("@rewrite needs the node classes to look at, as in @rewrite(Transpose)")
    return lambda propose: Rewrite(propose, roots, inexact, only_if_cheaper)


def local_pass(
    *roots: type[Node], inexact: bool = False
) -> Callable[[Callable[..., bool]], BuiltPass]:
    """For a function that changes several nodes around one, and says whether it did."""
    return lambda change: BuiltPass(change, roots, inexact)


def graph_pass(change: Callable[..., bool]) -> BuiltPass:
    """For a function that changes a whole graph, and says whether it did."""
    return BuiltPass(change)
