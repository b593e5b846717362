"""If, Loop and Scan. A subgraph of ours sees nothing around it, so all it reads is passed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx import GraphProto

from circleopt import nodes as op
from circleopt.analysis.constants import stored_constant
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, I64, make, make_all, number
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.order import captured
from circleopt.formats.onnx.table import Call, Value, lowers
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.types import Type

Step: TypeAlias = Callable[[list[Node], list[Node]], list[Node]]
"""Given a loop's state and the values that do not change."""


def _tensors(values: Sequence[Value]) -> list[Node]:
    tensors = [value for value in values if isinstance(value, Node)]
    if len(tensors) < len(values):
        raise ModelError("a sequence cannot pass into or out of a subgraph")
    return tensors


def _subgraph(
    name: str, types: Sequence[Type], outer: Sequence[Node], step: Step, carries: bool = False
) -> Graph:
    """Its inputs are of these types, followed by what is not constant of the `outer` values."""
    own: list[Node] = [op.Input(name=f"{name}_in{i}", type=type) for i, type in enumerate(types)]
    inner: list[Node] = []
    for index, x in enumerate(outer):
        if stored := stored_constant(x):
            copy = Const(stored.data, type=stored.type, name=stored.name)
            inner.append(copy if stored is x else make(op.Dequantize(copy)))
        else:
            inner.append(op.Input(name=f"{name}_outer{index}", type=x.type))
    passed = [x for x in inner if isinstance(x, op.Input)]
    outputs = [
        op.Output(x, name=f"{name}_out{i}", type=x.type) for i, x in enumerate(step(own, inner))
    ]
    if carries:
        outputs += [op.Output(x, name=x.name, type=x.type) for x in passed]
    return Graph([*(x for x in own if isinstance(x, op.Input)), *passed], outputs, name=name)


def _passed(outer: Sequence[Node]) -> list[Node]:
    return [x for x in outer if not stored_constant(x)]


def _common(first: Type, second: Type) -> Type:
    if (first.dtype, first.quantization) != (second.dtype, second.quantization):
        raise ModelError(f"one value is both {first} and {second}")
    if first.shape is None or second.shape is None or first.rank != second.rank:
        return first.with_shape(None)
    return first.with_shape(
        x if x == y else None for x, y in zip(first.shape, second.shape, strict=True)
    )


def _results(call: op.Multiple, types: Sequence[Type]) -> list[Node]:
    """Inference forgets the names of a callee's axes, but here they are the caller's."""
    for index, type in enumerate(types):
        op.Out(call, index, type=type)
    return make_all(call)[: len(types)]


def repeat(
    name: str, state: list[Node], fixed: list[Node], condition: Step, step: Step
) -> list[Node]:
    """A While loop: the state once `condition` is false."""
    types = [x.type for x in state]
    body = _subgraph(f"{name}_body", types, fixed, step, carries=True)
    if list(body.type.outputs[: len(types)]) != types:
        return _repeat_resizing(name, state, fixed, condition, step)
    return _while(name, state, types, fixed, condition, body)


def _repeat_resizing(
    name: str, state: list[Node], fixed: list[Node], condition: Step, step: Step
) -> list[Node]:
    """LiteRT misses that a state grows from size 0 to 1, so add a dummy state that shrinks."""

    def shrinking(state: list[Node], fixed: list[Node]) -> list[Node]:
        return [*step(state[:-1], fixed), make(op.Slice(state[-1], op.i32([0]), op.i32([1])))]

    state = [*state, op.i32([0, 0])]
    types = [x.type for x in state]
    while True:
        body = _subgraph(f"{name}_body", types, fixed, shrinking, carries=True)
        if types == (widened := list(map(_common, types, body.type.outputs))):
            return _while(name, state, types, fixed, condition, body)[:-1]
        types = widened


def _while(
    name: str, state: list[Node], types: list[Type], fixed: list[Node], condition: Step, body: Graph
) -> list[Node]:
    test = _subgraph(f"{name}_condition", types, fixed, condition)
    return _results(
        op.While([*state, *_passed(fixed)], cond_subgraph=test, body_subgraph=body), types
    )


def _captures(n: Call, *graphs: GraphProto) -> tuple[list[str], list[Node]]:
    names = list(dict.fromkeys(name for graph in graphs for name in captured(graph)))
    return names, _tensors([n.scope.values[name] for name in names])


