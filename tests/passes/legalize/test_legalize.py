import numpy as np
import pytest

import circleopt
from circleopt import DType, Graph, Quantization, Target, Type
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.targets.constraints import option, tensors
from circleopt.targets.target import rejections
from tests.support import assert_same_values, model, op_counts, run, tensor, to_bytes, weights
from tests.targets.support import assert_legalizes, assert_settled, assert_stays_rejected, without

EQUIVALENTS = {
    "Gelu": lambda x: op.Gelu(x),
    "Gelu with tanh": lambda x: op.Gelu(x, approximate=True),
    "HardSwish": op.HardSwish,
    "Softmax": lambda x: op.Softmax(x, beta=0.7),
    "LogSoftmax": op.LogSoftmax,
    "Relu0To1": op.Relu0To1,
    "ReluN1To1": op.ReluN1To1,
    "Relu6": op.Relu6,
    "PRelu": lambda x: op.PRelu(x, weights(4)),
    "LeakyRelu": lambda x: op.LeakyRelu(x, alpha=2.0),
    "Square": op.Square,
    "SquaredDifference": lambda x: op.SquaredDifference(x, weights(3, 1)),
    "Pow": lambda x: op.Pow(x, Const(3.0)),
    "Ceil": op.Ceil,
    "AddN": lambda x: op.AddN([x, op.Tanh(x), op.Abs(x)]),
    "L2Normalization": op.L2Normalization,
    "Select": lambda x: op.Select(Const(np.array([True, False])), x, op.Neg(x)),
    "ExpandDims": lambda x: op.ExpandDims(x, i32(1)),
    "BroadcastTo": lambda x: op.BroadcastTo(x, i32([5, 2, 3, 4])),
    "Tile": lambda x: op.Tile(x, i32([1, 19, 2])),
    "Pack": lambda x: op.Pack([x, op.Neg(x)], axis=-2),
    "Unpack": lambda x: op.Unpack(x, axis=1, num=3),
    "SplitV": lambda x: op.SplitV(x, i32([1, -1]), i32(-1), num_splits=2),
    "Slice": lambda x: op.Slice(x, i32([0, 1, 0]), i32([2, 1, 3])),
    "ReverseV2": lambda x: op.ReverseV2(x, i32([1, 2])),
    "GatherNd": lambda x: op.GatherNd(x, i32([[[1, 2], [0, 1]], [[1, 0], [1, 2]]])),
    "RmsNorm": lambda x: op.RmsNorm(x, weights(4), epsilon=1e-5),
}


