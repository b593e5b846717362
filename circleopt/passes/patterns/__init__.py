"""Passes that make one operator of several, or several of one."""

from circleopt.passes.entry import Entry
from circleopt.passes.fuse.rounding import inexact
from circleopt.passes.patterns import (
    activations,
    decompose,
    groups,
    leaks,
    norms,
    powers,
    recurrent,
)

# Larger patterns come before the rewrites that would take their parts.
ENTRIES: list[Entry] = [
    Entry(inexact(activations.fuse_hardswish)),
    Entry(inexact(activations.fuse_gelu)),
    Entry(inexact(activations.replace_with_fc_gelu_fc)),
    Entry(leaks.fuse_leaky_relu),
    Entry(leaks.fuse_prelu),
    Entry(activations.fuse_clamps),
    Entry(inexact(groups.unflatten_group_norm)),
    Entry(inexact(norms.fuse_softmax)),
    Entry(inexact(norms.fuse_l2_norm)),
    Entry(inexact(norms.fuse_instnorm)),
    Entry(inexact(norms.fuse_rmsnorm)),
    Entry(norms.fuse_rope_of_one_position),
    Entry(inexact(norms.factor_normalization)),
    Entry(inexact(powers.transform_sqrt_div_to_rsqrt_mul)),
    Entry(inexact(powers.fuse_mul_with_div)),
    Entry(inexact(powers.replace_div_with_mul)),
    Entry(powers.replace_power_with_mul),
    Entry(activations.transform_min_max_to_relu6, default=False),
    Entry(activations.transform_min_relu_to_relu6, default=False),
    Entry(norms.fuse_rope, default=False),
    Entry(powers.fuse_squared_difference, default=False),
    Entry(powers.replace_sub_with_add, default=False),
    Entry(decompose.decompose_hardswish, default=False),
    Entry(decompose.decompose_softmax, default=False),
    Entry(powers.fuse_rsqrt, default=False, lossy=True),
    Entry(recurrent.unroll_unidirseqlstm, default=False, lossy=True),
]
