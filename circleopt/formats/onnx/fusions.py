"""Groups of ONNX nodes that onnxruntime's quantizers write for one layer, as single nodes.

Lowered one by one they would lose their meaning: LiteRT has kernels only for the whole.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, helper

from circleopt.formats.onnx.table import OWN_DOMAIN

_CAST_TO_FLOAT = (1, 10)  # float32 and float16


def fused(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The last node of each group is replaced. The others stay, for whatever else reads them."""
    if not any(node.op_type in ("DynamicQuantizeLinear", "DequantizeLinear") for node in nodes):
        return nodes
    graph = _Producers(nodes)
    finders = graph.dynamic_layer, graph.dynamic_attention, graph.block_layer
    return [next(filter(None, (find(node) for find in finders)), node) for node in nodes]


class _Producers:
    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        standard = (node for node in nodes if node.domain in ("", "ai.onnx"))
        self._nodes = {name: node for node in standard for name in node.output if name}

    def of(self, name: str, *op_types: str, inputs: int = 1) -> NodeProto | None:
        node = self._nodes.get(name)
        return node if node and node.op_type in op_types and len(node.input) >= inputs else None

    def dynamic_layer(self, root: NodeProto) -> NodeProto | None:
        """Cast(MatMulInteger(q, w, zero, w_zero)) * (scale * w_scale), or a ConvInteger so.

        q, scale and zero come from one DynamicQuantizeLinear. onnxruntime writes one form of it
        as MatMulIntegerToFloat.
        """
        if (root.domain, root.op_type) == ("com.microsoft", "MatMulIntegerToFloat"):
            q, weights, scale, weight_scale, zero, weight_zero, bias = _padded(root.input, 7)
            if (x := self._quantized(q, scale, zero)) is None:
                return None
            return _node("DynamicMatMul", [x, weights, weight_scale, weight_zero, bias], root)
        if not root.output or self.of(root.output[0], "Mul", inputs=2) is not root:
            return None
        for product, factor in _both_ways(root):
            cast, scales = self.of(product, "Cast"), self.of(factor, "Mul", inputs=2)
            if not (cast and scales) or _attribute(cast, "to") not in _CAST_TO_FLOAT:
                continue
            total, bias = self._without_bias(cast.input[0], factor)
            if layer := self.of(total, "MatMulInteger", "ConvInteger", inputs=3):
                q, weights, zero, weight_zero = _padded(layer.input, 4)
                for scale, weight_scale in _both_ways(scales):
                    if x := self._quantized(q, scale, zero):
                        op_type = "Dynamic" + layer.op_type.removesuffix("Integer")
                        inputs = [x, weights, weight_scale, weight_zero, bias]
                        result = _node(op_type, inputs, root)
                        result.attribute.extend(layer.attribute)
                        return result
        return None

    def dynamic_attention(self, root: NodeProto) -> NodeProto | None:
        """A QAttention of a DynamicQuantizeLinear's results, as one of its float operand."""
        if (root.domain, root.op_type) != ("com.microsoft", "QAttention"):
            return None
        q, weights, bias, scale, weight_scale, mask, zero, *rest = _padded(root.input, 9)
        if (x := self._quantized(q, scale, zero)) is None:
            return None
        result = NodeProto()
        result.CopyFrom(root)
        result.input[:] = [x, weights, bias, "", weight_scale, mask, "", *rest]
        return result

    def _quantized(self, *outputs: str) -> str | None:
        """The operand of the DynamicQuantizeLinear that has these outputs."""
        node = self.of(outputs[0], "DynamicQuantizeLinear")
        return node.input[0] if node and tuple(node.output) == outputs else None

    def _without_bias(self, total: str, scale: str) -> tuple[str, str]:
        """A convolution's bias is added as Reshape(Cast(Floor(bias / scale)), [1, -1, 1...])."""
        if (added := self.of(total, "Add", inputs=2)) and self.of(added.input[0], "ConvInteger"):
            name = added.input[1]
            for op_type in "Reshape", "Cast", "Floor":
                name = node.input[0] if (node := self.of(name, op_type)) else ""
            if (quotient := self.of(name, "Div", inputs=2)) and quotient.input[1] == scale:
                return added.input[0], quotient.input[0]
        return total, ""

    def block_layer(self, root: NodeProto) -> NodeProto | None:
        """A MatMul, Gemm or Gather of weights that are dequantized in blocks."""
        if not root.output or self.of(root.output[0], "MatMul", "Gemm", "Gather", inputs=2) is None:
            return None
        x, weights, bias = _padded(root.input, 3)
        if root.op_type == "Gather":
            x, weights = weights, x
        usual = {"alpha": 1, "beta": 1, "transA": 0, "axis": 0}
        if any(_attribute(root, name) not in (None, value) for name, value in usual.items()):
            return None
        by_rows = root.op_type == "Gather" or bool(_attribute(root, "transB"))
        if (turn := self.of(weights, "Transpose")) and _attribute(turn, "perm") in (None, [1, 0]):
            weights, by_rows = turn.input[0], not by_rows
        source = self.of(weights, "DequantizeLinear", inputs=2)
        if source is None or not _attribute(source, "block_size"):
            return None
        op_type = "BlockGather" if root.op_type == "Gather" else "BlockMatMul"
        result = _node(op_type, [x, *_padded(source.input, 3), bias], root)
        result.attribute.extend(a for a in source.attribute if a.name in ("axis", "block_size"))
        transposed = by_rows != (root.op_type == "Gather")
        result.attribute.append(helper.make_attribute("transposed", int(transposed)))
        return None if _attribute(source, "output_dtype") else result


def _node(op_type: str, inputs: Sequence[str], root: NodeProto) -> NodeProto:
    return helper.make_node(op_type, inputs, root.output, root.name, domain=OWN_DOMAIN)


def _padded(names: Sequence[str], count: int) -> list[str]:
    return [*names, *[""] * count][:count]


def _both_ways(node: NodeProto) -> list[tuple[str, str]]:
    first, second = node.input[:2]
    return [(first, second), (second, first)]


def _attribute(node: NodeProto, name: str) -> object:
    """An attribute that refers to a function's is not known yet, and equals no number."""
    found = next((each for each in node.attribute if each.name == name), None)
    return found and (found.ref_attr_name or helper.get_attribute_value(found))
