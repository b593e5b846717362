"""Judging B's answers by how far rounding moves A's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circleopt.errors import printable
from circleopt.module import Module
from circleopt.types.dtype import Array
from circleopt.verification.child import RunError
from circleopt.verification.comparison import (
    RELATIVE_TOLERANCE,
    Allowance,
    Difference,
    Spread,
    is_swamped,
    judge,
    rounding_steps,
)
from circleopt.verification.edge_cases import Kind
from circleopt.verification.engines import XNNPACK, Runtime
from circleopt.verification.noise import (
    FLOAT16_NOISE,
    FLOAT32_NOISE,
    NoisyModel,
    Precision,
    is_hybrid,
    shared_nodes,
)
from circleopt.verification.recording import Session
from circleopt.verification.staging import Model, Stage

_MOST_RUNS = 24  # a value at a step moves in half of the runs, and must move in one at least
_SHARED_RUNS = 4  # after these, one call at a time: the first that still fails settles it
_QUANTIZING = ("Quant", "QLinear", "Integer", "NBits")  # in the names of ONNX's operators


class Judgement(NamedTuple):
    """Of one call."""

    differences: list[Difference]
    swamped: bool
    """Whether noise moves an output so far that its passing is no evidence."""

    @property
    def fails(self) -> bool:
        return any(each.fault for each in self.differences)


class Sensitivity:
    """`module` is A, or a literal import of A if that is an ONNX file."""

    def __init__(self, stage: Stage, module: Module, models: Sequence[Model]) -> None:
        self._stage, self._module = stage, module
        self._noisy: dict[Precision, NoisyModel] = {}
        self._steps: dict[str | None, list[float]] = {}
        self._draws = all(model.draws for model in models)
        self._across = any(model.module is None for model in models)
        self._float16 = any(model.onnx_in_float16 for model in models)
        operators = {name for model in models for name in model.onnx_operators}
        self._onnx_quantizes = any(part in name for name in operators for part in _QUANTIZING)
        self._has_run = False
        self.failure: str | None = None
        """Why the noisy copy does not run, if so. Fixed tolerances then stand in."""

    @cached_property
    def _quantized(self) -> bool:
        types = (node.type for graph in self._module.graphs for node in graph.nodes)
        return self._onnx_quantizes or any(t.quantization and t.dtype.is_integer for t in types)

    def shared_with(self, other: Model) -> frozenset[int]:
        """What needs no noise. That matters where noise would flip the steps of a hybrid layer."""
        if self._across or not other.module or not any(map(is_hybrid, self._module.main.nodes)):
            return frozenset()
        return shared_nodes(self._module.main, other.module.main)

    def differences(
        self,
        session: Session,
        answers: list[list[Array]],
        runtime: Runtime | None,
        shared: frozenset[int],
    ) -> list[Judgement]:
        """How each output differs in each call, up to the first call that fails.

        `runtime` is None for the one that A was recorded on.
        """
        precision = Precision(
            noise=FLOAT16_NOISE if self._float16 else FLOAT32_NOISE,
            steps=self._quantized and (self._across or runtime is not None),
            coarse_sigmoid=self._across or runtime not in (None, XNNPACK),
            shared=frozenset() if runtime else shared,
        )

        def judged(call: int) -> Judgement:
            return self._judged(session, call, answers[call], runtime, precision)

        found = [judged(call) for call in range(len(session))]
        while failing := [call for call, each in enumerate(found) if each.fails]:
            runs = session.noisy_runs[precision, failing[0]]
            if runs >= _MOST_RUNS and session.kind is Kind.EXTREME and not precision.overflows:
                precision = precision._replace(overflows=True)
                continue
            if runs >= _MOST_RUNS or self.failure:
                return found[: failing[0] + 1]
            chosen = failing if runs < _SHARED_RUNS else failing[:1]
            self._run_noisy(session, chosen, precision, runs)
            for call in failing if self.failure else chosen:
                found[call] = judged(call)
        return found

    def _run_noisy(
        self, session: Session, calls: Sequence[int], precision: Precision, seed: int
    ) -> None:
        if session.stateful:
            calls = range(max(calls) + 1)
        try:
            if precision not in self._noisy:
                noisy = NoisyModel(self._stage, self._module, precision, self._draws)
                self._noisy[precision] = noisy
            answers = self._noisy[precision].run([session[call].call for call in calls], seed)
        except RunError as error:
            if error.timed_out:
                raise
            answers = [str(error)] * len(calls)
        # Noise may push an index out of its table, which only costs that run.
        self._has_run |= not all(isinstance(outputs, str) for outputs in answers)
        if not self._has_run and seed >= _SHARED_RUNS:
            self.failure = printable(str(answers[0]))
        for call, outputs in zip(calls, answers, strict=True):
            session.noisy_runs[precision, call] += 1
            if isinstance(outputs, str):
                continue
            if spreads := session.spreads.get((precision, call)):
                for spread, array in zip(spreads, outputs, strict=True):
                    spread.add(array)
            else:
                session.spreads[precision, call] = [Spread(x, precision.overflows) for x in outputs]

    def _judged(
        self,
        session: Session,
        call: int,
        answer: list[Array],
        runtime: Runtime | None,
        precision: Precision,
    ) -> Judgement:
        recorded = session[call].outputs
        there = session.elsewhere.get(runtime) if runtime else None
        spreads = session.spreads.get((precision, call))
        share = 0.25 if precision.steps else 0.05 if self._float16 else 1e-3
        found, swamped = [], False
        for index, actual in enumerate(answer):
            expected = there[call][index] if there else recorded[index]
            if expected.dtype == actual.dtype and np.array_equal(expected, actual):
                found.append(Difference(0.0, 0))
                continue
            spread = spreads[index] if spreads else None
            peers = [spread] if spread else []
            if precision.steps:  # then every call has flipped roundings, and is like the others
                peers = [s[index] for (p, _), s in session.spreads.items() if p == precision]
            unknown = self.failure is not None
            allowance = Allowance(
                typical=session.typical[index] if session.typical else None,
                spread=spread,
                peers=peers if self._quantized else (),
                step=self._step(session, call, index) if precision.steps or unknown else 0,
                share=(runtime.tolerance if runtime else 0)
                or RELATIVE_TOLERANCE * (unknown and expected.dtype.kind == "f"),
                elsewhere=recorded[index] if there else None,
                overflows=self._may_overflow(session, runtime),
            )
            difference = judge(expected, actual, allowance)
            if spread and spread.reshapes and difference.fault:
                difference, swamped = Difference(None, 0), True
            elif spread and not difference.fault:
                swamped |= is_swamped(expected, actual, spread, share)
            found.append(difference)
        return Judgement(found, swamped)

    def _may_overflow(self, session: Session, runtime: Runtime | None) -> bool:
        """Runtimes turn infinity and NaN into each other, and into the largest number."""
        if session.kind in (Kind.EXTREME, Kind.NON_FINITE) or runtime is not None:
            return True
        return self._across and session.kind is not Kind.ORDINARY

    def _step(self, session: Session, call: int, index: int) -> float:
        entry = session[call].entry
        if entry.signature not in self._steps:
            steps = rounding_steps(entry.graph, simulated=self._quantized)
            self._steps[entry.signature] = [steps.get(node, 0) for _, node in entry.outputs]
        return self._steps[entry.signature][index]

    def discard(self) -> None:
        for noisy in self._noisy.values():
            self._stage.discard(noisy.model)
        self._noisy.clear()
