"""Other ways to compute what an operator does, for a target that lacks it. Best first."""

from __future__ import annotations

from contextlib import suppress

from circleopt import nodes as op
from circleopt.builder.calls import inlined
from circleopt.builder.decompositions import expanded
from circleopt.nodes import Node
from circleopt.passes.legalize import arithmetic, layers, movement  # noqa: F401  (they fill WAYS)
from circleopt.passes.legalize.axis_actions import Inexpressible
from circleopt.passes.legalize.ways import WAYS, Ways, ways


def equivalents(n: Node) -> Ways:
    if (n.circle_only or isinstance(n, op.Internal)) and (lowered := expanded(n)):
        yield lowered
    for classes, entry in WAYS:
        if isinstance(n, classes):
            with suppress(Inexpressible):
                yield from entry(n)


@ways(op.StablehloComposite)
def _inlined(n: op.StablehloComposite) -> Ways:
    callee = n.decomposition_subgraph
    if callee.protected or [x.type.as_declared() for x in n.inputs] != [
        x.type for x in callee.inputs
    ]:
        return
    if results := inlined(callee, n.inputs):
        yield results
