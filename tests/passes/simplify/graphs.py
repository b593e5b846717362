"""Graphs written as functions of their inputs."""

import numpy as np
import pytest

import circleopt
from circleopt import Quantization, Type
from circleopt.nodes import Const, Input
from tests.support import model


def q8(*shape, scale=0.25, zero_point=3):
    return Type("i8", shape or None, Quantization(scale, zero_point))


def const(value, *shape, dtype=np.float32):
    return Const(np.full(shape, value, dtype))


def built(types, function):
    """A module; `types` is a shape or a Type, or a list of them for several inputs."""
    types = types if isinstance(types, list) else [types]
    inputs = [
        Input(name=f"in{i}", type=each if isinstance(each, Type) else Type("f32", each))
        for i, each in enumerate(types)
    ]
    module = model(inputs, function(*inputs))
    circleopt.optimize(module, ["infer_shapes"])  # settles the stand-ins for dynamic sizes
    return module


def table(names, **rows):
    """Parametrize a test over named rows."""
    return pytest.mark.parametrize(names, rows.values(), ids=rows)
