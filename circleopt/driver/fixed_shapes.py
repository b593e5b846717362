"""What a target would gain if the inputs had no dynamic axes."""

from __future__ import annotations

import warnings

from circleopt.driver.optimize import optimize
from circleopt.edit.shapes import set_input_shapes
from circleopt.errors import ShapeError, UsageError
from circleopt.module import Module
from circleopt.targets.cost import DYNAMIC_SIZE
from circleopt.targets.target import Target, rejections
from circleopt.types import dim


def spared_by_fixed_shapes(module: Module, target: Target | str, remaining: int) -> int:
    """How many of the `remaining` rejections go with fixed shapes, found by trying it on a copy."""
    inputs = [x for graph in module.entry_graphs() for x in graph.inputs if x.type.shape]
    dynamic = [x for x in inputs if x.type.static_shape is None]
    if not remaining or not dynamic:
        return 0
    axes = [(axis, size) for x in dynamic for axis, size in enumerate(x.type.shape or ())]
    # Sorted, so that a name which is the batch of any input ends as 1.
    values = {
        name: DYNAMIC_SIZE if axis else 1
        for axis, size in sorted(axes, key=lambda pair: -pair[0])
        for name in dim.symbols(size)
    }
    shapes = {
        x.name: [
            dim.declared(dim.substitute(size, values)) or (DYNAMIC_SIZE if axis else 1)
            for axis, size in enumerate(x.type.shape or ())
        ]
        for x in dynamic
    }
    trial = module.copy()
    with warnings.catch_warnings(action="ignore"):
        try:
            set_input_shapes(trial, shapes)
        except (ShapeError, UsageError):
            return 0  # the model does not take these sizes
        optimize(trial, target=target)
    return max(remaining - len(rejections(trial, target)), 0)
