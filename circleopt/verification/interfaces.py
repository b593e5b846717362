"""Matching the ways to call one model with those of another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from circleopt.module import Module
from circleopt.types import Type
from circleopt.verification.staging import Entry

Twins: TypeAlias = dict[str | None, Entry]
"""B's entries, by the signature of A's."""


class UnlikeError(Exception):
    """The interfaces differ too much for one call to suit both."""


def entries(module: Module, other: Module) -> list[Entry]:
    """The main graph, and each signature that running the main graph does not cover."""
    theirs = {s.key: Entry.of(s) for s in other.signatures}
    entries = [Entry.main(module)]
    for entry in map(Entry.of, module.signatures):
        twin = theirs.get(entry.signature or "")
        if entry.graph is not module.main or (
            twin
            and _names(twin) == _names(entry)
            and (twin.graph is not other.main or _positions(twin) != _positions(entry))
        ):
            entries.append(entry)
    return entries


def _names(entry: Entry) -> list[list[str]]:
    return [[name for name, _ in side] for side in (entry.inputs, entry.outputs)]


def _positions(entry: Entry) -> list[int]:
    graph = entry.graph
    positions = {node: index for index, node in enumerate((*graph.inputs, *graph.outputs))}
    return [positions.get(node, -1) for _, node in (*entry.inputs, *entry.outputs)]


def twin_of(entry: Entry, other: Module) -> Entry:
    """The same entry of the other model, which must take and give the same."""
    twin = Entry.main(other)
    if entry.signature is not None:
        found = [Entry.of(s) for s in other.signatures if s.key == entry.signature]
        if not found:
            raise UnlikeError(f"B has no {entry.title}")
        if _names(twin := found[0]) != _names(entry):
            raise UnlikeError(f"{entry.title} has {_names(entry)} in A, {_names(twin)} in B")
    for side, ours, theirs in zip(("inputs", "outputs"), _names(entry), _names(twin), strict=True):
        if len(ours) != len(theirs):
            raise UnlikeError(f"{entry.title} has {len(ours)} {side} in A, {len(theirs)} in B")
    for (name, a), (_, b) in zip(entry.inputs, twin.inputs, strict=True):
        if not a.type.fits(b.type) or _quantized_differently(a.type, b.type):
            raise UnlikeError(f"input {name!r} is {a.type} in A, {b.type} in B")
    for (name, x), (_, y) in zip(entry.outputs, twin.outputs, strict=True):
        if _quantized_differently(x.x.type, y.x.type):  # running shows the rest of an output's type
            raise UnlikeError(f"output {name!r} is {x.x.type} in A, {y.x.type} in B")
    return twin


def _quantized_differently(a: Type, b: Type) -> bool:
    return a.dtype is b.dtype and a.dtype.is_integer and a.quantization != b.quantization


def narrower(a: Type, b: Type) -> Type:
    """An input's type with the sizes that either model fixes."""
    if a.shape is None or b.shape is None:
        return b if a.shape is None else a
    return a.with_shape(
        y if isinstance(y, int) else x for x, y in zip(a.shape, b.shape, strict=True)
    )


def renamings(module: Module, other: Module) -> Iterator[str]:
    """Differences of interface that could break a caller of A, although the answers agree."""
    ours, theirs = Entry.main(module), Entry.main(other)
    for side, a, b in zip(("inputs", "outputs"), _names(ours), _names(theirs), strict=True):
        if changed := [(x, y) for x, y in zip(a, b, strict=True) if x and x != y]:
            yield "{} were matched by position: A's {!r} is B's {!r}".format(side, *changed[0])
    for (name, x), (_, y) in zip(ours.inputs, theirs.inputs, strict=True):
        if x.type.shape is not None and narrower(x.type, y.type) != x.type:
            yield f"input {name!r} is {x.type} in A, but only {y.type} in B"
    known = {s.key: _names(Entry.of(s)) for s in other.signatures}
    for signature in module.signatures:
        if known.get(signature.key) != _names(Entry.of(signature)):
            yield f"B has no signature {signature.key!r} with A's input and output names"
