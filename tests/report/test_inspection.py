import json

import pytest

import circleopt
from circleopt import Signature
from circleopt import nodes as op
from circleopt.analysis.memory import activation_memory, schedule
from circleopt.analysis.work import macs
from circleopt.nodes import Padding, i32
from circleopt.report.inspection import byte_text, inspect
from tests.support import cli, model, shared_models, tensor, weights

WINDOW = {"padding": Padding.SAME, "stride_h": 2, "stride_w": 2}


@pytest.mark.parametrize(
    ("shape", "make", "expected"),
    [
        ((1, 8, 8, 3), lambda x: op.Conv2D(x, weights(5, 3, 3, 3), **WINDOW), 16 * 5 * 27),
        ((1, 8, 8, 4), lambda x: op.Conv2D(x, weights(6, 1, 1, 2), **WINDOW), 16 * 6 * 2),
        (("n", 8, 8, 3), lambda x: op.DepthwiseConv2D(x, weights(1, 3, 3, 6), **WINDOW), 96 * 9),
        (
            (1, 4, 4, 3),
            lambda x: op.TransposeConv(i32([1, 8, 8, 5]), weights(5, 2, 2, 3), x, **WINDOW),
            16 * 60,
        ),
        ((2, 7, 3), lambda x: op.FullyConnected(x, weights(5, 3)), 14 * 15),
        ((2, 7, 3), lambda x: op.BatchMatMul(x, weights(3, 5)), 14 * 15),
        ((2, 3, 7), lambda x: op.BatchMatMul(x, weights(3, 5), adj_x=True), 14 * 15),
        (
            (2, 7, 3),
            lambda x: op.UnidirectionalSequenceRnn(
                x, weights(5, 3), weights(5, 5), weights(5), op.Variable(type=weights(2, 5).type)
            ),
            14 * (15 + 25),
        ),
        ((2, 3), lambda x: op.Mul(x, x), 0),
    ],
)
def test_macs(shape, make, expected):
    x = tensor(*shape)
    assert macs(model(x, make(x)).main.outputs[0].x) == expected


def test_a_tensor_lives_from_its_operator_to_its_last_reader():
    x = tensor(10)
    doubled = op.Concatenation([x, x], axis=0)
    total = op.Sum(op.Mul(doubled, weights(20)), i32([0]))
    graph = model(x, [op.Add(total, x), total]).main
    assert activation_memory(graph) == [40 + 80, 40 + 160, 40 + 80 + 4, 40 + 4 + 40]


def test_a_callee_runs_on_top_of_what_its_caller_holds():
    inner, x, held = tensor(10), tensor(10), tensor(100, name="held")
    callee = model(inner, op.Sum(op.Tile(inner, i32([5])), i32([0]))).main
    call = op.If(op.Const([True]), [x], then_subgraph=callee, else_subgraph=callee)
    module = model([x, held], [call.results[0], held])
    assert list(schedule(module.main).values()) == [400 + 44, 400 + 240, 400 + 204]
    assert inspect(module).peak_activation_bytes == 640


def test_json():
    x, shared = tensor("batch", None, 3), weights(3)
    y = op.Quantize(
        op.Add(op.Add(x, shared), shared), name="y", type=tensor(dtype="i8", scale=0.5).type
    )
    module = model(x, y)
    module.signatures = [Signature("run", module.main, {"a": x}, {"b": module.main.outputs[0]})]
    found = json.loads(json.dumps(inspect(module).as_json()))
    assert found["inputs"] == [
        {"name": "x", "dtype": "f32", "shape": ["batch", None, 3], "quantization": None}
    ]
    assert found["outputs"][0]["quantization"] == {"scales": [0.5], "zero_points": [0], "axis": 0}
    assert found["signatures"] == [
        {"key": "run", "subgraph": 0, "inputs": {"a": "x"}, "outputs": {"b": "y"}}
    ]
    assert (found["ops"], found["weights"]) == ({"ADD": 2, "QUANTIZE": 1}, {"f32": 12})
    assert (found["peak_activation_bytes"], found["dynamic_tensors"]) == (24, 4)


def test_names_reach_the_terminal_as_text(tmp_path):
    x = tensor(2, name="\x1b[2J[bold]")
    circleopt.save(model(x, op.Relu(x, name="y")), tmp_path / "m.circle")
    status, out, _ = cli("inspect", tmp_path / "m.circle")
    assert status == 0
    assert "  \\x1b[2J[bold]  f32[2]\n" in out


def test_sizes_have_three_digits():
    texts = [byte_text(count) for count in (0, 999, 1234, 999_999, 25_000_000)]
    assert texts == ["0 B", "999 B", "1.23 kB", "1 MB", "25 MB"]


@pytest.mark.parametrize("path", shared_models("wild/litert__*", "wild/support__test*"))
def test_real_models(path):
    status, out, _ = cli("inspect", path, "--json")
    assert status == 0
    assert all(name in cli("inspect", path)[1] for name in json.loads(out)["ops"])
