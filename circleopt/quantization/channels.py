"""Which channels of a graph can be multiplied by a factor, and which have to share one.

A layer can give its channels any factors, and take them out of its operand. In between, they pass
through the operators that are linear, or that only pick.
"""

from __future__ import annotations

from typing import TypeGuard

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.analysis.axes import named_axis
from circleopt.analysis.constants import ints
from circleopt.analysis.shapes import shape_of
from circleopt.analysis.slices import section_of
from circleopt.graph import Graph
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.affine import Affine
from circleopt.passes.fuse.commute_affine import COMMUTING, commuted
from circleopt.passes.fuse.weights import can_copy
from circleopt.quantization.gates import gated_tensor
from circleopt.quantization.layers import Layer, is_float, is_layer, weights_of
from circleopt.quantization.specification import activations_of
from circleopt.types.dtype import Array

FIXED = 0
"""The label of the channels that have to stay as they are."""


class Labels:
    """A number for each channel of each tensor; equal numbers mean equal factors.

    `all_int8` allows two things that would harm wider types. A RELU6 may clip a stretched channel
    early, though no earlier than its integers would; and a gate may get an operator of its own.
    """

    def __init__(self, graph: Graph, all_int8: bool) -> None:
        self._clamps = (Act.NONE, Act.RELU, *[Act.RELU6] * all_int8)
        self._opens_gates = all_int8
        self._ties: list[tuple[Array, Array]] = []
        self.count = FIXED + 1
        self.of: dict[Node, Array] = {}
        """Only for the tensors of which some channel can have a factor."""
        for n in graph.ordered():
            if not isinstance(n, op.Shape | op.Split | op.SplitV):
                self._visit(n)
        roots = _roots(self.count, self._ties)
        self.of = {x: roots[labels] for x, labels in self.of.items() if roots[labels].any()}

    def absorbs(self, n: Node) -> TypeGuard[Layer]:
        """Whether `n` is a layer whose weights can undo the factors of its operand."""
        if not (is_layer(n) and n.x in self.of and can_copy(weights_of(n))):
            return False
        return not isinstance(n, op.FullyConnected) or not weights_of(n).shape[1] % _depth(n.x)

    def _visit(self, n: Node) -> None:
        operands = activations_of(n.op if isinstance(n, op.Out) else n)
        labels, passing = None, []
        if is_layer(n):
            passing = [n.x] if self.absorbs(n) else []
            if _depth(n) and activation_of(n) in self._clamps and can_copy(weights_of(n)):
                labels = self._new(_depth(n))
        elif self._opens_gates and (x := gated_tensor(n)) and x in self.of:
            labels, passing = None if isinstance(n, op.Logistic) else self.of[x], [x]
        elif _depth(n) and activation_of(n) in (Act.NONE, Act.RELU) and self.of.keys() & operands:
            labels, passing = self._passed(n, operands) or (None, [])
        for x in operands:
            if x in self.of and x not in passing:
                self._ties.append((self.of[x], np.full_like(self.of[x], FIXED)))
        if labels is not None:
            self.of[n] = labels

    def _passed(self, n: Node, operands: list[Node]) -> tuple[Array, list[Node]] | None:
        """The labels of `n`, and the operands whose factors it passes on."""
        depth, last = _depth(n), len(shape_of(n)) - 1
        each = [self.of.get(x, np.full(_depth(x), FIXED)) for x in operands]
        match n:
            case op.Concatenation() if len(operands) == len(n.xs) and named_axis(n) == last:
                return np.concatenate(each), operands
            case op.Add() | op.Sub() | op.Concatenation() if len(operands) == len(n.operands):
                if all(len(labels) == depth for labels in each):
                    self._ties += [(each[0], labels) for labels in each[1:]]
                    return each[0], operands
            case op.Mul() if n.x is not n.y:
                wide = [x for x in operands if x in self.of and shape_of(x) == shape_of(n)]
                if wide:  # in a gated unit, the side that a layer gives is the one that is free
                    return self.of[x := max(wide, key=is_layer)], [x]
            case op.Pad() if _depth(n.x) != depth and (margins := ints(n.paddings)):
                before, after = map(self._new, margins[-2:])
                return np.concatenate([before, each[0], after]), operands
            case _ if section := section_of(n):
                start, length, stride = section.spans[-1]
                if length == depth > 1:
                    return each[0][start + stride * np.arange(depth)], operands
            case _ if isinstance(n, COMMUTING) and operands == [vars(n)["x"]]:
                places = commuted(n, Affine(np.arange(len(each[0])) + 1), upward=False)
                if places and places.scale.shape == (depth,):
                    return each[0][places.scale.astype(int) - 1], operands
        return None

    def _new(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)


def _depth(x: Node) -> int:
    """The number of channels of a tensor of floats, or zero."""
    size = shape_of(x)[-1] if is_float(x) and shape_of(x) else 0
    return size if isinstance(size, int) else 0


def _roots(count: int, ties: list[tuple[Array, Array]]) -> Array:
    """For each label, the lowest that it is tied to, directly or not."""
    roots = np.arange(count)
    left, right = np.concatenate([np.empty((2, 0), int), *ties], axis=1)
    while (roots[left] != roots[right]).any():
        lowest = np.minimum(roots[left], roots[right])
        np.minimum.at(roots, left, lowest)
        np.minimum.at(roots, right, lowest)
    return roots
