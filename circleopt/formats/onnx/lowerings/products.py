"""Matrix products."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import is_weight, stored_constant
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, make
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node

_MAX_MATMUL_RANK = 5
_MAX_DETERMINANT = 4
_LAST_GEMM_OF_MATRICES = 13  # later versions take an input of any rank


def linear(x: Node, weights: Node, bias: Node | None = None) -> Node:
    """`x` times the transpose of a matrix, plus what broadcasts to the result."""
    if m.rank(x) == 1:
        return m.squeeze(linear(m.unsqueeze(x, [0]), weights, bias), [0])
    if x.type.dtype is not F32 or 0 in (*m.shape(x), *m.shape(weights)):
        result = _summed_products(x, m.transpose(weights, [1, 0]))
    elif not is_weight(weights):
        result = make(op.BatchMatMul(x, weights, adj_y=True))
    else:
        units, depth = m.shape(weights)
        if isinstance(m.shape(x)[-1], int) and m.shape(x)[-1] != depth:
            raise ShapeError(f"{x.type} cannot be multiplied by weights of depth {depth}")
        own = bias and stored_constant(bias) and m.shape(bias) in ((units,), (1, units))
        vector, bias = (m.reshape(bias, [-1]), None) if bias and own else (None, bias)
        hybrid = weights.type.dtype is not F32
        layer = op.FullyConnected(x, weights, vector, keep_num_dims=m.rank(x) > 2)
        result = make(layer.with_fields(asymmetric_quantize_inputs=hybrid))
    return b.add(result, bias) if bias else result


def _summed_products(x: Node, y: Node) -> Node:
    return reduced(op.Sum, b.mul(m.unsqueeze(x, [-1]), m.unsqueeze(y, [-3])), [-2], keep=False)


def matmul(x: Node, y: Node) -> Node:
    if m.rank(y) == 1:
        return m.squeeze(matmul(x, m.unsqueeze(y, [1])), [-1])
    if m.rank(x) == 1:
        return m.squeeze(matmul(m.unsqueeze(x, [0]), y), [-2])
    if m.rank(y) == 2 and stored_constant(y):
        return linear(x, m.transpose(y, [1, 0]))
    if x.type.dtype is not F32 or 0 in (*m.shape(x), *m.shape(y)):
        return _summed_products(x, y)
    if max(m.rank(x), m.rank(y)) <= _MAX_MATMUL_RANK:
        return make(op.BatchMatMul(x, y))
    batch = m.broadcast_sizes(m.sizes_of(x)[:-2], m.sizes_of(y)[:-2])
    x, y = (m.broadcast_to(side, [*batch, *m.sizes_of(side)[-2:]]) for side in (x, y))
    result = matmul(*(m.flatten(side, len(batch), len(batch) + 1) for side in (x, y)))
    return m.reshape(result, [*batch, *m.sizes_of(result)[1:]])


@lowers("MatMul")
def matmul_node(n: Call) -> Node:
    return matmul(n.x, n.y)


@lowers("Gemm")
def gemm(n: Call) -> Node:
    x = m.move_axis(n.x, -1, -2) if n["transA"] and m.rank(n.x) > 1 else n.x
    bias = n.operand("C") if n["beta"] else None
    if x.type.dtype is not F32 and (n["alpha"] % 1 or n["beta"] % 1):
        raise ModelError("integers cannot be scaled by a fraction")
    if m.rank(n.y) != 2 or (m.rank(x) != 2 and n.version <= _LAST_GEMM_OF_MATRICES):
        raise ShapeError(f"{n.x.type} and {n.y.type} are not both matrices")
    bias = bias and b.mul(bias, n["beta"])
    if n["alpha"] == 1 and (n["transB"] or stored_constant(n.y)):
        return linear(x, n.y if n["transB"] else m.transpose(n.y, [1, 0]), bias)
    result = b.mul(linear(x, n.y) if n["transB"] else matmul(x, n.y), n["alpha"])
    return b.add(result, bias) if bias else result


@lowers("Det")
def determinant(n: Call) -> Node:
    """By Leibniz's formula, which suits the small matrices of geometry."""
    if not 0 < (size := m.static(m.shape(n.x)[-1])) <= _MAX_DETERMINANT:
        raise ModelError(f"it takes matrices of up to {_MAX_DETERMINANT} rows, not {size}")
    orders = np.array(list(itertools.permutations(range(size))))
    signs = b.constant(np.round(np.linalg.det(np.eye(size)[orders])), F32)
    flat = m.reshape(n.x, [*m.sizes_of(n.x)[:-2], size * size])
    factors = m.gather(flat, op.i32(orders + size * np.arange(size)), m.rank(flat) - 1)
    terms = b.mul(reduced(op.ReduceProd, factors, [-1], keep=False), signs)
    return reduced(op.Sum, terms, [-1], keep=False)


