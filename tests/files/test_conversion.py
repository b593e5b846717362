"""Between the formats, from old and newer schemas, and what a rewrite does to a file's indices."""

import struct

import flatbuffers
import numpy as np
import pytest
from circle_schema.v0_4 import circle as old_circle

import circleopt
from circleopt import CircleOptError, CircleOptWarning, nodes
from circleopt.nodes import Act, RoPEMode, i32
from tests.formats.flatbuffer.bindings import Draft, circle, described, small, tfl, unpack
from tests.formats.flatbuffer.test_round_trip import blockwise
from tests.support import assert_same_values, model, random_inputs, run, tensor, to_bytes, weights


def converted(draft, format):
    return to_bytes(circleopt.load(bytes(draft)), format)


def test_there_and_back_changes_nothing():
    there = converted(small(), "circle")
    assert (there[4:8], unpack(there).version) == (b"CIR0", 0)
    assert described(converted(there, "tflite")) == described(bytes(small()))


def test_codes_that_differ_between_the_schemas_are_translated():
    draft = Draft()
    scales = draft.const("scales", [[0.5, 0.25]], "f16")
    draft.op("DEQUANTIZE", [blockwise(draft, "w", scales)], [draft.output("y", [1, 4])])
    draft["w"].type = tfl.TensorType.UINT4
    draft.graph.debugMetadataIndex = 2
    graph = unpack(converted(draft, "circle")).subgraphs[0]
    (w,) = (tensor for tensor in graph.tensors if tensor.name == b"w")
    assert w.type == circle.TensorType.TensorType.UINT4
    assert type(w.quantization.details).__name__ == "BlockwiseQuantizationT"
    assert graph.debugMetadataIndex == 2


def assert_expands(x, y, reference):
    module = model(x, y)
    (values,) = feed = random_inputs(module)
    content = to_bytes(module, "tflite")
    assert_same_values(run(content, feed), [reference(values.astype(float)).astype(np.float32)])
    assert circleopt.load(content).main.outputs[0].name == "y"
    assert module.main.outputs[0].x is y


@pytest.mark.parametrize("activation", [Act.NONE, Act.RELU6])
@pytest.mark.parametrize(
    ("shape", "space", "per_channel"),
    [((2, 4, None, 3), (1, 2), (3,)), ((2, 3, 5), (2,), (3, 1)), ((2, 3, 3), (2,), (3, 1))],
)
def test_instance_norm_expands(shape, space, per_channel, activation):
    x, gamma, beta = tensor(*shape), weights(3), weights(3, seed=1)

    def reference(v):
        normal = (v - v.mean(space, keepdims=True)) / np.sqrt(v.var(space, keepdims=True) + 0.5)
        result = normal * gamma.array.reshape(per_channel) + beta.array.reshape(per_channel)
        return result.clip(0, 6) if activation else result

    fields = {"epsilon": 0.5, "fused_activation_function": activation, "name": "y"}
    assert_expands(x, nodes.InstanceNorm(x, gamma, beta, **fields), reference)


def test_rms_norm_expands():
    x, gamma = tensor(2, None, 4), weights(4)
    assert_expands(
        x,
        nodes.RmsNorm(x, gamma, epsilon=0.5, name="y"),
        lambda v: v / np.sqrt((v * v).mean(-1, keepdims=True) + 0.5) * gamma.array,
    )


@pytest.mark.parametrize(
    ("mode", "partners", "signs"),
    [
        (RoPEMode.GPT_NEOX, [2, 3, 0, 1], [-1, -1, 1, 1]),
        (RoPEMode.GPT_J, [1, 0, 3, 2], [-1, 1, -1, 1]),
    ],
)
def test_rope_expands(mode, partners, signs):
    x, sin, cos = tensor(1, 2, 3, 4), weights(1, 1, 3, 4), weights(1, 1, 3, 4, seed=1)
    assert_expands(
        x,
        nodes.RoPE(x, sin, cos, mode=mode, name="y"),
        lambda v: v * cos.array + v[..., partners] * signs * sin.array,
    )


def gru(draft):
    draft.op(-5, [0] * 6, [draft.output("z", [1])], "GRUOptions")


def quantized_norm(draft):
    draft.op(-6, [draft.input("q", [4], "i8")] * 2, [draft.output("z", [4], "i8")])


def shuffled(draft):
    operands = [0, draft.const("w", [[1] * 4]), -1]
    draft.op(9, operands, [draft.output("z", [6, 1])], "FullyConnectedOptions", weightsFormat=127)


