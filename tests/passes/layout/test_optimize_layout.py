import csv
import itertools

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from circleopt.passes.layout.explain import forcing_ops
from circleopt.passes.layout.solver import Factor, minimize
from circleopt.rewriting.replace import restricted
from tests.support import (
    MODELS,
    assert_declines,
    assert_rewrites,
    model,
    op_counts,
    shared_models,
    tensor,
    weights,
)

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


PADDINGS = i32([[0, 0], [1, 2], [0, 1], [2, 0]])
MASKS = {"begin_mask": 0b0010, "end_mask": 0b1000}

# Each takes a tensor of shape [2, 6, 4, 5] to one of rank 4.
BODIES = {
    "unary": op.Tanh,
    "per channel": lambda t: op.Sub(weights(6, 1, 1), t),
    "along the width": lambda t: op.Mul(t, weights(5)),
    "prelu": lambda t: op.PRelu(t, weights(6, 1, 1)),
    "both sides": lambda t: op.Mul(t, op.Logistic(t)),
    "select": lambda t: op.SelectV2(op.Less(t, Const(0.0)), t, weights(4, 5)),
    "add_n": lambda t: op.AddN([t, op.Abs(t), t]),
    "concatenation": lambda t: op.Concatenation([t, weights(2, 3, 4, 5)], axis=-3),
    "split": lambda t: op.Sub(*op.Split(i32(1), t, num_splits=2).results),
    "split_v": lambda t: op.SplitV(t, i32([1, -1]), i32([-1]), num_splits=2).results[1],
    "pad": lambda t: op.Pad(t, i32(PADDINGS.array)),
    "mirror_pad": lambda t: op.MirrorPad(t, i32(PADDINGS.array)),
    "slice": lambda t: op.Slice(t, i32([0, 1, 2, 0]), i32([2, 3, -1, 4])),
    "strided_slice": lambda t: op.StridedSlice(
        t, i32([0, 3, 3, 1]), i32([2, 5, 0, 0]), i32([1, 2, -1, 1]), **MASKS
    ),
    "tile": lambda t: op.Tile(t, i32([1, 2, 1, 3])),
    "reverse": lambda t: op.ReverseV2(t, i32([1])),
    "cumsum": lambda t: op.Cumsum(t, i32(3)),
    "gather": lambda t: op.Gather(t, i32([5, 0, 2]), axis=1),
    "unpack and pack": lambda t: op.Pack(op.Unpack(t, axis=2, num=4).results[::-1], axis=2),
    "mean": lambda t: op.Sub(t, op.Mean(t, i32([-1, 2]), keep_dims=True)),
    "sum of lower rank": lambda t: op.Sub(t, op.Sum(t, i32(0))),
    "expand_dims": lambda t: op.Mul(t, op.ExpandDims(op.ReduceMax(t, i32(1)), i32(1))),
    "broadcast_to": lambda t: op.BroadcastTo(op.Mean(t, i32(2), keep_dims=True), i32([2, 6, 3, 5])),
    "reshape": lambda t: op.Reshape(op.Abs(op.Reshape(t, i32([2, 2, 3, 20]))), i32([2, 6, 5, 4])),
}


@pytest.mark.parametrize("body", BODIES)
def test_each_family_follows_its_neighbours(body):
    x = tensor(2, 4, 5, 6)
    module = model(x, pool(nhwc(BODIES[body](nchw(pool(x))))))
    assert transposes(assert_rewrites(module, PASS)) == 0


def test_dropped_axes_leave_the_order():
    x = tensor(2, 3, 4, 5)
    module = assert_rewrites(model(x, op.Mean(nchw(x), i32(2))), PASS, Mean=1, Transpose=1)
    assert module.main.outputs[0].x.perm.ints == (0, 2, 1)


def test_arg_max_needs_no_transpose():
    x = tensor(2, 3, 4, 5)
    assert_rewrites(
        model(x, op.ArgMax(nchw(x), i32(1), output_type=circleopt.DType.INT32)), PASS, ArgMax=1
    )


def test_a_run_time_operand_of_lower_rank_is_widened():
    x, y = tensor(2, 4, 5, 6), tensor(5, name="y")
    assert_rewrites(model([x, y], nhwc(op.Add(nchw(x), y))), PASS, Add=1, Reshape=1)


def test_the_smallest_tensor_is_the_one_transposed():
    x = tensor(1, 8, 8, 4)
    module = model(x, op.Slice(op.Relu(nchw(x)), i32([0] * 4), i32([1, 2, 2, 2])))
    assert isinstance(assert_rewrites(module, PASS).main.outputs[0].x, op.Transpose)


def test_readers_share_one_copy():
    x = tensor(1, 6, 4, 5)
    outputs = [pool(nhwc(unary(x))) for unary in (op.Abs, op.Neg, op.Exp)]
    assert transposes(assert_rewrites(model(x, outputs), PASS)) == 1


