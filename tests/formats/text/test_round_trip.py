"""Printing and parsing back."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import circleopt
from circleopt import DType, Graph, Module, Quantization, Signature, Type
from circleopt import nodes as op
from circleopt.formats.text import operators, parse, to_text
from circleopt.formats.text.literals import ENUMS
from circleopt.module import Metadata
from circleopt.nodes.base import OPERATORS
from circleopt.types import Blob, dim
from circleopt.validate.equality import assert_structural_equal
from tests.support import TINY, cli, model, run, shared_models, tensor, to_bytes, weights

HERE = Path(__file__).parent

names = st.sampled_from(["", "x", "main", "7", "def", "a/b:0", "n" * 60, "\udcff"]) | st.text(
    max_size=4
)
floats = st.floats(width=32, allow_nan=False)
integers = st.integers(-(2**31), 2**31 - 1)
axes = st.recursive(
    st.sampled_from([1, 2, 7, dim.symbol("batch"), dim.symbol("s1"), dim.symbol("höhe")]),
    lambda inner: st.builds(
        lambda combine, a, b: combine(a, b),
        st.sampled_from([dim.add, dim.sub, dim.mul, dim.div]),
        inner,
        inner,
    ),
    max_leaves=5,
).map(lambda size: abs(size) if isinstance(size, int) else size)
quantizations = st.none() | st.builds(
    Quantization,
    st.lists(floats, min_size=1, max_size=20),
    integers | st.lists(integers, max_size=3),
    st.integers(0, 3),
)
dtypes = st.sampled_from([dtype for dtype in DType if dtype is not DType.NONE])
types = st.builds(Type, dtypes, st.none() | st.lists(st.none() | axes, max_size=3), quantizations)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)
OPTIONS = {
    "int": integers,
    "float": floats,
    "bool": st.booleans(),
    "str": names,
    "bytes": st.binary(max_size=8) | st.just(bytes(300)) | st.just(b"\xfe" * 70),
    "DType": dtypes,
    **{name: st.sampled_from(enum) for name, enum in ENUMS.items()},
}


@st.composite
def constants(draw):
    """Any bits at all, so that NaNs with payloads and padding turn up."""
    dtype = draw(dtypes.filter(lambda dtype: dtype.has_arrays))
    type = Type(dtype, draw(st.lists(st.integers(0, 5), max_size=2)), draw(quantizations))
    if dtype is DType.STRING:
        strings = [draw(st.binary(max_size=3)) for _ in range(type.element_count)]
        return op.Const(np.array(strings, object).reshape(type.shape), type=type)
    data = draw(st.binary(min_size=type.byte_count(), max_size=type.byte_count()))
    return op.Const(Blob(data), type=type, name=draw(names))


@st.composite
def operator(draw, cls, values, callees):
    """The types are declared at random, as a faulty file might."""
    count = len(cls.operand_names) + draw(st.integers(0, 2)) * cls.variadic
    operands = [draw(st.sampled_from(values)) for _ in range(count)]
    kinds, options = {**OPTIONS, "Graph": st.sampled_from(callees or [None])}, {}
    for key in cls.option_defaults:
        kind = operators.kind_of(cls, key).removesuffix(" | None")
        item = kind.removeprefix("Sequence[").removesuffix("]")
        if key in ("result_count", "num", "num_splits"):
            options[key] = draw(st.integers(0, 3))
        elif key in cls.required_options or draw(st.booleans()):
            options[key] = draw(kinds[item] if item == kind else st.lists(kinds[item], max_size=3))
    node = cls.from_operands(operands, **options)
    for result in node.results:
        vars(result).update(name=draw(names), type=draw(types), extras={"version": 1})
    vars(node)["extras"] = {"version": 1}
    return node


@st.composite
def graphs(draw, classes, callees=()):
    inputs = draw(st.lists(st.builds(op.Input, name=names, type=types), min_size=1, max_size=2))
    values, nodes = [*inputs, *draw(st.lists(constants(), max_size=2))], []
    for cls in classes:
        nodes.append(draw(operator(cls, values, callees)))
        values += nodes[-1].results
    returned = draw(st.lists(st.sampled_from(values), max_size=3))
    outputs = [op.Output(x, name=draw(names), type=x.type) for x in returned]
    attributes = draw(st.dictionaries(names, json_values, max_size=2))
    return Graph(inputs, outputs, name=draw(names), attributes=attributes, keep=nodes)


@st.composite
def modules(draw, classes):
    callee = draw(graphs([op.Tanh]))
    main = draw(graphs(classes, [callee]))
    return Module(
        [main, callee],
        format=draw(st.sampled_from(["circle", "tflite"])),
        signatures=[Signature(draw(names), main, {draw(names): main.inputs[-1]}, {})],
        metadata=[Metadata(draw(names), Blob(draw(st.binary(max_size=99))))],
        description=draw(st.none() | names),
    )


def tensor_names(module):
    nodes = [node for graph in module.graphs for node in graph.nodes]
    return sorted(node.name for node in nodes if not isinstance(node, op.Multiple))


CLASSES = [*OPERATORS.values(), op.Opaque]


@pytest.mark.parametrize("part", range(24))
@settings(max_examples=5, phases=[Phase.generate])  # shrinking a module takes minutes
@given(data=st.data())
def test_any_module_comes_back_the_same(part, data):
    module = data.draw(modules(CLASSES[part::24]))
    text = to_text(module)
    back = parse(text)
    assert_structural_equal(back, module)
    assert tensor_names(back) == tensor_names(module)
    assert [graph.name for graph in back.graphs] == [graph.name for graph in module.graphs]
    assert to_text(back) == text
    assert text.replace("\n", "").isprintable()


@given(constants())
@settings(max_examples=100)
def test_any_constant_comes_back_to_the_bit(constant):
    back = parse(to_text(Graph([], [constant]))).main.outputs[0].x
    assert (back.type, bytes(back.data)) == (constant.type, bytes(constant.data))


@pytest.mark.parametrize("path", shared_models("*/*.tflite", "*/*.circle"))
def test_text_loses_nothing_that_a_flatbuffer_keeps(path, tmp_path):
    module = circleopt.load(path)
    circleopt.save(module, tmp_path / "model.ctxt")
    assert to_bytes(circleopt.load(tmp_path / "model.ctxt")) == to_bytes(module)


def test_storage_details_survive():
    stored = to_bytes(circleopt.load(HERE / "storage.ctxt"))
    module = circleopt.load(stored)
    assert to_bytes(parse(to_text(module))) == to_bytes(module)
    nodes = {node.name: node for node in module.main.nodes if not isinstance(node, op.Output)}
    assert nodes["perm"].data is nodes["same"].data
    assert (nodes["turned"].extras["version"], nodes["stale"].type.shape) == (4, (1, 7))
    assert nodes["blocks"].type.quantization.details["scales"].name == "scales"
    assert nodes["sparse"].extras["sparsity"]["traversal_order"] == (0, 1)
    assert bytes(nodes["large"].data) == bytes.fromhex("0100c07f0000803f")
    assert nodes["a"].op.custom_options == b"\x01k"


def test_version_1_still_opens():
    """version1.ctxt stands for what users have stored: never change it to make this pass."""
    module = circleopt.load(HERE / "version1.ctxt")
    (signature,) = module.signatures
    assert [node.name for node in signature.outputs.values()] == ["total:0", "low"]
    assert module.main.attributes == {"origin": "sample", "sizes": [1, 2.5, {"a": None}]}
    assert bytes(module.metadata[1].data).decode() == "café"
    assert zipfile.ZipFile(io.BytesIO(bytes(module.archive))).read("labels.txt") == b"cat"
    x = np.float32([[1, -2, 3, 0.5]])
    dense = np.float32([[1, -1, 2, 0], [0, 3, -3, 1], [-2, 0, 4, 2], [1, 1, 1, -5]])
    dense *= np.float32([[0.5], [0.25], [0.125], [0.1]])
    looped = (-np.clip(x @ dense.T, 0, 6) * 2 + np.float32([1, -0.5, 0.25, 10]) / 4) / 8
    module.metadata.clear()  # or saving warns that it asks for too old a runtime
    for steps, picked in ((4, looped - x), (0, x), (1, 2 * looped)):
        total, low = run(module, [x, np.array(steps, np.int32)])
        np.testing.assert_allclose(total, picked + picked.mean(), rtol=1e-6)
        np.testing.assert_allclose(low, total[:, :2], atol=0.125)


def test_a_shared_node_prints_once():
    x = y = tensor(64)
    shared = weights(64)
    for _ in range(40):
        y = op.Mul(op.Add(y, y), shared)
    text = to_text(model(x, y))
    assert (text.count("add("), text.count("base64")) == (40, 1)


def test_a_graph_prints_as_people_would_write_it():
    x = tensor("N", 3, 4)
    turned = op.Transpose(x, op.i32([1, 2, 0]), name="a")
    graph = Graph([x], [op.LeakyRelu(turned, alpha=0.1, name="head/b")])
    assert to_text(graph) == (
        "def @main(%x: f32[N, 3, 4]) -> f32[3, 4, N] {\n"
        "  %a: f32[3, 4, N] = transpose(%x, i32[3] {1, 2, 0})\n"
        '  %"head/b": f32[3, 4, N] = leaky_relu(%a, alpha=0.1)\n'
        '  return %"head/b"\n'
        "}\n"
    )


def test_print_elides_large_constants_and_storage_details():
    status, out, err = cli("print", TINY)
    assert (status, err) == (0, "")
    assert "conv2d(%stem_in, f32[4, 3, 3, 3] {...}, " in out
    assert "meta[" not in out + cli("print", HERE / "storage.ctxt")[1]
    assert_structural_equal(parse(cli("print", "--full", TINY)[1]), circleopt.load(TINY))
