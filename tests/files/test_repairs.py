"""A file that a runtime accepts is repaired with a warning, and keeps its answers."""

import numpy as np
import onnx
import onnx.parser
import pytest

import circleopt
from circleopt import files
from tests.formats.flatbuffer.bindings import small
from tests.support import assert_same_values, cli, run
from tests.validate.test_check import change, operator, quantize

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 9


def sign(draft, inputs, outputs, subgraph=0):
    inputs, outputs = (
        [draft.make("TensorMap", name=name, tensorIndex=index) for name, index in side]
        for side in (inputs, outputs)
    )
    fields = {"signatureKey": "go", "subgraphIndex": subgraph}
    draft.model.signatureDefs = [
        draft.make("SignatureDef", inputs=inputs, outputs=outputs, **fields)
    ]


def uncalled(draft, count):
    draft.subgraph("left over")
    operands = [draft.input(f"v{size}", [size]) for size in range(2, 2 + count)]
    draft.op("ADD", operands, [draft.output("w", [2])], "AddOptions")


def stray_metadata(draft):
    draft.metadata("labels", b"x")
    change(draft.model.metadata[0], buffer=99)


def buffer_past_the_end(draft):
    change(draft.model.buffers[draft.buffer(b"")], offset=1 << 30, size=9)


FAULTS = {
    "is repaired": lambda d: sign(d, [("a", 77)], [("b", 78)]),
    "its subgraph is gone": lambda d: sign(d, [("a", 0)], [("b", 5)], subgraph=4),
    "metadata 'labels' is gone": stray_metadata,
    "metadata_buffer lists": lambda d: change(d.model, metadataBuffer=[9]),
    "metadata is corrupt": lambda d: d.metadata("circleopt", b"[" * 9999),
    "nothing uses it": buffer_past_the_end,
    "marked as omitted": lambda d: change(d.graph, outputs=[5, -1]),
    "overwrites tensor 5": lambda d: (d.op("NEG", [5], [5]), d.op("NEG", [5], [5])),
    "intermediate tensors that are gone": lambda d: operator(d, 2, intermediates=[99]),
    "its one zero point": lambda d: quantize(d, [1, 1], [0]),
    "nothing calls that subgraph": lambda d: uncalled(d, 1),
    "do not broadcast": lambda d: uncalled(d, 2),
    "does not hold 1 strings": lambda d: d.tensor("s", [1], "string", buffer=d.buffer(bytes(16))),
    "declared as i32": lambda d: change(d["sum"], type=2),
}


@pytest.mark.parametrize("level", ["-O0", "-O1"])
@pytest.mark.parametrize("warning", FAULTS)
def test_fault_that_runtimes_overlook(warning, level, tmp_path):
    draft = small()
    FAULTS[warning](draft)
    (path := tmp_path / "model.tflite").write_bytes(bytes(draft))
    status, _, err = cli(path, path, level)
    assert (status, warning in err) == (0, True), err
    assert_same_values(run(path.read_bytes(), [X]), run(bytes(small()), [X]))


@pytest.mark.parametrize(
    ("outputs", "repaired"),
    [
        ([("y", 60), ("z", 61)], {"y": "y", "z": "z"}),  # by name
        ([("z", 5), ("y", 61)], {"z": "z", "y": "y"}),  # an index that is right only by chance
        ([("first", 5), ("second", 61)], {"first": "y", "second": "z"}),  # the one that is left
        ([("y", 5), ("z", 6), ("cut", 61)], {"y": "y", "z": "z"}),
        ([("first", 60), ("second", 61)], None),
    ],
)
def test_signature_is_repaired_only_where_that_takes_no_guess(outputs, repaired):
    draft = small()
    draft.op("NEG", [0], [draft.output("z", [2, 3, 4])])
    sign(draft, [("x", 0)], outputs)
    assert not circleopt.check(bytes(draft)).ok
    with pytest.warns(circleopt.CircleOptWarning, match="is repaired" if repaired else "dropped"):
        signatures = circleopt.load(bytes(draft)).signatures
    found = [{name: node.name for name, node in each.outputs.items()} for each in signatures]
    assert found == ([repaired] if repaired else [])


def test_model_without_an_identifier_gets_one(tmp_path):
    content = bytes(small())
    (path := tmp_path / "model").write_bytes(content[:4] + bytes(4) + content[8:])
    assert cli(path, path)[0] == 0
    assert_same_values(run(path.read_bytes(), [X]), run(content, [X]))


@pytest.mark.parametrize("name", ["m.h", "m.tflite.gz", "m.ZIP", "m.pb", "m.json", "m.tflite.xz"])
def test_name_that_promises_another_kind_of_file_is_refused(name, tmp_path):
    (source := tmp_path / "in.tflite").write_bytes(bytes(small()))
    status, _, err = cli(source, tmp_path / name)
    assert (status, "not written" in err, list(tmp_path.iterdir())) == (2, True, [source])


@pytest.mark.parametrize("name", ["m", "m.bin", "m.lite", "m.v1.2"])
def test_other_names_keep_the_format(name, tmp_path):
    circleopt.save(circleopt.load(bytes(small())), tmp_path / name)
    assert files.format_of(tmp_path / name) == "tflite"


@pytest.mark.parametrize("one_file", [None, True, False])
def test_size_of_an_onnx_model_is_that_of_its_files(one_file, tmp_path):
    text = "g (float[300] x) => (float[300] y) { s = Add(x, a)  t = Mul(s, a)  y = Add(t, b) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name in "ab":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, "f"), name))
    path = tmp_path / "m.onnx"
    onnx.save(
        model, path, save_as_external_data=one_file is not None, all_tensors_to_one_file=one_file
    )
    assert files.stored_size(path) == sum(file.stat().st_size for file in tmp_path.iterdir())
