import numpy as np

import circleopt
from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from tests.passes.simplify.cases import built, const, cut, q8, table
from tests.support import assert_declines, assert_rewrites, op_counts, weights

INTS, BOOLS = Type("i32", (2, 3)), Type("bool", (2, 3))
RELU = {"fused_activation_function": Act.RELU}


def cast(x, *dtypes):
    for dtype in dtypes:
        x = op.Cast(x, type=Type(dtype))
    return x


def mean(x, *axes, keep=False):
    return op.Mean(x, i32(axes), keep_dims=keep)


def whole(x, **masks):
    return op.StridedSlice(x, i32([0, 0]), i32([9, 9]), i32([1, 1]), **masks)


def pad(x, value=None, rows=((1, 0), (0, 2))):
    return op.Pad(x, i32(rows)) if value is None else op.PadV2(x, i32(rows), Const(value))


def pooled(x, margin=1):
    padded = pad(x, -1e30, [(0, 0), (margin, 1), (1, 1), (0, 0)])
    return op.MaxPool2D(padded, filter_height=3, filter_width=3, padding=Padding.VALID)


@table(
    "name, types, graph, left",
    add_zero=("remove_unnecessary_add", (None, 3), lambda x: op.Add(const(0, 3), x), {}),
    mul_one=("remove_unnecessary_mul", INTS, lambda x: op.Mul(x, i32(1)), {}),
    div_one=("remove_unnecessary_div", (2, 3), lambda x: op.Div(x, const(1, 2, 3)), {}),
    sub_zero_relu=(
        "remove_neutral_operand",
        (9,),
        lambda x: op.Sub(x, const(0), **RELU),
        {"Relu": 1},
    ),
    higher_rank=(
        "remove_neutral_operand",
        (3,),
        lambda x: op.Add(x, const(0, 1, 1)),
        {"Reshape": 1},
    ),
    and_true=("remove_neutral_operand", BOOLS, lambda x: op.LogicalAnd(x, Const(True)), {}),
    two_negations=("remove_negation", (3,), lambda x: op.Neg(op.Neg(x)), {}),
    add_negation=(
        "remove_negation",
        [(9,), (9,)],
        lambda x, y: op.Add(op.Neg(x), y, **RELU),
        {"Sub": 1},
    ),
    sub_negation=("remove_negation", [(3,), (3,)], lambda x, y: op.Sub(x, op.Neg(y)), {"Add": 1}),
    select_not=(
        "remove_negation",
        [BOOLS, (3,)],
        lambda c, x: op.SelectV2(op.LogicalNot(c), x, const(1)),
        {"SelectV2": 1},
    ),
    select_false=(
        "remove_constant_select",
        [(3,), (2, 3)],
        lambda x, y: op.SelectV2(Const([False]), x, y),
        {},
    ),
    select_same=("remove_constant_select", [BOOLS, (2, 3)], lambda c, x: op.Select(c, x, x), {}),
    own_type=("remove_unnecessary_cast", (3,), lambda x: cast(x, "f32"), {}),
    wide_and_back=("remove_unnecessary_cast", INTS, lambda x: cast(x, "i64", "i32"), {}),
    through_wide=("remove_unnecessary_cast", BOOLS, lambda x: cast(x, "i64", "f32"), {"Cast": 1}),
    means=("fuse_mean_with_mean", (2, 3, 4, 5), lambda x: mean(mean(x, 1), 1), {"Mean": 1}),
    means_kept=(
        "fuse_mean_with_mean",
        (2, 3, 4),
        lambda x: mean(mean(x, 0), -1, keep=True),
        {"Mean": 1, "Reshape": 1},
    ),
    sums=(
        "merge_reductions",
        Type("i32", (2, 3, 4)),
        lambda x: op.Sum(op.Sum(x, i32([1])), i32([0])),
        {"Sum": 1},
    ),
    slice=("remove_unnecessary_slice", (None, 3), lambda x: cut(x, 1, 0, 3), {}),
    strided=("remove_unnecessary_strided_slice", q8(2, 3), whole, {}),
    shrinking=(
        "substitute_strided_slice_to_reshape",
        (1, 3),
        lambda x: whole(x, shrink_axis_mask=1),
        {"Reshape": 1},
    ),
    split=(
        "remove_unnecessary_split",
        (2, 3),
        lambda x: op.Split(i32(0), x, num_splits=1).results[0],
        {},
    ),
    squeeze=(
        "substitute_squeeze_to_reshape",
        (None, 1, 3),
        lambda x: op.Squeeze(x, squeeze_dims=[1]),
        {"Reshape": 1},
    ),
    expand=(
        "substitute_expand_dims_to_reshape",
        q8(2, 3),
        lambda x: op.ExpandDims(x, i32(-1)),
        {"Reshape": 1},
    ),
    pack=("substitute_pack_to_reshape", (2, 3), lambda x: op.Pack([x], axis=1), {"Reshape": 1}),
    no_padding=("remove_idle_movement", (None, None), lambda x: pad(x, rows=[(0, 0)] * 2), {}),
    tile=("remove_idle_movement", (2, 3), lambda x: op.Tile(x, i32([1, 1])), {}),
    concatenation=("remove_idle_movement", (2, 3), lambda x: op.Concatenation([x]), {}),
    gather=("remove_idle_movement", (2, 3), lambda x: op.Gather(x, i32([0, 1, 2]), axis=1), {}),
    mean_of_one=("remove_idle_movement", (2, 1), lambda x: mean(x, 1), {"Reshape": 1}),
    resize=(
        "remove_idle_movement",
        (2, 2, 3, 1),
        lambda x: op.ResizeBilinear(x, i32([2, 3]), half_pixel_centers=True),
        {},
    ),
    pads=("merge_pads", q8(2, 3), lambda x: pad(pad(x)), {"Pad": 1}),
    zero_fill=("substitute_padv2_to_pad", (2, 3), lambda x: pad(x, 0.0), {"Pad": 1}),
    pooled_relu=(
        "substitute_padv2_to_pad",
        (1, 4, 4, 2),
        lambda x: pooled(op.Relu(x)),
        {"Relu": 1, "Pad": 1, "MaxPool2D": 1},
    ),
    broadcast=(
        "remove_explicit_broadcast",
        [(3,), (2, 3)],
        lambda x, y: op.Sub(op.BroadcastTo(x, i32([2, 3])), y),
        {"Sub": 1},
    ),
    tiled=(
        "remove_explicit_broadcast",
        [q8(2, 1), q8(2, 3)],
        lambda x, y: op.Mul(y, op.Tile(x, i32([1, 3]))),
        {"Mul": 1},
    ),
    filled=(
        "remove_explicit_broadcast",
        (None, 3),
        lambda x: op.Add(x, op.Fill(op.Shape(x), Const(2.0))),
        {"Add": 1},
    ),
    batch=(
        "remove_explicit_broadcast",
        [(4, 2, 3), (1, 3, 2)],
        lambda x, y: op.BatchMatMul(x, op.Tile(y, i32([4, 1, 1]))),
        {"BatchMatMul": 1},
    ),
    later=(
        "remove_explicit_broadcast",
        [(3,), (2, 3)],
        lambda x, y: op.Add(op.Tanh(op.BroadcastTo(x, i32([2, 3]))), y),
        {"Tanh": 1, "Add": 1},
    ),
)
def test_rewrite(name, types, graph, left):
    module = built(types, lambda *inputs: op.ReverseV2(graph(*inputs), i32([0])))
    assert_rewrites(module, name, ReverseV2=1, **left)


