"""Passes that fold an operator into a convolution, product or pool beside it."""

from circleopt.passes.entry import Entry
from circleopt.passes.fuse import (
    activations,
    backward,
    branches,
    flags,
    forward,
    merging,
    products,
    splitting,
    subpixel,
    windows,
)
from circleopt.passes.fuse.rounding import inexact

ENTRIES: list[Entry] = [
    Entry(inexact(products.replace_batch_matmul_with_fc)),
    Entry(products.fuse_reshape_with_fully_connected),
    Entry(inexact(backward.fuse_affine_backward)),
    Entry(inexact(backward.fuse_scale_across_split)),
    *flags.ENTRIES,
    Entry(activations.fuse_activation_function),
    Entry(windows.fuse_dilation),
    Entry(windows.fuse_pad),
    Entry(windows.fuse_slice_with_tconv),
    Entry(inexact(windows.trim_filter)),
    Entry(inexact(forward.fuse_affine_forward)),
    Entry(inexact(merging.merge_added_layers)),
    Entry(inexact(branches.merge_added_branches)),
    Entry(inexact(merging.merge_concatenated_layers)),
    Entry(inexact(merging.merge_stacked_layers)),
    # These make more operators, so they wait until the others have folded what they can.
    Entry(inexact(subpixel.fuse_upsampling_with_conv)),
    Entry(inexact(subpixel.replace_transpose_conv_with_subpixel)),
    Entry(inexact(splitting.split_grouped_convolution)),
    Entry(inexact(splitting.split_narrow_convolution)),
    Entry(inexact(splitting.turn_column_image)),
    Entry(inexact(splitting.split_wide_depthwise)),
    Entry(merging.merge_sibling_layers, default=False),
    Entry(products.replace_non_const_fc_with_batch_matmul, default=False),
    Entry(activations.separate_transpose_conv_activation, default=False),
]
