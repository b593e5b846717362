"""Fixed-shape forms of one model, as signatures that share their weights."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import circleopt
from circleopt.errors import UsageError
from tests.formats.onnx.support import expected_of, feed, floats, load, model_of
from tests.support import assert_same_values, cli, to_bytes

WEIGHTS = floats(256, 256) / 16
FORMS = {"prefill": {"new": 4, "past": 0}, "decode": {"new": 1, "past": 4}}


def decoder():
    return model_of(
        """(float[1,new,256] x, float[1,past,256] cache) => (float[] y, float[] kept) {
            n = Mul(x, gain) k = MatMul(n, w) kept = Concat<axis=1>(cache, k)
            t = Transpose<perm=[0,2,1]>(kept) s = MatMul(x, t) y = Softmax(s)
        }""",
        w=WEIGHTS,
        gain=1 + floats(256) / 8,
    )


def test_each_form_answers_as_the_model_and_the_weights_are_stored_once(tmp_path):
    model, source, out = decoder(), tmp_path / "m.onnx", tmp_path / "m.tflite"
    onnx.save(model, source)
    flags = ["--signature", "prefill:new=4,past=0", "--signature", "decode: new=1, past=4"]
    assert cli(source, out, *flags, "--verify")[0] == 0
    assert out.stat().st_size < 1.1 * WEIGHTS.nbytes
    module, interpreter = circleopt.load(out), Interpreter(str(out))
    assert [signature.key for signature in module.signatures] == list(FORMS)
    assert all(n.type.static_shape for g in module.graphs for n in g.inputs + g.outputs)
    assert not any(n.code == "MUL" for g in module.graphs for n in g.nodes)
    for name, sizes in FORMS.items():
        x, cache = feed(model, **sizes)
        results = interpreter.get_signature_runner(name)(x=x, cache=cache)
        assert_same_values([results["y"], results["kept"]], expected_of(model, [x, cache]))


def test_a_model_without_a_signature_or_axis_names():
    module = circleopt.parse("def @main(%x: f32[?, 3]) { tanh(%x) }")
    circleopt.optimize(module, signatures={"one": {"batch": 1}, "many": {"batch": 8}})
    circleopt.convert(module, "tflite")
    runner = Interpreter(model_content=to_bytes(module)).get_signature_runner("many")
    x = floats(8, 3)
    assert_same_values(list(runner(x=x).values()), [np.tanh(x)])
    assert [graph.outputs[0].type.shape for graph in module.graphs] == [(1, 3), (8, 3)]


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        ({"a": {"now": 1}}, "new"),
        ({"a": {"new": -1}}, "cannot have size -1"),
        ({"": {"new": 1}}, "name of a signature"),
    ],
)
def test_bad_forms_change_nothing(forms, message):
    module = load(decoder())
    before = to_bytes(module)
    with pytest.raises(UsageError, match=message):
        circleopt.optimize(module, signatures=forms)
    assert to_bytes(module) == before


@pytest.mark.parametrize(
    "texts", [["decode"], ["decode:new"], ["a:new=1,new=2"], ["a:new=1", "a:new=2"]]
)
def test_bad_flags(texts, tmp_path):
    onnx.save(decoder(), tmp_path / "m.onnx")
    flags = [word for text in texts for word in ("--signature", text)]
    status, _, error = cli(tmp_path / "m.onnx", tmp_path / "m.tflite", *flags)
    assert status == 2 and "signature" in error and not (tmp_path / "m.tflite").exists()
