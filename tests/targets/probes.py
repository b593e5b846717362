"""Small uses of each operator, over ranks, axes, options and types, to hold against a runtime.

A probe is the body of a function in the text form, where `%[2, 3]` stands for a new input of that
shape and `$[2, 3]` for a random constant. Both are float32 unless a dtype comes before the
bracket; `%ids[4]` is an int32 input of zeros and ones.
"""

# ruff: noqa: E501  (a probe reads best on one line)

import itertools
import math
import re

import numpy as np

import circleopt
from circleopt import nodes as op
from tests.support import model
from tests.targets.samples import DTYPES, samples

SHAPES = [
    [], [6], [1, 6], [3, 6], [1, 4, 6], [2, 4, 6], [1, 4, 2, 6], [2, 4, 3, 6], [1, 2, 3, 4, 6],
    [2, 3, 2, 4, 6], [2, 2, 3, 2, 2, 4],
]  # fmt: skip
IMAGES = [[1, 6, 8, 4], [2, 7, 5, 3]]
ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
PLAIN = ("i32", "i64", "bool")

_UNARY = (
    "abs ceil cos elu exp floor gelu hard_swish log neg relu relu0_to1 relu6 relu_n1_to_1 round "
    "rsqrt sign sin sqrt square tanh logistic zeros_like l2_normalization log_softmax softmax"
)
_BINARY = (
    "add sub mul div floor_div floor_mod maximum minimum pow squared_difference prelu atan2 "
    "less less_equal greater greater_equal equal not_equal"
)
_REDUCTIONS = "mean sum reduce_max reduce_min reduce_prod"
_LEAF = re.compile(r"([%$])(\w*)(\[[\d, ]*\])(<[^>]*>)?")


def _axes():
    return [(shape, axis) for shape in SHAPES for axis in range(len(shape))]