@pytest.mark.parametrize(
    ("schema", "spoil", "named"),
    [
        (circle, gru, r'GRU "z".*TFLite has no such operator'),
        (circle, quantized_norm, "RMS_NORM"),
        (circle, shuffled, "TFLite cannot hold .*SHUFFLED16x1FLOAT32"),
        (circle, lambda d: setattr(d["c"], "type", -2), "TFLite cannot hold .*GGML_Q4_0"),
        (circle, lambda d: setattr(d["c"], "compressionType", 1), "hold Tensor.compression_type"),
        (tfl, lambda d: setattr(d["c"], "type", 19), "Circle cannot hold .*INT2"),
    ],
)
def test_what_the_other_format_lacks_is_refused_by_name(schema, spoil, named, tmp_path):
    draft = small(schema)
    spoil(draft)
    module = circleopt.load(bytes(draft))
    with pytest.raises(CircleOptError, match=named):
        circleopt.save(module, tmp_path / ("out.circle" if schema is tfl else "out.tflite"))
    assert not list(tmp_path.iterdir())


def test_old_circle_operator_is_a_negative_byte_alone():
    draft = small(old_circle)
    draft.graph.dataFormat = 1
    vector = draft.const("vector", [1, 1, 1])
    draft.op(-2, [0, vector, vector], [draft.output("z", [2, 3, 4])], "InstanceNormOptions")
    draft.model.operatorCodes[-1].builtinCode = 0
    module = circleopt.load(bytes(draft))
    assert isinstance(module.main.outputs[1].x, nodes.InstanceNorm)
    assert old_circle.Model.Model.GetRootAs(to_bytes(module), 0).Subgraphs(0).DataFormat() == 1


@pytest.mark.parametrize("schema", [old_circle, circle], ids=["0.4", "0.10"])
@pytest.mark.parametrize("seeds", [(-7, 9), (5, 0), (0, 6)])
def test_seeds_of_either_width(schema, seeds):
    draft = Draft(schema)
    shape, y = draft.const("shape", [2], "i32"), draft.output("y", [2])
    draft.op("RANDOM_UNIFORM", [shape], [y], "RandomOptions", seed=seeds[0], seed2=seeds[1])
    options = unpack(converted(draft, "circle")).subgraphs[0].operators[0].builtinOptions
    assert (options.seed, options.seed2) == seeds


class NewerOptions:
    def Pack(self, builder: flatbuffers.Builder):
        builder.StartObject(6)
        builder.PrependInt8Slot(0, 1, 0)
        builder.PrependInt32Slot(5, 42, 0)
        return builder.EndObject()


def from_the_future():
    draft = small()
    draft.graph.operators[1].builtinOptions = NewerOptions()
    return bytes(draft)


def test_unknown_field_is_refused_by_table_and_slot():
    with pytest.raises(CircleOptError, match="AddOptions .* slot 5.*--drop-unknown-fields"):
        circleopt.load(from_the_future())


def test_unknown_field_is_dropped_when_asked():
    with pytest.warns(CircleOptWarning, match="AddOptions .* slot 5; dropped"):
        module = circleopt.load(from_the_future(), drop_unknown_fields=True)
    assert module.main.operators()[1].fused_activation_function is Act.RELU


def test_unknown_options_table_is_refused():
    draft = small()
    draft.graph.operators[1].builtinOptionsType = 200
    with pytest.raises(CircleOptError, match="Operator has the unknown table number 200 in slot 4"):
        circleopt.load(bytes(draft))


def versions(content):
    names = {code: name for name, code in vars(tfl.BuiltinOperator).items()}
    return {names[code.builtinCode]: code.version for code in unpack(content).operatorCodes}


def test_new_operators_get_the_version_that_they_need():
    x = tensor(1, 2, 3, 4, 5)
    y = nodes.BroadcastTo(nodes.Transpose(x, i32([0, 2, 1, 3, 4])), i32([2, 3, 2, 4, 5]))
    q = tensor(4, dtype="i8", name="q", scale=0.5)
    content = to_bytes(model([x, q], [y, nodes.Add(q, q)]), "tflite")
    assert versions(content) == {"TRANSPOSE": 4, "BROADCAST_TO": 2, "ADD": 2}


def test_circle_versions_that_litert_would_refuse_are_raised():
    draft = Draft(circle)
    operands = [draft.input("x", [1]), draft.const("shape", [3], "i32")]
    draft.op("BROADCAST_TO", operands, [draft.output("y", [3])])
    assert versions(converted(draft, "circle")) == {"BROADCAST_TO": 1}
    assert run(converted(draft, "tflite"), [np.float32([2])])[0].tolist() == [2, 2, 2]


