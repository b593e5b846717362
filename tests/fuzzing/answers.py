"""Whether a result answers as its input did, on every runtime that ran the input and was right.

LiteRT's own kernels say what is right. Only a finite answer on which the input's runtimes agree has
to stay, and only one that is more than rounding errors, as x / 3 * 3 - x is not.
"""

from functools import cached_property

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.driver.promises import operator_kinds
from circleopt.shape_infer import typed
from tests.fuzzing.feeds import BATCH, DECLARED, DYNAMIC, NOT_FINITE, RESIZED
from tests.fuzzing.runs import BUILTIN, GPU, MICRO, ONERT, XNNPACK, Runnable
from tests.runtimes import agrees

_TOLERANCE = 1e-4  # of an output's largest value
_GPU_TOLERANCE = 2e-3
_FINITE = 1e30  # LiteRT's own Add and Mul turn infinity into the largest float
_JITTER = 2e-6  # some ten roundings of a float32
_LAYERS = (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.Conv3D, op.FullyConnected)
_RESIZING = (BUILTIN, XNNPACK, ONERT)


class Witness:
    """What a model answers to each feed. With `well_conditioned`, no difference is excused."""

    def __init__(self, model, feeds, well_conditioned=False):
        self.model, self.well_conditioned = model, well_conditioned
        self.feeds = [feed for feed in feeds if model.run(BUILTIN, feed).outputs is not None]
        nodes = [node for graph in model.module.graphs for node in graph.nodes]
        self.rounded = _rounded_outputs(model.module.main)
        self.quantized = any(node.type.quantization for node in nodes)

    def faults(self, result, runtimes, resizes=True):
        """(promise, detail) for each way in which a `Runnable` does worse."""
        for feed in self.feeds:
            if not resizes and feed.name in (BATCH, RESIZED):
                continue
            right = [each for each in runtimes if self.is_right(each, feed)]
            for runtime in right:
                old, new = self.model.run(runtime, feed), result.run(runtime, feed)
                where = f"{runtime}, {feed.name}"
                if new.outputs is None:
                    if feed.name != RESIZED and not self.is_accident(feed, runtime):
                        yield "running where it ran", f"{where}: {new.refusal}"
                elif fault := self.difference(new.outputs, runtime, feed, right):
                    yield "the same answers", f"{where}: {fault}"
                elif runtime == BUILTIN and feed.name == DECLARED and self._moved_bits(old, new):
                    yield "the same bits ahead of a rounding step", where
                elif new.arena > old.arena:
                    yield "no larger arena", f"{runtime}: {old.arena} bytes became {new.arena}"
                elif old.whole and not new.whole:
                    yield "staying on the accelerator", where
                elif runtime == MICRO and (kinds := self._unearned_kinds(result)):
                    yield "no new kind of operator for nothing", f"{runtime}: {kinds}"

    def is_right(self, runtime, feed):
        """Whether the input runs there. On NaN, runtimes may differ and still be right."""
        if runtime == BUILTIN:
            return True
        if feed.name in (DYNAMIC, BATCH, RESIZED) and runtime not in _RESIZING:
            return False
        first = self.feeds[0]
        if feed is not first and first.name == DECLARED and not self.is_right(runtime, first):
            return False
        if (outputs := self.model.run(runtime, feed).outputs) is None:
            return False
        expected = self.model.run(BUILTIN, feed).outputs
        masks = [_finite(x) & (feed.name != NOT_FINITE) for x in expected]
        return not self._mismatch(outputs, expected, masks, runtime)

    def difference(self, outputs, runtime, feed, right=(BUILTIN,)):
        expected = self.model.run(BUILTIN, feed).outputs
        masks = [_finite(x) for x in expected]
        judges = [each for each in {*right, XNNPACK} if self.is_right(each, feed)]
        if feed.name == NOT_FINITE:
            outputs, expected = ([_flushed(x) for x in side] for side in (outputs, expected))
        for other in judges if feed.name == NOT_FINITE else ():
            answers = zip(self.model.run(other, feed).outputs, expected, masks, strict=True)
            masks = [mask & _near(got, want, mask) for got, want, mask in answers]
        fault = self._mismatch(outputs, expected, masks, runtime)
        if not fault or self.well_conditioned:
            return fault
        noise = "values differ" in fault and not self.is_stable(feed, masks)
        return None if noise or self.is_accident(feed, runtime) else fault

    def is_accident(self, feed, runtime):
        """Whether the input's own answer means nothing."""
        if self.well_conditioned:
            return False
        usual = [each for each in self.feeds if each.name in (DECLARED, DYNAMIC)][-1]
        seen, meant = (self._tensors(each) for each in (feed, usual))
        operators = self._exposed.module.main.operators() if seen and meant else ()
        # LiteRT may overwrite a value that is still needed, but never an output.
        expected, own = self.model.run(BUILTIN, feed).outputs, self._exposed.run(BUILTIN, feed)
        masks = [_finite(x) for x in expected]
        if seen and self._mismatch(own.outputs[: len(expected)], expected, masks, BUILTIN):
            return True
        if feed.name == NOT_FINITE:
            return any(_is_undefined(n, seen, runtime) for n in operators)
        return feed is not usual and any(_is_misused(n, seen, meant) for n in operators)

    def _tensors(self, feed):
        outputs = self._exposed.run(BUILTIN, feed).outputs or ()
        graph = self._exposed.module.main
        return outputs and dict(zip((port.x for port in graph.outputs), outputs, strict=True))

    @cached_property
    def _exposed(self):
        module = self.model.module.copy()
        module.signatures.clear()
        graph = module.main
        tensors = [x for n in graph.operators() for x in (*n.operands, *n.results) if x]
        arrays = [x for x in dict.fromkeys(tensors) if x.type.dtype.has_arrays]
        graph.set_interface(graph.inputs, [*graph.outputs, *map(op.Output, arrays)])
        return Runnable(module)

    def is_stable(self, feed=None, masks=None):
        """Whether the answers are more than rounding errors."""
        if self.well_conditioned:
            return True
        feed = feed or self.feeds[0]
        expected = self.model.run(BUILTIN, feed).outputs
        masks = masks or [_finite(x) for x in expected]
        jittered = self._jittered if feed.name in (DECLARED, NOT_FINITE) else self._scaled
        noisy = filter(None, (each.run(BUILTIN, feed).outputs for each in jittered))
        return not any(self._mismatch(x, expected, masks, BUILTIN) for x in noisy)

    def _mismatch(self, actual, expected, masks, runtime):
        if len(actual) != len(expected):
            return f"{len(actual)} outputs, not {len(expected)}"
        for index, (got, want, mask) in enumerate(zip(actual, expected, masks, strict=True)):
            exact = runtime in (BUILTIN, XNNPACK)  # the others' bindings lose ranks and booleans
            if got.size != want.size or (
                exact and (got.shape, got.dtype) != (want.shape, want.dtype)
            ):
                return f"output {index} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            got = got.reshape(want.shape)
            if self.quantized and runtime != BUILTIN:  # each rounds in its own way
                wrong = mask & (not agrees([got[mask]], [want[mask]], quantized=True))
            else:
                tolerance = _GPU_TOLERANCE if runtime == GPU else _TOLERANCE
                wrong = mask & ~_near(got, want, mask, tolerance)
            if wrong.any():
                example = f"{got[wrong][0]} for {want[wrong][0]}"
                return f"output {index}: {wrong.sum()} of {wrong.size} values differ, as {example}"
        return None

    def _moved_bits(self, old, new):
        pairs = ((old.outputs[index], new.outputs[index]) for index in self.rounded)
        return any(((a != b) & _finite(a)).any() for a, b in pairs)

    def _unearned_kinds(self, result):
        old, new = operator_kinds(self.model.module), operator_kinds(result.module)
        return sorted(new.keys() - old.keys()) if new.total() >= old.total() else []

    @cached_property
    def _jittered(self):
        return [Runnable(_jittered(self.model.module, seed, True)) for seed in range(4)]

    @cached_property
    def _scaled(self):
        return [Runnable(_jittered(self.model.module, seed, False)) for seed in range(6)]


