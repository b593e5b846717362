"""Axis sizes: a number, an expression of named axes, or None for unknown.

An expression is a polynomial in canonical form, so equal sizes compare equal. Its
variables are symbols, and floor quotients that do not simplify. Arithmetic goes through
the functions here, which let unknown sizes through.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from circleopt.errors import UsageError
from circleopt.types.limits import MAX_EXPRESSION_SIZE, MAX_NESTING

Dim: TypeAlias = "int | Expr | None"
Atom: TypeAlias = "str | Quotient"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class Quotient(NamedTuple):
    """A division that rounds down."""

    numerator: int | Expr
    denominator: int | Expr

    def __str__(self) -> str:
        top, bottom = str(self.numerator), str(self.denominator)
        top = f"({top})" if re.search("[-+]", top) else top
        return f"{top}/({bottom})" if re.search("[-+*/]", bottom) else f"{top}/{bottom}"


class Expr:
    """A size that depends on named axes. Make one with `symbol` or `parse`."""

    __slots__ = ("_text", "declared", "size", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0])))
        self.size: int = sum(_size(atom) for monomial in terms for atom in monomial)
        positive_first = sorted(self.terms.items(), key=lambda term: term[1] < 0)
        text = " + ".join(_term_text(*term) for term in positive_first)
        self._text = text.replace("+ -", "- ")
        self.declared = _declared_value(terms)
        """The value at the sizes that the model declares, if every symbol is `resizable`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


def _declared_value(terms: Terms) -> int | None:
    def value(atom: Atom) -> int | None:
        if isinstance(atom, str):
            return int(atom.partition("=")[2]) if atom.startswith("?") and "=" in atom else None
        top, bottom = map(declared, atom)
        return top // bottom if top is not None and bottom else None

    total = 0
    for monomial, product in terms.items():
        for atom in monomial:
            if (factor := value(atom)) is None:
                return None
            product *= factor
        total += product
    return total


def declared(dim: Dim) -> int | None:
    """The number that the model declares for a size; None for a dynamic one."""
    return dim.declared if isinstance(dim, Expr) else dim


def as_declared(dim: Dim) -> Dim:
    """`dim` with each `resizable` symbol at its declared size."""
    if not isinstance(dim, Expr) or dim.declared is not None:
        return declared(dim)
    return substitute(dim, {s: n for s in symbols(dim) if (n := symbol(s).declared) is not None})


def _size(atom: Atom) -> int:
    return 1 if isinstance(atom, str) else 1 + sum(d.size for d in atom if isinstance(d, Expr))


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """Highest degree first, then by name: an order that long division can follow."""
    return -len(monomial), [str(atom) for atom in monomial]


def _term_text(monomial: Monomial, coefficient: int) -> str:
    symbols = [atom for atom in monomial if isinstance(atom, str)]
    quotients = [str(atom) for atom in monomial if not isinstance(atom, str)]
    count = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
    # A quotient needs no parentheses where it comes first, since `/` and `*` group leftward.
    factors = [*quotients[:1], *count, *symbols, *(f"({q})" for q in quotients[1:])]
    return "-" * (coefficient < 0) + "*".join(factors)


