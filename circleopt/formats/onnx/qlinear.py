"""onnxruntime's own quantized operators, as functions: dequantize, compute, quantize."""

from __future__ import annotations

from onnx import FunctionProto, NodeProto, helper

# Those whose inputs are triples of values, scale and zero point, and then the result's pair.
_ELEMENTARY = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_OPSET = 21


def function_of(node: NodeProto) -> FunctionProto | None:
    """What a node of the domain com.microsoft computes, if it is one of these."""
    formals = [f"in{index}" for index in range(len(node.input))]
    given = {a.name: a for a in node.attribute if a.name != "channels_last" or a.i}
    op_type = node.op_type.removeprefix("QLinear")
    if node.op_type == "QLinearConcat":
        operands, result = _triples(formals[2:]), formals[:2]
    elif node.op_type == "QLinearWhere":
        operands, result = _triples(formals[1:7]), formals[7:]
    elif node.op_type == "QGemm" and len(formals) >= 6:
        op_type, operands, result = "Gemm", _triples(formals[:6]), formals[7:]
    elif node.op_type != op_type and op_type in _ELEMENTARY:
        operands = _triples(formals[: 6 if op_type in ("Add", "Mul") else 3])
        result = formals[3 * len(operands) :]
    else:
        return None
    body = [helper.make_node("DequantizeLinear", each, [f"real_{each[0]}"]) for each in operands]
    reals = formals[: op_type == "Where"] + [each.output[0] for each in body]
    if op_type == "Gemm" and "transB" in given and given["transB"].i:
        body[1].attribute.append(helper.make_attribute("axis", 0))
    if op_type == "Gemm" and any(node.input[6:7]):  # its bias is in units of the scaled product
        alpha = given["alpha"].f if "alpha" in given else 1.0
        body.append(helper.make_node("Constant", [], ["alpha"], value_float=alpha))
        body.append(helper.make_node("Mul", [formals[1], formals[4]], ["scale"]))
        body.append(helper.make_node("Mul", ["scale", "alpha"], ["unit"]))
        body.append(helper.make_node("DequantizeLinear", [formals[6], "unit"], ["bias"], axis=0))
        reals.append("bias")
    opset = given.pop("opset").i if "opset" in given else _OPSET  # of a Softmax
    body.append(helper.make_node(op_type, reals, ["real"]))
    body[-1].attribute.extend(given.values())
    if result and node.input[formals.index(result[0])]:
        body.append(helper.make_node("QuantizeLinear", ["real", *result], ["result"]))
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function(node.domain, node.op_type, formals, body[-1].output, body, opsets)


def _triples(names: list[str]) -> list[list[str]]:
    return [names[start : start + 3] for start in range(0, len(names), 3)]
