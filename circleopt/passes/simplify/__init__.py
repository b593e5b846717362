"""Passes that remove work: folding, sharing, identities and chains of views."""

from circleopt import nodes as op
from circleopt.passes.entry import Entry
from circleopt.passes.fuse.rounding import inexact
from circleopt.passes.simplify import (
    aliases,
    arithmetic,
    broadcasts,
    control,
    custom,
    folding,
    gathers,
    hoisting,
    pads,
    quantized,
    reshapes,
    sharing,
    slices,
    views,
)
from circleopt.phase import Rewrite


def _flag(general: Rewrite, name: str, doc: str, *classes: type[op.Node]) -> Entry:
    """One of circle2circle's flags, which selects part of a general pass."""
    return Entry(general.part(name, doc, *classes), default=False)


def _fold(name: str, cls: type[op.Node]) -> Entry:
    doc = f"Replace a {cls.__name__} of constants by its result."
    return _flag(folding.fold_constants, name, doc, cls)


def _neutral(name: str, cls: type[op.Node], operand: str) -> Entry:
    return _flag(arithmetic.remove_neutral_operand, name, f"Drop {operand}.", cls)


def _idle(name: str, doc: str, *classes: type[op.Node]) -> Entry:
    return _flag(views.remove_idle_movement, name, doc, *classes)


_whole_strided_slice = views.remove_idle_movement.part(
    "remove_unnecessary_strided_slice",
    "Drop a StridedSlice that gives its operand as it is.",
    op.StridedSlice,
    when=lambda n: n.type.shape == n.x.type.shape,
)

ENTRIES: list[Entry] = [
    Entry(folding.fold_shape),
    Entry(broadcasts.remove_explicit_broadcast),  # before folding makes a large constant of it
    Entry(folding.fold_constants),
    Entry(folding.fold_behind_dequantize),
    Entry(folding.fold_reshape_target),
    Entry(folding.fold_zeros_like),
    Entry(control.fold_if),
    Entry(control.remove_unused_subgraphs),
    Entry(views.remove_idle_movement),
    Entry(arithmetic.remove_neutral_operand),
    Entry(arithmetic.remove_constant_select),
    Entry(arithmetic.remove_unnecessary_cast),
    Entry(inexact(arithmetic.merge_reductions)),
    Entry(quantized.remove_exact_requantization),
    Entry(sharing.common_subexpression_elimination),
    Entry(gathers.simplify_gather_nd),
    Entry(slices.merge_slices),
    Entry(slices.merge_concatenations),
    Entry(slices.remove_unpack_and_pack),
    Entry(slices.substitute_splitv_to_split),
    Entry(pads.merge_pads),
    # The rest of circle2circle's flags.
    _fold("fold_cast", op.Cast),
    _fold("fold_dwconv", op.DepthwiseConv2D),
    _fold("fold_fully_connected", op.FullyConnected),
    _fold("fold_gather", op.Gather),
    _fold("fold_mul", op.Mul),
    _fold("fold_reshape", op.Reshape),
    _fold("fold_sparse_to_dense", op.SparseToDense),
    _fold("fold_squeeze", op.Squeeze),
    _neutral("remove_unnecessary_add", op.Add, "an Add of zero"),
    _neutral("remove_unnecessary_mul", op.Mul, "a Mul by one"),
    _neutral("remove_unnecessary_div", op.Div, "a Div by one"),
    _idle("remove_unnecessary_slice", "Drop a Slice that takes everything.", op.Slice),
    _idle("remove_unnecessary_split", "Drop a Split into one part.", op.Split, op.SplitV),
    _idle("substitute_expand_dims_to_reshape", "Turn ExpandDims into Reshape.", op.ExpandDims),
    _idle("substitute_pack_to_reshape", "Turn a Pack of one operand into a Reshape.", op.Pack),
    _idle("substitute_squeeze_to_reshape", "Turn Squeeze into Reshape.", op.Squeeze),
    _idle(
        "substitute_strided_slice_to_reshape",
        "Turn a StridedSlice that takes everything into a Reshape.",
        op.StridedSlice,
    ),
    _flag(arithmetic.merge_reductions, "fuse_mean_with_mean", "Merge two stacked Means.", op.Mean),
    *(
        Entry(each, default=False)
        for each in (
            _whole_strided_slice,
            folding.fold_dequantize,
            folding.fold_densify,
            reshapes.forward_reshape_to_unaryop,
            broadcasts.expand_broadcast_const,
            custom.fold_add_v2,
            custom.resolve_customop_add,
            custom.resolve_customop_batchmatmul,
            custom.resolve_customop_matmul,
            custom.resolve_customop_max_pool_with_argmax,
            custom.resolve_customop_splitv,
            custom.resolve_former_customop,
        )
    ),
    *(
        Entry(each, default=False, lossy=True)
        for each in (
            gathers.remove_gather_guard,
            quantized.remove_fakequant,
            quantized.remove_qdq_for_mpo,
            quantized.remove_quantdequant,
            quantized.remove_redundant_quantize,
        )
    ),
]

LATE_ENTRIES: list[Entry] = [
    Entry(arithmetic.remove_negation),
    Entry(hoisting.hoist_slice),
    Entry(inexact(hoisting.hoist_average)),
    Entry(inexact(hoisting.sink_resize)),
    Entry(pads.substitute_padv2_to_pad),
    Entry(gathers.replace_mirror_pad),
    Entry(gathers.merge_into_gather),
    Entry(slices.prefer_slice),
    Entry(reshapes.remove_reshape_pairs),
    Entry(slices.merge_sibling_slices),
    Entry(sharing.share_sizes),
    Entry(aliases.copy_shared_views),
    Entry(sharing.remove_duplicate_const),
]
"""Passes that pick the fastest way to say a thing, and so may hide it from the others."""
