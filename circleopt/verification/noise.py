"""How far rounding alone moves a model's answers.

Model B rounds otherwise than A. To learn what that can do, a copy of A is run in which every
operator that rounds is off by a small random amount. How far those answers spread, element by
element, is what B cannot be blamed for. (This is Monte Carlo arithmetic.)
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Const, Node, i32
from circleopt.types import DType, Type
from circleopt.types.dtype import Array
from circleopt.validate.equality import differences
from circleopt.verification.engines import Call
from circleopt.verification.staging import Model, Stage
from circleopt.verification.usage import dependents

FLOAT32_NOISE = 4e-6  # some sixty roundings, so that a few runs overshoot any real kernel
FLOAT16_NOISE = 1e-3

NO_EVIDENCE = (
    "on these inputs rounding alone moves A's answers so far that they tell nothing; "
    "give real inputs with --data"
)

_SEED_MARK = 0x5EED_C19C_1E09_7A11
_UNDERFLOW, _OVERFLOW = 1e-37, 1e38
_WHOLE_UP_TO = 1024.0
_DITHER = 0.56  # steps; moves one quantized value in nine, as two integer kernels differ
_EXACT = (
    op.Movement, op.Calling, op.Custom, op.Cast, op.Dequantize, op.Densify, op.Neg, op.Abs,
    op.Relu, op.Relu6, op.Relu0To1, op.ReluN1To1, op.Maximum, op.Minimum, op.MaxPool2D,
    op.ReduceMax, op.ReduceMin, op.Select, op.SelectV2, op.Floor, op.Ceil, op.Round, op.Sign,
    op.Fill, op.OneHot, op.ZerosLike, op.EmbeddingLookup, op.ReadVariable, op.TopKV2, op.Unique,
    op.FakeQuant, op.Bitcast, op.ResizeNearestNeighbor, op.NonMaxSuppressionV4,
)  # fmt: skip
_MAY_GIVE_WHOLE_NUMBERS = (
    op.Floor, op.Ceil, op.Round, op.Sign, op.Maximum, op.Minimum, op.Relu0To1, op.Relu6,
)  # fmt: skip
_EXACT_ON_WHOLE_NUMBERS = (op.Add, op.Sub, op.Mul, op.Sum, op.Cumsum, op.BatchMatMul, op.Range)
# Kernels approximate these with an error that does not shrink with the result.
_APPROXIMATED = (op.Gelu, op.Elu, op.HardSwish, op.LogSoftmax, op.Sin, op.Cos)
_WEIGHTED = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected, op.BatchMatMul)


class Precision(NamedTuple):
    """How two computations of the same model may differ."""

    noise: float = FLOAT32_NOISE
    steps: bool = False
    """Whether quantized arithmetic may too, as it does from one runtime to another."""
    coarse_sigmoid: bool = False
    """Whether a sigmoid near 0 is only as exact as one near 1, as in onnxruntime."""
    overflows: bool = False
    """Whether what overflows in one may not in the other. Kernels clamp it to the largest float,
    which hides that it is wrong; here it becomes NaN at random, and so spreads without bound."""
    shared: frozenset[int] = frozenset()
    """The nodes of the main graph, by their turn, that both compute alike and so to the bit."""


def shared_nodes(a: Graph, b: Graph) -> frozenset[int]:
    """The turns of those nodes of `a` that `b` has too, with all that comes before them."""
    twins: dict[Node | None, Node] = dict(zip(a.inputs, b.inputs, strict=False))

    def alike(x: Node | None, y: Node | None) -> bool:
        stored = isinstance(x, Const) and isinstance(y, Const) and not any(differences(x, y))
        return stored or x is y or (y is not None and twins.get(x) is y)

    for node in a.ordered():
        twin = next((twins[x] for x in node.operands if x in twins), None)
        for other in twin.users if twin and not (node.stateful or node.subgraphs) else ():
            if not any(differences(node, other)) and all(map(alike, node.operands, other.operands)):
                twins[node] = other
    return frozenset(turn for turn, node in enumerate(a.ordered()) if node in twins)


class NoisyModel:
    """A copy of a model that rounds at random, and otherwise each time."""

    def __init__(self, stage: Stage, module: Module, precision: Precision, draws: bool) -> None:
        module = module.copy()
        module.metadata.clear()  # saving would warn of what the noise does to it
        for graph in module.graphs:
            own = precision if graph is module.main else precision._replace(shared=frozenset())
            _Noise(graph, own).add()
        self.stage, self.model = stage, Model(module)
        self.model.draws = draws
        self._seed_offsets: list[int] | None = None

    def run(self, calls: Sequence[Call], seed: int) -> list[list[Array] | str]:
        # Changing the seeds in the file is far quicker than writing the model again.
        with open(self.stage.path(self.model), "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            if self._seed_offsets is None:
                mark = re.escape(struct.pack("<q", _SEED_MARK))
                self._seed_offsets = [found.start() for found in re.finditer(mark, data)]
            for offset in self._seed_offsets:
                struct.pack_into("<q", data, offset, seed + 1)
        return self.stage.attempt(self.model, calls)


class _Noise:
    """Adds the random errors to one graph."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._graph, self._precision = graph, precision
        self._noisy: set[Node] = set()
        self._maybe_whole: set[Node] = set()
        self._sizes = _size_arithmetic(graph)
        self._shared = {x for turn, x in enumerate(graph.ordered()) if turn in precision.shared}
        self._count = 0

    def add(self) -> None:
        # What each node reads is looked at first, as adding noise rewires it.
        plan = [(x, self._plan(x)) for x in self._graph.ordered()]
        for x, own_error in plan:
            if self._precision.steps:
                self._dither(x)
            if own_error:
                self._insert(x, self._rounded(x), list(x.uses))
            elif own_error is not None and (uses := [u for u in x.uses if self._may_differ(u[0])]):
                # Regrouped arithmetic rounds as if its exact operands were slightly off.
                self._insert(x, self._scaled(x, self._precision.noise), uses)

    def _may_differ(self, node: Node) -> bool:
        return _rounds(node) and node not in self._shared

    def _plan(self, x: Node) -> bool | None:
        """True if `x` is rounded itself, False if it is exact, None if it needs no noise."""
        if x.type.dtype is not DType.FLOAT32 or isinstance(x, op.Output):
            return None
        node = x.op if isinstance(x, op.Out) else x
        floats = [y for y in node.operands if y and y.type.dtype is DType.FLOAT32]
        if isinstance(x, Const):
            if math.prod(x.shape) <= 4096 and (x.array == _in_binary_fractions(x.array)).all():
                self._maybe_whole.add(x)
        elif isinstance(node, _MAY_GIVE_WHOLE_NUMBERS) or (
            self._maybe_whole.issuperset(floats)
            and (not _rounds(node) or isinstance(node, _EXACT_ON_WHOLE_NUMBERS))
        ):
            self._maybe_whole.add(x)
        if is_weight(x) or isinstance(x, op.Variable | op.Scratch) or x in self._sizes:
            return None
        if self._may_differ(node):
            self._noisy.add(x)
            return True
        if floats and self._noisy.issuperset(floats) and not isinstance(node, op.Calling):
            self._noisy.add(x)
            return None
        return False

    def _rounded(self, x: Node) -> Node:
        node, noise = x.op if isinstance(x, op.Out) else x, self._precision.noise
        y = self._scaled(x, noise * max(1, math.sqrt(_terms(node)) / 16))
        coarse = self._precision.coarse_sigmoid and isinstance(node, op.Logistic)
        if coarse or isinstance(node, _APPROXIMATED):
            error = _same(op.Mul, self._uniform(x), noise / 16)
            if isinstance(node, op.Gelu):
                error = _same(op.Mul, error, _same(op.Add, op.Abs(node.x, type=error.type), 1.0))
            y = _same(op.Add, y, error)
        if self._precision.overflows:
            y = _same(op.Add, y, _same(op.Mul, self._uniform(x), _UNDERFLOW))
            size = _same(op.Mul, op.Abs(y, type=y.type), self._uniform(x))
            over = op.Greater(size, Const(_OVERFLOW), type=y.type.with_dtype(DType.BOOL))
            y = op.SelectV2(over, Const(np.float32(np.nan)), y, type=y.type)
        return y

    def _scaled(self, x: Node, noise: float) -> Node:
        if x not in self._maybe_whole:
            return _same(op.Mul, x, self._between(x, 1 - noise, 1 + noise))
        # Arithmetic on small whole numbers is exact, and masks and positions rely on that.
        small = _same(op.Minimum, _same(op.Maximum, x, -_WHOLE_UP_TO), _WHOLE_UP_TO)
        whole = op.Equal(x, op.Round(small, type=small.type), type=x.type.with_dtype(DType.BOOL))
        moved = _same(op.Mul, x, self._between(x, 1 - noise, 1 + noise))
        return op.Select(whole, x, moved, type=moved.type)

    def _dither(self, x: Node) -> None:
        node, q = x.op if isinstance(x, op.Out) else x, x.type.quantization
        if q and q.per_tensor and x.type.dtype in (DType.INT8, DType.UINT8, DType.INT16):
            if node.code and not isinstance(node, (*_EXACT, op.Effect)) and not is_weight(x):
                real = op.Dequantize(x, type=x.type.with_dtype(DType.FLOAT32))
                reach = _DITHER * q.scales[0]
                moved = _same(op.Add, real, self._between(real, -reach, reach))
                self._insert(x, op.Quantize(moved, type=x.type), list(x.uses))
        elif isinstance(x, op.Round) and x not in self._sizes:  # quantizing, spelled in floats
            moved = _same(op.Add, x.x, self._between(x.x, -0.3, 0.3))
            self._insert(x.x, moved, [(x, 0)], x.position - 1)
        elif is_hybrid(x):  # its kernel quantizes the input, each runtime in its own way
            source = x.x  # type: ignore[attr-defined]
            magnitudes = op.Abs(source, type=_plain(source))
            flat = op.Reshape(magnitudes, i32([-1]), type=Type(DType.FLOAT32, [None]))
            largest = op.ReduceMax(flat, i32([0]), type=Type(DType.FLOAT32, ()))
            error = _same(op.Mul, self._between(source, -0.5 / 127, 0.5 / 127), largest)
            uses = [(x, x.operands.index(source))]
            self._insert(source, _same(op.Add, source, error), uses, x.position - 1)

    def _between(self, like: Node, low: float, high: float) -> Node:
        return _same(op.Add, _same(op.Mul, self._uniform(like), high - low), low)

    def _uniform(self, like: Node) -> Node:
        self._count += 1
        shape = op.Shape(like, out_type=DType.INT32, type=Type(DType.INT32, [like.type.rank]))
        return op.RandomUniform(shape, seed=self._count, seed2=_SEED_MARK, type=_plain(like))

    def _insert(
        self, old: Node, new: Node, uses: list[tuple[Node, int]], position: int | None = None
    ) -> None:
        if uses:
            self._graph.add(new, position=old.position if position is None else position)
        for user, index in uses:
            self._graph.set_operand(user, index, new)


