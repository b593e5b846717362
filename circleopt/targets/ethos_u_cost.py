"""What an Ethos-U does for each operator. The prices are cycles, as Vela estimates them."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.axes import permutation
from circleopt.analysis.work import macs
from circleopt.nodes import Node
from circleopt.targets.constraints import nhwc
from circleopt.targets.cost import Work, bytes_moved, elements, pads_convolution, typical_sizes

_LANES = 8  # channels are read and computed in blocks of at least this many
_TILE = 16
# These are no operation at all: their reader gets an offset and strides.
_ADDRESSING = (op.View, op.Slice, op.StridedSlice, op.Split, op.SplitV, op.Unpack)


def _padded(count: int) -> int:
    return -(-count // _LANES) * _LANES


def _rows(tensor: Node) -> int:
    return math.prod(typical_sizes(tensor)[:-1])


def _blocks(tensor: Node) -> int:
    """The last two axes go in tiles of 16 by 16, however short they are."""
    *outer, width, depth = (1, 1, *typical_sizes(tensor))
    return math.prod(outer) * -(-width // _TILE) * -(-depth // _TILE)


def _regroups(n: op.View) -> bool:
    """Other channels take both tensors out of the NPU's tiled format, which costs about a copy.

    The price of a Transpose between Reshapes has that in it.
    """
    after = isinstance(n.x, op.Transpose) and isinstance(n.x.x, op.View)
    before = any(isinstance(user, op.Transpose) for user in n.users)
    return not (before or after) and typical_sizes(n)[-1:] != typical_sizes(n.x)[-1:]


def work(n: Node) -> Work:
    match n:
        case op.View() if _regroups(n):
            return Work("copy", 0, bytes_moved(n), max(_rows(n), _rows(n.x)))
        case op.Pad() | op.PadV2() if not pads_convolution(n):
            return Work("copy", 0, bytes_moved(n), _rows(n))
        case _ if isinstance(n, (*_ADDRESSING, op.Pad)) or not n.results:
            return Work("addressing")
        case op.Conv2D() | op.TransposeConv() | op.FullyConnected():
            weights = n.weights if isinstance(n, op.FullyConnected) else n.filter
            outputs, *_, inputs = typical_sizes(weights) or (1, 1)
            taps = elements(weights) // max(outputs * inputs, 1)
            count = _rows(n) * taps * _padded(inputs) * _padded(outputs)
            # The last amount is the weights, which stream in from flash or DRAM.
            return Work("layer", count, bytes_moved(n), elements(weights))
        case op.DepthwiseConv2D():
            count = _rows(n) * math.prod(nhwc(n.filter)[1:3]) * _padded(nhwc(n)[3])
            return Work("depthwise", count, bytes_moved(n), elements(n.filter))
        case op.BatchMatMul():
            return Work("matmul", macs(n), bytes_moved(n), _rows(n))
        case op.Pool():
            return Work("pool", elements(n) * n.filter_height * n.filter_width, bytes_moved(n))
        case op.Transpose():
            keeps_rows = (perm := permutation(n)) and perm[-1] == len(perm) - 1
            # Where an operator writes its input, that can write the channels in the new order.
            chained = n.x.code and not isinstance(n.x, _ADDRESSING)
            kernel = "transpose" + ("/rows" if keeps_rows else "/chained" if chained else "")
            return Work(kernel, _blocks(n.x), bytes_moved(n), _rows(n))
        case op.Concatenation() | op.Pack():
            # A producer writes straight into its place. What has none is copied there.
            producers = (x.op if isinstance(x, op.Out) else x for x in n.xs)
            copied = [x for x, p in zip(n.xs, producers, strict=True) if isinstance(p, _ADDRESSING)]
            size = sum(elements(x) * x.type.dtype.bits for x in copied) // 4
            return Work("copy", 0, size, sum(map(_rows, copied))) if copied else Work("addressing")
        case op.Softmax() | op.Reduce():
            kernel = "softmax" if isinstance(n, op.Softmax) else "reduce"
            return Work(kernel, 0, bytes_moved(n), _rows(n.x))
    return Work("elementwise", 0, bytes_moved(n), _rows(n.results[0]))
