"""The runtimes beside LiteRT's built-in kernels: onnxruntime, XNNPACK and a target's own."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import circleopt
from circleopt import nodes as op
from circleopt.driver.bisection import first_breaking_change
from circleopt.errors import UsageError
from circleopt.verification import engines
from tests.support import shared_models
from tests.verification.test_verification import of, parsed, verify

CASES = Path(__file__).parent / "cases"
needs_micro = pytest.mark.skipif(not engines.MICRO.installed, reason="needs tflite-micro")
needs_onert = pytest.mark.skipif(not engines.ONERT.installed, reason="needs onert")
needs_gpu = pytest.mark.skipif("VK_DRIVER_FILES" not in os.environ, reason="needs a Vulkan driver")


@pytest.fixture
def onnx_file(tmp_path):
    def write(text, name="m.onnx"):
        header = '<ir_version: 9, opset_import: ["" : 19]> g '
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / name)
        return tmp_path / name

    return write


def converted(path):
    circleopt.optimize(module := circleopt.load(path))
    return module


def test_onnx_file_is_the_reference(onnx_file, monkeypatch):
    path = onnx_file("(float[N, 3] x) => (float[N, 3] y) { y = Tanh(x) }")
    assert verify(path, circleopt.load(path)).ok
    assert verify(of(op.Tanh, "N", 3), path).ok
    assert verify(path, of(op.Sin, "N", 3)).status == "different"
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match="needs the onnxruntime package"):
        verify(path, of(op.Tanh, "N", 3))


@pytest.mark.parametrize("name", ["verify_batchnorm_opset11", "quiet_sigmoid"])
def test_right_conversion_passes(name):
    path = CASES / f"{name}.onnx"
    assert verify(path, converted(path)).ok


def test_random_operators_give_the_same_constant_on_both_sides(onnx_file):
    text = "(float[8] x) => (float[8] y) { n = RandomNormalLike<scale=SCALE>(x)  y = Add(x, n) }"
    a, b = (onnx_file(text.replace("SCALE", s), f"{s}.onnx") for s in ("2.0", "3.0"))
    assert (verdict := verify(a, converted(a))).ok, verdict
    assert verify(a, converted(b)).status == "different"


def test_quantization_noise_is_no_fault_and_a_wrong_weight_is(onnx_file):
    def network(name, gain):
        random, constants, nodes = np.random.default_rng(0), [], []
        for i in range(4):
            values = random.integers(-127, 128, 32 * 32) // (gain if i == 2 else 1)
            constants.append(f"int8[32, 32] w{i} = {{{', '.join(map(str, values))}}}")
            nodes += [
                f"q{i} = QuantizeLinear(x{i}, s, z)  d{i} = DequantizeLinear(q{i}, s, z)",
                f"f{i} = DequantizeLinear(w{i}, ws, z)  m{i} = MatMul(d{i}, f{i})",
                f"p{i} = QuantizeLinear(m{i}, s, z)  e{i} = DequantizeLinear(p{i}, s, z)",
                f"x{i + 1} = Sigmoid(e{i})",
            ]
        scales = "float s = {0.02}, float ws = {0.004}, int8 z = {0}"
        ports = "(float[4, 32] x0) => (float[4, 32] x4)"
        return onnx_file(
            f"{ports} <{scales}, {', '.join(constants)}> {{ {' '.join(nodes)} }}", name
        )

    right, wrong = network("a.onnx", 1), network("b.onnx", 2)
    assert verify(right, converted(right)).ok
    assert (verdict := verify(right, converted(wrong))).status == "different", str(verdict)
    # The import is what differs from the reference, so no pass is to blame.
    optimize = lambda module, listeners: circleopt.optimize(module, listeners=listeners)  # noqa: E731
    assert first_breaking_change(circleopt.load(wrong), optimize, reference=right) is None


def test_int8_weights_of_full_range_do_not_saturate_the_reference(onnx_file):
    weights = f"int8[64, 4] w = {{{', '.join(['127', '-128', '120', '5'] * 64)}}}"
    path = onnx_file(f"""(float[2, 64] x) => (float[2, 4] y) <{weights}> {{
        q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)
        f = Cast<to=1>(p)  y = Mul(f, s) }}""")
    assert verify(path, converted(path)).ok


def test_conversion_that_xnnpack_does_not_load_is_no_pass(onnx_file):
    ports = "(float[2, 1, 1, 1, 1, 1, 2] x) => (float[2, 1, 1, 1, 1, 1, 2] y)"
    path = onnx_file(ports + " <float[2, 2] w = {1, 0, 0, 2}> { y = MatMul(x, w) }")
    dense = "fully_connected(%x, f32[2, 2] {1, 0, 0, 2}, keep_num_dims=true)"
    module = parsed(dense, "%x: f32[2, 1, 1, 1, 1, 1, 2]")
    assert verify(path, module).ok  # a Circle file is not for LiteRT
    circleopt.convert(module, "tflite")
    assert "XNNPACK" in verify(path, module).reason


def test_fault_that_only_xnnpack_shows():
    a, b = (parsed(f"minimum({f}, 5.0)") for f in ("1.0 / sqrt(abs(%x))", "rsqrt(abs(%x))"))
    assert "on XNNPACK" in verify(a, b).outputs[0].fault


@pytest.mark.parametrize(
    ("target", "title"),
    [
        pytest.param("tflite-micro", "tflite-micro", marks=needs_micro),
        pytest.param("onert", "onert", marks=needs_onert),
        pytest.param("litert-gpu", "the GPU accelerator", marks=needs_gpu),
    ],
)
def test_runtime_of_the_target_runs_too(target, title):
    a, b = (
        parsed(body, "%x: f32[1, 4, 4, 3]") for body in ("tanh(%x / 3.0)", "tanh(%x * 0.33333334)")
    )
    verdict = verify(a, b, target=circleopt.Target(target, {}))
    assert (verdict.ok, verdict.runtimes) == (True, ("LiteRT", "XNNPACK", title))


@needs_onert
def test_operator_that_the_target_lacks_is_a_difference():
    a, b = parsed("%x * relu6(%x + 3.0) / 6.0"), parsed("hard_swish(%x)")
    assert verify(a, b).ok
    assert "onert runs A" in verify(a, b, target=circleopt.Target("onert", {})).reason


def test_target_without_a_runtime_is_warned_of():
    verdict = verify(of(op.Neg, 4), of(op.Neg, 4), target="ethos-u55")
    assert verdict.ok and "nothing ran on target ethos-u55" in verdict.warnings[0]


@needs_micro
@pytest.mark.parametrize("path", shared_models("wild/tflm__audio_preprocessor*"))
def test_model_that_only_the_target_runs(path):
    assert verify(path, path).status == "unverified"
    assert verify(path, path, target="tflite-micro").runtimes == ("tflite-micro",)
