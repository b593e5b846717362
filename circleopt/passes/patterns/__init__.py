"""Passes that make one operator of several, or several of one."""

from circleopt.passes.entry import Entry
from circleopt.passes.fuse.rounding import inexact
from circleopt.passes.patterns import activations, decompose, leaks, norms, powers, recurrent

# Larger patterns come before the rewrites that would take their parts.
ENTRIES: list[Entry] = [
    inexact(activations.fuse_hardswish),
    inexact(activations.fuse_gelu),
    inexact(activations.replace_with_fc_gelu_fc),
    Entry(leaks.fuse_leaky_relu),
    Entry(leaks.fuse_prelu),
    Entry(activations.fuse_clamps),
    inexact(norms.fuse_softmax),
    inexact(norms.fuse_l2_norm),
    inexact(norms.fuse_instnorm),
    inexact(norms.fuse_rmsnorm),
    Entry(norms.fuse_rope_of_one_position),
    inexact(norms.factor_normalization),
    inexact(powers.fuse_rsqrt),
    inexact(powers.transform_sqrt_div_to_rsqrt_mul),
    inexact(powers.fuse_mul_with_div),
    inexact(powers.replace_div_with_mul),
    Entry(powers.replace_power_with_mul),
    Entry(activations.transform_min_max_to_relu6, default=False),
    Entry(activations.transform_min_relu_to_relu6, default=False),
    Entry(norms.fuse_rope, default=False),
    Entry(powers.fuse_squared_difference, default=False),
    Entry(powers.replace_sub_with_add, default=False),
    Entry(decompose.decompose_hardswish, default=False),
    Entry(decompose.decompose_softmax, default=False),
    Entry(recurrent.unroll_unidirseqlstm, default=False, lossy=True),
]
