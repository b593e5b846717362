import numpy as np

from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, i32
from tests.passes.simplify.cases import built, cut, q8, table
from tests.support import assert_declines, assert_rewrites, weights

RELU = {"fused_activation_function": Act.RELU}


def every(x, start, stop, step, **masks):
    return op.StridedSlice(x, i32([start]), i32([stop]), i32([step]), **masks)


def join(*xs, axis=0):
    return op.Concatenation(xs, axis=axis)


def split(x, count, axis=0):
    return op.Split(i32(axis), x, num_splits=count).results


def split_v(x, *sizes):
    return op.SplitV(x, i32(sizes), i32(0), num_splits=len(sizes)).results


def roll(x, axis, size):
    return join(cut(x, axis, 1, size), cut(x, axis, 0, 1), axis=axis)


def padded(x):
    return op.Pad(x, i32([[2, 2], [0, 0]]))


def view(x, *shape):
    return op.Reshape(x, i32(shape))


def mirror(x, rows, mode=op.MirrorPadMode.REFLECT):
    return op.MirrorPad(x, i32(rows), mode=mode)


def partition(x):
    windows = op.Transpose(view(roll(roll(x, 1, 4), 2, 4), 2, 2, 2, 2, 8), i32([0, 2, 1, 3, 4]))
    return view(windows, 4, 4, 8)


@table(
    "name, types, graph, left",
    strided=("merge_slices", (8,), lambda x: cut(every(x, 0, 8, 2), 0, 1, 3), {"StridedSlice": 1}),
    reversed=(
        "merge_slices",
        (8,),
        lambda x: every(every(x, 6, 0, -2, end_mask=1), 1, 4, 1),
        {"StridedSlice": 1},
    ),
    dynamic=("merge_slices", (None, 8), lambda x: cut(cut(x, 1, 2, 7), 1, 1, 3), {"Slice": 1}),
    inside_a_part=(
        "merge_slices",
        [q8(2, 3), q8(4, 3)],
        lambda x, y: cut(join(x, y), 0, 3, 5),
        {"Slice": 1},
    ),
    whole_parts=(
        "merge_slices",
        [(1,), (2,), (3,)],
        lambda *xs: cut(join(*xs), 0, 1, 6),
        {"Concatenation": 1},
    ),
    split_again=(
        "merge_slices",
        [(2,), (2,)],
        lambda x, y: op.Sub(*split(join(x, y), 2)),
        {"Sub": 1},
    ),
    unpacked=(
        "merge_slices",
        [(2,), (2,)],
        lambda *xs: op.Sub(*op.Unpack(op.Pack(xs, axis=1), num=2, axis=1).results),
        {"Sub": 1},
    ),
    cropped=("merge_slices", (3, 2), lambda x: cut(padded(x), 0, 3, 5), {"Slice": 1}),
    less_padding=("merge_slices", (3, 2), lambda x: cut(padded(x), 0, 1, 5), {"Pad": 1}),
    nested=(
        "merge_concatenations",
        [(2, 1), (2, 3)],
        lambda x, y: join(y, join(x, y, axis=-1), axis=1),
        {"Concatenation": 1},
    ),
    rejoined=(
        "merge_concatenations",
        q8(6, 2),
        lambda x: op.Relu(join(*split_v(x, 1, 2, 3))),
        {"Relu": 1},
    ),
    neighbours=(
        "merge_concatenations",
        (6,),
        lambda x: join(cut(x, 0, 3, 4), cut(x, 0, 4, 6), cut(x, 0, 0, 3)),
        {"Slice": 2, "Concatenation": 1},
    ),
    empty=(
        "merge_concatenations",
        [(0, 2), (3, 2)],
        lambda x, y: join(x, y, y),
        {"Concatenation": 1},
    ),
    repacked=(
        "remove_unpack_and_pack",
        (2, 2),
        lambda x: op.Neg(op.Pack(op.Unpack(x, num=2, axis=1).results, axis=-1)),
        {"Neg": 1},
    ),
    plain_slice=("prefer_slice", (6, 2), lambda x: every(x, -4, 99, 1), {"Slice": 1}),
    gathered=(
        "prefer_slice",
        (None, 6),
        lambda x: op.Gather(x, i32([2, 3, 4]), axis=1),
        {"Slice": 1},
    ),
    one_part=("prefer_slice", (6, 2), lambda x: split(x, 3)[1], {"Slice": 1}),
    siblings=(
        "merge_sibling_slices",
        q8(2, 6),
        lambda x: [cut(x, 1, 3, 6), cut(x, 1, 0, 3)],
        {"Split": 1},
    ),
    even=("substitute_splitv_to_split", (6,), lambda x: split_v(x, 3, -1), {"Split": 1}),
    nd_view=(
        "simplify_gather_nd",
        (1, 3),
        lambda x: op.GatherNd(x, i32([[0, 0], [0, 1], [0, 2]])),
        {"Reshape": 1},
    ),
    nd_slice=(
        "simplify_gather_nd",
        (3, 4, 2),
        lambda x: op.GatherNd(x, i32([[[1, 2], [1, 3]], [[2, 2], [2, 3]]])),
        {"Slice": 1},
    ),
    nd_gather=(
        "simplify_gather_nd",
        (4, 2),
        lambda x: op.GatherNd(x, i32([[3], [0], [3]])),
        {"Gather": 1},
    ),
    rolled=("merge_into_gather", (2, 4, 8), lambda x: roll(x, 1, 4), {"Gather": 1}),
    windows=("merge_into_gather", (1, 4, 4, 8), partition, {"Reshape": 2, "Gather": 1}),
    repeated=(
        "merge_into_gather",
        (2, 3, 8),
        lambda x: view(op.BroadcastTo(view(x, 2, 1, 3, 8), i32([2, 2, 3, 8])), 4, 3, 8),
        {"Gather": 1},
    ),
    reflected=(
        "replace_mirror_pad",
        (None, 4, 5, 2),
        lambda x: mirror(x, [(0, 0), (3, 1), (0, 2), (0, 0)]),
        {"Gather": 2},
    ),
    symmetric=(
        "replace_mirror_pad",
        (4, 2),
        lambda x: mirror(x, [(4, 1), (0, 0)], op.MirrorPadMode.SYMMETRIC),
        {"Gather": 1},
    ),
)
def test_slicing(name, types, graph, left):
    assert_rewrites(built(types, graph), name, **left)


