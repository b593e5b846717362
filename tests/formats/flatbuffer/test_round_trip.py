"""Loading and saving loses nothing, as other bindings than ours read the result."""

import io
import struct
import zipfile

import numpy as np
import pytest
import tflite
from flatbuffers import flexbuffers

import circleopt
from circleopt import nodes
from circleopt.formats.flatbuffer import writer
from circleopt.formats.flatbuffer.decode import Decoder
from circleopt.formats.flatbuffer.dialect import dialect
from circleopt.formats.flatbuffer.encode import encode
from circleopt.nodes.base import OPERATORS
from tests.formats.flatbuffer.bindings import Draft, circle, described, small, tfl, unpack
from tests.support import model, run, shared_models, tensor, to_bytes, weights

both_schemas = pytest.mark.parametrize("schema", [tfl, circle], ids=["tflite", "circle"])


def saved(content):
    return to_bytes(circleopt.load(bytes(content)))


def assert_survives(content):
    content = bytes(content)
    result = saved(content)
    assert described(result) == described(content)
    assert saved(result) == result
    assert_aligned(result)
    return result


def assert_aligned(content):
    start = np.frombuffer(content, np.uint8).ctypes.data
    read = tflite.Model.GetRootAs(content)  # Circle's buffers are laid out alike
    for buffer in map(read.Buffers, range(read.BuffersLength())):
        assert buffer.Offset() % 16 == 0
        if buffer.DataLength():
            assert (buffer.DataAsNumpy().ctypes.data - start) % 16 == 0


@pytest.mark.parametrize("path", shared_models("*/*.tflite", "*/*.circle"))
def test_real_file_survives(path):
    assert_survives(path.read_bytes())


@both_schemas
def test_small_file_survives(schema):
    assert_survives(small(schema))


def test_the_comparison_sees_a_changed_constant():
    other = small()
    other.graph.operators[1].inputs[1] = other.const("c", [1, -2, 4])
    other.graph.tensors[3].name = "unread"
    assert (
        described(bytes(other))["subgraphs"][0]["operators"]
        != (described(bytes(small()))["subgraphs"][0]["operators"])
    )


@pytest.mark.parametrize("format", ["circle", "tflite"])
def test_every_builtin_operator_has_a_typed_class(format):
    schema = dialect(format)
    codes = schema.enums["BuiltinOperator"].keys() - {"PLACEHOLDER_FOR_GREATER_OP_CODES"}
    assert codes <= OPERATORS.keys()
    paired = {OPERATORS[code].options_table for code in codes}
    tables = {*schema.enums["BuiltinOptions"], *schema.enums["BuiltinOptions2"]} - {"NONE"}
    assert not {table for table in tables - paired if schema.tables[table]}


def unusual_value(field):
    if field.vector:
        return {"u8": [1, 2], "f32": [0.5], "bool": [True]}.get(field.kind, [0, 0])
    return {"string": "text", "bool": not field.default, "f32": 1e-8}.get(field.kind, 7)


@pytest.mark.parametrize("format", ["circle", "tflite"])
def test_every_option_of_every_operator_survives(format):
    schema = dialect(format)
    tensors, operators, opcodes = [{"name": "x", "shape": [1]}], [], []
    for name, code in schema.enums["BuiltinOperator"].items():
        if (cls := OPERATORS.get(name)) is None:
            continue
        operator = {"opcode_index": len(opcodes), "outputs": [len(tensors)]}
        operator["inputs"] = [0] * len(cls.operand_names)
        if cls.options_table in schema.tables:
            options = {"table": cls.options_table}
            for field in schema.fields(cls.options_table).values():
                last = field.enum and list(schema.members(field.enum).values())[-1]
                if field.name not in cls.subgraph_options or field.vector:
                    options[field.name] = last or unusual_value(field)
            second = cls.options_table in schema.enums["BuiltinOptions2"]
            operator["builtin_options2" if second else "builtin_options"] = options
        opcodes.append({"builtin_code": code, "deprecated_builtin_code": min(code, 127)})
        opcodes[-1].update(version=3, custom_code="Mine" if name == "CUSTOM" else None)
        tensors.append({"name": name, "shape": [1]})
        operators.append(operator)
    graph = {"tensors": tensors, "operators": operators, "inputs": [0], "outputs": [1]}
    content = encode({"operator_codes": opcodes, "subgraphs": [graph], "buffers": [{}]}, schema)
    result = assert_survives(content)
    # The bindings lack deprecated fields, which our own tables have.
    before, after = (Decoder(memoryview(c), schema, False).model() for c in (content, result))
    pairs = zip(*(m["subgraphs"][0]["operators"] for m in (before, after)), strict=True)
    assert all(a.get("builtin_options") == b.get("builtin_options") for a, b in pairs)


