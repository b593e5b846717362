"""Renaming axes, and sub-expressions of their sizes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from circleopt.errors import UsageError
from circleopt.graph import reachable_graphs
from circleopt.module import Module
from circleopt.types import Dim, Expr, dim


def rename_axis(module: Module, mapping: Mapping[str, str]) -> None:
    """Rename axes everywhere, all at once.

    A key is a name or an expression such as "past + seq", and the largest match wins. A number
    as a key applies inside expressions only. A key that the model lacks is ignored.
    """
    renamed = cache(_Renaming(mapping).size)
    for graph in reachable_graphs(module.graphs):
        for node in graph.nodes:
            shape, content = node.type.shape, node.content
            graph.set_type(
                node,
                node.type.with_shape(shape and map(renamed, shape)),
                content and tuple(map(renamed, content)),
            )


class _Renaming:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.names: dict[Dim, Expr] = {}
        for key, name in mapping.items():
            if not isinstance(name, str) or not name.isidentifier():
                raise UsageError(f"{name!r} cannot name an axis: use letters, digits and _")
            if (old := dim.parse(str(key))) is None:
                raise UsageError(f"{key!r} is no axis to rename; name a `?` by setting the shape")
            if (first := self.names.setdefault(old, dim.symbol(name))) != dim.symbol(name):
                raise UsageError(f"{old} cannot be renamed to both {first} and {name}")
        keys = [key for key in self.names if isinstance(key, Expr)]
        self.keys = sorted(keys, key=lambda key: (-key.size, -_numbers_in(key), str(key)))

    def size(self, size: Dim) -> Dim:
        return self._inside(size) if isinstance(size, Expr) else size

    def _inside(self, size: Dim) -> Dim:
        if not isinstance(size, Expr):
            return None if size is None else self._number(size)
        for key in self.keys:
            if times := _multiple(size, key):
                rest = dim.sub(size, dim.mul(times, key))
                factor = times if times in (1, -1) else self._inside(times)
                return dim.add(dim.mul(factor, self.names[key]), rest and self._inside(rest))
        return dim.add(*(self._term(*term) for term in size.terms.items()))

    def _term(self, monomial: dim.Monomial, coefficient: int) -> Dim:
        factors = [
            dim.symbol(atom) if isinstance(atom, str) else dim.div(*map(self._inside, atom))
            for atom in monomial
        ]
        unwritten = monomial and abs(coefficient) == 1
        return dim.mul(coefficient if unwritten else self._number(coefficient), *factors)

    def _number(self, number: int) -> Dim:
        name = self.names.get(abs(number))
        return number if name is None else dim.mul(name, 1 if number >= 0 else -1)


def _numbers_in(key: Expr) -> int:
    return sum(not monomial or abs(count) != 1 for monomial, count in key.terms.items())


def _multiple(size: Expr, key: Expr) -> Dim:
    """The factor f for which `size` contains every term of f * `key`, if there is one."""
    if whole := dim.exact_div(size, key):
        return whole
    leading = dim.from_terms([next(iter(key.terms.items()))])
    for term in size.terms.items():
        times = dim.exact_div(dim.from_terms([term]), leading)
        product = dim.mul(times, key)
        if isinstance(product, Expr) and product.terms.items() <= size.terms.items():
            return times
    return None
