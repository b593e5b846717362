"""Graphs as functions: their types, attributes and copies."""

import json

import numpy as np
import pytest
import tflite

import circleopt
from circleopt import CircleOptError, PhaseRunner, Type
from circleopt.formats.text import parse, to_text
from circleopt.module import Metadata
from circleopt.nodes import Act, Relu
from circleopt.passes.registry import PASSES
from circleopt.types import Blob
from tests.support import op_counts, run, to_bytes

WASTEFUL = "%dead = exp(%x)\nrelu(transpose(transpose(%x, [1, 0]), [1, 0]))"


def dense(attributes="", batch="batch"):
    return parse(f"""def @main(%x: f32[{batch}, 2], {attributes}) {{
      %y = fully_connected(%x, f32[3, 2] {{1, 2, 3, 4, 5, -6}})
      %parts = split(1, %y, num_splits=3)
      return %y, %parts.1 < 0
    }}""")


def entries(content):
    model = tflite.Model.GetRootAs(content)
    listed = map(model.Metadata, range(model.MetadataLength()))
    return [(m.Name(), model.Buffers(m.Buffer()).DataAsNumpy().tobytes()) for m in listed]


def test_a_graph_has_a_function_type():
    assert dense().main.type == (
        (Type("f32", ["batch", 2]),),
        (Type("f32", ["batch", 3]), Type("bool", ["batch", 1])),
    )


def test_with_fields_gives_the_same_object_when_nothing_differs():
    graph = dense("origin=1").main
    same = {"inputs": list(graph.inputs), "outputs": list(graph.outputs)}
    assert graph.with_fields() is graph
    assert graph.with_fields(name="main", attributes={"origin": 1}, **same) is graph
    for node in graph.nodes:
        operands = {name: getattr(node, name) for name in node.operand_names}
        assert node.with_fields(name=node.name, type=node.type, **operands, **node.options) is node
    weights = graph.outputs[0].x.weights
    assert weights.with_fields(data=weights.array.copy()) is weights


def test_a_changed_node_is_a_copy_that_shares_the_weights():
    module = dense()
    before, node = to_text(module), module.main.outputs[0].x
    copy = node.with_fields(fused_activation_function=Act.RELU)
    assert (copy.fused_activation_function, node.fused_activation_function) == (Act.RELU, Act.NONE)
    assert copy.weights is node.weights
    assert (copy.graph, node.weights.users) == (None, [node])
    assert node.weights.with_fields(name="w").data is node.weights.data
    assert to_text(module) == before


def test_a_changed_graph_is_a_copy_that_shares_the_weights():
    module = dense()
    before, graph = to_text(module), module.main
    copy = graph.with_fields(name="other", attributes={"compiler": "npu"})
    assert (copy.name, copy.protected, graph.protected) == ("other", True, False)
    assert not copy.nodes.keys() & graph.nodes.keys()
    assert copy.outputs[0].x.weights.data is graph.outputs[0].x.weights.data
    copy.set_operand(copy.outputs[0], 0, copy.inputs[0])
    cut = graph.with_fields(outputs=[Relu(graph.outputs[0].x)])
    assert op_counts(circleopt.Module(cut)) == {"FullyConnected": 1, "Relu": 1}
    assert to_text(module) == before


def test_with_fields_checks_its_keywords():
    graph = dense().main
    with pytest.raises(CircleOptError, match="did you mean 'attributes'"):
        graph.with_fields(attribute={})
    with pytest.raises(CircleOptError, match="did you mean 'keep_num_dims'"):
        graph.outputs[0].x.with_fields(keep_dims=True)


@pytest.mark.parametrize(
    "mark", ['compiler="npu"', 'external_symbol="f"', "skip_optimization=true"]
)
def test_no_pass_touches_a_marked_graph(mark):
    source = f"""def @main(%x: f32[2, 3]) {{ @kept(%x) + @other(%x) }}
    def @kept(%x: f32[2, 3], {mark}) {{ {WASTEFUL} }}
    def @other(%x: f32[2, 3], skip_optimization=false) {{ {WASTEFUL} }}"""
    module = circleopt.load(to_bytes(parse(source)))
    _, kept, other = module.graphs
    before, passes = to_text(kept), list(PASSES.values())
    assert [each.name for each in passes if each.run(kept)] == []
    assert not PhaseRunner(kept).run(passes)
    circleopt.optimize(module)
    assert kept in module.graphs
    assert to_text(kept) == before
    assert [node.code for node in other.operators()] == ["RELU"]


def test_attributes_and_axis_names_share_one_versioned_entry():
    content = to_bytes(dense('origin={tool="é", steps=[1, 2.5]}'), "tflite")
    ((name, data),) = entries(content)
    assert (name, json.loads(data)["version"]) == (b"circleopt", 1)
    loaded = circleopt.load(content)
    assert loaded.main.attributes == {"origin": {"tool": "é", "steps": [1, 2.5]}}
    assert loaded.main.type == dense().main.type
    assert entries(to_bytes(loaded)) == [(name, data)]
    assert run(content, [np.float32([[1, 1]])])[0].tolist() == [[3, 7, -1]]


def test_the_entry_is_written_only_when_there_is_something_to_say():
    assert entries(to_bytes(dense(batch="?"), "tflite")) == []
    module = circleopt.load(to_bytes(dense("origin=1", batch=1), "tflite"))
    module.main.attributes.clear()
    assert entries(to_bytes(module)) == []


def test_a_newer_entry_is_refused():
    module = dense(batch=1)
    module.metadata.append(Metadata("circleopt", Blob(b'{"version": 2}')))
    with pytest.raises(CircleOptError, match="version 2; upgrade circleopt"):
        circleopt.load(to_bytes(module))