def _is_undefined(n, seen, runtime):
    """Which of its operands a NaN beats depends on their order, and no integer stands for it.

    XNNPACK's depthwise kernels spread it through spare taps, whose weights are zero, and its
    roots of infinity depend on what it fuses them with.
    """
    orders = isinstance(n, op.ReduceMax | op.ReduceMin | op.MaxPool2D | op.ArgMax | op.ArgMin)
    hybrid = isinstance(n, _LAYERS) and n.operands[1].type.quantization
    rounds = isinstance(n, op.Quantize | op.Cast) and n.type.dtype.is_integer
    if isinstance(n, op.Conv2D | op.DepthwiseConv2D | op.Sqrt | op.Rsqrt) and runtime == XNNPACK:
        return not _finite(seen[n.x]).all()
    if not (orders or hybrid or rounds or isinstance(n, op.TopKV2)):
        return False
    return bool((~_finite(seen[n.x]) if hybrid or rounds else np.isnan(seen[n.x])).any())


def _is_misused(n, seen, meant):
    """A layer meets other channels than its weights were made for, or an axis has shrunk to 1."""
    if isinstance(n, _LAYERS):
        axes = slice(None) if isinstance(n, op.TransposeConv) else slice(-1, None)
        return seen[n.x].shape[axes] != meant[n.x].shape[axes]
    if not isinstance(n, op.Elementwise | op.BroadcastTo):
        return False
    sizes = (
        zip(*(side[each].shape[::-1] for each in (x, n) for side in (seen, meant)), strict=False)
        for x in filter(None, n.operands)
    )
    return any(now == 1 < was and result != 1 for axes in sizes for now, was, result, _ in axes)