@lowers("Einsum")
def einsum(n: Call) -> Node:
    """Operands are multiplied from left to right, each pair as one batched product."""
    terms, wanted = _labels(n["equation"], [m.rank(x) for x in n.inputs])
    x, labels = _diagonals(n.x, terms[0])
    for index, (y, term) in enumerate(zip(n.inputs[1:], terms[1:], strict=True), 2):
        x, labels = _contracted(x, labels, *_diagonals(y, term), wanted + "".join(terms[index:]))
    x, labels = _summed(x, labels, wanted)
    return m.transpose(x, [labels.index(label) for label in wanted])


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A character for each axis of each operand and of the result; an ellipsis gets its own."""
    term = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
    text = equation.replace(" ", "")
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(term, t[:200]) for t in (*terms, right)):
        raise ModelError(f"{equation[:80]!r} is no equation for {len(ranks)} operands")
    hidden = [rank - len(t) + 3 if "..." in t else 0 for t, rank in zip(terms, ranks, strict=True)]
    spare = "".join(chr(0x100 + axis) for axis in range(max(hidden)))
    terms = [t.replace("...", spare[len(spare) - k :]) for t, k in zip(terms, hidden, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = right.replace("...", spare)
    if list(map(len, terms)) != list(ranks) or not set(wanted) <= set("".join(terms)):
        raise ModelError(f"{equation[:80]!r} does not suit operands of rank {list(ranks)}")
    return terms, wanted


def _diagonals(x: Node, labels: str) -> tuple[Node, str]:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [labels.index(label), labels.rindex(label)]
            rest = [axis for axis in range(len(labels)) if axis not in pair]
            x = m.transpose(x, [*rest, *pair])
            *leading, size, _ = m.sizes_of(x)
            places = b.mul(m.iota(size), b.add(size, 1))
            x = m.gather(m.reshape(x, [*leading, m.product([size, size])]), places, len(rest))
            labels = "".join(labels[axis] for axis in rest) + label
    return x, labels


def _summed(x: Node, labels: str, kept: str) -> tuple[Node, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduced(op.Sum, x, axes, keep=False), "".join(c for c in labels if c in kept)


def _contracted(x: Node, left: str, y: Node, right: str, kept: str) -> tuple[Node, str]:
    (x, left), (y, right) = _summed(x, left, kept + right), _summed(y, right, kept + left)
    batch = [c for c in left if c in right and c in kept]
    inner = [c for c in left if c in right and c not in kept]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]
    of_x = dict(zip(left, m.sizes_of(x), strict=True))
    of_y = dict(zip(right, m.sizes_of(y), strict=True))
    for c in inner:  # batch axes broadcast by themselves
        (of_x[c],) = (of_y[c],) = m.broadcast_sizes([of_x[c]], [of_y[c]])

    def matrices(z: Node, labels: str, sizes: dict[str, m.Size], *groups: list[str]) -> Node:
        if any(m.shape(z)[labels.index(c)] == 1 != m.known(sizes[c]) for c in inner):
            z = m.broadcast_to(z, [sizes[c] for c in labels])
        z = m.transpose(z, [labels.index(c) for group in (batch, *groups) for c in group])
        return m.flatten(z, *range(1, len(batch) + 1), len(batch) + len(groups[0]))

    x, y = matrices(x, left, of_x, rows, inner), matrices(y, right, of_y, inner, columns)
    result = matmul(x, y) if inner else b.mul(x, y)
    sizes = m.sizes_of(result)[: len(batch)] + [of_x[c] for c in rows] + [of_y[c] for c in columns]
    return m.reshape(result, sizes), "".join(batch + rows + columns)
