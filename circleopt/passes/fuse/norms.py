"""Softmax and normalizations that a converter has spelled out."""

from __future__ import annotations

import numpy as np

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.passes.fuse.activations import with_activation_of
from circleopt.passes.fuse.affine import (
    AFFINE,
    Affine,
    affine_of,
    affine_operand,
    f32,
    read_once,
    values_of,
)
from circleopt.passes.fuse.affine_into_producer import folded_into
from circleopt.passes.fuse.formulas import (
    PRODUCTS,
    along_rows,
    beside_number,
    both_ways,
    close,
    has_two_factors,
    is_bare,
    is_inner,
    product,
    reduction,
    squared,
)
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType
from circleopt.types.dtype import Array

_LARGEST_L2_BYTES = 4096  # XNNPACK lacks the operator, and runs the parts of larger ones faster
_LONGEST_MADE_GAMMA = 1 << 14  # an RmsNorm stores a number for each element of a row
_L2_EPSILON = 1e-6  # the kernel divides by max(norm, this)


def _quotients(n: Node, power: float) -> list[tuple[Node, Node, Array]]:
    """The ways to read `n` as x * statistic ** power * a constant, in the shape of x."""
    if not has_two_factors(n) or n.type.shape is None:
        return []
    found = product(n)
    return [(x, y, found.constant) for x, y in found.pair(1, power) if x.type == n.type]


def _scaled(n: Node, new: Node, constant: Array) -> Node | None:
    return with_activation_of(n, Affine(constant).of(new))


@rewrite(*PRODUCTS, inexact=True)
def fuse_softmax(n: Node) -> Node | None:
    """Turn Exp over its Sum along the last axis into a Softmax."""
    for powers, total, constant in _quotients(n, -1):
        if isinstance(powers, op.Exp) and along_rows(total, op.Sum) is powers:
            if len(powers.uses) > 2 or not read_once(total) or (n.type.rank or 0) > 4:
                return None
            x = powers.x
            if isinstance(x, op.Sub) and is_bare(x) and along_rows(x.y, op.ReduceMax) is x.x:
                x = x.x
            return _scaled(n, op.Softmax(x), constant)
    return None


@rewrite(*PRODUCTS, inexact=True)
def fuse_l2_norm(n: Node) -> Node | None:
    """Turn x over its rows' norm into an L2Normalization, if the epsilon is the kernel's."""
    if not has_two_factors(n) or n.type.byte_count() > _LARGEST_L2_BYTES:
        return None
    for power in (-0.5, -1):
        for x, floored, constant in _quotients(n, power):
            if not isinstance(floored, op.Maximum) or not (found := beside_number(floored)):
                continue
            norm, epsilon = found
            total = norm if power == -0.5 else norm.x if isinstance(norm, op.Sqrt) else None
            if not total or squared(along_rows(total, op.Sum)) is not x or (n.type.rank or 0) > 4:
                continue
            if read_once(floored) and close([epsilon], [_L2_EPSILON ** (-1 / power)]):
                return _scaled(n, op.L2Normalization(x), constant)
    return None


def _variance(n: Node) -> tuple[Node, list[int], float] | None:
    """`n` as a Mean plus an epsilon: the Mean's operand and axes, and the epsilon."""
    mean, epsilon = (isinstance(n, op.Add) and is_bare(n) and beside_number(n)) or (n, 0.0)
    found = reduction(mean, op.Mean)
    return (*found, epsilon) if found and epsilon >= 0 and read_once(mean) else None


@rewrite(*PRODUCTS, inexact=True)
def fuse_rmsnorm(n: Node) -> Node | None:
    """Turn x over its rows' root mean square into an RmsNorm, in a Circle model."""
    if n.type.rank not in (3, 4):  # the ranks that ONE's kernels take
        return None
    for x, variance, gamma in _quotients(n, -0.5):
        match _variance(variance), x.type.shape:
            case (squares, [axis], epsilon), [*leading, int(depth)] if axis == len(leading):
                small = gamma.size == depth or depth <= _LONGEST_MADE_GAMMA
                if small and squared(squares) is x and read_once(variance):
                    norm = op.RmsNorm(x, f32(np.broadcast_to(gamma, depth)), epsilon=epsilon)
                    return with_activation_of(n, norm)
    return None


