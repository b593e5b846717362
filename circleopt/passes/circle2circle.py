"""The flags of ONE's circle2circle. Most are passes of the same name; the rest are listed here."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.passes.fuse.affine import affine_operand
from circleopt.passes.fuse.affine_into_producer import fuse_affine_backward
from circleopt.passes.fuse.batch_norm import affine_before_fully_connected, batch_norm_after
from circleopt.passes.fuse.merge_branches import merge_added_layers
from circleopt.passes.simplify.arithmetic import merge_reductions, remove_neutral_operand
from circleopt.passes.simplify.folding import fold_constants
from circleopt.passes.simplify.views import remove_idle_movement
from circleopt.rewriting.passes import Rewrite

O1 = """
    common_subexpression_elimination fold_add_v2 fold_cast fold_densify fold_dequantize fold_dwconv
    fold_fully_connected fold_gather fold_mul fold_reshape fold_shape fold_sparse_to_dense
    fold_squeeze forward_reshape_to_unaryop forward_transpose_op fuse_activation_function
    fuse_add_to_fullyconnected_bias fuse_add_with_conv fuse_add_with_fully_connected
    fuse_add_with_tconv fuse_batchnorm_with_conv fuse_batchnorm_with_dwconv
    fuse_batchnorm_with_tconv fuse_gelu fuse_horizontal_fc_layers fuse_instnorm fuse_mean_with_mean
    fuse_mul_to_fullyconnected_weights fuse_mul_with_conv fuse_mul_with_div
    fuse_mul_with_fullyconnected fuse_prelu fuse_rsqrt fuse_slice_with_tconv
    fuse_transpose_with_mean remove_redundant_reshape remove_redundant_transpose
    remove_unnecessary_add remove_unnecessary_cast remove_unnecessary_reshape
    remove_unnecessary_slice remove_unnecessary_split remove_unnecessary_strided_slice
    remove_unnecessary_transpose replace_non_const_fc_with_batch_matmul replace_with_fc_gelu_fc
    resolve_customop_add resolve_customop_batchmatmul resolve_customop_matmul
    resolve_customop_max_pool_with_argmax resolve_customop_splitv substitute_expand_dims_to_reshape
    substitute_pack_to_reshape substitute_padv2_to_pad substitute_splitv_to_split
    substitute_squeeze_to_reshape substitute_strided_slice_to_reshape
    substitute_transpose_to_reshape transform_min_max_to_relu6 transform_min_relu_to_relu6
    transform_sqrt_div_to_rsqrt_mul
""".split()  # noqa: SIM905

_OTHER_PASSES = """
    convert_nchw_to_nhwc decompose_hardswish decompose_softmax expand_broadcast_const
    fuse_mul_with_rmsnorm fuse_preactivation_batchnorm fuse_rmsnorm fuse_rope
    make_batchnorm_gamma_positive remove_duplicate_const remove_fakequant remove_gather_guard
    remove_qdq_for_mpo remove_quantdequant remove_redundant_quantize remove_unnecessary_div
    remove_unnecessary_mul replace_cw_mul_add_with_depthwise_conv replace_sub_with_add
    resolve_former_customop unroll_unidirseqlstm
