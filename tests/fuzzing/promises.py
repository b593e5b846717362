"""What the default pipeline and each exact pass promise, as checks on any module."""

import atexit
import contextlib
import warnings
from collections import Counter
from typing import NamedTuple

import circleopt
from circleopt import nodes as op
from circleopt import validate
from circleopt.passes.pipeline import LOSSY
from circleopt.passes.registry import PASSES
from circleopt.passes.simplify.infer_shapes import infer_shapes
from circleopt.passes.symbolic_axes import unknown_axes_named
from circleopt.verification.reference import Reference
from circleopt.verification.staging import Stage
from tests.fuzzing.answers import Witness
from tests.fuzzing.feeds import DECLARED, DYNAMIC, feeds_for
from tests.fuzzing.runs import BUILTIN, ON_CPU, Runnable
from tests.support import to_bytes

DEFAULT = "the default pipeline"

# These describe the operators or the file's layout, so they follow a change.
_REMAPPED = {
    "circleopt", "ONE_op_table", "ONE_execution_plan_table", "OfflineMemoryAllocation",
    "model_control_dependencies", "min_runtime_version", "buffer_location", "NPU_BYTE_CODE",
}  # fmt: skip
_CLAMPS = (op.Act.RELU, op.Act.RELU6, op.Act.RELU_N1_TO_1)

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
    with insisting_on_fixpoints():
        return circleopt.optimize(module, passes, listeners=listeners)


@contextlib.contextmanager
def insisting_on_fixpoints():
    """A user gets a result without the passes that loop. Here they are a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "skipped .* no fixpoint")
        yield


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
    """A model to hold passes to their promises on. `runs` says whether LiteRT takes it.

    Unless `thorough`, the promises that take further runs of the optimizer are not checked.
    """

    def __init__(
        self, module, seed=0, *, runtimes=ON_CPU, thorough=True, isolated=False, exact=False
    ):
        self.content, self.runtimes = to_bytes(module), runtimes
        self.thorough, self.isolated = thorough, isolated
        self.module = circleopt.load(self.content)
        model = self.runnable(self.module, self.content)
        self.witness = Witness(model, feeds_for(self.module, seed), well_conditioned=exact)
        self.runs = any(feed.name in (DECLARED, DYNAMIC) for feed in self.witness.feeds)
        self.changed_by, self.results = [], {self.content: model}

    def runnable(self, module, content):
        return Runnable(module, content, self.isolated)

    def saved(self, module):
        """A result as it is read back from its file. Equal files share their runs."""
        if (content := to_bytes(module)) not in self.results:
            self.results[content] = self.runnable(circleopt.load(content), content)
        return self.results[content]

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

    def _faults(self, module, selection):
        result = self.saved(module)
        yield from self.faults_of_form(result.module)
        if (rank := _highest_rank(result.module)) > max(4, _highest_rank(self.module)):
            yield "no higher rank", f"rank {rank} is new"
        if new := _unportable(result.module) - _unportable(self.module):
            yield "running where it ran", f"it made {list(new)}"
        if selection == DEFAULT:
            yield from self.faults_of_value(result, self.runtimes)
            yield from self._faults_of_pipeline(result)
        else:
            yield from self.faults_of_value(result, [BUILTIN], resizes=False)
        second = result.module.copy() if selection == DEFAULT else module
        if self.thorough and (again := optimize(second, selection).passes):
            yield "a fixpoint", f"a second run changed it: {again}"

    def faults_of_form(self, saved):
        before, after = interface(self.module), interface(saved)
        for part in before:
            if before[part] != after[part]:
                yield "the same interface", f"{part}: {before[part]} became {after[part]}"
        if (problems := validate.problems(saved)) and not validate.problems(self.module):
            yield "a well-formed model", str(problems[0])

    def faults_of_value(self, result, runtimes, resizes=True):
        yield from self.witness.faults(result, runtimes, resizes)
        if self.runs and (self.module.main.has_effects or len(self.module.signatures) > 1):
            reference = Reference(stage, self.module, quick=True)  # it calls each signature twice
            verdict = reference.check(result.module)
            stage.discard(reference.model)
            if verdict.status == "different" and self.witness.is_stable():
                yield "the same answers", str(verdict)

    def _faults_of_pipeline(self, result):
        before, after = (_count(side, op.Transpose) for side in (self.module, result.module))
        if after > before:
            yield "no more Transposes", f"{before} became {after}"
        if len(result.content) > 1.5 * len(self.content) + 2048:
            yield "no blow-up", f"{len(self.content)} bytes became {len(result.content)}"
        if self.thorough:
            optimize(twin := circleopt.load(self.content), DEFAULT)
            if to_bytes(twin) != result.content:
                yield "the same bytes on every run", "two runs differ"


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
