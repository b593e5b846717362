"""What onert's CPU backend does for each operator."""

from __future__ import annotations

import math

from circleopt import nodes as op
from circleopt.analysis.work import macs
from circleopt.nodes import Node
from circleopt.targets.constraints import nhwc, pair
from circleopt.targets.cost import Work, bytes_moved, elements, rows_copied, typical_sizes

_COPIES = (op.Concatenation, op.Gather, op.Pack, op.Pad, op.PadV2, op.Slice, op.Split, op.Unpack)
_ARITHMETIC = (op.Add, op.Div, op.Mul, op.Sub)


def work(n: Node) -> Work:
    if isinstance(n, op.View) or not n.results:
        return Work("view")
    size, rows = bytes_moved(n), math.prod(typical_sizes(n.results[0])[:-1])
    match n:
        case op.DepthwiseConv2D():
            # Its time is even in the taps, so that splitting a wide filter only adds to it.
            taps = math.prod(nhwc(n.filter)[1:3])
            return Work("depthwise", elements(n) * taps, size, rows * taps)
        case op.Conv2D() | op.TransposeConv():
            _, height, width, depth = nhwc(n.filter)
            pointwise = (height, width, *pair(n, "stride_{}")) == (1, 1, 1, 1)
            # The last amount is the patches that are copied out for the product.
            patches = rows * height * width * depth
            return Work("pointwise" if pointwise else "conv", macs(n), size, patches)
        case op.FullyConnected():
            return Work("dense", macs(n), size, elements(n.weights))
        case op.BatchMatMul():
            return Work("matmul", macs(n), size, elements(n.y))
        case op.Pool():
            return Work("pool", elements(n) * n.filter_height * n.filter_width, size)
        case op.Movement() if isinstance(n, _COPIES):
            return Work("copy", 0, size, rows_copied(n))
        case _ if isinstance(n, _ARITHMETIC):
            broadcasts = any(x and elements(x) != elements(n) for x in n.operands)
            return Work("arithmetic", 0, size, rows * broadcasts)
    return Work(f"other/{n.code.lower()}", 0, size, rows)
