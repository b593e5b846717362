import json
import sys
import time

import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module, Quantization, Signature, Type
from circleopt import nodes as op
from circleopt.errors import UsageError
from circleopt.nodes import Const, Padding, i32
from circleopt.verification import reference, staging
from circleopt.verification.comparison import compare
from circleopt.verification.reference import Reference
from tests.fuzzing.promises import stage
from tests.support import cli, model, shared_models, tensor, to_bytes, weights
from tools.verify_models import check_model


def verify(a, b, data=None, **options):
    """As `circleopt.verify`, but without starting a process each time."""
    return Reference(stage, a, data, **options).check(b)


def parsed(body, inputs="%x: f32[256]"):
    return circleopt.parse(f"def @main({inputs}) {{ {body} }}")


def of(function, *shape, format="tflite", **type):
    x = tensor(*shape, **type)
    return model(x, op.Output(function(x), name="y"), format)


def saved(module, path):
    circleopt.save(module, path)
    return path


def fed(module):
    """The inputs of every call that a module is verified with."""
    recorded = Reference(stage, module, quick=True)
    assert recorded.check(module).ok
    return [step.inputs for session in recorded.sessions for step in session]


def int8(scale):
    return Type("i8", None, Quantization(scale))


@pytest.mark.parametrize(
    ("expected", "actual", "step", "same"),
    [
        ([100.0, 0.0], [100.0, 0.009], 0, True),
        ([100.0, 0.0], [100.0, 0.011], 0, False),
        ([1e-9, 0.0], [2e-9, 0.0], 0, False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0, True),
        ([np.nan, 1.0], [0.0, 1.0], 0, False),
        ([np.inf, 1.0], [-np.inf, 1.0], 0, False),
        ([np.inf, 1.0], [np.inf, 2.0], 0, False),
        (np.float32([-3.4028235e38, 1]), np.float32([-3.4028235e38, 2]), 0, False),
        (np.float32([3.4028235e38, 1]), np.float32([np.inf, 1]), 0, True),
        ([[1.0, 2.0]], [1.0, 2.0], 0, False),
        ([1.0], [1], 0, False),
        ([2**53], [2**53 + 1], 0, False),
        (np.int8([-128, 0, 0]), np.int8([127, 0, 0]), 1, False),
        ([5, 6, 7], [5, 6, 8], 0, False),
        ([5, 6, 7], [5, 6, 8], 1, True),
        ([5, 6, 7], [6, 7, 8], 1, False),
        ([b"a", b"b"], [b"a", b"c"], 0, False),
        ([True], [False], 1, False),
        (np.zeros((0, 3)), np.zeros((0, 3)), 0, True),
    ],
)
def test_tolerances(expected, actual, step, same):
    assert (compare(np.asarray(expected), np.asarray(actual), step).fault is None) == same


def test_command_prints_the_error_of_each_output(tmp_path):
    def build(factor):
        x = tensor(2, 3)
        return model(x, [op.Tanh(x, name="kept"), op.Mul(x, Const(factor), name="\x1b[2Jscaled")])

    a, b = saved(build(2.0), tmp_path / "a.circle"), saved(build(2.1), tmp_path / "b.tflite")
    status, out, _ = cli("verify", a, b)
    first, second, last = out.splitlines()
    assert (status, first.split(), last) == (
        1,
        ["ok", "kept", "identical"],
        "the models differ (1 call, on LiteRT)",
    )
    assert second.startswith("FAIL  \\x1b[2Jscaled  error ")
    status, out, _ = cli("verify", a, a, "--json")
    assert (status, [output["ok"] for output in json.loads(out)["outputs"]]) == (0, [True, True])


def test_bad_input_names_the_file(tmp_path):
    a = saved(of(op.Tanh, 2), tmp_path / "a.tflite")
    (tmp_path / "x.npz").write_bytes(b"PK\x03\x04 cut short")
    for arguments in ([tmp_path / "none.tflite"], [a, "--data", tmp_path / "x.npz"]):
        status, out, err = cli("verify", a, *arguments)
        assert (status, out) == (2, "")
        assert arguments[-1].name in err


def test_only_saturating_inputs_tell_relu_from_relu6():
    assert verify(of(op.Relu, 16), of(op.Relu6, 16)).status == "different"


def test_shapes_are_compared_before_values():
    verdict = verify(of(op.Neg, 3, 2), of(lambda x: op.Neg(op.ExpandDims(x, i32(0))), 3, 2))
    assert verdict.outputs[0].fault == "A gives f32[3, 2], B gives f32[1, 3, 2]"


def test_unlike_interfaces_differ():
    assert verify(of(op.Neg, 3), of(op.Neg, 4)).reason == "input 'x' is f32[3] in A, f32[4] in B"
    a, b = (of(lambda x, s=s: op.Quantize(op.ZerosLike(x), type=int8(s)), 3) for s in (0.5, 0.25))
    assert "scale=0.25" in verify(a, b).reason


