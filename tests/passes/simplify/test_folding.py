import tracemalloc

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.module import Signature
from circleopt.nodes import Const, i32
from circleopt.passes.simplify import folding
from circleopt.types import Blob
from tests.passes.simplify.cases import built, const, q8, table
from tests.support import (
    assert_declines,
    assert_rewrites,
    model,
    op_counts,
    shared_models,
    tensor,
    weights,
)


def int8_weights():
    type = Type("i8", None, Quantization([0.1, 0.2], axis=0))
    return Const(np.arange(6).reshape(2, 3), type=type)


def test_batch_norm_arithmetic_folds():
    def graph(x):
        scale = op.Mul(weights(3), op.Rsqrt(op.Add(op.Abs(weights(3, seed=1)), Const(1e-3))))
        return op.Mul(x, op.Reshape(scale, i32([1, 3])))

    assert_rewrites(built((2, 3), graph), "fold_constants", Mul=1)


def test_shared_constant_keeps_its_other_reader():
    w = weights(3)
    module = built((3,), lambda x: [op.Add(x, op.Neg(w)), op.Mul(x, w)])
    assert_rewrites(module, "fold_constants", Add=1, Mul=1)


def test_every_part_of_a_split_folds():
    a, b = op.Split(i32(0), weights(4), num_splits=2).results
    assert_rewrites(built((2,), lambda x: op.Mul(op.Add(x, a), b)), "fold_constants", Add=1, Mul=1)


@table(
    "name, make",
    cast=("fold_cast", lambda: op.Cast(i32([1, 2]), type=Type("f32"))),
    mul=("fold_mul", lambda: op.Mul(weights(2), weights(1))),
    gather=("fold_gather", lambda: op.Gather(weights(4), i32([3, 1]))),
    reshape=("fold_reshape", lambda: op.Reshape(weights(2, 1), i32([2]))),
    squeeze=("fold_squeeze", lambda: op.Squeeze(weights(2, 1))),
    dense=("fold_fully_connected", lambda: op.FullyConnected(weights(1, 3), weights(2, 3))),
    depthwise=(
        "fold_dwconv",
        lambda: op.DepthwiseConv2D(weights(1, 3, 3, 2), weights(1, 2, 2, 2), weights(2)),
    ),
    sparse=(
        "fold_sparse_to_dense",
        lambda: op.SparseToDense(i32([1]), i32([2]), weights(1), Const(3.0)),
    ),
)
def test_flag_folds_its_operator_and_no_other_NEG(name, make):
    assert_rewrites(built((2,), lambda x: op.Add(x, op.Neg(make()))), name, Add=1, Neg=1)
    assert_declines(built((2,), lambda x: op.Add(x, op.Neg(weights(2)))), name)


@table(
    "make",
    growth=lambda: op.Tile(weights(1, 1), i32([4096, 4096])),
    dequantize=lambda: op.Dequantize(int8_weights()),
    half_precision=lambda: op.Cast(const(1, 1 << 16, dtype=np.float16), type=Type("f32")),
    random=lambda: op.RandomUniform(i32([1])),
    empty=lambda: op.Slice(weights(2), i32([0]), i32([0])),
    failing=lambda: op.Gather(weights(2), i32([2])),
)
def test_folding_NEG(make):
    assert_declines(built((1,), lambda x: op.Add(x, make())), "fold_constants")


def test_two_copies_of_shared_weights_NEG():
    w = weights(256, 256)
    module = built((1,), lambda x: [op.Add(x, op.Neg(w)), op.Add(x, op.Abs(w))])
    assert_declines(module, "fold_constants")


def test_growth_is_capped_for_the_whole_graph(monkeypatch):
    monkeypatch.setattr(folding, "GROWTH_PER_GRAPH", 10_000)
    fills = [op.Fill(i32([1000]), Const(float(i))) for i in range(5)]
    module = built((1,), lambda x: [op.Add(x, each) for each in fills])
    circleopt.optimize(module, ["fold_constants"])
    assert op_counts(module) == {"Add": 5, "Fill": 3}


