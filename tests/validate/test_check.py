"""`circleopt check`: each kind of fault, with its place."""

import json
import math

import pytest

import circleopt
from circleopt import CircleOptWarning, Type, nodes, validate
from circleopt.driver.check import check
from circleopt.errors import InternalError, ModelError
from tests.formats.flatbuffer.bindings import Draft, small
from tests.formats.flatbuffer.test_round_trip import sparse
from tests.support import cli, model, shared_models, tensor, to_bytes


def change(subject, **fields):
    assert fields.keys() <= vars(subject).keys()
    vars(subject).update(fields)


def operator(draft, index, **fields):
    change(draft.graph.operators[index], **fields)


def quantize(draft, scale, zero_point, axis=0):
    quantization = draft.make("QuantizationParameters", scale=scale, zeroPoint=zero_point)
    quantization.quantizedDimension = axis
    draft.const("q", [[1, 2, 3]] * 2, "i8", quantization=quantization)


def sign(draft, *ports, key="go", subgraph=0):
    inputs = [draft.make("TensorMap", name=name, tensorIndex=index) for name, index in ports]
    signature = draft.make("SignatureDef", inputs=inputs, signatureKey=key, subgraphIndex=subgraph)
    draft.model.signatureDefs = [*(draft.model.signatureDefs or ()), signature]


def dense(draft, dtype="f32", bias=(1, 2)):
    operands = [0, draft.const("w", [[1] * 4] * 2, dtype), draft.const("b", bias)]
    draft.op("FULLY_CONNECTED", operands, [draft.output("z", [6, 2])])


def loop(draft, body_inputs=1, verdict="bool", body=2, dtype="f32"):
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": body}
    draft.op("WHILE", [0], [draft.output("last", [2, 3, 4])], "WhileOptions", **options)
    draft.subgraph("cond")
    draft.input("v", [2, 3, 4])
    draft.output("go", [], verdict, buffer=draft.buffer(bytes(1 if verdict == "bool" else 4)))
    draft.subgraph("body")
    draft.graph.outputs = [draft.input(f"v{i}", [2, 3, 4], dtype) for i in range(body_inputs)]


def bad_sparse(draft):
    index = sparse(draft)
    draft.graph.tensors[index].sparsity.dimMetadata[1].arrayIndices.values = [1, 2]


def bad_perm(draft):
    operator(draft, 0, inputs=[0, draft.const("twice", [0, 2, 2], "i32")])


def short_buffer(draft):
    change(draft["c"], buffer=draft.buffer(bytes(8)))


def stale_shape(draft):
    change(draft["t"], shape=[2, 3, 4])


