"""The arena in `inspect`, `check` and the report."""

import json

import circleopt
from circleopt.targets.tflite_micro_arena import arena_bytes
from tests.passes.memory.support import mobile_network
from tests.report.support import parsed
from tests.support import cli


def test_inspect_and_check_give_the_arena_and_its_peak(tmp_path):
    circleopt.save(module := mobile_network(), path := tmp_path / "model.tflite")
    for command in ("inspect", "check"):
        assert "arena" not in cli(command, path, "--json")[1]
        found = json.loads(cli(command, path, "--target", "tflite-micro", "--json")[1])
        parts = found["arena"]
        assert found["arena_bytes"] == arena_bytes(module) == parts["planned"] + parts["persistent"]
        assert (parts["peak"]["operator"], parts["peak"]["op"]) == (2, "DEPTHWISE_CONV_2D")
        text = cli(command, path, "--target", "tflite-micro")[1]
        assert f"{arena_bytes(module):,} bytes" in text and "operator 2 (DEPTHWISE" in text


def test_the_report_draws_the_arena(tmp_path):
    module = mobile_network()
    circleopt.optimize(module, target="tflite-micro", report=tmp_path / "page.html")
    section = parsed((tmp_path / "page.html").read_text()).find(".//section[@id='arena']")
    assert f"{arena_bytes(module):,}" in "".join(section.itertext())
    assert {"before", "after"} <= {path.get("class") for path in section.iter("path")}