@table(
    "name, types, graph",
    grows=("remove_neutral_operand", (3,), lambda x: op.Add(x, const(0, 2, 3))),
    may_grow=("remove_neutral_operand", (None,), lambda x: op.Add(x, const(0, 3))),
    zero_minus=("remove_neutral_operand", (3,), lambda x: op.Sub(const(0), x)),
    one_over=("remove_unnecessary_div", (3,), lambda x: op.Div(const(1), x)),
    epsilon=("remove_unnecessary_add", (3,), lambda x: op.Add(x, const(1e-30))),
    other_operator=("remove_unnecessary_mul", (3,), lambda x: op.Add(x, const(0))),
    stored_zero=("remove_neutral_operand", q8(3), lambda x: op.Add(x, Const([0], type=q8()))),
    negated_minuend=("remove_negation", [(3,), (3,)], lambda x, y: op.Sub(op.Neg(x), y)),
    mixed_select=(
        "remove_constant_select",
        [(2,), (2,)],
        lambda x, y: op.Select(Const([True, False]), x, y),
    ),
    select_grows=(
        "remove_constant_select",
        [(3,), (2, 3)],
        lambda x, y: op.SelectV2(Const(True), x, y),
    ),
    truncates=("remove_unnecessary_cast", (3,), lambda x: cast(x, "i32", "bool")),
    rounds=("remove_unnecessary_cast", INTS, lambda x: cast(x, "f32", "i32")),
    wraps=("remove_unnecessary_cast", Type("i8", [2]), lambda x: cast(x, "u8", "i32")),
    saturates=("remove_unnecessary_cast", Type("i16", [2]), lambda x: cast(x, "f32", "i8")),
    integer_means=("fuse_mean_with_mean", INTS, lambda x: mean(mean(x, 1), 0)),
    quantized_means=("merge_reductions", q8(2, 3), lambda x: mean(mean(x, 1), 0)),
    mean_read_twice=("fuse_mean_with_mean", (2, 3), lambda x: [m := mean(x, 1), mean(m, 0)]),
    unlike=("merge_reductions", (2, 3), lambda x: op.Sum(mean(x, 1), i32([0]))),
    part=("remove_unnecessary_slice", (2, 3), lambda x: cut(x, 1, 0, 2)),
    clamped=("remove_unnecessary_strided_slice", (None, 3), whole),
    loses_an_axis=(
        "remove_unnecessary_strided_slice",
        (1, 3),
        lambda x: whole(x, shrink_axis_mask=1),
    ),
    backward=(
        "substitute_strided_slice_to_reshape",
        (4,),
        lambda x: op.StridedSlice(x, i32([0]), i32([0]), i32([-1]), begin_mask=1, end_mask=1),
    ),
    two_parts=(
        "remove_unnecessary_split",
        (2, 3),
        lambda x: op.Split(i32(0), x, num_splits=2).results,
    ),
    two_unknowns=(
        "substitute_squeeze_to_reshape",
        (None, 1, None),
        lambda x: op.Squeeze(x, squeeze_dims=[1]),
    ),
    two_unknowns_more=(
        "substitute_expand_dims_to_reshape",
        (None, None),
        lambda x: op.ExpandDims(x, i32(0)),
    ),
    two_packed=("substitute_pack_to_reshape", (2,), lambda x: op.Pack([x, x])),
    shuffled=("remove_idle_movement", (3,), lambda x: op.Gather(x, i32([2, 1, 0]))),
    rescales=("remove_idle_movement", q8(2, 1), lambda x: op.Mean(x, i32([1]), type=q8(scale=0.5))),
    pool_clamps=(
        "remove_idle_movement",
        (1, 2, 2, 1),
        lambda x: op.MaxPool2D(x, filter_height=1, filter_width=1, **RELU),
    ),
    other_fill=("merge_pads", (2, 3), lambda x: pad(pad(x, 1.0))),
    pooled_negatives=("substitute_padv2_to_pad", (1, 4, 4, 2), pooled),
    window_of_padding=("substitute_padv2_to_pad", (1, 4, 4, 2), lambda x: pooled(op.Relu(x), 3)),
    gives_the_shape=(
        "remove_explicit_broadcast",
        (1, 1),
        lambda x: op.Add(op.Tile(x, i32([2, 3])), weights(3)),
    ),
    real_tile=(
        "remove_explicit_broadcast",
        [(2,), (4,)],
        lambda x, y: op.Add(op.Tile(x, i32([2])), y),
    ),
    matrix_axis=(
        "remove_explicit_broadcast",
        [(2, 3), (1, 2)],
        lambda x, y: op.BatchMatMul(x, op.Tile(y, i32([3, 1]))),
    ),
    other_axis=("expand_broadcast_const", (2, 3), lambda x: op.Add(x, weights(1, 3))),
)
def test_rewrite_NEG(name, types, graph):
    assert_declines(built(types, graph), name)