def terms_of(dim: int | Expr) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: Terms = {}
    for monomial, coefficient in terms:
        key = tuple(sorted(monomial, key=str))
        total[key] = total.get(key, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    if not any(total):
        return total.get((), 0)
    expr = Expr(total)
    return expr if expr.size <= MAX_EXPRESSION_SIZE else None


def symbol(name: str) -> Expr:
    return Expr({(name,): 1})


def resizable(number: int, size: int) -> Expr:
    """A symbol for a size that the model declares, but that may be another when it runs."""
    return symbol(f"?{number}={size}")


def add(*dims: Dim) -> Dim:
    total: int | Expr = 0
    for dim in dims:
        if isinstance(dim, int) and isinstance(total, int):
            total += dim
        elif dim is None or ((result := _sum(total, dim)) is None):
            return None
        else:
            total = result
    return total


def mul(*dims: Dim) -> Dim:
    total: Dim = 1
    for dim in dims:
        if isinstance(dim, int) and isinstance(total, int):
            total *= dim
        elif dim is None or total is None:
            return 0 if 0 in dims else None
        else:
            total = _product(total, dim)
    return total


@lru_cache(maxsize=4096)
def _sum(a: int | Expr, b: int | Expr) -> Dim:
    return from_terms([*terms_of(a).items(), *terms_of(b).items()])


@lru_cache(maxsize=4096)
def _product(a: int | Expr, b: int | Expr) -> Dim:
    left, right = terms_of(a).items(), terms_of(b).items()
    return from_terms((m + n, p * q) for m, p in left for n, q in right)


def sub(a: Dim, b: Dim) -> Dim:
    return add(a, mul(b, -1))


@lru_cache(maxsize=4096)
def exact_div(a: Dim, b: Dim) -> Dim:
    """The size whose product with `b` is `a` whatever the symbols stand for, or None."""
    if a is None or not b:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    divisor, scale = next(iter(terms_of(b).items()))
    quotient: Dim = 0
    while a:
        monomial, coefficient = next(iter(terms_of(a).items()))
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % scale:
            return None
        step = from_terms([(tuple(rest), coefficient // scale)])
        quotient, a = add(quotient, step), sub(a, mul(step, b))
        if quotient is None or a is None:
            return None
    return quotient


@lru_cache(maxsize=4096)
def div(a: Dim, b: Dim) -> Dim:
    """`a / b`, rounded down."""
    if a is None or not b:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := exact_div(a, b)) is not None:
        return exact
    if isinstance(b, Expr) or b < 0:
        return from_terms([((Quotient(a, b),), 1)])
    terms = terms_of(a).items()
    whole = from_terms((m, c // b) for m, c in terms if not m or c % b == 0)
    rest = sub(a, mul(whole, b))
    if not isinstance(rest, Expr):
        return None if rest is None else whole
    constant = rest.terms.get((), 0)
    if (common := math.gcd(b, *(c for m, c in rest.terms.items() if m))) > 1:
        reduced = add(exact_div(sub(rest, constant), common), constant // common)
        return add(whole, div(reduced, b // common))
    match [term for term in rest.terms.items() if term[0]]:
        case [((Quotient(inner, int(first)),), 1)] if first > 0:
            return add(whole, div(add(inner, constant * first), first * b))
    return add(whole, from_terms([((Quotient(rest, b),), 1)]))


def ceil_div(a: Dim, b: int) -> Dim:
    return div(add(a, b - 1), b)


def symbols(dim: Dim) -> list[str]:
    """The names in `dim`, each once."""
    names: list[str] = []
    for monomial in dim.terms if isinstance(dim, Expr) else ():
        for atom in monomial:
            names += [atom] if isinstance(atom, str) else symbols(atom[0]) + symbols(atom[1])
    return list(dict.fromkeys(names))


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the symbols in `values` replaced, all at once."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return values[atom] if atom in values else symbol(atom)
        return div(substitute(atom.numerator, values), substitute(atom.denominator, values))

    if not isinstance(dim, Expr):
        return dim
    return add(*(mul(c, *map(value, monomial)) for monomial, c in dim.terms.items()))


def parse(text: str) -> Dim:
    """Read a size such as `2*(past + seq)`; `?` is unknown."""
    tokens: list[str] = ["", *reversed(re.findall(r"\w+|//|\S", text))]
    error = UsageError(f"{text[:80]!r} is not an axis size: use names, whole numbers and + - * /")

    def factor(depth: int) -> Dim:
        token = tokens.pop()
        if token == "(" and depth < MAX_NESTING:
            inner = total(depth + 1)
            if tokens.pop() != ")":
                raise error
            return inner
        if token.isidentifier():
            return symbol(token)
        if token.isascii() and token.isdigit() and len(token) < 20:
            return int(token)
        if token != "?":
            raise error
        return None

    def product(depth: int) -> Dim:
        result = factor(depth)
        while tokens[-1] in ("*", "/", "//"):
            apply: Callable[[Dim, Dim], Dim] = mul if tokens.pop() == "*" else div
            result = apply(result, factor(depth))
        return result

    def total(depth: int) -> Dim:
        result = 0 if tokens[-1] == "-" else product(depth)
        while tokens[-1] in ("+", "-"):
            apply: Callable[[Dim, Dim], Dim] = add if tokens.pop() == "+" else sub
            result = apply(result, product(depth))
        return result

    result = total(0)
    if tokens != [""]:
        raise error
    return result
