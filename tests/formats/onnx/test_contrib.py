"""The float operators that onnxruntime's optimizer writes."""

import numpy as np
import pytest

from tests.formats.onnx.support import assert_matches, assert_refused, floats, model_of
from tests.support import op_counts

MS = "com.microsoft."
CONSTANTS = {"g": floats(8), "c": floats(8, seed=1), "w": floats(8, 8), "k": floats(3, 3, 3)}


@pytest.mark.parametrize(
    "body",
    [
        f"a = {MS}FastGelu(x, c) b = {MS}BiasGelu(a, g) d = {MS}Gelu(b) y = {MS}QuickGelu(d)",
        f"t = Tanh(x) a, m, v, s = {MS}SkipLayerNormalization(x, t, g, c, c) y = Add(a, s)",
        f"t = Tanh(x) y = {MS}SkipSimplifiedLayerNormalization<epsilon=0.1>(x, t, g)",
        "a = SimplifiedLayerNormalization(x, g) y = LayerNormalization(a, g, c)",
        f"y = {MS}FusedMatMul<alpha=0.5, transA=1>(x, x)",
        f"y = {MS}FusedMatMul<transB=1, transBatchA=1, transBatchB=1>(x, x)",
        f"""f = Flatten<axis=2>(x)
            y = {MS}FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(f, w, c)""",
        f'y = {MS}FusedConv<activation="Clip", activation_params=[-1.0, 0.5], pads=[1,1]>(x, k)',
    ],
)
def test_fused_operators(body):
    assert_matches(
        model_of(f"(float[N,3,8] x) => (float[] y) {{ {body} }}", 14, **CONSTANTS), {"N": 2}
    )


def test_a_quantized_embedding_with_its_norm():
    body = f"""y, lengths = {MS}QEmbedLayerNormalization(
        ids, ids, w, w, w, g, g, ids, s, t, s, t, s, z, z, z, z, z)"""
    values = np.random.default_rng(0).integers(0, 256, (5, 8), np.uint8)
    stored = {"w": values, "g": values[0], "s": np.float32(0.02), "t": np.float32(0.01)}
    text = f"(int32[N,S] ids) => (float[] y, int32[] lengths) {{ {body} }}"
    assert_matches(model_of(text, **stored, z=np.uint8(120)), [np.int32([[1, 1, 0], [1, 1, 1]])])


def test_a_choice_between_quantized_values():
    body = f"""q = QuantizeLinear(x, s, z) r = QuantizeLinear(x, t, z)
               w = {MS}QLinearWhere(c, q, s, z, r, s, z, s, z) y = DequantizeLinear(w, s, z)"""
    stored = {"s": np.float32(0.02), "t": np.float32(0.05), "z": np.uint8(120)}
    assert_matches(model_of(f"(float[3,4] x, bool[3,4] c) => (float[] y) {{ {body} }}", **stored))


def test_embedding_with_its_norm():
    model = model_of(
        f"""(int32[N,S] ids, int32[N,S] kinds, int32[N,S] mask) => (float[] y, int32[] lengths) {{
            y, lengths = {MS}EmbedLayerNormalization(ids, kinds, w, places, w, g, c, mask)
        }}""",
        **CONSTANTS,
        places=floats(6, 8),
    )
    ids = np.int32([[1, 7, 0], [3, 3, 2]])
    assert_matches(model, [ids, ids % 2, np.int32([[1, 1, 0], [1, 1, 1]])])


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (np.int32([2, 3]), ""),
        (np.int32([3, 3, 1, 0]), ", scale=0.3"),
        (np.int32([[1, 1, 0], [1, 0, 1]]), ", unidirectional=1"),
        (np.int32(np.tri(3)[None].repeat(2, 0)), ", qkv_hidden_sizes=[4,4,16]"),
    ],
)
def test_attention(mask, attributes):
    model = model_of(
        f"""(float[N,S,8] x, int32[{",".join(map(str, mask.shape))}] mask) => (float[] y) {{
            y = {MS}Attention<num_heads=2{attributes}>(x, w, c, mask)
        }}""",
        w=floats(8, 24),
        c=floats(24),
    )
    assert_matches(model, [floats(2, 3, 8), mask])


def test_attention_with_a_past():
    model = model_of(
        f"""(float[N,S,8] x, float[2,N,2,P,4] past) => (float[] y, float[] present) {{
            y, present = {MS}Attention<num_heads=2, unidirectional=1>(x, w, c, "", past)
        }}""",
        w=floats(8, 24),
        c=floats(24),
    )
    assert_matches(model, {"N": 2, "S": 3, "P": 4})


def test_multi_head_attention():
    model = model_of(
        f"""(float[N,S,8] q, float[N,S,8] k, float[N,S,8] v, float[1,2,S,T] bias,
             float[N,2,P,4] pk, float[N,2,P,4] pv) => (float[] y, float[] nk, float[] nv) {{
            y, nk, nv = {MS}MultiHeadAttention<num_heads=2, unidirectional=1>(
                q, k, v, c, "", bias, pk, pv)
        }}""",
        c=floats(24),
    )
    assert_matches(model, {"N": 2, "S": 3, "P": 4, "T": 7})


ANGLES = np.outer(np.arange(12), 0.5 ** np.arange(8))
CACHES = {"cos": np.float32(np.cos(ANGLES)), "sin": np.float32(np.sin(ANGLES))}


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [4], "interleaved=0"),
        ((1, 2, 3, 24), [[5, 1, 2]], "interleaved=1, rotary_embedding_dim=16, num_heads=2"),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    ports = f"float{list(shape)} x, int64{list(np.shape(positions))} at"
    body = f"y = {MS}RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    model = model_of(f"({ports}) => (float[] y) {{ {body} }}", **CACHES)
    assert_matches(model, [floats(*shape), np.int64(positions)])


@pytest.mark.parametrize("attributes", ["do_rotary=1", "local_window_size=3, softcap=2.0"])
def test_group_query_attention_in_a_prompt_and_after_it(attributes):
    model = model_of(
        f"""(float[N,S,64] q, float[N,S,32] k, float[N,S,32] v, float[N,2,P,16] pk,
             float[N,2,P,16] pv, int32[N] last, int32 total) => (float[] y, float[] nk) {{
            y, nk, nv = {MS}GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>(
                q, k, v, pk, pv, last, total, cos, sin)
        }}""",
        **CACHES,
    )

    def feed(length, held, last):
        n = len(last)
        new = [floats(n, length, width, seed=i) for i, width in enumerate((64, 32, 32))]
        past = [floats(n, 2, held, 16, seed=i) for i in range(2)]
        return [*new, *past, np.int32(last), np.array(held + length, np.int32)]

    module = assert_matches(model, feed(5, 0, [4]), feed(1, 6, [6, 3]), feed(2, 4, [5]))
    assert "BroadcastTo" not in op_counts(module)


def test_a_form_that_is_not_known_is_refused():
    text = f"(float[2,3,8] x) => (float[] y) {{ y = {MS}Attention<num_heads=2, {{}}=1>(x, w) }}"
    for attribute, message in ("do_rotary", "do_rotary=1"), ("novel", 'no attribute "novel"'):
        assert_refused(model_of(text.replace("{}", attribute), w=floats(8, 24)), message)