""".split()  # noqa: SIM905

EDITS = {
    "nchw_to_nhwc_input_shape": "Make rank-4 inputs channel-last.",
    "nchw_to_nhwc_output_shape": "Make rank-4 outputs channel-last.",
    "dynamic_batch_to_single_batch": "Give a dynamic first axis of the inputs the size 1.",
    "change_outputs": "Cut the model at these tensors, given as --change_outputs A,B.",
}

SETTINGS = {
    "mute_warnings": "Give no warnings.",
    "disable_validation": "Do not check the model before and after the passes.",
    "generate_profile_data": "Record in ONE's metadata which operators each one was made from.",
    "exp_disable_sep_transposeconv_actfunc": (
        "Leave an activation fused into a TransposeConv, as circleopt always does."
    ),
}

UNSUPPORTED = {
    "fuse_bcq": "Binary-coded quantization, which only ONE's runtime runs.",
    "shuffle_weight_to_16x1float32": "A weight order that only ONE's runtime reads.",
    **dict.fromkeys(
        [f"sparsify_{part}" for part in ("tensor", "traversal_order", "format")]
        + ["sparsify_block_size", "sparsify_block_map"],
        "Storing a weight as a sparse tensor.",
    ),
}

FLAGS = frozenset((*O1, *_OTHER_PASSES, *EDITS, *SETTINGS, *UNSUPPORTED))


def _fold(name: str, cls: type[Node]) -> Rewrite:
    return fold_constants.part(name, f"Replace a {cls.__name__} of constants by its result.", cls)


def _into_producer(name: str, step: type[Node], layer: type[Node]) -> Rewrite:
    doc = f"Fold a constant {step.__name__} into the {layer.__name__} before it."
    return fuse_affine_backward.part(
        name, doc, step, when=lambda n: isinstance(affine_operand(n), layer)
    )


_neutral, _idle = remove_neutral_operand.part, remove_idle_movement.part

PARTS = (
    _fold("fold_cast", op.Cast),
    _fold("fold_dwconv", op.DepthwiseConv2D),
    _fold("fold_fully_connected", op.FullyConnected),
    _fold("fold_gather", op.Gather),
    _fold("fold_mul", op.Mul),
    _fold("fold_reshape", op.Reshape),
    _fold("fold_sparse_to_dense", op.SparseToDense),
    _fold("fold_squeeze", op.Squeeze),
    _neutral("remove_unnecessary_add", "Drop an Add of zero.", op.Add),
    _neutral("remove_unnecessary_mul", "Drop a Mul by one.", op.Mul),
    _neutral("remove_unnecessary_div", "Drop a Div by one.", op.Div),
    _idle("remove_unnecessary_slice", "Drop a Slice that takes everything.", op.Slice),
    _idle("remove_unnecessary_split", "Drop a Split into one part.", op.Split, op.SplitV),
    _idle(
        "remove_unnecessary_strided_slice",
        "Drop a StridedSlice that gives its operand as it is.",
        op.StridedSlice,
        when=lambda n: n.type.shape == n.x.type.shape,
    ),
    _idle("substitute_expand_dims_to_reshape", "Turn ExpandDims into Reshape.", op.ExpandDims),
    _idle("substitute_pack_to_reshape", "Turn a Pack of one operand into a Reshape.", op.Pack),
    _idle("substitute_squeeze_to_reshape", "Turn Squeeze into Reshape.", op.Squeeze),
    _idle(
        "substitute_strided_slice_to_reshape",
        "Turn a StridedSlice that takes everything into a Reshape.",
        op.StridedSlice,
    ),
    merge_reductions.part("fuse_mean_with_mean", "Merge two stacked Means.", op.Mean),
    batch_norm_after("fuse_batchnorm_with_conv", op.Conv2D),
    batch_norm_after("fuse_batchnorm_with_dwconv", op.DepthwiseConv2D),
    batch_norm_after("fuse_batchnorm_with_tconv", op.TransposeConv),
    _into_producer("fuse_add_with_conv", op.Add, op.Conv2D),
    _into_producer("fuse_add_with_fully_connected", op.Add, op.FullyConnected),
    _into_producer("fuse_add_with_tconv", op.Add, op.TransposeConv),
    _into_producer("fuse_mul_with_conv", op.Mul, op.Conv2D),
    _into_producer("fuse_mul_with_fullyconnected", op.Mul, op.FullyConnected),
    _into_producer("fuse_mul_with_rmsnorm", op.Mul, op.RmsNorm),
    affine_before_fully_connected("fuse_add_to_fullyconnected_bias", op.Add),
    affine_before_fully_connected("fuse_mul_to_fullyconnected_weights", op.Mul),
    merge_added_layers.part(
        "fuse_horizontal_fc_layers",
        "Turn the sum of two FullyConnecteds on one operand into one.",
        when=lambda n: isinstance(n.x, op.FullyConnected),
    ),
)
"""The flags that name part of a general rewrite."""
