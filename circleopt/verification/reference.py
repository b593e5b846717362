"""Running two models on the same inputs, and comparing their answers."""

from __future__ import annotations

from contextlib import suppress

from circleopt import files
from circleopt.errors import ModelError
from circleopt.module import Module
from circleopt.nodes import Quantize, Round
from circleopt.verification.child import RunError
from circleopt.verification.interfaces import UnlikeError, entries, renamings, twin_of
from circleopt.verification.recording import Recording
from circleopt.verification.replay import Replay
from circleopt.verification.samples import Data
from circleopt.verification.staging import Entry, Model, Source, Stage
from circleopt.verification.verdict import Verdict

_SIMULATED = (
    "B answers as a literal import of A does, but the ONNX runtime rounds quantized values "
    "otherwise, and that adds up from layer to layer; judge the errors above yourself"
)


def verify(a: Source, b: Source, *, data: Data | None = None) -> Verdict:
    """Run two models, given as modules or paths, and say whether B answers as A does.

    `data` is an .npz file, or arrays by input name, to use in place of seeded inputs.
    """
    with Stage() as stage:
        reference = Reference(stage, a, data)
        verdict = reference.check(b)
        if verdict.status == "different" and verdict.outputs and not reference.model.module:
            with suppress(ModelError):
                literal = files.load(str(a))
                if _is_quantized(literal) and Reference(stage, literal, data).check(b).ok:
                    return verdict._replace(status="unverified", reason=_SIMULATED)
        return verdict


def _is_quantized(module: Module) -> bool:
    nodes = (node for graph in module.graphs for node in graph.nodes)
    return any(isinstance(node, Quantize | Round) for node in nodes)


class Reference(Recording):
    """Model A with its answers, which are found once for any number of models to check."""

    def __init__(self, stage: Stage, source: Source, data: Data | None = None) -> None:
        super().__init__(stage, source, data)
        self._source, self._module = source, self.model.module
        self._entries: list[Entry] = []

    def check(self, source: Source) -> Verdict:
        other = Model(source)
        # An ONNX file is called as the other side is, for that may not be a conversion of ours.
        module = self._module = self._module or other.module or files.load(str(self._source))
        other_module = other.module or module
        self._entries = self._entries or entries(module, other_module)
        try:
            twins = {entry.signature: twin_of(entry, other_module) for entry in self._entries}
            try:
                if not self.sessions:
                    self.record(self._entries, twins)
            except RunError as error:
                return Verdict("unverified", f"{_runtime(self.model)} cannot run A: {error}")
            verdict = Replay(self, other, twins).verdict()
            if verdict.status == "different" and self.correct_for_sharing():
                verdict = Replay(self, other, twins).verdict()
        except RunError as error:
            return Verdict("unverified", f"{_runtime(other)} cannot run B: {error}")
        except UnlikeError as error:
            return Verdict("different", str(error))
        finally:
            self.stage.discard(other)
        warnings = (*renamings(module, other_module), *self.warnings, *verdict.warnings)
        return verdict._replace(warnings=warnings)


def _runtime(model: Model) -> str:
    return "LiteRT" if model.module else "the ONNX runtime"