@both_schemas
def test_what_no_pass_reads_survives(schema):
    draft = small(schema)
    draft.model.description = "made by \N{SNOWMAN}"
    draft.const("unread", [1, 2])
    draft.tensor(None, None)
    draft.tensor("state", [1, 2], isVariable=True)
    draft.tensor("list", [], variantTensors=[draft.make("VariantSubType", shape=[2], hasRank=True)])
    draft["x"].shapeSignature, draft["x"].hasRank = [-1, 3, 4], True
    draft["t"].quantization = draft.make("QuantizationParameters", min=[-1.0], max=[1e-8])
    draft["y"].shape = [9, 9]  # stale, and kept so
    draft.graph.debugMetadataIndex = draft.graph.operators[0].debugMetadataIndex = 0
    draft.graph.operators[1].mutatingVariableInputs = [False, True]
    draft.graph.operators[2].intermediates = [draft.tensor("inner", [0], "i8")]
    draft.op("NEG", [0], [draft.tensor("dead", [2, 3, 4])], version=2)
    draft.metadata("notes", b"abc")
    draft.model.metadataBuffer = [draft.model.metadata[0].buffer, draft.buffer(b"nameless")]
    ports = [[draft.make("TensorMap", name=n, tensorIndex=i)] for n, i in (("in", 0), ("out", 5))]
    signature = draft.make("SignatureDef", inputs=ports[0], outputs=ports[1], signatureKey="go")
    draft.model.signatureDefs = [signature]
    assert_survives(draft)


def test_bytes_that_are_no_text_survive_in_a_name():
    draft = small()
    draft["t"].name = b"\xff\xfe\0"
    assert_survives(draft)


def test_tensors_that_share_a_buffer_still_do():
    draft = small()
    twin = draft.tensor("twin", [3, 1], buffer=draft["c"].buffer)
    draft.graph.outputs.append(twin)
    result = unpack(assert_survives(draft))
    assert sum(buffer.data is not None for buffer in result.buffers) == 2