@table(
    "name, types, graph",
    across_parts=("merge_slices", [(2,), (4,)], lambda x, y: cut(join(x, y), 0, 1, 3)),
    unknown_border=("merge_slices", [(None,), (4,)], lambda x, y: cut(join(x, y), 0, 0, 2)),
    half_padding=("merge_slices", (3, 2), lambda x: cut(padded(x), 0, 0, 3)),
    clamped_parts=(
        "merge_slices",
        [(2,), (2,)],
        lambda x, y: cut(op.Concatenation([x, y], **RELU), 0, 0, 2),
    ),
    other_axis=("merge_concatenations", (2, 2), lambda x: join(join(x, x), join(x, x), axis=1)),
    swapped=("merge_concatenations", (4,), lambda x: join(*split(x, 2)[::-1])),
    split_across=("merge_concatenations", (2, 2), lambda x: join(*split(x, 2, axis=1))),
    too_many=("merge_concatenations", (2,), lambda x: join(join(x, x, x), join(x, x, x))),
    rescaled=(
        "merge_concatenations",
        Type("u8", [2], Quantization(0.5)),
        lambda x: join(op.Concatenation([x, x], type=Type("u8", None, Quantization(2.0))), x),
    ),
    transposed=(
        "remove_unpack_and_pack",
        (2, 2),
        lambda x: op.Pack(op.Unpack(x, num=2, axis=1).results),
    ),
    strides=("prefer_slice", (6,), lambda x: every(x, 0, 6, 2)),
    both_parts=("prefer_slice", (6,), lambda x: split(x, 2)),
    out_of_range=("prefer_slice", (3,), lambda x: op.Gather(x, i32([2, 3]))),
    overlapping=("merge_sibling_slices", (6,), lambda x: [cut(x, 0, 0, 3), cut(x, 0, 2, 5)]),
    uneven=("substitute_splitv_to_split", (6,), lambda x: split_v(x, 2, 4)),
    diagonal=("simplify_gather_nd", (2, 2), lambda x: op.GatherNd(x, i32([[0, 0], [1, 1]]))),
    short_rows=("merge_into_gather", (8, 4), lambda x: roll(x, 1, 4)),
    quantized=("merge_into_gather", q8(4, 8), lambda x: roll(x, 0, 4)),
    two_sources=(
        "merge_into_gather",
        [(4, 8), (4, 8)],
        lambda x, y: join(cut(x, 0, 0, 1), cut(y, 0, 1, 2)),
    ),
    part_read_twice=(
        "merge_into_gather",
        (4, 8),
        lambda x: [a := cut(x, 0, 1, 4), join(a, cut(x, 0, 0, 1))],
    ),
    dynamic_mirror=("replace_mirror_pad", (None, 2), lambda x: mirror(x, [(1, 1), (0, 0)])),
)
def test_slicing_NEG(name, types, graph):
    assert_declines(built(types, graph), name)


def layer_norm(x):
    centred = op.Sub(x, op.Mean(x, i32([-1]), keep_dims=True))
    variance = op.Mean(op.Mul(centred, centred), i32([-1]), keep_dims=True)
    return op.Mul(centred, op.Rsqrt(op.Add(variance, Const(1e-3))))