def test_expand_broadcast_const():
    module = built((2, 3, 4), lambda x: op.Div(weights(2, 3, 1), x))
    assert_rewrites(module, "expand_broadcast_const", Div=1)
    assert module.main.outputs[0].x.x.shape == (2, 3, 4)


CSE = "common_subexpression_elimination"


def test_equal_chains_merge_through_equal_constants():
    def graph(x):
        return op.Sub(op.Tanh(op.Mul(x, weights(3))), op.Neg(op.Tanh(op.Mul(weights(3), x))))

    assert_rewrites(built((3,), graph), CSE, Mul=1, Tanh=1, Neg=1, Sub=1)


def test_equal_outputs_stay_two():
    module = built((3,), lambda x: [op.Tanh(x, name="a"), op.Tanh(x, name="b")])
    assert_rewrites(module, CSE, Tanh=1)


@table(
    "types, graph",
    options=((3,), lambda x: [op.LeakyRelu(x, alpha=0.1), op.LeakyRelu(x, alpha=0.2)]),
    order=([(3,), (3,)], lambda x, y: [op.Sub(x, y), op.Sub(y, x)]),
    constants=((3,), lambda x: [op.Add(x, weights(3)), op.Add(x, weights(3, seed=1))]),
    scales=(q8(3), lambda x: [op.Relu(x), op.Relu(x, type=q8(scale=0.5))]),
    random=(Type("i32", [1]), lambda x: [op.RandomUniform(x), op.RandomUniform(x)]),
)
def test_common_subexpression_NEG(types, graph):
    assert_declines(built(types, graph), CSE)


