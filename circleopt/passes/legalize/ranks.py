"""The same operator at another rank, between Reshapes.

An operator is described by what it does along each axis. Neighbouring axes merge where one action
can stand for both. Where that leaves too many, it is done in steps that each touch fewer axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, pairwise, permutations

from circleopt import nodes as op
from circleopt.analysis.axes import permutation
from circleopt.nodes import Node, i32
from circleopt.passes.legalize.axis_actions import PORTABLE_RANK, Form, Inexpressible, form_of, view
from circleopt.shape_infer import typed
from circleopt.types import dim


def at_other_ranks(n: Node) -> Iterator[Sequence[Node]]:
    """Equivalents of `n` at equal ranks, at rank 4 with a batch of 1, at rank 4, and in steps."""
    describe = form_of.find(type(n))
    ways = (
        _transposes(n)
        if isinstance(n, op.Transpose)
        else _restatements(describe(n) if describe else None)
    )
    for way in ways:
        try:
            results = zip(way().results, n.results, strict=True)
            yield [view(new, old.type.shape) for new, old in results]
        except Inexpressible:
            continue


def _restatements(form: Form | None) -> Iterator[Callable[[], Node]]:
    if form is None:
        return
    options = [form.axes()] if len(form.axes()) <= PORTABLE_RANK else []
    for rank in (PORTABLE_RANK - 1, PORTABLE_RANK):
        axes = form.padded(form.merged(rank))
        if axes not in options:
            options.append(axes)
    for axes in options:
        yield lambda axes=axes: form.made(axes)  # type: ignore[misc]
    if len(options[-1]) > PORTABLE_RANK:
        yield lambda: _axis_by_axis(form) if form.separable else _less_broadcast(form)


def _axis_by_axis(form: Form) -> Node:
    """Act on as many axes at a time as fit. One always does: [before, it, after]."""
    axes = form.merged(PORTABLE_RANK)
    x = view(form.operands[0], [axis.sizes[0] for axis in axes])
    shape = [axis.sizes[0] for axis in axes]
    waiting = [(index, axis.action) for index, axis in enumerate(axes) if axis.action is not None]
    while waiting:
        whole = view(x, shape)
        for count in range(len(waiting), 0, -1):
            step = form._replace(operands=[whole], actions=dict(waiting[:count]))
            if len(merged := step.merged(PORTABLE_RANK)) <= PORTABLE_RANK:
                break
        x, waiting = step.made(step.padded(merged)), waiting[count:]
        shape = list(step.made(step.axes()).type.shape or ())
    return x


def _less_broadcast(form: Form) -> Node:
    """Repeat operands along the shortest broadcast axes, until the axes merge."""
    while len(axes := form.merged(PORTABLE_RANK)) > PORTABLE_RANK:
        uneven = [
            (longest, index)
            for index, axis in enumerate(axes)
            if axis.action is None and 1 in axis.sizes
            for longest in axis.sizes
            if isinstance(longest, int) and longest > 1
        ]
        if not uneven:
            raise Inexpressible
        times, index = min(uneven)
        operands = []
        for i, x in enumerate(form.operands):
            shape = [axis.sizes[i] for axis in axes]
            if shape[index] == 1:
                around = [1, dim.mul(*shape[:index]), 1, dim.mul(*shape[index + 1 :])]
                x = op.Tile(view(x, around), i32([1, 1, times, 1]))
                shape[index] = times
            operands.append(view(x, shape))
        actions = {index: axis.action for index, axis in enumerate(axes)}
        form = form._replace(operands=operands, actions=actions)
    return form.made(form.padded(axes))


# Transposes


def _runs(order: Sequence[int], perm: Sequence[int]) -> list[list[int]]:
    """`order`, cut wherever two neighbours are not neighbours in `perm`."""
    follows = set(pairwise(perm))
    runs = [[axis] for axis in order[:1]]
    for before, axis in pairwise(order):
        if (before, axis) in follows:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _transposes(n: op.Transpose) -> Iterator[Callable[[], Node]]:
    shape, full = n.x.type.shape or (), permutation(n)
    if full is None:
        return
    perm = [axis for axis in full if shape[axis] != 1]

    def moved(x: Node, blocks: list[list[int]], order: Sequence[int]) -> Node:
        spare = max(0, PORTABLE_RANK - len(blocks))
        sizes = [1] * spare + [dim.mul(*(shape[axis] for axis in block)) for block in blocks]
        return op.Transpose(view(x, sizes), i32([*range(spare), *(i + spare for i in order)]))

    def in_steps(rank: int) -> Node:
        x, order = n.x, sorted(perm)
        while order != perm:
            blocks, move = _best_move(_runs(order, perm), perm, rank)
            x, order = moved(x, blocks, move), [axis for i in move for axis in blocks[i]]
        return typed(x)

    count = len(_runs(sorted(perm), perm))
    yield lambda: in_steps(count)
    if count > PORTABLE_RANK:
        yield lambda: in_steps(PORTABLE_RANK)


def _best_move(
    runs: list[list[int]], perm: list[int], rank: int
) -> tuple[list[list[int]], Sequence[int]]:
    """The way to reorder `rank` blocks of the runs that leaves the fewest runs."""
    if len(runs) <= rank:
        return runs, sorted(range(len(runs)), key=lambda i: perm.index(runs[i][0]))
    follows = {*pairwise(perm), (-1, perm[0]), (perm[-1], -1)}
    moves = []
    for cuts in combinations(range(1, len(runs)), rank - 1):
        ends = pairwise((0, *cuts, len(runs)))
        blocks = [[axis for run in runs[start:end] for axis in run] for start, end in ends]
        for move in permutations(range(rank)):
            seams = pairwise([[-1], *(blocks[i] for i in move), [-1]])
            moves.append((sum((a[-1], b[0]) in follows for a, b in seams), blocks, move))
    return max(moves, key=lambda each: each[0])[1:]
