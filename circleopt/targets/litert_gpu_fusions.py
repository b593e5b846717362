"""Operators that LiteRT's GPU accelerator gets right alone, and wrong once it has fused them."""

from __future__ import annotations

import math

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.nodes import Act, Node
from circleopt.targets import constraints as c

SPLITS = (op.Split, op.SplitV, op.Unpack)
LAYERS = (op.Conv2D, op.DepthwiseConv2D, op.FullyConnected)

_LOWEST_HALF = -65504


def is_weight(x: Node) -> bool:
    """The accelerator reads through the Dequantize of a float16 constant, and through no other."""
    return c.is_constant(x.x if isinstance(x, op.Dequantize) and x.x.type.dtype == "f16" else x)


@c.silent
def joins_a_split(n: op.Binary) -> str | None:
    """It is fused into the kernel that writes the first part, and reads the other too early."""
    for first, other in ((n.x, n.y), (n.y, n.x)):
        if not (isinstance(other, op.Out) and other.index and isinstance(other.op, SPLITS)):
            continue
        start = other.op.results[0]
        # The fused operand is the left one, but MUL swaps its two, and ADD takes either.
        unfused = n.x if isinstance(n, op.Mul) else None if isinstance(n, op.Add) else n.y
        if not (first is start is unfused) and _fused_onto(start, first, n.graph is not None):
            return "it joins the first part of a split with another, which is not yet written"
    return None


def _fused_onto(start: Node, x: Node, count_readers: bool) -> bool:
    """Whether elementwise operators lead from `start` to `x`, with no tensor read twice."""
    while not (count_readers and len(x.users) > 1):
        if x is start:
            return True
        computed = [y for y in x.operands if y and not is_weight(y)]
        if not isinstance(x, op.Elementwise) or not computed:
            break
        x = start if start in computed else computed[0]
    return False


@c.silent
def rejoins_a_split(n: op.Concatenation | op.Pack) -> str | None:
    """The pair is taken to do nothing, whatever the order and the axes."""
    splits = {x.op if isinstance(x, op.Out) else x for x in n.xs}
    inverse = op.Unpack if isinstance(n, op.Pack) else SPLITS
    if len(splits) == 1 and isinstance(splits.pop(), inverse) and len(set(n.xs)) == len(n.xs):
        return "all its inputs are parts of one split; the accelerator would remove both"
    return None


def _pads_space(x: Node) -> bool:
    amounts = ints(x.paddings) if isinstance(x, op.Pad | op.PadV2) else None
    return amounts is not None and any(amounts) and not any((*amounts[:2], *amounts[-2:]))


def _is_rectified(x: Node) -> bool:
    while isinstance(x, op.View | op.Transpose | op.MaxPool2D):
        x = x.x
    fused = getattr(x, "fused_activation_function", None)
    return isinstance(x, op.Relu | op.Relu6) or fused in (Act.RELU, Act.RELU6)


def _filler(pad: op.Padded) -> float:
    """The value that it pads with; the lowest that a quantized type holds counts as -inf."""
    value = getattr(pad, "value", None)
    if not isinstance(value, op.Const) or value.uniform is None:
        return 0 if value is None else math.nan
    if not (quantization := value.type.quantization) or not quantization.zero_points:
        return float(value.uniform)
    steps = float(value.uniform - quantization.zero_points[0])
    return -math.inf if steps and value.uniform == np.iinfo(value.array.dtype).min else steps


@c.silent
def padding_survives(n: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected | op.Pool) -> str | None:
    """A Pad becomes its reader's own padding: zeros for a convolution, nothing for a pool."""
    if not (isinstance(pad := n.x, op.Padded) and _pads_space(pad)):
        return None
    value = _filler(pad)
    if isinstance(n, op.MaxPool2D):
        same = value <= _LOWEST_HALF or (value <= 0 and _is_rectified(pad.x))
    else:
        same = value == 0 and not isinstance(n, op.Pool)
    return None if same else "it would take in the PAD before it, and lose its value"


def _is_affine(n: Node) -> bool:
    return isinstance(n, op.Add | op.Mul) and any(
        is_weight(x) and set(c.sizes(x)[:-1]) <= {1} for x in (n.x, n.y)
    )


@c.silent
def output_survives(n: Node) -> str | None:
    """Fusion asks whether a tensor has one reader, and forgets that it may be an output too."""
    for x in c.data_inputs(n):
        if not c.is_output(x) or (n.graph is not None and len(x.users) > 2):
            continue
        if isinstance(n, op.Add | op.Mul):
            plain = getattr(x, "fused_activation_function", None) is Act.NONE
            fused = plain and isinstance(x, (*LAYERS, op.TransposeConv)) and _is_affine(n)
        else:
            fused = _pads_space(x) or (_is_affine(x) and not isinstance(n, op.Pool))
        if fused:
            return "it would be fused with its input, which is an output of the model"
    return None
