"""Convolutions, products, pools, normalizations and reductions. Images are NHWC."""

from __future__ import annotations

from circleopt.nodes.base import Node
from circleopt.nodes.traits import Decides, FusesActivation, Selects
from circleopt.schema import options as opt


class Conv2D(FusesActivation, opt.Conv2DOptions, code="CONV_2D"):
    """`filter` is [out, height, width, in / groups]."""

    x: Node
    filter: Node
    bias: Node | None = None


class DepthwiseConv2D(FusesActivation, opt.DepthwiseConv2DOptions, code="DEPTHWISE_CONV_2D"):
    """`filter` is [1, height, width, out]."""

    x: Node
    filter: Node
    bias: Node | None = None


class TransposeConv(FusesActivation, opt.TransposeConvOptions, code="TRANSPOSE_CONV"):
    """`filter` is [out, height, width, in]."""

    output_shape: Node
    filter: Node
    x: Node
    bias: Node | None = None


class Conv3D(FusesActivation, opt.Conv3DOptions, code="CONV_3D"):
    """`filter` is [depth, height, width, in, out]."""

    x: Node
    filter: Node
    bias: Node | None = None


class Conv3DTranspose(Node, opt.Conv3DOptions, code="CONV_3D_TRANSPOSE"):
    """`filter` is [depth, height, width, out, in]."""

    output_shape: Node
    filter: Node
    x: Node
    bias: Node | None = None


class FullyConnected(FusesActivation, opt.FullyConnectedOptions, code="FULLY_CONNECTED"):
    """`weights` is [out, in]. Without `keep_num_dims`, `x` is read as [-1, in]."""

    x: Node
    weights: Node
    bias: Node | None = None

    stored_operands = 3


class BatchMatMul(Node, opt.BatchMatMulOptions, code="BATCH_MATMUL"):
    x: Node
    y: Node


class Pool(Node, opt.Pool2DOptions):
    x: Node


class AveragePool2D(Pool, FusesActivation, code="AVERAGE_POOL_2D"): ...


class L2Pool2D(Pool, code="L2_POOL_2D"): ...


class MaxPool2D(Pool, FusesActivation, code="MAX_POOL_2D"): ...


class Resize(Node):
    x: Node
    size: Node


class ResizeBilinear(Resize, opt.ResizeBilinearOptions, code="RESIZE_BILINEAR"): ...


class ResizeNearestNeighbor(
    Resize, Selects, opt.ResizeNearestNeighborOptions, code="RESIZE_NEAREST_NEIGHBOR"
): ...


class Rowwise(Node):
    """Works along the last axis, on each row alone, and keeps the shape."""

    x: Node


class Softmax(Rowwise, opt.SoftmaxOptions, code="SOFTMAX"): ...


class LogSoftmax(Rowwise, code="LOG_SOFTMAX", table="LogSoftmaxOptions"): ...


class L2Normalization(Rowwise, opt.L2NormOptions, code="L2_NORMALIZATION"): ...


class LocalResponseNormalization(
    Node, opt.LocalResponseNormalizationOptions, code="LOCAL_RESPONSE_NORMALIZATION"
):
    x: Node


class RmsNorm(Rowwise, opt.RmsNormOptions, code="RMS_NORM"):
    gamma: Node

    circle_only = True


class InstanceNorm(FusesActivation, opt.InstanceNormOptions, code="INSTANCE_NORM"):
    x: Node
    gamma: Node
    beta: Node

    circle_only = True


class RoPE(Node, opt.RoPEOptions, code="ROPE"):
    x: Node
    sin: Node
    cos: Node

    circle_only = True


class Reduce(Node, opt.ReducerOptions):
    x: Node
    axes: Node


class Mean(Reduce, code="MEAN"): ...


class ReduceAll(Reduce, code="REDUCE_ALL"): ...


class ReduceAny(Reduce, code="REDUCE_ANY"): ...


class ReduceMax(Reduce, code="REDUCE_MAX"): ...


class ReduceMin(Reduce, code="REDUCE_MIN"): ...


class ReduceProd(Reduce, code="REDUCE_PROD"): ...


class Sum(Reduce, code="SUM"): ...


class ArgMax(Decides, opt.ArgMaxOptions, code="ARG_MAX"):
    x: Node
    axis: Node


class ArgMin(Decides, opt.ArgMinOptions, code="ARG_MIN"):
    x: Node
    axis: Node


class Cumsum(Node, opt.CumsumOptions, code="CUMSUM"):
    x: Node
    axis: Node
