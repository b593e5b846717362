"""LiteRT has no Erf, so numpy says what these formulas give."""

import math

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.types import Type
from tests.passes.fuse.layers import f32, image
from tests.support import assert_same_values, model, op_counts, random_inputs, run, weights


def erf(x):
    return op.Out(op.Custom([x], custom_code="Erf"), 0, type=Type("f32", (1, 4, 4, 4)))


def exact_gelu(x):
    return (0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))).astype(np.float32)


def test_gelu_with_a_custom_erf():
    x = image()
    gate = op.Add(erf(op.Div(x, f32(math.sqrt(2)))), f32(1))
    module = model(x, op.Mul(op.Mul(x, gate), f32(0.5)))
    circleopt.optimize(module, ["fuse_gelu"])
    assert op_counts(module) == {"Gelu": 1}
    feed = random_inputs(module)
    assert_same_values(run(module, feed), [exact_gelu(feed[0])])


def test_gelu_spread_over_layers():
    x, front, back = image(), weights(4, 4).array, weights(4, 4, seed=1).array
    a, b = (op.FullyConnected(x, f32(front * k), keep_num_dims=True) for k in (1, math.sqrt(0.5)))
    gated = op.Mul(a, op.Add(erf(b), f32(1)))
    module = model(x, op.FullyConnected(gated, f32(back), keep_num_dims=True))
    circleopt.optimize(module, ["replace_with_fc_gelu_fc"])
    assert op_counts(module) == {"FullyConnected": 2, "Gelu": 1}
    feed = random_inputs(module)
    assert_same_values(run(module, feed), [2 * exact_gelu(feed[0] @ front.T) @ back.T])
