"""Seeded inputs reach what tells two models apart, with no data given."""

from pathlib import Path

import numpy as np
import pytest

from circleopt import nodes as op
from circleopt.errors import UsageError
from circleopt.nodes import Const
from tests.support import cli, model, tensor
from tests.verification.test_verification import parsed, verify

CASES = Path(__file__).parent / "cases"
HIDDEN = "fully_connected(%x, f32[3, 4] {1, -2, 3, 1, 0.5, 1, -1, 2, 2, 0, 1, -3})"
LOOKUP = "gather(f32[4] {1, 2, 3, @}, cast(ROW, type=i32))"


@pytest.mark.parametrize("a", sorted(CASES.glob("*.a.ctxt")), ids=lambda path: path.name[7:-7])
def test_pair_that_ordinary_inputs_do_not_tell_apart(a):
    b = a.with_name(a.name.replace(".a.", ".b."))
    assert verify(a, b).status == verify(b, a).status == "different"


@pytest.mark.parametrize(
    ("inputs", "template", "a", "b"),
    [
        ("%x: f32[3]", "@", "%x > 0.5", "%x >= 0.5"),
        ("%x: f32[]", "%x * 0.01 + 3.0 > @", "77.0", "77.01"),
        ("%x: f32[8]", "minimum(%x, @)", "1e7", "2e7"),
        ("%x: f32[8]", "@", "tanh(%x)", "select_v2(%x < -3e6, 0.0, tanh(%x))"),
        ("%x: i32[2]", "cast(equal(%x, @), type=f32)", "50256", "50257"),
        ("%x: i8[4]<scale=0.5>", "dequantize(%x) > @", "60.2", "60.7"),
        ("%x: f32[1, 4]", f"sum({HIDDEN}, [0, 1]) > @", "4e5", "4.01e5"),
        ("%x: f32[1, 4]", f"reduce_max(tanh({HIDDEN}), [0, 1]) > @", "0.5", "0.501"),
        ("%x: f32[1, 4]", f"arg_max({HIDDEN} + [1e5, 0, @], i32[] {{1}})", "1.0", "900.0"),
        (
            "%x: f32[4], %y: f32[4]",
            "logical_and(sum(%x * %y, [0]) > 900.0, sum(%x * %x, [0]) < @)",
            "1.0",
            "0.0",
        ),
        ("%x: f32[8]", "@", "select_v2(%x > 0.0, %x, 0.0)", "relu(%x)"),  # only NaN shows it
        ("%x: f32[2, 8]", "%x * rsqrt(mean(%x * %x, [1], keep_dims=true) + @)", "1e-6", "1e-5"),
        ("%x: f32[8]", "cast(%x - @, type=bool)", "3.3", "4.4"),
        ("%x: f32[16]", f"arg_max(%x + f32[16] {{50, {'0, ' * 14}@}}, 0)", "0", "2"),
        ("%x: f32[8]", "logistic(tanh(%x) - @)", "16.0", "15.0"),
        ("%on: bool[3]", "logical_or(%on, bool[3] {@, false, false})", "false", "true"),
        ("%x: f32[4]", LOOKUP.replace("ROW", "minimum(relu(%x / 500.0), 3.0)"), "4", "5"),
        ("%x: f32[1, 4]", LOOKUP.replace("ROW", f"relu6({HIDDEN} * 1e-6) * 0.5"), "4", "5"),
    ],
)
def test_decision_is_taken_both_ways(inputs, template, a, b):
    a, b = (parsed(template.replace("@", side), inputs) for side in (a, b))
    assert verify(a, b, fixed_sizes=True).status == "different"


def test_one_wrong_row_of_a_large_scaled_table_is_read():
    def build(table, scale):
        ids = tensor(1, 2, dtype="i32")
        return model(ids, op.Mul(op.Gather(Const(table * scale), ids), Const(1 / scale)))

    table = np.random.default_rng(0).standard_normal((50_000, 4), np.float32)
    wrong = table.copy()
    wrong[31_337, 2] += 1
    assert verify(build(table, 1), build(wrong, 2)).status == "different"


def test_answers_that_never_change_are_no_pass():
    a, b = (parsed(f"tanh(%x * %x) > {limit}", "%x: f32[4]") for limit in (2.0, 3.0))
    verdict = verify(a, b)
    assert verdict.status == "unverified"
    assert "GREATER" in verdict.reason and "--data" in verdict.reason
    assert verify(a, a).ok


PADDED = "max_pool2d(pad(%x, [[0, 0], [0, 1], [0, 1], [0, 0]]), padding=VALID, WINDOW)"
WINDOW = "filter_height=3, filter_width=3, stride_h=2, stride_w=2"


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (PADDED.replace("%x", "abs(%x)"), "max_pool2d(abs(%x), padding=SAME, WINDOW)", "different"),
        ("%x - mean(%x, [0], keep_dims=true)", "%x - %x", "different"),
        ("reshape(-%x, [-1, 48])", "reshape(-%x, [1, 48])", "different"),  # the batch is lost
        ("-%x", "reshape(-%x, [-1, 4, 4, 3])", "different"),  # twice the image is a batch of 4
        ("%x + 1.0", "%x + f32[4, 4, 3] {1}", "same"),  # B refuses another image, and says so
    ],
)
def test_static_sizes_are_tried_at_another_size(a, b, status):
    a, b = (parsed(side.replace("WINDOW", WINDOW), "%x: f32[1, 4, 4, 3]") for side in (a, b))
    assert verify(a, b).status == status
    assert verify(a, b, fixed_sizes=True).ok


def test_dim_sets_the_size_that_no_guess_finds(tmp_path):
    path = tmp_path / "m.ctxt"
    path.write_text("def @main(%x: f32[T]) { reshape(%x, [1001]) }")
    status, out, _ = cli("verify", path, path)
    assert (status, "--dim" in out) == (1, True)
    assert verify(path, path, dims={"T": 1001}).ok
    with pytest.raises(UsageError, match="no input has an axis named 'N'"):
        verify(path, path, dims={"N": 2})


def test_mask_as_long_as_cache_and_tokens_together():
    inputs = "%past: f32[1, P], %new: f32[1, S], %gain: f32[1, T]"
    module = parsed("concatenation(%past, %new, axis=1) * squeeze(%gain, squeeze_dims=[0])", inputs)
    assert verify(module, module).warnings == ()


def test_sizes_that_weights_dictate_are_found():
    frames = "conv2d(%x, f32[2, 1, 1, 80] {1}, stride_h=1, stride_w=2, padding=SAME)"
    module = parsed(f"{frames} + f32[750, 2] {{1}}", "%x: f32[N, 1, T, C]")
    assert verify(module, module).ok


@pytest.mark.parametrize(
    ("ids", "body"),
    [
        ("i32[3, 2]", "gather_nd(f32[100, 3] TABLE, %ids)"),
        ("i32[3]", "gather(f32[300] TABLE, %ids) + gather(f32[2] {1, 2}, floor_mod(%ids, 2))"),
    ],
)
def test_far_row_is_read(ids, body):
    tables = (f"{{{', '.join(['0'] * 251 + [value] + ['0'] * 48)}}}" for value in "12")
    a, b = (parsed(body.replace("TABLE", table), f"%ids: {ids}") for table in tables)
    assert verify(a, b, fixed_sizes=True).status == "different"
