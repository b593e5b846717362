import json

import pytest

import circleopt
from circleopt import Quantization, Type
from circleopt import nodes as op
from circleopt.nodes import i32
from tests.support import cli, model, op_counts, tensor, weights


def angle(x):
    """An operator that has no equivalent."""
    return op.Atan2(x, x, name="angle")


@pytest.fixture
def path(tmp_path):
    x = tensor(2, 4)
    y = angle(op.Gelu(op.Gelu(op.FullyConnected(x, weights(3, 4)), name="a"), name="b\x1b[2J"))
    circleopt.save(model(x, op.Abs(y), "tflite"), path := tmp_path / "model.tflite")
    return path


def test_check_groups_rejections_by_whether_they_can_be_fixed(path):
    status, out, _ = cli("check", path, "--target", "tflite-micro")
    assert status == 1
    assert out.splitlines()[:-1] == [
        "tflite-micro rejects 2 operators that --target tflite-micro would fix:",
        "  2 x GELU",
        "    - the target has no GELU operator",
        '      subgraph 0, operator 1 ("a")',
        '      subgraph 0, operator 2 ("b\\x1b[2J")',
        "tflite-micro rejects 1 operator that --target cannot fix:",
        "  1 x ATAN2",
        "    - the target has no ATAN2 operator",
        '      subgraph 0, operator 3 ("angle")',
    ]


def test_check_for_programs(path):
    status, out, _ = cli("check", path, "--target", "tflite-micro", "--json")
    problems = json.loads(out)["problems"]
    assert status == 1
    assert [(p["operator"], p["op"], p["fixable"]) for p in problems] == [
        (1, "GELU", True),
        (2, "GELU", True),
        (3, "ATAN2", False),
    ]


def test_check_passes_a_model_that_the_target_runs(path):
    x = tensor(2, 4)
    circleopt.save(model(x, op.Gelu(x), "tflite"), path)
    assert cli("check", path, "--target", "litert-gpu")[0] == 0


@pytest.mark.parametrize("follower", [op.Relu, lambda y: op.Transpose(y, i32([0, 3, 1, 2]))])
def test_operator_that_is_only_remade_does_not_count_as_fixed_NEG(follower, tmp_path):
    x = tensor(1, 2, 4, 4)
    y = angle(op.Transpose(x, i32([0, 2, 3, 1])))
    stored = op.Const(weights(3, 4).array, type=Type("i8", None, Quantization(0.5)))
    z = op.FullyConnected(x, stored, keep_num_dims=True)
    circleopt.save(model(x, [follower(y), op.Relu(z)]), path := tmp_path / "model.tflite")
    problems = json.loads(cli("check", path, "--target", "tflite-micro", "--json")[1])["problems"]
    assert {p["op"]: p["fixable"] for p in problems} == {"ATAN2": False, "FULLY_CONNECTED": False}


def test_operator_that_leaves_a_rejected_reshape_does_not_count_as_fixed_NEG():
    x = tensor(1, 3, 3, 3, 3)
    module = model(x, op.Relu6(op.FullyConnected(x, weights(6, 3))))
    findings = circleopt.check(module, target="litert-gpu")
    assert len(findings.rejections) == 1 and findings.fixable == set()


def test_optimizing_says_what_still_will_not_run(path, tmp_path):
    status, out, _ = cli(path, tmp_path / "out.tflite", "--target", "tflite-micro")
    result = circleopt.load(tmp_path / "out.tflite")
    index = [node.code for node in result.main.operators()].index("ATAN2")
    assert status == 0 and "Gelu" not in op_counts(result)
    lines = [
        "1 operator still won't run on tflite-micro:",
        "  1 x ATAN2",
        "    - the target has no ATAN2 operator",
        f"      at operator {index}",
    ]
    assert "\n".join(lines) in out


def test_partition_summary(path, tmp_path):
    arguments = path, tmp_path / "out.tflite", "--target", "onert", "--partition"
    assert "2 regions for onert: 100.0% of the MACs, 104 bytes cross" in cli(*arguments)[1]
    summary = json.loads(cli(*arguments, "--json")[1])["target"]
    assert [(r["macs"], r["input_bytes"], r["output_bytes"]) for r in summary["regions"]] == [
        (24, 32, 24),
        (0, 24, 24),
    ]


def test_unknown_target_NEG(path, tmp_path):
    for arguments in (("check", path), (path, tmp_path / "out.tflite")):
        status, _, err = cli(*arguments, "--target", "ethos")
        assert status == 2 and "litert-gpu" in err
    assert not (tmp_path / "out.tflite").exists()


def test_partitioning_for_a_runtime_without_calls_NEG(path, tmp_path):
    status, _, err = cli(path, tmp_path / "out.tflite", "--target", "tflite-micro", "--partition")
    assert status == 2 and "cannot load the calls" in err


SPLIT_HEADS = """
#[format = "tflite"]
def @main(%x: f32[?, ?, 8]) {
  %sizes = concatenation(slice(shape(%x), [0], [2]), [2, 4])
  sign(reshape(%x, %sizes))
}
"""


def test_says_what_fixed_sizes_would_remove(tmp_path):
    circleopt.save(circleopt.parse(SPLIT_HEADS), path := tmp_path / "model.tflite")
    arguments = path, tmp_path / "out.tflite", "--target", "litert-cpu"
    left = json.loads(cli(*arguments, "--json")[1])["target"]
    spared = len(left["rejections"]) - 1  # all but SIGN
    assert left["spared_by_fixed_shapes"] == spared > 0
    hint = f"fixed input sizes would remove {spared} of them: use --dim or --input-shape"
    assert hint in cli(*arguments)[1] and hint in cli("check", path, *arguments[2:])[1]
    out = cli(*arguments, "--input-shape", "x=1,3,8")[1]
    assert "1 operator left outside the delegate of litert-cpu:" in out and "--dim" not in out


def test_no_word_of_fixed_sizes_where_they_would_not_help_NEG(tmp_path):
    x = tensor(None, 4)
    circleopt.save(model(x, op.Sign(x), "tflite"), path := tmp_path / "model.tflite")
    assert "--dim" not in cli(path, tmp_path / "out.tflite", "--target", "litert-cpu")[1]
    assert circleopt.check(path, target="litert-cpu").spared_by_fixed_shapes == 0


def test_summary_says_why_the_file_grows(tmp_path):
    x = tensor(1, 64)
    halves = op.Const(weights(64, 64).array.astype("float16"))
    layer = op.FullyConnected(x, op.Dequantize(halves))
    circleopt.save(model(x, layer, "tflite"), path := tmp_path / "model.tflite")
    why = "the file grows to hold what replaces these, which tflite-micro rejected: DEQUANTIZE"
    assert why in cli(path, tmp_path / "out.tflite", "--target", "tflite-micro")[1]
    assert "grows" not in cli(path, tmp_path / "out.tflite", "--target", "litert-cpu")[1]
    assert "grows" not in cli(path, tmp_path / "out.ctxt", "--target", "tflite-micro")[1]
