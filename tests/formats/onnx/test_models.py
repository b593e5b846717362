"""Whole models as exporters write them."""

import csv
import os

import numpy as np
import pytest

import circleopt
from circleopt.report.summary import Figures
from tests.formats.onnx.support import expected_of
from tests.support import assert_same_values, cli, op_counts, run, shared_models, to_bytes


def recorded(path):
    data = np.load(path.with_name(f"{path.name.split('.')[0]}.npz"))
    return [[data[key] for key in sorted(data) if key.startswith(side)] for side in ("in", "out")]


@pytest.mark.parametrize("path", shared_models("zoo/*.onnx"))
def test_zoo_models_match_and_are_laid_out_well(path):
    inputs, expected = recorded(path)
    module = circleopt.load(path)
    assert_same_values(run(module, inputs), expected)
    circleopt.optimize(module)
    assert_same_values(run(module, inputs), expected)
    if ".dyn" in path.name:  # bytes are only counted for sizes that are known
        shapes = {n.name: x.shape for n, x in zip(module.main.inputs, inputs, strict=True)}
        module = circleopt.load(to_bytes(module), input_shapes=shapes)
    with path.with_name("TARGETS.tsv").open() as file:
        targets = {row["model"]: row for row in csv.DictReader(file, delimiter="\t")}
    optimum = int(targets[path.name.split(".")[0]]["optimum_bytes"])
    assert 0 < Figures.of(module).transposed_bytes <= 1.2 * optimum


@pytest.mark.parametrize("path", shared_models("zoo/*.dyn.onnx"))
def test_dynamic_zoo_models_match_at_other_sizes(path, tmp_path):
    assert cli(path, tmp_path / "out.tflite")[0] == 0
    module = circleopt.load(tmp_path / "out.tflite")
    rng = np.random.default_rng(0)
    for batch, size in (1, 7), (3, 45):
        inputs = []
        for node in module.main.inputs:
            assert None not in node.type.shape and node.type.static_shape is None
            rest = [n if isinstance(n, int) else size for n in node.type.shape[1:]]
            values = rng.integers(0, 2, [batch, *rest])
            values.reshape(batch, -1)[:, 0] = 1  # no mask hides a whole row
            inputs.append(values.astype(node.type.dtype.numpy))
        assert_same_values(run(module, inputs), expected_of(str(path), inputs))


@pytest.mark.skipif(
    not os.environ.get("CIRCLEOPT_TEST_DOWNLOADS"),
    reason="downloads 90 MB; set CIRCLEOPT_TEST_DOWNLOADS=1",
)
def test_a_published_sentence_encoder(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    out = tmp_path / "m.tflite"
    assert cli(path, out, "--verify")[0] == 0
    module = circleopt.load(out)
    assert {str(node.type) for node in module.main.inputs} == {"i64[batch_size, sequence_length]"}
    assert op_counts(module)["Gelu"] == 6
    rng = np.random.default_rng(0)
    for shape in (1, 1), (3, 17), (2, 128):
        mask = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))
        inputs = [rng.integers(0, 30000, shape), mask.astype(np.int64), rng.integers(0, 2, shape)]
        for xnnpack in False, True:
            assert_same_values(run(out.read_bytes(), inputs, xnnpack), expected_of(path, inputs))
