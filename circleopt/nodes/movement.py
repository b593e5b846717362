"""Operators that move, repeat or drop elements without computing on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt.nodes.base import Multiple, Node
from circleopt.nodes.traits import Selects
from circleopt.schema import options as opt

SIZE_CHECK = "circleopt/size_check"


class Movement(Node):
    """Copies stored values, so the result is quantized as the data operands are."""


class View(Movement, Selects):
    """The same elements in the same order, under another shape."""


class Reshape(View, opt.ReshapeOptions, code="RESHAPE"):
    """A `shape` that is an int32 vector overrides the `new_shape` option."""

    shape: Node | None = None


class Squeeze(View, opt.SqueezeOptions, code="SQUEEZE"): ...


class ExpandDims(View, code="EXPAND_DIMS", table="ExpandDimsOptions"):
    axis: Node


class Transpose(Movement, Selects, code="TRANSPOSE", table="TransposeOptions"):
    perm: Node


class BroadcastTo(Movement, Selects, code="BROADCAST_TO", table="BroadcastToOptions"):
    shape: Node


class Tile(Movement, Selects, code="TILE", table="TileOptions"):
    multiples: Node


class ReverseV2(Movement, Selects, code="REVERSE_V2", table="ReverseV2Options"):
    axis: Node


class ReverseSequence(Movement, opt.ReverseSequenceOptions, code="REVERSE_SEQUENCE"):
    x: Node
    lengths: Node


class Slice(Movement, Selects, code="SLICE", table="SliceOptions"):
    begin: Node
    size: Node


class StridedSlice(Movement, Selects, opt.StridedSliceOptions, code="STRIDED_SLICE"):
    begin: Node
    end: Node
    strides: Node


class Gather(Movement, Selects, opt.GatherOptions, code="GATHER"):
    indices: Node


class GatherNd(Movement, Selects, code="GATHER_ND", table="GatherNdOptions"):
    indices: Node


class Padded(Movement):
    """`paddings` has a row [before, after] for each axis."""

    x: Node
    paddings: Node


class Pad(Padded, code="PAD", table="PadOptions"):
    """Fills with zero, which for a quantized tensor is its zero point."""


class PadV2(Padded, code="PADV2", table="PadV2Options"):
    value: Node | None = None


class MirrorPad(Padded, Selects, opt.MirrorPadOptions, code="MIRROR_PAD"): ...


class DepthToSpace(Movement, Selects, opt.DepthToSpaceOptions, code="DEPTH_TO_SPACE"): ...


class SpaceToDepth(Movement, Selects, opt.SpaceToDepthOptions, code="SPACE_TO_DEPTH"): ...


class SpaceToBatchNd(Movement, code="SPACE_TO_BATCH_ND", table="SpaceToBatchNDOptions"):
    x: Node
    block_shape: Node
    paddings: Node


class BatchToSpaceNd(Movement, code="BATCH_TO_SPACE_ND", table="BatchToSpaceNDOptions"):
    x: Node
    block_shape: Node
    crops: Node


class DynamicUpdateSlice(Movement, code="DYNAMIC_UPDATE_SLICE", table="DynamicUpdateSliceOptions"):
    x: Node
    update: Node
    start: Node


class Concatenation(Movement, opt.ConcatenationOptions, code="CONCATENATION"):
    xs: Sequence[Node]


class Pack(Movement, opt.PackOptions, code="PACK"):
    xs: Sequence[Node]

    def stored_options(self) -> dict[str, Any]:
        return {**self.options, "values_count": len(self.xs)}


class Unpack(Multiple, Movement, opt.UnpackOptions, code="UNPACK"):
    x: Node

    @property
    def result_count(self) -> int:
        return self.num


class Split(Multiple, Movement, opt.SplitOptions, code="SPLIT"):
    axis: Node
    x: Node

    @property
    def result_count(self) -> int:
        return self.num_splits


class SplitV(Multiple, Movement, opt.SplitVOptions, code="SPLIT_V"):
    x: Node
    sizes: Node
    axis: Node

    @property
    def checks_size(self) -> bool:
        """Whether circleopt put it there for the runtime to refuse an input of another size."""
        return self.num_splits == 1 and self.results[0].name.startswith(SIZE_CHECK)

    @property
    def stateful(self) -> bool:
        return self.checks_size or super().stateful

    @property
    def result_count(self) -> int:
        return self.num_splits
