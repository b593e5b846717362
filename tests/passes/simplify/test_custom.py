"""LiteRT runs none of these custom operators, so numpy says what they give."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circleopt
from circleopt import Type
from circleopt import nodes as op
from circleopt.nodes import Const
from tests.passes.simplify.graphs import built, table
from tests.support import assert_same_values, random_inputs, run, weights

POOL = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}


def custom(code, operands, *results, **attributes):
    options = bytes(flexbuffers.Dumps(attributes))
    node = op.Custom(operands, custom_code=code, custom_options=options, result_count=len(results))
    types = [each if isinstance(each, Type) else Type("f32", each) for each in results]
    return [op.Out(node, index, type=type) for index, type in enumerate(types)]


def i64(values):
    return Const(np.array(values, np.int64))


def assert_resolves(module, name, expected):
    circleopt.optimize(module, [name])
    assert not any(isinstance(node, op.Custom) for node in module.main.nodes)
    feed = random_inputs(module)
    assert_same_values(run(module, feed), expected(*feed))


@table(
    "name, types, graph, expected",
    add=(
        "resolve_customop_add",
        [(2, 3), (3,)],
        lambda *xs: custom("AddV2", xs, (2, 3)),
        lambda x, y: [x + y],
    ),
    sum=(
        "fold_add_v2",
        [],
        lambda: custom("AddV2", [i64([2**53]), i64([1])], Type("i64", [1])),
        lambda: [np.array([2**53 + 1])],
    ),
    broadcast=(
        "resolve_former_customop",
        (3,),
        lambda x: custom("BroadcastTo", [x, i64([2, 3])], (2, 3)),
        lambda x: [np.stack([x, x])],
    ),
    batch=(
        "resolve_customop_batchmatmul",
        [(2, 3, 3)] * 2,
        lambda *xs: custom("BatchMatMulV2", xs, (2, 3, 3), adj_x=False, adj_y=True),
        lambda x, y: [x @ y.mT],
    ),
    product=(
        "resolve_customop_matmul",
        (3, 2),
        lambda x: custom("MatMul", [x, weights(3, 4)], (2, 4), transpose_a=True),
        lambda x: [x.T @ weights(3, 4).array],
    ),
    split=(
        "resolve_customop_splitv",
        (2, 5),
        lambda x: custom("SplitV", [x, i64([2, -1]), i64(1)], (2, 2), (2, 3)),
        lambda x: [x[:, :2], x[:, 2:]],
    ),
)
def test_resolve(name, types, graph, expected):
    assert_resolves(built(types, graph), name, expected)


@pytest.mark.parametrize("counts_batches", [False, True])
def test_max_pool_with_argmax(counts_batches):
    shape = (2, 3, 4, 3)

    def expected(x):
        values, indices = np.empty(shape, np.float32), np.empty(shape, np.int64)
        flat = np.arange(x.size).reshape(x.shape) % (x.size if counts_batches else x[0].size)
        for b, y, i, c in np.ndindex(shape):
            window = b, slice(max(2 * y - 1, 0), 2 * y + 2), slice(i, i + 2), c
            values[b, y, i, c] = x[window].max()
            indices[b, y, i, c] = flat[window].flat[x[window].argmax()]
        return [values, indices]

    def graph(x):
        attributes = {**POOL, "include_batch_in_index": counts_batches}
        return custom("MaxPoolWithArgmax", [x], shape, Type("i64", shape), **attributes)

    assert_resolves(built((2, 5, 4, 3), graph), "resolve_customop_max_pool_with_argmax", expected)
