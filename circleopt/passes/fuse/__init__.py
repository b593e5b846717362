"""Passes that fold an operator into a convolution, product or pool beside it."""

from circleopt.passes.entry import Entry
from circleopt.passes.fuse import activations, backward, forward, windows

ENTRIES: list[Entry] = [
    Entry(backward.fuse_affine_backward),
    Entry(activations.fuse_activation_function),
    Entry(windows.fuse_dilation),
    Entry(windows.fuse_pad),
    Entry(windows.fuse_slice_with_tconv),
    Entry(forward.fuse_affine_forward),
    Entry(activations.separate_transpose_conv_activation, default=False),
]
