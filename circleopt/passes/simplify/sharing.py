"""Computing and storing each thing once."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice

from circleopt import nodes as op
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass, rewrite
from circleopt.rewriting.replace import try_replace

_SAMPLE_BYTES = 256
_COMPARED_BYTES = 4096  # larger constants are left for remove_duplicate_const to find equal
_COMPARED_READERS = 256


@rewrite(Node)
def common_subexpression_elimination(n: Node) -> Sequence[Node] | None:
    """Run an operator once where several with the same operands and options give the same."""
    if not n.code:
        return None
    # A duplicate reads the same non-constant operands: search the users of the least used one.
    pivot = None
    for x in n.operands:
        if x is not None and not isinstance(x, Const):
            if len(x.uses) == 1:
                return None
            if pivot is None or len(x.uses) < len(pivot.uses):
                pivot = x
    pivot = pivot or next(filter(None, n.operands), None)
    for other, _ in islice(pivot.uses, _COMPARED_READERS) if pivot else ():
        earlier = type(other) is type(n) and other is not n and other.position <= n.position
        if earlier and _are_duplicates(n, other):
            return other.results
    return None


def _are_duplicates(a: Node, b: Node) -> bool:
    if len(a.operands) != len(b.operands):
        return False
    swaps = isinstance(a, op.Commutative) and not a.type.quantization
    if not (
        all(map(_same_value, a.operands, b.operands))
        or (swaps and all(map(_same_value, a.operands, b.operands[::-1])))
    ):
        return False
    same_types = [x.type for x in a.results] == [x.type for x in b.results]
    return same_types and _options(a) == _options(b) and not (a.stateful or b.stateful)


def _options(n: Node) -> object:
    """The options to compare. Those of a Cast or a static Reshape only repeat the result's type."""
    repeats = isinstance(n, op.Reshape) and n.shape is not None and n.type.static_shape is not None
    return None if repeats or isinstance(n, op.Cast) else n.options


def _same_value(a: Node | None, b: Node | None) -> bool:
    if a is b:
        return True
    if not (isinstance(a, Const) and isinstance(b, Const)) or a.type != b.type:
        return False
    small = a.data.size <= _COMPARED_BYTES
    return a.data is b.data or (small and bytes(a.data) == bytes(b.data))


@graph_pass
def share_sizes(graph: Graph, context: Context) -> bool:
    """Compute each dynamic size, or list of sizes, once, whichever tensors it is read from."""
    known = {n for n in graph.nodes if n.content and None not in n.content and n.uses}
    if len({(n.type, n.content) for n in known}) == len(known):
        return False
    first: dict[Hashable, Node] = {}
    changed = False
    for n in graph.ordered():
        if n in known and n.graph is graph and not isinstance(n, op.Leaf | op.Output):
            earlier = first.setdefault((n.type, n.content), n)
            if earlier.graph is graph and not n.stateful and not _only_copies(n):
                changed |= try_replace(n, earlier, context)
    return changed


def _only_copies(n: Node) -> bool:
    """Whether `n` is a Shape that saving adds, to give an output a tensor of its own."""
    return isinstance(n, op.Shape) and all(
        isinstance(user, op.Reshape) and user.x is n.x for user in n.users
    )


@graph_pass
def remove_duplicate_const(graph: Graph) -> bool:
    """Keep one of each set of constants with the same type and bytes."""
    groups: Iterable[list[Const]] = [
        [n for n in graph.nodes if isinstance(n, Const) and _is_shareable(n)]
    ]
    # Compare cheap keys first, so that weights are read only on a tie.
    for key in (_description, _sample, _checksum):
        groups = _split(groups, key)
    changed = False
    for kept, *others in list(groups):
        for other in others:
            if other.data.same_bytes(kept.data):
                graph.replace(other, kept)
                changed = True
    return changed


def _is_shareable(n: Const) -> bool:
    """An output has a name of its own, and a custom operator may write to what it is given."""
    if "is_variable" in n.extras or not n.uses:
        return False
    return not any(isinstance(user, op.Output | op.Foreign) for user, _ in n.uses)


def _split(
    groups: Iterable[list[Const]], key: Callable[[Const], Hashable]
) -> Iterator[list[Const]]:
    for group in groups:
        parts: dict[Hashable, list[Const]] = {}
        for node in group:
            parts.setdefault(key(node), []).append(node)
        yield from (part for part in parts.values() if len(part) > 1)


def _description(n: Const) -> Hashable:
    return n.type, n.data.size, n.extras.get("min"), n.extras.get("max")


def _sample(n: Const) -> Hashable:
    return n.data if n.data.is_deferred else bytes(n.data.view()[:_SAMPLE_BYTES])


def _checksum(n: Const) -> Hashable:
    checksum = 0
    if n.data.size > _SAMPLE_BYTES and not n.data.is_deferred:
        for chunk in n.data.chunks():
            checksum = zlib.crc32(chunk, checksum)
    return checksum