def _rounded_outputs(graph):
    """The positions of the outputs that a Floor reads too."""
    read = {node.x for node in graph.nodes if isinstance(node, op.Floor)}
    return [index for index, port in enumerate(graph.outputs) if port.x in read]


def _finite(x):
    """A Cast of NaN or infinity gives whatever the processor likes: most often an extreme."""
    if x.dtype in (np.int32, np.int64):
        return (x != np.iinfo(x.dtype).min) & (x != np.iinfo(x.dtype).max)
    return np.abs(x) < _FINITE if x.dtype == np.float32 else np.ones(x.shape, bool)


def _flushed(x):
    """Without what is left of 1 / sqrt(infinity), where that was the largest float."""
    return np.where(np.abs(x) < _FINITE**-0.5, 0, x) if x.dtype == np.float32 else x


def _near(got, want, mask, tolerance=_TOLERANCE):
    got = got.reshape(want.shape)
    if want.dtype.kind != "f":
        return got == want
    with np.errstate(all="ignore"):
        return np.abs(got - want) <= tolerance * np.abs(want[mask]).max(initial=0)


def _jittered(module, seed, by_element):
    """A copy in which each float operator that can round is off in its last bits."""
    module, random = module.copy(), np.random.default_rng(seed)
    exact = (op.Movement, op.Multiple, op.Effect, op.Cast, op.Floor, op.Round, op.Sign, op.SelectV2)
    for graph in module.graphs:
        for node in graph.operators():
            if node.type.dtype is circleopt.DType.FLOAT32 and not isinstance(node, exact):
                shape = [size if isinstance(size, int) else 1 for size in node.type.shape or ()]
                noise = 1 + _JITTER * random.choice([-1, -0.6, 0.5, 1], shape * by_element)
                graph.replace_all_uses(node, typed(op.Mul(node, op.Const(np.float32(noise)))))
    return module
