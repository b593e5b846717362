"""Repairs of the faults that would keep passes from a module which runtimes run."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.module import Module
from circleopt.shape_infer import inferred_types

# LiteRT's kernels for these overwrite the element type that their result is declared with.
_SET_THEIR_TYPE = (op.Add, op.Sub, op.Mul, op.Div, op.Comparison, op.Shape, op.ArgMax, op.ArgMin)


def repair(module: Module) -> None:
    """Drop the tensors and subgraphs that nothing uses, and correct stale element types."""
    module.keep_only([])
    for graph in module.graphs:
        graph.erase_dead([node for node in graph.nodes if isinstance(node, op.Leaf)])
        for node in graph.operators():
            if isinstance(node, _SET_THEIR_TYPE) and not node.type.quantization:
                (inferred,) = inferred_types(node) or (node.type,)
                if inferred.dtype is not node.type.dtype and not inferred.quantization:
                    for stale in (node, *(u for u in node.users if isinstance(u, op.Output))):
                        graph.set_type(stale, stale.type.with_dtype(inferred.dtype))
