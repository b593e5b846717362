"""Passes that fold an operator into a convolution, product or pool beside it."""

from circleopt.passes.entry import Entry
from circleopt.passes.fuse import (
    activations,
    backward,
    flags,
    forward,
    merging,
    products,
    splitting,
    subpixel,
    windows,
)

ENTRIES: list[Entry] = [
    Entry(products.replace_batch_matmul_with_fc),
    Entry(products.fuse_reshape_with_fully_connected),
    Entry(backward.fuse_affine_backward),
    *flags.ENTRIES,
    Entry(activations.fuse_activation_function),
    Entry(windows.fuse_dilation),
    Entry(windows.fuse_pad),
    Entry(windows.fuse_slice_with_tconv),
    Entry(forward.fuse_affine_forward),
    Entry(merging.merge_added_layers),
    Entry(merging.merge_concatenated_layers),
    Entry(merging.merge_stacked_layers),
    # These make more operators, so they wait until the others have folded what they can.
    Entry(subpixel.fuse_upsampling_with_conv),
    Entry(subpixel.replace_transpose_conv_with_subpixel),
    Entry(splitting.split_grouped_convolution),
    Entry(splitting.split_narrow_convolution),
    Entry(splitting.split_wide_depthwise),
    Entry(merging.merge_sibling_layers, default=False),
    Entry(products.replace_non_const_fc_with_batch_matmul, default=False),
    Entry(activations.separate_transpose_conv_activation, default=False),
]
