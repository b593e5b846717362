from random import Random

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Type
from circleopt import nodes as op
from circleopt.nodes import Const, i32
from circleopt.targets.target import rejections
from tests.support import model, random_inputs, run, shared_models, tensor, to_bytes, weights
from tests.targets.support import assert_settled, without

pytestmark = pytest.mark.filterwarnings("ignore:min_runtime_version rises")

NO_SIN = without(op.Sin)


def assert_partitions(module, target, feeds=None, xnnpack=False):
    """Outputs are identical, and the result survives a file and a second run."""
    feeds = feeds or [random_inputs(module)]
    circleopt.optimize(module, [], target=target)
    expected = [run(module, feed, xnnpack) for feed in feeds]
    ports = [(node.name, node.type) for node in module.main.inputs + module.main.outputs]
    fit = circleopt.optimize(module, [], target=target, partition=True).target
    assert [(node.name, node.type) for node in module.main.inputs + module.main.outputs] == ports
    for feed, values in zip(feeds, expected, strict=True):
        for got, want in zip(run(module, feed, xnnpack), values, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    assert_settled(module, [], target=target, partition=True)
    return fit


def outline(graph):
    """The graph's operators, with each region as a list of its own."""
    return [
        outline(node.decomposition_subgraph)
        if isinstance(node, op.StablehloComposite)
        else type(node).__name__
        for node in graph.operators()
    ]


def test_region_is_a_marked_function_behind_a_composite():
    x = tensor(2, 3)
    module = model(x, op.Sin(op.Tanh(op.FullyConnected(x, weights(4, 3)))))
    fit = assert_partitions(module, NO_SIN)
    loaded = circleopt.load(to_bytes(module))
    assert outline(loaded.main) == [["FullyConnected", "Tanh"], "Sin"]
    assert loaded.graphs[1].attributes == {"compiler": "picky"}
    assert loaded.main.operators()[0].composite_name == "circleopt.picky"
    assert fit.regions == [("picky_0", 2, 24, 24, 32)]
    assert (fit.mac_share, fit.crossing_bytes) == (1, 56)
    assert [problem.op for problem in fit.rejections] == ["SIN"]


def test_no_path_leaves_a_region_and_returns():
    x = tensor(4)
    a = op.Tanh(x)
    module = model(x, op.Add(op.Sin(a), op.Abs(a)))
    assert_partitions(module, NO_SIN)
    assert outline(module.main) == [["Tanh", "Abs"], "Sin", ["Add"]]


def test_side_branch_joins_the_region_that_needs_it():
    x = tensor(4)
    module = model(x, op.Add(op.Neg(op.Abs(x)), op.Sin(x)))
    assert_partitions(module, NO_SIN)
    assert outline(module.main) == ["Sin", ["Abs", "Neg", "Add"]]


def test_weights_are_unpacked_on_each_side_and_never_cross():
    x = tensor(4)
    half = op.Dequantize(Const(np.arange(4, dtype=np.float16)))
    module = model(x, op.Add(op.Sin(op.Mul(x, half)), half))
    fit = assert_partitions(module, NO_SIN)
    assert outline(module.main) == [["Dequantize", "Mul"], "Sin", ["Dequantize", "Add"]]
    assert fit.crossing_bytes == 4 * 16


def test_results_of_one_operator_go_their_own_ways():
    x = tensor(6, 2)
    first, second, _ = op.Split(i32(0), op.Abs(x), num_splits=3).results
    outputs = [op.Output(op.Sin(first), name="a"), op.Output(second, name="b"), op.Neg(second)]
    assert_partitions(model(x, outputs), NO_SIN)


def test_dynamic_sizes():
    x = tensor(None, 3)
    module = model(x, op.Abs(op.Sin(op.Concatenation([x, x], axis=0))))
    fit = assert_partitions(module, NO_SIN, [random_inputs(module, size) for size in (2, 5)])
    assert len(fit.regions) == 2


def test_only_the_shape_behind_a_size_that_leaves_stays_with_the_host():
    module = circleopt.parse("""
        def @main(%x: f32[?, ?]) {
          %s = shape(%x)
          reshape(sin(reshape(%x, %s)), pack(gather(%s, 1), gather(%s, 0), values_count=2))
        }""")
    assert_partitions(module, without(op.Sin, op.Reshape), [random_inputs(module, 3)])
    assert not any(isinstance(node, op.Pack) for node in module.main.nodes)


def test_state_keeps_its_order():
    x = tensor(4)
    handle = op.VarHandle(shared_name="v", container="", type=Type("resource", ()))
    early = op.AssignVariable(handle, op.Abs(op.Sin(op.Tanh(x))))
    first = op.ReadVariable(handle, type=x.type)
    late = op.AssignVariable(handle, op.Neg(x))  # ready long before the first read
    second = op.ReadVariable(handle, type=x.type)
    graph = Graph([x], [op.Sub(op.Exp(first), second)], keep=[handle, early, first, late, second])
    module = Module(graph, format="tflite")
    assert_partitions(module, NO_SIN)
    effects = [name for name in outline(module.main) if isinstance(name, str) and "Var" in name]
    assert effects == ["VarHandle", *["AssignVariable", "ReadVariable"] * 2]


def test_loop_body_is_partitioned_too():
    def state():
        return [tensor(dtype="i32", name="i"), tensor(4)]

    (i, x), (j, y), start = state(), state(), tensor(4)
    condition = Graph([i, x], [op.Less(i, i32(3))], name="condition")
    body = Graph([j, y], [op.Add(j, i32(1)), op.Sin(op.Tanh(y))], name="body")
    loop = op.While([i32(0), start], cond_subgraph=condition, body_subgraph=body)
    for graph in (condition, body):
        circleopt.passes.infer_shapes.run(graph)
    assert_partitions(model(start, loop.results[1], "tflite"), NO_SIN)
    assert outline(body) == [["Add", "Tanh"], "Sin"]


def test_later_passes_leave_a_region_alone():
    x = tensor(2, 3)
    module = model(x, op.Transpose(op.Transpose(op.Abs(x), i32([1, 0])), i32([1, 0])))
    assert_partitions(module, NO_SIN)
    assert_settled(module)


def test_another_target_takes_only_what_is_left():
    x = tensor(1, 4)
    module = model(x, op.Sin(op.Tanh(x)))
    assert_partitions(module, NO_SIN)
    assert [problem.op for problem in rejections(module, "litert-gpu")] == ["STABLEHLO_COMPOSITE"]
    assert_partitions(module, "litert-gpu")
    assert [g.attributes.get("compiler") for g in module.graphs] == [None, "picky", "litert-gpu"]


def test_nothing_supported_NEG():
    x = tensor(4)
    module = model(x, op.Sin(x))
    assert not circleopt.optimize(module, target=NO_SIN, partition=True).changed


@pytest.mark.parametrize("seed", range(20))
def test_regions_of_random_graphs_cannot_be_merged(seed):
    rng = Random(seed)
    values = [x := tensor(3)]
    for _ in range(25):
        a, b = rng.choices(values[-6:], k=2)
        values.append(rng.choice([op.Sin(a), op.Tanh(a), op.Sub(a, b), op.Maximum(a, b)]))
    module = model(x, values[-3:])
    assert_partitions(module, NO_SIN)
    calls = [n for n in module.main.operators() if not isinstance(n, op.Sin)]
    assert all(isinstance(node, op.StablehloComposite) for node in calls)
    # For each node: the calls that it depends on, and those of them by way of the host.
    above, detours = {}, {}
    for node in module.main.ordered():
        above[node] = {node}.union(*(above[x] for x in node.operands))
        through = above if isinstance(node, op.Sin) else detours
        detours[node] = set().union(*(through[x] for x in node.operands))
    for index, later in enumerate(calls):
        assert detours[later] >= set(calls[:index])


def test_work_grows_with_the_size_of_the_graph(monkeypatch):
    def visits(length):
        y = x = tensor(2)
        for _ in range(length):
            y = op.Sin(op.Add(op.Tanh(y), y))
        module, seen = model(x, y), []
        with monkeypatch.context() as patch:
            ordered = Graph.ordered
            patch.setattr(Graph, "ordered", lambda g: seen.append(len(g.nodes)) or ordered(g))
            fit = circleopt.optimize(module, [], target=NO_SIN, partition=True).target
        assert len(fit.regions) == length
        return sum(seen)

    assert visits(800) <= 8.1 * visits(100)


@pytest.mark.parametrize("path", shared_models("quantized/*"))
def test_quantized_models_give_identical_outputs(path):
    target = (
        "ethos-n" if "ai8" in path.name else "ethos-u55" if "ai16" in path.name else "litert-gpu"
    )
    assert assert_partitions(circleopt.load(path), target).regions


def test_default_delegate_runs_it_too():
    x = tensor(1, 4, 4, 2)
    y = op.Abs(op.Sin(op.Conv2D(x, weights(3, 3, 3, 2), weights(3))))
    assert_partitions(model(x, y, "tflite"), NO_SIN, xnnpack=True)
