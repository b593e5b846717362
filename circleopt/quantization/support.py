"""Which precisions a target runs, and which of an operator's forms are worth having on it."""

from __future__ import annotations

from copy import copy

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.errors import UsageError
from circleopt.module import Module
from circleopt.nodes import Const, Input, Node
from circleopt.quantization.float_kernels import with_narrow_weights
from circleopt.quantization.integer_kernels import IntegerKernels
from circleopt.quantization.layers import Layer, is_layer, is_lookup, weights_of
from circleopt.quantization.modes import Mode, Precision
from circleopt.quantization.weights import Weights
from circleopt.targets.selection import default_target, format_owner, wanted_target
from circleopt.targets.target import Target
from circleopt.types import DType, Type

_LARGE_WEIGHT_BYTES = 512 << 10


def require_kernels(target: Target, mode: Mode) -> None:
    if not _has_kernels(target, mode.precision):
        reason = next(why for part in _probe(mode.precision) for why in target.reasons(part))
        raise UsageError(f"{target.name} does not run {mode.name} layers: {reason}")


class Support:
    """The runtimes that any run on this module is held to, less those that the mode rules out."""

    def __init__(self, module: Module, mode: Mode, wanted: Target | None, budgeted: bool) -> None:
        module = copy(module)
        module.imported = False  # every runtime that can run the float form is to run the result
        held = wanted_target(module, wanted) if wanted else default_target(module)
        self._mode, self._wanted, self._cost = mode, wanted, held.cost
        needed = [mode.precision] if mode.needs_data else mode.precision.and_wider()
        if budgeted and mode.needs_data and held.firmware:
            needed.append(Precision.INT16)  # all that it has between int8 and float
        others = mode.precision is not Precision.DYNAMIC_INT4  # the blocks are LiteRT's own
        self._runtimes = [
            each
            for each in held.members
            if each in (wanted, format_owner(module.format))
            or (others and all(_has_kernels(each, precision) for precision in needed))
        ]
        self._minds_speed = bool(wanted and wanted.fallback and self._is_native(mode.precision))

    def precisions(self) -> list[Precision]:
        """The mode's own, and the wider ones that a layer can be raised to."""
        own, *wider = self._mode.precision.and_wider()
        wider = [p for p in wider if all(_has_kernels(each, p) for each in self._runtimes)]
        wider = list(filter(self._is_native, wider))
        if Precision.STORED_INT8 in wider:  # as small as int16x8, more exact, and faster on a CPU
            wider = [each for each in wider if each is not Precision.INT16]
        return [own, *wider]

    def runs(self, old: Node, new: Node) -> bool:
        """Whether each runtime that ran `old` runs `new`."""
        return all(_runs(each, _parts(new)) or not _runs(each, [old]) for each in self._runtimes)

    def allows(self, old: Node, new: Node, precision: Precision) -> bool:
        """Whether `new` runs, and is not slower than `old`. Four bits are for size alone."""
        cost = self._cost
        if not self.runs(old, new):
            return False
        if is_layer(old):
            return (
                precision is not Precision.DYNAMIC_INT8 or _is_large(old) or cost(new) <= cost(old)
            )
        if is_lookup(old) or not (self._minds_speed and precision.activations.is_integer):
            return True
        if self._wanted and self._wanted.faults(new) and not self._wanted.faults(old):
            return False  # it would split the delegate's graph
        return cost(new) <= cost(old) + 2 * cost(op.Dequantize(new, type=old.type))

    def _is_native(self, precision: Precision) -> bool:
        """Whether the target that the user named, if any, runs it without falling back."""
        return not (self._wanted and any(map(self._wanted.faults, _probe(precision))))


def _is_large(n: Layer) -> bool:
    """Whether it waits for its weights: prices are measured with those in the cache."""
    return isinstance(n, op.FullyConnected) and weights_of(n).data.size >= _LARGE_WEIGHT_BYTES


def _runs(target: Target, nodes: list[Node]) -> bool:
    return all(
        not target.faults(n) or (target.fallback and _runs(target.fallback, [n])) for n in nodes
    )


def _has_kernels(target: Target, precision: Precision) -> bool:
    return _runs(target, _probe(precision))


def _parts(new: Node) -> list[Node]:
    """An operator, with those that unpack or look up its weights."""
    found = [new]
    for n in found:
        found += [x for x in n.operands if x and x.code and _reads_weights(x)]
    return found


def _reads_weights(n: Node) -> bool:
    source = n.x if isinstance(n, op.Cast | op.Gather) else n
    source = source.x if isinstance(source, op.Gather) else source
    return is_weight(source) or isinstance(source, op.EmbeddingLookup)


def _probe(precision: Precision) -> list[Node]:
    """The operators of the plainest layer in this precision."""
    x = Input(type=Type(DType.FLOAT32, [1, 64]))
    weights, bias = (Const(np.ones(shape, np.float32)) for shape in ((64, 64), 64))
    layer, narrow = op.FullyConnected(x, weights, bias, type=x.type), Weights({})
    if precision.activations.is_integer:
        ranges = {dtype: {x: (0.0, 1.0), layer: (0.0, 64.0)} for dtype in (DType.INT8, DType.INT16)}
        new = IntegerKernels({x: x, bias: bias}, ranges, narrow).operator(
            layer, precision.activations
        )
    else:
        new = next(with_narrow_weights(layer, layer.operands, precision, narrow), None)
    return _parts(new or layer)
