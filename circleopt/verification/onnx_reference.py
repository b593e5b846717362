"""Changes to an ONNX model without which onnxruntime's answers are no reference."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from circleopt.formats.onnx.order import all_nodes

# For each operator: the zero point of its input, if it has one; its weights with their zero points.
_INTEGER_PRODUCTS = {
    "MatMulInteger": (2, [(1, 3)]),
    "QLinearMatMul": (2, [(3, 5)]),
    "QLinearConv": (2, [(3, 5)]),
    "QGemm": (2, [(3, 5)]),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "QAttention": (6, [(1, 7)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}


def adjust(model: ModelProto, folder: str, stand_in: float) -> bool:
    """Returns whether anything changed."""
    nodes = list(all_nodes(model.graph.node))
    drawing = [node for node in nodes if node.op_type in ("RandomNormal", "RandomNormalLike")]
    for node in drawing:
        _make_constant(node, stand_in)
    return _unsign_weights(model.graph, nodes, folder) or bool(drawing)


def _make_constant(node: NodeProto, stand_in: float) -> None:
    given = {"mean": 0.0, "scale": 1.0} | {each.name: each.f for each in node.attribute}
    fixed = {"mean": given["mean"] + stand_in * given["scale"], "scale": 1e-30}  # 0 is refused
    kept = [each for each in node.attribute if each.name not in fixed]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in fixed.items())])


def _unsign_weights(graph: GraphProto, nodes: list[NodeProto], folder: str) -> bool:
    """Store int8 weights as uint8, with the same meaning.

    On x86 without VNNI, onnxruntime's products of uint8 and int8 saturate at 16 bits.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}
    signed = {name for name, tensor in stored.items() if tensor.data_type == TensorProto.INT8}
    unsigned = stored.keys() - signed
    unsigned |= {node.output[2] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    made: dict[str, str] = {}

    def shifted(name: str) -> str:
        if name not in made:
            values = numpy_helper.to_array(stored[name], folder) if name else np.zeros((), np.int8)
            made[name] = f"{name}/as uint8"
            array = np.asarray(values.view(np.uint8) ^ np.uint8(128))
            graph.initializer.append(numpy_helper.from_array(array, made[name]))
        return made[name]

    for node in nodes:
        own, weights = _INTEGER_PRODUCTS.get(node.op_type, (None, []))
        names = dict(enumerate(node.input))
        if own is not None and names.get(own) not in unsigned:
            continue
        for pair in weights:
            weight, zero_point = (names.get(index, "") for index in pair)
            if weight in signed and (not zero_point or zero_point in signed):
                node.input.extend([""] * (pair[1] + 1 - len(node.input)))
                node.input[pair[0]], node.input[pair[1]] = shifted(weight), shifted(zero_point)
    return bool(made)
