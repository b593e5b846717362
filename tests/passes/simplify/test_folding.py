import tracemalloc

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Type
from circleopt import nodes as op
from circleopt.module import Signature
from circleopt.nodes import Const, i32
from circleopt.passes.simplify import folding
from circleopt.types import Blob
from tests.passes.simplify.graphs import built, const
from tests.support import (
    assert_declines,
    assert_rewrites,
    model,
    op_counts,
    shared_models,
    tensor,
    weights,
)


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
