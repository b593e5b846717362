import numpy as np
import pytest

import circleopt
from circleopt import Graph, Module
from circleopt import nodes as op
from circleopt.nodes import Const, Padding, i32
from tests.passes.fuse.layers import (
    LAYERS,
    conv,
    dense,
    f32,
    image,
    operand_for,
    positive,
    transposed,
)
from tests.support import assert_rewrites, model, tensor, weights

BACKWARD, FORWARD = "fuse_affine_backward", "fuse_affine_forward"

STEPS = {
    "batch norm": lambda x: op.Add(op.Mul(x, weights(4, seed=1)), weights(1, 4, seed=2)),
    "constants first": lambda x: op.Add(weights(4, seed=1), op.Mul(weights(4, seed=2), x)),
    "sub and div": lambda x: op.Div(op.Sub(x, weights(4, seed=1)), positive(4)),
    "taken from a constant": lambda x: op.Sub(weights(4, seed=1), x),
    "scalars": lambda x: op.Neg(op.Add(op.Mul(x, f32(3)), f32(2))),
}


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_steps_after_a_layer(layer, steps):
    x = operand_for(layer)
    module = assert_rewrites(model(x, STEPS[steps](layer(x))), BACKWARD)
    assert len(module.main.operators()) == 1


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layer", [each for each in LAYERS if each is not transposed])
def test_steps_before_a_layer(layer, steps):
    x = operand_for(layer)
    module = assert_rewrites(model(x, layer(STEPS[steps](x), padding=Padding.VALID)), FORWARD)
    assert len(module.main.operators()) == 1


@pytest.mark.parametrize("layer", LAYERS)
def test_scale_before_a_padded_layer(layer):
    x = operand_for(layer)
    module = assert_rewrites(model(x, layer(op.Mul(x, weights(4)))), FORWARD)
    assert len(module.main.operators()) == 1


CARRIERS = {
    "reshape": lambda x: op.Reshape(x, i32([1, 16, 4])),
    "flatten": lambda x: op.Reshape(x, i32([4, 1, 16])),
    "transpose": lambda x: op.Transpose(x, i32([1, 2, 0, 3])),
    "slice": lambda x: op.Slice(x, i32([0, 1, 0, 0]), i32([1, 2, 3, 4])),
    "strided slice": lambda x: op.StridedSlice(
        x, i32([0, 1]), i32([1, 2]), i32([1, 1]), shrink_axis_mask=2
    ),
    "gather": lambda x: op.Gather(x, i32([3, 0]), axis=1),
    "mean": lambda x: op.Mean(x, i32([1, 2])),
    "average": lambda x: op.AveragePool2D(x, filter_height=3, filter_width=3),
    "maximum": lambda x: op.MaxPool2D(x, filter_height=3, filter_width=3),
    "resize": lambda x: op.ResizeBilinear(x, i32([7, 5])),
    "mirror": lambda x: op.MirrorPad(x, i32([[0, 0], [1, 1], [1, 1], [0, 0]])),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_batch_norm_passes_an_operator(carrier):
    x, size = image(), 16 if carrier == "flatten" else 4
    scale, shift = (f32(np.tile(each.array, size // 4)) for each in (positive(4), weights(4)))
    y = op.Add(op.Mul(CARRIERS[carrier](conv(x)), scale), shift)
    assert len(assert_rewrites(model(x, y), BACKWARD).main.operators()) == 2
    x = image()
    y = dense(CARRIERS[carrier](op.Add(op.Mul(x, positive(4)), weights(4))), depth=size)
    assert len(assert_rewrites(model(x, y), FORWARD).main.operators()) == 2


def test_large_shared_weights_are_not_copied_NEG():
    large = weights(256, 256)

    def graph(name):
        x = tensor(1, 256)
        own = Const(large.data, type=large.type)
        return Graph([x], [op.Mul(op.FullyConnected(x, own), f32(2))], name=name)

    module = Module([graph("prefill"), graph("decode")])
    assert not circleopt.optimize(module, [BACKWARD]).changed
    held = module.main.outputs[0].x.x.weights
    module.main.replace(held, held.with_fields(name="remade"))
    assert not circleopt.optimize(module, [BACKWARD]).changed


def test_large_weights_are_scaled_only_when_written():
    x = tensor(1, 512)
    module = assert_rewrites(model(x, op.Mul(dense(x, 512, 512), weights(512))), BACKWARD)
    assert module.main.outputs[0].x.weights.data.is_deferred
