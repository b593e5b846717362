"""Making the runtime refuse other input sizes, so that rewrites may rely on the declared ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.shapes import shape_of
from circleopt.graph import Graph
from circleopt.nodes import Input, Node, i32
from circleopt.nodes.base import unattached
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import graph_pass
from circleopt.rewriting.runner import Pass
from circleopt.shape_infer import typed
from circleopt.types import Expr


def resizable_input_axes(graph: Graph) -> list[tuple[Input, int]]:
    """The axes of inputs that are still symbols, but for the batch, which always stays one."""
    return [
        (node, axis)
        for node in graph.inputs
        for axis, size in enumerate(shape_of(node))
        if axis and node.uses and isinstance(size, Expr) and size.declared
    ]


def fixing(axes: Sequence[tuple[int, int]]) -> Pass:
    @graph_pass
    def fix_sizes(graph: Graph, context: Context) -> bool:
        """Make the runtime refuse other sizes on the input axes that rewrites then rely on."""
        done = {(graph.inputs.index(x), axis) for x, axis in checked_axes(graph)}
        return not done.issuperset(axes) and _add_checks(graph, axes, context)

    return fix_sizes


def _add_checks(graph: Graph, axes: Iterable[tuple[int, int]], context: Context) -> bool:
    """Check these axes, each given with its input's index. False if a target cannot.

    A SplitV into one part is a copy that fails unless the axis has the size that it names.
    """
    checked: dict[int, Node] = {}
    for index, axis in axes:
        x = checked.get(index, graph.inputs[index])
        size = x.type.declared_sizes()[axis]
        (checked[index],) = typed(op.SplitV(x, i32([size]), i32(axis), num_splits=1)).results
        vars(checked[index])["name"] = f"{op.SIZE_CHECK}/{index}/{axis}"
    checks = [n for n in unattached(list(checked.values())) if n.code]
    if not all(context.runs(n, graph) and not context.target.faults(n) for n in checks):
        return False
    for index, result in checked.items():
        uses = list(graph.inputs[index].uses)
        graph.add(result, position=-1)
        for user, operand in uses:
            graph.set_operand(user, operand, result)
    return True


def checked_axes(graph: Graph) -> list[tuple[Input, int]]:
    found = []
    for node in graph.operators():
        if isinstance(node, op.SplitV) and node.checks_size:
            x = node.x
            while isinstance(x, op.Out) and isinstance(x.op, op.SplitV):
                x = x.op.x
            found += [(x, axis) for axis in named_axes(node) or () if isinstance(x, Input)]
    return found