def test_large_results_are_not_held_in_memory():
    w = weights(512, 1024)
    module = built((1, 1024), lambda x: op.FullyConnected(x, op.Mul(op.Neg(w), Const(2.0))))
    twin = module.copy()
    tracemalloc.start()
    circleopt.optimize(twin, ["fold_constants"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.data.size / 4
    assert_rewrites(module, "fold_constants", FullyConnected=1)


def test_recipes_do_not_grow_without_bound():
    w = const(0.5, 512, 512)
    for _ in range(40):
        w = op.Maximum(w, op.Neg(w)) if _ % 2 else op.Add(w, w)
    module = built((1, 512), lambda x: op.FullyConnected(x, w))
    assert_rewrites(module, "fold_constants")


def test_fold_dequantize():
    module = built((2, 3), lambda x: op.Add(x, op.Dequantize(int8_weights())))
    assert_rewrites(module, "fold_dequantize", Add=1)


def test_fold_dequantize_of_an_input_NEG():
    assert_declines(built(q8(3), op.Dequantize), "fold_dequantize")


def test_view_of_dequantized_weights_is_stored_so():
    def graph(x):
        half = Const(np.arange(6, dtype=np.float16))
        return op.Add(x, op.Reshape(op.Dequantize(half), i32([2, 3])))

    assert_rewrites(built((2, 3), graph), "fold_behind_dequantize", Add=1, Dequantize=1)


def test_view_of_weights_with_a_scale_per_row_NEG():
    module = built((6,), lambda x: op.Add(x, op.Reshape(op.Dequantize(int8_weights()), i32([6]))))
    assert_declines(module, "fold_behind_dequantize")


def sparse_blocks(columns=(1, 0)):
    """A 4x4 matrix that stores one 2x2 block in each pair of rows."""
    compressed = {
        "format": 1,
        "array_segments": {"table": "Int32Vector", "values": (0, 1, 2)},
        "array_indices": {"table": "Int32Vector", "values": columns},
    }
    levels = ({"dense_size": 2}, compressed, {"dense_size": 2}, {"dense_size": 2})
    sparsity = {"traversal_order": (0, 1, 2, 3), "block_map": (0, 1), "dim_metadata": levels}
    data = Blob(np.arange(1, 9, dtype=np.float32).tobytes())
    sparse = op.Encoded(data=data, type=Type("f32", (4, 4)), extras={"sparsity": sparsity})
    x = tensor(4, 4)
    return model(x, op.Add(x, op.Densify(sparse)))


def test_fold_densify():
    assert_declines(sparse_blocks(), None)
    assert_rewrites(sparse_blocks(), "fold_densify", Add=1)


def test_fold_densify_with_an_index_out_of_range_NEG():
    assert not folding.fold_densify.run(sparse_blocks(columns=(1, 7)).main)


@pytest.mark.parametrize("path", shared_models("wild/*full_range_sparse.tflite"))
def test_real_sparse_weights(path):
    module = assert_rewrites(circleopt.load(path), ["fold_densify", "fold_dequantize"])
    assert not {"Densify", "Dequantize"} & op_counts(module).keys()


def size(x, axis):
    return op.Gather(op.Shape(x), i32([axis]))


def test_known_sizes_fold_beside_unknown_ones():
    module = built((None, 4), lambda x: op.Mul(op.Add(size(x, 1), op.Rank(x)), size(x, 0)))
    assert_rewrites(module, "fold_shape", Shape=1, Gather=1, Mul=1)


def test_dynamic_shape_is_no_constant_NEG():
    assert_declines(built((None, 4), op.Shape), "fold_shape")


def flattened(x):
    rest = op.Mul(size(x, 1), size(x, 2))
    return op.Reshape(x, op.Concatenation([size(x, 0), rest]))


@table("shape", batch=(None, 3, 4), last=(2, None, None))
def test_computed_target_with_one_dynamic_size(shape):
    assert_rewrites(built(shape, flattened), "fold_reshape_target", Reshape=1)


def test_computed_target_with_two_dynamic_sizes_NEG():
    assert_declines(built((None, None, 4), flattened), "fold_reshape_target")


def test_target_given_by_the_caller_NEG():
    module = built([(2, 3), Type("i32", [2])], lambda x, to: op.Reshape(x, to, type=x.type))
    assert_declines(module, "fold_reshape_target")


def test_zeros_like():
    assert_rewrites(built((2, 3), lambda x: op.Add(x, op.ZerosLike(x))), "fold_zeros_like", Add=1)


def test_zeros_like_of_a_dynamic_shape_NEG():
    assert_declines(built((None, 3), op.ZerosLike), "fold_zeros_like")


def branch(function, name, shape=(2, 3)):
    x = tensor(*shape)
    return model(x, function(x)).main.with_fields(name=name)


def conditional(condition, then=None):
    x = tensor(2, 3)

    def split_and_scale(x):
        return op.Mul(op.Concatenation(op.Split(i32(0), x, num_splits=2).results[::-1]), weights(3))

    choice = op.If(
        condition,
        [x],
        then_subgraph=then or branch(split_and_scale, "then"),
        else_subgraph=branch(lambda x: x, "else"),
    )
    inputs = [x] if isinstance(condition, Const) else [x, condition]
    return model(inputs, op.Neg(choice.results[0]))


@pytest.mark.parametrize(
    "taken, left", [(True, {"Split": 1, "Concatenation": 1, "Mul": 1}), (False, {})]
)
def test_if_on_a_constant(taken, left):
    passes = ["fold_if", "remove_unused_subgraphs"]
    module = assert_rewrites(conditional(Const([taken])), passes, Neg=1, **left)
    assert len(module.graphs) == 1


def test_if_on_an_input_NEG():
    module = conditional(tensor(1, dtype="bool", name="c"))
    assert_declines(module, ["fold_if", "remove_unused_subgraphs"])


def test_branch_with_effects_NEG():
    noisy = branch(lambda x: op.Add(x, op.RandomUniform(i32([3]))), "then")
    assert_declines(conditional(Const([True]), noisy), "fold_if")


def test_branch_declared_for_another_shape_NEG():
    assert_declines(conditional(Const([True]), branch(op.Abs, "then", (1, 3))), "fold_if")


def test_subgraph_that_a_signature_names_NEG():
    other = branch(op.Abs, "other")
    signature = Signature("f", other, {"x": other.inputs[0]}, {"y": other.outputs[0]})
    module = Module([branch(op.Neg, "main"), other], signatures=[signature])
    assert_declines(module, "remove_unused_subgraphs")


def test_subgraph_that_a_custom_operator_may_call_NEG():
    x = tensor(2)
    y = op.Out(op.Custom([x], custom_code="Call"), 0, type=x.type)
    assert_declines(Module([Graph([x], [y]), branch(op.Abs, "other")]), "remove_unused_subgraphs")
