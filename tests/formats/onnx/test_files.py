"""The interface, external data, and files that cannot be converted."""

import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

import circleopt
from circleopt.errors import CircleOptError, ModelError, UsageError
from tests.formats.onnx.support import (
    assert_matches,
    assert_refused,
    floats,
    load,
    model_of,
    one_node,
)
from tests.support import assert_same_values, cli, run, to_bytes

PORTS = """(int64[batch,2] b, float[batch,?] a, bool[] unused, float[2] w)
    => (float[batch,width] z, int64[batch,2] same, float[batch,width] again, float[2] fixed) {
    inner = Relu(a) z = Neg(inner) same = Identity(b) again = Identity(z) fixed = Exp(w)
}"""


@pytest.mark.parametrize("name", ["out.circle", "out.tflite", "out.ctxt"])
@pytest.mark.parametrize("level", ["-O0", "-O1"])
def test_the_interface_is_kept(tmp_path, name, level):
    onnx.save(model_of(PORTS, w=floats(2)), tmp_path / "model.bin")
    assert cli(tmp_path / "model.bin", tmp_path / name, level)[0] == 0
    module = circleopt.load(tmp_path / name)
    ports = [f"{n.name}: {n.type}" for n in (*module.main.inputs[:2], *module.main.outputs)]
    assert ports == [
        *("b: i64[batch, 2]", "a: f32[batch, ?]", "z: f32[batch, width]", "same: i64[batch, 2]"),
        *("again: f32[batch, width]", "fixed: f32[2]"),
    ]
    (signature,) = module.signatures
    assert list(signature.inputs) == ["b", "a", "unused"]
    assert list(signature.outputs) == ["z", "same", "again", "fixed"]


def test_tensors_keep_their_names_and_no_two_share_one():
    model = model_of(
        "(float[1,2,4,4] x) => (float[] y) { a = Conv(x, w) b = Conv(a, w) y = Softsign(b) }",
        w=floats(2, 2, 3, 1)[:, :, :1],
    )
    graph = load(model).main
    names = [node.name for node in graph.nodes if node not in graph.outputs]
    assert {"x", "a", "b", "y"} < set(names) and len(set(names)) == len(names)


def test_axes_are_frozen_by_name_or_by_shape():
    model = model_of(PORTS, w=floats(2))
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    assert str(load(model).main.inputs[1].type) == "f32[batch, past_1]"
    assert load(model, dims={"batch": 4, "past + 1": 5}).main.outputs[0].type.shape == (4, 5)
    assert load(model, input_shapes={"a": [3, 7]}).main.inputs[0].type.shape == (3, 2)
    with pytest.raises(UsageError, match="did you mean 'batch'"):
        load(model, dims={"bach": 1})
    with pytest.raises(UsageError, match="cannot become"):
        load(model, input_shapes={"a": [3]})


def test_nodes_may_come_in_any_order_and_dead_ones_do_not_matter():
    module = load(model_of("(float[2] x) => (float[2] y) { y = Neg(a) d = own.Odd(x) a = Abs(x) }"))
    assert run(module, [np.float32([1, -2])])[0].tolist() == [-1, -2]


def test_a_sparse_initializer():
    model = model_of("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(floats(2), "w"), np.array([1, 2])
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2, 2])
    model.graph.sparse_initializer.append(sparse)
    assert_matches(model)


