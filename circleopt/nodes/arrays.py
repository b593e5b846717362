"""Operators that measure, build, scatter and search arrays."""

from __future__ import annotations

from circleopt.nodes.base import Multiple, Node
from circleopt.nodes.traits import Decides
from circleopt.schema import options as opt


class Shape(Node, opt.ShapeOptions, code="SHAPE"):
    x: Node


class Rank(Node, code="RANK", table="RankOptions"):
    x: Node


class BroadcastArgs(Node, code="BROADCAST_ARGS"):
    x: Node
    y: Node


class Fill(Node, code="FILL", table="FillOptions"):
    shape: Node
    value: Node


class Range(Node, code="RANGE", table="RangeOptions"):
    start: Node
    limit: Node
    delta: Node


class OneHot(Node, opt.OneHotOptions, code="ONE_HOT"):
    indices: Node
    depth: Node
    on_value: Node
    off_value: Node


class Where(Decides, code="WHERE", table="WhereOptions"):
    condition: Node


class ScatterNd(Node, code="SCATTER_ND", table="ScatterNdOptions"):
    indices: Node
    updates: Node
    shape: Node


class SparseToDense(Node, opt.SparseToDenseOptions, code="SPARSE_TO_DENSE"):
    indices: Node
    shape: Node
    values: Node
    default_value: Node


class Densify(Node, code="DENSIFY", table="DensifyOptions"):
    x: Node


class Bitcast(Node, code="BITCAST", table="BitcastOptions"):
    x: Node


class Dilate(Node, code="DILATE", table="DilateOptions"):
    x: Node
    dilations: Node
    padding_value: Node


class MatrixDiag(Node, code="MATRIX_DIAG", table="MatrixDiagOptions"):
    x: Node


class MatrixSetDiag(Node, code="MATRIX_SET_DIAG", table="MatrixSetDiagOptions"):
    x: Node
    diagonal: Node


class Rfft2d(Node, code="RFFT2D", table="Rfft2dOptions"):
    x: Node
    fft_length: Node


class EmbeddingLookup(Node, code="EMBEDDING_LOOKUP"):
    indices: Node
    table: Node


class SegmentSum(Node, code="SEGMENT_SUM", table="SegmentSumOptions"):
    x: Node
    segment_ids: Node


class UnsortedSegment(Node):
    x: Node
    segment_ids: Node
    num_segments: Node


class UnsortedSegmentMax(
    UnsortedSegment, code="UNSORTED_SEGMENT_MAX", table="UnsortedSegmentMaxOptions"
): ...


class UnsortedSegmentMin(
    UnsortedSegment, code="UNSORTED_SEGMENT_MIN", table="UnsortedSegmentMinOptions"
): ...


class UnsortedSegmentProd(
    UnsortedSegment, code="UNSORTED_SEGMENT_PROD", table="UnsortedSegmentProdOptions"
): ...


class UnsortedSegmentSum(
    UnsortedSegment, code="UNSORTED_SEGMENT_SUM", table="UnsortedSegmentSumOptions"
): ...


class TopKV2(Multiple, Decides, code="TOPK_V2", table="TopKV2Options"):
    """Gives the values and their indices."""

    x: Node
    k: Node

    result_count = 2


class Unique(Multiple, Decides, opt.UniqueOptions, code="UNIQUE"):
    """Gives the distinct values, and each element's index among them."""

    x: Node

    result_count = 2


class NonMaxSuppressionV4(
    Multiple, Decides, code="NON_MAX_SUPPRESSION_V4", table="NonMaxSuppressionV4Options"
):
    boxes: Node
    scores: Node
    max_output_size: Node
    iou_threshold: Node
    score_threshold: Node

    result_count = 2


class NonMaxSuppressionV5(
    Multiple, Decides, code="NON_MAX_SUPPRESSION_V5", table="NonMaxSuppressionV5Options"
):
    boxes: Node
    scores: Node
    max_output_size: Node
    iou_threshold: Node
    score_threshold: Node
    sigma: Node

    result_count = 3
