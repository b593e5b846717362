"""What the default pipeline and each exact pass promise, as checks on any module."""

import atexit
import contextlib
from collections import Counter
from typing import NamedTuple

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt import validate
from circleopt.passes.pipeline import LOSSY
from circleopt.passes.registry import PASSES
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.passes.symbolic_axes import unknown_axes_named
from circleopt.shape_infer import typed
from circleopt.verification.child import RunError
from circleopt.verification.comparison import compare, rounding_steps
from circleopt.verification.noise import NO_EVIDENCE
from circleopt.verification.reference import Reference
from circleopt.verification.staging import Stage
from tests.support import run, to_bytes

DEFAULT = "the default pipeline"

# These describe the operators or the file's layout, so they follow a change.
_REMAPPED = {
    "circleopt", "ONE_op_table", "ONE_execution_plan_table", "OfflineMemoryAllocation",
    "model_control_dependencies", "min_runtime_version", "buffer_location", "NPU_BYTE_CODE",
}  # fmt: skip
_CLAMPS = (op.Act.RELU, op.Act.RELU6, op.Act.RELU_N1_TO_1)
_JITTER = 2e-6  # some ten roundings of a float32

_cleanup = contextlib.ExitStack()
atexit.register(_cleanup.close)
stage = _cleanup.enter_context(Stage())


class Breach(NamedTuple):
    selection: str
    """A pass's name, or DEFAULT."""
    promise: str
    detail: str

    def __str__(self):
        return f"{self.selection} broke its promise of {self.promise}: {self.detail}"


def exact_passes(module):
    """The names of the exact passes that change a module, or fail on it, when run alone.

    This is a quick look, without the checks that `optimize` makes around every run.
    """
    names, left = [], [name for name, each in PASSES.items() if each not in LOSSY]
    while left:
        with contextlib.ExitStack() as stack:
            graphs = module.copy().graphs
            for graph in graphs:
                stack.enter_context(unknown_axes_named(graph))
                infer_shapes.run(graph)
            while left and not _acts(PASSES[left[0]], graphs):
                del left[0]
        names += left[:1]
        del left[:1]
    return names


def _acts(implementation, graphs):
    try:
        return any(implementation.run(graph) for graph in graphs)
    except Exception:
        return True


def optimize(module, selection, listeners=()):
    passes = None if selection == DEFAULT else [selection]
    return circleopt.optimize(module, passes, listeners=listeners)


def interface(module):
    """All that a caller can see of a module, by part."""

    def ports(graph):
        types = (*graph.type.inputs, *graph.type.outputs)
        return list(zip([n.name for n in graph.inputs + graph.outputs], types, strict=True))

    def positions(named, among):
        return [(name, among.index(node)) for name, node in named.items()]

    return {
        "inputs and outputs": ports(module.main),
        "signatures": [
            (key, ports(graph), positions(inputs, graph.inputs), positions(outputs, graph.outputs))
            for key, graph, inputs, outputs in module.signatures
        ],
        "metadata": [(m.name, bytes(m.data)) for m in module.metadata if m.name not in _REMAPPED],
        "archive": module.archive and module.archive.size,
    }


