"""onnxruntime's attention operators. Heads are [batch, heads, positions, size] throughout."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import F32, I32, add, cast, make, make_all, mul, sub
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.fused import plus
from circleopt.formats.onnx.lowerings.hybrid import hybrid_matmul
from circleopt.formats.onnx.lowerings.movement import split_into
from circleopt.formats.onnx.lowerings.products import matmul
from circleopt.formats.onnx.lowerings.quantized import dequantize
from circleopt.formats.onnx.table import Call, lowers_contrib
from circleopt.nodes import Node, i32

_HIDDEN = -1e30  # added to a score; two of them still do not overflow


def _last_size(x: Node) -> int:
    return m.static(m.shape(x)[-1])


def _heads(x: Node, count: int | None, size: int | None = None) -> Node:
    if m.rank(x) != 3:
        raise ModelError(f"{x.type} is packed by head; export query, key and value apart")
    if not count or count < 0:
        raise ModelError("its number of heads is missing")
    sizes = [*m.sizes_of(x)[:2], count, size or _last_size(x) // count]
    return m.transpose(m.reshape(x, sizes), [0, 2, 1, 3])


def _merged(x: Node) -> Node:
    return m.flatten(m.transpose(x, [0, 2, 1, 3]), 1, 2)


def _attend(n: Call, query: Node, key: Node, value: Node, *biases: Node | None) -> Node:
    """Query heads that share a key head are stacked as rows, so that the cache is not repeated."""
    (batch, heads, length, size), groups = m.sizes_of(query), m.sizes_of(key)[1]
    rows = m.product([m.static(m.known(heads)) // m.static(m.known(groups)), length])

    def product(x: Node, y: Node, transposed: bool) -> Node:
        x = m.reshape(x, [batch, groups, rows, m.sizes_of(x)[3]])
        result = make(op.BatchMatMul(x, y, adj_y=transposed))
        return m.reshape(result, [batch, heads, length, m.sizes_of(result)[3]])

    scale = n["scale"] or 1 / math.sqrt(m.static(m.known(size)))
    scores = product(mul(query, scale), key, True)
    if cap := n["softcap"]:
        scores = mul(b.tanh(mul(scores, 1 / cap)), cap)
    return _merged(product(make(op.Softmax(plus(scores, *biases))), value, False))


def _masks(n: Call, mask: Node | None, query: Node, key: Node) -> list[Node | None]:
    """What is added to the scores for padding, and for the future of each position."""
    (batch, _, length, _), total = m.sizes_of(query), m.sizes_of(key)[2]
    places, padding, future = m.iota(total), None, None
    if mask and m.rank(mask) == 1:  # the ends of the sequences, and perhaps then their starts
        bounds = m.unsqueeze(m.reshape(mask, [-1, batch]), [2])
        count = m.sizes_of(bounds)[0]
        starts = mul(m.gather(bounds, m.scalar(sub(count, 1))), sub(count, 1))
        mask = b.both(b.less(places, m.gather(bounds, i32(0))), b.at_least(places, starts))
    if mask:
        if m.rank(mask) > 3:
            raise ModelError("a mask of rank 4 is not supported; pass it as attention_bias")
        hidden = b.select(b.greater(cast(mask, I32), 0), b.constant(0, F32), n["mask_filter_value"])
        padding = m.unsqueeze(hidden, [1, 2] if m.rank(mask) == 2 else [1])
    if n["unidirectional"]:
        own = m.unsqueeze(add(m.iota(length), sub(total, length)), [1])
        future = b.select(b.greater(places, own), _HIDDEN, b.constant(0, F32))
    return [padding, future]


_MASKING = {"num_heads": int, "scale": float, "unidirectional": 0, "mask_filter_value": -10000.0}


@lowers_contrib(
    "Attention",
    "input weights bias? mask_index? past? attention_bias?",
    outputs=2,
    qkv_hidden_sizes=list[int],
    do_rotary=0,
    past_present_share_buffer=0,
    **_MASKING,
)
@lowers_contrib(
    "QAttention",
    "input weight bias* input_scale? weight_scale mask_index? input_zero_point? "
    "weight_zero_point? past?",
    outputs=2,
    **_MASKING,
)
def attention(n: Call) -> list[Node | None]:
    n.choice("do_rotary", None, 0)
    n.choice("past_present_share_buffer", None, 0)
    if n.op_type == "QAttention":
        x = n.x  # a float where `fusions` has taken out the DynamicQuantizeLinear before it
        if not x.type.dtype.is_float:
            x = dequantize(x, n.required("input_scale"), n.operand("input_zero_point"))
        scale, zero = n.required("weight_scale"), n.operand("weight_zero_point")
        projected = hybrid_matmul(n, x, n.y, scale, zero, n.operand("bias"))
    else:
        projected = plus(matmul(n.x, n.y), n.operand("bias"))
    widths = n["qkv_hidden_sizes"] or [_last_size(projected) // 3] * 3
    query, key, value = (_heads(x, n["num_heads"]) for x in split_into(projected, widths, 2))
    if past := n.operand("past"):
        key, value = (m.concat([m.gather(past, i32(i)), x], 2) for i, x in enumerate((key, value)))
    masks = _masks(n, n.operand("mask_index"), query, key)
    result = _attend(n, query, key, value, n.operand("attention_bias"), *masks)
    return [result, make(op.Pack([key, value])) if any(n.wanted[1:]) else None]


@lowers_contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value?",
    outputs=3,
    **_MASKING,
)
def multi_head_attention(n: Call) -> list[Node]:
    parts = [n.x, n.required("key"), n.required("value")]
    if bias := n.operand("bias"):
        width = _last_size(n.x)
        biases = split_into(bias, [width, width, _last_size(bias) - 2 * width], 0)
        parts = [x if m.rank(x) == 4 else add(x, y) for x, y in zip(parts, biases, strict=True)]
    query = _heads(parts[0], n["num_heads"])
    key, value = (x if m.rank(x) == 4 else _heads(x, n["num_heads"]) for x in parts[1:])
    if past := n.operand("past_key"):
        key, value = m.concat([past, key], 2), m.concat([n.required("past_value"), value], 2)
    masks = _masks(n, n.operand("key_padding_mask"), query, key)
    return [_attend(n, query, key, value, n.operand("attention_bias"), *masks), key, value]


def _rotated(n: Call, x: Node, positions: Node, interleaved: bool, width: int = 0) -> Node:
    """Rotary position embedding of the first `width` elements of each head."""
    cos, sin = (
        m.unsqueeze(m.gather(n.required(name), positions), [1])
        for name in ("cos_cache", "sin_cache")
    )
    half, size = width // 2 or _last_size(cos), _last_size(x)
    cos, sin = (m.sliced(each, {3: slice(half)}) for each in (cos, sin))
    turning, rest = m.sliced(x, {3: slice(2 * half)}), m.sliced(x, {3: slice(2 * half, size)})
    if interleaved:
        real, imaginary = (m.sliced(turning, {3: slice(start, None, 2)}) for start in (0, 1))
    else:
        real, imaginary = make_all(op.Split(i32(3), turning, num_splits=2))
    pair = [sub(mul(real, cos), mul(imaginary, sin)), add(mul(imaginary, cos), mul(real, sin))]
    if interleaved:
        pair = [m.flatten(m.concat([m.unsqueeze(each, [4]) for each in pair], 4), 1, 2, 3)]
    return m.concat([*pair, rest], 3)


@lowers_contrib(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def rotary_embedding(n: Call) -> Node:
    n.choice("scale", 1)
    x, positions = n.x, cast(n.y, I32)
    if m.rank(x) == 3:
        x = _heads(x, n["num_heads"] or _last_size(x) // (2 * _last_size(n.required("cos_cache"))))
    if m.rank(positions) < 2:  # the position of the first element
        positions = m.unsqueeze(add(m.iota(m.sizes_of(x)[2]), positions), [0])
    result = _rotated(n, x, positions, n["interleaved"], n["rotary_embedding_dim"])
    return _merged(result) if m.rank(n.x) == 3 else result


@lowers_contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias?",
    outputs=3,
    num_heads=int,
    kv_num_heads=int,
    scale=float,
    softcap=0.0,
    do_rotary=0,
    rotary_interleaved=0,
    local_window_size=-1,
    smooth_softmax=0,
    causal=1,
)
def group_query_attention(n: Call) -> list[Node]:
    """The new keys follow each sequence's own past, in a cache that may be longer than both."""
    n.choice("smooth_softmax", 0, -1)
    n.choice("causal", 1)
    counts, parts = [n["num_heads"], n["kv_num_heads"], n["kv_num_heads"]], [n.x]
    if not all(counts):
        raise ShapeError("its number of heads is missing")
    if n.operand("key"):
        parts += [n.required("key"), n.required("value")]
    else:
        parts = split_into(n.x, [_last_size(n.x) // sum(counts) * count for count in counts], 2)
    query, key, value = map(_heads, parts, counts)
    length, total = m.sizes_of(query)[2], m.reshape(n.required("total_sequence_length"), [])
    # In a first prompt, seqlens_k tells how much is padding, and nothing is past.
    starts = sub(add(m.reshape(n.required("seqlens_k"), [-1, 1]), 1), length)
    starts = mul(starts, cast(b.greater(total, length), I32))
    positions = add(starts, m.iota(length))
    if n["do_rotary"]:
        given = n.operand("position_ids")
        turns = cast(given, I32) if given else positions
        query, key = (_rotated(n, x, turns, n["rotary_interleaved"]) for x in (query, key))
    if past := n.operand("past_key"):
        held = m.sizes_of(past)[2]
        places = m.iota(b.maximum(total, held))
        new = b.minimum(sub(places, starts), length)  # `length` stands for the row of zeros
        sources = b.select(b.less(new, 0), places, add(new, held))
        key, value = (
            make(
                op.Gather(m.concat([old, m.pad(x, {2: (0, 1)})], 2), sources, axis=2, batch_dims=1)
            )
            for old, x in ((past, key), (n.required("past_value"), value))
        )
    ages = sub(m.unsqueeze(positions, [1, 3]), m.iota(m.sizes_of(key)[2]))
    seen = b.at_least(ages, 0)
    if n["local_window_size"] > 0:
        seen = b.both(seen, b.less(ages, n["local_window_size"]))
    if bias := n.operand("attention_bias"):
        bias = m.pad(bias, {3: (0, sub(m.sizes_of(key)[2], m.sizes_of(bias)[3]))})
    return [
        _attend(n, query, key, value, bias, b.select(seen, b.constant(0, F32), _HIDDEN)),
        key,
        value,
    ]
