"""Passes that choose the order of axes."""

from circleopt.passes.entry import Entry
from circleopt.passes.layout import chains, forward, heads, rewiring, shuffles
from circleopt.passes.layout.optimize import convert_nchw_to_nhwc, optimize_layout

ENTRIES = [
    Entry(forward.forward_transpose, default=False),
    Entry(forward.forward_transpose_op, default=False),
    Entry(forward.fuse_transpose_with_mean, default=False),
    Entry(shuffles.remove_unnecessary_transpose, default=False),
    Entry(heads.project_per_head, default=False),
    Entry(shuffles.fold_transpose_into_weights),
    Entry(shuffles.fuse_pixel_shuffle),
    Entry(shuffles.fuse_space_to_depth),
    Entry(optimize_layout),
    Entry(rewiring.remove_channel_shuffle),
    Entry(chains.merge_transposes_across_reshape),
    Entry(convert_nchw_to_nhwc, default=False),
]
