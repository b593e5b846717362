"""A random model, as a user would have it: saved and loaded."""

import circleopt
from circleopt import Graph, Module, Signature
from circleopt.nodes import Add, Floor, Input, Output, Sub
from circleopt.nodes.base import unattached
from circleopt.shape_infer import infer_untyped, typed
from circleopt.types import DType, Type
from tests.fuzzing import moves_layers, moves_patterns  # noqa: F401 (enter all the moves)
from tests.fuzzing.grower import SIZES, Grower
from tests.support import to_bytes

_DTYPES = [DType.FLOAT32] * 14 + [DType.INT8] * 4 + [DType.UINT8, DType.INT16, DType.INT32]


def random_module(random, most_steps=6):
    g = Grower(random)
    outputs = g.grow(g.input(_first_type(g)), g.between(1, most_steps))
    inputs = [node for node in unattached([*g.statements, *outputs]) if isinstance(node, Input)]
    ports = [Output(x, name=f"y{index}") for index, x in enumerate(outputs)]
    graph = Graph(inputs, ports, keep=g.statements)
    for node in graph.operators():
        if isinstance(node, Add | Sub) and node.type.dtype is DType.INT16:
            # As converters do. The kernel for scales that are powers of two aborts on a broadcast.
            graph.replace(node, node.with_fields(pot_scale_int16=False, type=node.type))
    for index, node in enumerate(graph.ordered()):
        if not isinstance(node, Output):
            graph.describe(node, name=f"{'x' if node in inputs else 't'}{index}")
    module = Module(graph, format=g.pick(["tflite", "circle"]))
    if g.chance(0.3):
        names = ({node.name.upper(): node for node in side} for side in (inputs, ports))
        module.signatures.append(Signature("serving_default", graph, *names))
    if g.chance(0.5):
        _forget_axis_names(module)
    if g.chance(0.1):
        _round_last_output(module)
    return reloaded(module)


def _round_last_output(module):
    """With a Floor beside it, that output has to keep every bit."""
    graph = module.main
    if (x := graph.outputs[-1].x).type.dtype is DType.FLOAT32:
        floor = typed(Floor(x, name="floored"))
        graph.set_interface(graph.inputs, [*graph.outputs, Output(floor, name="floored")])
        for signature in module.signatures:
            signature.outputs["FLOORED"] = graph.outputs[-1]


def _first_type(g):
    rank = g.pick([4, 4, 4, 4, 4, 4, 3, 3, 3, 2, 2, 5, 1, 0])
    shape = [g.pick(SIZES)] * rank if g.chance(0.2) else [g.pick(SIZES) for _ in range(rank)]
    if rank > 2 and g.chance(0.5):
        shape[0] = 1
    if rank and g.chance(0.25):
        for name in "NMK"[: g.pick([1, 1, 2, 3])]:
            shape[0 if name == "N" and g.chance(0.6) else g.pick(range(rank))] = name
    dtype = g.pick(_DTYPES)
    return Type(dtype, shape, g.quantization(dtype) if dtype.bits <= 16 else None)


def _forget_axis_names(module):
    for graph in module.graphs:
        infer_untyped(graph)
        for node in graph.nodes:
            shape = node.type.shape
            sizes = shape and [size if isinstance(size, int) else None for size in shape]
            graph.set_type(node, node.type.with_shape(sizes))


def reloaded(module):
    return circleopt.load(to_bytes(module))
