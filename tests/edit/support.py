import pytest

from circleopt import CircleOptError, Module, Signature
from circleopt.module import Metadata
from circleopt.types import UNTYPED, Blob
from tests.support import child, to_bytes


def shapes(nodes):
    types = [node.x.type if node.type is UNTYPED else node.type for node in nodes]
    return [str(type).partition("[")[2].partition("]")[0] for type in types]


def names(nodes):
    return [node.name for node in nodes]


def signed(module: Module):
    """The module with a signature that calls its ports in0, in1, out0 and so on."""
    graph = module.main
    inputs = {f"in{index}": node for index, node in enumerate(graph.inputs)}
    outputs = {f"out{index}": node for index, node in enumerate(graph.outputs)}
    module.signatures = [Signature("serve", graph, inputs, outputs)]
    return module


def described(module):
    module.metadata.append(Metadata("TFLITE_METADATA", Blob(b"labels")))
    return module


def _call_signature(content, inputs):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=content).get_signature_runner("serve")(**inputs)


def call_signature(module, **inputs):
    return child.call(_call_signature, to_bytes(module, "tflite"), inputs)


def assert_refused(message, edit, module, *args, **kwargs):
    """The edit fails with this message, and leaves no trace."""
    before, nodes = to_bytes(module), list(module.main.nodes)
    with pytest.raises(CircleOptError, match=message):
        edit(module, *args, **kwargs)
    assert to_bytes(module) == before
    assert list(module.main.nodes) == nodes