def test_duplicate_constants_merge():
    module = built((99,), lambda x: op.Mul(op.Add(x, weights(99)), weights(99)))
    assert_rewrites(module, "remove_duplicate_const")
    assert sum(isinstance(node, Const) for node in module.main.nodes) == 1


@table(
    "other",
    shape=lambda: const(0, 1, 99),
    last_element=lambda: Const(np.arange(99) == 98, type=Type("f32")),
    dtype=lambda: op.Cast(const(0, 99, dtype=np.int32), type=Type("f32")),
)
def test_constants_that_only_look_alike_NEG(other):
    module = built((99,), lambda x: op.Mul(op.Add(x, const(0, 99)), other()))
    assert_declines(module, "remove_duplicate_const")


def test_constants_of_other_scales_NEG():
    a, b = (Const([1, 2], type=q8(scale=scale)) for scale in (0.1, 0.2))
    assert_declines(built(q8(2), lambda x: op.Mul(op.Add(x, a), b)), "remove_duplicate_const")


UNSIGNED = Type("u8", None, Quantization(0.25, 131))
EXACT = "remove_exact_requantization"


def quantize(x, type=None):
    return op.Quantize(x, type=type or q8())


def round_trip(x, type=None):
    return op.Dequantize(quantize(x, type))


@table(
    "types, graph, left",
    same=(q8(64), quantize, {}),
    through_floats=(q8(64), lambda x: quantize(op.Dequantize(x)), {}),
    to_unsigned=(q8(64), lambda x: quantize(op.Dequantize(x), UNSIGNED), {"Quantize": 1}),
    there_and_back=(q8(64), lambda x: quantize(quantize(x, UNSIGNED)), {}),
    from_floats=((64,), lambda x: quantize(quantize(x, UNSIGNED)), {"Quantize": 1}),
    to_floats=(q8(64), lambda x: round_trip(x, UNSIGNED), {"Dequantize": 1}),
    moved=(
        q8(8, 8),
        lambda x: quantize(pad(cut(op.Dequantize(x), 1, 2, 7))),
        {"Slice": 1, "Pad": 1},
    ),
)
def test_exact_requantization(types, graph, left):
    module = built(types, lambda x: op.Pack([graph(x)] * 2))
    assert_rewrites(module, EXACT, Pack=1, **left)


@table(
    "types, graph",
    rounding=((3,), round_trip),
    other_scale=(q8(3), lambda x: quantize(op.Dequantize(x), q8(scale=0.3))),
    coarser_between=(q8(3), lambda x: quantize(quantize(x, q8(scale=0.5)))),
    arithmetic=(q8(3), lambda x: quantize(op.Neg(op.Dequantize(x)))),
)
def test_inexact_requantization_NEG(types, graph):
    assert_declines(built(types, graph), EXACT)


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
        lambda x: guarded(cast(op.Abs(x), "i32")),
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


@table(
    "name, types, graph",
    rescales=("remove_redundant_quantize", q8(3), lambda x: quantize(x, FINE)),
    from_integers=("remove_quantdequant", q8(3), lambda x: round_trip(x, FINE)),
    real=("remove_fakequant", (3,), round_trip),
    other_size=("remove_gather_guard", INTS, lambda x: guarded(x, 3)),
    no_product=("remove_qdq_for_mpo", (3,), lambda x: round_trip(round_trip(op.Neg(x), FINE))),
)
def test_lossy_flag_NEG(name, types, graph):
    assert_declines(built(types, graph), name)


def test_default_pipeline_keeps_rounding():
    module = built((1, 3), lambda x: round_trip(round_trip(product(x), FINE)))
    circleopt.optimize(module)
    assert op_counts(module) == {"FullyConnected": 1, "Quantize": 2, "Dequantize": 2}
