"""A sequence LSTM, spelled out step by step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.activations import ACTIVATIONS
from circleopt.nodes import Const, Node, i32
from circleopt.passes.fuse.affine import f32
from circleopt.rewriting.passes import rewrite
from circleopt.types import DType

MOST_STEPS = 1024

# Places among the kernel's parameters. Gates come in the order input, forget, cell, output.
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = slice(0, 4), slice(4, 8), slice(11, 15)
_STATES = slice(17, 19)
_EXTENSIONS = (slice(8, 11), slice(15, 17), slice(19, None))  # peepholes, projection, layer norm


@rewrite(op.UnidirectionalSequenceLstm)
def unroll_unidirseqlstm(n: op.UnidirectionalSequenceLstm) -> Node | None:
    """Spell a float sequence LSTM out step by step; every call then starts from a zero state."""
    parameters, shape = n.parameters, n.x.type.static_shape
    if not shape or len(shape) != 3 or any(any(parameters[part]) for part in _EXTENSIONS):
        return None
    stacked = [_stacked(parameters[part]) for part in (_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES)]
    weights, recurrent, bias = stacked
    time = 0 if n.time_major else 1
    if not (weights and recurrent and bias) or n.x.type.dtype is not DType.FLOAT32:
        return None
    if n.diagonal_recurrent_tensors or not 0 < shape[time] <= MOST_STEPS:
        return None
    if n.fused_activation_function not in ACTIVATIONS or not all(
        map(_is_own_state, parameters[_STATES])
    ):
        return None
    squash = ACTIVATIONS[n.fused_activation_function]
    projected = op.FullyConnected(n.x, weights, bias, keep_num_dims=True)
    outputs: list[Node] = []
    cell: Node | None = None
    for step in op.Unpack(projected, num=shape[time], axis=time).results:
        gates = op.Add(step, op.FullyConnected(outputs[-1], recurrent)) if outputs else step
        admit, keep, candidate, emit = op.Split(i32(1), gates, num_splits=4).results
        fresh = op.Mul(op.Logistic(admit), squash(candidate))
        cell = op.Add(op.Mul(op.Logistic(keep), cell), fresh) if cell else fresh
        if n.cell_clip > 0:
            cell = op.Maximum(op.Minimum(cell, f32(n.cell_clip)), f32(-n.cell_clip))
        outputs.append(op.Mul(op.Logistic(emit), squash(cell)))
    return op.Pack(outputs, axis=time)


def _stacked(gates: Sequence[Node | None]) -> Const | None:
    arrays = [x.array for x in gates if isinstance(x, Const) and x.type.dtype is DType.FLOAT32]
    return Const(np.concatenate(arrays)) if len(arrays) == 4 else None


def _is_own_state(state: Node | None) -> bool:
    return isinstance(state, op.Variable) and len(state.uses) == 1
