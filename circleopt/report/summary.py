"""The few figures that say what a run did."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from circleopt.analysis.axes import moves_data
from circleopt.analysis.constants import stored_constant
from circleopt.module import Module
from circleopt.nodes import Const, Encoded, Node, Transpose

if TYPE_CHECKING:
    from circleopt.report.fit import Fit
    from circleopt.verification.verdict import Verdict


def transposed_bytes(node: Node) -> int:
    """What a node copies to reorder a run-time tensor, counting each dynamic axis as 1."""
    if not isinstance(node, Transpose) or stored_constant(node.x):
        return 0
    shape, perm = node.x.type.shape, node.perm.ints if isinstance(node.perm, Const) else None
    if shape and perm and all(-len(shape) <= axis < len(shape) for axis in perm):
        return node.type.byte_count() * moves_data(shape, [axis % len(shape) for axis in perm])
    return node.type.byte_count()


class Figures(NamedTuple):
    ops: int
    transposes: int
    transposed_bytes: int
    weight_bytes: int

    @classmethod
    def of(cls, module: Module) -> Figures:
        nodes = [node for graph in module.graphs for node in graph.nodes]
        transposes = [node for node in nodes if isinstance(node, Transpose)]
        blobs = {node.data for node in nodes if isinstance(node, Const | Encoded)}
        return cls(
            ops=sum(1 for node in nodes if node.code),
            transposes=len(transposes),
            transposed_bytes=sum(map(transposed_bytes, transposes)),
            weight_bytes=sum(blob.size for blob in blobs if blob),
        )


class Summary(NamedTuple):
    before: Figures
    after: Figures
    passes: dict[str, int]
    """How many changes each pass made, for those that made any."""
    target: Fit | None = None
    verdict: Verdict | None = None

    @property
    def changed(self) -> bool:
        return bool(self.passes)

    def as_json(self) -> dict[str, Any]:
        return {
            "before": self.before._asdict(),
            "after": self.after._asdict(),
            "passes": self.passes,
            **({} if self.target is None else {"target": self.target.as_json()}),
            **({} if self.verdict is None else {"verdict": self.verdict.as_json()}),
        }
