"""About how many bytes a graph takes in a flatbuffer, without writing one."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.graph import STEM_LENGTH, Graph
from circleopt.nodes import Const, Node

_TENSOR_BYTES = 48  # its table, shape and name's length
_OPERATOR_BYTES = 48  # its table, options and lists of tensors


def _tables(n: Node, name_length: int) -> int:
    return _TENSOR_BYTES + name_length + _OPERATOR_BYTES * bool(n.code)


def footprint(graph: Graph) -> int:
    return sum(blob.size for blob in graph.constants) + sum(
        _tables(n, len(n.name)) for n in graph.nodes
    )


def growth(gone: Sequence[Node], added: Sequence[Node], kept: set[Node | None]) -> int:
    """What the footprint gains when `added`, which read `kept`, take the place of `gone`."""
    dead, held = set(gone), gone[0].graph.constants if gone else {}
    read = {x for n in gone for x in n.operands if isinstance(x, Const) and x not in kept}
    read = {x for x in read if all(user in dead for user, _ in x.uses)}
    freed = {x.data for x in read if all(each in read for each in held[x.data])}
    stored = {n.data for n in added if isinstance(n, Const)}
    gained = sum(blob.size for blob in stored if blob not in held)
    gained += sum(_tables(n, len(n.name) or STEM_LENGTH) for n in added)
    lost = sum(blob.size for blob in freed - stored)
    if added and gone:  # the last new node takes over the first old one's name
        lost += _tables(gone[0], len(added[-1].name) or STEM_LENGTH)
    return gained - lost - sum(_tables(n, len(n.name)) for n in (*gone[1:], *read))