@pytest.mark.parametrize("passes", [(), None], ids=["alone", "with the default passes"])
@pytest.mark.parametrize("name", EQUIVALENTS)
def test_missing_operator_is_replaced_and_not_brought_back(name, passes):
    x = tensor(2, 3, 4)
    y = EQUIVALENTS[name](x)
    assert_legalizes(model(x, y.results), without(type(y)), passes=passes)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_accurate_at_every_magnitude(approximate):
    values = np.concatenate([np.linspace(-9, 9, 4001), [-1e30, -300, 300, 1e30], [1e-20, -1e-20]])
    x, feed = tensor(values.size), [values.astype(np.float32)]
    module = model(x, op.Gelu(x, approximate=approximate))
    [expected] = run(module, feed)
    assert_legalizes(module, "tflite-micro", feed)
    np.testing.assert_allclose(run(module, feed)[0], expected, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("scale", [0.013, 0.031, 0.2])
def test_int8_gelu_becomes_a_table_with_the_same_values(approximate, scale):
    x = tensor(256, dtype="i8", scale=scale, zero_point=7)
    y = op.Gelu(x, approximate=approximate, type=Type("i8", None, Quantization(scale / 1.9, -117)))
    every = [np.arange(-128, 128, dtype=np.int8)]
    assert_legalizes(model(x, y), "tflite-micro", every, Cast=1, Add=1, Gather=1)


@pytest.mark.parametrize("cls", [op.HardSwish, op.Softmax, op.LeakyRelu])
def test_quantized_operator_would_round_differently_NEG(cls):
    x = tensor(2, 4, dtype="i8", scale=0.1)
    assert_stays_rejected(model(x, cls(x)), without(cls))


def test_equivalent_that_is_rejected_too_NEG():
    x = tensor(2, 4)
    assert_stays_rejected(model(x, op.Gelu(x)), without(op.Gelu, op.Logistic))


def test_float_model_is_not_decomposed_for_an_integer_device_NEG():
    x = tensor(1, 4)
    assert_stays_rejected(model(x, op.HardSwish(op.Gelu(x))), "ethos-n")


@pytest.mark.parametrize(
    ("target", "build"),
    [
        ("litert-gpu", lambda x: op.FullyConnected(x, weights(5, 12))),
        (
            "litert-gpu",
            lambda x: op.StridedSlice(x, *map(i32, ([0, 2, 3], [2, 0, 0], [1, -1, -2]))),
        ),
        ("litert-gpu", lambda x: op.Add(op.Sub(x, x), op.Maximum(x, x))),
        ("litert-gpu", lambda x: op.BatchMatMul(x, weights(1, 5, 4), adj_y=True)),
        ("tflite-micro", lambda x: op.Transpose(x, i32([-1, 0, -2]))),
        (
            "tflite-micro",
            lambda x: op.DepthwiseConv2D(op.ExpandDims(x, i32(0)), weights(1, 1, 1, 8), weights(8)),
        ),
    ],
    ids=["flattening", "backwards", "one operand twice", "adjoint", "perm", "multiplier"],
)
@pytest.mark.parametrize("passes", [(), None], ids=["alone", "with the default passes"])
def test_what_only_litert_s_kernels_forgive(target, build, passes):
    x = tensor(2, 3, 4)
    assert_legalizes(model(x, build(x)), target, passes=passes)


def test_equivalent_must_not_read_what_it_replaces_NEG():
    xs = [tensor(None, dtype="i8", scale=0.5, name=name) for name in "xy"]
    assert circleopt.optimize(model(xs, op.Minimum(*xs)), target="ethos-n").passes == {}


def test_reshape_that_cannot_read_past_another_NEG():
    x = tensor(2, 3, dtype="i8", scale=0.5)
    other = op.Reshape(x, i32([6]), type=Type("i8", None, Quantization(0.25)))
    assert_stays_rejected(model(x, op.Reshape(other, i32([1, 1, 1, 3, 2]))), "litert-gpu")


def test_copy_that_an_output_needs_is_judged_too_NEG():
    x = tensor(2, dtype="i64")
    module = model(x, op.Output(op.Transpose(x, i32([0])), name="y"))
    summary = circleopt.optimize(module, target="litert-gpu")
    assert [problem.op for problem in summary.target.rejections] == ["RESHAPE"]


def with_half_precision_weights():
    x, halves = tensor(2, 4), Const(weights(3, 4).array.astype(np.float16))
    return model(x, op.FullyConnected(x, op.Dequantize(halves)))


def test_weights_that_the_target_cannot_unpack_are_stored_in_full():
    assert_legalizes(with_half_precision_weights(), "tflite-micro", FullyConnected=1)


def test_weights_of_a_rejected_operator_stay_small_NEG():
    assert_stays_rejected(with_half_precision_weights(), "ethos-u55")


def test_broadcast_of_a_constant_is_stored_up_to_a_limit_NEG():
    def joined(rows):
        x = tensor(rows, 1)
        return model(x, op.Concatenation([x, op.BroadcastTo(weights(64), i32([rows, 64]))], axis=1))

    assert_legalizes(joined(1 << 10), "litert-gpu", passes=None, Concatenation=1)
    assert circleopt.optimize(joined(1 << 17), target="litert-gpu").target.rejections


def test_equivalent_of_an_equivalent():
    x = tensor(2, 1, 4)
    module = model(x, op.BroadcastTo(x, i32([2, 3, 4])))
    assert_legalizes(module, without(op.BroadcastTo, op.Tile), Concatenation=1)


def test_broadcast_of_rank_5_on_the_gpu():
    x = tensor(1, 2, 5, 4)
    repeated = op.BroadcastTo(op.Reshape(x, i32([1, 2, 1, 5, 4])), i32([1, 2, 3, 5, 4]))
    module = model(x, op.Reshape(repeated, i32([1, 6, 5, 4])))
    assert_legalizes(module, "litert-gpu", passes=None)


def test_broadcast_to_a_shape_given_at_run_time_NEG():
    x, shape = tensor(1, 4), tensor(2, dtype="i32", name="shape")
    assert_stays_rejected(model([x, shape], op.BroadcastTo(x, shape)), "litert-gpu")


@pytest.mark.parametrize("target", ["litert-gpu", without(op.GatherNd)], ids=["gpu", "integers"])
def test_gather_nd_with_indices_given_at_run_time(target):
    x, indices = tensor(3, 5, 2), tensor(3, 2, dtype="i32", name="indices")
    feed = [weights(3, 5, 2).array, np.array([[2, 4], [0, 3], [1, 0]], np.int32)]
    assert_legalizes(model([x, indices], op.GatherNd(x, indices)), target, feed)


def test_adjoint_flags_become_transposes():
    x = tensor(2, 3, 4)
    module = model(x, op.BatchMatMul(x, op.Tanh(x), adj_y=True))
    plain = Target("plain", {op.Node: [], op.BatchMatMul: [option("adj_y", False)]})
    assert_legalizes(module, plain, passes=None, BatchMatMul=1, Tanh=1, Transpose=1)


def test_softmax_keeps_its_kernel_where_only_beta_is_rejected():
    x = tensor(2, 4)
    assert_legalizes(model(x, op.Softmax(x, beta=2.0)), "litert-gpu", passes=None, Mul=1, Softmax=1)


def test_activation_leaves_a_transposed_convolution_for_a_lower_version():
    x = tensor(1, 3, 3, 2)
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": Act.RELU}
    y = op.TransposeConv(i32([1, 6, 6, 4]), weights(4, 2, 2, 2), x, weights(4), **options)
    assert_legalizes(model(x, y), "litert-gpu", passes=None, TransposeConv=1, Relu=1)


def test_long_concatenation_is_nested():
    x = tensor(2, 3)
    y = op.Concatenation([op.Mul(x, Const(i + 2.0)) for i in range(17)], axis=1)
    assert_legalizes(model(x, y), "tflite-micro", Mul=17, Concatenation=3)


def test_slices_that_share_out_a_tensor_become_one_split():
    x = tensor(1, 2, 2, 48, dtype="i8", scale=0.5)
    parts = [op.Slice(x, i32([0, 0, 0, a]), i32([1, 2, 2, n])) for a, n in ((0, 16), (16, 32))]
    assert_legalizes(model(x, parts), "ethos-n", passes=None, SplitV=1)


def test_composite_is_inlined_and_its_function_dropped():
    inner, x = tensor(2, 3, name="inner"), tensor(2, 3)
    outside = Const(weights(3).array, extras={"offset": True})
    function = Graph([inner], [op.Gelu(op.Add(inner, outside))], name="function")
    call = op.StablehloComposite(
        [x], composite_name="my.op", decomposition_subgraph=function, composite_attributes=b"\0\0\1"
    )
    module = assert_legalizes(model(x, call.results, "tflite"), "tflite-micro")
    assert len(module.graphs) == 1


def test_versions_become_the_lowest_that_are_right():
    x = tensor(1, 2, 3, 4, dtype="i8", scale=0.5)
    y = op.Relu6(op.Transpose(x, i32([0, 2, 1, 3]), extras={"version": 1}), extras={"version": 3})
    module = circleopt.load(to_bytes(model(x, y, "tflite")))
    [problem] = rejections(module, "litert-gpu")
    assert problem.reasons == ("its operator version is 3; the limit is 2",)
    assert_legalizes(module, "litert-gpu")
    saved = circleopt.load(to_bytes(module))
    assert [node.extras["version"] for node in saved.main.operators()] == [2, 2]


def test_version_of_a_custom_operator_NEG():
    x = tensor(2)
    custom = op.Custom([x], custom_code="Mine", extras={"version": 7})
    assert_stays_rejected(model(x, op.Out(custom, 0, type=x.type)), "tflite-micro")


def test_constants_come_inside_the_flatbuffer():
    x = tensor(2, 3)
    y = op.Add(x, Const(weights(3).array, extras={"offset": True}))
    assert_legalizes(circleopt.load(to_bytes(model(x, y, "tflite"))), "tflite-micro", Add=1)


# int64


def has_int64(n):
    return "it has int64" if any(x.type.dtype is DType.INT64 for x in tensors(n)) else None


NO_INT64 = Target("no-int64", {op.Node: [has_int64]})


def i64(values):
    return Const(np.array(values, np.int64))


def best_index(x):
    return op.ArgMax(x, i32(1), output_type=DType.INT64)


def test_constant_indices_are_narrowed():
    x = tensor(5, 3)
    assert_legalizes(model(x, op.Gather(x, i64([4, 0, 2]))), "tflite-micro", Gather=1)


def test_arithmetic_on_a_known_range_is_narrowed():
    x = tensor(4, 5)
    index = op.FloorMod(op.Add(op.Mul(best_index(x), i64(7)), i64([0, 1, 2, 3])), i64(4))
    outputs = [op.Gather(x, index), op.Cast(index, type=Type("f32")), op.Less(index, i64(2))]
    assert_legalizes(model(x, outputs), NO_INT64)


def test_int64_output_is_widened_once_at_the_end():
    x = tensor(4, 5)
    module = model(x, op.Sub(op.Mul(best_index(x), i64(3)), i64(20)))
    feed = [weights(4, 5).array]
    [expected] = run(module, feed)
    left = circleopt.optimize(module, target=NO_INT64).target.rejections
    assert [problem.op for problem in left] == ["CAST"]
    [actual] = run(module, feed)
    assert (actual.dtype, actual.tolist()) == (np.int64, expected.tolist())
    assert_settled(module, target=NO_INT64)


def test_range_that_may_pass_int32_NEG():
    x = tensor(4, 5)
    y = op.Cast(op.Mul(best_index(x), i64(1 << 30)), type=Type("f32"))
    assert_stays_rejected(model(x, y), NO_INT64)


def test_input_of_unknown_range_NEG():
    x = tensor(2, dtype="i64")
    assert_stays_rejected(model(x, op.Less(x, i64(7))), NO_INT64)


def test_token_ids_are_cast_on_the_host_and_looked_up_on_the_device():
    ids = tensor(1, 4, dtype="i64")
    module = model(ids, [op.Gather(weights(9, depth), ids) for depth in (3, 5)])
    feed = [np.array([[8, 0, 3, 3]])]
    expected = run(module, feed)
    left = circleopt.optimize(module, target="litert-gpu").target.rejections
    assert [problem.op for problem in left] == ["CAST"]
    assert_same_values(run(module, feed), expected)


def test_int64_that_the_target_takes_NEG():
    x = tensor(5, 3)
    module = model(x, op.Gather(x, i64([4, 0, 2])))
    assert not circleopt.optimize(module, [], target=without(op.Gelu)).changed


# The restriction on other passes


def convolution(x, **options):
    return op.Conv2D(x, weights(4, 3, 3, 2), weights(4), padding=Padding.VALID, **options)


def test_no_pass_makes_what_the_target_rejects():
    def fused(n):
        return "it has an activation" if n.fused_activation_function is not Act.NONE else None

    def build():
        x = tensor(1, 5, 5, 2)
        return model(x, op.Relu(convolution(x)))

    free, bound = build(), build()
    circleopt.optimize(free)
    circleopt.optimize(bound, target=Target("plain", {op.Conv2D: [fused], op.Relu: []}))
    assert (op_counts(free), op_counts(bound)) == ({"Conv2D": 1}, {"Conv2D": 1, "Relu": 1})


def test_rejected_operator_is_still_optimized():
    x = tensor(1, 5, 5, 2)
    module = model(x, op.Relu(op.Mul(convolution(x), weights(4))))
    circleopt.optimize(module, target=without(op.Conv2D))
    assert op_counts(module) == {"Conv2D": 1}


def test_rejected_operator_gains_no_further_fault_NEG():
    x = tensor(1, 5, 5, 2)
    padded = op.Pad(x, i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    module = model(x, convolution(padded))
    faults = [lambda n: "too slow", lambda n: "padded" if n.padding is Padding.SAME else None]
    circleopt.optimize(module, target=Target("valid", {op.Conv2D: faults, op.Pad: []}))
    assert op_counts(module) == {"Pad": 1, "Conv2D": 1}
