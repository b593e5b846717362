"""If, Loop and Scan. A subgraph of ours sees nothing around it, so all it reads is passed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from onnx import GraphProto

from circleopt import nodes as op
from circleopt.analysis.constants import stored_constant
from circleopt.builder import eager as b
from circleopt.builder.eager import BOOL, I64, make, make_all, number
from circleopt.errors import ModelError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.order import captured
from circleopt.formats.onnx.refusals import Abandoned
from circleopt.formats.onnx.stored_sizes import works_at_any_size
from circleopt.formats.onnx.table import Call, Value, lowers
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.types import Type

_MAX_SLICE_RANK = 5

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

    failures, branches, invalid = n.scope.conversion.failures, {}, {}
    start = len(failures)
    for name in "then_branch", "else_branch":
        before = len(failures)
        try:
            branches[name] = _subgraph(name, [], outer, partial(_branch, n, n[name], names))
        except Abandoned:
            invalid[name] = len(failures) > before and failures[before].is_invalid
    if len(branches) == 1 and all(invalid.values()):
        del failures[start:]
        (name,) = branches
        taken = m.reshape(n.x, [])
        return _asserting(taken if name == "then_branch" else b.equal(taken, False), n, n[name])
    if invalid:
        raise Abandoned
    if not all(map(works_at_any_size, branches.values())):
        outer = [*outer, b.cast(m.reshape(n.x, []), b.I32)]
        for name in branches:
            branches[name] = _subgraph(name, [], outer, partial(_deferred_branch, n, name, names))
    then, otherwise = branches.values()
    types = [_common(*pair) for pair in zip(then.type.outputs, otherwise.type.outputs, strict=True)]
    return _results(op.If(n.x, _passed(outer), then_subgraph=then, else_subgraph=otherwise), types)


def _branch(
    n: Call, graph: GraphProto, names: list[str], _: list[Node], outer: list[Node]
) -> list[Node]:
    return _lowered(n, graph, names, outer, [])


def _deferred_branch(
    n: Call, name: str, names: list[str], _: list[Node], outer: list[Node]
) -> list[Node]:
    """LiteRT prepares both branches, and fails if the one not taken does not suit the sizes.

    It stops preparing at a Slice from a computed place, so each dynamic input goes through one.
    The last of `outer` is the condition as a number, which gives that place: 0.
    """
    zero = b.sub(1, outer[-1]) if name == "then_branch" else outer[-1]

    def deferred(x: Node) -> Node:
        if x.type.static_shape is not None or not 0 < (x.type.rank or 0) <= _MAX_SLICE_RANK:
            return x
        sizes = [size if isinstance(size, int) else -1 for size in m.shape(x)]
        return make(op.Slice(x, m.vector([zero] * len(sizes)), op.i32(sizes)))

    return _lowered(n, n[name], names, list(map(deferred, outer[:-1])), [])


def _asserting(condition: Node, n: Call, branch: GraphProto) -> list[Node]:
    """The only branch that can run at these shapes. If the other is asked for, ONNX fails.

    So does LiteRT: it then finds a Gather's index out of range.
    """
    index = b.sub(1, b.cast(condition, b.I32))
    results = _tensors(n.scope.graph(branch, {}))
    known = [x for x in results if isinstance(x, Const) or x.content]
    return [
        x if x in known and len(known) < len(results) else m.gather(m.unsqueeze(x, [0]), index)
        for x in results
    ]


def _repeat_stacking(
    name: str, state: list[Node], fixed: list[Node], condition: Step, step: Step
) -> list[Node]:
    """As `repeat`, but what `step` gives beyond the state is stacked, over the iterations."""
    count = len(state)
    items = [x.x for x in _subgraph(name, [x.type for x in state], fixed, step).outputs[count:]]
    # Items of a dynamic shape are appended to a vector, and the last one's shape is kept.
    dynamic = [index for index, x in enumerate(items) if x.type.static_shape is None]
    stacks = [m.zeros([0, *(x.type.static_shape or ())], x) for x in items]
    shapes = [
        op.i32([0, *(size if isinstance(size, int) else 0 for size in m.shape(items[index]))])
        for index in dynamic
    ]

    def stacking(state: list[Node], fixed: list[Node]) -> list[Node]:
        results = step(state[:count], fixed)
        new, grown, measured = results[count:], [], iter(state[count + len(items) :])
        for index, (stack, x) in enumerate(zip(state[count:], new, strict=False)):
            item = m.flatten(x) if index in dynamic else m.unsqueeze(x, [0])
            grown.append(make(op.Concatenation([stack, item])))
        for index, shape in zip(dynamic, measured, strict=True):
            grown.append(m.vector([b.add(m.gather(shape, op.i32(0)), 1), *m.sizes_of(new[index])]))
        return [*results[:count], *grown]

    results = repeat(name, [*state, *stacks, *shapes], fixed, condition, stacking)
    for index, shape in zip(dynamic, results[count + len(items) :], strict=True):
        sizes = (size if isinstance(size, int) else None for size in m.shape(items[index]))
        type = items[index].type.with_shape([None, *sizes])
        results[count + index] = make(op.Reshape(results[count + index], shape, type=type))
    return results[: count + len(items)]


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
