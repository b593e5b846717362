"""The fused activations, normalizations and products that onnxruntime's optimizer writes."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, I32, add, cast, make, mul
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.activations import clipped_line
from circleopt.formats.onnx.lowerings.convolutions import convolution
from circleopt.formats.onnx.lowerings.norms import root_mean_normalized, standardized
from circleopt.formats.onnx.lowerings.products import gemm, matmul
from circleopt.formats.onnx.lowerings.quantized import dequantize
from circleopt.formats.onnx.lowerings.reductions import reduced
from circleopt.formats.onnx.lowerings.windows import CONVOLUTION_ATTRIBUTES
from circleopt.formats.onnx.table import Call, lowers_contrib
from circleopt.nodes import Node


def plus(x: Node, *terms: Node | None) -> Node:
    for term in terms:
        x = add(x, term) if term else x
    return x


@lowers_contrib("Gelu", "X")
@lowers_contrib("BiasGelu", "X bias")
@lowers_contrib("FastGelu", "X bias?")
def gelu(n: Call) -> Node:
    return make(op.Gelu(plus(*n.inputs), approximate=n.op_type == "FastGelu"))


@lowers_contrib("QuickGelu", "X", alpha=1.702)
def quick_gelu(n: Call) -> Node:
    return mul(n.x, b.sigmoid(mul(n.x, n["alpha"])))


def _layer_norm(n: Call, x: Node, gamma: Node, beta: Node | None) -> Node:
    return plus(mul(standardized(x, [-1], n["epsilon"])[0], gamma), beta)


@lowers_contrib("SkipLayerNormalization", "input skip gamma beta? bias?", outputs=4, epsilon=1e-12)
@lowers_contrib(
    "SkipSimplifiedLayerNormalization", "input skip gamma bias?", outputs=4, epsilon=1e-12
)
def skip_layer_norm(n: Call) -> list[Node | None]:
    total = plus(n.x, n.operand("bias"), n.y)
    if n.op_type == "SkipLayerNormalization":
        return [_layer_norm(n, total, n.required("gamma"), n.operand("beta")), None, None, total]
    normalized = root_mean_normalized(total, [-1], n["epsilon"])
    return [mul(normalized, n.required("gamma")), None, None, total]


@lowers_contrib(
    "SimplifiedLayerNormalization",
    "X scale",
    domain="",
    outputs=2,
    axis=-1,
    epsilon=1e-5,
    stash_type=1,
)
def simplified_layer_norm(n: Call) -> Node:
    return mul(root_mean_normalized(n.x, range(n.axis(), m.rank(n.x)), n["epsilon"]), n.y)


@lowers_contrib(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding* position_embedding segment_embedding? gamma beta "
    "mask? position_ids?",
    outputs=3,
    epsilon=1e-12,
    mask_index_type=int,
)
@lowers_contrib(
    "QEmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "word_embedding_scale* position_embedding_scale segment_embedding_scale? gamma_scale "
    "beta_scale word_embedding_zero position_embedding_zero segment_embedding_zero? gamma_zero "
    "beta_zero",
    outputs=2,
    epsilon=1e-12,
)
def embed_layer_norm(n: Call) -> list[Node]:
    def real(name: str, rows: Node | None = None) -> Node:
        x = m.gather(n.required(name), rows) if rows else n.required(name)
        scale = n.operand(f"{name}_scale")
        return dequantize(x, scale, n.operand(f"{name}_zero")) if scale else x

    (batch, length), segments, mask = m.sizes_of(n.x), n.operand("segment_ids"), n.operand("mask")
    total = plus(
        real("word_embedding", n.x),
        real("position_embedding", n.operand("position_ids") or m.iota(length)),
        segments and real("segment_embedding", segments),
    )
    lengths = m.full([batch], op.i32(0))
    if mask:
        lengths = reduced(op.Sum, cast(cast(mask, BOOL), I32), [1], keep=False)
    return [_layer_norm(n, total, real("gamma"), real("beta")), lengths, total]


@lowers_contrib("FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(n: Call) -> Node:
    def operand(name: str) -> Node:
        x = n.required(name)
        x = m.move_axis(x, 0, -2) if n[f"transBatch{name}"] else x
        return m.move_axis(x, -1, -2) if n[f"trans{name}"] and m.rank(x) > 1 else x

    return mul(matmul(operand("A"), operand("B")), n["alpha"])


def _activated(x: Node, name: str | None, parameters: list[float]) -> Node:
    match name, parameters:
        case None, _:
            return x
        case "Relu" | "Sigmoid" | "Tanh", _:
            return make({"Relu": op.Relu, "Sigmoid": op.Logistic, "Tanh": op.Tanh}[str(name)](x))
        case "LeakyRelu", [alpha, *_]:
            return make(op.LeakyRelu(x, alpha=alpha))
        case "HardSigmoid", [alpha, beta]:
            return clipped_line(x, alpha, beta)
        case "Clip", [low, high]:
            return b.clip(x, low, high)
    raise ModelError(f"its activation {name!r} is not supported; export the model unfused")


@lowers_contrib(
    "FusedGemm",
    "A B C?",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation=str,
    activation_alpha=float,
    activation_beta=float,
)
def fused_gemm(n: Call) -> Node:
    parameters = [n["activation_alpha"], n["activation_beta"]]
    return _activated(gemm(n), n["activation"], [each for each in parameters if each is not None])


@lowers_contrib(
    "FusedConv",
    "X W B? Z?",
    activation=str,
    activation_params=list[float],
    **CONVOLUTION_ATTRIBUTES,
)
def fused_conv(n: Call) -> Node:
    total = plus(convolution(n, n.x, n.y, n.operand("B")), n.operand("Z"))
    return _activated(total, n["activation"], n["activation_params"] or [])