def _is_deviation(n: Node | None, x: Node, axes: list[int]) -> bool:
    """Whether `n` is x less its mean."""
    if not isinstance(n, op.Sub) or not is_bare(n):
        return False
    return n.x is x and reduction(n.y, op.Mean) == (x, axes)


def _instance_norm(x: Node, mean: Node, variance: Node, gamma: Array, beta: Array) -> Node | None:
    match x.type.shape, _variance(variance):
        case [_, height, width, int(depth)], (squares, axes, epsilon):
            space = [axis for axis, size in ((1, height), (2, width)) if size != 1]
        # ONE's kernel takes [N, C, L] too. Only a shift per channel tells that from a layer norm.
        case [_, int(depth), _], (squares, axes, epsilon) if beta.shape == (depth, 1):
            space, beta = [] if gamma.ndim else [2], beta[:, 0]
        case _:
            return None
    if not axes or axes != space or reduction(mean, op.Mean) != (x, axes) or beta.ndim > 1:
        return None
    if isinstance(squares, op.SquaredDifference):
        if not any(a is x and reduction(b, op.Mean) == (x, axes) for a, b in both_ways(squares)):
            return None
    elif not _is_deviation(squared(squares), x, axes):
        return None
    vectors = (f32(np.broadcast_to(values, depth)) for values in (gamma, beta))
    return op.InstanceNorm(x, *vectors, epsilon=epsilon)


def _distributed(n: Node) -> tuple[Node, Node, Node, Node] | None:
    """x, mean, scale and beta, if `n` is x * scale + (beta - mean * scale) as TensorFlow has it."""
    if not isinstance(n, op.Add) or n.type.dtype is not DType.FLOAT32:
        return None
    for scaled, offset in both_ways(n):
        match scaled, offset:
            case op.Mul() as a, op.Sub(beta, op.Mul() as b) if all(map(is_inner, (a, offset, b))):
                for x, scale in both_ways(a):
                    for mean, same in both_ways(b):
                        if same is scale and isinstance(mean, op.Mean) and mean.x is x:
                            return x, mean, scale, beta
    return None


@rewrite(*AFFINE, inexact=True)
def fuse_instnorm(n: Node) -> Node | None:
    """Turn a normalization over height and width into an InstanceNorm, in a Circle model."""
    if n.type.rank not in (3, 4):
        return None
    if isinstance(affine_operand(n), op.InstanceNorm) and (step := affine_of(n)):
        return with_activation_of(n, folded_into(*step))
    if found := _distributed(n):
        x, mean, scale, shift = found
        (gamma, powers), beta = product(scale), values_of(shift)
        inverse_root = list(powers.values()) == [-0.5] and is_bare(scale)
        if inverse_root and beta is not None and x.type == n.type:
            return with_activation_of(n, _instance_norm(x, mean, next(iter(powers)), gamma, beta))
    for centred, variance, gamma in _quotients(n, -0.5):
        if isinstance(centred, op.Sub) and is_bare(centred) and centred.x.type == n.type:
            norm = _instance_norm(centred.x, centred.y, variance, gamma, np.zeros(()))
            return with_activation_of(n, norm)
    return None


@rewrite(op.Add, inexact=True)
def factor_normalization(n: op.Add) -> Node | None:
    """Let a normalization scale the centred value that its variance needs anyway."""
    if (found := _distributed(n)) is None:
        return None
    x, mean, scale, beta = found
    centred = next(
        (y for y in mean.users if isinstance(y, op.Sub) and y.operands == (x, mean)), None
    )
    if centred is None or not is_bare(centred):
        return None
    result: Node = op.Mul(centred, scale)
    if isinstance(scale, op.Mul) and is_bare(scale) and scale.type == n.type:
        for inverse, gamma in both_ways(scale):
            if values_of(gamma) is not None:  # outside, it can go into the next layer
                result = op.Mul(op.Mul(centred, inverse), gamma)
    return with_activation_of(n, op.Add(result, beta))
