import pytest

from circleopt import nodes as op
from tests.passes.fuse.layers import LAYERS, operand_for
from tests.support import assert_rewrites, model

FUSE = "fuse_activation_function"


def pool(x):
    return op.MaxPool2D(x, filter_height=2, filter_width=2)


@pytest.mark.parametrize("clamp", [op.Relu, op.Relu6, op.ReluN1To1])
@pytest.mark.parametrize("layer", [*LAYERS, pool, lambda x: op.Mul(x, x)])
def test_clamp_goes_into_a_layer(layer, clamp):
    x = operand_for(layer)
    module = assert_rewrites(model(x, clamp(layer(x)), "tflite"), FUSE)
    assert len(module.main.operators()) == 1
