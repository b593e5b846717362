import inspect
import json

import numpy as np
import pytest

import circleopt
from circleopt.report.html.markup import joined
from circleopt.report.html.quantization import quantization_section
from circleopt.verification.calibration_data import Samples
from tests.quantization.support import dense, perceptron, samples
from tests.quantization.test_budget import with_one_sensitive_layer
from tests.support import cli, model, tensor, weights


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circleopt.save(module := perceptron(), "in.tflite")
    (tmp_path / "samples").mkdir()
    for index, sample in enumerate(samples(module, 8)):
        if index % 2:
            np.savez(f"samples/{index}.npz", **sample)
        else:
            np.save(f"samples/{index}.npy", sample["x"])
    (tmp_path / "samples" / "README.txt").write_text("not a sample")
    return tmp_path


def quantize(*arguments):
    return cli("in.tflite", "out.tflite", *arguments)


def test_the_summary_says_what_it_cost(folder):
    status, out, _ = quantize("--quantize", "int8", "--data", "samples")
    assert status == 0
    assert "quantized to int8; layers: 2 int8" in out and "top-1" in out
    assert "measured on 2 held-out samples" in out


def test_the_report_has_a_bar_for_each_layer(folder):
    module = perceptron()
    cost = circleopt.quantize(module, "int8", data="samples", report="run.html").quantization
    assert [0 < layer.error < 0.03 for layer in cost.by_layer] == [True, True]
    assert joined(quantization_section(cost)).count('class="bars"') == 2


def test_json(folder):
    status, out, _ = quantize("--quantize", "int8", "--data", "samples", "--json", "--verify")
    facts = json.loads(out)
    (output,) = facts["quantization"]["outputs"]
    assert status == 0 and facts["verdict"]["ok"]
    assert 0 < output["error"] == facts["quantization"]["error"] < 0.04
    assert output["name"] == "y" and output["top1_agreement"] >= 0.75


def test_verify_fails_a_result_past_the_tolerance(folder):
    circleopt.save(module := with_one_sensitive_layer(), "in.tflite")
    np.save("x.npy", [sample["x"] for sample in samples(module)])
    status, _, err = quantize("--quantize", "int8", "--data", "x.npy", "--verify")
    assert status == 1 and "give --max-error" in err
    assert not (folder / "out.tflite").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--quantize int9", "did you mean 'int8'"),
        ("--quantize int8", "int8 is calibrated on real inputs: give --data"),
        ("--quantize fp16 --max-error 0.1", "an error budget is judged on real inputs"),
        ("--quantize int8 --data samples/0.npy --max-error 0.1", "two samples or more"),
        ("--quantize int8 --data samples --max-error nan", "a number above 0"),
        ("--quantize fp16 --io-type int8", "fp16 keeps activations in float"),
        ("--quantize int8 --data samples --io-type int3", "it can be int8, uint8, int16"),
        ("--quantize int8 --data .", "the folder has no .npy or .npz file"),
        ("--io-type int8", "go with --quantize"),
    ],
)
def test_bad_requests(folder, arguments, message):
    status, _, err = quantize(*arguments.split())
    assert status == 2 and message in err
    assert not (folder / "out.tflite").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"image": np.zeros((4, 64))},
            "has ['image'], but is for the main graph, which takes 'x': f32[4, 64]",
        ),
        ({"x": np.zeros((4, 63))}, "does not suit an input of f32[4, 64]"),
        ({"x": np.full((4, 64), "a")}, "does not suit an input of f32[4, 64]"),
        ({"x": np.full((4, 64), np.nan)}, "the data for 'x' holds NaN"),
    ],
)
def test_a_bad_sample_is_named(folder, arrays, message):
    np.savez("samples/bad.npz", **arrays)
    status, _, err = quantize("--quantize", "int8", "--data", "samples")
    assert status == 2 and "bad.npz" in err and message in err


@pytest.mark.parametrize(("count", "held_out"), [(1, [0]), (2, [1]), (3, [2]), (9, [3, 7])])
def test_calibration_does_not_see_the_samples_that_judge(count, held_out):
    given = Samples([np.full((4, 64), index) for index in range(count)], perceptron())
    seen, unseen = (
        [s.inputs[0].max() for s in part] for part in (given.calibration(), given.held_out())
    )
    assert unseen == held_out and len(seen) == given.calibration_count
    assert seen == ([index for index in range(count) if index not in held_out] or [0])


def test_one_batch_is_a_sample_for_each_row():
    x = tensor("batch", 64)
    given = Samples(np.ones((8, 64)), model(x, dense(x, 4, 64)))
    assert [sample.inputs[0].shape for sample in given.held_out()] == [(1, 64)] * 2


def test_each_new_signature_is_calibrated_on_the_samples_that_fit_it(folder):
    x = tensor("n", 64)
    circleopt.save(model(x, dense(x, 4, 64), "tflite"), "in.tflite")
    np.savez("samples/single.npz", x=weights(4, 1, 64).array)
    forms = "--signature", "many:n=4", "--signature", "one:n=1"
    status, out, _ = quantize("--quantize", "int8", "--data", "samples", *forms)
    assert status == 0 and "layers: 2 int8" in out and "on 3 held-out samples" in out


def test_quantize_takes_every_argument_of_optimize():
    ours, theirs = (
        inspect.signature(f).parameters for f in (circleopt.quantize, circleopt.optimize)
    )
    assert theirs.keys() <= ours.keys()
