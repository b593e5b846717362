import json
import os
import subprocess
import sys
import time

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.cli import progress
from circleopt.passes import circle2circle
from circleopt.passes.registry import PASSES
from tests.support import MODELS, ROOT, cli, op_counts, shared_models

TINY = ROOT / "examples" / "tiny.ctxt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.circle"


def summary_of(*arguments):
    status, printed, errors = cli(*arguments, "--json")
    assert status == 0, errors
    return json.loads(printed)


def process(*arguments, **environment):
    environment = {**os.environ, **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_table(out):
    status, printed, errors = cli(TINY, out)
    assert (status, errors) == (0, "")
    labels = [line[:12].strip() for line in printed.split("\n\n")[0].splitlines()]
    assert "\nkept running on: " in printed
    assert labels == ["", "ops", "transposes", "bytes moved", "size"]
    assert op_counts(circleopt.load(out))["Transpose"] == 1


def test_quiet_and_verbose(out):
    assert cli(TINY, out, "-q") == (0, "", "")
    assert "optimize_layout" in cli(TINY, out, "-v")[1]


def test_json(out):
    summary = summary_of(TINY, out)
    assert summary["after"]["file_bytes"] == out.stat().st_size
    assert summary["after"]["ops"] < summary["before"]["ops"]


def test_choosing_passes(out):
    assert summary_of(TINY, out, "-O0")["passes"] == {}
    assert summary_of(TINY, out, "-O1") == summary_of("optimize", TINY, out)
    named = summary_of(TINY, out, "--pass", "forward_transpose,remove_redundant_transpose")
    assert set(named["passes"]) == {"forward_transpose", "remove_redundant_transpose"}
    assert "optimize_layout" not in summary_of(TINY, out, "--skip", "optimize_layout")["passes"]


def test_in_place_and_a_second_run_changes_nothing(out):
    cli(TINY, out)
    first = out.read_bytes()
    assert summary_of(out, out)["passes"] == {}
    assert out.read_bytes() == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pass", "forward_transpos"], "did you mean 'forward_transpose'?"),
        (["--skip", "optimise_layout"], "did you mean 'optimize_layout'?"),
        (["--fuse_instancenorm"], "did you mean '--fuse_instnorm'?"),
        (["--forward_transpose"], "give it as --pass forward_transpose"),
        (["-O0", "--fuse_instnorm"], "-O0 runs no pass"),
        (["--partition"], "needs a target"),
        (["--data", "x.npz"], "only used to verify"),
        (["--sparsify_tensor", "weights"], "--sparsify_tensor is not supported"),
        (["--pass", "fuse_bcq"], "--fuse_bcq is not supported"),
        (["--pass", "change_outputs"], "--change_outputs A,B"),
    ],
)
def test_bad_usage(out, arguments, message):
    status, printed, errors = cli(TINY, out, *arguments)
    assert (status, printed) == (2, "") and message in errors
    assert not out.exists()


def with_pass(monkeypatch, propose):
    monkeypatch.setitem(PASSES, "ours", circleopt.rewrite(op.Relu)(propose))


def test_verify_names_the_pass_and_writes_nothing(out, monkeypatch):
    def drop_relu(n):
        return n.x

    with_pass(monkeypatch, drop_relu)
    status, _, errors = cli(TINY, out, "--pass", "optimize_layout,ours", "--verify")
    assert status == 1 and "pass drop_relu broke it" in errors
    assert not out.exists()


def test_a_bug_of_ours_is_status_3(out, monkeypatch):
    with_pass(monkeypatch, lambda n: 1 / 0)
    status, _, errors = cli(TINY, out, "--pass", "ours")
    assert status == 3 and "this is a bug in circleopt" in errors


def test_the_same_bytes_on_every_run(tmp_path):
    for seed in "12":
        result = process("-m", "circleopt", TINY, tmp_path / seed, PYTHONHASHSEED=seed)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_help_loads_nothing_heavy():
    result = process("-X", "importtime", "-m", "circleopt", "--help")
    assert "--input-shape" in result.stdout and "inspect" in result.stdout
    assert "click" in result.stderr and "numpy" not in result.stderr


