"""Batch norms as circle2circle matches them: a Mul and an Add by one constant per channel."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import activation_of
from circleopt.nodes import Act, Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import Affine, affine_of, affine_operand, f32, read_once
from circleopt.passes.fuse.affine_into_consumer import fold_into_readers
from circleopt.passes.fuse.affine_into_producer import folded_into
from circleopt.passes.fuse.weights import preceded_by
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import Rewrite, local_pass, rewrite

_TINY_GAMMA = 1e-10


def affine_before_fully_connected(name: str, step: type[Node]) -> Rewrite:
    def propose(n: op.FullyConnected) -> Node | None:
        if not isinstance(n.x, step) or activation_of(n.x) is not Act.NONE:
            return None
        found = affine_of(n.x)
        return found and preceded_by(n, *found)

    doc = f"Fold a constant {step.__name__} into the FullyConnected after it."
    return rewrite(op.FullyConnected, inexact=True)(propose).named(name, doc)


def _batch_norm(n: Node) -> tuple[Node, Affine] | None:
    """Operand and function of an Add that ends a Mul and an Add by one constant per channel."""
    mul = affine_operand(n) if isinstance(n, op.Add) else None
    if not isinstance(mul, op.Mul) or not read_once(mul) or activation_of(mul) is not Act.NONE:
        return None
    scale, shift = affine_of(mul), affine_of(n)
    if not scale or not shift or max(scale[1].rank, shift[1].rank) > 1:
        return None
    return scale[0], Affine(scale[1].scale, shift[1].shift)


def batch_norm_after(name: str, layer: type[Node]) -> Rewrite:
    def propose(n: op.Add) -> Node | None:
        found = _batch_norm(n)
        fits = found and isinstance(found[0], layer)
        return with_activation_of(n, folded_into(*found)) if found and fits else None

    doc = f"Fold a batch norm into the {layer.__name__} before it."
    return rewrite(op.Add, inexact=True)(propose).named(name, doc)


@rewrite(op.Add, inexact=True)
def replace_cw_mul_add_with_depthwise_conv(n: op.Add) -> Node | None:
    """Turn a Mul and an Add by one constant per channel into a 1x1 DepthwiseConv2D."""
    match _batch_norm(n), n.type.shape:
        case (x, f), [_, _, _, int(depth)]:
            taps, bias = np.broadcast_to(f.scale, (1, 1, 1, depth)), np.broadcast_to(f.shift, depth)
            layer = op.DepthwiseConv2D(x, f32(taps), f32(bias), padding=op.Padding.VALID)
            return with_activation_of(n, layer)
    return None


def _preactivation(n: Node) -> tuple[Node, Affine] | None:
    """A batch norm with a ReLU after it, fused or not."""
    relu = activation_of(n) is Act.RELU or (read_once(n) and isinstance(n.users[0], op.Relu))
    return _batch_norm(n) if relu else None


@rewrite(op.Add)
def make_batchnorm_gamma_positive(n: op.Add) -> Node | None:
    """Raise the negative scales of a batch norm before a ReLU to 1e-10, which changes answers."""
    if (found := _preactivation(n)) is None or (found[1].scale >= 0).all():
        return None
    x, f = found
    positive = op.Mul(x, f32(np.where(f.scale < 0, _TINY_GAMMA, f.scale)))
    return with_activation_of(n, op.Add(positive, f32(f.shift)))


@local_pass(op.Conv2D, inexact=True)
def fuse_preactivation_batchnorm(n: op.Conv2D, context: Context) -> bool:
    """Move the positive scale of a batch norm past its ReLU, into the Conv2D after it."""
    x = n.x.x if isinstance(n.x, op.Mean) else n.x
    found = _preactivation(x.x if isinstance(x, op.Relu) else x)
    return bool(found) and fold_into_readers(
        n, context, largest_shift=1e30
    )  # a gamma may be _TINY_GAMMA