def _lowered(
    n: Call, graph: GraphProto, names: list[str], outer: list[Node], inputs: list[Node]
) -> list[Node]:
    given = dict(zip(names, outer, strict=True))
    given.update(zip((value.name for value in graph.input), inputs, strict=True))
    return _tensors(n.scope.graph(graph, given))


@lowers("If", any_type=True)
def if_(n: Call) -> list[Value] | list[Node]:
    if (taken := number(n.x)) is not None:
        return n.scope.graph(n["then_branch" if taken else "else_branch"], {})
    names, outer = _captures(n, n["then_branch"], n["else_branch"])

    def branch(name: str) -> Graph:
        return _subgraph(name, [], outer, lambda _, inner: _lowered(n, n[name], names, inner, []))

    then, otherwise = branch("then_branch"), branch("else_branch")
    types = [_common(*pair) for pair in zip(then.type.outputs, otherwise.type.outputs, strict=True)]
    return _results(op.If(n.x, _passed(outer), then_subgraph=then, else_subgraph=otherwise), types)


def _repeat_stacking(
    name: str, state: list[Node], fixed: list[Node], condition: Step, step: Step
) -> list[Node]:
    """As `repeat`, but what `step` gives beyond the state is stacked, over the iterations."""
    count = len(state)
    trial = _subgraph(name, [x.type for x in state], fixed, step)
    stacks = [
        m.zeros([0, *map(m.static, m.shape(output.x))], output.x)
        for output in trial.outputs[count:]
    ]

    def stacking(state: list[Node], fixed: list[Node]) -> list[Node]:
        results = step(state[:count], fixed)
        pairs = zip(state[count:], results[count:], strict=True)
        grown = [make(op.Concatenation([stack, m.unsqueeze(x, [0])])) for stack, x in pairs]
        return [*results[:count], *grown]

    return repeat(name, [*state, *stacks], fixed, condition, stacking)


@lowers("Loop", any_type=True)
def loop(n: Call) -> list[Node]:
    limit = m.reshape(n.operand("M") or b.constant((1 << 63) - 1, I64), [])
    given = n.operand("cond")
    names, outer = _captures(n, n["body"])

    def condition(state: list[Node], fixed: list[Node]) -> list[Node]:
        within = b.less(state[0], fixed[0])
        return [b.both(within, state[1]) if given else within]

    def step(state: list[Node], fixed: list[Node]) -> list[Node]:
        again, *results = _lowered(n, n["body"], names, fixed[1:], state)
        return [b.add(state[0], 1), m.reshape(again, []), *results]

    carried = _tensors([value for value in n.values[2:] if value is not None])
    state = [b.constant(0, I64), m.reshape(given or b.constant(True, BOOL), []), *carried]
    return _repeat_stacking("loop", state, [limit, *outer], condition, step)[2:]


@lowers("Scan", any_type=True)
def scan(n: Call) -> list[Node]:
    if n.version < 9:
        raise ModelError("its form in opset 8 is not supported")
    count = n["num_scan_inputs"]
    carried, scanned = n.inputs[:-count], n.inputs[-count:]
    backwards = slice(None, None, -1)
    for index, axis in enumerate(n["scan_input_axes"] or ()):
        scanned[index] = m.move_axis(scanned[index], axis, 0)
    for index, reverse in enumerate(n["scan_input_directions"] or ()):
        scanned[index] = m.sliced(scanned[index], {0: backwards} if reverse else {})
    names, outer = _captures(n, n["body"])

    def condition(state: list[Node], fixed: list[Node]) -> list[Node]:
        return [b.less(state[0], m.sizes_of(fixed[0])[0])]

    def step(state: list[Node], fixed: list[Node]) -> list[Node]:
        current = [m.gather(x, state[0]) for x in fixed[:count]]
        results = _lowered(n, n["body"], names, fixed[count:], [*state[1:], *current])
        return [b.add(state[0], 1), *results]

    results = _repeat_stacking("scan", [op.i32(0), *carried], [*scanned, *outer], condition, step)[
        1:
    ]
    for index in range(len(carried), len(results)):  # as long as the inputs, which may be known
        sizes = [m.sizes_of(scanned[0])[0], *m.sizes_of(results[index])[1:]]
        results[index] = m.reshape(results[index], sizes)
    for index, reverse in enumerate(n["scan_output_directions"] or (), len(carried)):
        results[index] = m.sliced(results[index], {0: backwards} if reverse else {})
    for index, axis in enumerate(n["scan_output_axes"] or (), len(carried)):
        results[index] = m.move_axis(results[index], 0, axis)
    return results