def test_recognizing_a_model_does_not_import_onnx():
    code = (
        "import sys; from circleopt.formats.onnx import recognizes as r\n"
        "print(r(bytes([8, 8, 18, 7])), r(b'def'), 'onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False False\n"


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights are in weights.bin beside it."""
    text = "(float[1,8] x) => (float[1,8] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model = model_of(text, v=floats(8, 8), w=floats(8, 8, seed=1))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[1].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data(external):
    x = floats(1, 8)
    assert_same_values(
        run(circleopt.load(external), [x]), [x @ floats(8, 8) @ floats(8, 8, seed=1)]
    )
    with pytest.raises(ModelError, match="loaded by its path"):
        circleopt.load(external.read_bytes())


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, '"gone.bin" is missing'),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "{absolute}"}, "outside the model's folder"),
        ({"location": "a\0b"}, 'tensor "w"'),
        ({"offset": "300"}, "has 512 bytes, too few"),
        ({"offset": "-256"}, "too few"),
        ({"offset": "soon"}, 'tensor "w"'),
        ({"length": "8"}, "it has 8 bytes"),
    ],
)
def test_bad_external_data(external, entries, message):
    outside = external.parents[1] / "outside.bin"
    outside.write_bytes(bytes(512))
    external.with_name("link.bin").symlink_to(outside)
    relocate(external, **{key: value.format(absolute=outside) for key, value in entries.items()})
    with pytest.raises(ModelError, match=message):
        circleopt.load(external)


def test_unsupported_operators_are_reported_together_and_nothing_is_written(tmp_path):
    model = model_of("""(float[3,3] x) => (float[] y) {
        [first] a = own.Odd(x) b = own.Odd(a) [det] c = TfIdfVectorizer(b)
        [drop] d = Dropout(x, "", on) y = Add(c, d)
    }""", on=True)  # fmt: skip
    model.graph.node[0].name = "first\x1b[2J"
    onnx.save(model, tmp_path / "model.onnx")
    status, _, err = cli(tmp_path / "model.onnx", tmp_path / "out.tflite")
    assert status == 2 and not (tmp_path / "out.tflite").exists() and "\x1b" not in err
    assert 'own.Odd (2 nodes, such as "first\\x1b[2J"): there is no lowering' in err
    assert 'TfIdfVectorizer (1 node, "det")' in err
    assert 'Dropout (1 node, "drop"): it is in training mode' in err


def test_operators_behind_refused_ones_and_ports_are_reported_too():
    model = model_of(
        """(float[1,2,H] x, string[2] words) => (float[] y, int64[] count) {
            a = own.Odd(x)
            b = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER">(a)
            c = Pad<mode="fancy">(b, pads)
            y = MatMul(c, matrix)
            count = Size(words)
        }""",
        pads=[0] * 6,
        matrix=floats(5, 5),
    )
    with pytest.raises(ModelError) as caught:
        load(model)
    port, _, *operators = str(caught.value).splitlines()
    assert port.startswith('input "words": the element type string is not supported; export')
    assert [line.split()[0] for line in operators] == ["own.Odd", "MaxPool", "Pad"]
    assert "as a function" in operators[0] and "--dim H=SIZE" in operators[1]


def test_a_guessed_type_brings_no_reasons_of_its_own():
    body = "a = own.Odd(x) b = Gather(x, a) y = MatMul(a, matrix)  z = ReduceSum(x, a)"
    text = f"(float[2,3] x) => (float[] y, float[] b, float[] z) {{ {body} }}"
    with pytest.raises(ModelError) as caught:
        load(model_of(text, matrix=floats(5, 5)))
    assert [problem.op for problem in caught.value.problems] == ["own.Odd"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle through"),
        ("y = Neg(nowhere)", '"nowhere" is read, but nothing gives it'),
        ("y = Neg(x) y = Abs(x)", "two nodes give"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Add(x, huge)", "f32 and i64"),
        ("y = Gather(x, x)", "cannot be of type float"),
        ("y = Gather(x, huge)", "out of range"),
        ("y = Neg<hard=1>(x)", 'no attribute "hard"'),
        ('y = Softmax<axis="last">(x)', "must be of type INT"),
        ("y = Softmax<axis=5>(x)", "axis 5 is out of range"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = MatMul(x, x)", "inner sizes"),
        ("y = Shape(x)", "declared as float"),
        ("y = ConstantOfShape(huge)", "cannot have the size"),
        ("y = Tile(x, huge)", "cannot have the size"),
        ("a = Cast<to=7>(x) y = ReduceSum(x, a)", "'axes' must be a constant"),
        ('y = Pad<mode="fancy">(x, pads)', "mode='fancy' is not supported"),
    ],
)
def test_malformed_graphs_are_refused_with_the_cause(body, message):
    text = f"(float[2,3] x) => (float[] y) {{ {body} }}"
    assert_refused(model_of(text, huge=[1 << 30, 1 << 30], pads=[0] * 4), message)


def test_absurd_sizes_and_versions():
    model = one_node("Add", [2], 20, floats(2))
    model.graph.initializer[0].dims[0] = 1 << 30
    assert_refused(model, "it has 8 bytes")
    model.graph.initializer[0].dims[0] = -2
    assert_refused(model, "cannot have the size")
    assert_refused(one_node("Neg", [1 << 40]), 'input "x": a tensor cannot have the size')
    assert_refused(one_node("Add", [2], 6, floats(2)), "opset 6 is too old")
    assert_refused(one_node("Neg", [2], 999), "upgrade the onnx package")


def test_damaged_files_give_errors_of_ours():
    model = model_of(
        """(float[N,2,6,6] x) => (float[] y) {
            a = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w) b = MaxPool<kernel_shape=[2,2]>(a)
            c = Resize<mode="linear">(b, "", scales) s = Shape(c) d = Reshape(c, s)
            e = Transpose<perm=[0,2,3,1]>(d) y = Softsign(e)
        }""",
        w=floats(1, 2, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    data, rng, refused = model.SerializeToString(), random.Random(0), 0
    for size in range(8, len(data) - 20, 7):
        with pytest.raises(ModelError, match="truncated"):
            circleopt.load(data[:size])
    for _ in range(600):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 0x7F, 0xFF, rng.randrange(256)])
        try:
            to_bytes(circleopt.load(damaged))
        except CircleOptError:
            refused += 1
    assert 100 < refused < 600