def is_hybrid(node: Node) -> bool:
    """Whether an operator takes floats and quantized weights."""
    return (
        isinstance(node, _WEIGHTED)
        and node.x.type.dtype is DType.FLOAT32
        and any(x and x.type.quantization and x.type.dtype.is_integer for x in node.operands)
    )


def _in_binary_fractions(values: Array) -> Array:
    """Halves and quarters are as exact as whole numbers."""
    return np.asarray(np.round(values.astype(np.float64) * 256) / 256)


def _plain(x: Node) -> Type:
    return x.type.with_dtype(DType.FLOAT32)


def _same(cls: type[op.Binary], x: Node, y: Node | float) -> Node:
    """A binary operator whose result has the shape of `x`."""
    return cls(x, y if isinstance(y, Node) else Const(np.float32(y)), type=_plain(x))


def _rounds(node: Node) -> bool:
    gives_floats = any(result.type.dtype is DType.FLOAT32 for result in node.results)
    return bool(node.code) and gives_floats and not isinstance(node, _EXACT)


def _terms(node: Node) -> float:
    """How many values an operator sums for each result, where that can be very many."""
    if isinstance(node, op.Reduce | op.AveragePool2D):
        return node.x.type.byte_count(32) / max(node.type.byte_count(32), 1)
    return 1


def _size_arithmetic(graph: Graph) -> set[Node]:
    """The floats from which sizes are computed: noise in them would change shapes."""
    data = dependents([*graph.inputs, *(node for node in graph.nodes if node.has_effects)])
    found: set[Node] = set()
    pending = [n.x for n in graph.nodes if isinstance(n, op.Cast) and n.type.dtype.is_integer]
    while pending:
        if (x := pending.pop()) not in found and x not in data and x.type.dtype.is_float:
            found.add(x)
            pending += filter(None, x.operands)
    return found
