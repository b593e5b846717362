"""The default pipeline: which passes run, and in what order.

The runner always returns to the earliest pass that has work, so the order is a priority.
"""

# isort: off
from circleopt.passes.simplify import grouped_query, unit_axes
from circleopt.passes.tune import dynamic_upsampling, embeddings, grouped_depthwise, slow_int8
from circleopt.passes.fuse import (
    activations, affine_into_consumer, affine_into_producer, batch_norm, clamps, fully_connected,
    gated_activations, leaky_relu, merge_branches, merge_layers, norms, padding, powers, rope,
)  # fmt: skip
from circleopt.passes.layout import (
    channel_shuffle, forward_transpose, group_norm, optimize, pixel_phases, shuffles,
    transpose_chains,
)  # fmt: skip
from circleopt.passes.legalize import decompose, unroll_lstm
from circleopt.passes.simplify import (
    arithmetic, broadcasts, control, custom, dead_channels, folding, gathers, hoisting,
    infer_shapes, litert_inplace_workaround, pads, quantized, reshapes, sharing, slices, transposes,
    views,
)  # fmt: skip
from circleopt.passes.tune import (
    attention_heads, narrow_convolutions, rows, split_convolutions, subpixel,
)  # fmt: skip
from circleopt.rewriting.runner import Pass

GENERAL: tuple[Pass, ...] = (
    # Layout goes first: most patterns show only once the Transposes between their parts are gone.
    infer_shapes.infer_shapes,
    infer_shapes.remove_dead_code,
    folding.fold_shape,
    folding.fold_constants,
    folding.fold_reshape_target,
    views.remove_idle_movement,
    transposes.remove_redundant_transpose,
    transposes.fold_transpose,
    optimize.optimize_layout,
    # Remove work.
    transposes.substitute_transpose_to_reshape,
    transposes.remove_redundant_reshape,
    transposes.remove_unnecessary_reshape,
    broadcasts.remove_explicit_broadcast,
    grouped_query.multiply_by_unrepeated_heads,
    folding.fold_behind_dequantize,
    folding.fold_zeros_like,
    control.fold_if,
    control.remove_unused_subgraphs,
    arithmetic.remove_neutral_operand,
    arithmetic.remove_constant_select,
    arithmetic.remove_unnecessary_cast,
    arithmetic.merge_reductions,
    quantized.remove_exact_requantization,
    sharing.common_subexpression_elimination,
    gathers.simplify_gather_nd,
    slices.merge_slices,
    slices.merge_concatenations,
    slices.remove_unpack_and_pack,
    slices.substitute_splitv_to_split,
    pads.merge_pads,
    # Formulas to operators. A large pattern comes before the rewrites that would take its parts.
    gated_activations.fuse_hardswish,
    gated_activations.fuse_gelu,
    gated_activations.replace_with_fc_gelu_fc,
    leaky_relu.fuse_leaky_relu,
    leaky_relu.fuse_prelu,
    clamps.fuse_clamps,
    group_norm.unflatten_group_norm,
    norms.fuse_softmax,
    norms.fuse_l2_norm,
    norms.fuse_instnorm,
    norms.fuse_rmsnorm,
    rope.fuse_rope_of_one_position,
    norms.factor_normalization,
    powers.transform_sqrt_div_to_rsqrt_mul,
    powers.fuse_mul_with_div,
    powers.replace_div_with_mul,
    powers.replace_power_with_mul,
    # Operators into weights.
    fully_connected.replace_batch_matmul_with_fc,
    fully_connected.fuse_reshape_with_fully_connected,
    affine_into_producer.fuse_affine_backward,
    affine_into_producer.fuse_scale_across_split,
    activations.fuse_activation_function,
    padding.fuse_dilation,
    padding.fuse_pad,
    padding.fuse_slice_with_tconv,
    padding.trim_filter,
    affine_into_consumer.fuse_affine_forward,
    merge_branches.merge_added_layers,
    merge_layers.merge_concatenated_layers,
    merge_layers.merge_stacked_layers,
    # Transposes that no axis order removes.
    shuffles.fold_transpose_into_weights,
    shuffles.fuse_pixel_shuffle,
    pixel_phases.fuse_space_to_depth,
    channel_shuffle.remove_channel_shuffle,
    transpose_chains.merge_transposes_across_reshape,
    # These pick the fastest spelling, which may hide a pattern from the passes above.
    arithmetic.remove_negation,
    hoisting.hoist_slice,
    hoisting.hoist_average,
    hoisting.sink_resize,
    pads.substitute_padv2_to_pad,
    gathers.merge_into_gather,
    slices.prefer_slice,
    reshapes.remove_reshape_pairs,
    unit_axes.keep_unit_axes,
    slices.merge_sibling_slices,
    sharing.share_sizes,
    litert_inplace_workaround.copy_shared_views,
    dead_channels.remove_dead_channels,
    sharing.remove_duplicate_const,
)