def _with(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _ints(values):
    return str(values) if values else "i32[0] {}"


def _broadcasts(shape):
    """Shapes that broadcast to this one."""
    found = [shape, [], [1], [1] * len(shape), *(shape[i:] for i in range(len(shape)))]
    for axis, size in enumerate(shape):
        alone = _with([1] * len(shape), axis, size)
        found += [_with(shape, axis, 1), alone, alone[axis:], alone[1:]]
    return [list(each) for each in dict.fromkeys(map(tuple, found))]


def elementwise():
    for name in _UNARY.split():
        thorough = name in ("tanh", "relu", "softmax", "log_softmax", "l2_normalization", "neg")
        for shape in SHAPES if thorough else ([3, 6], [2, 3, 2, 4, 6]):
            yield f"{name}(%{shape})"
    yield from ("gelu(%[3, 6], approximate=true)", "softmax(%[3, 6], beta=0.5)", "tanh($[3, 6])")
    yield from (f"leaky_relu(%[3, 6], alpha={alpha})" for alpha in (0.1, 0.0, -0.5, 2.0))
    yield from (f"pow(%[3, 6], {power})" for power in (2.0, 3.0, -1.0, 0.5, 4.0, -2.0, 1.0, 5.0))
    yield "pow(%[3, 6], f32[6] {2.0})"
    yield from (
        f"{name}(%[3, 6] * 100.0)" for name in ("tanh", "logistic", "softmax", "gelu", "elu")
    )
    for name in _BINARY.split():
        for shape in ([3, 6], [1, 4, 6], [2, 4, 3, 6], [1, 2, 3, 4, 6]):
            yield from (f"{name}(%{shape}, {y})" for y in (f"%{shape}", "$[6]", "$[]", "%[6]"))
            yield from (f"{name}({x}, %{shape})" for x in ("$[]", "$[6]", f"${shape}"))
        yield f"%x = %[3, 6]; {name}(%x, %x)"
        for dtype in PLAIN[:2]:
            yield from (f"{name}(%{dtype}[3, 6], {y}{dtype}[6])" for y in "%$")
    for name in ("add", "sub", "mul", "div"):
        for activation, dtype in itertools.product(ACTIVATIONS, ("f32", "i32")):
            yield f"{name}(%{dtype}[3, 6], %{dtype}[3, 6], fused_activation_function={activation})"
    for name in ("logical_and", "logical_or", "equal", "not_equal", "mul"):
        for y in ("%bool[2, 4, 6]", "$bool[2, 4, 6]", "%bool[1, 1, 6]", "%bool[6]"):
            yield f"{name}(%bool[2, 4, 6], {y})"
    for shape, count in itertools.product(SHAPES[1::3], (2, 3)):
        yield f"add_n([{', '.join([f'%{shape}'] * count)}])"
    yield "add_n([%[3, 6], $[3, 6]])"
    for source, result in itertools.product(("f32", *PLAIN, "i8", "u8", "i16"), repeat=2):
        if (source, result) != ("f32", "u8"):  # which is undefined below zero
            yield f"cast(%{source}[3, 6], type={result})"
    yield from (f"cast(%{shape} > 0.0, type=f32)" for shape in SHAPES)


def broadcasting():
    for shape in SHAPES:
        names = ["add", "mul", "sub"] if len(shape) < 5 else ["mul"]
        for other in _broadcasts(shape):
            for name, kind in itertools.product(names, "%$"):
                yield f"{name}(%{shape}, {kind}{other})"
                if name != "add":
                    yield f"{name}({kind}{other}, %{shape})"
            yield f"prelu(%{shape}, ${other})"
            if 1 < len(shape) < 5:
                yield f"sub(${shape}, %{other})"
                yield f"add(%i32{shape}, $i32{other})"
                yield f"logical_and(%bool{shape}, $bool{other})"
                yield f"maximum(%{shape}, %{other})"
                yield f"select_v2(%bool{other}, %{shape}, %{shape})"
                yield f"select_v2(%bool{shape}, %{shape}, ${other})"
            if shape:
                yield f"broadcast_to(%{other}, {shape})"
        yield from (f"select({kind}bool{shape}, %{shape}, %{shape})" for kind in "%$")
        yield f"select_v2(%{shape} > 0.0, %[], %{shape})"
        yield f"select_v2($bool{shape}, $[], %{shape})"
        yield f"select_v2(%bool{shape}, $[], $[1])"
        yield f"select(%bool{shape[:1]}, %{shape}, %{shape})"
        for name in ("add", "div", "minimum", "squared_difference", "less", "pow", "floor_mod"):
            yield from (f"{name}(%{shape}, %{other})" for other in (shape, [*shape[:-1], 1]))
    for x, y in (
        ([3, 1], [1, 6]),
        ([2, 4, 1], [2, 1, 6]),
        ([1, 4, 1, 6], [2, 1, 3, 1]),
        ([4, 1], [6]),
    ):
        for name in ("add", "mul", "sub", "maximum", "less"):
            yield from (f"{name}(%{x}, %{y})", f"{name}(%{x}, ${y})", f"{name}(${x}, %{y})")
    for dtype in PLAIN:
        yield f"select_v2(%bool[2, 4, 6], %{dtype}[2, 4, 6], %{dtype}[2, 4, 6])"


def reductions():
    for shape in SHAPES[1:]:
        rank = len(shape)
        counts = range(1, rank + 1) if rank < 5 else (1,)
        choices = [list(c) for k in counts for c in itertools.combinations(range(rank), k)]
        for axes, keep in itertools.product([*choices, [-1]], ("true", "false")):
            for name in ("mean", "sum", "reduce_max"):
                yield f"{name}(%{shape}, {axes}, keep_dims={keep})"
    for name in _REDUCTIONS.split():
        for axes in ("1", "[1, 1]", "[-2, -1]", "[1i64]", "i32[0] {}", "%ids[1]"):
            yield f"{name}(%[2, 4, 6], {axes})"
        for shape, axes in (([1, 4, 3, 1], [1]), ([1, 4, 4, 4], [1]), ([2, 3, 3, 3], [2, 3])):
            yield f"{name}(%{shape}, {axes})"
        yield f"{name}(%[2, 4, 3, 6], [2, 1], keep_dims=true)"
    for shape, axis in _axes():
        yield from (f"arg_max(%{shape}, {axis}, output_type=i32)", f"cumsum(%{shape}, {axis})")
    for name, axis, dtype in itertools.product(("arg_max", "arg_min"), ("-1", "[1]"), PLAIN[:2]):
        yield f"{name}(%[2, 4, 6], {axis}, output_type={dtype})"
    yield from (f"cumsum(%[1, 4, 2, 6], 1, {flag}=true)" for flag in ("exclusive", "reverse"))
    yield from (f"%t = topk_v2(%{shape}, 2); return %t.0, %t.1" for shape in [*SHAPES[1:8], [1, 8]])


def movement():
    for shape in SHAPES:
        rank, count = len(shape), math.prod(shape)
        for target in ([-1], [1, count], [1, 1, -1], [-1, 1, 1, 1], shape[::-1], [1, *shape]):
            yield f"reshape(%{shape}, {_ints(target)})"
        yield from (f"shape(%{shape}, out_type=i32)", f"rank(%{shape})", f"squeeze(%{[1, *shape]})")
        for axis in (*range(rank + 1), -1):
            yield f"expand_dims(%{shape}, {axis})"
            yield f"pack([%{shape}, %{shape}], axis={axis})"
        perms = list(itertools.permutations(range(rank)))
        for perm in perms[:: 1 if rank < 5 else len(perms) // 7] if rank else ():
            yield f"transpose(%{shape}, {list(perm)})"
    for shape, axis in _axes():
        x, zeros, ones = f"%{shape}", [0] * len(shape), [1] * len(shape)
        size, pads = shape[axis], _with([[0, 0]] * len(shape), axis, [1, 2])
        yield f"concatenation([{x}, %{_with(shape, axis, 4)}], axis={axis})"
        yield f"concatenation([${_with(shape, axis, 1)}, {x}], axis={axis - len(shape)})"
        yield from (f"pad({x}, {pads})", f"padv2({x}, {pads}, 1.5)")
        yield f"tile({x}, {_with(ones, axis, 2)})"
        yield f"reverse_v2({x}, [{axis}])"
        yield f"%s = unpack({x}, num={size}, axis={axis}); return %s.0, -%s.{size - 1}"
        yield f"split_v({x}, [{size}], {axis}, num_splits=1).0"
        for indices in (
            ("[0, 0, 0]", "0") if size == 1 else ("[1, 0, 1]", "1", "%ids[3]", "%ids[1, 3]")
        ):
            yield f"gather({x}, {indices}, axis={axis})"
        if size == 1:
            continue
        begin = _with(zeros, axis, 1)
        yield f"slice({x}, {begin}, {_with(shape, axis, size - 1)})"
        yield f"slice({x}, {begin}, {[-1] * len(shape)})"
        yield f"slice({x}, {zeros}, {_with([-1] * len(shape), axis, 1)})"
        yield f"strided_slice({x}, {begin}, {shape}, {_with(ones, axis, 2)})"
        yield f"strided_slice({x}, {begin}, {_with(shape, axis, 2)}, {ones}, shrink_axis_mask={1 << axis})"
        yield f"%s = split_v({x}, [1, -1], {axis}, num_splits=2); return %s.0, %s.1"
        yield f"%s = split({axis}, {x}, num_splits={size}); return %s.0, %s.1"
        for mode in ("REFLECT", "SYMMETRIC"):
            yield f"mirror_pad({x}, {_with(pads, axis, [1, 1])}, mode={mode})"
    for shape in SHAPES[1:8]:
        x, rank = f"%{shape}", len(shape)
        zeros, ones, every = [0] * rank, [1] * rank, (1 << rank) - 1
        for arguments in (
            f"{zeros}, {zeros}, {_with(ones, rank - 1, -1)}, begin_mask={every}, end_mask={every}",
            f"{_with(ones, rank - 1, 2)}, {zeros}, {ones}, begin_mask={every >> 1}, end_mask={every}",
            f"{_with(zeros, rank - 1, -3)}, {_with(shape, rank - 1, -1)}, {ones}",
            f"{zeros}, {[99] * rank}, {_with(ones, rank - 1, 4)}",
            f"{_with(zeros, rank - 1, 1)}, {[99] * rank}, {ones}",
            f"{_with(zeros, rank - 1, -99)}, {_with(shape, rank - 1, 2)}, {ones}",
            f"{_with(zeros, rank - 1, -1)}, {_with(shape, rank - 1, 0)}, {ones}, "
            f"shrink_axis_mask={1 << rank - 1}",
            "[0], [1], [1]",
            "[0, 1], [0, 3], [1, 1], ellipsis_mask=1",
            "[0, 0], [0, 1], [1, 1], new_axis_mask=1",
        ):
            yield f"strided_slice({x}, {arguments})"
        yield f"slice({x}, i64[{rank}] {{0}}, i64[{rank}] {{1}})"
        yield f"slice({x}, %ids[{rank}] * {_with(zeros, rank - 1, 1)}, {ones})"
        yield f"pad({x}, i64[{rank}, 2] {{1}})"
        yield f"tile({x}, i64[{rank}] {{2}})"
        yield f"transpose({x}, {[-1, *range(rank - 1)]})"
        yield f"reshape({x}, new_shape=[{math.prod(shape)}])"
        yield f"reshape({x}, shape(%{shape[::-1]}, out_type=i32))"
        yield f"%s = split(-1, {x}, num_splits=2); return %s.0, %s.1"
        yield f"%s = split_v({x}, [2, 4], -1, num_splits=2); return %s.0, %s.1"
        yield f"%s = unpack({x}, num=6, axis=-1); return %s.0, %s.5"
        yield f"%x = {x}; concatenation([%x, %x, %x], axis=-1)"
        yield from (
            f"concatenation([{x}], axis=0)",
            f"pack([{x}], axis=0)",
            f"pack([{x}, ${shape}], axis=0)",
        )
        yield from (f"gather({x}, [1, 0], axis=-1)", f"gather({x}, [1i64, 0], axis={rank - 1})")
        yield from (f"gather_nd({x}, [[0], [0]])", f"reverse_v2({x}, [-1])")
        yield f"dynamic_update_slice({x}, %{_with(shape, rank - 1, 2)}, {_with(zeros, rank - 1, 1)})"
        yield f"dynamic_update_slice({x}, %{_with(shape, rank - 1, 2)}, %ids[{rank}])"
        yield f"one_hot(%ids{shape}, 3, 1.0, 0.0, axis=-1)"
    for dtype in PLAIN:
        x = f"%{dtype}[1, 4, 6]"
        yield f"concatenation([{x}, ${dtype}[1, 2, 6]], axis=1)"
        yield f"concatenation([%{dtype}[4], ${dtype}[2]], axis=0)"
        yield f"gather(${dtype}[6], %ids[3], axis=0)"
    for depth in (3, 4, 8, 9):
        yield f"arg_max(%[1, 9, 5, {depth}], 3, output_type=i32)"
        yield f"reverse_v2(%[1, 3, 5, {depth}], [3])"
    for indices, table in itertools.product(
        ([], [5], [1, 5], [2, 5], [1, 2, 5]), ([7], [7, 6], [7, 4, 6])
    ):
        yield f"gather(${table}, %ids{indices}, axis=0)"
        yield f"embedding_lookup(%ids{indices}, ${table})"
    yield "gather($[7, 6], cast(%ids[5], type=i64), axis=0)"
    yield "gather(%[2, 4, 6], %ids[2, 3], axis=1, batch_dims=1)"
    yield from ("reverse_v2(%[2, 4, 6], [1, 2])", "one_hot(%ids[1, 1, 1, 1], 3, 2.0, 1.0, axis=-1)")
    yield from (
        f"one_hot(%ids{s}, 3, 1.0, 0.0, axis={a})" for s in ([4, 1], [1, 1, 4]) for a in (-1, 1)
    )
    yield from ("fill([2, 3], %[])", "range(0, %i32[] * 0 + 4, 1)", "where(%bool[3, 4])")


def windows():
    geometries = [(1, 1, 1), (3, 1, 1), (3, 2, 1), (2, 2, 1), (3, 1, 2), (4, 3, 1), (1, 2, 1)]
    for shape, padding in itertools.product(IMAGES, ("SAME", "VALID")):
        x, (batch, height, width, depth) = f"%{shape}", shape
        for k, stride, dilation in geometries:
            steps = f"padding={padding}, stride_h={stride}, stride_w={stride}"
            spread = f"{steps}, dilation_h_factor={dilation}, dilation_w_factor={dilation}"
            yield f"conv2d({x}, $[5, {k}, {k}, {depth}], $[5], {spread})"
            for m in (1, 2):
                weights = f"$[1, {k}, {k}, {m * depth}], $[{m * depth}]"
                yield f"depthwise_conv2d({x}, {weights}, depth_multiplier={m}, {spread})"
            for name in ("max_pool2d", "average_pool2d", "l2_pool2d"):
                yield f"{name}({x}, filter_height={k}, filter_width={k}, {steps})"
            more = max(k - stride, 0) if padding == "VALID" else 0
            result = [batch, height * stride + more, width * stride + more, 5]
            yield f"transpose_conv({result}, $[5, {k}, {k}, {depth}], {x}, $[5], {steps})"
        for uneven in (
            "stride_h=2",
            "stride_w=2",
            "dilation_h_factor=2",
            "stride_h=2, dilation_w_factor=2",
        ):
            yield f"conv2d({x}, $[5, 3, 2, {depth}], $[5], padding={padding}, {uneven})"
            yield f"depthwise_conv2d({x}, $[1, 3, 2, {depth}], $[{depth}], padding={padding}, {uneven})"
    for shape in IMAGES:
        x, (batch, height, width, depth) = f"%{shape}", shape
        grown = [batch, 2 * height, 2 * width, 5]
        for weights, bias in itertools.product("$%", ("$[{}]", "%[{}]", "none")):
            yield f"conv2d({x}, {weights}[5, 3, 3, {depth}], {bias.format(5)})"
            yield f"depthwise_conv2d({x}, {weights}[1, 3, 3, {depth}], {bias.format(depth)})"
            yield f"transpose_conv({grown}, {weights}[5, 3, 3, {depth}], {x}, {bias.format(5)}, stride_h=2, stride_w=2)"
        for activation in ACTIVATIONS:
            fused = f"fused_activation_function={activation}"
            yield f"conv2d({x}, $[5, 3, 3, {depth}], $[5], {fused})"
            yield f"depthwise_conv2d({x}, $[1, 3, 3, {depth}], $[{depth}], {fused})"
            yield f"transpose_conv({grown}, $[5, 3, 3, {depth}], {x}, $[5], stride_h=2, stride_w=2, {fused})"
            yield f"max_pool2d({x}, filter_height=2, filter_width=2, {fused})"
            yield f"average_pool2d({x}, filter_height=2, filter_width=2, {fused})"
        yield f"depthwise_conv2d({x}, $[1, 3, 3, {2 * depth}], $[{2 * depth}], depth_multiplier=1)"
        yield f"depthwise_conv2d({x}, $[1, 3, 3, {depth}], $[{depth}], depth_multiplier=0)"
        for per_group, filters in ((4, 8), (4, 6), (2, 8), (1, 8)):
            yield f"conv2d(%[{batch}, 5, 4, 8], $[{filters}, 3, 3, {per_group}], $[{filters}])"
        for name in ("resize_bilinear", "resize_nearest_neighbor"):
            for size in (grown[1:3], [4, 11], [1, 1]):
                for flag in (
                    "align_corners=false",
                    "align_corners=true",
                    "half_pixel_centers=true",
                ):
                    yield f"{name}({x}, {size}, {flag})"
        for block, channels in ((1, 4), (2, 4), (2, 16), (3, 18)):
            yield f"depth_to_space(%[{batch}, 3, 2, {channels}], block_size={block})"
            yield f"space_to_depth(%[{batch}, 6, 12, {channels}], block_size={block})"
        yield f"space_to_batch_nd(%[{batch}, 4, 5, 3], [2, 2], [[0, 0], [1, 0]])"
        yield f"batch_to_space_nd(%[{4 * batch}, 4, 5, 3], [2, 2], [[0, 0], [1, 0]])"
        yield f"local_response_normalization({x}, radius=1, bias=1.0, alpha=0.5, beta=0.5)"
    for k, stride, size, batch in itertools.product((1, 2, 3, 4, 5), (1, 2, 3, 4), (4, 5), (1, 2)):
        for short in (0, 1)[:stride]:
            result = [batch, size * stride - short, size * stride - short, 2]
            operands = f"{result}, $[2, {k}, {k}, 3], %[{batch}, {size}, {size}, 3], $[2]"
            yield f"transpose_conv({operands}, stride_h={stride}, stride_w={stride})"
    yield "space_to_batch_nd(%[1, 4, 3], [2], [[0, 0]])"
    yield "batch_to_space_nd(%[2, 4, 3], [2], [[0, 0]])"
    yield "conv3d(%[1, 4, 4, 4, 2], $[2, 2, 2, 2, 3], $[3])"


def products():
    for shape, keep in itertools.product([*SHAPES[1:], [1, 1, 6], [3, 1, 1, 6]], ("true", "false")):
        for weights in ("$[5, 6], $[5]", "$[5, 6]", "%[5, 6], $[5]", "$[5, 6], %[5]"):
            yield f"fully_connected(%{shape}, {weights}, keep_num_dims={keep})"
        for depth in (math.prod(shape), math.prod(shape[1:]), 3):
            yield f"fully_connected(%{shape}, $[5, {depth}], $[5], keep_num_dims={keep})"
    for activation in ACTIVATIONS:
        yield f"fully_connected(%[3, 6], $[5, 6], $[5], fused_activation_function={activation})"
    for x, rows in itertools.product(([1, 8], [3, 8], [1, 3, 8], [1, 1, 3, 8]), (4, 5)):
        yield from (f"fully_connected(%{x}, %[{rows}, 8], {b})" for b in ("none", f"$[{rows}]"))
    yield from ("fully_connected($[3, 6], %[5, 6])", "fully_connected(%[3, 6], $[5, 6], $[1, 5])")
    batches = ([], [1], [2], [1, 3], [2, 3], [2, 1], [1, 1], [1, 2, 3])
    for left, right in itertools.product(batches, repeat=2):
        for x, y in ("%%", "%$", "$%") if left == right or not (left and right) else ("%%", "%$"):
            yield f"batch_matmul({x}{[*left, 4, 6]}, {y}{[*right, 6, 5]})"
    for batch, y in itertools.product(batches[:5], "%$"):
        yield f"batch_matmul(%{[*batch, 6, 4]}, {y}{[*batch, 6, 5]}, adj_x=true)"
        yield f"batch_matmul(%{[*batch, 4, 6]}, {y}{[*batch, 5, 6]}, adj_y=true)"
        yield f"%x = %{[*batch, 4, 4]}; batch_matmul(%x, %x)"
    for shape in SHAPES[2:8]:
        yield f"rms_norm(%{shape}, $[6], epsilon=0.001)"
        yield f"rms_norm(%{shape}, $[1], epsilon=0.001)"
    yield "instance_norm(%[2, 4, 3, 6], $[6], $[6], epsilon=0.001)"
    yield from (f"rope(%[1, 2, {n}, 6], $[1, 1, {n}, 6], $[1, 1, {n}, 6])" for n in (1, 4))


def packed_weights():
    """Float arithmetic on weights that are stored smaller."""
    for dtype in ("f16", "i8", "u8", "i4"):
        scale = "" if dtype == "f16" else "<scale=0.25>"
        for body in (
            "fully_connected(%[3, 8], W[4, 8], $[4])",
            "conv2d(%[1, 5, 4, 8], W[4, 3, 3, 8], $[4])",
            "depthwise_conv2d(%[1, 5, 4, 4], W[1, 3, 3, 4], $[4])",
            "batch_matmul(%[1, 3, 8], W[8, 4])",
            "gather(W[6, 8], %ids[3], axis=0)",
            "embedding_lookup(%ids[3], W[6, 8], type=f32)",
            "add(%[1, 5, 4, 8], W[8])",
            "prelu(%[1, 5, 4, 8], W[1, 1, 8])",
        ):
            yield re.sub(r"W(\[.*?\])", rf"dequantize(${dtype}\1{scale})", body)
            if dtype in ("i8", "i4") and "depthwise" not in body:  # that needs a scale per channel
                yield re.sub(r"W(\[.*?\])", rf"${dtype}\1{scale}", body)
    for dtype in ("i8", "i4"):
        scales = "<scale=[0.25, 0.5, 0.125, 0.25], axis={}>"
        yield f"fully_connected(%[3, 8], ${dtype}[4, 8]{scales.format(0)}, $[4])"
        yield f"conv2d(%[1, 5, 4, 8], ${dtype}[4, 3, 3, 8]{scales.format(0)}, $[4])"
        yield f"depthwise_conv2d(%[1, 5, 4, 4], ${dtype}[1, 3, 3, 4]{scales.format(3)}, $[4])"
        yield f"fully_connected(%[3, 8], dequantize(${dtype}[4, 8]{scales.format(0)}), $[4])"
    for dtype in ("i8", "u8", "i16"):
        yield f"dequantize(quantize(%[3, 6], type={dtype}[3, 6]<scale=0.125>))"


def neighbours():
    """Operators that are right alone, in company."""
    for shape, name in itertools.product(([3, 8], [1, 4, 2, 8]), ("add", "mul", "sub", "maximum")):
        halves = f"%s = split(-1, %{shape}, num_splits=2); "
        for body in (
            "%s.0, %s.1",
            "%s.1, %s.0",
            "%s.0, tanh(%s.1)",
            "tanh(%s.0), %s.1",
            "%s.1, $[]",
        ):
            yield f"{halves}{name}({body})"
        yield f"%s = split_v(%{shape}, [4, 4], -1, num_splits=2); {name}(%s.0, %s.1)"
        yield f"%s = unpack(%{shape}, num=8, axis={len(shape) - 1}); {name}(%s.0, %s.1)"
        yield f"%x = tanh(%{shape}); {name}(%x, %x)"
        yield f"%x = tanh(%{shape}); {name}(abs(%x), %x)"
    for body in (
        "%s.0 + %s.0 * %s.1", "%s.0 * logistic(%s.0) + %s.1", "%s.1 + %[1, 4, 2, 4]",
        "%[1, 4, 2, 4] + %s.0", "tanh(%s.0) * tanh(%s.1)", "tanh(%s.0) * abs(%s.1), %s.1",
        "(%s.0 + 1.0) * (%s.1 + 2.0)", "%s.0 + %s.1, %s.0 - %s.1", "tanh(%s.0), %s.0 + %s.1",
        "concatenation([%s.1, %s.0], axis=3)", "concatenation([tanh(%s.1), %s.0], axis=3)",
        "conv2d(%s.1, $[4, 1, 1, 4], $[4]) + %s.0", "conv2d(%s.0, $[4, 1, 1, 4], $[4]) + %s.1",
        "conv2d(%s.1, $[4, 1, 1, 4], $[4]) + %s.1, %s.0", "%s.0 * mean(%s.1, [1], keep_dims=true)",
        "reshape(%s.0, [1, 4, 2, 4]) + %s.1", "%s.0 + reshape(%s.1, [1, 4, 2, 4])",
        "reshape(%s.0, [8, 4]) + reshape(%s.1, [8, 4])", "tanh(%s.0), abs(%s.1) + 1.0",
    ):  # fmt: skip
        yield f"%s = split(-1, %[1, 4, 2, 8], num_splits=2); return {body}"
    for i, j in itertools.permutations(range(3), 2):
        yield f"%s = split(1, %[1, 6, 2, 8], num_splits=3); %s.{i} - %s.{j}"
    yield "%s = split(-1, %[3, 8], num_splits=2); return tanh(%s.0), tanh(%s.1)"
    yield "%s = split(-1, %[3, 8], num_splits=2); return tanh(%s.1)"
    image = "%[1, 4, 4, 4]"
    margins = "[[0, 0], [1, 1], [1, 1], [0, 0]]"
    makers = [
        f"conv2d({image}, $[4, 3, 3, 4], $[4])",
        f"depthwise_conv2d({image}, $[1, 3, 3, 4], $[4])",
        f"transpose_conv([1, 4, 4, 4], $[4, 3, 3, 4], {image}, $[4])",
        f"fully_connected({image}, $[4, 4], $[4], keep_num_dims=true)",
        *(f"pad({x}, {margins})" for x in (image, f"relu({image})")),
        *(f"padv2({image}, {margins}, {value})" for value in ("0.0", "1.5", "-3e38")),
        f"mirror_pad({image}, {margins})",
        "pad(%[1, 4, 4, 2], [[0, 0], [0, 0], [0, 0], [0, 2]])",
        *(f"{image} {sign} $[4]" for sign in "+*"),
        f"reshape(tanh({image}), [1, 4, 4, 4])",
    ]
    readers = [
        *(f"%x {sign} {y}" for sign in "+*" for y in ("$[4]", "$[]")),
        *("%x + tanh(%x)", "relu(%x)", "reshape(%x, [-1, 4])"),
        "conv2d(%x, $[4, 3, 3, 4], $[4], padding=VALID)",
        "conv2d(%x, $[4, 3, 3, 4], $[4], padding=SAME)",
        "depthwise_conv2d(%x, $[1, 3, 3, 4], $[4], padding=VALID)",
        "fully_connected(%x, $[4, 4], $[4])",
        *(
            f"{p}_pool2d(%x, filter_height=2, filter_width=2, padding=VALID)"
            for p in ("max", "average")
        ),
    ]
    for maker, reader, shown in itertools.product(makers, readers, ("", "%x, ")):
        if "e38" not in maker or "max" in reader:
            yield f"%x = {maker}; return {shown}{reader}"
    for name, order in itertools.product(("concatenation", "pack"), ("01", "10", "011")):
        parts = ", ".join(f"%s.{i}" for i in order)
        yield f"%s = split(-1, tanh(%[1, 2, 8]), num_splits=2); tanh({name}([{parts}], axis=2))"
    yield "%x = %[1, 4, 6]; pack([%x, %x], axis=1)"
    yield "%x = tanh(%[3, 8]); return %x, abs(%x) + 1.0"
    yield "%x = %[3, 8] > 0.0; return cast(%x, type=f32), select_v2(%x, %[3, 8], 0.0)"
    yield "cast(logical_and(%[3, 8] > 0.0, logical_not(%[3, 8] > 1.0)), type=f32)"
    yield "cast(reshape(%[3, 8] > 0.0, [1, 24]), type=f32)"


FAMILIES = (
    elementwise,
    broadcasting,
    reductions,
    movement,
    windows,
    products,
    packed_weights,
    neighbours,
)


def _values(rng, dtype, shape):
    if dtype in ("f32", "f16"):
        values = 3 * rng.standard_normal(shape)
    elif dtype in ("bool", "ids"):
        values = rng.integers(0, 2, shape)
    else:  # never 0, which no integer may be divided by
        values = rng.integers(1, 8, shape) * rng.choice([1, 1 if dtype == "u8" else -1], shape)
    return np.asarray(values).astype(circleopt.Type(dtype.replace("ids", "i32")).dtype.numpy)


def build(probe):
    """The module that a probe stands for, and inputs for it."""
    rng, parameters, inputs = np.random.default_rng(0), [], []

    def leaf(match):
        kind, dtype, shape, quantization = match.groups("")
        values = _values(rng, dtype or "f32", [int(size) for size in re.findall(r"\d+", shape)])
        written = f"{(dtype or 'f32').replace('ids', 'i32')}{shape}{quantization}"
        if kind == "$":
            return f"{written} {{{str(values.ravel().tolist())[1:-1].lower()}}}"
        parameters.append(f"%in{len(inputs)}: {written}")
        inputs.append(values)
        return f"%in{len(inputs) - 1}"

    if sample := re.fullmatch(r"(\w+) of (\w+)", probe):
        x, nodes = samples(sample[2])
        module = model(x, list(nodes[sample[1]].results))
        if isinstance(node := nodes[sample[1]], op.Binary | op.BatchMatMul):
            y = op.Input(name="y", type=x.type)
            x, nodes = samples(sample[2])
            module = model([x, y], type(node)(x, y))
        return module, [_values(rng, sample[2], x.type.shape) for _ in module.main.inputs]
    body = _LEAF.sub(leaf, probe)
    return circleopt.parse(f"def @main({', '.join(parameters)}) {{ {body} }}"), inputs


def probes():
    """Every probe once. Those that read "Abs of i8" are the samples of that type."""
    typed = (f"{name} of {dtype}" for dtype in DTYPES for name in samples(dtype)[1])
    return list(dict.fromkeys(itertools.chain(*(family() for family in FAMILIES), typed)))
