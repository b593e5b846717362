import csv
import itertools

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.nodes import i32
from circleopt.passes.layout.explain import forcing_ops
from circleopt.passes.layout.solver import Factor, minimize
from tests.support import MODELS, assert_rewrites, model, op_counts, shared_models, tensor

PASS = "optimize_layout"


def nchw(x):
    return op.Transpose(x, i32([0, 3, 1, 2]))


def nhwc(x):
    return op.Transpose(x, i32([0, 2, 3, 1]))


def pool(x):
    window = {"filter_width": 2, "filter_height": 2, "stride_w": 1, "stride_h": 1}
    return op.MaxPool2D(x, padding=op.Padding.SAME, **window)


def transposes(module):
    return op_counts(module).get("Transpose", 0)


def test_dense_connections():
    x = tensor(1, 4, 5, 2)
    features = [nchw(pool(x))]
    for _ in range(30):
        joined = op.Slice(op.Concatenation(features, axis=1), i32([0] * 4), i32([1, 2, 4, 5]))
        features.append(nchw(pool(nhwc(joined))))
    module = model(x, nhwc(op.Concatenation(features, axis=1)))
    assert transposes(assert_rewrites(module, PASS)) == 0


def test_a_restriction_is_honoured_NEG():
    x = tensor(1, 3, 4, 5)
    module = model(x, nhwc(op.Concatenation([nchw(x), op.Abs(nchw(x))], axis=1)))
    picky = {op.Node: [], op.Concatenation: [lambda n: "not the last" if n.axis == 3 else None]}
    circleopt.optimize(module, [PASS], target=circleopt.Target("picky", picky))
    assert [n.axis for n in module.main.operators() if isinstance(n, op.Concatenation)] == [1]


def test_forcing_ops():
    x = tensor(1, 3, 4, 5)
    above = pool(x)
    transpose = nchw(op.Relu(above))
    below = op.Softmax(op.Abs(transpose), beta=1.0)
    model(x, below)
    assert forcing_ops(transpose) == ([above], [below])


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_finds_the_least_cost(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 7).tolist()
    pairs = [pair for pair in itertools.combinations(range(7), 2) if rng.random() < 0.5]
    factors = [Factor(pair, rng.random([sizes[v] for v in pair])) for pair in pairs]

    def cost(values):
        return sum(costs[tuple(values[v] for v in pair)] for pair, costs in factors)

    least = min(map(cost, itertools.product(*map(range, sizes))))
    assert cost(minimize(sizes, factors)) == pytest.approx(least)


@pytest.mark.parametrize("path", shared_models("zoo/*.circle"))
def test_the_zoo_reaches_the_known_optimum(path):
    with open(MODELS / "zoo" / "TARGETS.tsv") as table:
        rows = {row["model"]: row for row in csv.DictReader(table, delimiter="\t")}
    summary = circleopt.optimize(circleopt.load(path), [PASS])
    assert summary.after.transposed_bytes <= int(rows[path.stem]["optimum_bytes"])


@pytest.mark.parametrize("path", shared_models("wild/yolox*.tflite"))
def test_yolox_keeps_one_transpose(path):
    summary = circleopt.optimize(circleopt.load(path))
    assert (summary.before.transposes, summary.after.transposes) == (218, 1)