TRANSPOSE, ADD, RELU = (
    f'subgraph 0, operator {i} ({op} "{name}")'
    for i, (op, name) in enumerate([("TRANSPOSE", "t"), ("ADD", "sum"), ("RELU", "y")])
)
FAULTS = {
    f"{ADD}: input tensor 99 is out of range": lambda d: operator(d, 1, inputs=[2, 99]),
    'operator 1 ("sum"): opcode 9 is out of range': lambda d: operator(d, 1, opcodeIndex=9),
    "subgraph 0: output tensor 6 is out of range": lambda d: change(d.graph, outputs=[6]),
    'tensor "c": buffer 9 is out of range': lambda d: change(d["c"], buffer=9),
    "metadata buffer 9 is out of range": lambda d: change(d.model, metadataBuffer=[9]),
    f"{ADD}: it is in a cycle, of operators [1, 2]": lambda d: operator(d, 1, inputs=[2, 5]),
    f"{RELU}: it is in a cycle": lambda d: operator(d, 2, inputs=[5]),
    'operator 0 (ADD "sum"): it is out of order': lambda d: d.graph.operators.insert(
        0, d.graph.operators.pop(1)
    ),
    'operator 3 (NEG "t"): it writes tensor 2, which already has a source': lambda d: d.op(
        "NEG", [0], [2]
    ),
    f'{ADD}: input 1 ("c") has no content': lambda d: change(d["c"], buffer=0),
    'tensor "c": buffer 3 is too short: f32[3] needs 12 bytes, it has 8': short_buffer,
    'tensor "c": its buffer has 64 bytes': lambda d: change(d["c"], buffer=d.buffer(bytes(64))),
    'tensor "s": the buffer does not hold 1 strings': lambda d: d.tensor(
        "s", [1], "string", buffer=d.buffer(bytes(16))
    ),
    'tensor "sparse": its sparsity does not describe f32[2, 2]': bad_sparse,
    'tensor "z": it is an output, but nothing writes it': lambda d: d.output("z", [1]),
    f"{ADD}: its version is 0": lambda d: change(d.model.operatorCodes[1], version=0),
    "it has no custom code": lambda d: d.op("CUSTOM", [0], []),
    "it has 2 inputs, but a values_count of 3": lambda d: d.op(
        "PACK", [3, 3], [d.output("z", [2, 3])], "PackOptions", valuesCount=3
    ),
    f"{ADD}: it has 1 inputs, and takes 2": lambda d: operator(d, 1, inputs=[2]),
    f"{ADD}: input 1 is left out": lambda d: operator(d, 1, inputs=[2, -1]),
    f"{RELU}: it has 2 outputs": lambda d: operator(d, 2, outputs=[5, d.tensor("more", [1])]),
    f"{ADD}: its operands' types differ: f32 and i32": lambda d: change(d["c"], type=2),
    f"{TRANSPOSE}: its perm must hold integers, not f32[3]": lambda d: change(d["perm"], type=0),
    f"{TRANSPOSE}: its perm is i64[3]": lambda d: operator(
        d, 0, inputs=[0, d.const("wide", [0, 2, 1], "i64")]
    ),
    f"{TRANSPOSE}: perm [0, 2, 2] does not reorder 3 axes": bad_perm,
    f"{TRANSPOSE}: its result is declared as f32[2, 3, 4], but is f32[2, 4, 3]": stale_shape,
    f"{RELU}: its result is declared as i32[2, 4, 3], but is f32": lambda d: change(d["y"], type=2),
    'tensor "x": its shape [2, 3, 4] contradicts its shape signature': lambda d: change(
        d["x"], shapeSignature=[-1, 5, 4]
    ),
    "its bias has 3 values for 2 output channels": lambda d: dense(d, bias=(1, 2, 3)),
    "its filter is i8[2, 4], without quantization": lambda d: dense(d, "i8"),
    'tensor "q": its quantization has 2 scales and 1 zero': lambda d: quantize(d, [1, 1], [0]),
    "2 quantization scales for the 3 of axis 1": lambda d: quantize(d, [1, 1], [0, 0], 1),
    "quantized dimension 2 is out of range": lambda d: quantize(d, [1, 1], [0, 0], 2),
    "has the scale -1": lambda d: quantize(d, [-1], [0]),
    "has the scale nan": lambda d: quantize(d, [1, math.nan], [0, 0]),
    "zero point 128 is out of range for i8": lambda d: quantize(d, [1], [128]),
    "signature 'go': tensor 2 is not among its subgraph's inputs": lambda d: sign(d, ("a", 2)),
    "signature 'go': subgraph 1 is out of range": lambda d: sign(d, subgraph=1),
    "several signatures have the key 'go'": lambda d: (sign(d, ("a", 0)), sign(d, ("a", 0))),
    "several inputs are named 'a'": lambda d: sign(d, ("a", 0), ("a", d.input("x2", [1]))),
    "(WHILE \"last\"): it passes 1 inputs to 'body', which takes 2": lambda d: loop(
        d, body_inputs=2
    ),
    '(WHILE "last"): its condition is i32[], but must be bool': lambda d: loop(d, verdict="i32"),
    "for 'body', input 0 is f32, where i32 is expected": lambda d: loop(d, dtype="i32"),
    '(WHILE "last"): subgraph 3 is out of range': lambda d: loop(d, body=3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_fault_is_listed_once_with_its_place(message, tmp_path):
    draft = small()
    FAULTS[message](draft)
    (path := tmp_path / "model.tflite").write_bytes(bytes(draft))
    status, out, _ = cli("check", path)
    assert (status, out.splitlines()[1:]) == (1, [f"{path}: 1 problem"])
    assert message in out


def test_sound_model_is_ok(tmp_path):
    draft = small()
    dense(draft), sparse(draft), quantize(draft, [1, 2], [0, 0]), sign(draft, ("a", 0)), loop(draft)
    (path := tmp_path / "model.tflite").write_bytes(bytes(draft))
    assert cli("check", path) == (0, f"{path}: ok\n", "")
    assert json.loads(cli("check", path, "--json")[1]) == {"ok": True, "problems": []}


def test_faults_of_the_file_and_of_the_graph_are_listed_together(tmp_path):
    draft = small()
    short_buffer(draft), bad_perm(draft), operator(draft, 2, inputs=[77])
    (path := tmp_path / "model.tflite").write_bytes(bytes(draft))
    status, out, _ = cli("check", path, "--json")
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False)
    assert [(p["operator"], p["name"]) for p in report["problems"]] == [
        (None, "c"),
        (0, "t"),
        (2, "y"),
    ]
    assert report["problems"][1] == {
        "subgraph": 0,
        "operator": 0,
        "op": "TRANSPOSE",
        "name": "t",
        "reasons": ["perm [0, 2, 2] does not reorder 3 axes"],
    }


def test_subgraph_that_calls_itself():
    draft = small()
    loop(draft, body=0)
    assert "subgraph 0: it calls itself" in str(check(bytes(draft)).problems[0])


def test_stale_shape_behind_a_computed_reshape():
    draft = Draft()
    x, like = draft.input("x", [6]), draft.input("like", [2, 3])
    draft.op("SHAPE", [like], [sizes := draft.tensor("sizes", [2], "i32")])
    draft.op("RESHAPE", [x, sizes], [draft.output("y", [3, 2])])
    assert "declared as f32[3, 2], but is f32[2, 3]" in str(check(bytes(draft)).problems[0])


def test_checking_leaves_the_module_as_it_was():
    draft = small()
    stale_shape(draft)
    module = circleopt.load(bytes(draft))
    before = to_bytes(module)
    assert not check(module).ok
    assert to_bytes(module) == before


ODDITIES = {
    "quantized dimension 3": lambda d: quantize(d, [1], [0], 3),
    "it has MulOptions": lambda d: d.op("NEG", [3], [d.output("z", [3])], "MulOptions"),
    "has the scale 0": lambda d: quantize(d, [0], [0]),
    "schema version is 2": lambda d: change(d.model, version=2),
    "declared as f32[]": lambda d: change(d["t"], shape=[]),
    "several inputs are named 'x'": lambda d: d.input("x", [1]),
    "fused activation TANH": lambda d: change(
        d.graph.operators[1].builtinOptions, fusedActivationFunction=4
    ),
}


@pytest.mark.parametrize("message", ODDITIES)
def test_oddity_is_a_warning_and_still_optimizes(message, tmp_path):
    draft = small()
    ODDITIES[message](draft)
    (path := tmp_path / "model.tflite").write_bytes(bytes(draft))
    status, out, err = cli("check", path)
    assert (status, out) == (0, f"{path}: ok, 1 warning\n")
    assert err.startswith("warning: ") and message in err
    assert cli(path, tmp_path / "out.tflite")[0] == 0


@pytest.mark.parametrize("path", shared_models("*/*.tflite", "*/*.circle"))
def test_real_file_is_ok(path):
    assert check(path).problems == []


def test_operators_out_of_order_are_sorted_with_a_warning():
    draft = small()
    draft.graph.operators.reverse()
    with pytest.warns(CircleOptWarning, match="out of order.*sorted"):
        assert check(to_bytes(circleopt.load(bytes(draft)))).ok


def spoil(module):
    module.main.set_type(module.main.outputs[0].x, Type("f32", [7]))


def test_guard_takes_a_new_fault_for_our_bug():
    x = tensor(2, 3)
    module = model(x, nodes.Relu(x))
    with pytest.raises(InternalError, match=r"malformed.*f32\[7\]"), validate.guarding(module):
        spoil(module)


def test_guard_lets_a_fault_through_that_the_input_had():
    draft = small()
    quantize(draft, [-1], [0])
    module = circleopt.load(bytes(draft))
    with pytest.warns(CircleOptWarning, match="scale -1"), validate.guarding(module):
        module.main.describe(next(n for n in module.main.nodes if n.name == "q"), name="moved")
    assert not check(module).ok


def test_guard_refuses_a_model_without_meaning_unless_told():
    draft = small()
    bad_perm(draft)
    module = circleopt.load(bytes(draft))
    with pytest.raises(ModelError, match="does not reorder"), validate.guarding(module):
        pass
    with pytest.warns(match="does not reorder"), validate.guarding(module, refuse=False):
        pass


def test_target_s_rejections_are_problems(tmp_path):
    x = tensor(2, 3)
    circleopt.save(model(x, nodes.Sin(x, name="y")), path := tmp_path / "model.tflite")
    assert cli("check", path)[0] == 0
    status, out, _ = cli("check", path, "--target", "ethos-u55", "--json")
    (problem,) = json.loads(out)["problems"]
    assert (status, problem["op"], problem["fixable"]) == (1, "SIN", False)
    assert check(path, target="ethos-u55").rejections[0].reasons == tuple(problem["reasons"])
    assert "1 x SIN" in cli("check", path, "--target", "ethos-u55")[1]