def test_changed_operator_gets_a_new_version_and_the_others_keep_theirs():
    draft = small()
    for opcode in draft.model.operatorCodes:
        opcode.version = 2
    module = circleopt.load(bytes(draft))
    add = module.main.operators()[1]
    module.main.replace(add, add.with_fields(fused_activation_function=Act.RELU6))
    assert versions(to_bytes(module)) == {"TRANSPOSE": 2, "ADD": 1, "RELU": 2}


def metadata_after(name, content, change):
    draft = small()
    draft.metadata(name, content)
    module = circleopt.load(bytes(draft))
    change(module.main, *module.main.operators())
    result = circleopt.load(to_bytes(module))
    return {entry.name: bytes(entry.data) for entry in result.metadata}.get(name)


def drop_the_add(graph, transpose, add, relu):
    graph.replace(add, transpose)


def words(*values):
    return struct.pack(f"<{len(values)}I", *values)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("ONE_op_table", words(3, 0, 1, 7, 1, 1, 8, 2, 2, 5, 6), words(2, 0, 1, 7, 1, 2, 5, 6)),
        ("model_control_dependencies", bytes([1, 1, 2, 0, 2, 0, 4]), bytes([1, 1, 1, 0, 2])),
    ],
)
def test_metadata_that_indexes_operators_is_remapped(name, before, after):
    assert metadata_after(name, before, drop_the_add) == after


@pytest.mark.parametrize(
    "name", ["OfflineMemoryAllocation", "ONE_execution_plan_table", "ONE_op_table"]
)
def test_metadata_that_cannot_follow_is_dropped_with_a_warning(name):
    plan = words(9, 1, 6, *range(6))
    assert metadata_after(name, plan, lambda *_: None) == plan
    with pytest.warns(CircleOptWarning, match=f"{name}.*dropped"):
        assert metadata_after(name, plan, drop_the_add) is None


def test_tensors_keep_their_indices_under_a_memory_plan():
    draft = small()
    draft.graph.operators[1].inputs.reverse()
    draft.graph.inputs.insert(0, draft.tensor("last", [1]))
    draft.metadata("OfflineMemoryAllocation", words(0, 1, 7, *range(7)))
    names = [
        tensor.name.decode() for tensor in unpack(converted(draft, "tflite")).subgraphs[0].tensors
    ]
    assert names == [tensor.name for tensor in draft.graph.tensors]


def test_min_runtime_version_rises_only_for_an_operator_that_needs_it():
    def use_gelu(graph, transpose, add, relu):
        graph.replace(relu, nodes.Gelu(add))

    old, new = (release.ljust(16, b"\0") for release in (b"1.14.0", b"2.20.0"))
    assert metadata_after("min_runtime_version", old, drop_the_add) == old
    assert metadata_after("min_runtime_version", new, use_gelu) == new
    with pytest.warns(CircleOptWarning, match="from 1.14.0 to 2.9.0, for GELU"):
        assert metadata_after("min_runtime_version", old, use_gelu) == b"2.9.0".ljust(16, b"\0")


STORED_ENTRY = b'{"version":1,"subgraphs":[{"attributes":{"a":[1]},"axes":[[0,"x",["N",3,4]]]}]}'


def test_our_metadata_entry_as_version_1_stores_it():
    draft = small()
    draft["x"].shapeSignature = [-1, 3, 4]
    draft.metadata("circleopt", STORED_ENTRY)
    graph = circleopt.load(bytes(draft)).main
    assert (str(graph.inputs[0].type), graph.attributes) == ("f32[N, 3, 4]", {"a": [1]})
    assert STORED_ENTRY in converted(draft, "circle")
    draft["x"].name = "renamed by another tool"
    assert str(circleopt.load(bytes(draft)).main.inputs[0].type) == "f32[?, 3, 4]"


def test_our_metadata_entry_of_a_later_version_is_refused():
    draft = small()
    draft.metadata("circleopt", b'{"version":2}')
    with pytest.raises(CircleOptError, match="upgrade circleopt"):
        circleopt.load(bytes(draft))


def test_text_by_extension_and_back_by_content(tmp_path):
    circleopt.save(circleopt.load(bytes(small())), text := tmp_path / "model.CTXT")
    assert "def @main" in text.read_text()
    circleopt.save(circleopt.load(text.read_bytes()), binary := tmp_path / "model.tflite")
    assert described(binary.read_bytes()) == described(bytes(small()))


def test_sizes_can_be_fixed_while_loading():
    x = tensor("N", 3)
    content = to_bytes(model(x, nodes.Relu(x)))
    for sizes in ({"dims": {"N": 2}}, {"input_shapes": {"x": [2, 3]}}):
        assert circleopt.load(content, **sizes).main.outputs[0].type.shape == (2, 3)
