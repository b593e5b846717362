"""How much an operator computes. A dynamic axis counts as 1."""

from __future__ import annotations

import math
from collections.abc import Iterable

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight
from circleopt.analysis.shapes import shape_of
from circleopt.nodes import Node
from circleopt.types import Dim, dim


def macs(node: Node) -> int:
    """The multiply-accumulates of a convolution, product or recurrent cell; 0 for the rest."""
    match node:
        case op.Conv2D():
            return _elements(node) * _product(shape_of(node.filter)[1:])
        case op.DepthwiseConv2D():
            return _elements(node) * _product(shape_of(node.filter)[1:3])
        case op.Conv3D():
            return _elements(node) * _product(shape_of(node.filter)[:4])
        case op.TransposeConv() | op.Conv3DTranspose():
            return _rows(node.x) * _elements(node.filter)
        case op.FullyConnected():
            return _elements(node) * _product(shape_of(node.weights)[-1:])
        case op.BatchMatMul():
            matrix = shape_of(node.x)[-2:]
            return _elements(node) * _product(matrix[:1] if node.adj_x else matrix[1:])
        case op.Svdf() | op.Rnn() | op.UnidirectionalSequenceRnn() | op.Gru():
            return _cell_macs(node.x, node.operands[1:])
        case (
            op.UnidirectionalSequenceLstm() | op.Lstm() | op.BidirectionalSequenceLstm()
            | op.BidirectionalSequenceRnn()
        ) if node.operands and (x := node.operands[0]):  # fmt: skip
            return _cell_macs(x, node.operands[1:])
    return 0


def _cell_macs(x: Node, parameters: Iterable[Node | None]) -> int:
    """Each step of a recurrent cell multiplies by each of its matrices once."""
    matrices = [p for p in parameters if p and p.type.rank == 2 and is_weight(p)]
    return _rows(x) * sum(map(_elements, matrices))


def _product(sizes: Iterable[Dim]) -> int:
    return math.prod(size for size in map(dim.declared, sizes) if size is not None)


def _elements(node: Node) -> int:
    return _product(shape_of(node))


def _rows(node: Node) -> int:
    return _product(shape_of(node)[:-1])