def test_one_step_is_allowed_only_after_rounding_computed_floats():
    def quantized(before):
        return of(lambda x: op.Dequantize(op.Quantize(before(x), type=int8(0.05))), 4000)

    def scaled(factor):
        return quantized(lambda x: op.Mul(x, Const(factor)))

    ties = {"x": np.arange(-2000, 2000) % 400 * 0.0125 - 2.5}
    verdict = verify(scaled(1.0), scaled(1.0000002), ties)
    assert (verdict.ok, verdict.outputs[0].error) == (True, pytest.approx(0.05, rel=1e-3))
    assert not verify(scaled(1.0), scaled(1.001)).ok
    assert not verify(quantized(lambda x: x), scaled(1.0000002), ties).ok


def test_custom_operator_is_never_a_pass():
    def custom(x):
        return op.Out(op.Custom([x], custom_code="Mine"), 0, type=x.type)

    for a, b, side in ((custom, custom, "A"), (op.Neg, custom, "B")):
        verdict = verify(of(a, 2), of(b, 2))
        assert (verdict.status, bool(verdict)) == ("unverified", False)
        assert str(verdict).startswith(f"could not be verified: LiteRT cannot run {side}")
        assert "Mine" in verdict.reason


def test_endless_loop_runs_out_of_time():
    cond = Graph([tensor(1)], [Const(np.array([True]))], name="cond")
    body = of(op.Neg, 1).main
    endless = of(lambda x: op.While([x], cond_subgraph=cond, body_subgraph=body).results[0], 1)
    ending = Reference(stage, of(op.Neg, 1), quick=True)
    assert ending.check(of(op.Neg, 1)).ok
    verdict = ending.check(endless, deadline=time.monotonic() + 0.3)
    assert (verdict.status, "--seconds" in verdict.reason) == ("unverified", True)
    assert "cannot run A" in verify(endless, endless, seconds=0.1).reason


def test_constant_and_nan_outputs_are_warned_of():
    for function, words in (
        (op.ZerosLike, "is constant"),
        (lambda x: op.Log(op.Neg(op.Exp(x))), "all NaN"),
    ):
        module = of(function, 4)
        (warning,) = verify(module, module).warnings
        assert words in warning
    assert verify(of(op.Neg, 4), of(op.Neg, 4)).warnings == ()


def test_tflite_file_runs_from_its_own_bytes(tmp_path):
    module = of(op.Neg, 2)
    module.extras["version"] = 2  # which LiteRT refuses, and our writer would mend for Circle
    path = tmp_path / "old.tflite"
    path.write_bytes(to_bytes(module))
    assert staging.Model(path).path == str(path)
    assert "version 2" in verify(path, path).reason