class Subject:
    """A model to hold passes to their promises on. `runs` says whether LiteRT takes it."""

    def __init__(self, module, data=None, *, well_conditioned=False):
        self.content = to_bytes(module)
        self.module = module = circleopt.load(self.content)
        self.reference = Reference(stage, module, data, quick=True)
        self.runs = self.reference.check(module).ok
        self.changed_by, self.results = [], {self.content: None}
        self._well_conditioned = well_conditioned or None

    def breaches(self, selections=None):
        """The first broken promise of each selection; by default, of all that are exact."""
        for selection in selections or [DEFAULT, *exact_passes(self.module)]:
            module = self.module.copy()
            try:
                if optimize(module, selection).changed:
                    self.changed_by.append(selection)
                    if found := next(self._faults(module, selection), None):
                        yield Breach(selection, *found)
            except Exception as error:
                yield Breach(selection, "no crash", f"{type(error).__name__}: {error}")
        stage.discard(self.reference.model)

    def _faults(self, module, selection):
        content = to_bytes(module)
        if content not in self.results or selection == DEFAULT:
            saved = circleopt.load(content)
            yield from self._faults_of_form(saved)
            yield from self._faults_of_value(saved)
            if selection == DEFAULT:
                yield from self._faults_of_pipeline(saved, content)
            self.results[content] = None
        if selection != DEFAULT and (again := optimize(module, selection).passes):
            yield "a fixpoint", f"a second run changed it: {again}"

    def _faults_of_form(self, saved):
        before, after = interface(self.module), interface(saved)
        for part in before:
            if before[part] != after[part]:
                yield "the same interface", f"{part}: {before[part]} became {after[part]}"
        if (rank := _highest_rank(saved)) > max(4, _highest_rank(self.module)):
            yield "no higher rank", f"rank {rank} is new"
        if new := _unportable(saved) - _unportable(self.module):
            yield "running where it ran", f"it made {list(new)}"
        if (problems := validate.problems(saved)) and not validate.problems(self.module):
            yield "a well-formed model", str(problems[0])

    def _faults_of_value(self, saved):
        verdict = self.reference.check(saved)
        if verdict.reason == NO_EVIDENCE:
            return
        if verdict.status == "unverified":
            yield "running where it ran", verdict.reason
        elif not verdict.ok and (verdict.reason or self.well_conditioned()):
            yield "the same answers", str(verdict)

    def _faults_of_pipeline(self, saved, content):
        before, after = (_count(side, op.Transpose) for side in (self.module, saved))
        if after > before:
            yield "no more Transposes", f"{before} became {after}"
        if len(content) > 1.5 * len(self.content) + 2048:
            yield "no blow-up", f"{len(self.content)} bytes became {len(content)}"
        twin = circleopt.load(self.content)
        optimize(twin, DEFAULT)
        if to_bytes(twin) != content:
            yield "the same bytes on every run", "two runs differ"
        fault = self._fault_under_xnnpack(saved)
        if fault and not self._fault_under_xnnpack(self.module) and self.well_conditioned():
            yield "running where it ran", f"under XNNPACK: {fault}"
        if again := optimize(saved, DEFAULT).passes:
            yield "a fixpoint", f"a second run changed it: {again}"

    def _fault_under_xnnpack(self, module):
        _, inputs, expected = self.reference.sessions[0][0]
        try:
            actual = run(module, inputs, xnnpack=True)
        except RunError as error:
            return str(error)
        if any(node.type.quantization for node in self.module.main.nodes):
            return None  # XNNPACK rounds otherwise than the built-in kernels
        steps = rounding_steps(self.module.main)
        pairs = zip(expected, actual, self.module.main.outputs, strict=True)
        return next(filter(None, (compare(a, b, steps.get(n, 0)).fault for a, b, n in pairs)), None)

    def well_conditioned(self):
        """Whether the answers are more than rounding errors, as x / 3 * 3 - x is not."""
        if self._well_conditioned is None:
            answers = [x for steps in self.reference.sessions for s in steps for x in s.outputs]
            self._well_conditioned = all(np.isfinite(x).all() for x in answers) and all(
                self._unmoved_by(_jittered(self.module, seed)) for seed in range(4)
            )
        return self._well_conditioned

    def _unmoved_by(self, module):
        verdict = self.reference.check(module)
        return verdict.ok and not any("set aside" in warning for warning in verdict.warnings)


def _jittered(module, seed):
    """A copy in which each float operator that can round is off in its last bits."""
    module, random = module.copy(), np.random.default_rng(seed)
    exact = (op.Movement, op.Multiple, op.Effect, op.Cast, op.Floor, op.Round, op.Sign, op.SelectV2)
    for graph in module.graphs:
        for node in graph.operators():
            if node.type.dtype is circleopt.DType.FLOAT32 and not isinstance(node, exact):
                shape = [size if isinstance(size, int) else 1 for size in node.type.shape or ()]
                noise = 1 + _JITTER * random.choice([-1, -0.6, 0.5, 1], shape)
                graph.replace_all_uses(node, typed(op.Mul(node, op.Const(np.float32(noise)))))
    return module


def _nodes(module):
    return [node for graph in module.graphs for node in graph.nodes]


def _count(module, cls):
    return sum(isinstance(node, cls) for node in _nodes(module))


def _highest_rank(module):
    return max(node.type.rank or 0 for node in _nodes(module))


def _unportable(module):
    """Fused activations that some kernel ignores, and Circle's operators outside Circle."""
    found = Counter()
    for node in _nodes(module):
        activation = getattr(node, "fused_activation_function", op.Act.NONE)
        plain_integers = node.type.dtype.is_integer and not node.type.quantization
        ignored = isinstance(node, op.Concatenation | op.L2Normalization) or plain_integers
        if activation is not op.Act.NONE and (ignored or activation not in _CLAMPS):
            found[f"{node.code} with fused {activation.name}"] = 1
        if node.circle_only and module.format != "circle":
            found[node.code] = 1
    return found