NORM = {"Mean": 2, "Sub": 1, "Mul": 2, "Add": 1, "Rsqrt": 1}


def dense(x, keep=False):
    return op.FullyConnected(x, weights(5, 4), weights(5), keep_num_dims=keep)


def flat(function, *shape):
    """`function` on [6, 4], between Reshapes from [2, 3, 4] and to `shape`."""
    return lambda x: view(function(view(x, 6, 4)), *shape)


def half_precision(*shape):
    return op.Dequantize(Const(weights(*shape).array.astype(np.float16)))


@table(
    "types, graph, left",
    unary=(q8(2, 3, 4), flat(op.Relu, 2, 3, 4), {"Relu": 1}),
    constant=((2, 3, 4), flat(lambda x: op.Sub(weights(6, 1), x), 2, 3, 4), {"Sub": 1}),
    dequantized=(
        (2, 3, 4),
        flat(lambda x: op.Mul(x, half_precision(6, 4)), 2, 3, 4),
        {"Mul": 1, "Dequantize": 1},
    ),
    norm=((2, 3, 4), flat(layer_norm, 2, 3, 4), NORM),
    softmax=((2, 3, 4), flat(op.Softmax, 2, 3, 4), {"Softmax": 1}),
    dense=((2, 3, 4), flat(lambda x: op.Tanh(dense(x)), 2, 3, 5), {"FullyConnected": 1, "Tanh": 1}),
    pad=((2, 3, 4), flat(lambda x: op.Pad(x, i32([[0, 0], [1, 2]])), 2, 3, 7), {"Pad": 1}),
    slice=((2, 3, 4), flat(lambda x: cut(x, 1, 1, 3), 2, 3, 2), {"Slice": 1}),
    joined=(
        (2, 3, 4),
        flat(lambda x: join(x, op.Neg(x), axis=1), 2, 3, 8),
        {"Neg": 1, "Concatenation": 1},
    ),
    merged_axes=((2, 3, 4), flat(lambda x: op.Sum(x, i32([0])), 4), {"Sum": 1}),
    kept_axes=((2, 3, 4), lambda x: view(op.Mean(x, i32([1])), 2, 1, 4), {"Mean": 1}),
    dynamic=((None, 3, 4), lambda x: view(op.Tanh(view(x, -1, 4)), -1, 3, 4), {"Tanh": 1}),
    batches=(
        [(2, 3, 4, 5), (2, 3, 5, 4)],
        lambda x, y: view(op.BatchMatMul(view(x, 6, 4, 5), view(y, 6, 5, 4)), 2, 3, 4, 4),
        {"BatchMatMul": 1},
    ),
    read_on_the_way=(
        (2, 3, 4),
        lambda x: [t := op.Tanh(view(x, 6, 4)), view(op.Neg(t), 2, 3, 4)],
        {"Tanh": 1, "Neg": 1, "Reshape": 1},
    ),
)
def test_reshape_pairs(types, graph, left):
    assert_rewrites(built(types, graph), "remove_reshape_pairs", **left)


@table(
    "types, graph",
    lone=((2, 3, 4), lambda x: op.Tanh(view(x, 6, 4))),
    other_rows=((4, 6), flat(op.Softmax, 4, 6)),
    other_channels=((4, 6), flat(lambda x: op.Add(x, weights(4)), 4, 6)),
    padded_inside=((2, 3, 4), flat(lambda x: op.Pad(x, i32([[1, 1], [0, 0]])), 2, 4, 4)),
    reduced_inside=((24,), flat(lambda x: op.Sum(x, i32([1])), 2, 3)),
    image_mean=(q8(1, 2, 3, 4), lambda x: view(op.Mean(x, i32([1, 2])), 1, 1, 1, 4)),
    other_matrices=(
        (3, 2, 4),
        lambda x: view(op.BatchMatMul(view(x, 2, 3, 4), weights(2, 4, 4)), 3, 2, 4),
    ),
    rank_five=((1, 2, 1, 3, 4), flat(lambda x: op.Mul(x, weights(4)), 1, 2, 1, 3, 4)),
)
def test_reshape_pairs_NEG(types, graph):
    assert_declines(built(types, graph), "remove_reshape_pairs")


def test_forward_reshape_to_unaryop():
    def graph(x):
        return op.Mean(op.Div(Const(2.0), op.Logistic(view(x, 6, 4))), i32([1]), keep_dims=True)

    module = assert_rewrites(built((2, 3, 4), graph), "forward_reshape_to_unaryop")
    kinds = [type(node) for node in module.main.operators()]
    assert kinds == [op.Logistic, op.Div, op.Mean, op.Reshape]


