"""LSTM, GRU and RNN: unrolled if short, and otherwise a While.

LiteRT's own LSTM keeps its state from one run to the next, which ONNX's does not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from circleopt import nodes as op
from circleopt.builder import eager as b
from circleopt.builder.eager import add, make, make_all, mul, sub
from circleopt.errors import ModelError, ShapeError
from circleopt.formats.onnx import moves as m
from circleopt.formats.onnx.lowerings.control import repeat
from circleopt.formats.onnx.lowerings.products import linear
from circleopt.formats.onnx.table import Call, lowers
from circleopt.nodes import Node, i32

MAX_UNROLLED_STEPS = 32

Matrix: TypeAlias = Callable[[str, int], Node]
"""Gives the weights W or R of one direction, as [gates * units, depth]."""

_ACTIVATIONS = {"sigmoid": b.sigmoid, "tanh": b.tanh, "relu": b.unary(op.Relu)}
_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


def _parts(x: Node, count: int, axis: int = -1) -> list[Node]:
    return make_all(op.Split(i32(axis % m.rank(x)), x, num_splits=count))


class Cell(NamedTuple):
    """One direction of an operator."""

    n: Call
    kind: str
    activations: list[Callable[[Node], Node]]

    def activated(self, which: int, x: Node) -> Node:
        limit = self.n["clip"]
        return self.activations[which](x if limit is None else b.clip(x, -limit, limit))

    def step(self, x: Node, state: list[Node], weights: list[Node]) -> list[Node]:
        """The next state, from an input that is multiplied by its weights already."""
        if self.kind == "GRU":
            return [self._gru(x, state[0], *weights)]
        gates = add(x, linear(state[0], weights[0]))
        if self.kind == "RNN":
            return [self.activated(0, gates)]
        return self._lstm(gates, state[1], weights[1:])

    def _lstm(self, gates: Node, memory: Node, peepholes: list[Node]) -> list[Node]:
        *logits, candidate = _parts(gates, 4)

        def gate(index: int, memory: Node) -> Node:
            peeped = add(logits[index], mul(memory, peepholes[index])) if peepholes else None
            return self.activated(0, peeped or logits[index])

        input_gate = gate(0, memory)
        kept = sub(1, input_gate) if self.n["input_forget"] else gate(2, memory)
        memory = add(mul(kept, memory), mul(input_gate, self.activated(1, candidate)))
        return [mul(gate(1, memory), self.activations[2](memory)), memory]

    def _gru(self, x: Node, hidden: Node, gating: Node, weights: Node, bias: Node) -> Node:
        cut = 2 * m.static(m.shape(weights)[0])
        logits, candidate = m.sliced(x, {1: slice(cut)}), m.sliced(x, {1: slice(cut, None)})
        update, reset = _parts(self.activated(0, add(logits, linear(hidden, gating))), 2)
        if self.n["linear_before_reset"]:
            recurrence = mul(reset, linear(hidden, weights, bias))
        else:
            recurrence = linear(mul(reset, hidden), weights, bias)
        candidate = self.activated(1, add(candidate, recurrence))
        return add(candidate, mul(update, sub(hidden, candidate)))


@lowers("LSTM", "GRU", "RNN")
def recurrent(n: Call, kind: str = "", matrix: Matrix | None = None) -> list[Node]:
    kind = kind or n.op_type
    direction = n.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    names = [name.lower() for name in n["activations"] or _DEFAULTS[kind] * 2]
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise ModelError(f"the activation {min(unknown)!r} is not supported")
    if m.rank(n.x) != 3:
        raise ShapeError(f"its input must have rank 3, not be {n.x.type}")
    each = len(_DEFAULTS[kind])
    activations = [_ACTIVATIONS[name] for name in names]
    runs = [
        _run(Cell(n, kind, activations[i * each : (i + 1) * each]), i, reverse, matrix)
        for i, reverse in enumerate(backwards)
    ]
    results = []
    for index, parts in enumerate(zip(*runs, strict=True)):
        axis = 0 if index else 1
        joined = m.concat([m.unsqueeze(part, [axis]) for part in parts], axis)
        results.append(m.move_axis(joined, axis + 1, 0) if n["layout"] else joined)
    return results


def _run(cell: Cell, direction: int, reverse: bool, matrix: Matrix | None) -> list[Node]:
    """All the hidden states, [steps, batch, units], and then each last state."""
    n = cell.n

    def own(name: str, axis: int = 0) -> Node | None:
        whole = n.operand(name)
        return whole and m.squeeze(m.sliced(whole, {axis: slice(direction, direction + 1)}), [axis])

    x = m.move_axis(n.x, 1, 0) if n["layout"] else n.x
    input_weights, hidden_weights = (
        matrix(name, direction) if matrix else own(name) for name in "WR"
    )
    assert input_weights and hidden_weights
    rows, units = map(m.static, m.shape(hidden_weights))
    bias, hidden_bias = _parts(own("B") or m.zeros([2 * rows], x), 2)
    weights = [hidden_weights, *(_parts(peepholes, 3) if (peepholes := own("P")) else ())]
    if cell.kind == "GRU":  # the candidate's second bias is added under the reset gate
        gates, candidate = {0: slice(2 * units)}, {0: slice(2 * units, None)}
        weights = [
            m.sliced(hidden_weights, gates),
            *(m.sliced(w, candidate) for w in (hidden_weights, hidden_bias)),
        ]
        hidden_bias = m.pad(m.sliced(hidden_bias, gates), {0: (0, units)})
    projected = linear(x, input_weights, add(bias, hidden_bias))
    steps, batch, _ = m.sizes_of(x)
    initial = ["initial_h", "initial_c"][: 1 + (cell.kind == "LSTM")]
    state = [own(name, n["layout"] or 0) or m.zeros([batch, units], x) for name in initial]
    lengths = n.operand("sequence_lens")
    if isinstance(lengths, op.Const) and lengths.uniform == steps:
        lengths = None
    fixed = [projected, *([m.unsqueeze(lengths, [1])] if lengths else []), *weights]

    def advance(time: Node, state: list[Node], fixed: list[Node]) -> list[Node]:
        """What is put out at this time, and the next state."""
        after = cell.step(m.gather(fixed[0], time), state, fixed[-len(weights) :])
        if not lengths:
            return [after[0], *after]
        active = b.less(time, fixed[1])
        kept = [b.select(active, new, old) for new, old in zip(after, state, strict=True)]
        return [b.select(active, after[0], 0), *kept]

    if isinstance(steps, int) and 0 < steps <= MAX_UNROLLED_STEPS:
        outputs = {}
        for time in reversed(range(steps)) if reverse else range(steps):
            outputs[time], *state = advance(i32(time), state, fixed)
        return [make(op.Pack([outputs[time] for time in range(steps)])), *state]

    def body(state: list[Node], fixed: list[Node]) -> list[Node]:
        count, outputs = state[:2]
        time = sub(sub(m.sizes_of(fixed[0])[0], 1), count) if reverse else count
        output, *after = advance(time, state[2:], fixed)
        if n.wanted[0]:
            row = m.unsqueeze(output, [0])
            outputs = make(op.DynamicUpdateSlice(outputs, row, m.vector([time, 0, 0])))
        return [add(count, 1), outputs, *after]

    def condition(state: list[Node], fixed: list[Node]) -> list[Node]:
        return [b.less(state[0], m.sizes_of(fixed[0])[0])]

    blank = m.zeros([steps if n.wanted[0] else 1, batch, units], x)
    return repeat(cell.kind.lower(), [i32(0), blank, *state], fixed, condition, body)[1:]
