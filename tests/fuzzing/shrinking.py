"""Cutting a failing model down to the operators that it needs to fail."""

from circleopt import CircleOptError
from circleopt.nodes import Const, Input, Output
from circleopt.shape_infer import infer
from tests.fuzzing.graphs import reloaded


def shrunk(module, fails):
    """The smallest module that these cuts reach, for which `fails` still holds."""
    while True:
        smaller = (each for each in _cuts(module) if _size(each) < _size(module) and fails(each))
        if (found := next(smaller, None)) is None:
            return module
        module = found


def _size(module):
    nodes = [node for graph in module.graphs for node in graph.nodes]
    return sum(bool(node.code) for node in nodes), len(nodes), len(module.signatures)


def _cuts(module):
    count = len(module.main.ordered())
    for cut in (_end_at, _start_at, _drop_output, _bypass):
        for index in range(count)[:: -1 if cut is _start_at else 1]:
            copy = module.copy()
            copy.signatures.clear()
            graph = copy.main
            try:
                if cut(graph, graph.ordered()[index]):
                    graph.erase_dead()
                    graph.set_interface([x for x in graph.inputs if x.uses], graph.outputs)
                    for node in graph.operators():
                        infer(node)
                    yield reloaded(copy)
            except CircleOptError:
                continue


def _is_computed(node):
    return not isinstance(node, Input | Const | Output) and node.results == (node,)


def _end_at(graph, node):
    if _is_computed(node):
        graph.set_interface(graph.inputs, [Output(node, name="y")])
    return _is_computed(node)


def _start_at(graph, node):
    if not _is_computed(node) or not node.type.dtype.has_arrays:
        return False
    start = Input(name=f"in_{node.name}", type=node.type)
    graph.set_interface([*graph.inputs, start], graph.outputs)
    graph.replace_all_uses(node, start)
    return True


def _drop_output(graph, node):
    if node not in graph.outputs or len(graph.outputs) == 1:
        return False
    graph.set_interface(graph.inputs, [output for output in graph.outputs if output is not node])
    return True


def _bypass(graph, node):
    alike = [x for x in node.operands if x and x.type == node.type and not isinstance(x, Const)]
    if not _is_computed(node) or not alike:
        return False
    graph.replace_all_uses(node, alike[0])
    return True