def test_forward_reshape_past_a_vector_NEG():
    module = built((2, 3, 4), lambda x: op.Mul(view(x, 6, 4), weights(4)))
    assert_declines(module, "forward_reshape_to_unaryop")


def largest_result(module, cls):
    return max(n.type.element_count for n in module.main.operators() if isinstance(n, cls))


def test_class_token_is_taken_before_the_last_block():
    def graph(x):
        scores = op.Softmax(op.BatchMatMul(x, x, adj_y=True))
        mixed = op.Transpose(op.BatchMatMul(x, scores, adj_x=True, adj_y=True), i32([0, 2, 1]))
        stream = op.Add(op.Add(x, mixed), weights(8, 4))
        return op.Gather(dense(view(layer_norm(stream), 2, 8, 1, 4), keep=True), i32(5), axis=1)

    module = assert_rewrites(built((2, 8, 4), graph), ["hoist_slice", "merge_slices", CSE])
    assert largest_result(module, op.FullyConnected) == 2 * 5
    assert largest_result(module, op.BatchMatMul) == 2 * 8


CSE = "common_subexpression_elimination"


def conv(x, outputs=3, height=1, width=1, **options):
    filter = weights(outputs, height, width, x.type.shape[3])
    return op.Conv2D(x, filter, weights(outputs), **options)


def pool(x, **options):
    return op.AveragePool2D(x, filter_height=3, filter_width=2, stride_h=2, stride_w=2, **options)


def enlarged(x, cls=op.ResizeBilinear):
    return cls(x, i32([6, 8]), half_pixel_centers=True, type=x.type.with_shape((1, 6, 8, 4)))


@table(
    "name, graph, order",
    pool=("hoist_average", lambda x: pool(conv(x), **RELU), [op.AveragePool2D, op.Conv2D]),
    mean=(
        "hoist_average",
        lambda x: op.Mean(conv(x), i32([1, 2])),
        [op.Mean, op.Conv2D, op.Reshape],
    ),
    rows=(
        "hoist_average",
        lambda x: op.Mean(dense(x, keep=True), i32([1])),
        [op.Mean, op.FullyConnected],
    ),
    bilinear=("sink_resize", lambda x: conv(enlarged(x)), [op.Conv2D, op.ResizeBilinear]),
    nearest=(
        "sink_resize",
        lambda x: op.Tanh(enlarged(x, op.ResizeNearestNeighbor)),
        [op.Tanh, op.ResizeNearestNeighbor],
    ),
)
def test_work_is_done_on_the_small_tensor(name, graph, order):
    module = assert_rewrites(built((1, 3, 5, 4), graph), name)
    assert [type(node) for node in module.main.operators()] == order


def depthwise(x, height, width, **options):
    channels = x.type.shape[3]
    return op.DepthwiseConv2D(x, weights(1, height, width, channels), weights(channels), **options)


@table(
    "name, types, graph",
    most_is_kept=("hoist_slice", (4, 4), lambda x: cut(op.Tanh(x), 0, 0, 3)),
    along_the_row=("hoist_slice", (4, 4), lambda x: cut(op.Softmax(x), 1, 0, 1)),
    read_whole_too=("hoist_slice", (4, 4), lambda x: [t := op.Tanh(x), cut(t, 0, 0, 1)]),
    regrouped=("hoist_slice", (4, 6), lambda x: cut(view(x, 6, 4), 0, 0, 1)),
    small_weights=("hoist_slice", (4, 4), lambda x: cut(op.Add(x, half_precision(4, 4)), 0, 0, 1)),
    clamped=("hoist_average", (1, 4, 4, 2), lambda x: pool(conv(x, **RELU))),
    wide_filter=("hoist_average", (1, 4, 4, 2), lambda x: pool(conv(x, width=3))),
    over_channels=("hoist_average", (1, 4, 4, 2), lambda x: op.Mean(conv(x), i32([1, 3]))),
    not_linear=("sink_resize", (1, 3, 5, 4), lambda x: conv(enlarged(x), **RELU)),
    shrinks=("sink_resize", (1, 9, 9, 4), lambda x: conv(enlarged(x))),
    all_taps_meet=("trim_filter", (1, 4, 4, 2), lambda x: depthwise(x, 7, 7)),
    off_centre=("trim_filter", (1, 2, 2, 2), lambda x: depthwise(x, 7, 7, stride_h=2, stride_w=2)),
)
def test_less_work_NEG(name, types, graph):
    assert_declines(built(types, graph), name)


def test_trim_filter():
    module = built((2, 2, 5, 3), lambda x: conv(x, 2, 7, 5, dilation_w_factor=3))
    assert assert_rewrites(module, "trim_filter").main.outputs[0].x.filter.shape == (2, 3, 3, 3)
