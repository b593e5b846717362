"""`--arena` and `--strip`, from the command line."""

import json

import circleopt
from circleopt.targets.tflite_micro_arena import arena
from tests.passes.memory.support import answers, assert_identical, mobile_network
from tests.support import TINY, cli, op_counts


def test_a_budget_is_met_and_a_later_run_keeps_the_arena(tmp_path):
    circleopt.save(mobile_network(), source := tmp_path / "in.tflite")
    out, again = tmp_path / "out.tflite", tmp_path / "again.tflite"
    facts = json.loads(cli(source, out, "--arena", "30k", "--strip", "--json")[1])
    fitted = arena(circleopt.load(out))
    assert facts["after"]["arena_bytes"] == fitted.total <= 30 << 10
    assert facts["before"]["arena_bytes"] > 50_000
    assert "CONCATENATION" in facts["new_operators"] and facts["fitted"]["steps"]
    assert cli(out, again)[0] == 0
    assert arena(circleopt.load(again)).total <= fitted.total
    for path in (out, again):
        assert_identical(answers(circleopt.load(path)), answers(mobile_network()))


def test_a_clear_no_writes_nothing(tmp_path):
    out = tmp_path / "out.tflite"
    for options, words in (
        (["--arena", "1k"], "the smallest found is"),
        (["--arena", "small"], "such as 98304"),
        (["--arena", "min", "--target", "litert-gpu"], "only tflite-micro"),
    ):
        status, _, errors = cli(TINY, out, *options)
        assert status == 2 and words in errors and not out.exists()


def test_stripping_makes_no_new_kind_of_operator():
    def kinds(**options):
        module = circleopt.parse(
            "def @main(%x: f32[8]) -> f32[8] { return maximum(%x, %x * f32[] {0.1}) }"
        )
        circleopt.optimize(module, target="tflite-micro", **options)
        return set(op_counts(module))

    assert kinds() == {"LeakyRelu"}
    assert kinds(strip=True) == {"Maximum", "Mul"}