def test_version():
    assert cli("--version") == (0, f"circleopt {circleopt.__version__}\n", "")


@pytest.mark.parametrize(
    ("line", "offer"),
    [
        ("circleopt insp", "plain,inspect"),
        ("circleopt a b --pass optimize_", "plain,optimize_layout"),
    ],
)
def test_shell_completion(line, offer):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    result = process("-m", "circleopt", _CIRCLEOPT_COMPLETE="bash_complete", **words)
    assert result.stdout.split() == [offer]


def test_progress_shows_in_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.ProgressBar(wanted=True) as bar:
        while bar._display is None:
            time.sleep(0.01)
    assert "0 changes, reading" in capsys.readouterr().err


# circle2circle's flags

WITHOUT_VALUE = circle2circle.FLAGS - {*circle2circle.UNSUPPORTED, "change_outputs"}


def test_every_flag_is_listed_once():
    rows = json.loads(cli("passes", "--json")[1])
    assert sorted(row["name"] for row in rows if row["flag"]) == sorted(circle2circle.FLAGS)
    assert all(row["description"].endswith(".") for row in rows)
    assert sum(f"--{flag} " in cli("passes")[1] for flag in circle2circle.FLAGS) == 97


@pytest.mark.parametrize("path", shared_models("zoo/TARGETS.tsv"))
def test_the_flags_are_circle2circles(path):
    rows = [line.split() for line in (MODELS.parent / "circle2circle_flags.tsv").open()]
    assert {flag[2:] for flag, _ in rows} == circle2circle.FLAGS
    assert {flag[2:] for flag, level in rows if level == "O1"} == set(circle2circle.O1)


@pytest.mark.parametrize("flag", sorted(WITHOUT_VALUE))
def test_each_flag_means_its_pass(flag, out):
    before = summary_of(f"--{flag}", TINY, out)
    assert before == summary_of(TINY, out, "--pass", flag)
    assert set(before["passes"]) <= {flag} or flag in circle2circle.SETTINGS


def test_all_of_o1_at_once(out):
    flags = [f"--{flag}" for flag in (*circle2circle.O1, "convert_nchw_to_nhwc")]
    assert summary_of(TINY, out, *flags, "--verify")["after"]["transposes"] == 1


def test_input_layout_flag(out):
    summary_of(TINY, out, "--convert_nchw_to_nhwc", "--nchw_to_nhwc_input_shape", "--verify")
    module = circleopt.load(out)
    assert module.main.inputs[0].type.shape == (1, 32, 32, 3)
    assert "Transpose" not in op_counts(module)


def test_profile_data_names_a_source_for_every_operator(out):
    summary = summary_of(TINY, out, "--generate_profile_data")
    tables = {name: bytes(data) for name, data in circleopt.load(out).metadata}
    counts = [
        int.from_bytes(tables[f"ONE_{name}_table"][:4], "little") for name in ("source", "op")
    ]
    assert counts == [summary["before"]["ops"], summary["after"]["ops"]]


def test_muted_warnings_and_disabled_validation(tmp_path, out):
    odd = tmp_path / "odd.ctxt"
    odd.write_text(ODD)
    assert "quantized unlike" in cli(odd, out)[2]
    assert cli(odd, out, "--mute_warnings")[2] == cli(odd, out, "--disable_validation")[2] == ""


ODD = """#[version = "1"]
def @main(%x: i8[2, 3]<scale=0.1, zero_point=0>) {
  %y: i8[3, 2]<scale=0.2, zero_point=0> = transpose(%x, i32[2] {1, 0})
  return %y
}
"""


def test_a_mistyped_command_gets_a_suggestion():
    status, _, err = cli("inspct", "model.tflite")
    assert status == 2 and "did you mean 'inspect'?" in err