TUNE: tuple[Pass, ...] = (
    rows.replace_mirror_pad,
    subpixel.fuse_upsampling_with_conv,
    subpixel.replace_transpose_conv_with_subpixel,
    dynamic_upsampling.replace_dynamic_transpose_conv,
    split_convolutions.split_grouped_convolution,
    narrow_convolutions.fold_columns_into_channels,
    narrow_convolutions.split_narrow_convolution,
    split_convolutions.turn_column_image,
    split_convolutions.split_wide_depthwise,
    grouped_depthwise.group_wide_depthwise,
    slow_int8.dequantize_attention,
    slow_int8.split_int8_hardswish,
    embeddings.use_embedding_lookup,
    rows.pad_whole_rows,
    rows.join_gathered_runs,
)
"""These follow once nothing is left to fold, and only where the target's cost falls."""

DEFAULT = (*GENERAL, *TUNE)

FOR_IMPORTED = (
    grouped_depthwise.group_wide_depthwise,
    slow_int8.dequantize_attention,
    slow_int8.split_int8_hardswish,
    embeddings.use_embedding_lookup,
)
"""The default runs these only on a model from ONNX, which has no kernels or rounding to keep."""

OPTIONAL: tuple[Pass, ...] = (
    attention_heads.project_per_head,
    batch_norm.fuse_preactivation_batchnorm,
    batch_norm.replace_cw_mul_add_with_depthwise_conv,
    broadcasts.expand_broadcast_const,
    clamps.transform_min_max_to_relu6,
    clamps.transform_min_relu_to_relu6,
    custom.fold_add_v2,
    custom.resolve_customop_add,
    custom.resolve_customop_batchmatmul,
    custom.resolve_customop_matmul,
    custom.resolve_customop_max_pool_with_argmax,
    custom.resolve_customop_splitv,
    custom.resolve_former_customop,
    decompose.decompose_hardswish,
    decompose.decompose_softmax,
    decompose.separate_transpose_conv_activation,
    folding.fold_densify,
    folding.fold_dequantize,
    forward_transpose.forward_transpose,
    forward_transpose.forward_transpose_op,
    forward_transpose.fuse_transpose_with_mean,
    fully_connected.replace_non_const_fc_with_batch_matmul,
    merge_branches.merge_added_branches,
    merge_layers.merge_sibling_layers,
    optimize.convert_nchw_to_nhwc,
    powers.fuse_squared_difference,
    powers.replace_sub_with_add,
    reshapes.forward_reshape_to_unaryop,
    rope.fuse_rope,
    transpose_chains.remove_unnecessary_transpose,
)
"""These run only when named."""

LOSSY: tuple[Pass, ...] = (
    batch_norm.make_batchnorm_gamma_positive,
    gathers.remove_gather_guard,
    powers.fuse_rsqrt,
    quantized.remove_fakequant,
    quantized.remove_qdq_for_mpo,
    quantized.remove_quantdequant,
    quantized.remove_redundant_quantize,
    unroll_lstm.unroll_unidirseqlstm,
)
"""These change answers, and run only when named."""
