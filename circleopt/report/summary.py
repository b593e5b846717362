"""The few figures that say what a run did."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from circleopt.analysis.axes import moves_data
from circleopt.analysis.constants import stored_constant
from circleopt.formats.flatbuffer import runtime_version
from circleopt.module import Metadata, Module
from circleopt.nodes import Const, Encoded, Node, Transpose
from circleopt.passes.tune.size_checks import checked_axes
from circleopt.rewriting.internal import without_internal
from circleopt.targets.target import Target
from circleopt.targets.versions import required_version

if TYPE_CHECKING:
    from circleopt.passes.memory.fitting import Fitted
    from circleopt.report.arena import ArenaUse
    from circleopt.report.fit import Fit
    from circleopt.report.quantization import QuantizationCost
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
    arena_bytes: int | None = None
    """For a target that plans its memory."""

    @classmethod
    def of(cls, module: Module, target: Target | None = None) -> Figures:
        nodes = [node for graph in module.graphs for node in graph.nodes]
        transposes = [node for node in nodes if isinstance(node, Transpose)]
        blobs = {node.data for node in nodes if isinstance(node, Const | Encoded)}
        return cls(
            ops=sum(1 for node in nodes if node.code),
            transposes=len(transposes),
            transposed_bytes=sum(map(transposed_bytes, transposes)),
            weight_bytes=sum(blob.size for blob in blobs if blob),
            arena_bytes=target.memory(without_internal(module))
            if target and target.memory
            else None,
        )

    def as_json(self) -> dict[str, int]:
        return {key: value for key, value in self._asdict().items() if value is not None}


def _release(entry: Metadata, operators: Iterable[tuple[str, int]]) -> str | None:
    later = runtime_version.releases_after(entry)
    needs = {later[each] for each in operators if each in later}
    return max(needs, key=lambda release: [*map(int, release.split("."))], default=None)


class Requirements(NamedTuple):
    """What a model asks of its runtime and its caller."""

    operators: frozenset[str] = frozenset()
    fixed_axes: frozenset[tuple[str, int]] = frozenset()
    """The inputs, by name, and their axes on which the runtime refuses another size."""
    min_runtime_version: str | None = None
    fixed_sizes: bool = False
    """Whether inputs must have their declared sizes, though no operator may check that."""

    @classmethod
    def of(cls, module: Module) -> Requirements:
        operators = [n for graph in module.graphs for n in graph.nodes if n.code]
        made = ((n.code, required_version(n)) for n in operators if "version" not in n.extras)
        entries = [entry for entry in module.metadata if entry.name == runtime_version.NAME]
        return cls(
            frozenset(n.code for n in operators),
            frozenset((x.name, axis) for g in module.graphs for x, axis in checked_axes(g)),
            _release(entries[0], made) if entries else None,
            module.fixed_sizes,
        )

    def beyond(self, earlier: Requirements) -> Requirements:
        version = self.min_runtime_version
        return Requirements(
            self.operators - earlier.operators,
            self.fixed_axes - earlier.fixed_axes,
            None if version == earlier.min_runtime_version else version,
            self.fixed_sizes > earlier.fixed_sizes,
        )


class Summary(NamedTuple):
    before: Figures
    after: Figures
    passes: dict[str, int]
    """How many changes each pass made, for those that made any."""
    target: Fit | None = None
    verdict: Verdict | None = None
    runtimes: tuple[str, ...] = ()
    """The names of the targets that the result was kept running on."""
    new: Requirements = Requirements()
    """What the result asks for, and the input did not."""
    arena: ArenaUse | None = None
    """The result's, for tflite-micro."""
    fitted: Fitted | None = None
    """What was done to fit the arena."""
    quantization: QuantizationCost | None = None

    @property
    def changed(self) -> bool:
        return bool(self.passes)

    def as_json(self) -> dict[str, Any]:
        return {
            "before": self.before.as_json(),
            "after": self.after.as_json(),
            "passes": self.passes,
            "runtimes": list(self.runtimes),
            "new_operators": sorted(self.new.operators),
            "fixed_axes": [{"input": x, "axis": axis} for x, axis in sorted(self.new.fixed_axes)],
            "fixed_sizes": self.new.fixed_sizes,
            "min_runtime_version": self.new.min_runtime_version,
            **({} if self.target is None else {"target": self.target.as_json()}),
            **({} if self.arena is None else {"arena": self.arena.as_json()}),
            **({} if self.fitted is None else {"fitted": self.fitted.as_json()}),
            **({} if self.verdict is None else {"verdict": self.verdict.as_json()}),
            **({"quantization": self.quantization.as_json()} if self.quantization else {}),
        }