def test_every_signature_is_run():
    def build(second, key="second"):
        graphs = [of(op.Neg, 2).main, of(second, 3).main]
        names = zip(("first", key), graphs, strict=True)
        signatures = [Signature(k, g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for k, g in names]
        return Module(graphs, signatures=signatures)

    verdict = verify(build(op.Sin), build(op.Cos))
    assert [(c.signature, bool(c.fault)) for c in verdict.outputs] == [
        (None, False),
        ("second", True),
    ]
    assert verify(build(op.Sin), build(op.Sin, "other")).reason == "B has no signature 'second'"


def test_signature_that_swaps_its_outputs_differs():
    def build(names):
        x = tensor(2)
        module = model(x, [op.Sin(x), op.Cos(x)])
        outputs = dict(zip(names, module.main.outputs, strict=True))
        module.signatures.append(Signature("go", module.main, {"x": x}, outputs))
        return module

    assert verify(build("ab"), build("ba")).status == "different"


def test_state_shows_in_the_second_call():
    def build(step):
        memory = op.Variable(type=Type("f32", [1, 3]))
        feedback = Const(step * np.eye(3, dtype=np.float32))
        return of(lambda x: op.Rnn(x, weights(3, 2), feedback, weights(3), memory), 1, 2)

    for data in (None, {"x": [[1, 2]]}):
        assert verify(build(0.5), build(0.5), data).ok
        assert not verify(build(0.5), build(0.6), data).ok


def test_random_operators_get_seeds():
    def build(noise):
        return of(lambda x: op.Add(x, noise(i32([4]))), 4)

    assert verify(build(op.RandomUniform), build(op.RandomUniform)).ok
    assert not verify(build(op.RandomUniform), build(op.RandomStandardNormal)).ok


def test_each_dynamic_axis_gets_two_sizes():
    swapped = of(lambda x: op.Transpose(x, i32([1, 0])), None, None)
    assert {x.shape for (x,) in fed(swapped)} == {(1, 1), (3, 5)}
    assert not verify(swapped, of(op.Abs, None, None)).ok


def test_sizes_are_found_where_few_are_valid():
    def window(x):
        pool = {"filter_height": 7, "filter_width": 7, "padding": Padding.VALID}
        return op.MaxPool2D(op.SpaceToDepth(x, block_size=4), **pool)

    shapes = {x.shape for (x,) in fed(of(window, "N", "H", "W", 1))}
    assert [len(set(sizes)) for sizes in zip(*shapes, strict=True)] == [2, 2, 2, 1]
    rigid = of(lambda x: op.Reshape(x, i32([4])), "N", 4)
    (warning,) = verify(rigid, rigid).warnings
    assert warning == "axis N ran only at size 1; give another with --dim or --data"


def test_frozen_model_is_compared_at_its_size():
    verdict = verify(of(op.Neg, "N", 2), of(op.Neg, 4, 2))
    assert verdict.ok
    assert verdict.warnings == ("input 'x' is f32[N, 2] in A, but only f32[4, 2] in B",)


def test_inputs_suit_their_uses():
    ids, keep, code = (tensor(2, 300, dtype="i64", name=name) for name in ("ids", "keep", "code"))
    level, text = tensor(4000, dtype="i8", scale=0.1, name="q"), tensor(9, dtype="string", name="s")
    outputs = [
        op.Gather(weights(37, 2), op.Cast(op.Reshape(ids, i32([-1])), type=Type("i32"))),
        op.Sub(Const(1.0), op.Cast(keep, type=Type("f32"))),
        op.FloorDiv(i32(100), op.Cast(code, type=Type("i32"))),
        op.Relu(level),
        op.Gather(text, i32([1, 0])),
    ]
    ids, keep, code, level, text = fed(model([ids, keep, code, level, text], outputs))[0]
    spans = [(x.min(), x.max()) for x in (ids, keep, code, level)]
    assert spans == [(0, 36), (0, 1), (1, 9), (-128, 127)]
    assert keep[:, 0].all()
    assert len(set(text)) > 1


def test_empty_output_is_an_answer():
    def build(limit):
        return of(lambda x: op.Where(op.Greater(x, Const(limit))), 8)

    assert verify(build(100.0), build(200.0), {"x": np.ones(8)}).ok
    assert not verify(build(100.0), build(200.0)).ok


@pytest.mark.parametrize("key", ["x", "in_0", "arr_0"])
def test_own_data_replaces_seeded_inputs(tmp_path, key):
    np.savez(tmp_path / "x.npz", **{key: [[1.0, 2.0], [3.0, 4.0]], "out_0": 0})
    verdict = verify(of(op.Relu, 2), of(op.Abs, 2), tmp_path / "x.npz")
    assert (verdict.ok, verdict.calls) == (True, 2)
    assert not verify(of(op.Relu, 2), of(op.Abs, 2)).ok


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"z": [1, 2]}, r"the inputs are \['x'\]"),
        ({"x": [1, 2, 3]}, "does not suit"),
        ({"x": [0.5, 1]}, "does not suit"),
        ({"x": [300, 1]}, "does not suit"),
        ({"x": ["a", "b"]}, "does not suit"),
    ],
)
def test_unfit_data_is_refused(data, message):
    module = of(op.Relu, 2, dtype="i8", scale=0.5)
    with pytest.raises(UsageError, match=message):
        verify(module, module, data)


@pytest.mark.parametrize(
    "path",
    shared_models(
        "zoo/bert.*nnx",
        "zoo/shufflenet_v2.circle",
        "quantized/unet*",
        "wild/*kv_cache*",
        "wild/*okay_nabu*",
        "wild/*string*",
        "wild/*dilated_conv*",
        "wild/*movie_review*",
        "wild/tflm__transpose_conv0*",
    ),
)
def test_real_model_keeps_its_interface_and_answers(path, tmp_path):
    status, note = check_model(path, tmp_path, stage)
    assert status == "same", note


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(%x: f32[100000, 100000]) { -%x }", "are seeded"),
        ("(%x: f32) { sum(fill([100000, 100000], %x), [0, 1]) }", "past the limit of 2 GiB"),
    ],
)
def test_tiny_model_of_huge_tensors_is_not_run(text, reason):
    module = circleopt.parse(f"def @main{text}")
    assert reason in verify(module, module).reason


def test_progress_names_each_runtime_and_kind_of_input():
    steps = []
    assert verify(of(op.Neg, 4), of(op.Neg, 4), progress=steps.append).ok
    assert {"verifying on XNNPACK: inputs of [4]", "verifying on LiteRT: large values"} < {*steps}


def test_further_inputs_are_left_out_when_time_is_short(monkeypatch):
    monkeypatch.setattr(reference, "_EXTRA_SHARE", 0)
    verdict = verify(of(op.Neg, 64), of(op.Neg, 64))
    assert (verdict.ok, verdict.calls) == (True, 4)
    assert "to end within 120 s" in verdict.warnings[0]


def test_only_commands_that_run_a_model_need_litert(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    a, b = saved(of(op.Neg, 2), tmp_path / "a.tflite"), tmp_path / "b.tflite"
    for arguments in ([a, b], ["check", a], ["inspect", a], ["diff", a, a], ["print", a]):
        assert cli(*arguments)[0] == 0
    for arguments in (["verify", a, b], ["bench", a], [a, b, "--verify"]):
        status, _, err = cli(*arguments)
        assert (status, "needs the ai-edge-litert package" in err) == (2, True)