def sparse(draft):
    """The matrix [[0, 5], [6, 0]]."""
    columns = draft.make("DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=2)
    columns.arraySegments = draft.make("Int32Vector", values=[0, 1, 2])
    columns.arrayIndices = draft.make("Uint16Vector", values=[1, 0])
    levels = [draft.make("DimensionMetadata", denseSize=2), columns]
    sparsity = draft.make("SparsityParameters", traversalOrder=[0, 1], dimMetadata=levels)
    index = draft.const("sparse", [5, 6], sparsity=sparsity)
    draft["sparse"].shape = [2, 2]
    return index


@both_schemas
def test_sparsity_survives(schema):
    draft = Draft(schema)
    draft.op("DENSIFY", [sparse(draft)], [draft.output("y", [2, 2])])
    assert_survives(draft)


def blockwise(draft, name, scales):
    details = draft.make("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=2)
    tag = 2 if draft.schema is tfl else 3
    quantization = draft.make("QuantizationParameters", detailsType=tag, details=details)
    return draft.const(name, [[1, 2, 3, 4]], "i8", quantization=quantization)


@both_schemas
def test_blockwise_scales_stay_one_tensor(schema):
    draft = Draft(schema)
    scales = draft.const("scales", [[0.5, 0.25]], "f16")
    blockwise(draft, "unread", scales)
    draft.op("DEQUANTIZE", [blockwise(draft, "w", scales)], [draft.output("y", [1, 4])])
    assert_survives(draft)


def with_tail(draft, tail, place):
    """The file with `tail` behind its tables, once `place` has been told where that is."""
    place(1 << 20)
    place(len(bytes(draft)))
    return bytes(draft) + tail


def test_offset_buffer_stays_outside_and_runs():
    draft = small()
    buffer = draft.model.buffers[draft["c"].buffer]
    values, buffer.data, buffer.size = buffer.data.tobytes(), None, 12
    draft.metadata("buffer_location", b"outside flatbuffers")
    result = assert_survives(with_tail(draft, values, lambda at: setattr(buffer, "offset", at)))
    x = np.zeros((2, 3, 4), np.float32)
    assert run(result, [x])[0][0, 0].tolist() == [1, 0, 3]
    as_circle = unpack(to_bytes(circleopt.load(result), "circle"))
    assert not as_circle.metadata and not any(buffer.offset for buffer in as_circle.buffers)


def custom(draft, name):
    operator = draft.op("CUSTOM", [0], [draft.output("z", None)])
    draft.model.operatorCodes[-1].customCode = name
    return operator


def test_large_custom_options_stay_outside():
    draft = small()
    operator = custom(draft, "Mine")
    operator.largeCustomOptionsSize = 5
    place = lambda at: setattr(operator, "largeCustomOptionsOffset", at)  # noqa: E731
    assert_survives(with_tail(draft, b"12345", place))


def test_dispatch_op_still_finds_its_code():
    draft = small()
    operator = custom(draft, "DISPATCH_OP")

    def place(offset):
        fields = {"bytecode_offset": offset, "bytecode_size": 4, "room": 1 << 40}
        operator.customOptions = list(flexbuffers.Dumps(fields))

    result = saved(with_tail(draft, b"code", place))
    options = unpack(result).subgraphs[0].operators[-1].customOptions.tobytes()
    offset = flexbuffers.Loads(options)["bytecode_offset"]
    assert result[offset : offset + 4] == b"code"


def with_labels(content):
    file = io.BytesIO(bytes(content))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "cat\ndog\n")  # a bare name gets the time
        archive.comment = b"a comment"
    return file.getvalue()


def test_appended_zip_counts_from_the_start_of_the_file():
    result = assert_survives(with_labels(small()))
    (directory,) = struct.unpack_from("<I", result, result.rindex(b"PK\5\6") + 16)
    (member,) = struct.unpack_from("<I", result, directory + 42)
    assert (result[directory:][:4], result[member:][:4]) == (b"PK\1\2", b"PK\3\4")


def test_zip_survives_padding_after_it():
    assert saved(with_labels(small()) + bytes(7)) == saved(with_labels(small()))


def test_zip_in_the_last_buffer_is_not_appended_NEG():
    draft = small()
    draft.metadata("notes", with_labels(b""))
    assert circleopt.load(saved(draft)).archive is None


def test_external_buffers_survive():
    draft = small()
    draft["c"].buffer, draft["c"].externalBuffer = 0, 7
    draft.model.externalBufferGroups = [draft.make("ExternalBufferGroup", name="weights/a.bin")]
    draft.model.externalBuffers = [draft.make("ExternalBuffer", id=7, offset=64, length=12)]
    assert_survives(draft)


def test_operator_newer_than_the_schema_survives():
    draft = small()
    draft.op(5000, [0, -1], [draft.output("a", [1]), draft.output("b", [1])], "AddOptions")
    assert_survives(draft)


def test_weights_go_outside_when_a_flatbuffer_cannot_hold_them(monkeypatch):
    x = tensor(1, 64)
    module = model(x, nodes.Reshape(nodes.FullyConnected(x, weights(8, 64)), nodes.i32([8])))
    feed = [np.ones((1, 64), np.float32)]
    expected = run(module, feed)
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 1000)
    content = to_bytes(module, "tflite")
    assert [buffer.size for buffer in unpack(content).buffers if buffer.offset] == [8 * 64 * 4]
    assert_aligned(content)
    np.testing.assert_array_equal(run(content, feed), expected)


def test_long_chain_needs_no_recursion():
    x = y = tensor(2)
    for _ in range(5000):
        y = nodes.Neg(y)
    content = to_bytes(model(x, y), "tflite")
    assert tflite.Model.GetRootAs(content).Subgraphs(0).OperatorsLength() == 5000
    assert len(circleopt.load(content).main.operators()) == 5000