def test_dense_connections():
    x = tensor(1, 4, 5, 2)
    features = [nchw(pool(x))]
    for _ in range(30):
        joined = op.Slice(op.Concatenation(features, axis=1), i32([0] * 4), i32([1, 2, 4, 5]))
        features.append(nchw(pool(nhwc(joined))))
    module = model(x, nhwc(op.Concatenation(features, axis=1)))
    assert transposes(assert_rewrites(module, PASS)) == 0


def test_dynamic_axes_and_shape_arithmetic():
    x = tensor("batch", "height", "width", 3)
    inner = nchw(pool(x))
    flat = op.Reshape(
        inner,
        op.Concatenation(
            [
                op.Slice(op.Shape(inner, out_type=circleopt.DType.INT32), i32([0]), i32([2])),
                i32([-1]),
            ]
        ),
    )
    back = op.Reshape(op.Tanh(flat), op.Shape(inner, out_type=circleopt.DType.INT32))
    assert transposes(assert_rewrites(model(x, pool(nhwc(back))), PASS)) == 0


def test_rows_may_move_around_softmax():
    x = tensor(2, 3, 4)
    module = model(
        x, op.Transpose(op.Softmax(op.Transpose(x, i32([1, 0, 2])), beta=1.0), i32([1, 0, 2]))
    )
    assert_rewrites(module, PASS, Softmax=1)


def test_softmax_keeps_its_axis_NEG():
    x = tensor(2, 4, 4, 4)
    assert_declines(model(x, nhwc(op.Softmax(nchw(x), beta=1.0))), PASS)


def test_a_reshape_that_mixes_the_axes_NEG():
    x = tensor(1, 4, 4, 4)
    assert_declines(model(x, nhwc(op.Reshape(nchw(x), i32([1, 2, 16, 2])))), PASS)


def test_adjoint_flag_and_swapped_operands():
    x, y, swap = tensor(2, 3, 4), tensor(2, 5, 4, name="y"), [0, 2, 1]
    product = op.BatchMatMul(x, op.Transpose(y, i32(swap)))
    module = assert_rewrites(model([x, y], op.Transpose(product, i32(swap))), PASS, BatchMatMul=1)
    [product] = module.main.operators()
    assert product.operands == (y, x) and product.adj_y


def test_fewer_bytes_but_more_transposes_NEG():
    x = tensor(1, 8, 8, 8)
    transposed = nchw(x)
    corners = [op.Slice(transposed, i32([0, i, i, i]), i32([1, 2, 2, 2])) for i in range(3)]
    assert_declines(model(x, corners), PASS)


def test_quantized_mean_keeps_its_rounding():
    x = tensor(1, 7, 9, 6, dtype="i8", scale=0.1, zero_point=3)
    type = Type("i8", None, Quantization(0.013, -7))
    mean = op.Mean(nchw(x), i32([2, 3]), keep_dims=True, type=type)
    [mean, *_] = assert_rewrites(model(x, mean), PASS).main.operators()
    assert isinstance(mean, op.Mean) and not mean.keep_dims


def test_a_transpose_that_changes_the_scale_NEG():
    x = tensor(1, 3, 4, 5, dtype="i8", scale=0.1)
    rescaled = op.Transpose(x, i32([0, 3, 1, 2]), type=Type("i8", None, Quantization(0.2)))
    assert_declines(model(x, nhwc(rescaled)), PASS)


def test_weights_stay_behind_dequantize():
    x = tensor(1, 4, 5, 6)
    half = op.Dequantize(Const(weights(6, 4, 5).array.astype(np.float16)))
    assert_rewrites(model(x, nhwc(op.Add(nchw(x), half))), PASS, Add=1, Dequantize=1)


def test_every_subgraph():
    def branch(unary, name):
        x = tensor(1, 3, 4, 5)
        return Graph([x], [nhwc(unary(nchw(x)))], name=name)

    x, flag = tensor(1, 3, 4, 5), tensor(dtype="bool", name="flag")
    choice = op.If(flag, [x], then_subgraph=branch(op.Abs, "a"), else_subgraph=branch(op.Neg, "b"))
    assert_rewrites(Module(Graph([x, flag], choice.results)), PASS, If=1, Abs=1, Neg=1)


def test_a_restriction_is_honoured_NEG():
    x = tensor(1, 3, 4, 5)
    module = model(x, nhwc(op.Concatenation([nchw(x), op.Abs(nchw(x))], axis=1)))
    with restricted(lambda old, new: getattr(new, "axis", 0) != 3):
        circleopt.optimize(module, [PASS])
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


def test_results_of_one_call_may_differ_in_rank():
    module = circleopt.parse("""
    def @pair(%x: f32[2, 3, 4]) { return mean(%x, [0]), abs(%x) }
    def @main(%x: f32[2, 3, 4]) {
      %r = @pair(%x)
      %flat = transpose(sin(transpose(%r.0, [1, 0])), [1, 0])
      return %flat, transpose(cos(transpose(%r.1, [2, 0, 1])), [1, 2, 0])
    }
    """)
    assert_rewrites(module, "optimize_layout", StablehloComposite=1, Mean=1, Abs=1, Sin=1, Cos=1)
