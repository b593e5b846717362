"""A right result is not refused for the rounding errors that a model magnifies; a wrong one is."""

import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.module import Metadata
from circleopt.nodes import Const
from circleopt.types import Blob
from circleopt.verification.noise import NO_EVIDENCE
from circleopt.verification.verdict import VerificationError
from tests.support import shared_models
from tests.verification.test_verification import parsed, verify

# The sine's argument passes 10,000 on the saturating call, where one rounding is 1e-3.
TOUCHY = "sin(%x * %x * %x * 10.1)"
REGROUPED = "sin(%x * 10.1 * %x * %x)"


def test_element_is_allowed_what_rounding_does_to_it():
    verdict = verify(parsed(TOUCHY), parsed(REGROUPED))
    assert verdict.ok
    assert 1e-4 < verdict.outputs[0].error <= verdict.outputs[0].tolerance


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("(%x + 3.0) * 0.1", "%x * 0.1 + 0.3"),  # the terms cancel at -3
        ("%x / 3.0 > 7.0", "%x * 0.33333334 > 7.0"),
        ("floor(%x / 7.0)", "floor(%x * 0.14285715)"),
        ("exp(%x) / sum(exp(%x), [0], keep_dims=true)", "softmax(%x)"),  # A overflows
        ("log(exp(%x) * exp(0.5 * %x))", "1.5 * %x"),  # and is clamped to the largest float
        ("arg_max(%x * 0.1 + 0.3, i32[] {0})", "arg_max((%x + 3.0) * 0.1, i32[] {0})"),
    ],
)
def test_same_formula_rounded_otherwise_passes_on_the_hardest_inputs(a, b):
    verdict = verify(parsed(a, "%x: f32[4]"), parsed(b, "%x: f32[4]"), fixed_sizes=True)
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    "wrong",
    [
        f"{REGROUPED} * 1.0002",
        f"{REGROUPED} + 0.0002",
        "sin(%x * 10.101 * %x * %x)",
        f"select_v2(%x > 9.0, 0.0, {REGROUPED})",  # wrong only in the call that is noisy
    ],
)
def test_small_fault_in_a_touchy_model_is_caught(wrong):
    assert verify(parsed(TOUCHY), parsed(wrong)).status == "different"


def test_noise_in_one_place_is_no_excuse_for_another():
    a = parsed(f"({TOUCHY}, relu(%x))")
    b = parsed(f"({REGROUPED}, minimum(relu(%x), 9.0))")
    assert verify(a, b).outputs[1].fault
    a, b = (
        parsed(f"concatenation({first}, tanh(%x) + select_v2(%x > 9.0, {shift}, 0.0))")
        for first, shift in ((TOUCHY, 0.0), (REGROUPED, 0.0002))
    )
    assert verify(a, b).status == "different"


def test_call_that_noise_swamps_is_no_evidence():
    wild = np.linspace(100.1, 200.1, 256)
    verdict = verify(parsed(TOUCHY), parsed(REGROUPED), {"x": wild})
    assert (verdict.status, verdict.reason) == ("unverified", NO_EVIDENCE)
    assert "error " in str(verdict)
    verdict = verify(parsed(TOUCHY), parsed(REGROUPED), {"x": [wild, wild / 200]})
    assert (verdict.ok, verdict.calls) == (True, 1)
    assert "1 call was set aside" in verdict.warnings[0]


def test_mask_gets_no_noise():
    def build(gain):
        return parsed(
            f"%x * {gain} + (1.0 - maximum(%mask, 1.0)) * 1e9", "%x: f32[64], %mask: f32[64]"
        )

    assert verify(build(1.0), build(1.001)).status == "different"


def test_layers_that_both_models_share_excuse_nothing():
    weights = np.random.default_rng(0).integers(-127, 127, (64, 1024))
    stored = f"i8[64, 1024]<scale=0.01> {{{', '.join(map(str, weights.flat))}}}"
    hybrid = f"fully_connected(tanh(%x), {stored}, f32[64] {{0}})"
    a, b = (parsed(f"sum({hybrid}, [0]) + {shift}", "%x: f32[512, 1024]") for shift in (1.0, 1.02))
    data = {"x": np.random.default_rng(1).standard_normal((512, 1024))}
    assert verify(a, b, data).status == "different"


@pytest.mark.filterwarnings("error")
def test_noisy_copy_warns_of_nothing():
    a, b = parsed(TOUCHY), parsed(REGROUPED)
    circleopt.convert(a, "tflite")
    a.metadata.append(Metadata("min_runtime_version", Blob(b"1.14.0".ljust(16, b"\0"))))
    assert verify(a, b).ok


def test_model_that_is_all_noise_is_unverified_and_no_pass_is_blamed():
    @circleopt.rewrite(op.Div)
    def by_reciprocal(n):
        return op.Mul(n.x, Const(1 / 3))

    with pytest.raises(VerificationError, match="could not be verified") as caught:
        circleopt.optimize(parsed("sin(%x / 3.0 * 1e7)"), [by_reciprocal], verify=True)
    assert caught.value.pass_name is None
    assert "--data" in str(caught.value)


@pytest.mark.parametrize("path", shared_models("zoo/yolov8.circle"))
def test_deep_network_far_outside_its_range(path):
    module = circleopt.load(path)
    circleopt.optimize(module)
    assert verify(path, module).ok
    graph = module.main
    scores = graph.outputs[1].x
    graph.replace_all_uses(scores, circleopt.shape_infer.typed(op.Add(scores, Const(2e-4))))
    assert verify(path, module).status == "different"


def test_model_that_litert_gets_wrong_is_held_to_what_it_means():
    body = "%a = sin(%x) * 2.0; maximum(reshape(sin(reshape({}, [4]) - 9.0), [2, 2]), %a)"
    overwriting, sound = (parsed(body.format(a), "%x: f32[2, 2]") for a in ("%a", "sin(%x) * 2.0"))
    verdict = verify(overwriting, sound)
    assert (verdict.ok, "overwrites" in verdict.warnings[0]) == (True, True)
    assert verify(sound, overwriting).status == "different"
