"""Lossy passes, on inputs that lose nothing."""

import numpy as np

import circleopt
from circleopt import Type
from circleopt import nodes as op
from circleopt.nodes import i32
from tests.passes.simplify.graphs import built, const, q8, table
from tests.support import assert_rewrites, op_counts, weights


def quantize(x, type=None):
    return op.Quantize(x, type=type or q8())


def round_trip(x, type=None):
    return op.Dequantize(quantize(x, type))


def guarded(indices, size=4):
    return op.Gather(weights(4, 2), op.FloorMod(op.Add(i32(size), indices), i32(size)))


def product(x):
    return op.FullyConnected(x, weights(2, 3))


# Every value here lies on each grid, so that even these passes keep the answers.
ON_GRID = [np.array([[-2, 0, 3]], np.float32)]
FINE = q8(scale=0.125)


@table(
    "name, graph, left",
    quantize=("remove_redundant_quantize", lambda x: quantize(quantize(x, FINE)), {"Quantize": 1}),
    pair=("remove_quantdequant", lambda x: op.Neg(round_trip(x)), {"Neg": 1}),
    fake=(
        "remove_fakequant",
        lambda x: op.Neg(op.FakeQuant(x, min=-128.0, max=127.0, num_bits=8)),
        {"Neg": 1},
    ),
    guard=(
        "remove_gather_guard",
        lambda x: guarded(op.Cast(op.Abs(x), type=Type("i32"))),
        {"Abs": 1, "Cast": 1, "Gather": 1},
    ),
)
def test_lossy_flag(name, graph, left):
    assert_rewrites(built((1, 3), graph), name, inputs=ON_GRID, **left)


def test_remove_qdq_for_mpo():
    module = built(
        (1, 3), lambda x: round_trip(round_trip(op.BatchMatMul(x, const(1, 3, 2)), FINE))
    )
    assert_rewrites(module, "remove_qdq_for_mpo", ON_GRID, BatchMatMul=1, Quantize=1, Dequantize=1)


def test_default_pipeline_keeps_rounding():
    module = built((1, 3), lambda x: round_trip(round_trip(product(x), FINE)))
    circleopt.optimize(module)
    assert op_counts(module) == {"FullyConnected": 1, "Quantize": 2, "Dequantize": 2}
